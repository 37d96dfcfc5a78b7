//! How a newcomer gets the heads that were written before it joined the stream: page by page, on that same stream.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use headrace_proto::{NodeId, Partition};

use super::{Action, DiskWrite, Engine, Then};
use crate::{
    HeadKey, Page, Timing, Update,
    message::{Body, Item},
};

/// It is not saved. What an earlier attempt left is kept current by the stream, so a restart only repeats the work.
#[derive(PartialEq)]
pub(super) enum Progress {
    Heads {
        after: Option<HeadKey>,
    },
    Chunks,
    /// Finished, but the map does not say so yet.
    Done,
    Complete,
}

/// The newcomer's side.
#[derive(Default)]
pub(super) struct Copies {
    /// By first owner.
    sources: BTreeMap<NodeId, Source>,
    done: BTreeSet<(Partition, u64)>,
    next_report_at: Duration,
}

#[derive(Default)]
struct Source {
    partitions: Vec<Partition>,
    ask_at: Duration,
}

/// The first owner's side of one page.
pub(super) struct Scan {
    epoch: u64,
    terms: BTreeMap<Partition, u64>,
    after: Option<HeadKey>,
    /// Keys that the stream carries instead, since what the scan finds for them may be older.
    written: BTreeSet<HeadKey>,
}

impl Scan {
    pub fn note_write(&mut self, partition: Partition, key: &HeadKey) {
        if self.terms.contains_key(&partition) {
            self.written.insert(key.clone());
        }
    }
}

impl Engine {
    /// Sorts what is left to copy by where the current map says it is.
    pub(super) fn plan_copies(&mut self) {
        let Copies { sources, done, .. } = &mut self.copies;
        sources.values_mut().for_each(|source| source.partitions.clear());
        done.clear();
        for (&partition, ownership) in &self.owned {
            let orderer = self.map.first_owner(partition).id;
            match ownership.copy {
                Progress::Heads { .. } => sources.entry(orderer).or_default().partitions.push(partition),
                Progress::Done => _ = done.insert((partition, ownership.since)),
                Progress::Chunks | Progress::Complete => {}
            }
        }
    }

    /// Asks each source for the next page of the partitions that have come furthest.
    pub(super) fn request_copies(&mut self, now: Duration) {
        self.copies.sources.retain(|&peer, source| {
            let is_idle = || self.out.senders.get(&peer).is_none_or(|sender| !sender.has_copy_request());
            if now < source.ask_at || !is_idle() {
                return !source.partitions.is_empty();
            }
            let cursor = |partition: &Partition| match &self.owned[partition].copy {
                Progress::Heads { after } => Some(after),
                _ => None,
            };
            let Some(after) = source.partitions.iter().filter_map(cursor).max() else { return false };
            let partitions = source.partitions.iter().copied().filter(|at| cursor(at) == Some(after)).collect();
            self.out.stream(peer, self.map.epoch, Item::Copy { partitions, after: after.clone() });
            // The source may lose the request in a restart.
            source.ask_at = now + self.timing.fence;
            true
        });
    }

    pub(super) fn request_scan(&mut self, newcomer: NodeId, partitions: Vec<Partition>, after: Option<HeadKey>) {
        if self.scans.contains_key(&newcomer) {
            return;
        }
        let mut scan = Scan { epoch: self.map.epoch, terms: BTreeMap::new(), after, written: BTreeSet::new() };
        for partition in partitions {
            if let Some(term) = self.terms.get(&partition)
                && let Some(number) = term.served_with(newcomer)
            {
                scan.terms.insert(partition, number);
                scan.written.extend(term.unapplied_keys().cloned());
            }
        }
        self.scans.insert(newcomer, scan);
        self.out.after_disk(Then::Scan { newcomer });
    }

    pub(super) fn start_scan(&mut self, newcomer: NodeId) {
        let Scan { terms, after, .. } = &self.scans[&newcomer];
        if terms.is_empty() {
            return self.scanned(newcomer, None);
        }
        let (partitions, after) = (terms.keys().copied().collect(), after.clone());
        self.out.actions.push(Action::Scan { newcomer, partitions, after });
    }

    /// Answers [`Action::Scan`]; with `None` if the heads could not be read.
    pub fn scanned(&mut self, newcomer: NodeId, page: Option<Page>) {
        let Scan { epoch, mut terms, after, written } = self.scans.remove(&newcomer).expect("it was asked for");
        let current_term = |partition: &Partition| self.terms.get(partition)?.served_with(newcomer);
        terms.retain(|partition, number| page.is_some() && current_term(partition) == Some(*number));
        let mut page = page.unwrap_or_default();
        page.heads.retain(|(partition, key, _)| terms.contains_key(partition) && !written.contains(key));
        self.out.stream(newcomer, epoch, Item::Page { terms: terms.into_iter().collect(), after, page });
    }

    pub(super) fn store_page(
        &mut self,
        now: Duration,
        from: NodeId,
        epoch: u64,
        terms: Vec<(Partition, u64)>,
        after: Option<HeadKey>,
        page: Page,
    ) {
        let expected = Progress::Heads { after };
        let mut awaits =
            |&(partition, term): &_| self.follow_term(partition, epoch, term).is_some_and(|it| it.copy == expected);
        let covered: BTreeSet<_> = terms.iter().filter(|term| awaits(term)).map(|(partition, _)| *partition).collect();
        for (_, key, head) in page.heads.into_iter().filter(|(partition, ..)| covered.contains(partition)) {
            self.out.write(DiskWrite::Head(Update { key, head: Some(head) }));
        }
        let mut finished = Vec::new();
        for &partition in &covered {
            let ownership = self.owned.get_mut(&partition).expect("it awaits the page");
            if page.next.is_some() {
                ownership.copy = Progress::Heads { after: page.next.clone() };
            } else {
                ownership.copy = Progress::Chunks;
                finished.push((partition, ownership.since));
            }
        }
        if !finished.is_empty() {
            self.out.after_disk(Then::HeadsCopied(finished));
        }
        if let Some(source) = self.copies.sources.get_mut(&from) {
            source.ask_at = if covered.is_empty() { now + Timing::RETRY } else { now };
        }
    }

    /// This node holds the partition's chunks, as asked by [`Action::CopyChunks`].
    pub fn chunks_copied(&mut self, partition: Partition, since: u64) {
        if let Some(ownership) = self.owned.get_mut(&partition)
            && (ownership.since, &ownership.copy) == (since, &Progress::Chunks)
        {
            ownership.copy = Progress::Done;
            self.copies.done.insert((partition, since));
        }
    }

    pub(super) fn report_copies(&mut self, now: Duration) {
        if self.copies.done.is_empty() || now < self.copies.next_report_at {
            return;
        }
        self.copies.next_report_at = now + Timing::RETRY;
        for planner in self.planner.view.planners().collect::<Vec<_>>() {
            let done = self.copies.done.iter().copied().collect();
            if planner == self.me.node {
                self.planner.note_copied(&self.map, planner, done);
            } else {
                self.send(planner, Body::Copied(done));
            }
        }
    }
}
