//! What a node says about itself.

use std::sync::atomic::Ordering::Relaxed;

use bytesize::ByteSize;
use headrace_fabric::{Pages, Region};
use headrace_proto::grpc::{BucketUsage, DriveStatus, Finding, NodeStatus, Right};
use headrace_ring::Workers;
use headrace_store::{DriveState, DriveStats};
use rustix::time::{ClockId, clock_gettime};

use crate::{access::Caller, diagnosis, node::Node, tls::Tls};

/// What the node got from the machine at start.
pub struct Machine {
    arena_bytes: u64,
    pages: Pages,
    pub findings: Vec<Finding>,
}

impl Machine {
    pub fn new(arena: &Region, workers: &Workers, rdma_warning: Option<String>) -> Self {
        let (arena_size, pages) = (ByteSize(arena.addresses().len() as u64), arena.pages());
        let mut findings = vec![diagnosis::memlock(workers, arena_size), diagnosis::pages(pages, arena_size)];
        findings.extend(rdma_warning.map(|warning| Finding::problem("NICs", warning)));
        Self { arena_bytes: arena_size.as_u64(), pages, findings }
    }

    pub fn warnings(&self) -> impl Iterator<Item = &String> {
        self.findings.iter().filter(|finding| finding.is_problem).map(|finding| &finding.detail)
    }
}

impl Node {
    pub fn status(&self, caller: &Caller) -> NodeStatus {
        let (stats, usage, catalog) = (self.store.stats(), self.store.usage(), self.cluster.catalog());
        let visible = catalog.buckets().filter(|bucket| caller.may(&catalog, &bucket.name, Right::Read));
        let buckets = visible.map(|bucket| {
            let usage = usage.get(&bucket.bucket_id()).copied().unwrap_or_default();
            BucketUsage {
                name: bucket.name.clone(),
                objects: usage.objects,
                used_bytes: usage.bytes,
                pinned_bytes: usage.pinned_bytes,
                live_bytes: usage.live_bytes,
            }
        });
        let cpu = clock_gettime(ClockId::ProcessCPUTime);
        NodeStatus {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_ms: self.started.elapsed().as_millis() as u64,
            cpu_us: cpu.tv_sec as u64 * 1_000_000 + cpu.tv_nsec as u64 / 1000,
            workers: self.workers.count() as u32,
            arena_bytes: self.machine.arena_bytes,
            pages: self.machine.pages.to_string(),
            fixed_buffers: self.workers.unregistered().is_none(),
            connections: self.sessions.load(Relaxed) as u64,
            memory_hits: stats.tier_hits,
            memory_misses: stats.tier_misses,
            checksum_failures: stats.checksum_failures,
            drives: stats.drives.iter().map(drive_status).collect(),
            buckets: buckets.collect(),
            warnings: self.machine.warnings().cloned().collect(),
            member: self.cluster.status(),
            certificate_expires_ms: self.tls.as_ref().map(Tls::expires_ms),
            nics: self.rdma.status(),
            origin_fetches: self.origins.fetches.load(Relaxed),
            origin_bytes: self.origins.fetched_bytes.load(Relaxed),
        }
    }
}

fn drive_status(drive: &DriveStats) -> DriveStatus {
    let state = match drive.state {
        DriveState::Serving => "serving",
        DriveState::Draining => "draining",
        DriveState::Failed => "failed",
        DriveState::Missing => "missing",
    };
    DriveStatus {
        id: drive.id.to_string(),
        path: drive.path.to_string_lossy().into_owned(),
        state: state.into(),
        capacity_bytes: drive.capacity_bytes,
        used_bytes: drive.used_bytes,
        reads: drive.reads.count,
        read_bytes: drive.reads.bytes,
        writes: drive.writes.count,
        written_bytes: drive.writes.bytes,
        latency_sum_us: (drive.reads.latency_sum + drive.writes.latency_sum).as_micros() as u64,
    }
}
