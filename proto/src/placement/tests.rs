use super::*;

fn map_of(nodes: u128) -> Map {
    let member = |id| Member {
        id: NodeId(id),
        incarnation: 0,
        name: format!("node-{id}"),
        address: format!("node-{id}:7400"),
        zone: String::new(),
        capacity_bytes: 1 << 30,
        state: MemberState::Up,
    };
    let mut map = Map::lone(ClusterId(7), member(0));
    map.members.extend((1..nodes).map(member));
    map
}

#[test]
fn a_map_survives_encoding_and_every_truncation_is_refused() {
    let map = map_of(3);
    let mut bytes = map.encode();
    assert_eq!(Map::decode(&bytes), Ok(map));
    assert!((0..bytes.len()).all(|len| Map::decode(&bytes[..len]).is_err()));
    bytes[0] = 2;
    assert_eq!(Map::decode(&bytes), Err(InvalidMap::Version(2)));
}

#[test]
fn a_map_that_would_mislead_its_users_is_refused() {
    let faults: [fn(&mut Map); 7] = [
        |map| map.replicas = 4,
        |map| map.members[1].id = map.members[0].id,
        |map| map.placements.clear(),
        |map| map.placements[0].owners.clear(),
        |map| map.placements[0].owners[0].member = 3,
        |map| map.placements[0].owners[0].complete = false,
        |map| map.placements[0].term = 2,
    ];
    for fault in faults {
        let mut map = map_of(3);
        fault(&mut map);
        assert!(matches!(Map::decode(&map.encode()), Err(InvalidMap::Damaged(_))), "{map:?}");
    }
}

#[test]
fn stand_ins_keep_their_order_when_a_node_goes() {
    let mut map = map_of(8);
    let before: Vec<_> = map.stand_ins(Partition(9)).collect();
    let mut sorted = before.clone();
    sorted.sort();
    assert_eq!(sorted, [1, 2, 3, 4, 5, 6, 7]);
    map.members[usize::from(before[0])].state = MemberState::Absent;
    assert_eq!(map.stand_ins(Partition(9)).collect::<Vec<_>>(), before[1..]);
}

#[test]
fn past_stand_ins_keep_those_that_went_and_reach_those_that_stand_in_now() {
    let mut map = map_of(20);
    let order: Vec<_> = map.stand_ins(Partition(9)).collect();
    for (gone, sought) in [(2, 8), (9, 11)] {
        for (&index, state) in order[..gone].iter().zip([MemberState::Absent, MemberState::Draining].iter().cycle()) {
            map.members[usize::from(index)].state = *state;
        }
        assert_eq!(map.past_stand_ins(Partition(9)).collect::<Vec<_>>(), order[..sought]);
    }
}

#[test]
fn stand_ins_share_the_load() {
    let map = map_of(5);
    let mut firsts = [0; 5];
    for partition in 0..4000 {
        firsts[usize::from(map.stand_ins(Partition(partition)).next().unwrap())] += 1;
    }
    assert!(firsts[1..].iter().all(|count| (900..1100).contains(count)), "{firsts:?}");
}
