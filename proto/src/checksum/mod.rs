//! End-to-end checksums: one CRC-64/NVME per block, masked with the identity of that block.
//!
//! The mask makes the right bytes of the wrong key, version or position fail just as damaged bytes do.

#[cfg(target_arch = "x86_64")]
mod wide;

use std::sync::LazyLock;

use crc_fast::{CrcAlgorithm::Crc64Nvme, Digest, crc64_nvme};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{BLOCK_BYTES, ChunkId};

pub const SUM_BYTES: usize = size_of::<u64>();

/// How many bytes of sums go with `len` bytes of payload.
pub const fn sums_len(len: usize) -> usize {
    len.div_ceil(BLOCK_BYTES) * SUM_BYTES
}

/// The sums of a whole chunk, given in pieces.
pub fn sums<'a>(chunk: ChunkId, pieces: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    ObjectChecksum::default().add_chunk(chunk, pieces)
}

/// Whether `pieces` are exactly the blocks that `sums` describe, from `first_block` of `chunk` on.
#[must_use]
pub fn verify<'a>(chunk: ChunkId, first_block: u32, pieces: impl IntoIterator<Item = &'a [u8]>, sums: &[u8]) -> bool {
    let mut masks = masks(chunk, first_block);
    let (sums, odd_bytes) = sums.as_chunks::<SUM_BYTES>();
    let mut sums = sums.iter();
    let mut intact = odd_bytes.is_empty();
    each_block(pieces, |crc, _| intact &= sums.next() == Some(&(crc ^ masks()).to_le_bytes()));
    intact && sums.next().is_none()
}

/// Sums an object's chunks in order, and derives the CRC of the whole from those of its blocks.
#[derive(Default)]
pub struct ObjectChecksum(u64);

impl ObjectChecksum {
    /// Returns the chunk's sums.
    pub fn add_chunk<'a>(&mut self, chunk: ChunkId, pieces: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
        let mut masks = masks(chunk, 0);
        let mut sums = Vec::new();
        each_block(pieces, |crc, len| {
            sums.extend((crc ^ masks()).to_le_bytes());
            self.0 = crc ^ shift(self.0, len);
        });
        sums
    }

    pub fn value(&self) -> u64 {
        self.0
    }
}

/// What a CRC contributes to that of a message `len` bytes longer.
fn shift(crc: u64, len: usize) -> u64 {
    // The library's `checksum_combine` takes far longer than summing a block. The shift is linear, so
    // for whole blocks it is tabulated per byte of the CRC.
    static BY_BLOCK: LazyLock<[[u64; 256]; 8]> = LazyLock::new(|| {
        let bits: [u64; 64] = std::array::from_fn(|bit| over_zeros(1 << bit, BLOCK_BYTES));
        let entry = |byte: usize, value: usize| {
            (0..8).filter(|bit| value >> bit & 1 == 1).fold(0, |sum, bit| sum ^ bits[8 * byte + bit])
        };
        std::array::from_fn(|byte| std::array::from_fn(|value| entry(byte, value)))
    });
    match (crc, len) {
        (0, _) => 0,
        (_, BLOCK_BYTES) => crc.to_le_bytes().iter().zip(&*BY_BLOCK).fold(0, |sum, (&b, row)| sum ^ row[b as usize]),
        _ => over_zeros(crc, len),
    }
}

fn over_zeros(state: u64, len: usize) -> u64 {
    let mut digest = Digest::new_with_init_state(Crc64Nvme, state);
    digest.update(&[0; BLOCK_BYTES][..len]);
    digest.get_state()
}

/// Yields the mask of each block in turn.
fn masks(chunk: ChunkId, first_block: u32) -> impl FnMut() -> u64 {
    let key = xxh3_64_with_seed(chunk.key.as_bytes(), chunk.bucket.0);
    let identity = xxh3_64_with_seed(&chunk.version.0.to_le_bytes(), key);
    let mut position = u64::from(chunk.index) << 32 | u64::from(first_block);
    move || {
        position += 1;
        xxh3_64_with_seed(&position.to_le_bytes(), identity)
    }
}

fn crc(bytes: &[u8]) -> u64 {
    #[cfg(target_arch = "x86_64")]
    if let Some(crc) = wide::crc(bytes) {
        return crc;
    }
    crc64_nvme(bytes)
}

/// Calls `found` with the CRC and length of each block, wherever the pieces are cut.
fn each_block<'a>(pieces: impl IntoIterator<Item = &'a [u8]>, mut found: impl FnMut(u64, usize)) {
    let mut open: Option<Digest> = None;
    let mut pieces = pieces.into_iter().peekable();
    while let Some(mut piece) = pieces.next() {
        if let Some(digest) = &mut open {
            let wanted = BLOCK_BYTES - digest.get_amount() as usize;
            let (front, rest) = piece.split_at(wanted.min(piece.len()));
            digest.update(front);
            if front.len() < wanted {
                continue;
            }
            found(digest.finalize(), BLOCK_BYTES);
            (open, piece) = (None, rest);
        }
        let (blocks, rest) = piece.as_chunks::<BLOCK_BYTES>();
        blocks.iter().for_each(|block| found(crc(block), BLOCK_BYTES));
        match (rest.len(), pieces.peek()) {
            (0, _) => {}
            (len, None) => found(crc(rest), len),
            (_, Some(_)) => open.insert(Digest::new(Crc64Nvme)).update(rest),
        }
    }
    if let Some(digest) = open {
        found(digest.finalize(), digest.get_amount() as usize);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{BucketId, Version};

    const CHUNK: ChunkId = ChunkId { bucket: BucketId(1), key: "key", version: Version(2), index: 3 };

    fn noise(len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
        bytes
    }

    #[test]
    fn cuts_do_not_matter_and_the_object_checksum_is_the_plain_crc() {
        for len in [1, 100, BLOCK_BYTES - 1, BLOCK_BYTES, BLOCK_BYTES + 1, 5 * BLOCK_BYTES + 77] {
            let bytes = noise(len);
            for cut in [1, 1000, BLOCK_BYTES, 3 * BLOCK_BYTES - 1] {
                let mut object = ObjectChecksum::default();
                let sums = object.add_chunk(CHUNK, bytes.chunks(cut));
                assert!(verify(CHUNK, 0, [&bytes[..]], &sums));
                assert_eq!(object.value(), crc64_nvme(&bytes));
            }
        }
    }

    #[test]
    fn damage_truncation_and_the_wrong_identity_all_fail() {
        let mut bytes = noise(3 * BLOCK_BYTES);
        let sums = sums(CHUNK, [&bytes[..]]);
        assert!(verify(CHUNK, 1, [&bytes[BLOCK_BYTES..]], &sums[SUM_BYTES..]));
        assert!(!verify(CHUNK, 0, [&bytes[BLOCK_BYTES..]], &sums[SUM_BYTES..]));
        assert!(!verify(CHUNK, 0, [&bytes[..BLOCK_BYTES]], &sums));
        assert!(!verify(CHUNK, 0, [&bytes[..]], &sums[..SUM_BYTES]));
        for other in [
            ChunkId { bucket: BucketId(9), ..CHUNK },
            ChunkId { key: "kez", ..CHUNK },
            ChunkId { version: Version(9), ..CHUNK },
            ChunkId { index: 9, ..CHUNK },
        ] {
            assert!(!verify(other, 0, [&bytes[..]], &sums));
        }
        bytes[2 * BLOCK_BYTES] ^= 1;
        assert!(!verify(CHUNK, 0, [&bytes[..]], &sums));
    }
}
