//! `headrace bench`.

mod load;
mod memory;
mod pattern;
mod row;
mod schedule;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use headrace::{Bucket, BucketInfo, Client, Gpu, Kind, NodeReport};
use serde_json::json;

use self::{load::Workload, pattern::Pattern, row::Row};
use crate::{
    Outcome,
    args::Connection,
    interrupt::interruptible,
    output::{self, Output},
    status, units,
};

const DEFAULT_WORKING_SET_BYTES: u64 = 1 << 30;
/// Keeps the default working set quick to fill when objects are small.
const DEFAULT_MAX_OBJECTS: u64 = 100_000;
/// The objects of a benchmark that was killed outright expire this long after it should have ended.
const LEFTOVER_TTL: Duration = Duration::from_secs(24 * 3600);
const MAX_WARM_UP: Duration = Duration::from_secs(1);
/// Describes the working set of a kept bucket, once all of it is there.
const CONTENTS_KEY: &str = "contents";
/// New objects are numbered from a random one of these: past any working set, and apart from those of earlier runs.
const NEW_OBJECTS: std::ops::Range<u64> = 1 << 48..1 << 63;

#[derive(Args)]
pub struct Bench {
    /// The size of each object. With several, the objects take them in turn
    #[arg(long, value_name = "SIZE,...", value_delimiter = ',', value_parser = headrace::parse_size,
          default_value = "1MiB")]
    size: Vec<u64>,
    /// Calls in flight. Each number gets a row
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "4,8,16,32,64",
          value_parser = value_parser!(u16).range(1..=4096))]
    depth: Vec<u16>,
    /// The share of calls that overwrite an object. The others are gets
    #[arg(long, value_name = "PERCENT", default_value = "0", value_parser = parse_percent)]
    writes: u8,
    /// Put new objects instead of overwriting, so that the cache fills up and evicts
    #[arg(long, requires = "writes")]
    new_keys: bool,
    /// Start calls at even intervals, and time each from when it was due. The depth then only limits them
    #[arg(long, value_name = "CALLS_PER_SECOND", value_parser = value_parser!(u32).range(1..))]
    rate: Option<u32>,
    /// Spread the calls over this many clients, each with one connection to each node
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=4096))]
    connections: Option<u16>,
    /// Use the bucket bench-NAME and leave it, so that later runs with the same objects need not put them again
    #[arg(long, value_name = "NAME")]
    keep: Option<String>,
    /// The total size of the objects [default: 1GiB, but at most a quarter of the capacity and 100,000 objects]
    #[arg(long, value_name = "SIZE", value_parser = headrace::parse_size)]
    working_set: Option<u64>,
    /// How long each row is measured, after a short warm-up
    #[arg(long, value_parser = units::parse_duration, default_value = "2s")]
    duration: Duration,
    /// Compare every byte of one get in N. All gets are checksummed, and those into host memory are checked once in
    /// each 4 KiB [default: 16, or 256 with --gpu]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    compare_every: Option<u64>,
    /// Get into and put from the memory of these GPUs [default: 0]
    #[arg(long, value_name = "N,...", value_delimiter = ',', num_args = 0..=1, default_missing_value = "0")]
    gpu: Vec<usize>,
}

impl Bench {
    pub async fn run(self, connection: &Connection, output: Output) -> Result<Outcome> {
        self.check_memory()?;
        let gpus = self.gpu.iter().map(|&ordinal| Gpu::open(ordinal)).collect::<Result<Vec<_>, _>>()?;
        let clients = self.clients(connection)?;
        let client = &clients[0];
        let nodes = client.status().await?;
        let transports = transports(&nodes)?;
        let workload = Arc::new(Workload {
            objects: self.objects(&nodes)?,
            patterns: self.size.iter().map(|&size| Pattern::new(size as usize)).collect(),
            write_percent: self.writes,
            next_new: self.new_keys.then(|| fastrand::u64(NEW_OBJECTS).into()),
            // Comparing GPU memory takes two copies that are each slower than the get.
            compare_every: self.compare_every.unwrap_or(if gpus.is_empty() { 16 } else { 256 }),
            gpus,
        });

        let name = format!("bench-{}", self.keep.clone().unwrap_or_else(|| format!("{:08x}", fastrand::u32(..))));
        let buckets: Vec<_> = clients.iter().map(|client| client.bucket(&name)).collect();
        let ttl = LEFTOVER_TTL.saturating_add(self.duration.saturating_mul(self.depth.len() as u32));
        let settings = BucketInfo { name: name.clone(), ttl_ms: ttl.as_millis().try_into().ok(), ..Default::default() };
        let rows = interruptible(async {
            match client.create_bucket(settings).await {
                // A token may be able to use a bucket that it cannot create.
                Err(error) if matches!(error.kind(), Kind::AlreadyExists | Kind::Denied) && self.keep.is_some() => {}
                created => _ = created.with_context(|| format!("cannot create the bucket {name}"))?,
            }
            if !output.json {
                output::print(&self.title(&workload, &transports))?;
            }
            self.fill(&buckets, &workload, output).await?;
            self.measure(&buckets, &workload, output).await
        })
        .await;
        let removed = if self.keep.is_some() { Ok(()) } else { interruptible(remove(client, &name)).await };
        if let Err(error) = &removed {
            output.warn(&format!("bucket {name} is left ({error:#}); run `headrace bucket rm --force {name}`"));
        }

        let rows = rows?;
        let result = json!({
            "sizes": self.size,
            "objects": workload.objects,
            "write_percent": self.writes,
            "transports": transports,
            "gpus": self.gpu,
            "threads": connection.threads(),
            "rows": rows,
        });
        output.show(&result, String::new)?;
        Ok(match rows.iter().map(|row| row.misses).sum() {
            _ if removed.is_err() => Outcome::Failed,
            0u64 => Outcome::Done,
            misses => output.miss(&format!("{misses} gets missed and were not counted; use a smaller --working-set")),
        })
    }

