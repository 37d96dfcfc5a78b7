//! When a node proposes the next map, and which nodes it then takes to be present, absent or gone.
//!
//! Any node could do this, since etcd's compare-and-swap decides. To spare etcd, the first registered node does, and
//! the next few step in if it does not.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use headrace_proto::{
    NodeId, Partition,
    placement::{Map, Member, MemberState},
};
use serde::{Deserialize, Serialize};

use crate::{
    Timing,
    placement::{Candidate, Facts, next_map, voters},
};

const PLANNERS: usize = 3;
/// How long each planner leaves to the one before it, and waits before it repeats a proposal.
const TURN: Duration = Duration::from_secs(2);
/// Every node reads each map, so the least time between two grows with the cluster.
const PAUSE_PER_MEMBER: Duration = Duration::from_millis(2);
/// The longest that finished copies wait for others to share a map with.
const COPY_BATCH_PERIOD: Duration = Duration::from_secs(30);

/// What etcd held at one revision.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct View {
    /// Of the map; 0 if there is none.
    pub epoch: u64,
    /// The nodes that hold a lease. One that is starting, stopping or cut off calls itself absent.
    pub registered: BTreeMap<NodeId, Member>,
    pub marks: BTreeMap<NodeId, Mark>,
    /// What an operator has set. Without it the map keeps its own.
    pub replicas: Option<u8>,
}

/// What has been said about a node, mostly by an operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mark {
    Drain,
    /// It is powered off. It must not register or serve until it has a map without itself.
    Forget,
    /// The node's own word, in place of `Drain`, that it has also handed over what it held as a stand-in.
    Drained,
    /// `Drain`, and what the other nodes have no room for is left behind.
    ForcedDrain,
}

impl Mark {
    pub fn is_drain(self) -> bool {
        self != Self::Forget
    }
}

impl View {
    /// The registered nodes that do not call themselves absent.
    pub(crate) fn running(&self) -> impl Iterator<Item = NodeId> + '_ {
        self.registered.values().filter(|member| member.state != MemberState::Absent).map(|member| member.id)
    }

    pub(crate) fn planners(&self) -> impl Iterator<Item = NodeId> + '_ {
        self.running().take(PLANNERS)
    }

    pub(crate) fn forgotten(&self) -> impl Iterator<Item = NodeId> + '_ {
        self.marks.iter().filter(|(_, mark)| **mark == Mark::Forget).map(|(node, _)| *node)
    }
}

pub(crate) struct Planner {
    timing: Timing,
    me: NodeId,
    pub view: View,
    /// Since when this node has been registered and has had answers from etcd without a break.
    in_touch_since: Option<Duration>,
    etcd_asked_at: Duration,
    /// When this node first saw each member without a lease, or stopping.
    missing_since: BTreeMap<NodeId, Duration>,
    facts: Facts,
    /// How many of the map's owners are still copying.
    newcomers: usize,
    adopted_at: Duration,
    /// Since when the facts may call for a new map.
    due_since: Option<Duration>,
}

impl Planner {
    pub fn new(timing: Timing, me: NodeId) -> Self {
        Self {
            timing,
            me,
            view: View::default(),
            in_touch_since: None,
            etcd_asked_at: Duration::ZERO,
            missing_since: BTreeMap::new(),
            facts: Facts::default(),
            newcomers: 0,
            adopted_at: Duration::ZERO,
            due_since: None,
        }
    }

    pub fn adopt(&mut self, now: Duration, map: &Map) {
        let owners = map.placements.iter().flat_map(|placement| &placement.owners);
        self.newcomers = owners.filter(|owner| !owner.complete).count();
        self.facts.copied.retain(|&(partition, node, since)| is_copying(map, partition, node, since));
        (self.adopted_at, self.due_since) = (now, Some(now));
        self.note_missing(now, map);
    }

    pub fn observe(&mut self, now: Duration, view: View, map: &Map) {
        self.in_touch_since.take_if(|_| !view.registered.contains_key(&self.me));
        self.view = view;
        self.due_since.get_or_insert(now);
        self.note_missing(now, map);
    }

    /// etcd has answered a question from `asked_at`.
    pub fn hear_etcd(&mut self, asked_at: Duration) {
        self.in_touch_since.take_if(|_| asked_at > self.etcd_asked_at + self.timing.lease);
        self.etcd_asked_at = self.etcd_asked_at.max(asked_at);
        if self.view.registered.contains_key(&self.me) {
            self.in_touch_since.get_or_insert(asked_at);
        }
    }

    fn note_missing(&mut self, now: Duration, map: &Map) {
        if self.view.epoch == 0 {
            return self.missing_since.clear();
        }
        let running: BTreeSet<_> = self.view.running().collect();
        let missing = map.members.iter().map(|member| member.id).filter(|id| !running.contains(id));
        self.missing_since = missing.map(|id| (id, self.missing_since.get(&id).copied().unwrap_or(now))).collect();
    }

