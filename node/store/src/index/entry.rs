//! What the index knows about a key or a chunk, and its 64-byte form in memory.

use std::hash::Hasher;

use headrace_proto::{BucketId, ChunkId, Head, MAX_OBJECT_BYTES, Version};
use serde::{Deserialize, Serialize};
use siphasher::sip128::{Hasher128, SipHasher13};

use crate::segment::SegmentId;

/// Sizes and times take 48 bits in memory; later times become this one, in the year 10889.
pub const MAX_FIELD: u64 = (1 << 48) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ChunkState {
    Live,
    /// Still readable, but never carried forward.
    Dead,
    Pinned,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub segment: SegmentId,
    pub offset: u32,
}

/// A key's head, with its first chunk if that is here; or a chunk on its own, in which case `head` holds the chunk's
/// version, length and times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub head: Head,
    pub place: Option<Place>,
    pub state: ChunkState,
    /// How much the chunk was read lately. Lives in memory only.
    pub heat: u8,
}

impl Entry {
    pub fn of_head(head: Head) -> Self {
        Self { head, place: None, state: ChunkState::Live, heat: 0 }
    }

    pub fn of_chunk(version: Version, len: usize, place: Place, written_ms: u64) -> Self {
        Self { place: Some(place), ..Self::of_head(Head { version, size: len as u64, written_ms, ..Head::default() }) }
    }

    /// The entry that a head's first chunk has on its own.
    pub fn first_chunk(&self) -> Option<Self> {
        let head = Head { size: self.chunk_len() as u64, checksum: 0, pinned: false, ..self.head };
        self.place.map(|_| Self { head, ..*self })
    }

    pub fn chunk_len(&self) -> usize {
        self.head.chunk_len(0)
    }

    pub fn holds(&self, version: Version) -> bool {
        self.head.version == version && self.place.is_some()
    }

    /// Whether an object can be like this, and the entry is the same after packing.
    pub fn is_sound(&self) -> bool {
        self.head.size <= MAX_OBJECT_BYTES
            && self.head.written_ms.max(self.head.expires_ms) <= MAX_FIELD
            && self.place.is_none_or(|place| place.segment.0 != 0)
    }

    /// Whether the chunk is worth keeping.
    pub fn is_live(&self, now_ms: u64) -> bool {
        self.state != ChunkState::Dead && !self.head.is_expired(now_ms)
    }
}

/// Stands for a key or a chunk in memory: a shard, and 96 more bits of a keyed hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tag {
    pub shard: u16,
    pub bits: [u32; 3],
}

/// A chunk that was read twice may push others out of the memory tier, and be carried forward.
pub const HOT_HEAT: u8 = 2;

pub const SHARDS: usize = 1024;

/// Makes tags under a key that no other process knows, so that nobody can choose keys that collide.
pub struct Tagger(SipHasher13);

impl Tagger {
    pub fn random() -> Self {
        Self(SipHasher13::new_with_key(&Version::random().0.to_le_bytes()))
    }

    pub fn key(&self, bucket: BucketId, key: &str) -> Tag {
        let mut hasher = self.0;
        hasher.write_u64(bucket.0);
        hasher.write(key.as_bytes());
        Self::finish(hasher)
    }

    /// The first chunk shares its key's shard, so one lock shows it whether or not it has joined its head.
    pub fn chunk(&self, key: Tag, version: Version, index: u32) -> Tag {
        let mut hasher = self.0;
        hasher.write_u64(u64::from(key.bits[0]) << 32 | u64::from(key.bits[1]));
        hasher.write_u64(u64::from(key.bits[2]) << 32 | u64::from(index));
        hasher.write_u128(version.0);
        // No key ends in this byte, which UTF-8 forbids.
        hasher.write_u8(0xff);
        let tag = Self::finish(hasher);
        if index == 0 { Tag { shard: key.shard, ..tag } } else { tag }
    }

    pub fn tags(&self, id: ChunkId) -> ChunkTags {
        let key = self.key(id.bucket, id.key);
        ChunkTags { own: self.chunk(key, id.version, id.index), head: (id.index == 0).then_some((key, id.version)) }
    }

    fn finish(hasher: SipHasher13) -> Tag {
        let hash = hasher.finish128();
        let bits = [hash.h1 as u32, (hash.h1 >> 32) as u32, hash.h2 as u32];
        Tag { shard: (hash.h2 >> 32) as u16 % SHARDS as u16, bits }
    }
}

/// The entries in which a chunk may be found.
#[derive(Clone, Copy)]
pub struct ChunkTags {
    pub own: Tag,
    pub head: Option<(Tag, Version)>,
}

#[derive(Clone, Copy)]
pub struct PackedEntry {
    version: u128,
    checksum: u64,
    pub tag: [u32; 3],
    /// Zero without a place.
    segment: u32,
    offset: u32,
    size: U48,
    written_ms: U48,
    expires_ms: U48,
    /// The head's pin and the chunk's state, which must share a byte.
    flags: u8,
    pub heat: u8,
}

const _: () = assert!(size_of::<PackedEntry>() == 64);

const HEAD_PINNED: u8 = 4;

#[derive(Clone, Copy)]
struct U48([u16; 3]);

impl U48 {
    fn new(value: u64) -> Self {
        Self([value as u16, (value >> 16) as u16, (value >> 32) as u16])
    }

    fn get(self) -> u64 {
        u64::from(self.0[0]) | u64::from(self.0[1]) << 16 | u64::from(self.0[2]) << 32
    }
}

impl PackedEntry {
    pub fn new(tag: Tag, entry: &Entry) -> Self {
        Self {
            version: entry.head.version.0,
            checksum: entry.head.checksum,
            tag: tag.bits,
            segment: entry.place.map_or(0, |place| place.segment.0),
            offset: entry.place.map_or(0, |place| place.offset),
            size: U48::new(entry.head.size),
            written_ms: U48::new(entry.head.written_ms),
            expires_ms: U48::new(entry.head.expires_ms),
            flags: entry.state as u8 | if entry.head.pinned { HEAD_PINNED } else { 0 },
            heat: entry.heat,
        }
    }

    pub fn unpack(&self) -> Entry {
        Entry {
            head: Head {
                version: Version(self.version),
                size: self.size.get(),
                checksum: self.checksum,
                written_ms: self.written_ms.get(),
                expires_ms: self.expires_ms.get(),
                pinned: self.flags & HEAD_PINNED != 0,
            },
            place: (self.segment != 0).then_some(Place { segment: SegmentId(self.segment), offset: self.offset }),
            state: [ChunkState::Live, ChunkState::Dead, ChunkState::Pinned][usize::from(self.flags & !HEAD_PINNED)],
            heat: self.heat,
        }
    }
}
