//! What a new map changes for this node.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use headrace_proto::{Partition, placement::Map};

use super::{DiskWrite, Engine, Then, copying::Progress, following::Ownership};
use crate::{
    message::{Entry, Item},
    placement::voters,
    rules::Rule,
};

impl Engine {
    /// Moves on to `map`, from etcd or a member, unless it is no newer than the current one.
    pub fn adopt(&mut self, now: Duration, map: Arc<Map>) {
        if map.epoch <= self.fence.known.epoch {
            return;
        }
        let is_next = map.epoch == self.fence.known.epoch + 1;
        self.fence.adopt(now, &map);
        self.planner.adopt(now, &map);
        self.map = map.clone();
        self.count_forgotten(now);

        let me = self.map.index_of_incarnation(self.me.node, self.me.incarnation);
        let mut lost = Vec::new();
        for (partition, placement) in Partition::all().zip(&map.placements) {
            let mine = placement.owner(me);
            if self.owned.get(&partition).is_some_and(|old| mine.is_none_or(|owner| owner.since != old.since)) {
                self.owned.remove(&partition);
                lost.push(partition);
            }
            if let Some(owner) = mine {
                let ownership =
                    self.owned.entry(partition).or_insert_with(|| Ownership::new(owner.since, placement.term));
                if owner.complete {
                    ownership.copy = Progress::Complete;
                }
            }
            self.adopt_term(now, partition, Some(placement.owners[0].member) == me, is_next);
        }
        // The map on disk vouches for the heads beside it, so those of an earlier ownership go first.
        if !lost.is_empty() && Rule::DropOldHeads.holds() {
            self.out.write(DiskWrite::DropHeads(lost));
        }
        self.out.write(DiskWrite::Map(map.clone()));
        self.out.after_disk(Then::Stored { epoch: map.epoch });

        self.advance_terms(now);
        self.drop_undeliverable();
        self.plan_copies();
        for peer in self.receivers.keys().copied().collect::<Vec<_>>() {
            self.take_entries(now, peer);
        }
        // One that has more to say opens a new stream, as it would after a restart of this node.
        self.receivers.retain(|&peer, _| map.index_of(peer).is_some());
    }

    /// Forgets what is queued for absent nodes, but for the writes that must wait for them.
    fn drop_undeliverable(&mut self) {
        let map = &self.map;
        let present: BTreeSet<_> = voters(map).collect();
        for (peer, sender) in self.out.senders.iter_mut().filter(|(peer, _)| !present.contains(peer)) {
            sender.retain(|Entry { epoch, item }| {
                let Item::Write { partition, .. } = item else { return false };
                map.owners(*partition).iter().any(|owner| map.member(owner.member).id == *peer && owner.since <= *epoch)
            });
        }
        self.out.senders.retain(|peer, sender| present.contains(peer) || sender.backlog() > 0);
    }
}
