//! Carries out the engine's disk writes in their order, and reads the heads that newcomers ask for.
//!
//! Dropping heads reads the whole index, so it runs beside the other writes. What the engine relies on still holds:
//! no map is saved, and so nothing after it is written, while it gives this node a partition that has old heads.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use headrace_cluster::{DiskWrite, HeadKey, Page, Saved, Update};
use headrace_proto::{Kind, NodeId, Partition, Result, placement::Map};
use headrace_store::{Change, HeadWrite, Store, StoredHead};
use tokio::sync::{mpsc, watch};

use super::{driver::Event, layout, membership::Membership};
use crate::node::blocking;

const MAP_RECORD: &str = "map";
const CLEARED_RECORD: &str = "cleared";
const MAX_BATCH: usize = 4096;
/// With the longest keys, a page still fits a gRPC message.
const PAGE_HEADS: usize = 2048;
const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// The partitions that may have heads from an earlier ownership.
type Dirty = watch::Sender<BTreeSet<Partition>>;

pub fn saved(store: &Store) -> Result<Saved> {
    Ok(Saved {
        map: store.get_record(MAP_RECORD)?.map(|bytes| layout::decode_map(&bytes)).transpose()?.map(Arc::new),
        cleared: store.get_record(CLEARED_RECORD)?.map_or(Ok(0), |bytes| layout::decode(&bytes))?,
    })
}

/// A quick test for membership in a set of partitions.
pub fn among(partitions: impl IntoIterator<Item = Partition>) -> impl Fn(Partition) -> bool + Clone + Send + 'static {
    let mut is_member = vec![false; Partition::COUNT];
    partitions.into_iter().for_each(|partition| is_member[partition.index() % Partition::COUNT] = true);
    let is_member: Arc<[bool]> = is_member.into();
    move |partition| is_member[partition.index()]
}

/// A write that failed may have taken effect. Repeating an earlier one for its key would then drop the newer chunk.
fn keep_last_of_each_key(writes: &mut Vec<&DiskWrite>) {
    let mut seen = HashSet::new();
    writes.reverse();
    writes.retain(|&write| !matches!(write, DiskWrite::Head(Update { key, .. }) if !seen.insert(key)));
    writes.reverse();
}

impl Membership {
    pub fn start_disk(self: &Arc<Self>, saved: Option<&Map>) -> mpsc::UnboundedSender<DiskWrite> {
        // The last process may have ended in the middle of dropping any partition that its map does not give it.
        let owned = among(saved.into_iter().flat_map(|map| self.owned_in(map)));
        let dirty = Dirty::new(Partition::all().filter(|&partition| !owned(partition)).collect());
        let (sender, queue) = mpsc::unbounded_channel();
        tokio::spawn(self.clone().drop_old_heads(dirty.clone()));
        tokio::spawn(self.clone().write_in_order(queue, dirty.clone()));
        tokio::spawn(self.clone().report_when_clean(dirty));
        sender
    }

    fn owned_in(&self, map: &Map) -> impl Iterator<Item = Partition> {
        let me = self.index_in(map);
        Partition::all().filter(move |&partition| map.placement(partition).owner(me).is_some())
    }

