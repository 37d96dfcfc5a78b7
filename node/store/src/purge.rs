//! Removing many rows of the index at once. All of this blocks.

use futures::executor::block_on;
use headrace_proto::{BucketId, Partition, Result, unix_ms};

use crate::index::Batch;
use crate::index::db::{self, Row, Step};
use crate::store::Shared;
use crate::{OwnedChunkId, Store};

/// Rows are removed so many at a time, so that other index writes get in between.
const ROUND_ROWS: usize = 1024;

impl Store {
    /// Drops the heads of the `dropped` partitions, except in buckets that `keep` accepts, and syncs. Their chunks
    /// stay. Covers every head write called before it; the caller holds back later ones for these partitions.
    pub fn drop_partition_heads(
        &self,
        dropped: impl Fn(Partition) -> bool,
        keep: impl Fn(BucketId) -> bool,
    ) -> Result<()> {
        let is_dropped = |row: &Row| !keep(row.id.bucket) && dropped(row.id.partition());
        self.shared().change_rows(&[db::HEAD], is_dropped, |batch, id| batch.detach_head(id.bucket, &id.key, |_| true))
    }

    /// Frees the entries and pins of expired objects. Eviction does that too, but never meets a head without a chunk.
    pub fn drop_expired_heads(&self) -> Result<()> {
        let is_expired = |row: &Row| row.entry.head.is_expired(unix_ms());
        self.shared().change_rows(&[db::HEAD], is_expired, |batch, id| {
            batch.remove_head_if(id.bucket, &id.key, |head| head.is_expired(unix_ms()));
        })
    }

    /// Frees all that the bucket has here, and refuses its writes from now on. If the node stops meanwhile,
    /// [`usage`](Self::usage) still shows the bucket after the restart.
    pub fn remove_bucket(&self, bucket: BucketId) -> Result<()> {
        let shared = self.shared();
        block_on(shared.index.apply(move |batch| batch.close_bucket(bucket)))?;
        shared.change_rows(
            &db::bucket_prefix(db::HEAD, bucket),
            |_| true,
            |batch, id| {
                batch.remove_head_if(id.bucket, &id.key, |_| true);
            },
        )?;
        shared.change_rows(
            &db::bucket_prefix(db::CHUNK, bucket),
            |_| true,
            |batch, id| _ = batch.remove_chunk(id.id()),
        )?;
        shared.space.remove_bucket(bucket, || shared.index.check())
    }
}

impl Shared {
    /// Applies `change` to the rows under `prefix` that `picks` accepts, then syncs.
    pub fn change_rows(
        &self,
        prefix: &[u8],
        mut picks: impl FnMut(&Row) -> bool,
        change: fn(&mut Batch, &OwnedChunkId),
    ) -> Result<()> {
        let index = &self.index;
        // Lets the writes that are still queued reach RocksDB, where the scan sees them.
        block_on(index.apply(|_| ()))?;
        let mut from = Some(Vec::new());
        while let Some(start) = from.take() {
            self.space.check_open()?;
            let mut ids = Vec::new();
            index.scan_rows(prefix, &start, |key, row| {
                ids.extend(picks(&row).then(|| OwnedChunkId::from(row.id)));
                from = (ids.len() == ROUND_ROWS).then(|| db::successor(key));
                if from.is_some() { Step::Stop } else { Step::Next }
            })?;
            block_on(index.apply(move |batch| ids.iter().for_each(|id| change(batch, id))))?;
        }
        block_on(index.apply(|batch| batch.require_sync()))
    }
}
