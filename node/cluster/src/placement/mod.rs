//! Pure functions from one map to the next.

mod balance;
mod room;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use headrace_proto::{
    ClusterId, NodeId, Partition,
    placement::{Map, Member, MemberState, Owner, Placement},
};

pub use self::room::{Stored, check_drain, check_replicas};
use crate::rules::Rule;

/// A refilled etcd starts this far ahead, past any map that only unreachable nodes have seen.
const REFILL_EPOCH_GAP: u64 = 1000;

/// What the next map is made from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts {
    /// The next map's members. Whoever is left out loses everything.
    pub members: Vec<Candidate>,
    /// Nodes that are powered off.
    pub forgotten: BTreeSet<NodeId>,
    /// Newcomers that have finished copying a partition, each with the epoch at which it gained it.
    pub copied: BTreeSet<(Partition, NodeId, u64)>,
    /// In place of the current map's.
    pub replicas: Option<u8>,
}

impl Facts {
    /// The facts once every newcomer of `map` has finished.
    pub fn with_all_copied(map: &Map, members: Vec<Candidate>) -> Self {
        let mut copied = BTreeSet::new();
        for (partition, placement) in Partition::all().zip(&map.placements) {
            let newcomers = placement.owners.iter().filter(|owner| !owner.complete);
            copied.extend(newcomers.map(|owner| (partition, map.member(owner.member).id, owner.since)));
        }
        Self { members, copied, ..Self::default() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Candidate {
    pub member: Member,
    /// Also true of a draining node that is absent.
    pub draining: bool,
}

/// The map of a new cluster, whose `founder` owns all `partitions`.
pub fn first_map(cluster: ClusterId, replicas: u8, founder: Member, partitions: usize) -> Map {
    let lone = Map::lone(cluster, founder);
    Map { replicas, placements: vec![lone.placements[0].clone(); partitions], ..lone }
}

/// The members whose word counts on whether a map is current. Leaving out the absent lets a cluster outlive the loss
/// of most of its nodes, one after another.
pub fn voters(map: &Map) -> impl Iterator<Item = NodeId> + '_ {
    map.members.iter().filter(|member| member.state != MemberState::Absent).map(|member| member.id)
}

/// One step from `map` towards a balanced one; `None` if nothing would change. `map` must be settled.
pub fn next_map(map: &Map, facts: &Facts) -> Option<Map> {
    let next = successor(map, facts, map.epoch + 1, |_| false)?;
    let is_same = next.members == map.members && next.replicas == map.replicas && next.placements == map.placements;
    (!is_same).then_some(next)
}

/// The map to put into an emptied etcd. `newest` must be on the disk of every member that is not `forgotten`.
///
/// A forgotten member may have acknowledged writes under a map that nobody else saw, so what it ordered starts empty.
/// If enough were forgotten to settle such a map, everything does. That map may itself come from a refill, so `clock`,
/// which grows between any two refills, keeps their epochs apart.
pub fn refilled_map(newest: &Map, forgotten: BTreeSet<NodeId>, clock: u64) -> Option<Map> {
    let remaining = newest.members.iter().filter(|member| !forgotten.contains(&member.id));
    let candidate =
        |member: &Member| Candidate { member: member.clone(), draining: member.state == MemberState::Draining };
    let facts = Facts { members: remaining.map(candidate).collect(), forgotten, ..Facts::default() };
    let lose_all = 2 * voters(newest).filter(|voter| facts.forgotten.contains(voter)).count() >= voters(newest).count();
    successor(newest, &facts, newest.epoch.max(clock) + REFILL_EPOCH_GAP, |placement| {
        lose_all || facts.forgotten.contains(&newest.member(placement.owners[0].member).id)
    })
}

fn successor(map: &Map, facts: &Facts, epoch: u64, starts_empty: impl Fn(&Placement) -> bool) -> Option<Map> {
    if facts.members.is_empty() {
        return None;
    }
    let members: Vec<_> = facts.members.iter().map(|candidate| candidate.member.clone()).collect();
    let (moved_to, replicas) = (new_indices(map, &facts.members), facts.replicas.unwrap_or(map.replicas));
    let homes = balanced_homes(map, &facts.members, replicas);

    let carry_over = |partition, owner: &Owner| {
        let member = moved_to[usize::from(owner.member)]?;
        let (old, new) = (map.member(owner.member), &members[usize::from(member)]);
        let complete = owner.complete || facts.copied.contains(&(partition, old.id, owner.since));
        (old.incarnation == new.incarnation).then_some(Owner { member, since: owner.since, complete })
    };
    let rows = Partition::all().zip(&map.placements).zip(homes);
    let placements = rows.map(|((partition, old), homes)| {
        let mut next = Placement { homes, term: old.term, ..Placement::default() };
        if !starts_empty(old) {
            next.owners.extend(old.owners.iter().filter_map(|owner| carry_over(partition, owner)));
        }
        converge(&mut next, &members, replicas.into(), epoch);
        let (was, is) = (old.owners[0], next.owners[0]);
        if (moved_to[usize::from(was.member)], was.since) != (Some(is.member), is.since) {
            next.term = epoch;
        }
        next
    });
    let placements = placements.collect();
    let previous_voters = voters(map).filter(|voter| !facts.forgotten.contains(voter)).collect();
    Some(Map { epoch, cluster: map.cluster, replicas, members, previous_voters, placements })
}

/// Where each of the map's members is among `members`.
fn new_indices(map: &Map, members: &[Candidate]) -> Vec<Option<u16>> {
    let indices: BTreeMap<_, _> = members.iter().map(|candidate| candidate.member.id).zip(0u16..).collect();
    map.members.iter().map(|member| indices.get(&member.id).copied()).collect()
}

/// Each partition's homes among `members`, as near to the map's as balance allows.
fn balanced_homes(map: &Map, members: &[Candidate], replicas: u8) -> Vec<balance::Homes> {
    let moved_to = new_indices(map, members);
    let rehome =
        |placement: &Placement| placement.homes.iter().filter_map(|&home| moved_to[usize::from(home)]).collect();
    let mut homes: Vec<_> = map.placements.iter().map(rehome).collect();
    balance::balance(&mut homes, members, replicas.into());
    homes
}

/// Moves a partition's owners one safe step towards its homes.
fn converge(placement: &mut Placement, members: &[Member], replicas: usize, epoch: u64) {
    let Placement { owners, homes, .. } = placement;
    let is_present = |member: u16| members[usize::from(member)].state != MemberState::Absent;
    let present_homes = || homes.iter().copied().filter(|&home| is_present(home));

    if !owners.iter().any(|owner| owner.complete && is_present(owner.member)) {
        owners.retain(|owner| owner.complete);
        if owners.is_empty() || (!Rule::WaitForGrace.holds() && present_homes().next().is_some()) {
            let empty = |member| Owner { member, since: epoch, complete: true };
            *owners = present_homes().map(empty).collect();
            if owners.is_empty() {
                owners.push(empty(homes[0]));
            }
        }
        return;
    }

    // An absent owner would hold up writes. It stays a home, so it gets the same partitions back and finds its chunks.
    owners.retain(|owner| is_present(owner.member) && (owner.complete || homes.contains(&owner.member)));
    for home in present_homes() {
        if owners.iter().all(|owner| owner.member != home) {
            owners.push(Owner { member: home, since: epoch, complete: false });
        }
    }

    let position_if_complete =
        |owners: &[Owner], home: u16| owners.iter().position(|owner| owner.member == home && owner.complete);
    let has_arrived = homes.iter().all(|&home| position_if_complete(owners, home).is_some());
    while (has_arrived || owners.iter().filter(|owner| owner.complete).count() > replicas)
        && let Some(guest) = owners.iter().rposition(|owner| !homes.contains(&owner.member))
    {
        owners.remove(guest);
    }

    let first = position_if_complete(owners, homes[0]).or_else(|| owners.iter().position(|owner| owner.complete));
    owners[..=first.expect("a complete owner was kept")].rotate_right(1);
}
