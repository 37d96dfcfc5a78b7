//! The first owner's side of a partition: it takes over, orders writes and hands over.
//!
//! A write reaches this node's own disk last, after every follower's. So whatever a get sees here is on all owners.

use std::{collections::VecDeque, time::Duration};

use headrace_proto::{NodeId, Partition};
use smallvec::SmallVec;

use super::{Access, Action, DiskWrite, Engine, Output, Then, unique};
use crate::{
    HeadKey, Heads, Outcome, Update, Write,
    doubts::Doubts,
    message::{Item, Orderer},
    rules::Rule,
};

/// How many entries one follower may lag behind. Beyond that, writes to its partitions are refused.
const MAX_BACKLOG: usize = 16_384;
/// Likewise for this node's own disk. A write stays here after its client has given up, so no window bounds them.
const MAX_DISK_BACKLOG: usize = 4 * MAX_BACKLOG;
/// The room for writes that an idle partition keeps.
const IDLE_CAPACITY: usize = 4;

/// Nodes, each with the epoch at which it gained the partition.
type Followers = SmallVec<(NodeId, u64), 2>;

/// One unbroken time as a partition's first owner.
pub(super) struct Term {
    orderer: Orderer,
    phase: Phase,
    access: Access,
    followers: Followers,
    /// Unfinished writes, oldest first.
    pending: VecDeque<Pending>,
    /// How many of `pending` have gone on to this node's disk.
    applying: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// An earlier first owner may still be serving.
    Waiting,
    /// What this node accepted as a follower is on its way to the disk.
    Flushing,
    /// It is bringing the followers in line on the keys that were in doubt.
    Aligning,
    Serving,
    /// Another node is first from `next_term` on. This one finishes its writes and then says that it has stopped.
    Releasing {
        successor: NodeId,
        next_term: u64,
        give_up_at: Duration,
    },
}

struct Pending {
    id: u64,
    /// `None` for a refusal, which only waits for the writes that it was based on.
    update: Option<Update>,
    waiting_for: Followers,
    /// The client's ticket, and whether the write changes anything.
    client: Option<(u64, bool)>,
}

impl Term {
    pub fn is_serving(&self) -> bool {
        self.phase == Phase::Serving
    }

    pub fn is_idle(&self) -> bool {
        self.pending.is_empty() && !matches!(self.phase, Phase::Releasing { .. })
    }

    /// The term's number, if it is being served with `node` as a follower.
    pub fn served_with(&self, node: NodeId) -> Option<u64> {
        (self.is_serving() && self.followers.iter().any(|(other, _)| *other == node)).then_some(self.orderer.term)
    }

    /// The keys of the writes that have not gone to this node's disk yet.
    pub fn unapplied_keys(&self) -> impl Iterator<Item = &HeadKey> {
        self.pending.range(self.applying..).filter_map(|pending| Some(&pending.update.as_ref()?.key))
    }

    /// Streams the pending writes from position `from` on to `followers`, and has them wait for those.
    fn replicate(&mut self, out: &mut Output, epoch: u64, partition: Partition, from: usize, followers: &Followers) {
        let Some(oldest_unfinished) = self.pending.front().map(|pending| pending.id) else { return };
        for Pending { id, update, waiting_for, .. } in self.pending.range_mut(from..) {
            let Some(update) = update else { continue };
            for (node, _) in followers {
                let item = Item::Write {
                    partition,
                    orderer: self.orderer,
                    id: *id,
                    oldest_unfinished,
                    update: update.clone(),
                };
                out.stream(*node, epoch, item);
            }
            if Rule::WaitForFollowers.holds() {
                waiting_for.extend(followers);
            }
        }
    }

    fn enqueue(
        &mut self,
        out: &mut Output,
        epoch: u64,
        partition: Partition,
        update: Option<Update>,
        client: Option<(u64, bool)>,
    ) {
        out.waiting_refusals += usize::from(update.is_none());
        self.pending.push_back(Pending {
            id: unique(&mut out.last_unique),
            update,
            waiting_for: Followers::new(),
            client,
        });
        self.replicate(out, epoch, partition, self.pending.len() - 1, &self.followers.clone());
    }

