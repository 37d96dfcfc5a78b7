//! Reading chunks. Payload goes from the drive into the arena and is handed out as it lies.

use std::ops::Range;
use std::sync::Arc;

use headrace_fabric::Buffer;
use headrace_proto::{BucketId, ChunkId, Result, checksum};
use smallvec::SmallVec;

use crate::fetch::{Fetched, Memory};
use crate::index::{ChunkTags, Entry, HOT_HEAT, Loss, Place};
use crate::record::{self, PAGE_BYTES};
use crate::store::Shared;
use crate::tier::Lookup;
use crate::{Blocks, OwnedChunkId, Store, error};

const DIRECT_READS_PER_COPY: u8 = 64;
/// Below this, the second read that fetches the sums costs more than the copy that it saves.
const MIN_DIRECT_BYTES: usize = 64 << 10;

/// A chunk as the index had it, and the blocks of it that are wanted.
struct Found {
    tags: ChunkTags,
    entry: Entry,
    blocks: Range<usize>,
}

impl Found {
    fn is_whole(&self) -> bool {
        self.blocks.len() == record::block_count(self.entry.chunk_len())
    }

    fn is_hot(&self) -> bool {
        self.entry.heat >= HOT_HEAT
    }

    /// Going through the memory tier costs such a reader a copy, so a full tier takes a hot chunk only now and then.
    fn suits_direct(&self, shared: &Shared) -> bool {
        let len = self.entry.chunk_len();
        let is_admitted = || shared.tier.has_room(len) || self.is_hot() && fastrand::u8(..DIRECT_READS_PER_COPY) == 0;
        !(record::is_packed(len) || shared.tier.holds(self.tags.own) || self.is_whole() && is_admitted())
    }
}

impl Store {
    /// Reads some blocks of a chunk, clipped to its length. Runs on a worker.
    ///
    /// `None` if the chunk is not here, or its drive could not read it.
    pub async fn read(&self, id: ChunkId<'_>, blocks: Range<u32>) -> Result<Option<Blocks>> {
        let shared = self.shared();
        let Some(found) = shared.find(shared.index.tagger.tags(id), blocks)? else { return Ok(None) };
        shared.read(id, found).await
    }

    /// [`read`](Self::read), if the chunk is in the memory tier. Otherwise this does not count as a read.
    pub fn read_resident(&self, id: ChunkId, blocks: Range<u32>) -> Option<Blocks> {
        let shared = self.shared();
        let tags = Some(shared.index.tagger.tags(id)).filter(|tags| shared.tier.holds(tags.own))?;
        let found = shared.find(tags, blocks).ok()??;
        shared.tier.hit(tags.own, found.entry.chunk_len(), &found.blocks).inspect(|_| shared.counters.tier_hits.add(1))
    }

    /// Brings what gets of these keys will look at into the CPU's cache. In tight loops their misses overlap.
    pub fn prefetch<'a>(&self, keys: impl Iterator<Item = (BucketId, &'a str)>) {
        let Shared { index, tier, .. } = &**self.shared();
        let mut tags: SmallVec<_, 16> = keys.map(|(bucket, key)| index.tagger.key(bucket, key)).collect();
        let versions: SmallVec<_, 16> =
            tags.iter().map(|&tag| index.table.get(tag).map(|entry| entry.head.version)).collect();
        for (tag, version) in tags.iter_mut().zip(versions) {
            *tag = index.tagger.chunk(*tag, version.unwrap_or_default(), 0);
        }
        tags.into_iter().for_each(|tag| _ = std::hint::black_box(tier.holds(tag)));
    }

    /// Like [`read`](Self::read), but the drive may put the payload's whole pages straight at the start of `target`,
    /// as [`Blocks::placed`] says. Nothing else of `target` is written, so it never holds a neighbour's bytes.
    pub async fn read_into(
        &self,
        id: ChunkId<'_>,
        blocks: Range<u32>,
        target: Buffer,
    ) -> (Buffer, Result<Option<Blocks>>) {
        let shared = self.shared();
        let found = match shared.find(shared.index.tagger.tags(id), blocks) {
            Ok(Some(found)) => found,
            other => return (target, other.map(|_| None)),
        };
        let len = record::locate(found.entry.chunk_len(), &found.blocks).0.len();
        let placed = len - len % PAGE_BYTES;
        let fits = (MIN_DIRECT_BYTES..=target.len()).contains(&placed) && target.address().is_multiple_of(PAGE_BYTES);
        if !(fits && found.suits_direct(shared)) {
            return (target, shared.read(id, found).await);
        }
        shared.counters.tier_misses.add(1);
        let (shared, id) = (shared.clone(), id.into());
        detached(async move {
            let mut target = Some(target);
            let read = shared.fetch_or_drop(id, &found, Memory::Direct(&mut target)).await;
            (target.expect("a fetch puts it back"), read.map(|rest| rest.map(|rest| Blocks { placed, ..rest })))
        })
        .await
    }

    /// Verifies this node's copies of a chunk after a reader saw a mismatch, and drops those that are bad. Runs on a
    /// worker. Returns whether any was.
    pub async fn check(&self, id: ChunkId<'_>) -> Result<bool> {
        let (shared, id) = (self.shared().clone(), OwnedChunkId::from(id));
        detached(async move { shared.check(id).await }).await
    }
}

