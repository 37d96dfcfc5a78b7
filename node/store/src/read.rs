//! Reading chunks. Payload goes from the drive into the arena and is handed out as it lies.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use headrace_fabric::Buffer;
use headrace_proto::checksum::{self, SUM_BYTES};
use headrace_proto::{BLOCK_BYTES, ChunkId, Error, Result};
use smallvec::{SmallVec, smallvec};

use crate::drive::{Via, is_drive_fault};
use crate::index::{ChunkTags, Entry, Loss, Place};
use crate::record::{self, PAGE_BYTES};
use crate::segment::Segment;
use crate::store::Shared;
use crate::tier::Lookup;
use crate::{Io, OwnedChunkId, Store, error};

/// A chunk pushes others out of the memory tier from its third read on.
const HOT_HEAT: u8 = 2;

/// Consecutive blocks of a chunk, with their checksums.
#[derive(Clone, Debug, Default)]
pub struct Blocks {
    /// Contiguous, in the arena.
    pub data: Bytes,
    pub sums: Bytes,
    /// Whether `data` stays in the memory tier for now, so that a client may pull it by address.
    pub resident: bool,
}

impl Blocks {
    /// Some blocks of a whole chunk.
    pub(crate) fn slice(&self, blocks: &Range<usize>) -> Self {
        let (payload, _) = record::locate(self.data.len(), blocks);
        let sums = self.sums.slice(blocks.start * SUM_BYTES..blocks.end * SUM_BYTES);
        Self { data: self.data.slice(payload), sums, resident: self.resident }
    }
}

/// The aligned spans of a segment that hold some blocks, and where those end up in the buffer.
struct ReadPlan {
    spans: SmallVec<[Range<usize>; 2]>,
    payload: Range<usize>,
    sums: Range<usize>,
}

impl ReadPlan {
    fn new(segment: &Segment, place: Place, len: usize, blocks: &Range<usize>) -> Self {
        let alignment = segment.drive.read_alignment();
        let moved = |range: &Range<usize>, from: usize, to: usize| range.start + to - from..range.end + to - from;
        let (payload, sums) = record::locate(len, blocks);
        let (payload, sums) = (moved(&payload, 0, place.offset as usize), moved(&sums, 0, place.offset as usize));
        let (front, back) = (record::aligned(&payload, alignment), record::aligned(&sums, alignment));
        let payload = moved(&payload, front.start, 0);
        if back.start <= front.end + PAGE_BYTES {
            Self { payload, sums: moved(&sums, front.start, 0), spans: smallvec![front.start..back.end] }
        } else {
            Self { payload, sums: moved(&sums, back.start, front.len()), spans: smallvec![front, back] }
        }
    }

    fn buffer_bytes(&self) -> usize {
        self.spans.iter().map(Range::len).sum()
    }
}

/// What became of a read from the drive.
enum Fetched {
    Blocks(Place, Blocks),
    Absent,
    Unreadable(Place),
}

impl Store {
    /// Reads some blocks of a chunk, clipped to its length. Runs on a worker.
    ///
    /// `None` if the chunk is not here, or its drive could not read it.
    pub async fn read(&self, id: ChunkId<'_>, blocks: Range<u32>) -> Result<Option<Blocks>> {
        let shared = self.shared();
        shared.index.check()?;
        let tags = shared.index.tagger.tags(id);
        let clip = |entry: &Entry| {
            let end = (blocks.end as usize).min(record::block_count(entry.chunk_len()));
            (blocks.start as usize).min(end)..end
        };
        // A part counts as that part of a read, so that one pass in small steps does not make a chunk hot.
        let is_read = |entry: &Entry| {
            let (part, whole) = (clip(entry).len(), record::block_count(entry.chunk_len()));
            part == whole || fastrand::usize(..whole) < part
        };
        let Some(entry) = shared.index.chunk(tags, is_read) else { return Ok(None) };
        let blocks = clip(&entry);
        if blocks.is_empty() {
            return Ok(Some(Blocks::default()));
        }
        match shared.tier.look_up(tags.own, entry.chunk_len(), &blocks) {
            Lookup::Resident(blocks) => {
                shared.counters.tier_hits.add(1);
                Ok(Some(blocks))
            }
            Lookup::Loading { answer, is_first } => {
                shared.counters.tier_misses.add(1);
                if is_first {
                    // On its own, so that neither the other readers nor the segment wait for this caller.
                    headrace_ring::spawn(shared.clone().load(id.into(), tags, entry, blocks)).detach();
                }
                answer.await.unwrap_or_else(|_| Err(error::closed()))
            }
        }
    }

