//! One node's part in the cluster, as a state machine.
//!
//! This file takes events in and hands actions out. `adoption` follows the map, `ordering` is the first owner's side
//! of a partition and `following` that of the other owners. `copying` brings a newcomer its heads.

mod adoption;
mod copying;
mod following;
mod ordering;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use headrace_proto::{BucketId, NodeId, Partition, placement::Map};

use self::{
    copying::{Copies, Scan},
    following::Ownership,
    ordering::Term,
};
use crate::{
    HeadKey, Heads, Limit, Message, Outcome, Timing, Update, Usages, View,
    fence::Fence,
    message::{Body, Entry, Item, Question},
    planner::Planner,
    quotas::Quotas,
    reach::Reach,
    rules::Rule,
    stream::{Position, Receiver, Sender},
};

#[derive(Clone, Copy, Debug)]
pub struct Identity {
    pub node: NodeId,
    /// As in [`Member::incarnation`](headrace_proto::placement::Member::incarnation).
    pub incarnation: u64,
    /// Drawn at random for each process.
    pub run: u64,
}

/// What earlier [`DiskWrite`]s left behind.
#[derive(Clone, Debug, Default)]
pub struct Saved {
    pub map: Option<Arc<Map>>,
    pub cleared: u64,
}

/// What the driver must do, in this order.
#[derive(Debug)]
pub enum Action {
    /// Changes how a partition's heads may be used, before any later action.
    Serve(Partition, Access),
    /// Call [`Engine::synced`] once it is durable and visible. None may take effect before an earlier one.
    Disk(DiskWrite),
    /// Best effort.
    Send(NodeId, Message),
    /// Answers [`Engine::write`].
    Finish { ticket: u64, outcome: Outcome },
    /// Read a page of these partitions' heads, and always answer with [`Engine::scanned`].
    Scan { newcomer: NodeId, partitions: Vec<Partition>, after: Option<HeadKey> },
    /// Fetch the chunks that this node lacks from the first owner, then call [`Engine::chunks_copied`]. Each partition
    /// comes with the epoch at which this node gained it.
    CopyChunks(Vec<(Partition, u64)>),
    /// This node has a newer map or catalog: get them. Best effort.
    Fetch(NodeId),
    /// Store this map in etcd if that still holds the one before it. Best effort.
    Propose(Map),
    /// Give these buckets these limits.
    Limit(Vec<(BucketId, Limit)>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Access {
    #[default]
    Closed,
    /// Heads may be read until [`Engine::serve_until`]. Writes go through the engine.
    Ordered,
    /// There is no other owner, so writes may go straight to the disk's queue. The driver then holds writes back
    /// from the engine while a new map is not stored, since only that makes the direct ones visible.
    Sole,
}

#[derive(Clone, Debug)]
pub enum DiskWrite {
    Head(Update),
    /// Removes these partitions' heads, in the buckets that are fenced.
    DropHeads(Vec<Partition>),
    Map(Arc<Map>),
    Cleared(u64),
}

/// What to do once everything written so far is synced.
enum Then {
    Stored { epoch: u64 },
    Acknowledge { peer: NodeId, position: Position },
    Answer { peer: NodeId, question: Question },
    TakeOver { partition: Partition, term: u64 },
    Applied { partition: Partition, id: u64 },
    Scan { newcomer: NodeId },
    HeadsCopied(Vec<(Partition, u64)>),
}

/// Everything that leaves the engine, apart from the state that decides on it.
#[derive(Default)]
struct Output {
    actions: Vec<Action>,
    senders: BTreeMap<NodeId, Sender>,
    disk_writes: u64,
    after_disk: VecDeque<(u64, Then)>,
    /// Over all terms. They wait for followers without being in any follower's backlog.
    waiting_refusals: usize,
    /// Starts at random, so that two processes of one node never use the same number.
    last_unique: u64,
}

impl Output {
    fn write(&mut self, write: DiskWrite) {
        self.disk_writes += 1;
        self.actions.push(Action::Disk(write));
    }

    fn after_disk(&mut self, then: Then) {
        self.after_disk.push_back((self.disk_writes, then));
    }

    fn stream(&mut self, peer: NodeId, epoch: u64, item: Item) {
        self.senders.entry(peer).or_default().push(Entry { epoch, item });
    }
}

fn unique(last: &mut u64) -> u64 {
    *last += 1;
    *last
}

/// Call [`poll`](Self::poll) after each event, or after many to have their messages batched.
pub struct Engine {
    me: Identity,
    timing: Timing,
    map: Arc<Map>,
    fence: Fence,
    planner: Planner,
    quotas: Quotas,
    reach: Reach,
    owned: BTreeMap<Partition, Ownership>,
    /// The partitions that this node orders, or is handing over.
    terms: BTreeMap<Partition, Term>,
    /// Those of `terms` that may be waiting for the clock.
    changing: BTreeSet<Partition>,
    /// By the newcomer that asked.
    scans: BTreeMap<NodeId, Scan>,
    copies: Copies,
    receivers: BTreeMap<NodeId, Option<Receiver>>,
    out: Output,
    disk_writes_synced: u64,
    next_fetch_at: Duration,
}

impl Engine {
    /// `map` comes from etcd, or else from `saved`. A node that lost its disk must not take a peer's word for it.
    pub fn new(now: Duration, me: Identity, timing: Timing, saved: Saved, map: Arc<Map>) -> Self {
        let mut engine = Self {
            me,
            timing,
            map: map.clone(),
            fence: Fence::new(timing, me.node, saved.cleared),
            planner: Planner::new(timing, me.node),
            quotas: Quotas::new(timing, me.node, me.run),
            reach: Reach::default(),
            owned: BTreeMap::new(),
            terms: BTreeMap::new(),
            changing: BTreeSet::new(),
            scans: BTreeMap::new(),
            copies: Copies::default(),
            receivers: BTreeMap::new(),
            out: Output { last_unique: me.run >> 1, ..Output::default() },
            disk_writes_synced: 0,
            next_fetch_at: now,
        };
        saved.map.into_iter().chain([map]).for_each(|map| engine.adopt(now, map));
        engine
    }

    pub fn map(&self) -> &Arc<Map> {
        &self.map
    }

    /// The epoch of the newest map on disk.
    pub fn stored_epoch(&self) -> u64 {
        self.fence.known.stored
    }

    /// Heads may be served before this time only.
    pub fn serve_until(&self) -> Duration {
        if Rule::ServeUnderLease.holds() { self.fence.serve_until } else { Duration::MAX }
    }

    /// Whether the map has this node as it is, with all that it should own, and it serves all that it should.
    pub fn is_caught_up(&self) -> bool {
        let Some(me) = self.map.index_of_incarnation(self.me.node, self.me.incarnation) else { return false };
        self.terms.values().all(Term::is_serving)
            && self.fence.is_voter()
            && self.map.placements.iter().flat_map(|row| &row.owners).all(|owner| owner.complete || owner.member != me)
    }

    /// Whether this node should register as absent because no other answers it. Known from the first tick on.
    pub fn is_cut_off(&self) -> bool {
        self.reach.is_cut_off
    }

    /// Whether a node that has registered as stopping can go without holding anybody up.
    pub fn has_handed_over(&self) -> bool {
        let running: BTreeSet<_> = self.planner.view.running().filter(|node| *node != self.me.node).collect();
        let is_running = |member| running.contains(&self.map.member(member).id);
        let is_shared = |partition: &Partition| {
            self.map.owners(*partition).iter().any(|owner| owner.complete && is_running(owner.member))
        };
        !self.owned.keys().any(is_shared)
            && self.terms.values().all(Term::is_idle)
            && self.out.senders.iter().all(|(peer, sender)| sender.backlog() == 0 || !running.contains(peer))
    }

    /// Takes in a change of etcd's registrations or marks, or of its map, after [`adopt`](Self::adopt)ing that.
    pub fn observe(&mut self, now: Duration, view: View) {
        self.planner.observe(now, view, &self.map);
        self.count_forgotten(now);
    }

    fn count_forgotten(&mut self, now: Duration) {
        // Under another map, a node that was forgotten may have joined again.
        if self.planner.view.epoch == self.map.epoch {
            self.planner.view.forgotten().for_each(|node| self.fence.count_as_stored(now, node));
        }
    }

    /// A linearizable read of etcd, sent at `asked_at`, found this map and this catalog.
    pub fn confirm(&mut self, asked_at: Duration, epoch: u64, catalog: u64) {
        self.planner.hear_etcd(asked_at);
        if epoch == self.map.epoch && catalog <= self.fence.known.catalog {
            self.fence.confirm_by_etcd(asked_at);
        }
    }

    /// This version of the catalog is in force and on disk. No node serves for long on an older one than the others.
    pub fn set_catalog(&mut self, version: u64) {
        self.fence.known.catalog = self.fence.known.catalog.max(version);
    }

    pub fn receive(&mut self, now: Duration, message: Message) {
        let Message { from, knows, body } = message;
        self.fence.hear(now, from, knows);
        // A map that only a non-member has may be one that a refill of etcd has passed over.
        if self.fence.is_ahead(knows) && now >= self.next_fetch_at && self.map.index_of(from).is_some() {
            self.next_fetch_at = now + Timing::RETRY;
            self.out.actions.push(Action::Fetch(from));
        }
        if matches!(body, Body::Answer(_) | Body::Back(_)) {
            self.reach.hear_answer(now);
        }
        match body {
            Body::Ask(question) if self.stored_epoch() < self.map.epoch => {
                self.out.after_disk(Then::Answer { peer: from, question });
            }
            Body::Ask(question) => self.send(from, Body::Answer(question)),
            Body::Answer(question) if question.run == self.me.run => self.fence.vote(from, knows, question.asked_at),
            Body::Answer(_) => {}
            Body::Copied(copied) => self.planner.note_copied(&self.map, from, copied),
            Body::Quota(note) => self.quotas.inbox.push_back((from, note)),
            // It may hold heads of a bucket that is not known here yet, and it will be sent again.
            Body::Forward(_) if knows.catalog > self.fence.known.catalog => {}
            Body::Forward(message) => {
                let slot = self.receivers.entry(from).or_default();
                if let Some(reply) = Receiver::receive(slot, message, || unique(&mut self.out.last_unique)) {
                    self.send(from, Body::Back(reply));
                }
                self.take_entries(now, from);
            }
            Body::Back(message) => {
                let accepted = self.out.senders.get_mut(&from).map(|sender| sender.receive(now, message));
                for entry in accepted.unwrap_or_default() {
                    if let Item::Write { partition, id, .. } = entry.item {
                        self.follower_synced(from, entry.epoch, partition, id);
                    }
                }
            }
        }
    }

    /// A writer has reached a [`Limit`] that is not final.
    pub fn want_quota(&mut self, now: Duration) {
        self.quotas.want(now);
    }

    /// The next `count` [`DiskWrite`]s are durable and visible.
    pub fn synced(&mut self, count: usize) {
        self.disk_writes_synced += count as u64;
    }

    /// Call every [`Timing::TICK`].
    pub fn tick(&mut self, now: Duration) {
        if self.fence.clear(now) {
            self.out.write(DiskWrite::Cleared(self.fence.cleared));
        }
        self.advance_terms(now);
        self.report_copies(now);
        let wants_to_plan = self.planner.is_due(now, &self.map);
        if wants_to_plan && self.fence.is_settled() {
            self.out.actions.extend(self.planner.propose(now, &self.map).map(Action::Propose));
        }
        let question = Question { run: self.me.run, asked_at: now };
        let wants_settled = wants_to_plan || self.terms_need_settled_map();
        let (is_voter, is_waiting) =
            (self.fence.is_voter(), self.out.senders.values().any(|sender| sender.backlog() > 0));
        let witnesses = self.reach.check(now, &self.timing, self.me.node, &self.planner.view, is_voter, is_waiting);
        for node in self.fence.whom_to_ask(now, wants_settled).into_iter().chain(witnesses) {
            self.send(node, Body::Ask(question));
        }
    }

    /// Returns what to do because of the events so far.
    pub fn poll(&mut self, now: Duration, store: &(impl Heads + Usages)) -> Vec<Action> {
        while let Some((_, then)) = self.out.after_disk.pop_front_if(|(count, _)| *count <= self.disk_writes_synced) {
            self.resume(now, then, store);
        }
        let quotas = self.quotas.poll(now, &self.map, store);
        quotas.notes.into_iter().for_each(|(node, note)| self.send(node, Body::Quota(note)));
        self.out.actions.extend((!quotas.limits.is_empty()).then_some(Action::Limit(quotas.limits)));
        self.request_copies(now);
        let Output { senders, actions, last_unique, .. } = &mut self.out;
        for (&peer, sender) in senders {
            while let Some(message) = sender.poll(now, || unique(last_unique)) {
                let body = Body::Forward(message);
                actions.push(Action::Send(peer, Message { from: self.me.node, knows: self.fence.known, body }));
            }
        }
        std::mem::take(actions)
    }

    fn resume(&mut self, now: Duration, then: Then, heads: &impl Heads) {
        match then {
            Then::Stored { epoch } => {
                self.fence.known.stored = epoch;
                self.fence.hear(now, self.me.node, self.fence.known);
                self.release_idle_terms();
            }
            Then::Acknowledge { peer, position } => {
                let receiver = self.receivers.get_mut(&peer).and_then(Option::as_mut);
                if let Some(reply) = receiver.and_then(|receiver| receiver.synced(position)) {
                    self.send(peer, Body::Back(reply));
                }
            }
            Then::Answer { peer, question } => self.send(peer, Body::Answer(question)),
            Then::TakeOver { partition, term } => self.take_over(partition, term, heads),
            Then::Applied { partition, id } => self.applied(partition, id),
            Then::Scan { newcomer } => self.start_scan(newcomer),
            Then::HeadsCopied(partitions) => self.out.actions.push(Action::CopyChunks(partitions)),
        }
    }

    fn send(&mut self, peer: NodeId, body: Body) {
        self.out.actions.push(Action::Send(peer, Message { from: self.me.node, knows: self.fence.known, body }));
    }
}
