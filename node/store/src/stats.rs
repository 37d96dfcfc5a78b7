//! What the store reports, and counters that many workers can raise without sharing a cache line.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use headrace_proto::DriveId;

#[derive(Clone, Debug)]
pub struct Stats {
    pub drives: Vec<DriveStats>,
    /// Entries in the memory index, and the heap that they take.
    pub index_entries: u64,
    pub index_bytes: u64,
    pub tier_capacity_bytes: u64,
    pub tier_used_bytes: u64,
    pub tier_hits: u64,
    pub tier_misses: u64,
    /// Copied forward, or to another drive, so that a segment could be freed.
    pub carried_bytes: u64,
    pub evicted_bytes: u64,
    pub checksum_failures: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BucketUsage {
    /// Heads on this node.
    pub objects: u64,
    /// Payload of the chunks on this node that are not dead.
    pub bytes: u64,
    /// Their drive space, without those that have expired. A quota limits this.
    pub live_bytes: u64,
    /// Drive space of pinned chunks that have not expired, and what pinned empty objects count as.
    pub pinned_bytes: u64,
    /// Drive space, with what dead and replaced chunks still take.
    pub drive_bytes: u64,
}

#[derive(Clone, Debug)]
pub struct DriveStats {
    pub id: DriveId,
    pub path: PathBuf,
    pub state: DriveState,
    pub capacity_bytes: u64,
    pub used_bytes: u64,
    pub reads: IoStats,
    pub writes: IoStats,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DriveState {
    Serving,
    /// Being removed: still read, no longer written.
    Draining,
    Failed,
    /// The index knew it, but it was not there at start.
    Missing,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct IoStats {
    pub count: u64,
    pub bytes: u64,
    pub errors: u64,
    pub in_flight: u64,
    pub latency_sum: Duration,
}

const STRIPES: usize = 32;

#[derive(Default)]
#[repr(align(128))]
struct Stripe<T>(T);

/// A copy of `T` for each thread, or nearly.
#[derive(Default)]
struct Striped<T>(Box<[Stripe<T>; STRIPES]>);

impl<T> Striped<T> {
    fn mine(&self) -> &T {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static STRIPE: usize = THREADS.fetch_add(1, Relaxed) % STRIPES);
        &self.0[STRIPE.with(|stripe| *stripe)].0
    }

    fn sum(&self, field: impl Fn(&T) -> &AtomicU64) -> u64 {
        self.0.iter().map(|stripe| field(&stripe.0).load(Relaxed)).sum()
    }
}

#[derive(Default)]
pub struct Counter(Striped<AtomicU64>);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.mine().fetch_add(amount, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.sum(|count| count)
    }
}

#[derive(Default)]
pub struct Counters {
    pub tier_hits: Counter,
    pub tier_misses: Counter,
    pub carried_bytes: Counter,
    pub evicted_bytes: Counter,
    pub checksum_failures: Counter,
}

#[derive(Default)]
struct IoCounts {
    started: AtomicU64,
    finished: AtomicU64,
    bytes: AtomicU64,
    errors: AtomicU64,
    latency_ns: AtomicU64,
}

#[derive(Default)]
pub struct IoCounters(Striped<IoCounts>);

impl IoCounters {
    /// Like `finish`, not inlined, so that a profile shows what it costs.
    #[inline(never)]
    pub fn start(&self) -> Instant {
        self.0.mine().started.fetch_add(1, Relaxed);
        Instant::now()
    }

    /// `moved` is `None` after an error.
    #[inline(never)]
    pub fn finish(&self, started: Instant, moved: Option<usize>) {
        let counts = self.0.mine();
        match moved {
            Some(bytes) => counts.bytes.fetch_add(bytes as u64, Relaxed),
            None => counts.errors.fetch_add(1, Relaxed),
        };
        counts.latency_ns.fetch_add(started.elapsed().as_nanos() as u64, Relaxed);
        counts.finished.fetch_add(1, Relaxed);
    }

    pub fn in_flight(&self) -> u64 {
        let finished = self.0.sum(|counts| &counts.finished);
        self.0.sum(|counts| &counts.started).saturating_sub(finished)
    }

    pub fn get(&self) -> IoStats {
        IoStats {
            count: self.0.sum(|counts| &counts.finished),
            bytes: self.0.sum(|counts| &counts.bytes),
            errors: self.0.sum(|counts| &counts.errors),
            in_flight: self.in_flight(),
            latency_sum: Duration::from_nanos(self.0.sum(|counts| &counts.latency_ns)),
        }
    }
}
