use headrace_proto::Kind;

use super::*;

const GIB: u64 = 1 << 30;

fn node(number: u64, zone: &str, capacity_bytes: u64) -> Candidate {
    let member = Member {
        id: NodeId(fastrand::Rng::with_seed(number).u128(..)),
        incarnation: number,
        name: format!("node-{number}"),
        address: format!("node-{number}:7400"),
        zone: zone.into(),
        capacity_bytes,
        state: MemberState::Up,
    };
    Candidate { member, draining: false }
}

fn equal_nodes(count: u64) -> Vec<Candidate> {
    (0..count).map(|number| node(number, "", GIB)).collect()
}

/// Steps until the map stands still, with every copy finishing at once.
fn at_rest(mut map: Map, members: &[Candidate]) -> Map {
    for _ in 0..4 {
        let facts = Facts::with_all_copied(&map, members.to_vec());
        let Some(next) = next_map(&map, &facts) else { return map };
        next.validate().unwrap();
        map = next;
    }
    panic!("the map keeps changing");
}

fn cluster(replicas: u8, members: &[Candidate]) -> Map {
    at_rest(first_map(ClusterId(1), replicas, members[0].member.clone(), Partition::COUNT), members)
}

fn holdings(map: &Map) -> BTreeSet<(usize, NodeId)> {
    let rows = map.placements.iter().enumerate();
    rows.flat_map(|(at, row)| row.owners.iter().map(move |owner| (at, map.member(owner.member).id))).collect()
}

/// How many partitions each member has among the first `depth` owners.
fn loads(map: &Map, depth: usize) -> Vec<f64> {
    let mut loads = vec![0.0; map.members.len()];
    let owners = map.placements.iter().flat_map(|row| row.owners.iter().take(depth));
    owners.for_each(|owner| loads[usize::from(owner.member)] += 1.0);
    loads
}

fn assert_shares(loads: &[f64], weights: &[f64], tolerance: f64) {
    let unit = loads.iter().sum::<f64>() / weights.iter().sum::<f64>();
    for (load, weight) in loads.iter().zip(weights) {
        assert!((load - weight * unit).abs() <= tolerance * weight * unit, "{load} against {}", weight * unit);
    }
}

#[test]
fn a_thousand_nodes_are_even_fit_etcd_and_take_one_more_with_little_movement() {
    let nodes: Vec<_> = (0..1001).map(|number| node(number, ["a", "b", "c"][number as usize % 3], GIB)).collect();
    let map = cluster(3, &nodes[..1000]);
    assert_shares(&loads(&map, 3), &[1.0; 1000], 0.1);
    assert_shares(&loads(&map, 1), &[1.0; 1000], 0.1);
    assert!(map.encode().len() < 1 << 20);
    let moved = holdings(&at_rest(map.clone(), &nodes)).difference(&holdings(&map)).count();
    assert!(moved as f64 <= 1.2 * 3.0 * Partition::COUNT as f64 / 1001.0, "{moved}");
}

#[test]
fn load_follows_capacity_until_a_node_holds_every_partition() {
    let nodes = [node(0, "", GIB), node(1, "", 2 * GIB), node(2, "", 3 * GIB), node(3, "", 100 * GIB)];
    assert_shares(&loads(&cluster(1, &nodes[..3]), 3), &[1.0, 2.0, 3.0], 0.001);
    assert_shares(&loads(&cluster(2, &nodes), 3), &[1.0, 2.0, 3.0, 6.0], 0.001);
}

#[test]
fn replicas_spread_over_as_many_zones_as_there_are() {
    for (zones, replicas, expected) in [("aaabbc", 3, 3), ("aaaab", 2, 2), ("aaaab", 3, 2), ("aaa", 3, 1)] {
        let nodes: Vec<_> = (0..).zip(zones.chars()).map(|(at, zone)| node(at, &zone.to_string(), GIB)).collect();
        let map = cluster(replicas, &nodes);
        for row in &map.placements {
            let spread: BTreeSet<_> = row.owners.iter().map(|owner| &map.member(owner.member).zone).collect();
            assert_eq!((row.owners.len(), spread.len()), (replicas.into(), expected), "{zones}");
        }
    }
}