    fn stop_waiting_for_others(&mut self, owners: &Followers) {
        self.pending.iter_mut().for_each(|pending| pending.waiting_for.retain(|follower| owners.contains(follower)));
    }
}

impl Engine {
    /// Starts a client's write. Exactly one [`Action::Finish`] with this `ticket` follows.
    pub fn write(&mut self, now: Duration, ticket: u64, write: Write, heads: &impl Heads) {
        if let Some(outcome) = self.admit(now, ticket, write, heads) {
            self.out.actions.push(Action::Finish { ticket, outcome });
        }
    }

    /// Returns the outcome if that is known at once.
    fn admit(&mut self, now: Duration, ticket: u64, write: Write, heads: &impl Heads) -> Option<Outcome> {
        let Write { partition, update, condition } = write;
        let is_confirmed = now < self.serve_until();
        let Some(term) = self.terms.get_mut(&partition).filter(|term| term.is_serving() && is_confirmed) else {
            return Some(Outcome::NotServing);
        };
        let backlog = |(node, _): &(NodeId, u64)| self.out.senders.get(node).map_or(0, |sender| sender.backlog());
        if term.followers.iter().map(backlog).chain([term.pending.len()]).any(|length| length >= MAX_BACKLOG)
            || self.out.after_disk.len() >= MAX_DISK_BACKLOG
        {
            return Some(Outcome::Backlog);
        }
        let mut unfinished = term.pending.iter().rev().filter_map(|pending| pending.update.as_ref());
        let unfinished = unfinished.find(|earlier| earlier.key == update.key).map(|earlier| earlier.head);
        let current = unfinished.unwrap_or_else(|| heads.head(&update.key));
        if condition.allows(current.as_ref()) {
            self.scans.values_mut().for_each(|scan| scan.note_write(partition, &update.key));
            let changed = update.head.is_some() || current.is_some();
            term.enqueue(&mut self.out, self.map.epoch, partition, Some(update), Some((ticket, changed)));
        } else if unfinished.is_none() {
            return Some(Outcome::Done { changed: false });
        } else if self.out.waiting_refusals >= MAX_BACKLOG {
            return Some(Outcome::Backlog);
        } else {
            term.enqueue(&mut self.out, self.map.epoch, partition, None, Some((ticket, false)));
        }
        self.progress(partition);
        None
    }

    /// `follower` has synced write `id`, which was sent under `epoch`.
    pub(super) fn follower_synced(&mut self, follower: NodeId, epoch: u64, partition: Partition, id: u64) {
        if let Some(term) = self.terms.get_mut(&partition)
            && let Ok(at) = term.pending.binary_search_by_key(&id, |pending| pending.id)
        {
            term.pending[at].waiting_for.retain(|(node, since)| *node != follower || *since > epoch);
            self.progress(partition);
        }
    }

    /// Write `id` is on this node's disk too.
    pub(super) fn applied(&mut self, partition: Partition, id: u64) {
        if let Some(term) = self.terms.get_mut(&partition)
            && let Some(pending) = term.pending.pop_front_if(|pending| pending.id == id)
        {
            term.applying -= 1;
            self.out.waiting_refusals -= usize::from(pending.update.is_none());
            if term.pending.is_empty() {
                term.pending.shrink_to(IDLE_CAPACITY);
            }
            if let Some((ticket, changed)) = pending.client {
                self.out.actions.push(Action::Finish { ticket, outcome: Outcome::Done { changed } });
            }
            self.progress(partition);
        }
    }

