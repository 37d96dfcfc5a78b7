//! Where writers leave copies and where nodes move them. A [`Locator`](super::Locator) looks in just these places.

use smallvec::SmallVec;

use crate::{
    Partition, Policy,
    placement::{Map, MemberState, affinity},
};

/// How many nodes a writer tries in place of owners that it cannot reach.
pub const STAND_INS: usize = 2;
/// How far along the hash order a chunk is sought. Its writer passed over the nodes that were not up at the time.
const PAST_STAND_INS: usize = 8;

/// What a node does with what it holds of a partition.
#[derive(Debug, PartialEq)]
pub enum HandOver<'a> {
    /// It owns the partition, or is to get it back.
    Keep,
    /// The partition lacks an owner, and this may be the copy that it lacks.
    Wait,
    /// It may let go once each of these members has a copy.
    To(&'a [u16]),
}

impl Map {
    /// The members that take a copy for an owner that cannot be reached, in that order. Other nodes' coming and going
    /// leaves the order as it is.
    pub fn stand_ins(&self, partition: Partition) -> impl Iterator<Item = u16> + '_ {
        self.non_owners(partition).filter(|&index| self.member(index).state == MemberState::Up).take(STAND_INS)
    }

    /// The members that may hold a chunk from when they stood in, whatever their state is now.
    pub fn past_stand_ins(&self, partition: Partition) -> impl Iterator<Item = u16> + '_ {
        let (mut rank, mut up) = (0, 0);
        // However many are away, those that stand in now are among them.
        self.non_owners(partition).take_while(move |&index| {
            let is_near = rank < PAST_STAND_INS || up < STAND_INS;
            rank += 1;
            up += usize::from(self.member(index).state == MemberState::Up);
            is_near
        })
    }

    /// The members to send a new head to, in turn, until it has one copy for each owner.
    pub fn head_takers(&self, policy: Policy, partition: Partition) -> impl Iterator<Item = u16> + '_ {
        let owners = self.owners(partition).iter().map(|owner| owner.member);
        owners.chain(self.stand_ins(partition)).take(if policy.is_ordered() { 1 } else { usize::MAX })
    }

    /// The members that may hold a head, and so must hear of its removal.
    pub fn head_holders(&self, policy: Policy, partition: Partition) -> SmallVec<u16, 8> {
        let owners = self.owners(partition).iter().map(|owner| owner.member);
        owners.chain(self.past_stand_ins(partition)).take(if policy.is_ordered() { 1 } else { usize::MAX }).collect()
    }

    /// How many copies of a chunk its writer makes, with the help of stand-ins, if an owner cannot be reached.
    pub fn copies_wanted(&self, partition: Partition) -> usize {
        self.owners(partition).len().max(self.replicas.into())
    }

    /// How many copies make a write of a chunk good, if `at_owners` of them are with owners.
    pub fn copies_needed(&self, policy: Policy, partition: Partition, at_owners: usize) -> usize {
        match at_owners {
            // An immutable bucket stays writable through any absence.
            _ if !policy.is_ordered() => 1,
            _ if at_owners == self.owners(partition).len() => at_owners,
            // Readers count on a copy for each replica if an owner lacks it.
            _ => self.replicas.into(),
        }
    }

    /// `me` is `None` for a node that the map does not list.
    pub fn hand_over(&self, partition: Partition, me: Option<u16>) -> HandOver<'_> {
        let placement = self.placement(partition);
        let is_whole_at = |&home: &u16| {
            placement.owner(Some(home)).is_some_and(|owner| owner.complete)
                && self.member(home).state != MemberState::Absent
        };
        if placement.owner(me).is_some() || me.is_some_and(|me| placement.homes.contains(&me)) {
            HandOver::Keep
        } else if placement.homes.iter().all(is_whole_at) {
            HandOver::To(&placement.homes)
        } else {
            HandOver::Wait
        }
    }

    /// In hash order. Each step hashes every member once.
    pub(crate) fn non_owners(&self, partition: Partition) -> impl Iterator<Item = u16> + '_ {
        let owners = self.owners(partition);
        let best_below = move |bound: Option<(u64, u16)>| {
            (0u16..)
                .zip(&self.members)
                .filter(|(index, _)| owners.iter().all(|owner| owner.member != *index))
                .map(|(index, member)| (affinity(partition, member.id), index))
                .filter(|rank| bound.is_none_or(|bound| *rank < bound))
                .max()
        };
        let mut last = None;
        std::iter::from_fn(move || {
            let rank = best_below(last)?;
            last = Some(rank);
            Some(rank.1)
        })
    }
}