    fn clients(&self, connection: &Connection) -> Result<Vec<Client>> {
        let Some(count) = self.connections else {
            // A client for each thread, so that each has connections to drive.
            return (0..connection.threads()).map(|_| connection.client()).collect();
        };
        ensure!(
            self.depth.iter().all(|&depth| depth >= count),
            "some connections would stay idle; make --depth at least --connections"
        );
        crate::open_files::raise_limit();
        let mut config = connection.client()?.config().clone();
        config.flows = 1;
        (0..count).map(|_| Ok(Client::new(config.clone())?)).collect()
    }

    /// Puts the working set, unless no call needs it or a kept bucket has it.
    async fn fill(&self, buckets: &[Bucket], workload: &Arc<Workload>, output: Output) -> Result<()> {
        let (bucket, contents) = (&buckets[0], format!("{} objects of {:?} bytes", workload.objects, self.size));
        // Objects that are put from a GPU are stamped differently.
        let contents = if self.gpu.is_empty() { contents } else { format!("{contents}, for GPUs") };
        let is_needed = self.writes < 100 || !self.new_keys;
        if is_needed && bucket.get(CONTENTS_KEY).await?.is_none_or(|found| found != contents) {
            bucket.delete(CONTENTS_KEY).await?;
            load::fill(buckets, workload, &output.byte_progress(Some(workload.bytes()))).await?;
            bucket.put(CONTENTS_KEY, contents).await?;
        }
        Ok(())
    }

    async fn measure(&self, buckets: &[Bucket], workload: &Arc<Workload>, output: Output) -> Result<Vec<Row>> {
        let mut lanes = load::lanes(buckets, workload, self.max_depth(), self.writes)?;
        let mut rows = Vec::new();
        for depth in self.depth.iter().map(|&depth| usize::from(depth)) {
            load::run(&mut lanes, depth, MAX_WARM_UP.min(self.duration / 4), self.rate).await?;
            let calls = load::run(&mut lanes, depth, self.duration, self.rate);
            let row = Row::measure(buckets[0].client(), depth, calls).await?;
            if row.misses > 0 {
                // The next run in a kept bucket starts afresh.
                buckets[0].delete(CONTENTS_KEY).await?;
            }
            if !output.json {
                output::print(&format!("{}{}", if rows.is_empty() { row::HEADINGS } else { "" }, row.line()))?;
            }
            rows.push(row);
        }
        Ok(rows)
    }

    /// The size of one object of each size.
    fn turn_bytes(&self) -> u64 {
        self.size.iter().copied().fold(0, u64::saturating_add)
    }

    fn max_depth(&self) -> usize {
        self.depth.iter().copied().max().unwrap_or(1).into()
    }

    fn check_memory(&self) -> Result<()> {
        ensure!(!self.size.contains(&0), "--size must be at least 1 byte");
        let machine = rustix::system::sysinfo();
        let buffers = if matches!(self.writes, 0 | 100) { 1 } else { 2 };
        let needed = self.turn_bytes().saturating_mul(buffers * self.max_depth() as u64 + 3);
        ensure!(
            needed <= machine.totalram * u64::from(machine.mem_unit) / 2,
            "the buffers would take {}, over half of this machine's memory; lower --size or --depth",
            units::size(needed)
        );
        Ok(())
    }

    fn objects(&self, nodes: &[NodeReport]) -> Result<u64> {
        let capacity: u64 = nodes.iter().map(|node| status::space(node).1).sum();
        let (turn_bytes, sizes) = (self.turn_bytes(), self.size.len() as u64);
        let most = DEFAULT_MAX_OBJECTS / sizes * turn_bytes;
        let default = DEFAULT_WORKING_SET_BYTES.min(capacity / 4).min(most).max(turn_bytes);
        let working_set = self.working_set.unwrap_or(default);
        ensure!(
            working_set >= turn_bytes,
            "the working set lacks room for an object of each --size; raise --working-set"
        );
        ensure!(
            working_set <= capacity,
            "a working set of {} does not fit the capacity of {}; lower --working-set or --size",
            units::size(working_set),
            units::size(capacity)
        );
        Ok(working_set / turn_bytes * sizes)
    }

    fn title(&self, workload: &Workload, transports: &BTreeSet<String>) -> String {
        let calls = match self.writes {
            0 => "gets".into(),
            100 => "puts".into(),
            writes => format!("calls ({writes}% puts)"),
        };
        let size = Vec::from_iter(self.size.iter().map(|&size| units::size(size))).join(", ");
        let working_set = units::size(workload.bytes());
        let transports = Vec::from_iter(transports.iter().cloned()).join(" and ");
        let memory = if self.gpu.is_empty() { "" } else { " in GPU memory" };
        format!("Random {size} {calls}{memory} over {transports}, working set {working_set}\n")
    }
}

/// The transports in use. A node that this client cannot reach would spoil the result.
fn transports(nodes: &[NodeReport]) -> Result<BTreeSet<String>> {
    nodes.iter().map(|node| Ok(node.route.clone()?.transport.to_string())).collect()
}

async fn remove(client: &Client, bucket: &str) -> Result<()> {
    match client.remove_bucket(bucket).await {
        // It was never made.
        Err(error) if matches!(error.kind(), Kind::NoSuchBucket | Kind::Denied) => Ok(()),
        result => Ok(result?),
    }
}

fn parse_percent(text: &str) -> Result<u8, &'static str> {
    let percent = text.trim().trim_end_matches('%').parse().ok();
    percent.filter(|percent| *percent <= 100).ok_or("write a whole number from 0 to 100")
}