    /// Verifies this node's copies of a chunk after a reader saw a mismatch, and drops those that are bad. Runs on a
    /// worker. Returns whether any was.
    pub async fn check(&self, id: ChunkId<'_>) -> Result<bool> {
        let (shared, id) = (self.shared().clone(), OwnedChunkId::from(id));
        headrace_ring::spawn(async move { shared.check(id).await }).await
    }
}

impl Shared {
    async fn load(self: Arc<Self>, id: OwnedChunkId, tags: ChunkTags, entry: Entry, blocks: Range<usize>) {
        let is_whole = blocks.len() == record::block_count(entry.chunk_len());
        let admit = is_whole.then_some(entry.heat >= HOT_HEAT);
        let result = match self.fetch(tags, entry.chunk_len(), &blocks, admit).await {
            Ok(Fetched::Blocks(_, blocks)) => Ok(Some(blocks)),
            Ok(Fetched::Absent) => Ok(None),
            Ok(Fetched::Unreadable(place)) => self.drop_damaged(id, place).await.map(|()| None),
            Err(error) => Err(error),
        };
        self.tier.loaded(tags.own, blocks, result);
    }

    /// Reads from the drive. With `admit` it reads into the memory tier if that has room, or if true makes some.
    async fn fetch(&self, tags: ChunkTags, len: usize, blocks: &Range<usize>, admit: Option<bool>) -> Result<Fetched> {
        let mut memory: Option<(Buffer, bool)> = None;
        let mut stale = None;
        loop {
            let entry = self.index.chunk(tags, |_| false).filter(|entry| entry.chunk_len() == len);
            let Some(place) = entry.and_then(|entry| entry.place) else { return Ok(Fetched::Absent) };
            let segment = self.space.segment(place.segment);
            let Some((segment, _reading)) = segment.as_ref().and_then(|it| Some((it, it.readers.enter()?))) else {
                // The chunk has just been carried forward or evicted, unless the store is closing.
                if stale.replace(place) == Some(place) {
                    return Err(error::closed());
                }
                continue;
            };
            let plan = ReadPlan::new(segment, place, len, blocks);
            let needed = plan.buffer_bytes();
            let ready = (memory.take().filter(|(buffer, _)| buffer.len() >= needed))
                .or_else(|| Some((self.tier.make_room(needed, admit?)?, true)))
                .or_else(|| Some((self.transfers.try_lease(needed)?, false)));
            let Some((buffer, resident)) = ready else {
                // Writers who hold the memory may be waiting for this very segment to be freed.
                drop(_reading);
                memory = Some((self.transfers.lease(needed).await, false));
                continue;
            };
            let (buffer, result) = segment.transfer(Via::Ring, Io::Read, buffer, &plan.spans).await;
            return match result {
                Ok(()) => {
                    let mut data = buffer.freeze();
                    let sums = data.slice(plan.sums);
                    data.truncate(plan.payload.end);
                    bytes::Buf::advance(&mut data, plan.payload.start);
                    Ok(Fetched::Blocks(place, Blocks { data, sums, resident }))
                }
                Err(cause) if is_drive_fault(&cause) => {
                    self.space.wake_if_failed(&segment.drive);
                    Ok(Fetched::Unreadable(place))
                }
                Err(cause) => Err(Error::unavailable(format!("cannot read {:?} now: {cause}", segment.drive.path))),
            };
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
        let bad_place = match self.fetch(tags, len, &(0..len.div_ceil(BLOCK_BYTES)), None).await? {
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
