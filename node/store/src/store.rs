//! The store's handle, and the calls on heads and records that any thread may make.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};

use headrace_fabric::Pool;
use headrace_proto::{BucketId, ChunkId, DriveId, Error, Head, Partition, Result, Version, unix_ms};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::drive::Setting;
use crate::folder::Folder;
use crate::index::{Index, db};
use crate::pack::Packer;
use crate::space::Space;
use crate::stats::Counters;
use crate::tier::Tier;
use crate::{BucketPolicy, BucketUsage, ChunkState, HeadWrite, Identity, OwnedChunkId, Retention, Stats, error};

/// One node's storage. Dropping the last clone closes it.
///
/// Calls that return a future without being `async` are ordered by the time of the call, and take effect even if the
/// future is dropped.
#[derive(Clone)]
pub struct Store(pub(crate) Arc<Handle>);

pub(crate) struct Handle {
    pub shared: Arc<Shared>,
    /// `None` once closed.
    pub running: Mutex<Option<Running>>,
}

pub(crate) struct Running {
    pub committer: JoinHandle<()>,
    pub trimmer: Option<JoinHandle<()>>,
    pub reclaimers: HashMap<DriveId, JoinHandle<()>>,
    pub _folder: Folder,
}

/// What the store's own threads and tasks hold.
pub(crate) struct Shared {
    pub identity: Identity,
    pub index: Index,
    pub space: Arc<Space>,
    pub tier: Arc<Tier>,
    pub transfers: Pool,
    pub packer: Packer,
    pub counters: Arc<Counters>,
    pub setting: Setting,
}

impl Shared {
    pub fn spawn(self: &Arc<Self>, name: &str, run: impl FnOnce(&Self) + Send + 'static) -> Result<JoinHandle<()>> {
        let shared = self.clone();
        let spawned = thread::Builder::new().name(name.into()).spawn(move || run(&shared));
        spawned.map_err(|cause| Error::internal(format!("cannot start a thread ({cause}); check `ulimit -u`")))
    }
}