/// Runs a task to its end even if its caller stalls or gives up, since a reclaimer may be waiting for it.
async fn detached<T: 'static>(task: impl Future<Output = T> + 'static) -> T {
    let (sender, receiver) = tokio::sync::oneshot::channel();
    headrace_ring::spawn(async { drop(sender.send(task.await)) }).detach();
    receiver.await.expect("the task runs on this worker")
}

impl Shared {
    /// Looks a chunk up and counts the read.
    fn find(&self, tags: ChunkTags, blocks: Range<u32>) -> Result<Option<Found>> {
        self.index.check()?;
        let clip = |entry: &Entry| {
            let end = (blocks.end as usize).min(record::block_count(entry.chunk_len()));
            (blocks.start as usize).min(end)..end
        };
        // A part counts as that part of a read, so that one pass in small steps does not make a chunk hot.
        let is_read = |entry: &Entry| {
            let (part, whole) = (clip(entry).len(), record::block_count(entry.chunk_len()));
            part == whole || fastrand::usize(..whole) < part
        };
        Ok(self.index.chunk(tags, is_read).map(|entry| Found { tags, blocks: clip(&entry), entry }))
    }

    async fn read(self: &Arc<Self>, id: ChunkId<'_>, found: Found) -> Result<Option<Blocks>> {
        if found.blocks.is_empty() {
            return Ok(Some(Blocks::default()));
        }
        match self.tier.look_up(found.tags.own, found.entry.chunk_len(), &found.blocks) {
            Lookup::Resident(blocks) => {
                self.counters.tier_hits.add(1);
                Ok(Some(blocks))
            }
            Lookup::Loading { answer, is_first } => {
                self.counters.tier_misses.add(1);
                if is_first {
                    // On its own, so that neither the other readers nor the segment wait for this caller.
                    headrace_ring::spawn(self.clone().load(id.into(), found)).detach();
                }
                answer.await.unwrap_or_else(|_| Err(error::closed()))
            }
        }
    }

    async fn load(self: Arc<Self>, id: OwnedChunkId, found: Found) {
        let memory = if found.is_whole() { Memory::Tier { may_evict: found.is_hot() } } else { Memory::Transfer };
        let result = self.fetch_or_drop(id, &found, memory).await;
        self.tier.loaded(found.tags.own, found.blocks, result);
    }

    async fn fetch_or_drop(&self, id: OwnedChunkId, found: &Found, memory: Memory<'_>) -> Result<Option<Blocks>> {
        match self.fetch(found.tags, found.entry.chunk_len(), &found.blocks, memory).await? {
            Fetched::Blocks(_, blocks) => Ok(Some(blocks)),
            Fetched::Absent => Ok(None),
            Fetched::Unreadable(place) => self.drop_damaged(id, place).await.map(|()| None),
        }
    }

    async fn check(&self, id: OwnedChunkId) -> Result<bool> {
        self.index.check()?;
        let tags = self.index.tagger.tags(id.id());
        let Some(entry) = self.index.chunk(tags, |_| false) else { return Ok(false) };
        let is_bad = |blocks: &Blocks| !checksum::verify(id.id(), 0, [&blocks.data[..]], &blocks.sums);
        let bad_in_memory = self.tier.peek(tags.own).is_some_and(|blocks| is_bad(&blocks));
        if bad_in_memory {
            self.tier.remove(tags.own);
        }
        let len = entry.chunk_len();
        let bad_place = match self.fetch(tags, len, &(0..record::block_count(len)), Memory::Transfer).await? {
            Fetched::Blocks(place, blocks) => is_bad(&blocks).then_some(place),
            Fetched::Unreadable(place) => Some(place),
            Fetched::Absent => None,
        };
        if bad_in_memory || bad_place.is_some() {
            self.counters.checksum_failures.add(1);
            tracing::warn!(chunk = ?id, on_drive = bad_place.is_some(), "dropped a copy that failed its checksum");
        }
        if let Some(place) = bad_place {
            self.drop_damaged(id, place).await?;
        }
        Ok(bad_in_memory || bad_place.is_some())
    }

    async fn drop_damaged(&self, id: OwnedChunkId, place: Place) -> Result<()> {
        self.index.apply(move |batch| batch.lose_chunk(id.id(), place, Loss::Damaged)).await
    }
}
