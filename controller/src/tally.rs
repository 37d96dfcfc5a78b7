//! What became of each object of a command, its progress bar, and the summary at its end.

use std::{cell::Cell, time::Instant};

use anyhow::Result;
use headrace::Kind;
use indicatif::ProgressBar;
use serde_json::{Value, json};

use crate::{Outcome, location::Location, output::Output, units};

/// Further misses and failures are only counted: a node that is down can cause millions.
const MAX_PROBLEMS_SHOWN: u64 = 100;

pub enum Fate {
    /// With this many bytes moved.
    Done(u64),
    /// Not stored, because the key is taken.
    Kept,
    Missed,
}

pub struct Tally {
    pub bar: ProgressBar,
    output: Output,
    started: Instant,
    objects: Cell<u64>,
    bytes: Cell<u64>,
    kept: Cell<u64>,
    missed: Cell<u64>,
    failed: Cell<u64>,
}

impl Tally {
    pub fn new(output: Output, bar: ProgressBar) -> Self {
        let [objects, bytes, kept, missed, failed] = Default::default();
        Self { bar, output, started: Instant::now(), objects, bytes, kept, missed, failed }
    }

    /// Counts one object of many. Returns only an error that all the others would meet too.
    pub fn record(&self, within: &Location, key: &str, fate: Result<Fate>) -> Result<()> {
        match fate {
            Ok(fate) => self.count(within, key, fate),
            Err(error) if stops_everything(&error) => return Err(error),
            Err(error) => self.fail(&error.context(within.with_key(key))),
        }
        Ok(())
    }

    pub fn count(&self, within: &Location, key: &str, fate: Fate) {
        match fate {
            Fate::Done(bytes) => {
                self.objects.update(|objects| objects + 1);
                self.bytes.update(|total| total + bytes);
                if !self.bar.is_hidden() {
                    self.bar.set_message(self.counted_objects());
                }
            }
            Fate::Kept => self.kept.update(|kept| kept + 1),
            Fate::Missed => self.miss(&no_object(&within.with_key(key))),
        }
    }

    pub fn miss(&self, message: &str) {
        self.problem(&self.missed, || _ = self.output.miss(message));
    }

    /// Counts a folder or prefix without objects as a miss. An empty bucket is none.
    pub fn count_nothing_under(&self, place: &Location) {
        let hint = if place.is_folder() { "; -r takes a folder, or with --prefix the start of any key" } else { "" };
        if !place.key.is_empty() {
            self.miss(&format!("no key starts with {place}{hint}"));
        }
    }

    pub fn fail(&self, error: &anyhow::Error) {
        self.problem(&self.failed, || self.output.error(error));
    }

    pub fn warn(&self, message: &str) {
        self.bar.suspend(|| self.output.warn(message));
    }

    /// Prints the summary, which starts with `verb`.
    pub fn finish(&self, verb: &str) -> Result<Outcome> {
        self.summarize(format!("{verb} {}", self.counted_objects()), ",", self.to_json())
    }

    /// The summary of a pin, which holds objects whether or not it had to fetch them.
    pub fn finish_pinning(&self, pinned_bytes: u64) -> Result<Outcome> {
        let mut json = self.to_json();
        json["pinned_bytes"] = pinned_bytes.into();
        self.summarize(format!("pinned {}, {}", self.counted_objects(), units::size(pinned_bytes)), "; fetched", json)
    }

    fn counted_objects(&self) -> String {
        units::count(self.objects.get(), "object")
    }

    fn summarize(&self, mut summary: String, before_bytes: &str, json: Value) -> Result<Outcome> {
        self.bar.finish_and_clear();
        let seconds = self.started.elapsed().as_secs_f64();
        if let bytes @ 1.. = self.bytes.get() {
            let rate = units::size((bytes as f64 / seconds) as u64);
            summary += &format!("{before_bytes} {} in {seconds:.2} s ({rate}/s)", units::size(bytes));
        }
        for (count, what) in [(&self.kept, "already there"), (&self.missed, "missed"), (&self.failed, "failed")] {
            if count.get() > 0 {
                summary += &format!("; {} {what}", count.get());
            }
        }
        self.output.done(&json, &summary)?;
        Ok(self.outcome())
    }

    pub fn outcome(&self) -> Outcome {
        match (self.failed.get(), self.missed.get()) {
            (0, 0) => Outcome::Done,
            (0, _) => Outcome::Miss,
            _ => Outcome::Failed,
        }
    }

    pub fn to_json(&self) -> Value {
        json!({
            "objects": self.objects.get(),
            "bytes": self.bytes.get(),
            "kept": self.kept.get(),
            "missed": self.missed.get(),
            "failed": self.failed.get(),
            "seconds": self.started.elapsed().as_secs_f64(),
        })
    }

    fn problem(&self, count: &Cell<u64>, report: impl FnOnce()) {
        count.update(|count| count + 1);
        if count.get() <= MAX_PROBLEMS_SHOWN {
            self.bar.suspend(report);
        }
    }
}

fn no_object(place: &Location) -> String {
    format!("there is no object {place}{}", if place.is_folder() { "; add -r for a folder" } else { "" })
}

fn stops_everything(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref::<headrace::Error>().map(headrace::Error::kind);
    matches!(kind, Some(Kind::NoSuchBucket | Kind::Unauthenticated | Kind::Denied))
}
