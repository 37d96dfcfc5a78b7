//! Writing chunks: to the drive first, then to the index.

use std::ops::Range;

use headrace_fabric::Buffer;
use headrace_proto::checksum::sums_len;
use headrace_proto::{BucketId, CHUNK_BYTES, ChunkId, Error, MAX_CHUNKS, Result, check_key, unix_ms};
use tokio::sync::oneshot;

use crate::drive::{ERRORS_TO_FAIL, Via};
use crate::index::{Entry, Place, Written};
use crate::record::{self, PAGE_BYTES};
use crate::segment::{Stream, Unindexed};
use crate::space::{Placement, Request, Source};
use crate::store::Shared;
use crate::{Io, OwnedChunkId, Store, error};

/// The memory for one write. The caller fills `buffer[payload]`, which is its front; the store uses the rest.
#[derive(Debug)]
pub struct Incoming {
    pub buffer: Buffer,
    pub payload: Range<usize>,
}

/// A chunk on its way to a drive.
pub struct Pending {
    pub id: OwnedChunkId,
    pub len: usize,
    pub head_follows: bool,
    pub is_moving: bool,
    pub reply: oneshot::Sender<Result<()>>,
    /// Who wants the memory back once the drive has finished with it.
    pub lender: Option<oneshot::Sender<Buffer>>,
}

/// Only chunks with the same one share a write.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct LaneId {
    bucket: BucketId,
    is_moving: bool,
}

impl Pending {
    pub fn lane(&self) -> LaneId {
        LaneId { bucket: self.id.bucket, is_moving: self.is_moving }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Chunk,
    ChunkBeforeHead,
    Move,
}

impl Store {
    /// Takes all the memory that writing `len` bytes needs, waiting for it in turn.
    pub async fn reserve(&self, id: ChunkId<'_>, len: usize) -> Result<Incoming> {
        check_key(id.key)?;
        if !(1..=CHUNK_BYTES).contains(&len) || id.index >= MAX_CHUNKS {
            return Err(Error::invalid(format!("chunk {} of {len} bytes cannot be part of an object", id.index)));
        }
        let buffer = self.shared().transfers.lease(record::footprint(len, id.key.len())).await;
        Ok(Incoming { buffer, payload: 0..len })
    }

    /// Stores a chunk, unless it is here already. Runs on a worker. Once polled, it goes on even if it is dropped.
    ///
    /// With `head_follows`, a first chunk is readable at once but survives a crash only after the `write_head` of
    /// its version.
    pub async fn write(&self, id: ChunkId<'_>, sums: &[u8], incoming: Incoming, head_follows: bool) -> Result<()> {
        let purpose = if head_follows { Purpose::ChunkBeforeHead } else { Purpose::Chunk };
        self.write_lent(id, sums, incoming, purpose, None).await
    }

    /// [`Self::reserve`] and [`Self::write`] for a chunk that is in other memory already.
    pub async fn write_copy(&self, id: ChunkId<'_>, sums: &[u8], bytes: &[u8]) -> Result<()> {
        self.write_bytes(id, sums, bytes, Purpose::Chunk).await
    }

    /// [`Self::write_copy`] for a chunk that comes with its partition, and so takes no more of the cluster's quota.
    pub async fn write_moved(&self, id: ChunkId<'_>, sums: &[u8], bytes: &[u8]) -> Result<()> {
        self.write_bytes(id, sums, bytes, Purpose::Move).await
    }

    async fn write_bytes(&self, id: ChunkId<'_>, sums: &[u8], bytes: &[u8], purpose: Purpose) -> Result<()> {
        let mut incoming = self.reserve(id, bytes.len()).await?;
        incoming.buffer[incoming.payload.clone()].copy_from_slice(bytes);
        self.write_lent(id, sums, incoming, purpose, None).await
    }

    /// [`Self::write`] for a caller who serves the payload too, even if there is no room to store it. The memory
    /// comes back unless the chunk was here already or the store does not serve.
    pub async fn write_and_return(
        &self,
        id: ChunkId<'_>,
        sums: &[u8],
        incoming: Incoming,
    ) -> (Option<Buffer>, Result<()>) {
        let (lender, returned) = oneshot::channel();
        let result = self.write_lent(id, sums, incoming, Purpose::Chunk, Some(lender)).await;
        (returned.await.ok(), result)
    }