    /// Does all that has become possible for a term.
    fn progress(&mut self, partition: Partition) {
        let Some(term) = self.terms.get_mut(&partition) else { return };
        let ownership = self.owned.get_mut(&partition).filter(|ownership| ownership.since <= term.orderer.term);
        while let Some(pending) = term.pending.get(term.applying).filter(|pending| pending.waiting_for.is_empty()) {
            if let (Some(update), Some(_), Some(_)) = (&pending.update, pending.client, &ownership) {
                self.out.write(DiskWrite::Head(update.clone()));
            }
            self.out.after_disk(Then::Applied { partition, id: pending.id });
            term.applying += 1;
        }
        if term.phase == Phase::Aligning && term.pending.is_empty() {
            term.phase = Phase::Serving;
            ownership.expect("the first owner is an owner").doubts = Doubts::default();
        }
        let access = match term.phase {
            Phase::Serving if term.followers.is_empty() && term.pending.is_empty() => Access::Sole,
            Phase::Serving => Access::Ordered,
            _ => Access::Closed,
        };
        if std::mem::replace(&mut term.access, access) != access {
            self.out.actions.push(Action::Serve(partition, access));
        }
        // With the new map on disk, not even a restart makes this node serve under the old one.
        if let Phase::Releasing { successor, next_term, .. } = term.phase
            && term.pending.is_empty()
            && self.fence.known.stored >= next_term
        {
            self.out.stream(successor, self.map.epoch, Item::Released { partition, term: next_term });
            self.abandon_term_before(partition, next_term);
        }
    }

    /// Follows the current map, which comes right after the previous one if `is_next`.
    pub(super) fn adopt_term(&mut self, now: Duration, partition: Partition, is_first: bool, is_next: bool) {
        if !is_first && !self.terms.contains_key(&partition) {
            return;
        }
        let placement = self.map.placement(partition);
        let next_term = placement.term;
        let owners: Followers =
            placement.owners.iter().map(|owner| (self.map.member(owner.member).id, owner.since)).collect();
        let followers = Followers::from(&owners[1..]);
        match self.terms.get_mut(&partition) {
            Some(term) if is_first && term.orderer.term == next_term => {
                term.stop_waiting_for_others(&followers);
                let new = followers.iter().copied().filter(|follower| !term.followers.contains(follower)).collect();
                term.replicate(&mut self.out, self.map.epoch, partition, term.applying, &new);
                term.followers = followers;
            }
            Some(Term { phase: Phase::Releasing { next_term: expected, .. }, .. }) if *expected == next_term => {}
            // The writes under way may finish only if the successor is sure to have them before it begins.
            Some(term)
                if is_next
                    && matches!(term.phase, Phase::Flushing | Phase::Aligning | Phase::Serving)
                    && term.followers.contains(&owners[0]) =>
            {
                term.stop_waiting_for_others(&owners);
                term.phase =
                    Phase::Releasing { successor: owners[0].0, next_term, give_up_at: now + self.timing.fence };
                self.changing.insert(partition);
            }
            _ => {
                self.abandon_term_before(partition, u64::MAX);
                if is_first {
                    let term = Term {
                        orderer: Orderer { term: next_term, run: self.me.run },
                        phase: Phase::Waiting,
                        access: Access::Closed,
                        followers,
                        pending: VecDeque::new(),
                        applying: 0,
                    };
                    self.terms.insert(partition, term);
                    self.changing.insert(partition);
                }
            }
        }
        self.progress(partition);
    }

    /// Ends this node's term, if it has one older than `later`, whatever is still under way.
    pub(super) fn abandon_term_before(&mut self, partition: Partition, later: u64) {
        if self.terms.get(&partition).is_none_or(|term| term.orderer.term >= later) {
            return;
        }
        let term = self.terms.remove(&partition).expect("it was just seen");
        if term.access != Access::Closed {
            self.out.actions.push(Action::Serve(partition, Access::Closed));
        }
        self.out.waiting_refusals -= term.pending.iter().filter(|pending| pending.update.is_none()).count();
        let tickets = term.pending.into_iter().filter_map(|pending| pending.client);
        self.out.actions.extend(tickets.map(|(ticket, _)| Action::Finish { ticket, outcome: Outcome::Unknown }));
    }

    pub(super) fn advance_terms(&mut self, now: Duration) {
        for partition in std::mem::take(&mut self.changing) {
            let Some(Term { phase, orderer, .. }) = self.terms.get(&partition) else { continue };
            match *phase {
                Phase::Waiting if orderer.term <= self.fence.cleared || !Rule::WaitForOldOrderer.holds() => {
                    self.begin_term(partition, orderer.term);
                }
                Phase::Releasing { give_up_at, .. } if now >= give_up_at => {
                    self.abandon_term_before(partition, u64::MAX)
                }
                // A term that began early is watched until it is cleared, which spares a restart the wait.
                Phase::Flushing | Phase::Aligning | Phase::Serving if orderer.term <= self.fence.known.settled => {}
                _ => _ = self.changing.insert(partition),
            }
        }
    }

