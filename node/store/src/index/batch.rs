//! The changes of one commit. Jobs see what earlier jobs of the batch did; readers see none of it until it is written.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hashbrown::{HashMap, HashSet};
use headrace_proto::{BucketId, ChunkId, Version, unix_ms};
use parking_lot::MutexGuard;
use rocksdb::WriteBatch;

use super::Index;
use super::db::{self, ManifestItem, SegmentRecord};
use super::entry::{Entry, Place, Tag};
use super::ledger::Ledger;
use crate::OwnedChunkId;
use crate::segment::{Segment, SegmentId};

pub struct Batch<'a> {
    pub(super) index: &'a Index,
    pub(super) ledger: MutexGuard<'a, Ledger>,
    pub(super) now_ms: u64,
    pub(super) outcome: Outcome,
    /// The first offset and the items of each segment's new manifest page.
    manifests: HashMap<SegmentId, (Arc<Segment>, u32, Vec<u8>)>,
}

/// What a batch leaves to be written and then shown.
#[derive(Default)]
pub(super) struct Outcome {
    pub writes: WriteBatch,
    pub sync: bool,
    pub adds_empty_objects: bool,
    pub unstaged: HashSet<Tag>,
    /// Chunks that are gone, and those of them that another node may need to hear of.
    pub removed: Vec<Tag>,
    pub lost: Vec<OwnedChunkId>,
    edits: HashMap<Tag, Edit>,
}

struct Edit {
    db_key: Vec<u8>,
    is_head: bool,
    before: Option<Entry>,
    after: Option<Entry>,
}

/// A key with its tag worked out.
#[derive(Clone, Copy)]
pub(super) struct Key<'a> {
    pub bucket: BucketId,
    pub name: &'a str,
    pub tag: Tag,
}

impl<'a> Key<'a> {
    pub fn chunk(self, version: Version, index: u32) -> ChunkId<'a> {
        ChunkId { bucket: self.bucket, key: self.name, version, index }
    }
}

/// Where an entry is kept: under a key, or as one of its chunks on its own.
#[derive(Clone, Copy)]
pub(super) struct Slot<'a> {
    pub key: Key<'a>,
    pub tag: Tag,
    chunk: Option<(Version, u32)>,
}

impl<'a> Slot<'a> {
    pub fn head(key: Key<'a>) -> Self {
        Self { key, tag: key.tag, chunk: None }
    }

    pub fn is_head(&self) -> bool {
        self.chunk.is_none()
    }
}

impl<'a> Batch<'a> {
    pub(super) fn new(index: &'a Index) -> Self {
        let (outcome, manifests) = Default::default();
        Self { index, ledger: index.ledger.lock(), now_ms: unix_ms(), outcome, manifests }
    }

    pub fn require_sync(&mut self) {
        self.outcome.sync = true;
    }

    /// Writes or deletes a row that is neither a head nor a chunk.
    pub fn set_row(&mut self, key: &[u8], value: Option<&[u8]>) {
        match value {
            Some(value) => self.outcome.writes.put(key, value),
            None => self.outcome.writes.delete(key),
        }
    }

    pub(super) fn key<'k>(&self, bucket: BucketId, name: &'k str) -> Key<'k> {
        Key { bucket, name, tag: self.index.tagger.key(bucket, name) }
    }

    pub(super) fn chunk_slot<'k>(&self, key: Key<'k>, version: Version, index: u32) -> Slot<'k> {
        Slot { key, tag: self.index.tagger.chunk(key.tag, version, index), chunk: Some((version, index)) }
    }

    pub(super) fn get(&self, slot: Slot) -> Option<Entry> {
        self.outcome.edits.get(&slot.tag).map_or_else(|| self.index.table.get(slot.tag), |edit| edit.after)
    }

    pub(super) fn set(&mut self, slot: Slot, after: Option<Entry>) {
        let (Key { bucket, name, .. }, is_head) = (slot.key, slot.is_head());
        let edit = self.outcome.edits.entry(slot.tag).or_insert_with(|| {
            let db_key = match slot.chunk {
                Some((version, index)) => db::chunk_key(slot.key.chunk(version, index)),
                None => db::head_key(bucket, name),
            };
            let before = self.index.table.get(slot.tag);
            Edit { db_key, is_head, before, after: before }
        });
        let previous = std::mem::replace(&mut edit.after, after);
        if previous == after {
            return;
        }
        let version = |entry: Option<Entry>| entry.map(|entry| entry.head.version);
        self.ledger.has_unsynced_removal |= is_head && previous.is_some() && version(previous) != version(after);
        // In before out, so that a segment never looks emptier than it is.
        for (sign, entry) in [(1, after), (-1, previous)] {
            let Some(entry) = entry else { continue };
            let segment = entry.place.and_then(|place| self.index.space.segment(place.segment));
            let id = slot.key.chunk(entry.head.version, slot.chunk.map_or(0, |(_, index)| index));
            self.ledger.count(sign, id, is_head, &entry, segment.as_deref());
        }
    }

    /// Lists a chunk in the manifest of the segment that it was just written to.
    pub(super) fn note_place(&mut self, id: ChunkId, place: Place) {
        let (.., page) = self.manifests.entry(place.segment).or_insert_with(|| {
            let segment = self.index.space.segment(place.segment).expect("a segment outlives its writers");
            (segment, place.offset, Vec::new())
        });
        let item = ManifestItem { offset: place.offset, key: id.key, version: id.version, index: id.index };
        postcard::to_extend(&item, page).expect("an item always encodes");
    }

    pub(super) fn finish(self) -> Outcome {
        let Self { mut outcome, manifests, mut ledger, .. } = self;
        for (segment, first_offset, page) in manifests.into_values() {
            outcome.writes.put(db::manifest_key(segment.sequence, first_offset), page);
            let units = segment.units.read();
            if segment.saved_units.swap(units.len(), Relaxed) != units.len() {
                let Segment { sequence, bucket, .. } = *segment;
                let record = SegmentRecord { sequence, bucket, drive: segment.drive.id, units: units.clone() };
                outcome.writes.put(db::segment_key(sequence), db::encode(&record));
            }
        }
        outcome.edits.retain(|_, edit| edit.before != edit.after);
        // RocksDB looks for each key's place from where it put the last.
        let mut edits: Vec<_> = outcome.edits.values().collect();
        edits.sort_unstable_by_key(|edit| &edit.db_key);
        for edit in edits {
            match &edit.after {
                Some(entry) => outcome.writes.put(&edit.db_key, db::encode_entry(entry, &mut [0; 96])),
                None => outcome.writes.delete(&edit.db_key),
            }
        }
        ledger.has_unsynced_removal &= !outcome.sync;
        outcome
    }
}

impl Outcome {
    /// Shows the batch to readers.
    pub fn publish(self, index: &Index) {
        // A first chunk that joins or leaves its head is in its new entry before it is gone from the old one.
        for phase in [(false, true), (true, true), (true, false), (false, false)] {
            for (tag, edit) in self.edits.iter().filter(|(_, edit)| (edit.is_head, edit.after.is_some()) == phase) {
                index.table.set(*tag, edit.after.as_ref());
            }
        }
        if !self.unstaged.is_empty() {
            let mut staged = index.staged.lock();
            self.unstaged.iter().for_each(|tag| drop(staged.remove(tag)));
        }
        self.removed.into_iter().for_each(|tag| index.tier.remove(tag));
        self.lost.into_iter().for_each(|id| drop(index.report_lost.try_send(id)));
        if self.adds_empty_objects {
            index.wake_trimmer();
        }
    }
}
