//! Access, ownership and fencing for heads. Both planes go through here.

use std::sync::Arc;

use arc_swap::Guard;
use headrace_proto::{
    BucketId, Head, Partition, Result,
    grpc::{BucketInfo, ListEntry, ListReply, ListRequest, MAX_LIST_ENTRIES, Right},
};
use headrace_store::{Change, HeadWrite, Listed, OwnedChunkId};

use crate::{
    access::Caller,
    catalog::Catalog,
    node::{Node, blocking},
    sweeper::News,
};

/// A bucket that the caller has been allowed to use.
pub struct Allowed {
    catalog: Guard<Arc<Catalog>>,
    id: BucketId,
}

impl std::ops::Deref for Allowed {
    type Target = BucketInfo;

    fn deref(&self) -> &BucketInfo {
        self.catalog.bucket(self.id).expect("checked when this was made")
    }
}

impl Node {
    pub async fn allow(&self, caller: &Caller, id: BucketId, right: Right) -> Result<Allowed> {
        self.check_is_current(caller)?;
        let catalog = self.cluster.catalog_with(|catalog| catalog.bucket(id).is_ok()).await?;
        caller.require(&catalog, &catalog.bucket(id)?.name, right)?;
        Ok(Allowed { catalog, id })
    }

    /// The current head of a key.
    pub async fn head(&self, bucket: &BucketInfo, key: &str) -> Result<Option<Head>> {
        let read = || self.store.head(bucket.bucket_id(), key);
        if bucket.policy().is_ordered() {
            self.cluster.while_serving(Partition::of_key(bucket.bucket_id(), key), read)
        } else if bucket.policy().has_origin() {
            Box::pin(self.head_from_origin(bucket, key)).await
        } else {
            read()
        }
    }

    /// [`Self::head`] for a client whose map has `epoch`.
    pub async fn head_for_client(&self, bucket: &BucketInfo, key: &str, epoch: u64) -> Result<Option<Head>> {
        // The new owner may have a pinned version that the origin no longer has.
        if bucket.policy().has_origin() && self.store.head(bucket.bucket_id(), key)?.is_none() {
            self.cluster.check_client_epoch(epoch)?;
        }
        let head = self.head(bucket, key).await?;
        // An ordered head's miss has passed the fence.
        if head.is_none() && !bucket.policy().is_ordered() {
            self.check_miss(bucket, epoch)?;
        }
        Ok(head)
    }

    /// Call before telling a client, whose map has `epoch`, that a chunk or an unordered head is not here.
    pub fn check_miss(&self, bucket: &BucketInfo, epoch: u64) -> Result<()> {
        // With an origin, a miss is the origin's word.
        if bucket.policy().has_origin() { Ok(()) } else { self.cluster.check_client_map(epoch) }
    }

    /// Returns whether that changed anything.
    pub async fn write_head(&self, bucket: &BucketInfo, key: String, change: Change) -> Result<bool> {
        let (id, sync) = (bucket.bucket_id(), bucket.policy().is_ordered());
        let keeps =
            |head: &Head| matches!(change, Change::Put(new) | Change::Update(new) if new.version == head.version);
        let present = self.store.head(id, &key)?;
        let is_empty_put = matches!(change, Change::Put(new) | Change::PutIfAbsent(new) if new.size == 0);
        // A read-through head is no client's put, and the sweeper drops those that have no chunk.
        if is_empty_put && present.is_none() && !bucket.policy().has_origin() {
            self.store.check_room_for_empty_object(id)?;
        }
        let replaced = present.filter(|head| !keeps(head)).map(News::Replaced);
        let expiring = match change {
            // A cached copy's chunks expire by their own age.
            Change::Put(new) | Change::PutIfAbsent(new) if new.expires_ms != 0 && !bucket.policy().has_origin() => {
                Some(News::Expires(new))
            }
            _ => None,
        };
        let news = replaced.into_iter().chain(expiring).filter(News::concerns_others);
        let news: Vec<_> = news.map(|news| (key.clone(), news)).collect();
        let write = HeadWrite { bucket: id, key, change, sync };
        let changed = if sync { self.cluster.write_head(write).await? } else { self.store.write_head(write).await? };
        if changed {
            news.into_iter().for_each(|(key, news)| self.head_news.add(id, key, news));
        }
        Ok(changed)
    }

    /// Drops the head that names `chunk`, if no node has that chunk. Returns whether it did.
    pub async fn drop_head_if_lost(&self, bucket: &BucketInfo, chunk: OwnedChunkId) -> Result<bool> {
        // A read-through chunk is lost only if the origin has replaced its version.
        if bucket.policy().has_origin() {
            return self.doubt_head(bucket, &chunk.key, chunk.version).await;
        }
        let names_chunk = |head: Head| head.version == chunk.version && chunk.index < head.chunk_count();
        if !self.head(bucket, &chunk.key).await?.is_some_and(names_chunk) {
            return Ok(false);
        }
        let (peers, policy, sought) = (self.peers.clone(), bucket.policy(), chunk.clone());
        if !self.on_tokio(async move { peers.is_lost(policy, sought.id()).await }).await? {
            return Ok(false);
        }
        self.write_head(bucket, chunk.key, Change::DeleteVersion(chunk.version)).await
    }

    /// One page of the heads that this node answers for.
    pub async fn list(&self, bucket: &BucketInfo, request: ListRequest) -> Result<ListReply> {
        if bucket.policy().has_origin() {
            return self.list_origin(bucket, request).await;
        }
        let ListRequest { epoch, prefix, delimiter, start_after, limit, .. } = request;
        let map = bucket.policy().is_ordered().then(|| self.cluster.serving_all(epoch)).transpose()?;
        let (id, me) = (bucket.bucket_id(), self.id);
        let limit = (limit as usize).clamp(1, MAX_LIST_ENTRIES);
        let mine = move |partition| map.as_ref().is_none_or(|map| map.first_owner(partition).id == me);
        let mut listed =
            blocking(&self.store, move |store| store.list(id, &prefix, &start_after, &delimiter, limit + 1, mine))
                .await?;
        if bucket.policy().is_ordered() {
            self.cluster.serving_all(epoch)?;
        } else {
            self.cluster.check_client_map(epoch)?;
        }
        let more = listed.len() > limit;
        listed.truncate(limit);
        let entry = |listed| match listed {
            Listed::Object { key, head } => ListEntry { name: key, head: Some(head.into()) },
            Listed::Prefix(name) => ListEntry { name, head: None },
        };
        Ok(ListReply { entries: listed.into_iter().map(entry).collect(), more })
    }
}
