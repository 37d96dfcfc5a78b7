//! A segment: one bucket's records, appended in order to units of one drive, and freed together.
//!
//! It grows a unit at a time, so an open segment holds no space that it does not use, and any free units will do.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures::executor::block_on;
use headrace_fabric::Buffer;
use headrace_proto::BucketId;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Io;
use crate::contents::Contents;
use crate::drive::{Drive, Extent, Via};

/// The low bits of a segment's sequence number. Never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SegmentId(pub u32);

/// Each has its own open segments, so that chunks with the same prospects lie together.
#[derive(Clone, Copy, PartialEq)]
pub enum Stream {
    Fresh,
    /// Carried forward because they were read.
    Hot,
    /// Carried forward because they are pinned. Once gathered they stay where they are.
    Pinned,
}

pub struct Segment {
    /// Orders the node's segments by age.
    pub sequence: u64,
    pub bucket: BucketId,
    /// Like the heat that it rests on, this starts afresh after a restart.
    pub stream: Stream,
    pub drive: Arc<Drive>,
    pub units: RwLock<Vec<u32>>,
    /// How many of `units` the index has on disk.
    pub saved_units: AtomicUsize,
    /// The end of the last record.
    pub end: AtomicUsize,
    /// Held from the moment that a record gets its place until the index knows of it.
    pub writers: Gate,
    pub readers: Gate,
    pub contents: Contents,
}

impl Segment {
    pub fn new(
        sequence: u64,
        (bucket, bucket_contents): (BucketId, Arc<Contents>),
        stream: Stream,
        drive: Arc<Drive>,
        units: Vec<u32>,
    ) -> Arc<Self> {
        // A stored segment reached into its last unit, even if the records there have gone.
        let end = units.len().saturating_sub(1) * drive.unit_bytes();
        Arc::new(Self {
            sequence,
            bucket,
            stream,
            drive,
            saved_units: units.len().into(),
            units: units.into(),
            end: end.into(),
            writers: Gate::new(),
            readers: Gate::new(),
            contents: Contents::within(bucket_contents),
        })
    }

    pub fn id(&self) -> SegmentId {
        SegmentId(self.sequence as u32)
    }

    pub fn len(&self) -> usize {
        self.end.load(Relaxed)
    }

    pub fn unit_count(&self) -> usize {
        self.units.read().len()
    }

    /// Moves aligned `spans` of the segment to or from consecutive parts of `buffer`.
    pub async fn transfer(&self, via: Via, io: Io, buffer: Buffer, spans: &[Range<usize>]) -> (Buffer, io::Result<()>) {
        self.drive.transfer(via, io, buffer, &self.extents(spans)).await
    }

    /// As few transfers as the units' positions and the drive's limit allow.
    fn extents(&self, spans: &[Range<usize>]) -> SmallVec<Extent, 8> {
        let (units, unit_bytes, limit) = (self.units.read(), self.drive.unit_bytes(), self.drive.max_transfer_bytes());
        let mut extents = SmallVec::<Extent, 8>::new();
        for span in spans {
            let mut at = span.start;
            while at < span.end {
                let offset = u64::from(units[at / unit_bytes]) * unit_bytes as u64 + (at % unit_bytes) as u64;
                if !extents.last().is_some_and(|last| last.offset + last.len as u64 == offset && last.len < limit) {
                    extents.push(Extent { offset, len: 0 });
                }
                let last = extents.last_mut().expect("just made sure of one");
                let len = (span.end - at).min(unit_bytes - at % unit_bytes).min(limit - last.len);
                last.len += len;
                at += len;
            }
        }
        extents
    }
}

/// Counts those who use a segment, so that it is not freed under them.
pub struct Gate(Arc<Semaphore>);

pub type Pass = OwnedSemaphorePermit;

impl Gate {
    const PASSES: u32 = 1 << 28;

    fn new() -> Self {
        Self(Arc::new(Semaphore::new(Self::PASSES as usize)))
    }

    pub fn enter(&self) -> Option<Pass> {
        self.0.clone().try_acquire_owned().ok()
    }

    pub fn is_empty(&self) -> bool {
        self.0.available_permits() == Self::PASSES as usize
    }

    /// Lets nobody else in, and blocks until all have left or the gate is [abandoned](Self::abandon).
    pub fn drain(&self) {
        let _all = block_on(self.0.acquire_many(Self::PASSES));
        self.0.close();
    }

    pub fn abandon(&self) {
        self.0.close();
    }
}

/// Counts a written record as live until the index has it, so that it is not taken for waste.
pub struct Unindexed(Arc<Segment>, usize);

impl Unindexed {
    pub fn new(segment: Arc<Segment>, footprint: usize) -> Self {
        segment.contents.count_unindexed(footprint as i64);
        Self(segment, footprint)
    }
}

impl Drop for Unindexed {
    fn drop(&mut self) {
        self.0.contents.count_unindexed(-(self.1 as i64));
    }
}
