//! Whole objects, in each kind of bucket, and what clients have been promised of them.
//!
//! Each bucket has a few objects of two chunks, and a quota that they never fill. So nothing may be evicted, and an
//! object may be missing only once the hardware that held its copies is gone.

use std::time::Duration;

use headrace_proto::{Backing, Consistency, Head, Partition, Policy, placement::Map};

use super::{
    history::Violation,
    machine::{Machine, head_key, partition_of},
    world::{KEYS, TIMING, World},
};
use crate::Heads;

pub const CHUNK_BYTES: u64 = 1 << 30;
pub const CHUNKS: u32 = 2;
pub const SLOTS: usize = 4;
/// Counts as more losses than any object has copies.
pub const EVERY_COPY: usize = 1000;

pub struct Bucket {
    pub policy: Policy,
    pub keeps: bool,
}

pub const BUCKETS: [Bucket; 3] = [
    Bucket { policy: Policy { consistency: Consistency::Ordered, backing: Backing::Nowhere }, keeps: false },
    Bucket { policy: Policy { consistency: Consistency::Immutable, backing: Backing::Nowhere }, keeps: true },
    Bucket { policy: Policy { consistency: Consistency::Immutable, backing: Backing::Origin }, keeps: false },
];

/// Objects' keys follow those that have only heads, and are never used twice.
pub fn bucket_of(key: usize) -> usize {
    key % BUCKETS.len()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Chunk {
    pub key: usize,
    pub index: u32,
}

impl Chunk {
    pub fn all(key: usize) -> impl Iterator<Item = Self> {
        (0..CHUNKS).map(move |index| Self { key, index })
    }

    pub fn partition(self) -> Partition {
        partition_of(self.key + self.index as usize * (self.key / 5))
    }
}

/// An acknowledged put.
#[derive(Clone, Copy)]
pub struct Promise {
    pub head: Head,
    /// It holds from so many losses until so many, counted from the start.
    pub from_losses: usize,
    pub until_losses: usize,
    /// False for an immutable head that not every owner took, which readers need not find before it is handed over.
    pub is_with_owners: bool,
    /// By the map that its writer had.
    pub replicas: u8,
}

#[derive(Clone, Copy, Default)]
pub struct Slot {
    /// 0 for none.
    pub key: usize,
    pub promise: Option<Promise>,
}

#[derive(Default)]
pub struct Objects {
    pub slots: [[Slot; SLOTS]; BUCKETS.len()],
    pub quota_bytes: u64,
    /// Disks and members that are gone for good, and replicas that the operator has given up.
    pub losses: usize,
    /// When each map was made, and how many losses there were before it.
    given_up: Vec<(Duration, usize)>,
    pub violation: Option<Violation>,
    keys_used: usize,
}

impl Objects {
    pub fn new(most_replicas: u8) -> Self {
        // The nodes do not count at one instant, so they may see both an object and the one that took its slot.
        let most_chunks = (SLOTS as u64 + 1) * u64::from(CHUNKS) * u64::from(most_replicas) + 1;
        Self { quota_bytes: most_chunks * CHUNK_BYTES * 10 / 9, ..Self::default() }
    }

    pub fn give_up(&mut self, now: Duration, losses: usize) {
        self.given_up.push((now, self.losses));
        self.losses += losses;
    }

    /// Those that cannot cost a write that starts now. A member that was given up takes writes until it is fenced.
    pub fn past_losses(&self, now: Duration) -> usize {
        let recent = self.given_up.iter().find(|(at, _)| now < *at + TIMING.fence * 4 / 3);
        recent.map_or(self.losses, |(_, before)| *before)
    }

    pub fn is_in_use(&self, key: usize) -> bool {
        self.slots[bucket_of(key)].iter().any(|slot| slot.key == key)
    }

    /// What must still hold of the object.
    pub fn promise(&self, key: usize) -> Option<Promise> {
        let slot = self.slots[bucket_of(key)].iter().find(|slot| slot.key == key)?;
        slot.promise.filter(|promise| self.losses < promise.until_losses)
    }

    pub fn slot(&mut self, key: usize) -> &mut Slot {
        self.slots[bucket_of(key)].iter_mut().find(|slot| slot.key == key).expect("only its writer frees a slot")
    }
}

impl World {
    /// Gives a slot a new key. Its old object goes from every disk at once, as a sweep that knew all would have it.
    pub fn reuse_slot(&mut self, bucket: usize, slot: usize) -> usize {
        self.objects.keys_used += 1;
        let key = (KEYS + self.objects.keys_used) * BUCKETS.len() + bucket;
        let old = std::mem::replace(&mut self.objects.slots[bucket][slot], Slot { key, promise: None }).key;
        for disk in self.machines.iter_mut().map(|machine| &mut machine.disk).filter(|_| old != 0) {
            disk.heads.remove(&old);
            disk.holdings.heads.remove(&old);
            disk.holdings.chunks.retain(|chunk, _| chunk.key != old);
        }
        key
    }

    pub fn report(&mut self, violation: fn(usize, Duration) -> Violation, key: usize) {
        self.objects.violation.get_or_insert(violation(key, self.now));
    }

    /// Once the cluster is at rest under `map`, the owners must have each object, with its pin and its expiry.
    pub fn check_objects(&mut self, map: &Map) {
        for key in self.objects.slots.into_iter().flatten().map(|slot| slot.key) {
            let Some(Promise { head: promised, .. }) = self.objects.promise(key) else { continue };
            let policy = BUCKETS[bucket_of(key)].policy;
            let disks = |partition| {
                let owners = map.owners(partition).iter();
                owners.map(|owner| &self.machines[Machine::index_of(map.member(owner.member).id)].disk)
            };
            let heads = disks(partition_of(key)).filter_map(|disk| match policy.is_ordered() {
                true => disk.head(&head_key(key)),
                false => disk.holdings.heads.get(&key).copied(),
            });
            let mut parts = vec![Vec::from_iter(heads.map(|head| (head.pinned, head.expires_ms)))];
            for chunk in Chunk::all(key) {
                let copies = disks(chunk.partition()).filter_map(|disk| disk.holdings.chunks.get(&chunk));
                parts.push(copies.map(|held| (held.is_pinned, held.expires_ms)).collect());
            }
            if parts.iter().any(Vec::is_empty) {
                self.report(Violation::ObjectLost, key);
            } else if promised.pinned && parts.iter().flatten().any(|(is_pinned, _)| !is_pinned) {
                self.report(Violation::PinLost, key);
            } else if parts.iter().flatten().any(|(_, expires_ms)| *expires_ms != promised.expires_ms) {
                self.report(Violation::ExpiryLost, key);
            }
            self.tally.objects_kept += 1;
        }
    }
}
