//! One depth's result, from its calls and from what the client and the nodes counted meanwhile.

use std::time::{Duration, Instant};

use anyhow::Result;
use headrace::Client;
use rustix::time::{ClockId, clock_gettime};
use serde::Serialize;

use super::load::Counts;

const GIB: f64 = (1u64 << 30) as f64;

pub const HEADINGS: &str = "                        ---------------- latency, µs ----------------    CPU ms/GiB
depth   GiB/s     ops/s     mean      p50      p90      p99    p99.9    node  client  read from
";

/// The running totals of this process and of all nodes.
pub struct Meters {
    client_cpu: Duration,
    node_cpu_us: u64,
    memory_hits: u64,
    memory_misses: u64,
}

impl Meters {
    pub async fn read(client: &Client) -> Result<Self> {
        let nodes = client.status().await?;
        let nodes: Vec<_> = nodes.iter().filter_map(|node| node.status.as_ref().ok()).collect();
        Ok(Self {
            client_cpu: clock_gettime(ClockId::ProcessCPUTime).try_into()?,
            node_cpu_us: nodes.iter().map(|node| node.cpu_us).sum(),
            memory_hits: nodes.iter().map(|node| node.memory_hits).sum(),
            memory_misses: nodes.iter().map(|node| node.memory_misses).sum(),
        })
    }
}

#[derive(Serialize)]
pub struct Row {
    depth: usize,
    seconds: f64,
    hits: u64,
    pub misses: u64,
    puts: u64,
    gib_per_s: f64,
    ops_per_s: f64,
    mean_us: f64,
    p50_us: f64,
    p90_us: f64,
    p99_us: f64,
    p999_us: f64,
    node_cpu_ms_per_gib: f64,
    client_cpu_ms_per_gib: f64,
    /// The share of reads that the memory tier served, if there were any.
    memory_share: Option<f64>,
}

impl Row {
    pub async fn measure(client: &Client, depth: usize, load: impl Future<Output = Result<Counts>>) -> Result<Self> {
        let before = Meters::read(client).await?;
        let started = Instant::now();
        let Counts { hits, misses, puts, bytes, latency_ns } = load.await?;
        let seconds = started.elapsed().as_secs_f64();
        let after = Meters::read(client).await?;

        // A node that restarts counts from zero again.
        let growth = |meter: fn(&Meters) -> u64| meter(&after).saturating_sub(meter(&before)) as f64;
        let gib = bytes as f64 / GIB;
        let quantile_us = |quantile| latency_ns.value_at_quantile(quantile) as f64 / 1e3;
        let (from_memory, from_drives) = (growth(|meters| meters.memory_hits), growth(|meters| meters.memory_misses));
        Ok(Self {
            depth,
            seconds,
            hits,
            misses,
            puts,
            gib_per_s: gib / seconds,
            ops_per_s: (hits + puts) as f64 / seconds,
            mean_us: latency_ns.mean() / 1e3,
            p50_us: quantile_us(0.5),
            p90_us: quantile_us(0.9),
            p99_us: quantile_us(0.99),
            p999_us: quantile_us(0.999),
            node_cpu_ms_per_gib: growth(|meters| meters.node_cpu_us) / 1e3 / gib,
            client_cpu_ms_per_gib: (after.client_cpu - before.client_cpu).as_secs_f64() * 1e3 / gib,
            memory_share: (hits > 0).then(|| from_memory / (from_memory + from_drives).max(1.0)),
        })
    }

    /// The line under [`HEADINGS`].
    pub fn line(&self) -> String {
        let latencies =
            [self.mean_us, self.p50_us, self.p90_us, self.p99_us, self.p999_us].map(|us| format!("{us:9.0}"));
        let source = match self.memory_share.map(|share| (100.0 * share).round() as u8) {
            None => "-".into(),
            Some(0) => "drive".into(),
            Some(100) => "memory".into(),
            Some(percent) => format!("{}% drive, {percent}% memory", 100 - percent),
        };
        let Self { depth, gib_per_s, ops_per_s, node_cpu_ms_per_gib: node, client_cpu_ms_per_gib: client, .. } = self;
        format!("{depth:5}{gib_per_s:8.2}{ops_per_s:10.0}{}{node:8.0}{client:8.0}  {source}\n", latencies.concat())
    }
}
