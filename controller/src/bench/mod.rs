//! `headrace bench`.

mod load;
mod pattern;
mod row;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use headrace::{Bucket, BucketInfo, Client, Kind, NodeReport};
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

#[derive(Args)]
pub struct Bench {
    /// The size of each object
    #[arg(long, value_parser = headrace::parse_size, default_value = "1MiB")]
    size: u64,
    /// Calls in flight. Each number gets a row
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "4,8,16,32,64",
          value_parser = value_parser!(u16).range(1..=4096))]
    depth: Vec<u16>,
    /// The share of calls that overwrite an object. The others are gets
    #[arg(long, value_name = "PERCENT", default_value = "0", value_parser = parse_percent)]
    writes: u8,
    /// The total size of the objects [default: 1GiB, but at most a quarter of the capacity and 100,000 objects]
    #[arg(long, value_name = "SIZE", value_parser = headrace::parse_size)]
    working_set: Option<u64>,
    /// How long each row is measured, after a short warm-up
    #[arg(long, value_parser = units::parse_duration, default_value = "2s")]
    duration: Duration,
    /// Compare every byte of one get in N. All gets are checksummed, and checked once in each 4 KiB
    #[arg(long, value_name = "N", default_value = "16", value_parser = value_parser!(u64).range(1..))]
    compare_every: u64,
}

impl Bench {
    pub async fn run(self, connection: &Connection, output: Output) -> Result<Outcome> {
        self.check_memory()?;
        // A client for each thread, so that each has connections to drive.
        let clients = (0..connection.threads()).map(|_| connection.client()).collect::<Result<Vec<_>>>()?;
        let client = &clients[0];
        let nodes = client.status().await?;
        let transports = transports(&nodes)?;
        let objects = self.objects(&nodes)?;

        let name = format!("bench-{:08x}", fastrand::u32(..));
        let buckets: Vec<_> = clients.iter().map(|client| client.bucket(&name)).collect();
        let ttl = LEFTOVER_TTL.saturating_add(self.duration.saturating_mul(self.depth.len() as u32));
        let settings = BucketInfo { name: name.clone(), ttl_ms: ttl.as_millis().try_into().ok(), ..Default::default() };
        let rows = interruptible(async {
            client.create_bucket(settings).await.context("cannot create the temporary bucket")?;
            if !output.json {
                output::print(&self.title(objects, &transports))?;
            }
            self.measure(&buckets, objects, output).await
        })
        .await;
        let removed = interruptible(remove(client, &name)).await;
        if let Err(error) = &removed {
            output.warn(&format!("bucket {name} is left ({error:#}); run `headrace bucket rm --force {name}`"));
        }

        let rows = rows?;
        let result = json!({
            "size": self.size,
            "objects": objects,
            "write_percent": self.writes,
            "transports": transports,
            "threads": clients.len(),
            "rows": rows,
        });
        output.show(&result, String::new)?;
        Ok(match rows.iter().map(|row| row.misses).sum() {
            _ if removed.is_err() => Outcome::Failed,
            0u64 => Outcome::Done,
            misses => output.miss(&format!("{misses} gets missed and were not counted; use a smaller --working-set")),
        })
    }

    async fn measure(&self, buckets: &[Bucket], objects: u64, output: Output) -> Result<Vec<Row>> {
        let size = self.size as usize;
        let (write_percent, compare_every) = (self.writes, self.compare_every);
        let workload = Arc::new(Workload { pattern: Pattern::new(size), objects, write_percent, compare_every });
        let mut lanes = load::lanes(buckets, &workload, self.max_depth())?;
        load::fill(&mut lanes, &output.byte_progress(Some(objects * self.size))).await?;

        let mut rows = Vec::new();
        for depth in self.depth.iter().map(|&depth| usize::from(depth)) {
            load::run(&mut lanes, depth, MAX_WARM_UP.min(self.duration / 4)).await?;
            let row =
                Row::measure(buckets[0].client(), depth, size, load::run(&mut lanes, depth, self.duration)).await?;
            if !output.json {
                output::print(&format!("{}{}", if rows.is_empty() { row::HEADINGS } else { "" }, row.line()))?;
            }
            rows.push(row);
        }
        Ok(rows)
    }

    fn max_depth(&self) -> usize {
        self.depth.iter().copied().max().unwrap_or(1).into()
    }

    fn check_memory(&self) -> Result<()> {
        ensure!(self.size > 0, "--size must be at least 1 byte");
        let machine = rustix::system::sysinfo();
        let needed = self.size.saturating_mul(2 * self.max_depth() as u64 + 1);
        ensure!(
            needed <= machine.totalram * u64::from(machine.mem_unit) / 2,
            "the buffers would take {}, over half of this machine's memory; lower --size or --depth",
            units::size(needed)
        );
        Ok(())
    }

    fn objects(&self, nodes: &[NodeReport]) -> Result<u64> {
        let capacity: u64 = nodes.iter().map(|node| status::space(node).1).sum();
        let default = DEFAULT_WORKING_SET_BYTES.min(capacity / 4).min(DEFAULT_MAX_OBJECTS * self.size).max(self.size);
        let working_set = self.working_set.unwrap_or(default);
        ensure!(working_set >= self.size, "the working set holds no object; make --working-set at least --size");
        ensure!(
            working_set <= capacity,
            "a working set of {} does not fit the capacity of {}; lower --working-set or --size",
            units::size(working_set),
            units::size(capacity)
        );
        Ok(working_set / self.size)
    }

    fn title(&self, objects: u64, transports: &BTreeSet<String>) -> String {
        let calls = match self.writes {
            0 => "gets".into(),
            100 => "puts".into(),
            writes => format!("calls ({writes}% puts)"),
        };
        let (size, working_set) = (units::size(self.size), units::size(objects * self.size));
        let transports = Vec::from_iter(transports.iter().cloned()).join(" and ");
        format!("Random {size} {calls} over {transports}, working set {working_set}\n")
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
