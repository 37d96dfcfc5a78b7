//! Fencing: until when this node may serve, and from when no other node serves under an older map.
//!
//! A majority of a map's voters confirms it, and half of them settle its successor. The two sets overlap, so no map
//! is confirmed once its successor is settled, and all leases on it end within the fence period from then.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use headrace_proto::{NodeId, placement::Map};

use crate::{Timing, message::Knowledge, placement::voters};

pub(crate) struct Fence {
    timing: Timing,
    me: NodeId,
    pub known: Knowledge,
    pub serve_until: Duration,
    /// Nobody serves under a term that ended by this epoch.
    pub cleared: u64,
    /// Settled epochs, each with the time at which it will be cleared.
    clearing: VecDeque<(u64, Duration)>,
    /// When etcd was last asked, with success.
    etcd_asked_at: Option<Duration>,
    /// For each voter of the current map, when it was last asked and knew nothing newer.
    votes: BTreeMap<NodeId, Option<Duration>>,
    /// The previous map's voters that are not known to have the current one.
    lacking: Vec<NodeId>,
    previous_voters: usize,
    next_vote_at: Duration,
    next_settle_at: Duration,
}

impl Fence {
    pub fn new(timing: Timing, me: NodeId, cleared: u64) -> Self {
        Self {
            timing,
            me,
            known: Knowledge { settled: cleared, ..Knowledge::default() },
            serve_until: Duration::ZERO,
            cleared,
            clearing: VecDeque::new(),
            etcd_asked_at: None,
            votes: BTreeMap::new(),
            lacking: Vec::new(),
            previous_voters: 0,
            next_vote_at: Duration::ZERO,
            next_settle_at: Duration::ZERO,
        }
    }

    /// The lease carries over: it ends before any later map is cleared, whichever map it was given for.
    pub fn adopt(&mut self, now: Duration, map: &Map) {
        self.known.epoch = map.epoch;
        self.votes = voters(map).map(|voter| (voter, None)).collect();
        self.lacking.clone_from(&map.previous_voters);
        self.previous_voters = self.lacking.len();
        self.next_settle_at = now;
        if map.epoch == 1 {
            (self.known.settled, self.cleared) = (self.known.settled.max(1), self.cleared.max(1));
        }
        // Only a settled map gets a successor.
        self.settle(now, if self.lacking.is_empty() { map.epoch } else { map.epoch - 1 });
    }

    pub fn is_voter(&self) -> bool {
        self.votes.contains_key(&self.me)
    }

    pub fn is_settled(&self) -> bool {
        self.known.settled >= self.known.epoch
    }

    fn settle(&mut self, now: Duration, epoch: u64) {
        if epoch > self.known.settled {
            self.known.settled = epoch;
            self.clearing.push_back((epoch, now + self.timing.fence_with_margin()));
        }
    }

    /// `node` has the current map on disk, or is powered off.
    pub fn count_as_stored(&mut self, now: Duration, node: NodeId) {
        if !self.is_settled() {
            self.lacking.retain(|voter| *voter != node);
            if 2 * self.lacking.len() <= self.previous_voters {
                self.settle(now, self.known.epoch);
            }
        }
    }

    /// Takes in what any node, this one too, is known to know.
    pub fn hear(&mut self, now: Duration, node: NodeId, knows: Knowledge) {
        self.settle(now, knows.settled);
        if knows.stored >= self.known.epoch {
            self.count_as_stored(now, node);
        }
    }

    pub fn is_ahead(&self, knows: Knowledge) -> bool {
        knows.epoch > self.known.epoch || knows.catalog > self.known.catalog
    }

    pub fn confirm_by_etcd(&mut self, asked_at: Duration) {
        self.etcd_asked_at = self.etcd_asked_at.max(Some(asked_at));
        self.serve_until = self.serve_until.max(asked_at + self.timing.fence);
    }

    /// `voter` answered a question from `asked_at` with what it `knows`.
    pub fn vote(&mut self, voter: NodeId, knows: Knowledge, asked_at: Duration) {
        let until = asked_at + self.timing.fence;
        if self.is_ahead(knows) || until <= self.serve_until {
            return;
        }
        let Some(vote) = self.votes.get_mut(&voter) else { return };
        *vote = (*vote).max(Some(asked_at));
        if 2 * self.votes.values().filter(|vote| **vote >= Some(asked_at)).count() > self.votes.len() {
            self.serve_until = until;
        }
    }

    /// Returns whether `cleared` grew.
    pub fn clear(&mut self, now: Duration) -> bool {
        let before = self.cleared;
        while let Some((epoch, _)) = self.clearing.pop_front_if(|(_, at)| *at <= now) {
            self.cleared = self.cleared.max(epoch);
        }
        self.cleared > before
    }

    /// The nodes to ask now: the voters while etcd is silent, and those that could settle the map if that is wanted.
    pub fn whom_to_ask(&mut self, now: Duration, wants_settled: bool) -> Vec<NodeId> {
        let mut nodes = Vec::new();
        let period = self.timing.confirm_period();
        if now >= self.next_vote_at && self.etcd_asked_at.is_none_or(|at| now >= at + period * 3 / 2) {
            self.next_vote_at = now + period;
            self.vote(self.me, self.known, now);
            nodes.extend(self.votes.keys());
        }
        if wants_settled && !self.is_settled() && now >= self.next_settle_at {
            self.next_settle_at = now + Timing::RETRY;
            nodes.extend(&self.lacking);
        }
        nodes.retain(|node| *node != self.me);
        nodes
    }
}
