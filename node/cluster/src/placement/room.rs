//! Whether what a cluster holds still fits after a drain or a change of replicas.

use bytesize::ByteSize;
use headrace_proto::{
    Error, Kind, NodeId, Result,
    placement::{Map, MemberState},
};

use super::{Candidate, balanced_homes};

/// Up to this much of its drives, a node finds room without evicting. Pins may take more, so they fit as well.
const SURE_PERCENT: u64 = 75;
/// A bucket takes more of its quota than its payload: headers, and the writes that are under way.
const SURE_QUOTA_PERCENT: u64 = 90;

/// One replica of what a bucket holds.
pub struct Stored {
    pub name: String,
    pub bytes: u64,
    pub quota_bytes: Option<u64>,
}

/// Refuses a drain of `node` that would cost replicas or evict data. With `force` it only needs some node to remain.
pub fn check_drain(map: &Map, node: NodeId, stored: &[Stored], force: bool) -> Result<()> {
    let others = takers(map, Some(node));
    let problem = match lack_of_room(map, &others, map.replicas, stored) {
        _ if others.is_empty() => "no other node is up to take its data; add a node first".into(),
        Some(problem) if !force => format!("{problem}, or force the drain"),
        _ => return Ok(()),
    };
    Err(Error::new(Kind::Full, format!("the node was not drained: {problem}")))
}

/// Refuses more replicas than there are nodes, or than the nodes and the quotas have room for.
pub fn check_replicas(map: &Map, replicas: u8, stored: &[Stored]) -> Result<()> {
    let over_quota = |bucket: &Stored| {
        let (needed, quota) = (bucket.bytes * u64::from(replicas), bucket.quota_bytes?);
        (needed > quota / 100 * SURE_QUOTA_PERCENT).then(|| {
            let (name, needed, quota) = (&bucket.name, ByteSize(needed), ByteSize(quota));
            format!("bucket {name:?} would take {needed}, and its quota of {quota} includes replicas; raise the quota")
        })
    };
    let problem = if replicas <= map.replicas {
        None
    } else if let Some(absent) = map.members.iter().find(|member| member.state == MemberState::Absent) {
        // It may hold a stand-in's only copy, which readers would then expect to have a second.
        Some(format!("node {:?} is absent; start it, or forget it", absent.name))
    } else {
        stored.iter().find_map(over_quota).or_else(|| lack_of_room(map, &takers(map, None), replicas, stored))
    };
    let refusal =
        |problem| Error::new(Kind::Full, format!("the replicas were not changed: {problem}, or force the change"));
    problem.map(refusal).map_or(Ok(()), Err)
}

fn takers(map: &Map, leaver: Option<NodeId>) -> Vec<Candidate> {
    let staying = map.members.iter().filter(|member| Some(member.id) != leaver && member.state == MemberState::Up);
    staying.map(|member| Candidate { member: member.clone(), draining: false }).collect()
}

/// What stands in the way, and the fix.
fn lack_of_room(map: &Map, takers: &[Candidate], replicas: u8, stored: &[Stored]) -> Option<String> {
    if takers.len() < replicas.into() {
        return Some(format!("{} node(s) cannot hold {replicas} replicas; add a node", takers.len()));
    }
    let mut partitions = vec![0; takers.len()];
    balanced_homes(map, takers, replicas).iter().flatten().for_each(|&home| partitions[usize::from(home)] += 1);
    let total_bytes: u64 = stored.iter().map(|bucket| bucket.bytes).sum();
    takers.iter().zip(partitions).find_map(|(Candidate { member, .. }, partitions)| {
        let needed = (total_bytes as f64 * f64::from(partitions) / map.placements.len() as f64) as u64;
        (needed > member.capacity_bytes / 100 * SURE_PERCENT).then(|| {
            let (name, needed, capacity) = (&member.name, ByteSize(needed), ByteSize(member.capacity_bytes));
            format!(
                "node {name:?} would hold {needed}, and has room for {SURE_PERCENT}% of its {capacity} without evicting; \
                 add capacity"
            )
        })
    })
}
