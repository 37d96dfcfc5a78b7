use super::*;
use crate::BucketId;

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

/// Clusters hold these bytes, so every later release must read them.
#[test]
fn format_1_is_frozen() {
    let stored = b"\x01\xac\x02the-cluster's-id\x02\x03\
        first-node-ident\x05\x01n\x03h:1\x01z\x06\x00\
        other-node-ident\x05\x01n\x03h:1\x01z\x06\x01\
        third-node-ident\x05\x01n\x03h:1\x01z\x06\x02\
        \x01first-node-ident\
        \x01\x02\x01\x07\x01\x00\x09\x00\x02\x00\x02\x08";
    let id = |bytes: &[u8; 16]| u128::from_le_bytes(*bytes);
    let member = |name, state| Member {
        id: NodeId(id(name)),
        incarnation: 5,
        name: "n".into(),
        address: "h:1".into(),
        zone: "z".into(),
        capacity_bytes: 6,
        state,
    };
    let owners = [Owner { member: 1, since: 7, complete: true }, Owner { member: 0, since: 9, complete: false }].into();
    let map = Map {
        epoch: 300,
        cluster: ClusterId(id(b"the-cluster's-id")),
        replicas: 2,
        members: vec![
            member(b"first-node-ident", MemberState::Up),
            member(b"other-node-ident", MemberState::Draining),
            member(b"third-node-ident", MemberState::Absent),
        ],
        previous_voters: vec![NodeId(id(b"first-node-ident"))],
        placements: vec![Placement { owners, homes: [0, 2].into(), term: 8 }],
    };
    assert_eq!(map.encode(), stored);
    assert_eq!(Map::decode(stored), Ok(map));
}

/// Stored data lies where these values put it.
#[test]
fn the_hashes_of_placement_are_frozen() {
    let of_key = |key: &str| Partition::of_key(BucketId(7), key).0;
    assert_eq!([of_key("model.bin"), of_key(&"k".repeat(100)), of_key(&"k".repeat(1024))], [877, 15977, 11585]);
    assert_eq!(
        [0, 3, 4, 8, 262_143].map(|index| Partition::of_chunk(BucketId(7), "model.bin", index).0),
        [877, 877, 4105, 14141, 12261]
    );
    assert_eq!(affinity(Partition(9), NodeId(u128::MAX - 1)), 0xd3e7_fd46_d815_cc99);
    assert_eq!(map_of(8).past_stand_ins(Partition(9)).collect::<Vec<_>>(), [1, 5, 7, 3, 2, 4, 6]);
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
    let before: Vec<_> = map.past_stand_ins(Partition(9)).collect();
    let mut sorted = before.clone();
    sorted.sort();
    assert_eq!(sorted, [1, 2, 3, 4, 5, 6, 7]);
    map.members[usize::from(before[0])].state = MemberState::Absent;
    assert_eq!(map.stand_ins(Partition(9)).collect::<Vec<_>>(), before[1..3]);
}

#[test]
fn past_stand_ins_keep_those_that_went_and_reach_those_that_stand_in_now() {
    let mut map = map_of(20);
    let order: Vec<_> = map.non_owners(Partition(9)).collect();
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
