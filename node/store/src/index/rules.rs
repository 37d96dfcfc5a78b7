//! What each change does to heads and chunks: how they join, part, and take each other along.

use std::sync::atomic::Ordering::Relaxed;

use headrace_proto::{BucketId, ChunkId, Error, Head, Kind, Result, Version, check_key, check_size};

use super::batch::{Batch, Key, Slot};
use super::entry::{ChunkState, Entry, HOT_HEAT, MAX_FIELD, Place};
use super::{Change, HeadWrite, Retention, Written};
use crate::empties::EMPTY_OBJECT_BYTES;
use crate::space::{Limits, PINNED_PERCENT};
use crate::{error, record};

#[derive(Clone, Copy, PartialEq)]
pub enum Loss {
    Evicted,
    /// It was dead or expired when the reclaimer looked. If it has been revived since, it stays.
    Lapsed,
    /// A failed drive, or bytes that fail their checksum. Another replica still has the chunk.
    Damaged,
}

impl Batch<'_> {
    /// Whether anything changed.
    pub fn write_head(&mut self, write: &HeadWrite) -> Result<bool> {
        let key = self.key(write.bucket, &write.key);
        let present = self.get(Slot::head(key)).map(|entry| entry.head);
        let has = |version| present.is_some_and(|head| head.version == version);
        let is_served = present.is_some_and(|head| !head.is_expired(self.now_ms));
        let (result, may_skip_sync) = match write.change {
            Change::PutIfAbsent(head) if is_served => {
                if !has(head.version) && check_size(head.size).is_ok() {
                    self.adopt_one(key, self.chunk_slot(key, head.version, 0));
                    self.retire_chunks(key, &Entry::of_head(head));
                }
                (Ok(false), true)
            }
            Change::Put(head) | Change::PutIfAbsent(head) => {
                // If this put is lost the key is absent again, which is a miss and not stale.
                let may_skip_sync = present.is_none() && !self.ledger.has_unsynced_removal;
                (self.put(key, head).map(|()| true), may_skip_sync)
            }
            Change::Update(head) if has(head.version) => (self.update(key, head), false),
            Change::DeleteVersion(version) if has(version) => (Ok(self.remove_head(key)), false),
            Change::Update(_) | Change::DeleteVersion(_) => (Ok(false), false),
            Change::Delete => (Ok(self.remove_head(key) && is_served), false),
        };
        self.outcome.sync |= write.sync && !may_skip_sync;
        result
    }

    fn put(&mut self, key: Key, head: Head) -> Result<()> {
        check_key(key.name).and(check_size(head.size)).and(self.check_bucket(key.bucket))?;
        let loose = self.chunk_slot(key, head.version, 0);
        let is_new_version = self.head_of(key, head.version).is_none() && self.get(loose).is_none();
        let entry = match self.unstage(loose) {
            // The usual put, whose chunk need never have an entry of its own.
            Some(first) if is_new_version && first.chunk_len() == head.chunk_len(0) => {
                self.remove_head(key);
                Entry { head, ..self.admit(key, 0, first) }
            }
            staged => {
                self.adopt(key, staged);
                self.gather(key, head, loose)
            }
        };
        self.set(Slot::head(key), Some(entry));
        self.set_head(key, head);
        Ok(())
    }

    /// The entry for `head`, with the first chunk that it has already or finds `loose`. Any other head is removed.
    fn gather(&mut self, key: Key, head: Head, loose: Slot) -> Entry {
        let same = self.head_of(key, head.version).filter(|old| old.head.size == head.size);
        let entry = same.unwrap_or_else(|| {
            self.remove_head(key);
            Entry::of_head(head)
        });
        let Some(first) = self.get(loose).filter(|first| first.chunk_len() == head.chunk_len(0)) else { return entry };
        self.set(loose, None);
        Entry { head: entry.head, ..first }
    }

    fn update(&mut self, key: Key, new: Head) -> Result<bool> {
        let old = self.get(Slot::head(key)).expect("the caller found it").head;
        let head = Head { pinned: new.pinned, written_ms: new.written_ms, expires_ms: new.expires_ms, ..old };
        self.check_pin(key, &head)?;
        self.set_head(key, head);
        Ok(head != old)
    }

    /// Replaces the head with one of the same version, whose local chunks take its pin and expiry.
    fn set_head(&mut self, key: Key, head: Head) {
        let (written_ms, expires_ms) = (head.written_ms.min(MAX_FIELD), head.expires_ms.min(MAX_FIELD));
        let (slot, head) = (Slot::head(key), Head { written_ms, expires_ms, ..head });
        let state = if head.pinned { ChunkState::Pinned } else { ChunkState::Live };
        let entry = self.get(slot).expect("the caller found it");
        // A stand-in makes a read-through head of its own, which knows nothing of the pin on the owner's.
        let keeps_pins = head.is_read_through() && !head.pinned && !entry.head.pinned;
        let is_kept = |chunk: &Entry| keeps_pins && chunk.state == ChunkState::Pinned;
        self.set(slot, Some(Entry { head, state: if is_kept(&entry) { entry.state } else { state }, ..entry }));
        self.outcome.adds_empty_objects |= head.size == 0;
        for index in u32::from(entry.place.is_some())..head.chunk_count() {
            let slot = self.chunk_slot(key, head.version, index);
            if let Some(chunk) = self.get(slot).filter(|chunk| !is_kept(chunk)) {
                self.set(slot, Some(Entry { head: Head { expires_ms, ..chunk.head }, state, ..chunk }));
            }
        }
    }

    fn remove_head(&mut self, key: Key) -> bool {
        let Some(old) = self.get(Slot::head(key)) else { return false };
        self.set(Slot::head(key), None);
        self.retire_chunks(key, &old);
        true
    }

    /// A one-chunk object goes at once. A larger one's chunks stay, dead, for those who have it open.
    fn retire_chunks(&mut self, key: Key, old: &Entry) {
        for index in 0..old.head.chunk_count() {
            let slot = self.chunk_slot(key, old.head.version, index);
            let Some(chunk) = old.first_chunk().filter(|_| index == 0).or_else(|| self.get(slot)) else { continue };
            if old.head.chunk_count() > 1 {
                self.set(slot, Some(Entry { state: ChunkState::Dead, ..chunk }));
                continue;
            }
            if old.place.is_none() {
                self.set(slot, None);
            }
            self.outcome.removed.push(slot.tag);
        }
    }

    /// Removes a head and leaves its chunks as they are.
    pub fn detach_head(&mut self, bucket: BucketId, name: &str, is_unwanted: impl FnOnce(&Head) -> bool) {
        let key = self.key(bucket, name);
        let Some(old) = self.get(Slot::head(key)).filter(|entry| is_unwanted(&entry.head)) else { return };
        if let Some(chunk) = old.first_chunk() {
            self.set(self.chunk_slot(key, old.head.version, 0), Some(chunk));
        }
        self.set(Slot::head(key), None);
    }

    pub fn remove_head_if(&mut self, bucket: BucketId, name: &str, is_unwanted: impl FnOnce(&Head) -> bool) {
        let key = self.key(bucket, name);
        if self.get(Slot::head(key)).is_some_and(|entry| is_unwanted(&entry.head)) {
            self.remove_head(key);
        }
    }

    fn head_of(&self, key: Key, version: Version) -> Option<Entry> {
        self.get(Slot::head(key)).filter(|entry| entry.head.version == version)
    }

    fn find<'k>(&self, key: Key<'k>, version: Version, index: u32) -> Option<(Slot<'k>, Entry)> {
        if index == 0
            && let Some(entry) = self.get(Slot::head(key)).filter(|entry| entry.holds(version))
        {
            return Some((Slot::head(key), entry));
        }
        let slot = self.chunk_slot(key, version, index);
        Some((slot, self.get(slot)?))
    }

    /// Like `find`, for a chunk that may still be staged.
    fn chunk<'k>(&mut self, id: ChunkId<'k>) -> Option<(Slot<'k>, Entry)> {
        let key = self.key(id.bucket, id.key);
        self.adopt_one(key, self.chunk_slot(key, id.version, id.index));
        self.find(key, id.version, id.index)
    }

    /// Enters a chunk that was just written. One that exists keeps its place, and is wanted again.
    pub fn add_chunk(&mut self, chunk: Written) -> Result<()> {
        self.add(self.key(chunk.id.bucket, &chunk.id.key), chunk.id.index, chunk.entry)
    }

    fn add(&mut self, key: Key, index: u32, mut chunk: Entry) -> Result<()> {
        self.check_bucket(key.bucket)?;
        let version = chunk.head.version;
        let head = self.head_of(key, version).map(|entry| entry.head);
        let mut slot = self.chunk_slot(key, version, index);
        match self.find(key, version, index) {
            Some((_, present)) if present.is_live(self.now_ms) => return Ok(()),
            Some(present) => (slot, chunk) = present,
            None => chunk = self.admit(key, index, chunk),
        }
        match head {
            Some(head) if index == 0 && head.chunk_len(0) == chunk.chunk_len() && self.get(slot).is_none() => {
                (slot, chunk.head) = (Slot::head(key), head);
            }
            _ => chunk.head.expires_ms = head.map_or(0, |head| head.expires_ms),
        }
        let state = if head.is_some_and(|head| head.pinned) { ChunkState::Pinned } else { ChunkState::Live };
        self.set(slot, Some(Entry { state, ..chunk }));
        Ok(())
    }

    /// The entry of a chunk that is new to the index.
    fn admit(&mut self, key: Key, index: u32, chunk: Entry) -> Entry {
        self.note_place(key.chunk(chunk.head.version, index), chunk.place.expect("a chunk has a place"));
        Entry { heat: if self.ledger.ghosts.take(key.tag, index) { HOT_HEAT } else { 0 }, ..chunk }
    }

    /// Takes a chunk off the stage. The caller must enter it.
    fn unstage(&mut self, slot: Slot) -> Option<Entry> {
        let staged = self.index.staged.lock().get(&slot.tag).map(|chunk| chunk.entry);
        staged.filter(|_| self.outcome.unstaged.insert(slot.tag))
    }

    fn adopt(&mut self, key: Key, staged: Option<Entry>) {
        // Its writer has its answer. A removed bucket drops it.
        drop(staged.map(|entry| self.add(key, 0, entry)));
    }

    fn adopt_one(&mut self, key: Key, slot: Slot) {
        let staged = self.unstage(slot);
        self.adopt(key, staged);
    }

    /// Stops waiting for the heads of the staged chunks that `wanted` picks.
    pub fn adopt_staged(&mut self, wanted: impl Fn(&Written) -> bool) {
        let staged = self.index.staged.lock();
        let ids: Vec<_> = staged.values().filter(|chunk| wanted(chunk)).map(|chunk| chunk.id.clone()).collect();
        drop(staged);
        ids.iter().for_each(|id| _ = self.chunk(id.id()));
    }

    /// Whether the chunk is here.
    pub fn set_chunk_state(&mut self, id: ChunkId, state: ChunkState) -> Result<bool> {
        let Some((slot, entry)) = self.chunk(id) else { return Ok(false) };
        if state == ChunkState::Pinned {
            self.check_pin_room(slot.key.bucket, pin_cost(slot.key, &entry))?;
        }
        self.set(slot, Some(Entry { state, ..entry }));
        Ok(true)
    }

    /// Adds a pin and an expiry that were made elsewhere, whatever the limits here. Whether the chunk is here.
    pub fn retain_chunk(&mut self, id: ChunkId, retention: Retention) -> bool {
        let Some((slot, mut entry)) = self.chunk(id) else { return false };
        if retention.is_pinned && entry.state == ChunkState::Live {
            entry.state = ChunkState::Pinned;
        }
        // A chunk beside its head has that head's expiry.
        if retention.expires_ms != 0 && self.head_of(slot.key, id.version).is_none() {
            entry.head.expires_ms = retention.expires_ms.min(MAX_FIELD);
        }
        self.set(slot, Some(entry));
        true
    }

    /// Marks a chunk dead unless its head is here. That head would revive it.
    pub fn retire_if_headless(&mut self, id: ChunkId) {
        if let Some((slot, entry)) = self.chunk(id)
            && self.head_of(slot.key, id.version).is_none()
        {
            self.set(slot, Some(Entry { state: ChunkState::Dead, ..entry }));
        }
    }

    /// Points a chunk at its copy, unless it has gone or moved since it was copied.
    pub fn move_chunk(&mut self, id: ChunkId, from: Place, to: Place, heat: u8) {
        if let Some((slot, entry)) = self.chunk(id).filter(|(_, entry)| entry.place == Some(from)) {
            self.note_place(id, to);
            self.set(slot, Some(Entry { place: Some(to), heat, ..entry }));
        }
    }

    /// Removes a chunk and leaves its head. Whether it was here.
    pub fn remove_chunk(&mut self, id: ChunkId) -> bool {
        let Some((slot, entry)) = self.chunk(id) else { return false };
        self.set(slot, slot.is_head().then(|| Entry::of_head(entry.head)));
        self.outcome.removed.push(self.chunk_slot(slot.key, id.version, id.index).tag);
        true
    }

    /// Removes the chunk at `place`, and a head that can no longer be served without it.
    pub fn lose_chunk(&mut self, id: ChunkId, place: Place, loss: Loss) {
        let Some((slot, chunk)) = self.chunk(id).filter(|(_, entry)| entry.place == Some(place)) else { return };
        let is_live = chunk.is_live(self.now_ms);
        if is_live && (loss == Loss::Lapsed || loss == Loss::Evicted && chunk.state == ChunkState::Pinned) {
            return;
        }
        if is_live && loss == Loss::Evicted {
            self.index.counters.evicted_bytes.add(chunk.chunk_len() as u64);
            let chunks = self.ledger.chunks;
            self.ledger.ghosts.remember(slot.key.tag, id.index, chunks);
        }
        self.remove_chunk(id);
        let head = self.head_of(slot.key, id.version).map(|entry| entry.head);
        let is_whole_object =
            head.map_or(id.index == 0 && chunk.chunk_len() < headrace_proto::CHUNK_BYTES, |it| it.chunk_count() == 1);
        let is_only_copy = self.index.replicas.load(Relaxed) == 1;
        let head_goes = match is_whole_object {
            true => is_only_copy || loss != Loss::Damaged,
            // A dead chunk of a live version has moved to another node.
            false => is_only_copy && is_live && !head.is_some_and(|head| head.is_read_through()),
        };
        if head.is_some_and(|head| head_goes || head.is_expired(self.now_ms)) {
            self.remove_head(slot.key);
        }
        if is_live && !is_whole_object {
            self.outcome.lost.push(id.into());
        }
    }

    /// Refuses the bucket's heads and chunks from now on.
    pub fn close_bucket(&mut self, bucket: BucketId) {
        self.ledger.removed_buckets.insert(bucket);
        self.adopt_staged(|chunk| chunk.id.bucket == bucket);
    }

    fn check_bucket(&self, bucket: BucketId) -> Result<()> {
        if self.ledger.removed_buckets.contains(&bucket) { Err(error::bucket_removed()) } else { Ok(()) }
    }

    fn check_pin(&self, key: Key, head: &Head) -> Result<()> {
        if !head.pinned {
            return Ok(());
        }
        if head.size == 0 && self.get(Slot::head(key)).is_some_and(|entry| entry.state != ChunkState::Pinned) {
            return self.check_pin_room(key.bucket, EMPTY_OBJECT_BYTES);
        }
        let chunks = (0..head.chunk_count()).filter_map(|index| self.find(key, head.version, index));
        self.check_pin_room(key.bucket, chunks.map(|(_, chunk)| pin_cost(key, &chunk)).sum())
    }

    pub fn check_pin_room(&self, bucket: BucketId, bytes: u64) -> Result<()> {
        let Limits { capacity_bytes, room_bytes, .. } = self.index.space.limits(bucket);
        let [total_limit, bucket_limit] = [capacity_bytes, room_bytes].map(|bytes| bytes / 100 * PINNED_PERCENT);
        let mut in_bucket = self.ledger.usage.get(&bucket).map_or(0, |usage| usage.pinned_bytes);
        let mut in_total: u64 = self.ledger.usage.values().map(|usage| usage.pinned_bytes).sum();
        for (id, expired_bytes) in self.index.space.expired_pins(self.now_ms) {
            in_total -= expired_bytes;
            in_bucket -= if id == bucket { expired_bytes } else { 0 };
        }
        let limit = match bytes {
            1.. if in_total + bytes > total_limit => "a node's capacity",
            1.. if in_bucket + bytes > bucket_limit => "the bucket's quota",
            _ => return Ok(()),
        };
        let message = format!("pins may take at most {PINNED_PERCENT}% of {limit}; unpin something, or raise it");
        Err(Error::new(Kind::Full, message))
    }
}

fn pin_cost(key: Key, chunk: &Entry) -> u64 {
    if chunk.state == ChunkState::Pinned { 0 } else { record::footprint(chunk.chunk_len(), key.name.len()) as u64 }
}
