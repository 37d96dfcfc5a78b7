//! Measures the map of 1,000 nodes: its balance, its size, how much one more node moves, and how long each step takes.

use std::time::{Duration, Instant};

use headrace_cluster::placement::{Candidate, Facts, first_map, next_map};
use headrace_proto::{
    ClusterId, NodeId, Partition,
    placement::{Map, Member, MemberState},
};

const NODES: usize = 1000;

fn main() {
    println!("replicas zones | load min max | first owner min max | moved/ideal | largest KiB | build ms  join ms");
    for (replicas, zones) in [(1, 1), (2, 1), (3, 1), (2, 3), (3, 3), (3, 10)] {
        let nodes: Vec<_> = (0..=NODES).map(|number| node(number, zones)).collect();
        let founded = first_map(ClusterId(1), replicas, nodes[0].member.clone(), Partition::COUNT);
        let built = settle(founded, &nodes[..NODES]);
        let joined = settle(built.map.clone(), &nodes);
        let ideal = f64::from(replicas) * Partition::COUNT as f64 / nodes.len() as f64;
        let owners = joined.map.placements.iter().flat_map(|placement| &placement.owners);
        let moved = owners.filter(|owner| owner.since > built.map.epoch).count() as f64 / ideal;
        println!(
            "{replicas:8} {zones:5} | {:>12} | {:>19} | {moved:11.2} | {:11} | {:8} {:8}",
            spread(&built.map, replicas.into()),
            spread(&built.map, 1),
            built.largest_bytes.max(joined.largest_bytes) >> 10,
            built.slowest_step.as_millis(),
            joined.slowest_step.as_millis(),
        );
    }
}

fn node(number: usize, zones: usize) -> Candidate {
    let mut rng = fastrand::Rng::with_seed(number as u64);
    let member = Member {
        id: NodeId(rng.u128(..)),
        incarnation: rng.u64(..),
        name: format!("gpu-worker-{number:04}"),
        address: format!("headrace-{number}.headrace.cache.svc.cluster.local:7400"),
        zone: format!("us-east-1-zone-{}", number % zones),
        capacity_bytes: 30 << 40,
        state: MemberState::Up,
    };
    Candidate { member, draining: false }
}

struct Settled {
    map: Map,
    largest_bytes: usize,
    slowest_step: Duration,
}

/// Steps until the map stands still, with every copy finishing at once.
fn settle(map: Map, members: &[Candidate]) -> Settled {
    let mut settled = Settled { map, largest_bytes: 0, slowest_step: Duration::ZERO };
    loop {
        let (facts, began) = (Facts::with_all_copied(&settled.map, members.to_vec()), Instant::now());
        let Some(next) = next_map(&settled.map, &facts) else { return settled };
        settled.slowest_step = settled.slowest_step.max(began.elapsed());
        settled.largest_bytes = settled.largest_bytes.max(next.encode().len());
        settled.map = next;
    }
}

/// The least and the most partitions that a node has among the first `depth` owners, against the mean.
fn spread(map: &Map, depth: usize) -> String {
    let mut loads = vec![0; map.members.len()];
    let owners = map.placements.iter().flat_map(|placement| &placement.owners[..depth]);
    owners.for_each(|owner| loads[usize::from(owner.member)] += 1);
    loads.sort();
    let mean = (depth * Partition::COUNT) as f64 / loads.len() as f64;
    format!("{:.2} {:.2}", f64::from(loads[0]) / mean, f64::from(loads[loads.len() - 1]) / mean)
}