impl Store {
    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.0.shared
    }

    pub fn identity(&self) -> Identity {
        self.shared().identity
    }

    /// Fails, with the reason, while the store does not serve.
    pub fn health(&self) -> Result<()> {
        self.shared().index.check()
    }

    /// From memory. An expired head is absent.
    pub fn head(&self, bucket: BucketId, key: &str) -> Result<Option<Head>> {
        self.health().map(|()| self.last_synced_head(bucket, key))
    }

    /// [`Self::head`], even while the index cannot be written.
    pub fn last_synced_head(&self, bucket: BucketId, key: &str) -> Option<Head> {
        let index = &self.shared().index;
        let head = index.table.get(index.tagger.key(bucket, key)).map(|entry| entry.head);
        head.filter(|head| head.expires_ms == 0 || !head.is_expired(unix_ms()))
    }

    pub fn has_chunk(&self, id: ChunkId) -> bool {
        let index = &self.shared().index;
        index.chunk(index.tagger.tags(id), |_| false).is_some()
    }

    /// Resolves, to whether anything changed, once the write is visible and as durable as it needs to be.
    pub fn write_head(&self, write: HeadWrite) -> impl Future<Output = Result<bool>> + Send + use<> {
        self.shared().index.commit(move |batch| batch.write_head(&write))
    }

    /// Resolves to whether the chunk is here. A later write of its head, on this node, sets its state again.
    pub fn set_chunk_state(&self, id: ChunkId, state: ChunkState) -> impl Future<Output = Result<bool>> + Send + use<> {
        let id = OwnedChunkId::from(id);
        self.shared().index.commit(move |batch| batch.set_chunk_state(id.id(), state))
    }

    /// Gives a chunk the pin and expiry that it has elsewhere, whatever the limits on pins. Resolves to whether it is here.
    pub fn retain_chunk(&self, id: ChunkId, retention: Retention) -> impl Future<Output = Result<bool>> + Send + use<> {
        let id = OwnedChunkId::from(id);
        self.shared().index.apply(move |batch| batch.retain_chunk(id.id(), retention))
    }

    /// Marks a chunk dead unless this node has its head.
    pub fn retire_if_headless(&self, id: ChunkId) -> impl Future<Output = Result<()>> + Send + use<> {
        let id = OwnedChunkId::from(id);
        self.shared().index.apply(move |batch| batch.retire_if_headless(id.id()))
    }

    /// Makes a chunk of an unfinished put live. Returns whether it is here, and is not about to be evicted.
    pub async fn keep_chunk(&self, id: ChunkId<'_>) -> Result<bool> {
        let Shared { index, space, .. } = &**self.shared();
        let place = index.chunk(index.tagger.tags(id), |_| false).and_then(|entry| entry.place);
        if let Some(segment) = place.and_then(|place| space.segment(place.segment)) {
            space.wait_for_headroom(&segment).await;
        }
        self.set_chunk_state(id, ChunkState::Live).await
    }

    /// Removes a chunk that another node now holds, and leaves its head. Resolves to whether it was here.
    pub fn remove_chunk(&self, id: ChunkId) -> impl Future<Output = Result<bool>> + Send + use<> {
        let id = OwnedChunkId::from(id);
        self.shared().index.apply(move |batch| batch.remove_chunk(id.id()))
    }

    /// Removes a head that another node now holds, if it still has this version, and leaves its chunks. Does not sync.
    pub fn detach_head(
        &self,
        bucket: BucketId,
        key: &str,
        version: Version,
    ) -> impl Future<Output = Result<()>> + use<> {
        let key = key.to_owned();
        self.shared().index.apply(move |batch| batch.detach_head(bucket, &key, |head| head.version == version))
    }

    /// The partitions that have a head here, or a chunk that is not dead. Blocks.
    pub fn partitions_in_use(&self) -> Result<Vec<Partition>> {
        // First chunks that wait for their heads are not counted yet.
        futures::executor::block_on(self.shared().index.apply(|batch| batch.adopt_staged(|_| true)))?;
        let ledger = self.shared().index.ledger.lock();
        Ok(ledger.by_partition.iter().filter(|(_, count)| **count > 0).map(|(partition, _)| *partition).collect())
    }

    /// Saves one of the node's own records, synced together with every earlier write.
    pub fn put_record(&self, name: &str, bytes: Vec<u8>) -> impl Future<Output = Result<()>> + Send + use<> {
        let key = db::record_key(name);
        self.shared().index.apply(move |batch| {
            batch.set_row(&key, Some(&bytes));
            batch.require_sync();
        })
    }

    /// Blocks.
    pub fn get_record(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.shared().index.with_db(|rows| rows.get(db::record_key(name)).map_err(error::index))
    }

    /// Replaces all policies. A bucket without one has no quota and evicts. Nothing is evicted before the first call
    /// or the first write.
    pub fn set_buckets(&self, policies: &[BucketPolicy]) {
        self.shared().space.set_policies(policies);
        self.shared().index.wake_trimmer();
    }

    pub fn set_replicas(&self, replicas: u8) {
        self.shared().index.replicas.store(replicas, Relaxed);
    }

    /// The live chunks of objects larger than one chunk that this node evicts or loses. Only the first call gets it.
    pub fn lost_chunks(&self) -> Option<mpsc::Receiver<OwnedChunkId>> {
        self.shared().index.lost.lock().take()
    }

    /// The memory that reads and writes wait for.
    pub fn transfer_pool(&self) -> &Pool {
        &self.shared().transfers
    }

    /// Every bucket that has anything on this node.
    pub fn usage(&self) -> HashMap<BucketId, BucketUsage> {
        let ledger = self.shared().index.ledger.lock();
        let mut usage: HashMap<_, _> = ledger.usage.clone().into_iter().collect();
        for (bucket, bytes) in self.shared().space.expired_pins(unix_ms()) {
            usage.entry(bucket).or_default().pinned_bytes -= bytes;
        }
        drop(ledger);
        for (bucket, drive_bytes, live_bytes) in self.shared().space.used_bytes(unix_ms()) {
            let usage = usage.entry(bucket).or_default();
            (usage.drive_bytes, usage.live_bytes) = (drive_bytes, live_bytes);
        }
        usage.retain(|_, usage| *usage != BucketUsage::default());
        usage
    }

    pub fn stats(&self) -> Stats {
        let Shared { index, space, tier, counters, .. } = &**self.shared();
        let (index_entries, index_bytes) = index.table.size();
        Stats {
            drives: space.drive_stats(),
            index_entries: index_entries as u64,
            index_bytes: index_bytes as u64,
            tier_capacity_bytes: tier.pool().capacity_bytes() as u64,
            tier_used_bytes: (tier.pool().capacity_bytes() - tier.pool().free_bytes()) as u64,
            tier_hits: counters.tier_hits.get(),
            tier_misses: counters.tier_misses.get(),
            carried_bytes: counters.carried_bytes.get(),
            evicted_bytes: counters.evicted_bytes.get(),
            checksum_failures: counters.checksum_failures.get(),
        }
    }

    /// Finishes queued index writes, makes everything durable, and unlocks the drives and the data folder. Blocks.
    /// Later calls on any clone fail.
    pub fn close(&self) {
        self.0.close();
    }
}

impl Handle {
    fn close(&self) {
        let Shared { space, index, .. } = &*self.shared;
        space.close();
        let mut running = self.running.lock();
        let Some(Running { committer, trimmer, reclaimers, _folder }) = running.take() else { return };
        index.wake_trimmer();
        // A thread that panicked has said why.
        reclaimers.into_values().chain(trimmer).for_each(|thread| drop(thread.join()));
        space.drives().iter().filter(|drive| drive.is_readable()).for_each(|drive| drop(drive.flush()));
        index.close();
        drop(committer.join());
        space.clear();
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.close();
    }
}
