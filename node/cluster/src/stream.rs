//! An ordered, pipelined stream of entries from one node to another, over messages that may be lost, late or repeated.
//!
//! The receiver names each stream and knows one per sender at a time. So nothing sent on an older stream, or before
//! either side restarted, can be applied after what followed it.

use std::{collections::VecDeque, time::Duration};

use crate::{
    Timing,
    message::{Back, Entry, Forward, Item},
};

/// Keeps a message well below what gRPC accepts, even when its last entry is a full page.
const BATCH_BYTES: usize = 512 << 10;

#[derive(Default)]
pub(crate) struct Sender {
    state: State,
    /// Entries that the receiver has not synced. The first has number `acknowledged`.
    queue: VecDeque<Entry>,
    acknowledged: u64,
    /// How many of `queue` are on their way.
    sent: usize,
    retry_at: Duration,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Closed,
    Opening {
        attempt: u64,
    },
    Open {
        stream: u64,
    },
}

impl Sender {
    pub fn push(&mut self, entry: Entry) {
        self.queue.push_back(entry);
    }

    pub fn backlog(&self) -> usize {
        self.queue.len()
    }

    /// Whether a request to copy is among the entries that the receiver has not synced.
    pub fn has_copy_request(&self) -> bool {
        self.queue.iter().any(|entry| matches!(entry.item, Item::Copy { .. }))
    }

    /// Gives up on some entries. The rest are numbered anew, which takes a new stream.
    pub fn retain(&mut self, keep: impl FnMut(&Entry) -> bool) {
        let before = self.queue.len();
        self.queue.retain(keep);
        if self.queue.len() < before {
            self.state = State::Closed;
        }
    }

    /// The next message to send now. `unique` gives a number that this node has never used.
    pub fn poll(&mut self, now: Duration, unique: impl FnOnce() -> u64) -> Option<Forward> {
        if self.queue.is_empty() {
            return None;
        }
        let due = now >= self.retry_at;
        let message = match self.state {
            State::Closed => {
                let attempt = unique();
                self.state = State::Opening { attempt };
                Forward::Open { attempt }
            }
            State::Opening { attempt } if due => Forward::Open { attempt },
            State::Open { stream } if self.sent < self.queue.len() => {
                let was_waiting = self.sent > 0;
                let batch = self.append(stream);
                if was_waiting {
                    // A steady flow of new entries must not put off the retry of a lost one.
                    return Some(batch);
                }
                batch
            }
            State::Open { stream } if due => self.append(stream),
            _ => return None,
        };
        self.retry_at = now + Timing::RETRY;
        Some(message)
    }

    fn append(&mut self, stream: u64) -> Forward {
        let first = self.acknowledged + self.sent as u64;
        let mut bytes = 0;
        let has_room = |entry: &&Entry| {
            let before = bytes;
            bytes += entry.size_bytes();
            before < BATCH_BYTES
        };
        let entries: Vec<_> = self.queue.range(self.sent..).take_while(has_room).cloned().collect();
        self.sent += entries.len();
        Forward::Append { stream, first, entries, acknowledged: self.acknowledged }
    }

    /// Returns the entries that the receiver has newly accepted and synced.
    pub fn receive(&mut self, now: Duration, message: Back) -> Vec<Entry> {
        match message {
            Back::Opened { attempt, stream } if self.state == (State::Opening { attempt }) => {
                (self.state, self.acknowledged, self.sent) = (State::Open { stream }, 0, 0);
            }
            Back::Unknown { stream } if self.state == (State::Open { stream }) => self.state = State::Closed,
            Back::Resend { stream, from } if self.state == (State::Open { stream }) => {
                self.sent = self.sent.min(from.saturating_sub(self.acknowledged) as usize);
            }
            Back::Synced { stream, count, refused }
                if self.state == (State::Open { stream }) && count > self.acknowledged =>
            {
                let new = ((count - self.acknowledged) as usize).min(self.queue.len());
                let numbered = (self.acknowledged..).zip(self.queue.drain(..new));
                let accepted = numbered.filter(|(number, _)| refused.binary_search(number).is_err());
                let entries = accepted.map(|(_, entry)| entry).collect();
                (self.acknowledged, self.sent) = (count, self.sent.saturating_sub(new));
                self.retry_at = now + Timing::RETRY;
                return entries;
            }
            _ => {}
        }
        Vec::new()
    }
}

pub(crate) struct Receiver {
    attempt: u64,
    stream: u64,
    /// Entries that arrived in order but were not taken yet. The first has number `taken`.
    inbox: VecDeque<Entry>,
    taken: u64,
    synced: u64,
    /// Repeated in each acknowledgement until the sender has seen them.
    refused: Vec<u64>,
}

/// How far a [`Receiver`]'s entries had been taken at some moment.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    stream: u64,
    count: u64,
}

impl Receiver {
    /// Handles a message for the receiver in `slot`, which an `Open` fills or replaces.
    pub fn receive(slot: &mut Option<Self>, message: Forward, unique: impl FnOnce() -> u64) -> Option<Back> {
        match message {
            Forward::Open { attempt } => {
                slot.take_if(|receiver| receiver.attempt != attempt);
                let receiver = slot.get_or_insert_with(|| Self::new(attempt, unique()));
                Some(Back::Opened { attempt, stream: receiver.stream })
            }
            Forward::Append { stream, first, entries, acknowledged } => match slot {
                Some(receiver) if receiver.stream == stream => receiver.append(first, entries, acknowledged),
                _ => Some(Back::Unknown { stream }),
            },
        }
    }

    fn new(attempt: u64, stream: u64) -> Self {
        Self { attempt, stream, inbox: VecDeque::new(), taken: 0, synced: 0, refused: Vec::new() }
    }

    fn append(&mut self, first: u64, entries: Vec<Entry>, acknowledged: u64) -> Option<Back> {
        self.refused.retain(|number| *number >= acknowledged);
        let received = self.taken + self.inbox.len() as u64;
        match (received.checked_sub(first), entries.is_empty()) {
            (None, true) => return Some(Back::Resend { stream: self.stream, from: received }),
            (Some(_), true) => return Some(self.acknowledgement()),
            (Some(repeated), false) => self.inbox.extend(entries.into_iter().skip(repeated as usize)),
            (None, false) => {}
        }
        None
    }

    /// The next entry, unless it was sent under a map newer than `epoch`.
    pub fn take(&mut self, epoch: u64) -> Option<Entry> {
        let entry = self.inbox.pop_front_if(|entry| entry.epoch <= epoch)?;
        self.taken += 1;
        Some(entry)
    }

    pub fn refuse_last_taken(&mut self) {
        self.refused.push(self.taken - 1);
    }

    pub fn position(&self) -> Position {
        Position { stream: self.stream, count: self.taken }
    }

    /// Everything up to `position` is on disk.
    pub fn synced(&mut self, position: Position) -> Option<Back> {
        (position.stream == self.stream).then(|| {
            self.synced = position.count;
            self.acknowledgement()
        })
    }

    fn acknowledgement(&self) -> Back {
        Back::Synced { stream: self.stream, count: self.synced, refused: self.refused.clone() }
    }
}
