//! Quotas, which are for the whole cluster: a node evicts or refuses for one only once the nodes together have filled it.
//!
//! The map's first present member is the `coordinator`. In rounds it asks every node for its usage, and the `division`
//! gives each a limit. A node whose writers reach their limit has the next round start at once. This file is a node's
//! side of that. Nothing here is stored, and a message that is lost only delays a limit.

mod coordinator;
mod division;

use std::{collections::VecDeque, time::Duration};

use headrace_proto::{BucketId, NodeId, placement::Map};
use serde::{Deserialize, Serialize};

use self::coordinator::Coordinator;
pub use self::division::{quota_weight, shares};
use crate::{Timing, placement::voters};

/// One bucket with a quota, on one node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub bucket: BucketId,
    pub quota_bytes: u64,
    /// Whether it refuses writes when it is full, and evicts nothing.
    pub keeps: bool,
    /// What is live, with each partition's bytes times their [`quota_weight`].
    pub counted_bytes: u64,
    /// Rises with each write and falls with each removal. A copy from another node leaves it as it is.
    pub level_bytes: i64,
    /// What a writer waits for.
    pub wanted_bytes: u64,
}

/// How far a bucket's [level](Usage::level_bytes) may rise.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limit {
    pub level_bytes: i64,
    /// Whether the node evicts or refuses beyond it. Otherwise its writers wait, and it tells the engine.
    pub is_final: bool,
}

/// What a node's store holds.
pub trait Usages {
    /// Of each bucket with a quota, by the weights of `map`.
    fn usage(&self, map: &Map) -> Vec<Usage>;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Note {
    Hurry,
    Count { round: u64, epoch: u64 },
    Counted { round: u64, epoch: u64, usage: Vec<Usage> },
    Limits { round: u64, limits: Vec<(BucketId, Limit)> },
}

#[derive(Default)]
pub(crate) struct Output {
    pub notes: Vec<(NodeId, Note)>,
    pub limits: Vec<(BucketId, Limit)>,
}

pub(crate) struct Quotas {
    me: NodeId,
    timing: Timing,
    pub inbox: VecDeque<(NodeId, Note)>,
    coordinator: Option<Coordinator>,
    /// Starts at random, so that two processes never use the same number.
    last_round: u64,
    /// A coordinator's question, with its round and epoch, until this node has that map too.
    question: Option<(NodeId, u64, u64)>,
    /// Only its limits are taken, since any other's rest on an older level.
    answered_round: Option<u64>,
    wanted_since: Option<Duration>,
    next_hurry_at: Duration,
}

impl Quotas {
    pub fn new(timing: Timing, me: NodeId, run: u64) -> Self {
        let (inbox, coordinator, question, answered_round, wanted_since, next_hurry_at) = Default::default();
        Self {
            me,
            timing,
            inbox,
            coordinator,
            last_round: run >> 1,
            question,
            answered_round,
            wanted_since,
            next_hurry_at,
        }
    }

    /// A writer has reached a limit that is not final.
    pub fn want(&mut self, now: Duration) {
        if self.wanted_since.is_none() {
            (self.wanted_since, self.next_hurry_at) = (Some(now), now);
        }
    }

    pub fn poll(&mut self, now: Duration, map: &Map, store: &impl Usages) -> Output {
        let (mut output, coordinator) = (Output::default(), voters(map).next());
        if coordinator == Some(self.me) {
            self.coordinator.get_or_insert_default();
        } else {
            self.coordinator = None;
        }
        if self.wanted_since.take_if(|since| now >= *since + self.timing.fence + coordinator::pause(map)).is_some() {
            self.answered_round = None;
            output.limits = self.limits_alone(map, store);
        }
        if let Some(coordinator) = coordinator.filter(|_| self.wanted_since.is_some() && now >= self.next_hurry_at) {
            self.next_hurry_at = now + Timing::RETRY;
            self.send(coordinator, Note::Hurry, &mut output);
        }
        // What this node tells itself is dealt with at once.
        loop {
            while let Some((from, note)) = self.inbox.pop_front() {
                self.receive(from, note, &mut output);
            }
            if let Some((asker, round, _)) = self.question.take_if(|(.., epoch)| *epoch <= map.epoch) {
                self.answered_round = Some(round);
                self.send(asker, Note::Counted { round, epoch: map.epoch, usage: store.usage(map) }, &mut output);
            }
            let start = || {
                self.last_round += 1;
                (self.last_round, store.usage(map))
            };
            let notes = self.coordinator.as_mut().map(|coordinator| coordinator.poll(now, &self.timing, map, start));
            notes.into_iter().flatten().for_each(|(to, note)| self.send(to, note, &mut output));
            if self.inbox.is_empty() {
                return output;
            }
        }
    }

    fn send(&mut self, to: NodeId, note: Note, output: &mut Output) {
        if to == self.me { self.inbox.push_back((to, note)) } else { output.notes.push((to, note)) }
    }

    fn receive(&mut self, from: NodeId, note: Note, output: &mut Output) {
        match (note, &mut self.coordinator) {
            (Note::Hurry, Some(coordinator)) => coordinator.is_hurried = true,
            (Note::Counted { round, epoch, usage }, Some(coordinator)) => coordinator.hear(from, round, epoch, usage),
            (Note::Count { round, epoch }, _) => self.question = Some((from, round, epoch)),
            (Note::Limits { round, limits }, _) if self.answered_round == Some(round) => {
                (self.answered_round, self.wanted_since) = (None, None);
                output.limits = limits;
            }
            _ => {}
        }
    }

    /// Writers must not wait for a coordinator that cannot be reached. A bucket that evicts then may fill its whole
    /// quota here, since a later round can trim it. One that keeps gets one more share.
    fn limits_alone(&self, map: &Map, store: &impl Usages) -> Vec<(BucketId, Limit)> {
        let share = map.index_of(self.me).map_or(0.0, |me| shares(map)[usize::from(me)]);
        let limit = |usage: Usage| {
            let free_bytes = usage.quota_bytes.saturating_sub(usage.counted_bytes);
            let room = if usage.keeps { free_bytes.min((usage.quota_bytes as f64 * share) as u64) } else { free_bytes };
            (usage.bucket, Limit { level_bytes: usage.level_bytes.saturating_add_unsigned(room), is_final: true })
        };
        store.usage(map).into_iter().filter(|usage| usage.wanted_bytes > 0).map(limit).collect()
    }
}
