//! Turns the results of calls into a [`History`], by finding the put that each read has seen.

use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
};

use headrace::{Error, Head, Kind, Result};
use parking_lot::Mutex;

use super::Mix;
use crate::{
    Content, History,
    history::{Action, Call, Outcome},
};

pub struct Recorder {
    immutable: bool,
    clock: AtomicU64,
    acknowledged: AtomicU64,
    /// For each key, the content of every put that has begun.
    contents: Vec<Mutex<Vec<Content>>>,
    history: Mutex<History>,
}

impl Recorder {
    pub fn new(mix: &Mix) -> Self {
        let contents = (0..mix.keys).map(|_| Mutex::default()).collect();
        Self { immutable: mix.immutable, clock: 0.into(), acknowledged: 0.into(), contents, history: Mutex::default() }
    }

    pub fn tick(&self) -> u64 {
        self.clock.fetch_add(1, SeqCst) + 1
    }

    pub fn acknowledged(&self) -> u64 {
        self.acknowledged.load(SeqCst)
    }

    pub fn bytes(&self) -> usize {
        let contents = self.contents.iter().map(|contents| size_of_val(&contents.lock()[..]));
        contents.sum::<usize>() + size_of_val(&self.history.lock().calls[..])
    }

    pub fn take_history(&self) -> History {
        std::mem::take(&mut self.history.lock())
    }

    pub fn new_content(&self, key: usize, len: usize) -> Content {
        let content = Content::new(self.tick(), len);
        self.contents[key].lock().push(content);
        content
    }

    /// A put of `content`, or a delete.
    pub fn wrote(&self, key: usize, start: u64, content: Option<Content>, result: Result<bool>) {
        let outcome = match result.map_err(outcome_of) {
            Ok(_) => Outcome::Acknowledged,
            // Copies of an immutable head are sent again, and the error is that of the last try.
            Err(_) if self.immutable => Outcome::Unknown,
            Err(outcome) => outcome,
        };
        self.record(key, start, Action::Write(content, outcome));
        self.acknowledged.fetch_add((outcome == Outcome::Acknowledged).into(), SeqCst);
    }

    /// A get of `range`. Returns whether it had an answer.
    pub fn got(&self, key: usize, start: u64, range: Range<usize>, result: Result<Option<impl AsRef<[u8]>>>) -> bool {
        match result {
            Ok(None) => self.record(key, start, Action::Read(None)),
            Ok(Some(bytes)) => {
                let bytes = bytes.as_ref();
                let names_one_put = Content::is_named_in(range.start..range.start + bytes.len());
                self.saw(key, start, names_one_put, |content| content.has_at(range.clone(), bytes));
            }
            Err(error) if error.kind() == Kind::OutOfRange => self.saw(key, start, false, |it| it.len < range.start),
            Err(error) => {
                outcome_of(error);
                return false;
            }
        }
        true
    }

    pub fn looked_up(&self, key: usize, start: u64, result: Result<Option<Head>>) {
        match result.map_err(outcome_of) {
            Ok(None) => self.record(key, start, Action::Read(None)),
            Ok(Some(Head { size, checksum, .. })) => {
                let len = size as usize;
                self.saw(key, start, Content::is_named_in(0..len), |it| it.len == len && it.checksum() == checksum);
            }
            Err(_) => {}
        }
    }

    /// A read must fit some put to its key. One that several may fit, as of an empty object, is not checked for its age.
    fn saw(&self, key: usize, start: u64, names_one_put: bool, fits: impl Fn(&Content) -> bool) {
        let found = self.contents[key].lock().iter().copied().rfind(fits);
        match found {
            None => self.record(key, start, Action::ReadGarbage),
            Some(_) if names_one_put => self.record(key, start, Action::Read(found)),
            Some(_) => {}
        }
    }

    fn record(&self, key: usize, start: u64, action: Action) {
        let call = Call { key, start, end: self.tick(), action };
        self.history.lock().calls.push(call);
    }
}

fn outcome_of(error: Error) -> Outcome {
    match error.kind() {
        Kind::Unavailable => Outcome::Refused,
        Kind::TimedOut | Kind::Unconfirmed => Outcome::Unknown,
        kind => panic!("no crash or partition explains {kind:?}: {error}"),
    }
}
