//! This node's part in warming, pinning, unpinning and evicting. The client reaches every node that has one.

use std::sync::Arc;

use futures::future::try_join_all;
use headrace_proto::{
    ChunkId, Error, Head, Kind, Partition, Result, Version,
    grpc::{BucketInfo, MAX_LOOKUP_KEYS, ReleaseReply, ReleaseRequest},
    locator::Locator,
    unix_ms,
};
use headrace_store::{Change, ChunkState, HeadWrite, Holding, OwnedChunkId, Position, Store};

use crate::node::{Node, blocking};

/// How many rows of the index one call looks at.
const PAGE_ROWS: usize = 4096;
/// How often a chunk may be evicted between its arrival and its pin.
const PIN_TRIES: usize = 3;

impl Node {
    pub fn is_first_owner(&self, partition: Partition) -> bool {
        self.cluster.map().first_owner(partition).id == self.id
    }

    /// Makes sure that this node has a chunk. Returns whether it lacked it, or `None` if nobody has it. Runs on a worker.
    pub async fn hold(self: &Arc<Self>, bucket: &BucketInfo, chunk: ChunkId<'_>, pin: bool) -> Result<Option<bool>> {
        // Otherwise a replica that takes over would have to ask the origin about what it holds.
        let trusts_heads = bucket.policy().has_origin() && bucket.policy().trusts_head(0);
        if chunk.index == 0 && trusts_heads && self.store.head(chunk.bucket, chunk.key)?.is_none() {
            self.check_head(bucket, chunk.key).await?;
        }
        let mut lacked = false;
        for _ in 0..PIN_TRIES {
            if !self.store.has_chunk(chunk) {
                lacked = true;
                let arrived = self.copy_from_peers(bucket, chunk).await?
                    || (bucket.policy().has_origin() && self.store_from_origin(bucket, chunk).await?);
                if !arrived {
                    return Ok(None);
                }
            }
            if !pin || self.store.set_chunk_state(chunk, ChunkState::Pinned).await? {
                return Ok(Some(lacked));
            }
        }
        Err(Error::new(
            Kind::Full,
            "chunks are evicted before they can be pinned; raise the quota, or write less meanwhile",
        ))
    }

    /// Returns whether the chunk is here now. An owner that cannot be reached is no error if there is an origin.
    pub async fn copy_from_peers(&self, bucket: &BucketInfo, chunk: ChunkId<'_>) -> Result<bool> {
        let (map, policy) = (self.cluster.map(), bucket.policy());
        let mut locator: Locator = Locator::copy(&map, policy, chunk.partition());
        while let Some(member) = locator.next(&map) {
            let peer = map.member(member).id;
            if peer == self.id {
                locator.missed();
                continue;
            }
            let _copying = self.origins.copies.acquire().await;
            if self.store.has_chunk(chunk) {
                return Ok(true);
            }
            let (client, id) = (self.peers.clone(), OwnedChunkId::from(chunk));
            match self.on_tokio(async move { client.read_chunk(peer, id.id()).await }).await {
                Ok(Some((bytes, sums))) => return self.store.write_copy(chunk, &sums, &bytes).await.map(|()| true),
                Ok(None) => locator.missed(),
                Err(error) => locator.failed(error),
            }
        }
        match locator.verdict(&map).into_result() {
            Err(error) if !policy.has_origin() || error.kind() == Kind::Origin => Err(error),
            _ => Ok(false),
        }
    }

    /// Returns whether `version` is the current one, and so is now pinned.
    pub async fn pin_head(&self, bucket: &BucketInfo, key: &str, version: Version) -> Result<bool> {
        let is_wanted = |head: &Head| head.version == version;
        if bucket.policy().has_origin() && !self.store.head(bucket.bucket_id(), key)?.as_ref().is_some_and(is_wanted) {
            self.check_head(bucket, key).await?;
        }
        let _turn = self.origins.head_turn(bucket, key).await;
        let head = match bucket.policy().has_origin() {
            // A cached copy's time to live does not run while it is pinned.
            true => self.store.head(bucket.bucket_id(), key)?.map(|head| Head { expires_ms: 0, ..head }),
            false => self.head(bucket, key).await?,
        };
        let Some(head) = head.filter(is_wanted) else { return Ok(false) };
        if head.size == 0 && !head.pinned {
            self.store.check_room_for_empty_pin(bucket.bucket_id()).await?;
        }
        self.write_head(bucket, key.into(), Change::Update(Head { pinned: true, ..head })).await.map(|_| true)
    }

