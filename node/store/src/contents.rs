//! How much of a segment, and of its whole bucket, is worth keeping. Chunks stop counting once they expire.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::ChunkState;

/// Chunks that expire within one such period are counted together, and as expired from its start.
const EXPIRY_STEP_MS: u64 = 250;

/// In drive bytes.
#[derive(Default)]
pub struct Contents {
    /// A segment's contents also count in its bucket's.
    bucket: Option<Arc<Self>>,
    chunks: AtomicI64,
    /// These two include what has expired.
    live_bytes: AtomicI64,
    pinned_bytes: AtomicI64,
    /// Spares the lock where nothing ever expires.
    has_expiries: AtomicBool,
    expiries: Mutex<Expiries>,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Bytes {
    live: i64,
    pinned: i64,
}

#[derive(Default)]
struct Expiries {
    /// By step. All are after `last_step`.
    ahead: BTreeMap<u64, Bytes>,
    last_step: u64,
    expired: Bytes,
}

/// Counts a record as live in its bucket from when it gets its place until its segment counts it.
pub struct InFlight(Arc<Contents>, i64);

impl Contents {
    pub fn within(bucket: Arc<Self>) -> Self {
        Self { bucket: Some(bucket), ..Self::default() }
    }

    /// Counts a chunk in (`sign` 1) or out (-1).
    pub fn count(&self, sign: i64, footprint: usize, state: ChunkState, expires_ms: u64) {
        self.chunks.fetch_add(sign, Relaxed);
        if state != ChunkState::Dead {
            let live = sign * footprint as i64;
            self.add(Bytes { live, pinned: if state == ChunkState::Pinned { live } else { 0 } }, expires_ms);
        }
    }

    /// Counts bytes that the index does not have yet in or out.
    pub fn count_unindexed(&self, bytes: i64) {
        self.add(Bytes { live: bytes, pinned: 0 }, 0);
    }

    pub fn count_in_flight(self: &Arc<Self>, bytes: usize) -> InFlight {
        self.count_unindexed(bytes as i64);
        InFlight(self.clone(), bytes as i64)
    }

    fn add(&self, bytes: Bytes, expires_ms: u64) {
        self.live_bytes.fetch_add(bytes.live, Relaxed);
        self.pinned_bytes.fetch_add(bytes.pinned, Relaxed);
        if expires_ms != 0 {
            self.has_expiries.store(true, Relaxed);
            self.expiries.lock().add(bytes, expires_ms / EXPIRY_STEP_MS);
        }
        if let Some(bucket) = &self.bucket {
            bucket.add(bytes, expires_ms);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.chunks.load(Relaxed) == 0
    }

    pub fn live_bytes(&self, now_ms: u64) -> u64 {
        (self.live_bytes.load(Relaxed) - self.expired(now_ms).live).max(0) as u64
    }

    pub fn pinned_bytes(&self, now_ms: u64) -> u64 {
        (self.pinned_bytes.load(Relaxed) - self.expired(now_ms).pinned).max(0) as u64
    }

    pub fn expired_bytes(&self, now_ms: u64) -> u64 {
        self.expired(now_ms).live as u64
    }

    pub fn expired_pinned_bytes(&self, now_ms: u64) -> u64 {
        self.expired(now_ms).pinned as u64
    }

    fn expired(&self, now_ms: u64) -> Bytes {
        if !self.has_expiries.load(Relaxed) {
            return Bytes::default();
        }
        self.expiries.lock().advance(now_ms / EXPIRY_STEP_MS)
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.count_unindexed(-self.1);
    }
}

impl Expiries {
    fn add(&mut self, bytes: Bytes, step: u64) {
        if step <= self.last_step {
            return self.expired.add(bytes);
        }
        let sum = self.ahead.entry(step).or_default();
        sum.add(bytes);
        if *sum == Bytes::default() {
            self.ahead.remove(&step);
        }
    }

    /// Returns all that has expired by `step`.
    fn advance(&mut self, step: u64) -> Bytes {
        self.last_step = self.last_step.max(step);
        while let Some(first) = self.ahead.first_entry().filter(|first| *first.key() <= step) {
            self.expired.add(first.remove());
        }
        self.expired
    }
}

impl Bytes {
    fn add(&mut self, other: Self) {
        self.live += other.live;
        self.pinned += other.pinned;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_chunk_stops_counting_when_it_expires_and_is_counted_out_only_once() {
        let bucket = Arc::<Contents>::default();
        let segment = Contents::within(bucket.clone());
        let chunks = [(1, ChunkState::Live, 0), (10, ChunkState::Pinned, 1000), (100, ChunkState::Live, 2000)];
        let count = |sign| chunks.iter().for_each(|&(bytes, state, at)| segment.count(sign, bytes, state, at));
        let both = |now| [&segment, &*bucket].map(|it| (it.live_bytes(now), it.pinned_bytes(now)));
        count(1);
        assert_eq!(both(999), [(111, 10); 2]);
        assert_eq!(both(1000), [(101, 0); 2]);
        count(-1);
        assert_eq!((both(3000), bucket.expired_bytes(3000)), ([(0, 0); 2], 0));
    }
}
