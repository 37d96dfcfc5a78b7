//! Whether this node and the others can reach each other.
//!
//! An owner that has its lease but hears no other node would hold up their writes for good. So a node that finds itself
//! in that state registers as absent, and one that is joining or returning first waits for an answer.

use std::time::Duration;

use headrace_proto::NodeId;

use crate::{Timing, View};

/// How many nodes are asked. All but one may be down before this node takes itself for the cause.
const WITNESSES: usize = 8;

#[derive(Default)]
pub(crate) struct Reach {
    answered_at: Option<Duration>,
    /// Since when this node has been waiting for other nodes without any answer.
    waiting_since: Option<Duration>,
    next_ask_at: Duration,
    pub is_cut_off: bool,
}

impl Reach {
    pub fn hear_answer(&mut self, now: Duration) {
        (self.answered_at, self.waiting_since) = (Some(now), None);
    }

    /// Returns the nodes to ask now. A voter with nothing to wait for asks nobody.
    pub fn check(
        &mut self,
        now: Duration,
        timing: &Timing,
        me: NodeId,
        view: &View,
        is_voter: bool,
        is_waiting: bool,
    ) -> Vec<NodeId> {
        self.waiting_since = is_waiting.then(|| self.waiting_since.unwrap_or(now));
        let waited = self.waiting_since.map_or(Duration::ZERO, |since| now - since);
        let witnesses: Vec<_> = view.running().filter(|node| *node != me).take(WITNESSES).collect();
        self.is_cut_off = if is_voter {
            // Of two nodes, either could be the cause.
            waited >= timing.lease && witnesses.len() >= 2
        } else {
            let is_answered = self.answered_at.is_some_and(|at| now < at + timing.lease);
            !view.registered.contains_key(&me) || !(is_answered || witnesses.is_empty())
        };
        if now < self.next_ask_at || (is_voter && waited < Timing::RETRY) || witnesses.is_empty() {
            return Vec::new();
        }
        self.next_ask_at = now + Timing::RETRY;
        witnesses
    }
}