    async fn write_in_order(self: Arc<Self>, mut queue: mpsc::UnboundedReceiver<DiskWrite>, dirty: Dirty) {
        let mut writes = Vec::new();
        while queue.recv_many(&mut writes, MAX_BATCH).await > 0 {
            for group in writes.chunk_by(|one, next| matches!((one, next), (DiskWrite::Head(_), DiskWrite::Head(_)))) {
                let mut left = Vec::from_iter(group);
                // The store says why it fails, and resumes when it can. Meanwhile this node calls itself absent.
                while self.write_group(&left, &dirty).await.is_err() {
                    keep_last_of_each_key(&mut left);
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
                self.tell(Event::Synced(group.len())).await;
            }
            writes.clear();
        }
    }

    /// `group` is a run of heads, or one write of another kind.
    async fn write_group(&self, group: &[&DiskWrite], dirty: &Dirty) -> Result<()> {
        match group[0] {
            DiskWrite::Head(_) => self.write_heads(group).await,
            DiskWrite::DropHeads(partitions) => {
                dirty.send_modify(|dirty| dirty.extend(partitions));
                Ok(())
            }
            DiskWrite::Map(map) => {
                let is_clean =
                    |dirty: &BTreeSet<_>| dirty.is_empty() || !self.owned_in(map).any(|at| dirty.contains(&at));
                drop(dirty.subscribe().wait_for(is_clean).await);
                self.store.put_record(MAP_RECORD, map.encode()).await
            }
            DiskWrite::Cleared(epoch) => self.store.put_record(CLEARED_RECORD, layout::encode(epoch)).await,
        }
    }

    async fn write_heads(&self, group: &[&DiskWrite]) -> Result<()> {
        let written = group.iter().filter_map(|write| {
            let DiskWrite::Head(Update { key, head }) = write else { return None };
            // The engine takes no write from a node with a newer catalog, so an unknown bucket has been removed.
            self.catalogs.current().bucket(key.bucket).ok()?;
            let change = head.map_or(Change::Delete, Change::Put);
            Some(self.store.write_head(HeadWrite { bucket: key.bucket, key: key.key.to_string(), change, sync: true }))
        });
        let mut errors = join_all(written).await.into_iter().filter_map(Result::err);
        errors.find(|error| error.kind() != Kind::NoSuchBucket).map_or(Ok(()), Err)
    }

    async fn drop_old_heads(self: Arc<Self>, dirty: Dirty) {
        let mut changes = dirty.subscribe();
        while let Ok(partitions) = changes.wait_for(|dirty| !dirty.is_empty()).await.map(|dirty| dirty.clone()) {
            let (is_dropped, catalogs) = (among(partitions.iter().copied()), self.catalogs.clone());
            let drop =
                move |store: &Store| store.drop_partition_heads(is_dropped, |bucket| catalogs.is_unordered(bucket));
            match blocking(&self.store, drop).await {
                Ok(()) => dirty.send_modify(|dirty| dirty.retain(|partition| !partitions.contains(partition))),
                Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
            }
        }
    }

    async fn report_when_clean(self: Arc<Self>, dirty: Dirty) {
        let epoch = self.map().epoch;
        drop(self.progress.subscribe().wait_for(|progress| progress.stored_epoch >= epoch).await);
        drop(dirty.subscribe().wait_for(BTreeSet::is_empty).await);
        self.progress.send_modify(|progress| progress.has_dropped_old_heads = true);
        self.registration_changed.notify_one();
    }

    pub async fn scan_heads(self: Arc<Self>, newcomer: NodeId, partitions: Vec<Partition>, after: Option<HeadKey>) {
        let page = self.page_of_heads(among(partitions), after).await.ok().map(|mut page| {
            page.heads.retain(|(_, key, _)| !self.catalogs.is_unordered(key.bucket));
            page
        });
        self.tell(Event::Scanned { newcomer, page }).await;
    }

    /// Of all buckets.
    pub async fn page_of_heads(
        &self,
        wanted: impl Fn(Partition) -> bool + Send + 'static,
        after: Option<HeadKey>,
    ) -> Result<Page> {
        let read = move |store: &Store| {
            store.partition_heads(wanted, after.as_ref().map(|at| (at.bucket, &*at.key)), PAGE_HEADS)
        };
        let located = |StoredHead { bucket, key, head }| {
            (Partition::of_key(bucket, &key), HeadKey { bucket, key: key.into() }, head)
        };
        let heads: Vec<_> = blocking(&self.store, read).await?.into_iter().map(located).collect();
        Ok(Page { next: heads.get(PAGE_HEADS - 1).map(|(_, key, _)| key.clone()), heads })
    }
}

#[cfg(test)]
mod tests {
    use headrace_proto::{BucketId, Head, Version};

    use super::*;

    #[test]
    fn a_retry_never_repeats_a_write_that_a_later_one_replaced() {
        let write = |key: &str, version: Option<u128>| {
            let head = version.map(|version| Head { version: Version(version), ..Head::default() });
            DiskWrite::Head(Update { key: HeadKey { bucket: BucketId(1), key: key.into() }, head })
        };
        let group =
            [write("a", Some(1)), write("b", None), write("c", Some(2)), write("a", Some(3)), write("b", Some(4))];
        let mut left = Vec::from_iter(&group);
        keep_last_of_each_key(&mut left);
        assert_eq!(format!("{left:?}"), format!("{:?}", &group[2..]));
    }
}