    pub fn note_copied(&mut self, map: &Map, node: NodeId, copied: Vec<(Partition, u64)>) {
        let current = copied.into_iter().filter(|&(partition, since)| is_copying(map, partition, node, since));
        self.facts.copied.extend(current.map(|(partition, since)| (partition, node, since)));
    }

    /// Whether this node would look for a next map now, if the current one were settled.
    pub fn is_due(&mut self, now: Duration, map: &Map) -> bool {
        let Some(rank) = self.view.planners().position(|node| node == self.me) else { return false };
        if self.view.epoch != map.epoch {
            return false;
        }
        let members = self.candidates(now, map);
        let copied = self.facts.copied.len();
        let copies_due = 2 * copied >= self.newcomers || now >= self.adopted_at + COPY_BATCH_PERIOD;
        if members != self.facts.members || (copied > 0 && copies_due) {
            self.facts.members = members;
            self.due_since.get_or_insert(now);
        }
        now >= self.adopted_at + PAUSE_PER_MEMBER * map.members.len() as u32
            && self.due_since.is_some_and(|since| now >= since + TURN * rank as u32)
    }

    /// Call only when due, and when `map` is settled.
    pub fn propose(&mut self, now: Duration, map: &Map) -> Option<Map> {
        self.facts.forgotten = self.view.forgotten().collect();
        self.facts.replicas = self.view.replicas;
        // A map that too few nodes are there to settle would only block the one that follows their return.
        let (present, missing): (Vec<_>, Vec<_>) = voters(map)
            .filter(|voter| !self.facts.forgotten.contains(voter))
            .partition(|voter| self.view.registered.contains_key(voter));
        let next = (present.len() >= missing.len()).then(|| next_map(map, &self.facts)).flatten();
        self.due_since = next.is_some().then_some(now + TURN);
        next
    }

    fn candidates(&self, now: Duration, map: &Map) -> Vec<Candidate> {
        let known: BTreeSet<_> = map.members.iter().map(|member| member.id).collect();
        let joining = self.view.running().filter(|id| !known.contains(id)).map(|id| &self.view.registered[&id]);
        map.members.iter().chain(joining).filter_map(|member| self.candidate(now, map, member)).collect()
    }

    fn candidate(&self, now: Duration, map: &Map, member: &Member) -> Option<Candidate> {
        let mark = self.view.marks.get(&member.id);
        let draining = mark.is_some_and(|mark| mark.is_drain());
        let registration = self.view.registered.get(&member.id);
        let missing_for = self.missing_since.get(&member.id).map(|since| now.saturating_sub(*since));
        let state = match missing_for {
            _ if mark == Some(&Mark::Forget) => return None,
            Some(time) if member.state == MemberState::Absent => {
                if (time >= self.timing.grace && self.believes_missing(now, time))
                    || (mark == Some(&Mark::Drained) && map.owns_nothing(member.id))
                {
                    return None;
                }
                MemberState::Absent
            }
            Some(time) if registration.is_some() || self.believes_missing(now, time) => MemberState::Absent,
            _ if draining => MemberState::Draining,
            _ => MemberState::Up,
        };
        Some(Candidate { member: Member { state, ..registration.unwrap_or(member).clone() }, draining })
    }

    /// When etcd returns from an outage or drops everybody's lease, each node gets the time to take a new one.
    fn believes_missing(&self, now: Duration, missing_for: Duration) -> bool {
        let lease = self.timing.lease;
        missing_for >= lease / 5
            && now <= self.etcd_asked_at + lease
            && self.in_touch_since.is_some_and(|at| now >= at + lease)
    }
}

fn is_copying(map: &Map, partition: Partition, node: NodeId, since: u64) -> bool {
    let mut owners = map.owners(partition).iter();
    owners.any(|owner| !owner.complete && owner.since == since && map.member(owner.member).id == node)
}

#[cfg(test)]
mod tests {
    use headrace_proto::ClusterId;

    use super::*;

    #[test]
    fn an_absent_node_that_owns_nothing_keeps_its_place_until_it_is_drained() {
        let (name, address, zone) = Default::default();
        let owner =
            Member { id: NodeId(1), incarnation: 1, name, address, zone, capacity_bytes: 1, state: MemberState::Up };
        let absent = Member { id: NodeId(2), state: MemberState::Absent, ..owner.clone() };
        let mut map = Map::lone(ClusterId(1), owner);
        map.members.push(absent.clone());
        let second = Duration::from_secs(1);
        let mut planner = Planner::new(Timing { lease: second, fence: second, grace: 600 * second }, NodeId(1));
        for (mark, stays) in [(Mark::Drain, true), (Mark::Drained, false)] {
            planner.observe(second, View { epoch: 1, marks: [(absent.id, mark)].into(), ..View::default() }, &map);
            assert_eq!(planner.candidate(second, &map, &absent).is_some(), stays);
        }
    }
}