#[test]
fn joins_and_drains_move_little_more_than_that_nodes_share() {
    for (count, replicas) in [(2, 1), (2, 2), (3, 2), (4, 3), (20, 3)] {
        let mut nodes = equal_nodes(count + 1);
        let before = cluster(replicas, &nodes[..count as usize]);
        let joined = at_rest(before.clone(), &nodes);
        nodes[0].draining = true;
        let drained = at_rest(joined.clone(), &nodes);
        let share = f64::from(replicas) * Partition::COUNT as f64 / (count + 1) as f64;
        for (from, to) in [(&before, &joined), (&joined, &drained)] {
            let moved = holdings(to).difference(&holdings(from)).count();
            assert!(moved as f64 <= 1.1 * share, "{count} nodes, {replicas} replicas: {moved} for {share}");
        }
        assert_eq!(loads(&drained, 6)[0], 0.0);
    }
}

#[test]
fn an_absent_node_moves_no_data_and_gets_its_partitions_back() {
    let mut nodes = equal_nodes(4);
    let before = cluster(2, &nodes);
    nodes[1].member.state = MemberState::Absent;
    let during = at_rest(before.clone(), &nodes);
    assert!(holdings(&during).is_subset(&holdings(&before)));
    assert_eq!(loads(&during, 6)[1], 0.0);
    nodes[1].member.state = MemberState::Up;
    assert_eq!(holdings(&at_rest(during, &nodes)), holdings(&before));
}

#[test]
fn a_sole_owner_keeps_its_partitions_while_absent_but_not_with_a_new_data_folder() {
    let mut nodes = equal_nodes(3);
    let before = cluster(1, &nodes);
    nodes[1].member.state = MemberState::Absent;
    assert_eq!(at_rest(before.clone(), &nodes).placements, before.placements);
    nodes[1].member = Member { incarnation: 99, state: MemberState::Up, ..nodes[1].member.clone() };
    let after = at_rest(before.clone(), &nodes);
    assert_eq!(holdings(&after), holdings(&before));
    assert!(after.placements.iter().all(|row| (row.owners[0].member == 1) == (row.owners[0].since == after.epoch)));
}

#[test]
fn a_refill_empties_only_what_forgotten_nodes_ordered() {
    let before = cluster(2, &equal_nodes(3));
    assert_eq!(refilled_map(&before, BTreeSet::new(), 0).unwrap().placements, before.placements);
    let after = refilled_map(&before, [before.members[2].id].into(), 5000).unwrap();
    assert!(after.epoch > 5000);
    for (old, new) in before.placements.iter().zip(&after.placements) {
        assert_eq!(old.owners[0].member == 2, new.owners[0].since == after.epoch);
    }
}

fn stored(bytes: u64, quota_bytes: Option<u64>) -> [Stored; 1] {
    [Stored { name: "bucket".into(), bytes, quota_bytes }]
}

#[test]
fn more_replicas_need_room_on_the_nodes_and_in_the_quotas() {
    let map = cluster(2, &equal_nodes(3));
    let fits = |map: &Map, replicas, bytes, quota| check_replicas(map, replicas, &stored(bytes, quota)).is_ok();
    assert!(fits(&map, 3, GIB / 2, Some(2 * GIB)) && fits(&map, 1, 3 * GIB, Some(GIB)));
    assert!(!fits(&map, 3, GIB / 2, Some(3 * GIB / 2)) && !fits(&map, 3, GIB, None));
    assert!(!fits(&cluster(2, &equal_nodes(2)), 3, 0, None));
}

#[test]
fn a_drain_needs_room_and_enough_nodes() {
    let map = cluster(2, &equal_nodes(3));
    let drain = |map: &Map, bytes, force| {
        check_drain(map, map.members[0].id, &stored(bytes, None), force).map_err(|error| error.kind())
    };
    assert_eq!(drain(&map, GIB / 100 * 75, false), Ok(()));
    assert_eq!(drain(&map, GIB / 100 * 76, false), Err(Kind::Full));
    assert_eq!(drain(&map, 3 * GIB, true), Ok(()));
    assert_eq!(drain(&cluster(2, &equal_nodes(2)), 0, false), Err(Kind::Full));
    assert_eq!(drain(&cluster(1, &equal_nodes(1)), 0, true), Err(Kind::Full));
}
