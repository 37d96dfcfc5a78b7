//! The cluster's map, as etcd, a node's disk or another node gives it.

use headrace_proto::placement::{Map, Member, MemberState, Owner};
use headrace_proto::{ClusterId, NodeId, Partition};

pub fn samples() -> Vec<Vec<u8>> {
    let member = |id| {
        let (name, address, zone) = ("n".to_owned(), "host:1".to_owned(), String::new());
        Member { id: NodeId(id), incarnation: 1, name, address, zone, capacity_bytes: 1 << 30, state: MemberState::Up }
    };
    let lone = Map::lone(ClusterId(1), member(1));
    let mut three = Map { epoch: 5, replicas: 2, members: [1, 2, 3].map(member).into(), ..lone.clone() };
    three.placements.push(lone.placements[0].clone());
    three.placements[1].owners.push(Owner { member: 2, since: 5, complete: false });
    vec![lone.encode(), three.encode()]
}

pub fn check(input: &[u8]) -> bool {
    let Ok(map) = Map::decode(input) else { return false };
    assert_eq!(Map::decode(&map.encode()).as_ref(), Ok(&map));
    for partition in Partition::all().take(map.placements.len()).chain([Partition(u16::MAX)]) {
        let placement = map.placement(partition);
        assert!(placement.owners[0].complete && placement.term <= map.epoch);
        assert!(placement.homes.iter().all(|&home| map.index_of(map.member(home).id) == Some(home)));
        // A client tries these in turn, and counts each as a copy.
        let owners = placement.owners.iter().map(|owner| owner.member);
        let mut nodes: Vec<_> = owners.chain(map.stand_ins(partition)).map(|index| map.member(index).id).collect();
        nodes.sort();
        assert!(nodes.is_sorted_by(|one, next| one < next), "a node appears twice in {nodes:?}");
    }
    true
}
