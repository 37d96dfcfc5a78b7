//! A chunk as it lies in a segment: payload, then checksums, then the id that names it.
//!
//! Small records are packed end to end. Others start on a page and are padded to one, so their payload moves between
//! the drive and the arena without a copy.

use std::ops::Range;

use headrace_proto::checksum::{SUM_BYTES, sums_len};
use headrace_proto::{BLOCK_BYTES, BucketId, CHUNK_BYTES, ChunkId, MAX_KEY_BYTES, Version};
use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U16, U32, U64, U128};
use zerocopy::{Immutable, IntoBytes};

/// The alignment of every write and every buffer. Smaller writes make most drives read before they write.
pub const PAGE_BYTES: usize = 4096;
pub const MAX_PACKED_BYTES: usize = 64 << 10;
pub const MAX_FOOTPRINT_BYTES: usize = footprint(CHUNK_BYTES, MAX_KEY_BYTES);

/// Follows the checksums, and is followed by the key.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Trailer {
    bucket: U64,
    version: U128,
    index: U32,
    payload_bytes: U32,
    key_bytes: U16,
}

const _: () = assert!(size_of::<Trailer>() == 34 && BLOCK_BYTES.is_multiple_of(PAGE_BYTES));

pub const fn is_packed(len: usize) -> bool {
    len <= MAX_PACKED_BYTES
}

pub const fn block_count(len: usize) -> usize {
    len.div_ceil(BLOCK_BYTES)
}

/// The bytes of a segment that a chunk of `len` bytes takes.
pub const fn footprint(len: usize, key_bytes: usize) -> usize {
    let bytes = len + sums_len(len) + size_of::<Trailer>() + key_bytes;
    if is_packed(len) { bytes } else { bytes.next_multiple_of(PAGE_BYTES) }
}

/// Where some blocks' payload and checksums lie within the record of a chunk of `len` bytes.
pub fn locate(len: usize, blocks: &Range<usize>) -> (Range<usize>, Range<usize>) {
    let payload = (blocks.start * BLOCK_BYTES).min(len)..(blocks.end * BLOCK_BYTES).min(len);
    (payload, len + blocks.start * SUM_BYTES..len + blocks.end * SUM_BYTES)
}

/// Completes a record whose first `len` bytes are the payload.
pub fn finish(record: &mut [u8], len: usize, sums: &[u8], id: ChunkId) {
    let trailer = Trailer {
        bucket: id.bucket.0.into(),
        version: id.version.0.into(),
        index: id.index.into(),
        payload_bytes: (len as u32).into(),
        key_bytes: (id.key.len() as u16).into(),
    };
    let mut end = len;
    for part in [sums, trailer.as_bytes(), id.key.as_bytes()] {
        record[end..end + part.len()].copy_from_slice(part);
        end += part.len();
    }
    record[end..].fill(0);
}

/// The smallest range around `bytes` that starts and ends on a multiple of `alignment`.
pub fn aligned(bytes: &Range<usize>, alignment: usize) -> Range<usize> {
    bytes.start - bytes.start % alignment..bytes.end.next_multiple_of(alignment)
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct OwnedChunkId {
    pub bucket: BucketId,
    pub key: String,
    pub version: Version,
    pub index: u32,
}

impl OwnedChunkId {
    pub fn id(&self) -> ChunkId<'_> {
        ChunkId { bucket: self.bucket, key: &self.key, version: self.version, index: self.index }
    }
}

impl From<ChunkId<'_>> for OwnedChunkId {
    fn from(id: ChunkId) -> Self {
        Self { bucket: id.bucket, key: id.key.into(), version: id.version, index: id.index }
    }
}
