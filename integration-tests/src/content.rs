//! Objects that prove which put wrote them.

use std::{ops::Range, sync::LazyLock};

use bytes::Bytes;
use headrace::Bucket;

const PAGE_BYTES: u64 = 4096;
/// Large allocations would stay in the heap, and hide what the SDK's memory does.
const PIECE_BYTES: usize = 64 << 10;
/// A prime, so that neighbouring pages and seeds start at different places in the noise.
const NOISE_STARTS: u64 = 65_521;

/// Pages are copied from here, which is quick even in an unoptimized build.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; (NOISE_STARTS + PAGE_BYTES) as usize];
    fastrand::Rng::with_seed(0).fill(&mut noise);
    noise
});

/// The bytes of one put. Each page starts with the seed, the length and its own number, so a mixed, moved or
/// cut object matches no content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Content {
    pub seed: u64,
    pub len: usize,
}

impl Content {
    /// The least that [`Self::identify`] needs.
    pub const MIN_IDENTIFIABLE_BYTES: usize = 16;

    pub fn new(seed: u64, len: usize) -> Self {
        Self { seed, len }
    }

    /// The content that `bytes` are, whole and undamaged.
    pub fn identify(bytes: &[u8]) -> Option<Self> {
        let content = Self::new(u64::from_le_bytes(*bytes.first_chunk()?), bytes.len());
        (bytes.len() >= Self::MIN_IDENTIFIABLE_BYTES && content.bytes() == bytes).then_some(content)
    }

    /// Whether the bytes of this range tell one content from all others.
    pub(crate) fn is_named_in(range: Range<usize>) -> bool {
        range.start.next_multiple_of(PAGE_BYTES as usize) + Self::MIN_IDENTIFIABLE_BYTES <= range.end
    }

    /// Whether a get of `range` from this content gives `bytes`.
    pub(crate) fn has_at(&self, range: Range<usize>, bytes: &[u8]) -> bool {
        range.end.min(self.len).checked_sub(range.start) == Some(bytes.len())
            && self.pieces(range).eq(bytes.chunks(PIECE_BYTES))
    }

    /// Writes all of it to `memory`.
    pub(crate) fn fill(&self, memory: &mut [u8]) {
        self.pieces(0..self.len).zip(memory.chunks_mut(PIECE_BYTES)).for_each(|(from, to)| to.copy_from_slice(&from));
    }

    /// As its head gives it.
    pub(crate) fn checksum(&self) -> u64 {
        let mut digest = crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc64Nvme);
        self.pieces(0..self.len).for_each(|piece| digest.update(&piece));
        digest.finalize()
    }

    fn pieces(&self, range: Range<usize>) -> impl Iterator<Item = Bytes> {
        let end = range.end.min(self.len);
        (range.start..end).step_by(PIECE_BYTES).map(move |at| self.range(at..end.min(at + PIECE_BYTES)))
    }

    pub fn bytes(&self) -> Bytes {
        self.range(0..self.len)
    }

    /// Part of it, cut off at its end.
    pub fn range(&self, range: Range<usize>) -> Bytes {
        let (start, end) = (range.start.min(self.len) as u64, range.end.min(self.len) as u64);
        let pages = start / PAGE_BYTES..end.div_ceil(PAGE_BYTES);
        let mut bytes = Vec::with_capacity(((pages.end - pages.start) * PAGE_BYTES) as usize);
        for page in pages {
            let stamp = [self.seed.to_le_bytes(), (self.len as u64).to_le_bytes(), page.to_le_bytes()];
            let stamp = stamp.as_flattened();
            let noise = (self.seed.wrapping_mul(7919).wrapping_add(page * 4099) % NOISE_STARTS) as usize;
            bytes.extend_from_slice(stamp);
            bytes.extend_from_slice(&NOISE[noise..][..PAGE_BYTES as usize - stamp.len()]);
        }
        let lead = (start % PAGE_BYTES) as usize;
        Bytes::from(bytes).slice(lead..lead + (end - start) as usize)
    }

    /// Stores it, which must succeed.
    pub async fn put(self, bucket: &Bucket, key: &str) -> Self {
        assert_eq!(bucket.put(key, self.bytes()).await, Ok(true), "put {self:?} as {key:?}");
        self
    }

    /// Checks that a get returns it.
    pub async fn expect_at(&self, bucket: &Bucket, key: &str) {
        match bucket.get(key).await {
            Ok(Some(bytes)) => self.check(&bytes),
            other => panic!("{key:?} should hold {self:?}, but a get gives {other:?}"),
        }
    }

    /// Checks that `bytes` are all of it.
    #[track_caller]
    pub fn check(&self, bytes: &[u8]) {
        self.check_range(0..self.len, bytes);
    }

    /// Checks that `bytes` are [`Self::range`].
    #[track_caller]
    pub fn check_range(&self, range: Range<usize>, bytes: &[u8]) {
        let expected = self.range(range.clone());
        assert_eq!(bytes.len(), expected.len(), "wrong length for {range:?} of {self:?}");
        if expected != bytes {
            let at = expected.iter().zip(bytes).take_while(|(right, found)| right == found).count();
            panic!("{range:?} of {self:?} is wrong from its byte {at}; it is {:?}", Self::identify(bytes));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_undamaged_content_is_identified() {
        let content = Content::new(7, 3 * 4096 + 5);
        let bytes = content.bytes();
        assert_eq!(Content::identify(&bytes), Some(content));
        assert_eq!(content.range(4090..usize::MAX), bytes[4090..]);

        let mixed = [&bytes[..8192], &Content::new(8, content.len).bytes()[8192..]].concat();
        let moved = [&bytes[..4096], &bytes[..4096], &bytes[8192..]].concat();
        let mut flipped = bytes.to_vec();
        flipped[5000] ^= 1;
        for wrong in [&mixed[..], &moved, &flipped, &bytes[..8192]] {
            assert_eq!(Content::identify(wrong), None);
            assert!(!content.has_at(100..usize::MAX, &wrong[100..]));
        }
        assert!(content.has_at(100..usize::MAX, &bytes[100..]) && content.has_at(100..200, &bytes[100..200]));
    }
}