    pub async fn release(&self, bucket: &BucketInfo, request: ReleaseRequest) -> Result<ReleaseReply> {
        let evict = request.evict;
        if evict && !bucket.policy().has_origin() {
            let message =
                format!("bucket {:?} has no origin, so evicting would lose objects; use `headrace rm`", bucket.name);
            return Err(Error::invalid(message));
        }
        if request.names.len() > MAX_LOOKUP_KEYS {
            return Err(Error::invalid(format!("send at most {MAX_LOOKUP_KEYS} names at a time")));
        }
        let (mut holdings, mut reply) = blocking(&self.store, move |store| select(store, request)).await?;
        holdings.retain(|it| evict || it.state == ChunkState::Pinned || it.head.is_some_and(|head| head.pinned));
        for Holding { id, head, len, .. } in &holdings {
            reply.objects += u64::from(head.is_some() && self.is_first_owner(id.id().partition()));
            reply.bytes += *len as u64;
        }
        let releases = holdings.iter().map(|holding| async move {
            if evict { self.evict(holding).await } else { self.unpin(bucket, holding).await }
        });
        try_join_all(releases).await.map(|_| reply)
    }

    async fn evict(&self, Holding { id, head, .. }: &Holding) -> Result<bool> {
        // The chunk first, or it would outlive its head as a dead one.
        let removed = self.store.remove_chunk(id.id());
        if head.is_some() {
            let change = Change::DeleteVersion(id.version);
            self.store.write_head(HeadWrite { bucket: id.bucket, key: id.key.clone(), change, sync: false }).await?;
        }
        removed.await
    }

    async fn unpin(&self, bucket: &BucketInfo, Holding { id, head, .. }: &Holding) -> Result<bool> {
        let Some(head) = head.filter(|head| head.pinned) else {
            return self.store.set_chunk_state(id.id(), ChunkState::Live).await;
        };
        if bucket.policy().is_ordered() && !self.is_first_owner(id.id().partition()) {
            return Ok(false);
        }
        let _turn = self.origins.head_turn(bucket, &id.key).await;
        let expires_ms =
            if bucket.policy().has_origin() { crate::origin::expiry(bucket, unix_ms()) } else { head.expires_ms };
        self.write_head(bucket, id.key.clone(), Change::Update(Head { pinned: false, expires_ms, ..head })).await
    }
}

/// One page of what a request names, and a reply that says where the next starts.
fn select(store: &Store, request: ReleaseRequest) -> Result<(Vec<Holding>, ReleaseReply)> {
    let ReleaseRequest { bucket, names, prefixes, version, cursor, .. } = request;
    let version: Option<Version> = version.map(|text| text.parse()).transpose()?;
    let mut after = Some(Position(cursor)).filter(|position| !position.0.is_empty());
    let (mut selected, mut reply, mut rows) = (Vec::new(), ReleaseReply::default(), 0);
    for name in names {
        let (page, next) = store.holdings(headrace_proto::BucketId(bucket), &name, after.take().as_ref(), PAGE_ROWS)?;
        rows += page.len();
        let is_named =
            |it: &Holding| (prefixes || it.id.key == name) && version.is_none_or(|only| it.id.version == only);
        selected.extend(page.into_iter().filter(is_named));
        match next {
            Some(position) => reply.cursor = position.0,
            None => reply.finished += 1,
        }
        if rows >= PAGE_ROWS {
            break;
        }
    }
    Ok((selected, reply))
}
