//! The side of the owners that are not first: they apply the orderer's stream.

use std::time::Duration;

use headrace_proto::{NodeId, Partition};

use super::{DiskWrite, Engine, Then, copying::Progress};
use crate::{
    doubts::Doubts,
    message::{Entry, Item},
};

/// One unbroken time as an owner of a partition.
pub(super) struct Ownership {
    pub since: u64,
    /// The oldest term whose writes are accepted. An old orderer may finish its writes until the new one has begun.
    pub floor: u64,
    pub doubts: Doubts,
    pub copy: Progress,
}

impl Ownership {
    pub fn new(since: u64, term: u64) -> Self {
        Self { since, floor: term, doubts: Doubts::default(), copy: Progress::Heads { after: None } }
    }
}

impl Engine {
    /// Deals with what `peer` has streamed, as far as this node's map allows.
    pub(super) fn take_entries(&mut self, now: Duration, peer: NodeId) {
        let Some(mut receiver) = self.receivers.get_mut(&peer).and_then(Option::take) else { return };
        let mut took_any = false;
        while let Some(entry) = receiver.take(self.map.epoch) {
            took_any = true;
            if self.accept(now, peer, entry).is_none() {
                receiver.refuse_last_taken();
            }
        }
        if took_any {
            self.out.after_disk(Then::Acknowledge { peer, position: receiver.position() });
        }
        self.receivers.insert(peer, Some(receiver));
    }

    fn accept(&mut self, now: Duration, peer: NodeId, Entry { epoch, item }: Entry) -> Option<()> {
        match item {
            Item::Write { partition, orderer, id, oldest_unfinished, update } => {
                let ownership = self.follow_term(partition, epoch, orderer.term)?;
                ownership.doubts.note(orderer, id, oldest_unfinished, update.key.clone());
                self.out.write(DiskWrite::Head(update));
            }
            Item::Page { terms, after, page } => self.store_page(now, peer, epoch, terms, after, page),
            Item::Copy { partitions, after } => self.request_scan(peer, partitions, after),
            Item::Released { partition, term } => self.begin_term(partition, term),
        }
        Some(())
    }

    /// The ownership that an entry sent under `epoch` by the orderer of `term` is for, unless either has been replaced.
    pub(super) fn follow_term(&mut self, partition: Partition, epoch: u64, term: u64) -> Option<&mut Ownership> {
        self.owned.get(&partition).filter(|ownership| ownership.since <= epoch && ownership.floor <= term)?;
        // This node's own unfinished writes must not land on top of its successor's.
        self.abandon_term_before(partition, term);
        let ownership = self.owned.get_mut(&partition)?;
        ownership.floor = term;
        Some(ownership)
    }

    /// The keys that a crash now would make this node forget its doubts about.
    #[cfg(test)]
    pub(crate) fn doubted_keys(&self) -> impl Iterator<Item = crate::HeadKey> {
        self.owned.values().flat_map(|ownership| ownership.doubts.keys())
    }
}
