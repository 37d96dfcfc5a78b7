//! The rounds in which one node adds up every node's usage, and gives each its limits.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use headrace_proto::{BucketId, NodeId, placement::Map};

use super::{
    Limit, Note, Usage,
    division::{divide, shares},
};
use crate::{Timing, placement::voters};

/// Every node hears of each round, so the least time between two grows with the cluster.
const PAUSE_PER_MEMBER: Duration = Duration::from_millis(2);

pub(super) fn pause(map: &Map) -> Duration {
    PAUSE_PER_MEMBER * map.members.len() as u32
}

#[derive(Default)]
pub(super) struct Coordinator {
    /// The map that all reports were made under. Under two maps, a partition that moves could count twice.
    epoch: u64,
    shares: BTreeMap<NodeId, f64>,
    /// Each node's latest, with its round.
    reports: BTreeMap<NodeId, (u64, BTreeMap<BucketId, Usage>)>,
    /// They missed a round, and hold up no other until they have answered.
    silent: BTreeSet<NodeId>,
    round: Option<Round>,
    last_started_at: Option<Duration>,
    pub is_hurried: bool,
    /// As of the last round.
    quotas: Option<BTreeMap<BucketId, u64>>,
    /// The buckets that have been over their quotas since those were lowered.
    lowered: BTreeSet<BucketId>,
    is_full: BTreeMap<BucketId, bool>,
}

struct Round {
    id: u64,
    /// The coordinator's own report, whose settings count.
    buckets: Vec<Usage>,
    awaited: BTreeSet<NodeId>,
}

impl Coordinator {
    /// Starts and ends rounds as they are due. Returns what to send.
    pub fn poll(
        &mut self,
        now: Duration,
        timing: &Timing,
        map: &Map,
        start: impl FnOnce() -> (u64, Vec<Usage>),
    ) -> Vec<(NodeId, Note)> {
        if self.epoch != map.epoch {
            (self.epoch, self.round, self.is_hurried) = (map.epoch, None, true);
            self.shares = map.members.iter().map(|member| member.id).zip(shares(map)).collect();
            self.reports.clear();
            self.silent.clear();
        }
        let elapsed = self.last_started_at.map_or(Duration::MAX, |at| now.saturating_sub(at));
        if let Some(round) = self.round.take_if(|round| round.awaited.is_empty() || elapsed >= timing.fence / 3) {
            return self.finish(round);
        }
        let period = if self.is_hurried { pause(map) } else { pause(map).max(timing.confirm_period()) };
        if self.round.is_some() || elapsed < period {
            return Vec::new();
        }
        let (id, buckets) = start();
        (self.last_started_at, self.is_hurried) = (Some(now), false);
        if buckets.is_empty() {
            self.quotas = Some(BTreeMap::new());
            return Vec::new();
        }
        let awaited = voters(map).filter(|node| !self.silent.contains(node)).collect();
        self.round = Some(Round { id, buckets, awaited });
        voters(map).map(|node| (node, Note::Count { round: id, epoch: map.epoch })).collect()
    }

    pub fn hear(&mut self, node: NodeId, round: u64, epoch: u64, usage: Vec<Usage>) {
        let is_newest = self.reports.get(&node).is_none_or(|(earlier, _)| *earlier < round);
        if epoch != self.epoch || !is_newest {
            return;
        }
        self.silent.remove(&node);
        self.reports.insert(node, (round, usage.into_iter().map(|usage| (usage.bucket, usage)).collect()));
        if let Some(current) = self.round.as_mut().filter(|current| current.id == round) {
            current.awaited.remove(&node);
        }
    }

    /// A node without a report counts as empty. That may let a bucket pass its quota, but evicts nothing.
    fn finish(&mut self, Round { id, buckets, awaited }: Round) -> Vec<(NodeId, Note)> {
        self.silent.extend(awaited);
        let mut limits = BTreeMap::<_, Vec<(BucketId, Limit)>>::new();
        for bucket in &buckets {
            let (mut nodes, mut parts) = (Vec::new(), Vec::new());
            for (node, (round, report)) in &self.reports {
                let Some(usage) = report.get(&bucket.bucket) else { continue };
                // An old report may be too high, which must cost no object.
                if *round != id && !bucket.keeps {
                    continue;
                }
                let wanted_bytes = if *round == id { usage.wanted_bytes } else { 0 };
                nodes.push((*round == id).then_some(*node));
                parts.push((Usage { wanted_bytes, ..*usage }, self.shares.get(node).copied().unwrap_or(0.0)));
            }
            let may_trim = self.may_trim(bucket, parts.iter().map(|(usage, _)| usage.counted_bytes).sum());
            let is_full = self.is_full.entry(bucket.bucket).or_default();
            for (node, limit) in nodes.into_iter().zip(divide(bucket, may_trim, is_full, &parts)) {
                node.into_iter().for_each(|node| limits.entry(node).or_default().push((bucket.bucket, limit)));
            }
        }
        let quotas = self.quotas.insert(buckets.iter().map(|bucket| (bucket.bucket, bucket.quota_bytes)).collect());
        self.lowered.retain(|bucket| quotas.contains_key(bucket));
        self.is_full.retain(|bucket, _| quotas.contains_key(bucket));
        limits.into_iter().map(|(node, limits)| (node, Note::Limits { round: id, limits })).collect()
    }

    /// A bucket that keeps gives up objects only to a quota that was lowered, or set after it was filled.
    fn may_trim(&mut self, bucket: &Usage, total_bytes: u64) -> bool {
        let earlier_quota = self.quotas.as_ref().map(|quotas| quotas.get(&bucket.bucket).copied().unwrap_or(u64::MAX));
        if total_bytes <= bucket.quota_bytes {
            self.lowered.remove(&bucket.bucket);
        } else if earlier_quota.is_some_and(|earlier| bucket.quota_bytes < earlier) {
            self.lowered.insert(bucket.bucket);
        }
        !bucket.keeps || self.lowered.contains(&bucket.bucket)
    }
}
