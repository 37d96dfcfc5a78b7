//! The shape of an object: its head, its chunks and blocks, and the limits on them.

use std::{
    ops::Range,
    time::{SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};

use crate::{BucketId, Error, Partition, Result, Version};

/// The unit of checksums, and so the least that a read moves.
pub const BLOCK_BYTES: usize = 8 << 10;
/// The unit of storage and transfer.
pub const CHUNK_BYTES: usize = 4 << 20;
pub const BLOCKS_PER_CHUNK: u32 = (CHUNK_BYTES / BLOCK_BYTES) as u32;
/// How many chunks in a row share a partition.
pub const CHUNKS_PER_STRIPE: u32 = 4;
pub const MAX_KEY_BYTES: usize = 1024;
pub const MAX_OBJECT_BYTES: u64 = 1 << 40;
pub const MAX_CHUNKS: u32 = (MAX_OBJECT_BYTES / CHUNK_BYTES as u64) as u32;

const _: () = assert!(CHUNK_BYTES.is_multiple_of(BLOCK_BYTES));

/// An object's small mutable record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    pub version: Version,
    pub size: u64,
    /// CRC-64/NVME of the whole object, or 0 in a read-through bucket, where nobody has seen all of it.
    pub checksum: u64,
    /// Unix time of the put. In a read-through bucket it is the origin's time of change, or that of the last check if
    /// the bucket is immutable or has a revalidation period.
    pub written_ms: u64,
    /// Unix time from which the object is a miss; 0 for never.
    pub expires_ms: u64,
    pub pinned: bool,
}

impl Head {
    /// An empty object has no chunk.
    pub fn chunk_count(&self) -> u32 {
        self.size.div_ceil(CHUNK_BYTES as u64) as u32
    }

    /// The length of chunk `index`; 0 past the end.
    pub fn chunk_len(&self, index: u32) -> usize {
        self.size.saturating_sub(u64::from(index) * CHUNK_BYTES as u64).min(CHUNK_BYTES as u64) as usize
    }

    /// Whether an origin can send the object's chunks again.
    pub fn is_read_through(&self) -> bool {
        self.checksum == 0 && self.size > 0
    }

    pub fn is_expired(&self, now_ms: u64) -> bool {
        self.expires_ms != 0 && self.expires_ms <= now_ms
    }
}

/// The wall clock, as heads record it.
pub fn unix_ms() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_millis() as u64)
}

/// Names one immutable piece of one version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ChunkId<'a> {
    pub bucket: BucketId,
    pub key: &'a str,
    pub version: Version,
    pub index: u32,
}

impl ChunkId<'_> {
    pub fn partition(&self) -> Partition {
        Partition::of_chunk(self.bucket, self.key, self.index)
    }
}

/// The part of a byte range that lies in one chunk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    pub index: u32,
    /// Counted from the start of the chunk; never empty.
    pub bytes: Range<usize>,
}

impl Span {
    /// Cuts a range of an object at its chunk boundaries.
    pub fn cover(range: Range<u64>) -> impl Iterator<Item = Self> + Send {
        const CHUNK: u64 = CHUNK_BYTES as u64;
        let chunks = if range.is_empty() { 0..0 } else { range.start / CHUNK..range.end.div_ceil(CHUNK) };
        chunks.map(move |index| {
            let base = index * CHUNK;
            let bytes = range.start.saturating_sub(base) as usize..(range.end - base).min(CHUNK) as usize;
            Self { index: index as u32, bytes }
        })
    }

    /// The range as one span, unless it is empty or crosses a chunk boundary.
    pub fn only(range: Range<u64>) -> Option<Self> {
        let mut spans = Self::cover(range);
        spans.next().filter(|_| spans.next().is_none())
    }

    /// The whole blocks that must be read to verify these bytes.
    pub fn blocks(&self) -> Range<u32> {
        (self.bytes.start / BLOCK_BYTES) as u32..self.bytes.end.div_ceil(BLOCK_BYTES) as u32
    }

    /// The bytes of the chunk that those blocks hold.
    pub fn block_bytes(&self, head: &Head) -> Range<usize> {
        let blocks = self.blocks();
        blocks.start as usize * BLOCK_BYTES..head.chunk_len(self.index).min(blocks.end as usize * BLOCK_BYTES)
    }
}

pub fn check_key(key: &str) -> Result<()> {
    match key.len() {
        0 => Err(Error::invalid("the key is empty; name the object with 1 to 1,024 bytes of text")),
        1..=MAX_KEY_BYTES => Ok(()),
        len => Err(Error::invalid(format!("the key is {len} bytes long; shorten it to at most 1,024 bytes"))),
    }
}

pub fn check_size(size: u64) -> Result<()> {
    if size > MAX_OBJECT_BYTES {
        return Err(Error::invalid("the object is larger than 1 TiB; split it into several objects"));
    }
    Ok(())
}

/// Bucket names are safe in URLs, paths and metric labels.
pub fn check_bucket_name(name: &str) -> Result<()> {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    if name.len() <= 63 && name.starts_with(plain) && name.chars().all(|c| plain(c) || "-_.".contains(c)) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{:?} is not a bucket name; use 1 to 63 lower-case letters, digits, '-', '_' or '.', starting with a letter or digit",
        &name[..name.floor_char_boundary(80)]
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHUNK: u64 = CHUNK_BYTES as u64;

    #[test]
    fn spans_cut_at_chunk_boundaries() {
        let spans: Vec<_> = Span::cover(CHUNK - 1..2 * CHUNK + 1).map(|span| (span.index, span.blocks())).collect();
        assert_eq!(spans, [(0, 511..512), (1, 0..512), (2, 0..1)]);
        assert_eq!(Span::only(CHUNK..2 * CHUNK), Some(Span { index: 1, bytes: 0..CHUNK_BYTES }));
        assert_eq!(Span::only(CHUNK - 1..CHUNK + 1), None);
        assert_eq!(Span::only(5..5), None);
    }

    #[test]
    fn later_stripes_leave_the_key_partition() {
        let of = |index| Partition::of_chunk(BucketId(7), "model.bin", index);
        assert_eq!(of(3), Partition::of_key(BucketId(7), "model.bin"));
        assert_eq!(of(4), of(7));
        assert_ne!(of(3), of(4));
    }

    #[test]
    fn names_are_checked() {
        assert!(check_key(&"k".repeat(1024)).is_ok());
        assert!(check_key(&"é".repeat(513)).is_err());
        assert!(check_key("").is_err());
        assert!(check_bucket_name("kv").is_ok());
        for name in ["", "Models", "a/b", "..", "-a", &"é".repeat(64)] {
            assert!(check_bucket_name(name).is_err(), "{name}");
        }
    }
}
