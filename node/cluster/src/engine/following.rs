//! The side of the owners that are not first: they apply the orderer's stream, and as newcomers copy what came before.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use headrace_proto::{NodeId, Partition, placement::Owner};

use super::{DiskWrite, Engine, Then};
use crate::{
    HeadKey, Page, Timing, Update,
    doubts::Doubts,
    message::{Body, Entry, Item},
};

/// How many partitions' heads a newcomer asks one node for at a time.
const COPIES_PER_SOURCE: usize = 32;

/// One unbroken time as an owner of a partition.
pub(super) struct Ownership {
    pub since: u64,
    /// The oldest term whose writes are accepted. An old orderer may finish its writes until the new one has begun.
    pub floor: u64,
    pub doubts: Doubts,
    copy: Copy,
}

#[derive(PartialEq)]
enum Copy {
    /// Progress is not saved. What an earlier attempt left is kept current by the stream, so a restart only repeats it.
    Heads {
        after: Option<HeadKey>,
    },
    Chunks,
    /// Finished, but the map does not say so yet.
    Done,
    Complete,
}

impl Ownership {
    pub fn new(owner: &Owner, term: u64) -> Self {
        Self { since: owner.since, floor: term, doubts: Doubts::default(), copy: Copy::Heads { after: None } }
    }

    pub fn follow(&mut self, owner: &Owner) {
        if owner.complete {
            self.copy = Copy::Complete;
        }
    }
}

#[derive(Default)]
pub(super) struct Copies {
    /// By first owner. Nodes with nothing left to give are left out.
    sources: BTreeMap<NodeId, Source>,
    done: BTreeSet<(Partition, u64)>,
    next_report_at: Duration,
}

#[derive(Default)]
struct Source {
    waiting: VecDeque<Partition>,
    /// With the time at which to ask again.
    asked: BTreeMap<Partition, Duration>,
}

impl Engine {
    /// Deals with what `peer` has streamed, as far as this node's map allows.
    pub(super) fn take_entries(&mut self, peer: NodeId) {
        let Some(mut receiver) = self.receivers.get_mut(&peer).and_then(Option::take) else { return };
        let mut took_any = false;
        while let Some(entry) = receiver.take(self.map.epoch) {
            took_any = true;
            if self.accept(peer, entry).is_none() {
                receiver.refuse_last_taken();
            }
        }
        if took_any {
            self.out.after_disk(Then::Acknowledge { peer, position: receiver.position() });
        }
        self.receivers.insert(peer, Some(receiver));
    }

    fn accept(&mut self, peer: NodeId, Entry { epoch, partition, item }: Entry) -> Option<()> {
        match item {
            Item::Write { orderer, id, oldest_unfinished, update } => {
                let ownership = self.follow_term(partition, epoch, orderer.term)?;
                ownership.doubts.note(orderer, id, oldest_unfinished, update.key.clone());
                self.out.write(DiskWrite::Head(update));
            }
            Item::Page { term, after, page } => {
                if self.follow_term(partition, epoch, term)?.copy == (Copy::Heads { after }) {
                    self.store_page(partition, page);
                }
            }
            Item::Copy { after } => self.request_scan(partition, peer, after),
            Item::Released { term } => self.begin_term(partition, term),
        }
        Some(())
    }

    /// The ownership that an entry sent under `epoch` by the orderer of `term` is for, unless either has been replaced.
    fn follow_term(&mut self, partition: Partition, epoch: u64, term: u64) -> Option<&mut Ownership> {
        self.owned.get(&partition).filter(|ownership| ownership.since <= epoch && ownership.floor <= term)?;
        // This node's own unfinished writes must not land on top of its successor's.
        self.abandon_term_before(partition, term);
        let ownership = self.owned.get_mut(&partition)?;
        ownership.floor = term;
        Some(ownership)
    }

    fn store_page(&mut self, partition: Partition, page: Page) {
        for (key, head) in page.heads {
            self.out.write(DiskWrite::Head(Update { key, head: Some(head) }));
        }
        let orderer = self.orderer_of(partition);
        let source = self.copies.sources.entry(orderer).or_default();
        let was_asked = source.asked.remove(&partition).is_some();
        let ownership = self.owned.get_mut(&partition).expect("the page was accepted");
        if page.next.is_none() {
            ownership.copy = Copy::Chunks;
            self.out.after_disk(Then::HeadsCopied { partition, since: ownership.since });
        } else {
            ownership.copy = Copy::Heads { after: page.next };
            if was_asked {
                source.waiting.push_front(partition);
            }
        }
    }

    /// This node holds the partition's chunks, as asked by [`Action::CopyChunks`](super::Action::CopyChunks).
    pub fn chunks_copied(&mut self, partition: Partition, since: u64) {
        if let Some(ownership) = self.owned.get_mut(&partition)
            && (ownership.since, &ownership.copy) == (since, &Copy::Chunks)
        {
            ownership.copy = Copy::Done;
            self.copies.done.insert((partition, since));
        }
    }

    /// Sorts what is left to copy by where the current map says it is.
    pub(super) fn plan_copies(&mut self) {
        let earlier = std::mem::take(&mut self.copies.sources);
        self.copies.done.clear();
        for (&partition, ownership) in &self.owned {
            match ownership.copy {
                Copy::Heads { .. } => {
                    let orderer = self.orderer_of(partition);
                    let source = self.copies.sources.entry(orderer).or_default();
                    match earlier.get(&orderer).and_then(|source| source.asked.get(&partition)) {
                        Some(&again_at) => _ = source.asked.insert(partition, again_at),
                        None => source.waiting.push_back(partition),
                    }
                }
                Copy::Done => _ = self.copies.done.insert((partition, ownership.since)),
                Copy::Chunks | Copy::Complete => {}
            }
        }
    }

    pub(super) fn request_copies(&mut self, now: Duration) {
        self.copies.sources.retain(|&peer, source| {
            while source.asked.len() < COPIES_PER_SOURCE
                && let Some(partition) = source.waiting.pop_front()
            {
                if let Some(Ownership { copy: Copy::Heads { after }, .. }) = self.owned.get(&partition) {
                    source.asked.insert(partition, now + self.timing.fence);
                    self.out.stream(peer, self.map.epoch, partition, Item::Copy { after: after.clone() });
                }
            }
            !source.asked.is_empty()
        });
    }

    /// Repeats requests that a first owner has lost in a restart, and reports finished copies.
    pub(super) fn tend_copies(&mut self, now: Duration) {
        for (peer, source) in &mut self.copies.sources {
            if self.out.senders.get(peer).is_none_or(|sender| sender.backlog() < COPIES_PER_SOURCE) {
                source.waiting.extend(source.asked.extract_if(.., |_, at| *at <= now).map(|(partition, _)| partition));
            }
        }
        if !self.copies.done.is_empty() && now >= self.copies.next_report_at {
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

    pub(super) fn orderer_of(&self, partition: Partition) -> NodeId {
        self.map.member(self.map.owners(partition)[0].member).id
    }

    /// Whether a crash now would forget keys that the owners may disagree on.
    #[cfg(test)]
    pub(crate) fn doubted_keys(&self) -> impl Iterator<Item = HeadKey> {
        self.owned.values().flat_map(|ownership| ownership.doubts.keys())
    }
}
