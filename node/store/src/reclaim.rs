//! A drive's reclaimer: empties the segments that the space picks, and frees them.
//!
//! It is a thread with its own buffer and blocking I/O, so it never waits for memory that blocked writers hold.

use std::sync::Arc;
use std::time::Duration;

use futures::executor::block_on;
use headrace_fabric::Buffer;
use headrace_proto::{ChunkId, DriveId, Error, Kind, Result, unix_ms};

use crate::drive::device::aligned_buffer;
use crate::drive::{Drive, Via, is_drive_fault};
use crate::index::db::{self, Step};
use crate::index::{Batch, Entry, HOT_HEAT, Loss, Place};
use crate::record::{self, MAX_FOOTPRINT_BYTES, PAGE_BYTES};
use crate::segment::{Segment, Stream};
use crate::space::{Placement, Plan, Request, Source, Victim};
use crate::store::Shared;
use crate::{ChunkState, Io, OwnedChunkId};

/// Chunks are dealt with so many at a time, which bounds both memory and the wait of other index writes.
const ROUND_CHUNKS: usize = 512;
/// Small chunks are read in windows of up to this size, and written in packs of it.
const WINDOW_BYTES: usize = 256 << 10;
/// A chunk may be pinned or revived just after it was passed over, and then needs another pass.
const MAX_PASSES: usize = 3;
const RETRY_PAUSE: Duration = Duration::from_millis(200);

struct Chunk {
    id: OwnedChunkId,
    entry: Entry,
    place: Place,
}

impl Chunk {
    fn bytes(&self) -> std::ops::Range<usize> {
        let start = self.place.offset as usize;
        start..start + record::footprint(self.entry.chunk_len(), self.id.key.len())
    }

    fn is_pinned(&self) -> bool {
        self.entry.state == ChunkState::Pinned
    }

    fn is_packed(&self) -> bool {
        record::is_packed(self.entry.chunk_len())
    }
}

enum Fate {
    Lost(Loss),
    /// The placement keeps the new segment from being freed before the index knows of the copy.
    Moved(Place, Arc<Placement>),
}

/// The emptying of one segment.
struct Reclaim<'a> {
    shared: &'a Shared,
    victim: Victim,
    buffer: &'a mut Option<Buffer>,
    carried_bytes: u64,
    /// Drives with copies that are not flushed yet.
    unflushed: Vec<Arc<Drive>>,
}

impl Shared {
    /// The reclaimer's thread.
    pub fn reclaim(&self, drive: DriveId) {
        let mut buffer = None;
        while let Some(victim) = self.space.next_victim(drive) {
            let segment = victim.segment.clone();
            let mut reclaim =
                Reclaim { shared: self, victim, buffer: &mut buffer, carried_bytes: 0, unflushed: vec![] };
            match reclaim.run() {
                Ok(()) => self.space.release(&segment, reclaim.carried_bytes),
                Err(error) => {
                    tracing::debug!(%error, segment = segment.sequence, "cannot free a segment now");
                    self.space.give_up(&segment, (error.kind() != Kind::Full).then_some(RETRY_PAUSE));
                }
            }
        }
    }
}

