//! What requests add to the metrics. Each thread has counts of its own, whose lock only a scrape ever contends for.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use headrace_proto::{BucketId, Kind, frame::Operation};
use headrace_store::Tier;
use parking_lot::Mutex;

/// One request in this many is timed, since reading the clock costs more than all the counting. A prime does not keep
/// hitting the same place in batches.
const TIME_EVERY: u64 = 17;
pub const DURATION_BOUNDS_US: [u64; 14] =
    [10, 25, 50, 100, 250, 500, 1000, 2500, 10_000, 25_000, 100_000, 250_000, 1_000_000, 10_000_000];
pub const OPERATIONS: [&str; 6] = ["get", "read", "put", "write", "delete", "other"];
pub const TIERS: [(Tier, &str); 3] = [(Tier::Memory, "memory"), (Tier::Drive, "drive"), (Tier::Origin, "origin")];

#[derive(Clone, Copy)]
pub enum Transport {
    Tcp,
    Tls,
    Local,
    Rdma,
}

pub const TRANSPORTS: [&str; 4] = ["tcp", "tls", "local", "rdma"];

/// An index into [`OPERATIONS`].
pub fn classify(operation: &Operation) -> usize {
    match operation {
        Operation::Get { .. } => 0,
        Operation::Read { .. } => 1,
        Operation::Put { .. } => 2,
        Operation::Write { .. } => 3,
        Operation::Delete => 4,
        _ => 5,
    }
}

/// One request on the data plane.
pub struct Request {
    pub operation: usize,
    pub transport: Transport,
    pub bucket: BucketId,
    pub arrived: Instant,
    pub received_bytes: usize,
}

/// What a request that succeeded has found.
pub struct Found {
    pub is_hit: bool,
    pub sent: Option<(Tier, usize)>,
}

#[derive(Default)]
pub struct Counts {
    pub operations: [OperationCounts; OPERATIONS.len()],
    /// Payload sent and received.
    pub transport_bytes: [[u64; 2]; TRANSPORTS.len()],
    pub buckets: BTreeMap<BucketId, BucketCounts>,
    pub errors: Vec<(Kind, u64)>,
    pub fallbacks: u64,
}

#[derive(Default)]
pub struct OperationCounts {
    pub requests: u64,
    /// Of the timed requests, by the first bound that each is within. The last has no bound.
    pub durations: [u64; DURATION_BOUNDS_US.len() + 1],
    pub duration_sum: Duration,
}

#[derive(Clone, Copy, Default)]
pub struct BucketCounts {
    /// Misses, then hits.
    pub lookups: [u64; 2],
    /// By tier.
    pub reads: [u64; TIERS.len()],
    pub read_bytes: [u64; TIERS.len()],
}

/// Only workers and Tokio's own threads count, and they last as long as the node.
static THREADS: Mutex<Vec<Arc<Mutex<Counts>>>> = Mutex::new(Vec::new());

thread_local! {
    static MINE: Arc<Mutex<Counts>> = {
        let counts = Arc::<Mutex<Counts>>::default();
        THREADS.lock().push(counts.clone());
        counts
    };
}

/// Not inlined, so that a profile shows what it costs.
#[inline(never)]
pub fn request(request: &Request, outcome: Result<Found, Kind>) {
    MINE.with(|counts| {
        let counts = &mut *counts.lock();
        let operation = &mut counts.operations[request.operation];
        if operation.requests.is_multiple_of(TIME_EVERY) {
            let duration = request.arrived.elapsed();
            operation.durations[DURATION_BOUNDS_US.partition_point(|&us| Duration::from_micros(us) < duration)] += 1;
            operation.duration_sum += duration;
        }
        operation.requests += 1;
        counts.transport_bytes[request.transport as usize][1] += request.received_bytes as u64;
        let Found { is_hit, sent } = match outcome {
            Ok(found) => found,
            Err(kind) => return counts.add_errors(kind, 1),
        };
        let bucket = counts.buckets.entry(request.bucket).or_default();
        bucket.lookups[usize::from(is_hit)] += u64::from(OPERATIONS[request.operation] == "get");
        if let Some((tier, len)) = sent {
            bucket.reads[tier as usize] += 1;
            bucket.read_bytes[tier as usize] += len as u64;
            counts.transport_bytes[request.transport as usize][0] += len as u64;
        }
    });
}

/// Keys that were looked up over gRPC, each as whether it was a hit.
pub fn lookups(bucket: BucketId, hits: impl Iterator<Item = bool>) {
    MINE.with(|counts| {
        let counts = &mut *counts.lock();
        let bucket = counts.buckets.entry(bucket).or_default();
        hits.for_each(|is_hit| bucket.lookups[usize::from(is_hit)] += 1);
    });
}

pub fn fallback() {
    MINE.with(|counts| counts.lock().fallbacks += 1);
}

/// Drops the counts of buckets that no longer exist.
pub fn keep_buckets(exists: impl Fn(BucketId) -> bool) {
    THREADS.lock().iter().for_each(|thread| thread.lock().buckets.retain(|&id, _| exists(id)));
}

/// The sum over all threads, for the buckets that exist.
pub fn total(exists: impl Fn(BucketId) -> bool) -> Counts {
    keep_buckets(exists);
    let add = |sums: &mut [u64], parts: &[u64]| sums.iter_mut().zip(parts).for_each(|(sum, part)| *sum += part);
    let mut total = Counts::default();
    for thread in THREADS.lock().iter() {
        let thread = thread.lock();
        for (id, part) in &thread.buckets {
            let sum = total.buckets.entry(*id).or_default();
            add(&mut sum.lookups, &part.lookups);
            add(&mut sum.reads, &part.reads);
            add(&mut sum.read_bytes, &part.read_bytes);
        }
        for (sum, part) in total.operations.iter_mut().zip(&thread.operations) {
            sum.requests += part.requests;
            sum.duration_sum += part.duration_sum;
            add(&mut sum.durations, &part.durations);
        }
        add(total.transport_bytes.as_flattened_mut(), thread.transport_bytes.as_flattened());
        thread.errors.iter().for_each(|&(kind, count)| total.add_errors(kind, count));
        total.fallbacks += thread.fallbacks;
    }
    total
}

impl Counts {
    fn add_errors(&mut self, kind: Kind, count: u64) {
        match self.errors.iter_mut().find(|(known, _)| *known == kind) {
            Some((_, sum)) => *sum += count,
            None => self.errors.push((kind, count)),
        }
    }
}
