//! A simulated etcd, and what the nodes' drivers and the operator do with it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use headrace_proto::{
    NodeId,
    placement::{Map, Member, MemberState},
};

use super::{
    machine::{Machine, partition_of},
    objects::EVERY_COPY,
    world::{Event, Input, KEYS, MACHINES, TIMING, World},
};
use crate::{Mark, View, placement::refilled_map};

/// Stands for etcd where a machine's index is expected.
pub const ETCD: usize = MACHINES;

#[derive(Default)]
pub struct Etcd {
    /// `None` while it is emptied.
    pub map: Option<Arc<Map>>,
    pub leases: BTreeMap<NodeId, (Member, Duration)>,
    pub marks: BTreeMap<NodeId, Mark>,
    pub replicas: Option<u8>,
    pub revision: u64,
    pub down_until: Duration,
    /// Counts refills. An operator is slower than the drivers' deadlines, so no map is in transit across one.
    pub era: u64,
}

pub enum Request {
    /// Keeps the registration alive and reads everything. `left_in` is a stored map that lacks the node.
    Poll {
        member: Member,
        asked_at: Duration,
        left_in: Option<u64>,
    },
    Propose(Arc<Map>),
}

#[derive(Clone)]
pub struct Reply {
    pub era: u64,
    pub revision: u64,
    pub map: Option<Arc<Map>>,
    pub view: View,
    /// `None` from a watch.
    pub asked_at: Option<Duration>,
}

impl Etcd {
    pub fn view(&self) -> View {
        View {
            epoch: self.map.as_ref().map_or(0, |map| map.epoch),
            registered: self.leases.iter().map(|(id, (member, _))| (*id, member.clone())).collect(),
            marks: self.marks.clone(),
            replicas: self.replicas,
        }
    }
}

impl World {
    pub fn serve_etcd(&mut self, from: usize, run: u64, request: Request) {
        if self.now < self.etcd.down_until {
            return;
        }
        let expired = self.etcd.leases.iter().filter(|(_, (_, until))| *until <= self.now);
        for node in expired.map(|(node, _)| *node).collect::<Vec<_>>() {
            self.revoke(node);
        }
        match request {
            // A registration compares against the process that holds it, so a dead process's cannot come back.
            Request::Poll { .. } if self.machines[from].process.as_ref().is_none_or(|process| process.run != run) => {}
            Request::Poll { member, asked_at, left_in } => {
                let node = member.id;
                if self.etcd.marks.get(&node) == Some(&Mark::Forget) && left_in == Some(self.etcd.view().epoch) {
                    self.etcd.marks.remove(&node);
                }
                if self.etcd.marks.get(&node) != Some(&Mark::Forget) {
                    let old = self.etcd.leases.insert(node, (member.clone(), self.now + TIMING.lease));
                    if old.is_none_or(|(old, _)| old != member) {
                        self.announce();
                    }
                }
                self.reply(from, Some(asked_at));
            }
            Request::Propose(map) if self.etcd.map.as_ref().is_some_and(|old| old.epoch + 1 == map.epoch) => {
                let old = self.etcd.map.clone().expect("it was just compared");
                for key in 0..KEYS {
                    let mut complete = old.owners(partition_of(key)).iter().filter(|owner| owner.complete);
                    if complete.all(|owner| self.may_be_given_up(old.member(owner.member))) {
                        self.allow_emptying(key, &map);
                    }
                }
                self.commit(map);
            }
            Request::Propose(_) => {}
        }
    }

    fn may_be_given_up(&self, member: &Member) -> bool {
        let machine = &self.machines[Machine::index_of(member.id)];
        let is_long_gone = machine.first_missing_at.is_some_and(|at| self.now >= at + TIMING.grace * 9 / 10);
        machine.member.incarnation != member.incarnation
            || self.etcd.marks.get(&member.id) == Some(&Mark::Forget)
            || (member.state == MemberState::Absent && is_long_gone)
    }

    fn allow_emptying(&mut self, key: usize, map: &Map) {
        if map.owners(partition_of(key))[0].since == map.epoch {
            self.history.allow_emptying(key, map.epoch);
        }
    }

    fn commit(&mut self, map: Arc<Map>) {
        map.validate().expect("engines propose valid maps");
        self.count_losses(&map);
        self.etcd.map = Some(map);
        self.tally.maps += 1;
        self.announce();
    }

    /// Members that leave undrained, partitions that start empty and replicas that are given up all cost copies.
    fn count_losses(&mut self, map: &Arc<Map>) {
        let old = std::mem::replace(&mut self.last_map, map.clone());
        let is_lost = |member: &&Member| {
            map.index_of(member.id).is_none() && self.etcd.marks.get(&member.id) != Some(&Mark::Drained)
        };
        let starts_empty = map.placements.iter().any(|placement| placement.owners[0].since == map.epoch);
        let losses = old.members.iter().filter(is_lost).count()
            + usize::from(old.replicas.saturating_sub(map.replicas))
            + if starts_empty { EVERY_COPY } else { 0 };
        self.objects.give_up(self.now, losses);
    }

    pub fn revoke(&mut self, node: NodeId) {
        self.machines[Machine::index_of(node)].first_missing_at.get_or_insert(self.now);
        self.etcd.leases.remove(&node);
        self.announce();
    }

    /// Tells the watchers of a change.
    pub fn announce(&mut self) {
        self.etcd.revision += 1;
        (0..MACHINES).for_each(|machine| self.reply(machine, None));
    }

    fn reply(&mut self, to: usize, asked_at: Option<Duration>) {
        let Some(run) = self.machines[to].process.as_ref().map(|process| process.run) else { return };
        if let Some(delay) = self.transit(to, ETCD) {
            let Etcd { era, revision, .. } = self.etcd;
            let reply = Reply { era, revision, map: self.etcd.map.clone(), view: self.etcd.view(), asked_at };
            self.schedule(delay, Event::Node { to, run: Some(run), input: Input::Etcd(reply) });
        }
    }

    /// One attempt to refill an emptied etcd, forgetting the members that are down.
    pub fn refill(&mut self) {
        let engine =
            |node: NodeId| self.machines[Machine::index_of(node)].process.as_ref().map(|process| &process.engine);
        let maps = self.machines.iter().filter_map(|machine| engine(machine.member.id)).map(|engine| engine.map());
        let Some(newest) = maps.max_by_key(|map| map.epoch).cloned() else { return };
        let members = || newest.members.iter().map(|member| member.id);
        let forgotten: BTreeSet<_> = members().filter(|node| engine(*node).is_none()).collect();
        let behind: Vec<_> =
            members().filter(|node| engine(*node).is_some_and(|engine| engine.stored_epoch() < newest.epoch)).collect();
        for node in &behind {
            let input = Input::Map { era: self.etcd.era, map: newest.clone() };
            self.schedule(Duration::ZERO, Event::Node { to: Machine::index_of(*node), run: None, input });
        }
        let Some(map) =
            refilled_map(&newest, forgotten.clone(), self.now.as_millis() as u64).filter(|_| behind.is_empty())
        else {
            return;
        };
        for node in &forgotten {
            self.machines[Machine::index_of(*node)].is_forgotten = true;
            self.etcd.leases.remove(node);
            self.etcd.marks.insert(*node, Mark::Forget);
        }
        if !forgotten.is_empty() {
            (0..KEYS).for_each(|key| self.allow_emptying(key, &map));
        }
        self.etcd.era += 1;
        self.tally.refills += 1;
        self.commit(map.into());
    }
}