impl Reclaim<'_> {
    fn run(&mut self) -> Result<()> {
        let segment = self.victim.segment.clone();
        let id = segment.id();
        segment.writers.drain();
        self.shared.space.check_open()?;
        self.commit(move |batch| {
            batch.adopt_staged(|chunk| chunk.entry.place.is_some_and(|place| place.segment == id))
        })?;
        for _ in 0..MAX_PASSES {
            let mut pages = Vec::new();
            while let Some(chunks) = self.next_chunks(&mut pages)? {
                self.shared.space.check_open()?;
                self.settle(chunks)?;
            }
            // Between batches: within one, a chunk may have left its old entry and not have reached its new one.
            let between_batches = self.shared.index.ledger.lock();
            let is_empty = segment.contents.is_empty();
            drop(between_batches);
            if is_empty {
                self.release(pages)?;
                segment.readers.drain();
                return Ok(());
            }
        }
        Err(Error::new(Kind::Full, "its chunks keep being pinned"))
    }

    fn commit(&self, change: impl FnOnce(&mut Batch) + Send + 'static) -> Result<()> {
        block_on(self.shared.index.apply(change))
    }

    /// The chunks that are still in the segment, from the manifest pages after `pages`, to which it adds the keys of
    /// those that it reads.
    fn next_chunks(&self, pages: &mut Vec<Vec<u8>>) -> Result<Option<Vec<Chunk>>> {
        let (index, segment) = (&self.shared.index, &self.victim.segment);
        let (from, known) = (pages.last().map(|key| db::successor(key)).unwrap_or_default(), pages.len());
        let mut chunks = Vec::new();
        index.scan(&db::manifest_prefix(segment.sequence), &from, |key, page| {
            pages.push(key.to_vec());
            for item in db::manifest_items(page) {
                let db::ManifestItem { offset, key, version, index: position } = item?;
                let id = ChunkId { bucket: segment.bucket, key, version, index: position };
                let place = Place { segment: segment.id(), offset };
                let entry = index.table.chunk(index.tagger.tags(id), |_| false);
                chunks.extend(entry.filter(|it| it.place == Some(place)).map(|entry| Chunk {
                    id: id.into(),
                    entry,
                    place,
                }));
            }
            Ok(if chunks.len() < ROUND_CHUNKS { Step::Next } else { Step::Stop })
        })?;
        Ok((pages.len() > known).then_some(chunks))
    }

    /// Carries forward what deserves it and drops the rest.
    fn settle(&mut self, chunks: Vec<Chunk>) -> Result<()> {
        let (plan, now_ms) = (self.victim.plan, unix_ms());
        let (mut kept, dropped): (Vec<_>, Vec<_>) = chunks.into_iter().partition(|chunk| self.keeps(chunk, now_ms));
        let loss = match plan {
            Plan::Discard => Loss::Damaged,
            Plan::Evict => Loss::Evicted,
            Plan::Compact | Plan::Drain => Loss::Lapsed,
        };
        let mut fates: Vec<_> = dropped.into_iter().map(|chunk| (chunk, Fate::Lost(loss))).collect();
        kept.sort_unstable_by_key(|chunk| (chunk.is_pinned(), chunk.place.offset));
        let mut kept = kept.into_iter().peekable();
        let mut copied = Ok(());
        while let Some(first) = kept.next().filter(|_| copied.is_ok()) {
            let window_end = first.bytes().start + WINDOW_BYTES;
            let mut run = vec![first];
            while let Some(next) = kept.next_if(|next| {
                let (first, start) = (&run[0], next.bytes().start);
                let is_near = start > first.bytes().start && next.bytes().end <= window_end;
                is_near && first.is_packed() && next.is_packed() && first.is_pinned() == next.is_pinned()
            }) {
                run.push(next);
            }
            copied = self.copy(run, &mut fates);
            // A drain waits for other drives' reclaimers, so it may not hold one of their segments meanwhile.
            if plan == Plan::Drain {
                self.record(std::mem::take(&mut fates))?;
            }
        }
        self.record(fates).and(copied)
    }

    fn record(&mut self, fates: Vec<(Chunk, Fate)>) -> Result<()> {
        let plan = self.victim.plan;
        // Copies are durable before any entry points at them, so a power cut cannot lose what was safe before.
        for drive in std::mem::take(&mut self.unflushed) {
            drive.flush().map_err(|cause| crate::error::io("flush", &drive.path, cause))?;
        }
        if !fates.is_empty() {
            self.commit(move |batch| {
                for (Chunk { id, entry, place }, fate) in fates {
                    let heat = entry.heat.saturating_sub((plan == Plan::Evict).into());
                    match fate {
                        Fate::Lost(loss) => batch.lose_chunk(id.id(), place, loss),
                        Fate::Moved(to, _writing) => batch.move_chunk(id.id(), place, to, heat),
                    }
                }
            })?;
        }
        Ok(())
    }

    fn keeps(&mut self, chunk: &Chunk, now_ms: u64) -> bool {
        let (allowance, bytes) = (&mut self.victim.allowance, chunk.bytes().len());
        // One read is what any scan gives a chunk.
        let is_hot = chunk.entry.heat >= if self.victim.segment.stream == Stream::Hot { 1 } else { HOT_HEAT };
        let keeps = match self.victim.plan {
            _ if !chunk.entry.is_live(now_ms) => false,
            Plan::Discard => false,
            Plan::Compact | Plan::Drain => true,
            Plan::Evict => chunk.is_pinned() || is_hot && allowance.admits(chunk.entry.heat, bytes),
        };
        if keeps && !chunk.is_pinned() {
            allowance.spend(bytes as u64);
            self.carried_bytes += bytes as u64;
        }
        keeps
    }

    /// Copies one large chunk, or small ones that lie near each other, with one read and one write.
    fn copy(&mut self, run: Vec<Chunk>, fates: &mut Vec<(Chunk, Fate)>) -> Result<()> {
        let (shared, segment, plan) = (self.shared, self.victim.segment.clone(), self.victim.plan);
        let (first, last) = (&run[0], &run[run.len() - 1]);
        let window = record::aligned(&(first.bytes().start..last.bytes().end), PAGE_BYTES);
        let (packed, pinned) = (first.is_packed(), first.is_pinned());
        let mut buffer = self.take_buffer()?;

        // Small records are read a page in, which leaves room for the tail of the page that they will continue.
        let mut front = buffer.split_to(if packed { PAGE_BYTES } else { 0 });
        let margin = front.len();
        let (back, read) = block_on(segment.transfer(Via::Thread, Io::Read, buffer, std::slice::from_ref(&window)));
        front.join(back).expect("it was just split");
        let buffer = self.buffer.insert(front);
        match read {
            Ok(()) => {}
            Err(cause) if !is_drive_fault(&cause) => return Err(crate::error::io("read", &segment.drive.path, cause)),
            Err(_) => {
                fates.extend(run.into_iter().map(|chunk| (chunk, Fate::Lost(Loss::Damaged))));
                return Ok(());
            }
        }

        let bytes = run.iter().map(|chunk| chunk.bytes().len()).sum();
        let stream = match (plan, segment.stream) {
            _ if pinned => Stream::Pinned,
            (Plan::Evict, _) | (_, Stream::Hot) => Stream::Hot,
            _ => Stream::Fresh,
        };
        let request = |source| Request { bucket: segment.bucket, bytes, packed, stream, source };
        let placed = match plan {
            Plan::Drain => {
                block_on(shared.space.place(request(Source::Drained(segment.drive.id)), || shared.index.check()))
            }
            _ => shared.space.place_now(request(Source::Carried(segment.drive.id))),
        };
        let placement = match placed {
            Err(error) if error.kind() == Kind::Full && plan == Plan::Evict && !pinned => {
                fates.extend(run.into_iter().map(|chunk| (chunk, Fate::Lost(Loss::Evicted))));
                return Ok(());
            }
            placed => Arc::new(placed?),
        };
        let mut at = placement.tail.len();
        for chunk in run.iter().filter(|_| packed) {
            let start = margin + chunk.bytes().start - window.start;
            buffer.copy_within(start..start + chunk.bytes().len(), at);
            at += chunk.bytes().len();
        }
        let (buffer, written) = block_on(shared.write_placed(Via::Thread, &placement, bytes, self.take_buffer()?));
        *self.buffer = Some(buffer);
        written?;
        shared.counters.carried_bytes.add(bytes as u64);
        if !self.unflushed.iter().any(|drive| drive.id == placement.segment.drive.id) {
            self.unflushed.push(placement.segment.drive.clone());
        }
        let mut offset = placement.offset;
        for chunk in run {
            let to = Place { segment: placement.segment.id(), offset: offset as u32 };
            offset += chunk.bytes().len();
            fates.push((chunk, Fate::Moved(to, placement.clone())));
        }
        Ok(())
    }

    fn take_buffer(&mut self) -> Result<Buffer> {
        Ok(self.buffer.take().map_or_else(|| aligned_buffer(MAX_FOOTPRINT_BYTES), Ok)?)
    }

    /// Removes the segment from the index, and syncs so that no entry can ever point into its units again.
    fn release(&self, mut rows: Vec<Vec<u8>>) -> Result<()> {
        let segment: &Segment = &self.victim.segment;
        rows.push(db::segment_key(segment.sequence));
        let last_round = (rows.len() - 1) / ROUND_CHUNKS;
        for (round, rows) in rows.chunks(ROUND_CHUNKS).map(<[_]>::to_vec).enumerate() {
            self.commit(move |batch| {
                rows.iter().for_each(|key| batch.set_row(key, None));
                if round == last_round {
                    batch.require_sync();
                }
            })?;
        }
        Ok(())
    }
}
