//! The gets and puts of a benchmark: as many lanes as its depth, each with one call in flight.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use headrace::{Bucket, Buffer, PutOptions};
use indicatif::ProgressBar;
use tokio::task::JoinSet;

use super::pattern::Pattern;

/// What the lanes share.
pub struct Workload {
    pub pattern: Pattern,
    pub objects: u64,
    pub write_percent: u8,
    pub compare_every: u64,
}

/// One call at a time, on registered memory of its own.
pub struct Lane {
    bucket: Bucket,
    workload: Arc<Workload>,
    /// Each is away while a call has it.
    source: Option<Buffer>,
    target: Option<Buffer>,
}

/// The calls that were completed.
pub struct Counts {
    pub hits: u64,
    pub misses: u64,
    pub puts: u64,
    /// Of hits and puts.
    pub latency_ns: Histogram<u64>,
}

impl Counts {
    fn new() -> Self {
        Self { hits: 0, misses: 0, puts: 0, latency_ns: Histogram::new(2).expect("a valid precision") }
    }
}

/// Shares `count` lanes out among the handles.
pub fn lanes(buckets: &[Bucket], workload: &Arc<Workload>, count: usize) -> Result<Vec<Lane>> {
    let size = workload.pattern.size();
    let mut memory = buckets[0].client().allocate(2 * size * count)?;
    let lane = |bucket: &Bucket| {
        let (mut source, target) = (memory.split_to(size), memory.split_to(size));
        workload.pattern.fill(&mut source);
        Lane { bucket: bucket.clone(), workload: workload.clone(), source: Some(source), target: Some(target) }
    };
    Ok(buckets.iter().cycle().take(count).map(lane).collect())
}

/// Puts every object once.
pub async fn fill(lanes: &mut Vec<Lane>, bar: &ProgressBar) -> Result<()> {
    let count = lanes.len();
    let fill_share = |index, mut lane: Lane| {
        let bar = bar.clone();
        async move {
            for object in (index as u64..lane.workload.objects).step_by(count) {
                lane.put(object).await?;
                bar.inc(lane.workload.pattern.size() as u64);
            }
            Ok((lane, ()))
        }
    };
    on_each(lanes, count, fill_share).await.map(drop)
}

/// Keeps `depth` calls on random objects in flight for `duration`.
pub async fn run(lanes: &mut Vec<Lane>, depth: usize, duration: Duration) -> Result<Counts> {
    let started = Instant::now();
    let mut total = Counts::new();
    for counts in on_each(lanes, depth, |_, lane| lane.run(started, duration)).await? {
        total.hits += counts.hits;
        total.misses += counts.misses;
        total.puts += counts.puts;
        total.latency_ns += counts.latency_ns;
    }
    Ok(total)
}

/// Lends the first `count` lanes to a task each.
async fn on_each<T: Send + 'static, F>(
    lanes: &mut Vec<Lane>,
    count: usize,
    work: impl Fn(usize, Lane) -> F,
) -> Result<Vec<T>>
where
    F: Future<Output = Result<(Lane, T)>> + Send + 'static,
{
    let mut tasks: JoinSet<_> = lanes.drain(..count).enumerate().map(|(index, lane)| work(index, lane)).collect();
    let mut results = Vec::new();
    while let Some(joined) = tasks.join_next().await {
        let (lane, result) = joined??;
        lanes.push(lane);
        results.push(result);
    }
    Ok(results)
}

impl Lane {
    async fn run(mut self, started: Instant, duration: Duration) -> Result<(Self, Counts)> {
        let (mut counts, mut random) = (Counts::new(), fastrand::Rng::new());
        loop {
            let object = random.u64(..self.workload.objects);
            let (latency, count) = if random.u8(..100) < self.workload.write_percent {
                (Some(self.put(object).await?), &mut counts.puts)
            } else {
                let latency = self.get(object, random.u64(..self.workload.compare_every) == 0).await?;
                (latency, if latency.is_some() { &mut counts.hits } else { &mut counts.misses })
            };
            *count += 1;
            latency.map(|latency| counts.latency_ns.record(latency.as_nanos() as u64)).transpose()?;
            if started.elapsed() >= duration {
                return Ok((self, counts));
            }
        }
    }

    async fn put(&mut self, object: u64) -> Result<Duration> {
        let mut source = self.source.take().expect("no call has it");
        self.workload.pattern.stamp(&mut source, object);
        let started = Instant::now();
        let (source, stored) = self.bucket.put_from(&object.to_string(), source, PutOptions::default()).await;
        self.source = Some(source);
        stored?;
        Ok(started.elapsed())
    }

    /// `None` on a miss.
    async fn get(&mut self, object: u64, in_full: bool) -> Result<Option<Duration>> {
        let target = self.target.take().expect("no call has it");
        let started = Instant::now();
        let (target, found) = self.bucket.get_into(&object.to_string(), target).await;
        let latency = started.elapsed();
        let target = self.target.insert(target);
        let Some(len) = found? else { return Ok(None) };
        ensure!(
            self.workload.pattern.check(&mut target[..len], object, in_full),
            "a get of object {object} returned other bytes than were put"
        );
        Ok(Some(latency))
    }
}
