//! The gets and puts of a benchmark: as many lanes as its depth, each with one call in flight.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use headrace::{AnyBuffer, Bucket, Gpu, PutOptions, peer::HUGE_PAGE_BYTES};
use indicatif::ProgressBar;
use tokio::task::JoinSet;

use super::{memory, pattern::Pattern, schedule::Schedule};

/// The buffers of the puts that fill the working set.
const FILL_BYTES: usize = 32 << 20;
const MAX_FILL_DEPTH: usize = 256;

/// What the lanes share.
pub struct Workload {
    /// One for each size. Objects take them in turn.
    pub patterns: Vec<Pattern>,
    /// As many of each size.
    pub objects: u64,
    pub write_percent: u8,
    /// The object that the next put makes, if puts do not overwrite.
    pub next_new: Option<AtomicU64>,
    pub compare_every: u64,
    /// Lanes take them in turn. With none, they use host memory.
    pub gpus: Vec<Gpu>,
}

impl Workload {
    fn kind(&self, object: u64) -> usize {
        (object % self.patterns.len() as u64) as usize
    }

    fn sizes(&self) -> impl Iterator<Item = usize> {
        self.patterns.iter().map(Pattern::size)
    }

    pub fn bytes(&self) -> u64 {
        self.objects / self.patterns.len() as u64 * self.sizes().sum::<usize>() as u64
    }
}

/// One call at a time, on registered or GPU memory of its own.
pub struct Lane {
    bucket: Bucket,
    workload: Arc<Workload>,
    /// One for each size. Each buffer is away while a call has it.
    sources: Vec<Option<AnyBuffer>>,
    target: Option<AnyBuffer>,
}

/// The calls that were completed.
pub struct Counts {
    pub hits: u64,
    pub misses: u64,
    pub puts: u64,
    /// Of hits and puts, as is the latency.
    pub bytes: u64,
    pub latency_ns: Histogram<u64>,
}

impl Counts {
    fn new() -> Self {
        Self { hits: 0, misses: 0, puts: 0, bytes: 0, latency_ns: Histogram::new(2).expect("a valid precision") }
    }
}

/// Shares `count` lanes out among the handles, with the buffers that this share of puts needs.
pub fn lanes(buckets: &[Bucket], workload: &Arc<Workload>, count: usize, write_percent: u8) -> Result<Vec<Lane>> {
    let patterns = if write_percent > 0 { &workload.patterns[..] } else { &[] };
    let target_bytes = workload.sizes().max().filter(|_| write_percent < 100);
    // A drive reads straight into shared memory only from the start of a page.
    let padded = |len: usize| len.next_multiple_of(rustix::param::page_size());
    let lane_bytes: usize = patterns.iter().map(Pattern::size).chain(target_bytes).map(padded).sum();
    let host_bytes = if workload.gpus.is_empty() { lane_bytes * count } else { 0 };
    // A smaller allocation gets small pages, which slow a drive that reads into it.
    let mut on_host = buckets[0].client().allocate(host_bytes.max(HUGE_PAGE_BYTES))?;
    let (mut lanes, mut gpus) = (Vec::new(), workload.gpus.iter().cycle());
    for bucket in buckets.iter().cycle().take(count) {
        let gpu = gpus.next();
        let mut buffer = |len| match gpu {
            Some(gpu) => gpu.allocate(len).map(AnyBuffer::from),
            None => Ok(on_host.split_to(padded(len)).split_to(len).into()),
        };
        let mut sources = Vec::new();
        for pattern in patterns {
            let mut source = buffer(pattern.size())?;
            memory::fill(&mut source, pattern)?;
            sources.push(Some(source));
        }
        let target = target_bytes.map(buffer).transpose()?;
        lanes.push(Lane { bucket: bucket.clone(), workload: workload.clone(), sources, target });
    }
    Ok(lanes)
}

/// Puts every object once.
pub async fn fill(buckets: &[Bucket], workload: &Arc<Workload>, bar: &ProgressBar) -> Result<()> {
    let count = (FILL_BYTES / workload.sizes().sum::<usize>()).clamp(2, MAX_FILL_DEPTH).min(workload.objects as usize);
    let fill_share = |index, mut lane: Lane| {
        let bar = bar.clone();
        async move {
            for object in (index as u64..lane.workload.objects).step_by(count) {
                bar.inc(lane.put(object).await? as u64);
            }
            Ok((lane, ()))
        }
    };
    on_each(&mut lanes(buckets, workload, count, 100)?, count, fill_share).await.map(drop)
}

/// Makes calls on random objects for `duration`, with at most `depth` in flight.
pub async fn run(lanes: &mut Vec<Lane>, depth: usize, duration: Duration, calls_per_s: Option<u32>) -> Result<Counts> {
    let schedule = Arc::new(Schedule::start(duration, calls_per_s)?);
    let mut total = Counts::new();
    for counts in on_each(lanes, depth, |_, lane| lane.run(schedule.clone())).await? {
        total.hits += counts.hits;
        total.misses += counts.misses;
        total.puts += counts.puts;
        total.bytes += counts.bytes;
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
    async fn run(mut self, schedule: Arc<Schedule>) -> Result<(Self, Counts)> {
        let (mut counts, mut random, workload) = (Counts::new(), fastrand::Rng::new(), self.workload.clone());
        while let Some(due) = schedule.next().await? {
            let object = random.u64(..workload.objects);
            let (done, count) = if random.u8(..100) < workload.write_percent {
                let new = workload.next_new.as_ref().map(|next| next.fetch_add(1, Ordering::Relaxed));
                (Some((self.put(new.unwrap_or(object)).await?, Instant::now())), &mut counts.puts)
            } else {
                let done = self.get(object, random.u64(..workload.compare_every) == 0).await?;
                (done, if done.is_some() { &mut counts.hits } else { &mut counts.misses })
            };
            *count += 1;
            if let Some((len, ended)) = done {
                counts.bytes += len as u64;
                counts.latency_ns.record((ended - due).as_nanos() as u64)?;
            }
            if schedule.is_over() {
                break;
            }
        }
        Ok((self, counts))
    }

    /// The object's size.
    async fn put(&mut self, object: u64) -> Result<usize> {
        let kind = self.workload.kind(object);
        let (pattern, mut source) = (&self.workload.patterns[kind], self.sources[kind].take().expect("no call has it"));
        memory::stamp(&mut source, pattern, object)?;
        let (source, stored) = self.bucket.put_from(&object.to_string(), source, PutOptions::default()).await;
        stored?;
        self.sources[kind] = Some(source);
        Ok(pattern.size())
    }

    /// The object's size and when it had arrived, or `None` on a miss.
    async fn get(&mut self, object: u64, in_full: bool) -> Result<Option<(usize, Instant)>> {
        let mut target = self.target.take().expect("no call has it");
        memory::prepare_check(&mut target, in_full)?;
        let (target, found) = self.bucket.get_into(&object.to_string(), target).await;
        let arrived = Instant::now();
        let target = self.target.insert(target);
        let Some(len) = found? else { return Ok(None) };
        ensure!(
            memory::check(target, len, &self.workload.patterns[self.workload.kind(object)], object, in_full)?,
            "a get of object {object} returned other bytes than were put"
        );
        Ok(Some((len, arrived)))
    }
}
