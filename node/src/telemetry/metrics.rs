//! Every metric, read from the node's parts at the time of asking.

use std::{
    collections::BTreeSet,
    fmt::Display,
    sync::{OnceLock, atomic::Ordering::Relaxed},
};

use headrace_proto::{
    NodeId, Partition,
    grpc::{BucketInfo, NodeStatus},
    placement::{Map, Member, MemberState},
    unix_ms,
};
use headrace_store::{DriveState, DriveStats, IoStats, Stats};

use super::{
    counts::{self, BucketCounts, Counts, DURATION_BOUNDS_US, OPERATIONS, TIERS, TRANSPORTS},
    family::{Family, Kind, Labels, Sample},
    refusals::Refusal,
};
use crate::{access::Caller, node::Node};

/// Always the same families in the same order, some of them without samples.
pub fn collect(node: &Node, is_ready: bool) -> Vec<Family> {
    let (status, stats) = (node.status(&Caller::Root), node.store.stats());
    let counts = counts::total(|id| node.cluster.catalog().bucket(id).is_ok());
    let mut metrics = Metrics::default();
    metrics.node(node, &status, is_ready);
    metrics.cluster(&node.cluster.map(), &node.cluster.unregistered(), &status);
    metrics.store(&stats);
    metrics.drives(&stats.drives);
    metrics.buckets(node, &counts);
    metrics.requests(&counts);
    metrics.0
}

#[derive(Default)]
struct Metrics(Vec<Family>);

impl Metrics {
    fn node(&mut self, node: &Node, status: &NodeStatus, is_ready: bool) {
        let map = node.cluster.map();
        let me = map.index_of(node.id).map(|index| map.member(index));
        let (name, zone) = me.map_or(("", ""), |me| (&me.name, &me.zone));
        let identity =
            [("node_id", &*node.id.to_string()), ("name", name), ("zone", zone), ("version", &status.version)];
        self.add("node_info", "Always 1; the labels say who this is.", [(labels(identity), 1.0)]);
        self.flag("ready", "Whether /readyz succeeds.", Some(is_ready));
        self.flag(
            "index_up",
            "Whether the index can sync. Otherwise nothing is served.",
            Some(node.store.health().is_ok()),
        );
        self.one("warnings", "Warnings that `headrace status` shows for this node.", status.warnings.len() as u64);
        let started_s = *STARTED_S.get_or_init(|| (unix_ms() - status.uptime_ms) / 1000);
        self.one("start_time_seconds", "When the node started, in Unix time.", started_s);
        self.add("cpu_seconds_total", "User and system time.", [(Labels::new(), status.cpu_us as f64 / 1e6)]);
        self.one("sessions", "Open data-plane connections.", node.sessions.load(Relaxed) as u64);
        let refusals = Refusal::ALL.map(|refusal| (labels([("reason", refusal.name())]), refusal.count() as f64));
        self.add("refusals_total", "Calls with a bad token, failed handshakes and evicted strangers.", refusals);
        let expiry = status.certificate_expires_ms.map(|ms| (Labels::new(), (ms / 1000) as f64));
        self.add("certificate_expiry_time_seconds", "When the certificate in use expires, in Unix time.", expiry);
        self.one("origin_fetches_total", "Chunks fetched from origins.", node.origins.fetches.load(Relaxed));
        self.one("origin_fetched_bytes_total", "Bytes fetched from origins.", node.origins.fetched_bytes.load(Relaxed));
    }

