use super::*;
use crate::{
    Backing, ClusterId, Consistency, NodeId,
    placement::{Member, MemberState, Owner},
};

const MUTABLE: Policy = Policy { consistency: Consistency::Ordered, backing: Backing::Nowhere };
const IMMUTABLE: Policy = Policy { consistency: Consistency::Immutable, backing: Backing::Nowhere };
const READ_THROUGH: Policy = Policy { backing: Backing::Origin, ..IMMUTABLE };
const PARTITION: Partition = Partition(0);

/// Five members, of which 0 and 1 own everything.
fn map() -> Map {
    let member = |id| {
        let (name, address, zone) = Default::default();
        Member { id: NodeId(id), incarnation: 0, name, address, zone, capacity_bytes: 1, state: MemberState::Up }
    };
    let mut map = Map { replicas: 2, members: (0..5).map(member).collect(), ..Map::lone(ClusterId(1), member(0)) };
    map.placements[0].owners.push(Owner { member: 1, since: 1, complete: true });
    map
}

/// Every node misses, but for those in `failing`. Returns how many were asked, and the verdict.
fn search(mut locator: Locator, failing: &[(u16, Kind)]) -> (usize, Verdict<Kind>) {
    let (map, mut asked) = (map(), 0);
    while let Some(member) = locator.next(&map) {
        asked += 1;
        match failing.iter().find(|(failing, _)| *failing == member) {
            Some((_, kind)) => locator.failed(Error::new(*kind, "")),
            None => locator.missed(),
        }
    }
    let verdict = match locator.verdict(&map) {
        Verdict::Absent => Verdict::Absent,
        Verdict::Unknown(error) => Verdict::Unknown(error.kind()),
        Verdict::MayBeHidden(error) => Verdict::MayBeHidden(error.kind()),
    };
    (asked, verdict)
}

#[test]
fn a_chunk_is_absent_only_if_every_owner_and_enough_stand_ins_lack_it() {
    let search = |down: &[u16]| {
        let failing: Vec<_> = down.iter().map(|&member| (member, Kind::Unavailable)).collect();
        search(Locator::chunk(&map(), MUTABLE, PARTITION), &failing)
    };
    assert_eq!(search(&[]), (7, Verdict::Absent));
    assert_eq!(search(&[1]), (5, Verdict::Unknown(Kind::Unavailable)));
    assert_eq!(search(&[4]), (7, Verdict::Absent));
    assert_eq!(search(&[3, 4]), (7, Verdict::MayBeHidden(Kind::Unavailable)));
}

#[test]
fn each_kind_of_head_has_its_own_proof() {
    let search = |policy, failing| search(Locator::head(&map(), policy, PARTITION), failing);
    let down = &[(0, Kind::Unavailable)];
    assert_eq!(search(MUTABLE, &[]), (1, Verdict::Absent));
    assert_eq!(search(MUTABLE, down), (1, Verdict::Unknown(Kind::Unavailable)));
    assert_eq!(search(IMMUTABLE, down), (3, Verdict::Absent));
    assert_eq!(search(READ_THROUGH, down), (2, Verdict::Absent));
}

#[test]
fn one_node_with_a_newer_map_voids_the_other_misses() {
    let stand_in = map().stand_ins(PARTITION).next().unwrap();
    for member in [0, 1, stand_in] {
        for locator in [Locator::head(&map(), IMMUTABLE, PARTITION), Locator::chunk(&map(), MUTABLE, PARTITION)] {
            assert_eq!(search(locator, &[(member, Kind::Moved)]).1, Verdict::Unknown(Kind::Moved));
        }
    }
}
