//! Where a head or a chunk may be, and when it counts as absent. Clients, nodes and the simulation all ask here.
//!
//! A [`Locator`] names one node after another and is told what each said. `places` has the other side: where writers
//! leave copies, and where nodes move them. A node turns its own miss into [`Kind::Moved`] if it has a newer map than
//! the request's, so only the answers under one map are ever put together.

mod places;
#[cfg(test)]
mod tests;

use smallvec::SmallVec;

pub use self::places::{HandOver, STAND_INS};
use crate::{Error, Kind, Partition, Policy, placement::Map};

/// One pass over the nodes that may hold a head or a chunk. `E` is the caller's form of an error.
pub struct Locator<E = Error> {
    partition: Partition,
    proof: Proof,
    stage: Stage,
    /// Members still to ask in this stage, last first.
    left: SmallVec<u16, 8>,
    has_missed: bool,
    /// Why an owner did not answer.
    failure: Option<E>,
    /// An error that no miss elsewhere makes up for.
    veto: Option<E>,
    /// How many stand-ins did not answer, and why the last one did not.
    silence: Option<(usize, E)>,
}

/// The outcome of a pass in which no node had it.
#[derive(Debug, PartialEq)]
pub enum Verdict<E> {
    Absent,
    /// A node that could have it gave this error.
    Unknown(E),
    /// No owner has this chunk, but so many stand-ins are silent that all its copies may be with them.
    MayBeHidden(E),
}

/// What it takes to call something absent.
#[derive(Clone, Copy, PartialEq)]
enum Proof {
    /// An ordered head: the first owner's miss.
    FirstOwner,
    /// With an origin: a miss at any node, since that node has asked the origin.
    AnyNode,
    /// An immutable head: a miss at the owners that answer, and at one stand-in. Misses are common in such a bucket and
    /// must be cheap, and its caller can put the object again.
    OneStandIn,
    /// A chunk: a miss at every owner, and at the nodes that may have stood in for one.
    Everywhere,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Owners,
    StandIns,
    /// A stand-in may hand a chunk over after the owners were asked, and before it is asked itself.
    OwnersAgain,
    Done,
}

impl<E: AsRef<Error> + From<Error>> Locator<E> {
    pub fn head(map: &Map, policy: Policy, partition: Partition) -> Self {
        let proof = match policy {
            _ if policy.is_ordered() => Proof::FirstOwner,
            _ if policy.has_origin() => Proof::AnyNode,
            _ => Proof::OneStandIn,
        };
        Self::new(map, partition, proof)
    }

    pub fn chunk(map: &Map, policy: Policy, partition: Partition) -> Self {
        Self::new(map, partition, if policy.has_origin() { Proof::AnyNode } else { Proof::Everywhere })
    }

    /// For a node that wants a copy of a chunk. With an origin only the first owner is asked, because any node would
    /// answer by fetching it from there.
    pub fn copy(map: &Map, policy: Policy, partition: Partition) -> Self {
        Self::new(map, partition, if policy.has_origin() { Proof::FirstOwner } else { Proof::Everywhere })
    }

    fn new(map: &Map, partition: Partition, proof: Proof) -> Self {
        let owners = map.owners(partition);
        let asked = if proof == Proof::FirstOwner { &owners[..1] } else { owners };
        let left = asked.iter().rev().map(|owner| owner.member).collect();
        Self {
            partition,
            proof,
            stage: Stage::Owners,
            left,
            has_missed: false,
            failure: None,
            veto: None,
            silence: None,
        }
    }

    /// Asks a chunk's owners in the order of `rank`, lowest first. A read-through chunk is still always asked of the
    /// same node, so that the origin sends it once.
    #[must_use]
    pub fn preferring<K: Ord>(mut self, rank: impl Fn(u16) -> K) -> Self {
        if self.proof == Proof::Everywhere {
            self.left.sort_by_cached_key(|&member| std::cmp::Reverse(rank(member)));
        }
        self
    }

    /// The member to ask next. `map` must be the one that this was made with.
    pub fn next(&mut self, map: &Map) -> Option<u16> {
        while self.left.is_empty() {
            // Stand-ins are worked out only when they are needed, which is rare and hashes every member.
            (self.stage, self.left) = match (self.stage, self.proof) {
                (Stage::Owners, Proof::AnyNode | Proof::OneStandIn) => {
                    (Stage::StandIns, map.stand_ins(self.partition).collect())
                }
                (Stage::Owners, Proof::Everywhere) => (Stage::StandIns, map.past_stand_ins(self.partition).collect()),
                (Stage::StandIns, Proof::Everywhere) if self.failure.is_none() && self.has_stand_ins(map) => {
                    (Stage::OwnersAgain, map.owners(self.partition).iter().map(|owner| owner.member).collect())
                }
                _ => return None,
            };
            self.left.reverse();
        }
        self.left.pop()
    }

    fn has_stand_ins(&self, map: &Map) -> bool {
        map.members.len() > map.owners(self.partition).len()
    }

    /// The node that was asked does not have it.
    pub fn missed(&mut self) {
        self.has_missed = true;
        if matches!((self.proof, self.stage), (Proof::AnyNode, _) | (Proof::OneStandIn, Stage::StandIns)) {
            self.stop();
        }
    }

    /// The node that was asked gave an error, or could not be reached.
    pub fn failed(&mut self, error: E) {
        match error.as_ref().kind() {
            // Another replica may serve what this node or its drive cannot.
            Kind::Unavailable | Kind::Internal | Kind::Corrupt | Kind::Untrusted => match self.stage {
                Stage::StandIns => {
                    self.silence = Some((self.silence.as_ref().map_or(1, |(count, _)| count + 1), error))
                }
                _ => self.failure = Some(error),
            },
            _ => {
                self.veto = Some(error);
                self.stop();
            }
        }
    }

    /// Call once [`Self::next`] has returned `None`.
    pub fn verdict(self, map: &Map) -> Verdict<E> {
        let needs_every_owner = self.proof == Proof::Everywhere;
        match (self.veto, self.failure, self.silence) {
            (Some(error), ..) => Verdict::Unknown(error),
            (_, Some(error), _) if needs_every_owner || !self.has_missed => Verdict::Unknown(error),
            // A writer leaves a copy for each replica. If fewer are silent, one of those copies has been evicted.
            (.., Some((count, error))) if needs_every_owner && count >= map.replicas.into() => {
                Verdict::MayBeHidden(error)
            }
            _ if self.has_missed => Verdict::Absent,
            _ => Verdict::Unknown(Error::internal("a search ended before any node had answered").into()),
        }
    }

    fn stop(&mut self) {
        self.left.clear();
        self.stage = Stage::Done;
    }
}

impl<E> Verdict<E> {
    /// `Ok` if it is surely absent.
    pub fn into_result(self) -> Result<(), E> {
        match self {
            Self::Absent => Ok(()),
            Self::Unknown(error) | Self::MayBeHidden(error) => Err(error),
        }
    }
}