    async fn write_lent(
        &self,
        id: ChunkId<'_>,
        sums: &[u8],
        incoming: Incoming,
        purpose: Purpose,
        lender: Option<oneshot::Sender<Buffer>>,
    ) -> Result<()> {
        let shared = self.shared();
        let (Incoming { mut buffer, payload }, index) = (incoming, &shared.index);
        let len = payload.len();
        if payload.start != 0 || len == 0 || buffer.len() != record::footprint(len, id.key.len()) {
            return Err(Error::invalid("the memory was not reserved for this chunk"));
        }
        if sums.len() != sums_len(len) {
            return Err(Error::invalid(format!("{len} bytes need {} bytes of checksums", sums_len(len))));
        }
        index.check()?;
        // A dead or expired copy may be freed at any moment; committing a new one revives whichever is left.
        let present = index.table.chunk(index.tagger.tags(id), |_| false);
        if present.is_some_and(|entry| entry.is_live(unix_ms())) {
            return Ok(());
        }
        record::finish(&mut buffer, len, sums, id);
        let (reply, answer) = oneshot::channel();
        let (head_follows, is_moving) =
            (purpose == Purpose::ChunkBeforeHead && present.is_none(), purpose == Purpose::Move);
        let pending = Pending { id: id.into(), len, head_follows, is_moving, reply, lender };
        if record::is_packed(len) {
            shared.pack(pending, buffer);
        } else {
            // On its own, because the segment must not be reused before the drive has finished with it.
            let shared = shared.clone();
            headrace_ring::spawn(async move {
                let (buffer, written) = shared.append(pending.lane(), buffer.len(), false, buffer, |_, _| ()).await;
                shared.enter(written, vec![(pending, buffer)]);
            })
            .detach();
        }
        answer.await.unwrap_or_else(|_| Err(index.check().err().unwrap_or_else(error::closed)))
    }
}

impl Shared {
    /// Finds a place for new records and writes them there, on another drive if one fails. `fill` puts them in the
    /// buffer, at the position that it is given.
    pub async fn append(
        &self,
        LaneId { bucket, is_moving }: LaneId,
        bytes: usize,
        packed: bool,
        mut buffer: Buffer,
        fill: impl Fn(&mut [u8], usize),
    ) -> (Buffer, Result<Placement>) {
        let (mut avoid, mut attempts) = (None, 0);
        loop {
            let request =
                Request { bucket, bytes, packed, stream: Stream::Fresh, source: Source::Writer { avoid, is_moving } };
            let placement = match self.space.place(request, || self.index.check()).await {
                Ok(placement) => placement,
                Err(error) => return (buffer, Err(error)),
            };
            fill(&mut buffer, placement.tail.len());
            let result;
            (buffer, result) = self.write_placed(Via::Ring, &placement, bytes, buffer).await;
            attempts += 1;
            match result {
                Ok(()) => return (buffer, Ok(placement)),
                Err(error) if attempts >= ERRORS_TO_FAIL => return (buffer, Err(error)),
                Err(_) => avoid = Some(placement.segment.drive.id),
            }
        }
    }

    /// Writes the `bytes` of records that start in `buffer` right after room for the placement's tail.
    pub async fn write_placed(
        &self,
        via: Via,
        Placement { segment, offset, tail, .. }: &Placement,
        bytes: usize,
        mut buffer: Buffer,
    ) -> (Buffer, Result<()>) {
        let (pages, filled) = (record::aligned(&(*offset..offset + bytes), PAGE_BYTES), tail.len() + bytes);
        buffer[..tail.len()].copy_from_slice(tail);
        buffer[filled..pages.len()].fill(0);
        let (buffer, result) = segment.transfer(via, Io::Write, buffer, &[pages]).await;
        match &result {
            Ok(()) if !filled.is_multiple_of(PAGE_BYTES) => {
                self.space.keep_tail(segment, offset + bytes, &buffer[filled - filled % PAGE_BYTES..filled]);
            }
            Ok(()) => {}
            Err(_) => self.space.wake_if_failed(&segment.drive),
        }
        let failed = |cause| Error::unavailable(format!("cannot write to the drive {:?}: {cause}", segment.drive.path));
        (buffer, result.map_err(failed))
    }

    /// Enters records that were written end to end, and answers their writers.
    pub fn enter(&self, written: Result<Placement>, records: Vec<(Pending, Buffer)>) {
        let records = records.into_iter().map(|(mut pending, record)| {
            let bytes = record.len();
            drop(pending.lender.take().map(|lender| lender.send(record)));
            (pending, bytes)
        });
        let placement = match written {
            Ok(placement) => placement,
            Err(error) => return records.for_each(|(it, _)| drop(it.reply.send(Err(error.clone())))),
        };
        // Their jobs are queued while the placement holds the segment, so a reclaimer's own come after them.
        let (segment, mut offset, now_ms) = (&placement.segment, placement.offset, unix_ms());
        for (Pending { id, len, head_follows, reply, .. }, bytes) in records {
            let entry =
                Entry::of_chunk(id.version, len, Place { segment: segment.id(), offset: offset as u32 }, now_ms);
            self.index.add(
                Written { id, entry, _counted: Unindexed::new(segment.clone(), bytes) },
                head_follows,
                reply,
            );
            offset += bytes;
        }
    }
}
