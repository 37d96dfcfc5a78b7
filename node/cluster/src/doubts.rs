//! The keys that a follower may hold a newer head for than the other owners, because their writes were unfinished.
//!
//! A follower that takes over writes these keys to the other owners before it serves, so that what it then returns is
//! not undone by the next takeover. No promise needs this, so it is kept in memory only.

use std::collections::{BTreeSet, VecDeque};

use crate::{HeadKey, message::Orderer};

/// How many keys that earlier orderers left unfinished are remembered. Beyond that the oldest are let go.
const MAX_ABANDONED: usize = 256;

#[derive(Default)]
pub(crate) struct Doubts {
    orderer: Orderer,
    unfinished: VecDeque<(u64, HeadKey)>,
    abandoned: VecDeque<HeadKey>,
}

impl Doubts {
    pub fn note(&mut self, orderer: Orderer, id: u64, oldest_unfinished: u64, key: HeadKey) {
        if self.orderer != orderer {
            self.orderer = orderer;
            self.abandoned.extend(self.unfinished.drain(..).map(|(_, key)| key));
            self.abandoned.drain(..self.abandoned.len().saturating_sub(MAX_ABANDONED));
        }
        while self.unfinished.pop_front_if(|(id, _)| *id < oldest_unfinished).is_some() {}
        self.unfinished.push_back((id, key));
    }

    pub fn keys(&self) -> BTreeSet<HeadKey> {
        self.unfinished.iter().map(|(_, key)| key).chain(&self.abandoned).cloned().collect()
    }
}