    fn cluster(&mut self, map: &Map, unregistered: &BTreeSet<NodeId>, status: &NodeStatus) {
        let member = status.member.as_ref();
        let is_fenced = member.is_some_and(|member| member.fenced);
        self.flag("fenced", "Whether it cannot confirm its map, and so serves no mutable keys.", Some(is_fenced));
        self.flag("etcd_up", "Whether etcd is of use to it.", member.map(|member| member.etcd_problem.is_none()));
        self.one("repair_bytes_total", "Payload copied from other nodes.", member.map_or(0, |it| it.copied_bytes));
        self.one("map_epoch", "The epoch of its map.", map.epoch);

        let states = [(MemberState::Up, "up"), (MemberState::Draining, "draining"), (MemberState::Absent, "absent")];
        let state_of =
            |member: &Member| if unregistered.contains(&member.id) { MemberState::Absent } else { member.state };
        let count = |state| map.members.iter().filter(|member| state_of(member) == state).count() as f64;
        self.add("members", "Nodes in its map.", states.map(|(state, name)| (labels([("state", name)]), count(state))));

        let mut partitions = [("whole", 0), ("degraded", 0), ("unavailable", 0)];
        for placement in &map.placements {
            let serving = placement.owners.iter().filter(|owner| owner.complete);
            let copies = serving.filter(|owner| state_of(map.member(owner.member)) != MemberState::Absent).count();
            let state = if copies == 0 { 2 } else { usize::from(copies < map.replicas.into()) };
            partitions[state].1 += Partition::COUNT / map.placements.len();
        }
        let partitions = partitions.map(|(state, count)| (labels([("state", state)]), count as f64));
        self.add("partitions", "Partitions in its map with all, some or none of their replicas up.", partitions);
    }

    fn store(&mut self, stats: &Stats) {
        self.one("checksum_failures_total", "Chunks found damaged, and dropped.", stats.checksum_failures);
        self.one("evicted_bytes_total", "Bytes evicted to make room.", stats.evicted_bytes);
        self.one("carried_bytes_total", "Bytes copied forward to free a segment.", stats.carried_bytes);
        self.one("memory_tier_capacity_bytes", "Size of the memory tier.", stats.tier_capacity_bytes);
        self.one("memory_tier_used_bytes", "Bytes in the memory tier.", stats.tier_used_bytes);
        self.one("index_bytes", "Memory that the index takes.", stats.index_bytes);
    }

    fn drives(&mut self, drives: &[DriveStats]) {
        // A missing drive's path may have gone to another, and no two series may be the same.
        let name = |drive: &DriveStats| {
            let is_taken =
                drive.state == DriveState::Missing && drives.iter().filter(|it| it.path == drive.path).count() > 1;
            if is_taken { drive.id.to_string() } else { drive.path.display().to_string() }
        };
        let mut each = |metric, help, value: fn(&DriveStats) -> u64| {
            self.add(metric, help, drives.iter().map(|drive| (labels([("drive", name(drive))]), value(drive) as f64)));
        };
        each("drive_up", "Whether the drive is neither failed nor missing.", |drive| {
            matches!(drive.state, DriveState::Serving | DriveState::Draining).into()
        });
        each("drive_capacity_bytes", "Size of the drive.", |drive| drive.capacity_bytes);
        each("drive_used_bytes", "Space in use.", |drive| drive.used_bytes);
        each("drive_queue_depth", "Operations in flight now.", |drive| drive.reads.in_flight + drive.writes.in_flight);

        let mut each_way = |metric, help, value: fn(&IoStats) -> f64| {
            let both = |drive: &DriveStats| {
                [("read", drive.reads), ("write", drive.writes)]
                    .map(|(direction, io)| (labels([("drive", &*name(drive)), ("direction", direction)]), value(&io)))
            };
            self.add(metric, help, drives.iter().flat_map(both));
        };
        each_way("drive_operations_total", "Finished operations.", |io| io.count as f64);
        each_way("drive_bytes_total", "Bytes read and written.", |io| io.bytes as f64);
        each_way("drive_errors_total", "Failed operations.", |io| io.errors as f64);
        each_way("drive_latency_seconds_total", "Summed time of finished operations.", |io| {
            io.latency_sum.as_secs_f64()
        });
    }