    pub(super) fn terms_need_settled_map(&self) -> bool {
        let mut changing = self.changing.iter().filter_map(|partition| self.terms.get(partition));
        changing.any(|term| term.orderer.term > self.fence.known.settled)
    }

    pub(super) fn release_idle_terms(&mut self) {
        self.changing.clone().into_iter().for_each(|partition| self.progress(partition));
    }

    /// No other node serves the partition under a term before `number`.
    pub(super) fn begin_term(&mut self, partition: Partition, number: u64) {
        if let Some(term) = self.terms.get_mut(&partition)
            && (term.orderer.term, term.phase) == (number, Phase::Waiting)
        {
            term.phase = Phase::Flushing;
            self.owned.get_mut(&partition).expect("the first owner is an owner").floor = number;
            self.out.after_disk(Then::TakeOver { partition, term: number });
        }
    }

    pub(super) fn take_over(&mut self, partition: Partition, number: u64, heads: &impl Heads) {
        if let Some(term) = self.terms.get_mut(&partition)
            && (term.orderer.term, term.phase) == (number, Phase::Flushing)
        {
            term.phase = Phase::Aligning;
            for key in self.owned[&partition].doubts.keys() {
                let update = Update { head: heads.head(&key), key };
                term.enqueue(&mut self.out, self.map.epoch, partition, Some(update), None);
            }
            self.progress(partition);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use headrace_proto::{
        BucketId, ClusterId, Head,
        placement::{Map, Member, MemberState, Owner},
    };

    use super::*;
    use crate::{Condition, Identity, Saved, Timing, placement::first_map};

    const PARTITIONS: usize = 1024;
    const NOW: Duration = Duration::ZERO;

    struct NoHeads;

    impl crate::Usages for NoHeads {
        fn usage(&self, _: &Map) -> Vec<crate::Usage> {
            Vec::new()
        }
    }

    impl Heads for NoHeads {
        fn head(&self, _: &HeadKey) -> Option<Head> {
            None
        }
    }

    /// How many of `count` writes, to one key in each partition, are taken on while neither the disk nor any of the
    /// `followers` answers.
    fn writes_taken_on(followers: u16, condition: Condition, count: usize) -> usize {
        let member = |id: u16| Member {
            id: NodeId(id.into()),
            incarnation: 0,
            name: String::new(),
            address: String::new(),
            zone: String::new(),
            capacity_bytes: 1,
            state: MemberState::Up,
        };
        let mut map = first_map(ClusterId(1), 3, member(0), PARTITIONS);
        for id in 1..=followers {
            map.members.push(member(id));
            map.placements.iter_mut().for_each(|row| row.owners.push(Owner { member: id, since: 1, complete: true }));
        }
        let me = Identity { node: NodeId(0), incarnation: 0, run: 0 };
        let timing = Timing { lease: Duration::from_secs(5), fence: Duration::from_secs(3), grace: Duration::ZERO };
        let mut engine = Engine::new(NOW, me, timing, Saved { map: None, cleared: 1 }, Arc::new(map));
        engine.synced(1);
        engine.poll(NOW, &NoHeads);
        engine.confirm(NOW, 1, 0);
        let is_taken_on = |&at: &usize| {
            let update =
                Update { key: HeadKey { bucket: BucketId(1), key: "key".into() }, head: Some(Head::default()) };
            let write = Write { partition: Partition((at % PARTITIONS) as u16), update, condition };
            engine.admit(NOW, at as u64, write, &NoHeads).is_none()
        };
        (0..count).filter(is_taken_on).count()
    }

    #[test]
    fn writes_that_cannot_finish_are_bounded_over_all_partitions() {
        assert_eq!(writes_taken_on(1, Condition::Always, 2 * MAX_BACKLOG), MAX_BACKLOG);
        assert_eq!(writes_taken_on(1, Condition::Absent, 2 * MAX_BACKLOG), PARTITIONS + MAX_BACKLOG);
        assert_eq!(writes_taken_on(0, Condition::Always, MAX_DISK_BACKLOG + 1), MAX_DISK_BACKLOG);
    }
}