    fn buckets(&mut self, node: &Node, counts: &Counts) {
        let (catalog, usage) = (node.cluster.catalog(), node.store.usage());
        let mut each = |metric, help, value: &dyn Fn(&BucketInfo) -> Option<u64>| {
            let sample = |bucket: &BucketInfo| Some((labels([("bucket", &bucket.name)]), value(bucket)? as f64));
            self.add(metric, help, catalog.buckets().filter_map(sample));
        };
        let used = |bucket: &BucketInfo| usage.get(&bucket.bucket_id()).copied().unwrap_or_default();
        each("bucket_objects", "Heads on this node.", &|bucket| Some(used(bucket).objects));
        each("bucket_used_bytes", "Payload on this node.", &|bucket| Some(used(bucket).bytes));
        each("bucket_quota_bytes", "The quota, which is for the whole cluster.", &|bucket| bucket.quota_bytes);

        let mut split = |metric, help, label, parts: &[(usize, &str)], values: fn(&BucketCounts) -> &[u64]| {
            let samples = catalog.buckets().flat_map(|bucket| {
                let counts = counts.buckets.get(&bucket.bucket_id()).copied().unwrap_or_default();
                parts.iter().map(move |&(at, part)| {
                    (labels([("bucket", &*bucket.name), (label, part)]), values(&counts)[at] as f64)
                })
            });
            self.add(metric, help, samples);
        };
        let (results, tiers) = ([(1, "hit"), (0, "miss")], TIERS.map(|(tier, name)| (tier as usize, name)));
        split("bucket_lookups_total", "Keys asked for.", "result", &results, |counts| &counts.lookups);
        split("bucket_reads_total", "Reads of payload, by where it was.", "tier", &tiers, |counts| &counts.reads);
        split("bucket_read_bytes_total", "Payload read, by where it was.", "tier", &tiers, |counts| &counts.read_bytes);
    }

    fn requests(&mut self, counts: &Counts) {
        let moved = TRANSPORTS.into_iter().zip(counts.transport_bytes).flat_map(|(transport, [sent, received])| {
            [("sent", sent), ("received", received)]
                .map(|(direction, bytes)| (labels([("transport", transport), ("direction", direction)]), bytes as f64))
        });
        self.add("transport_bytes_total", "Payload sent and received.", moved);
        self.one("transport_fallbacks_total", "Sessions opened because RDMA to this node failed.", counts.fallbacks);

        let operations = || OPERATIONS.into_iter().zip(&counts.operations);
        let requests = operations().map(|(name, counts)| (labels([("operation", name)]), counts.requests as f64));
        self.add("requests_total", "Data-plane requests.", requests);
        let errors = counts.errors.iter().map(|(kind, count)| (labels([("kind", format!("{kind:?}"))]), *count as f64));
        self.add("request_errors_total", "Data-plane requests that failed.", errors);

        let mut samples = Vec::new();
        for (name, counts) in operations() {
            let bounds = DURATION_BOUNDS_US.iter().map(|&us| (us as f64 / 1e6).to_string()).chain(["+Inf".into()]);
            let mut within = 0.0;
            for (bound, count) in bounds.zip(counts.durations) {
                within += count as f64;
                samples.push(Sample {
                    suffix: "_bucket",
                    labels: labels([("operation", name), ("le", &bound)]),
                    value: within,
                });
            }
            let totals = [("_sum", counts.duration_sum.as_secs_f64()), ("_count", within)];
            samples.extend(totals.map(|(suffix, value)| Sample {
                suffix,
                labels: labels([("operation", name)]),
                value,
            }));
        }
        let help = "From a request's arrival until its reply is ready, for a sample of the requests.";
        self.0.push(Family { name: "headrace_request_duration_seconds".into(), help, kind: Kind::Histogram, samples });
    }

    /// A counter if its name says so, and otherwise a gauge.
    fn add(&mut self, name: &str, help: &'static str, samples: impl IntoIterator<Item = (Labels, f64)>) {
        let kind = if name.ends_with("_total") { Kind::Counter } else { Kind::Gauge };
        let samples = samples.into_iter().map(|(labels, value)| Sample { suffix: "", labels, value }).collect();
        self.0.push(Family { name: format!("headrace_{name}"), help, kind, samples });
    }

    fn one(&mut self, name: &str, help: &'static str, value: u64) {
        self.add(name, help, [(Labels::new(), value as f64)]);
    }

    fn flag(&mut self, name: &str, help: &'static str, value: Option<bool>) {
        self.add(name, help, value.map(|value| (Labels::new(), u8::from(value).into())));
    }
}

/// Worked out once, so that it does not waver between scrapes.
static STARTED_S: OnceLock<u64> = OnceLock::new();

fn labels<const N: usize>(pairs: [(&'static str, impl Display); N]) -> Labels {
    pairs.map(|(label, value)| (label, value.to_string())).into()
}
