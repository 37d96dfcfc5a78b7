//! The bytes of the benchmark's objects: random, with a stamp in every page that names the object and the place.
//!
//! Checking stamps alone touches a sixty-fourth of the cache lines, yet finds any page that is missing, misplaced or
//! another object's. Damage within a page is left to the SDK's checksums and to the gets that are compared in full.

pub const PAGE_BYTES: usize = 4096;
const STAMP_BYTES: usize = 8;

pub struct Pattern {
    random: Vec<u8>,
}

impl Pattern {
    /// The same in every run, so that one can read what another has put.
    pub fn new(size: usize) -> Self {
        let mut random = vec![0; size];
        fastrand::Rng::with_seed(size as u64).fill(&mut random);
        Self { random }
    }

    pub fn size(&self) -> usize {
        self.random.len()
    }

    /// What a buffer must hold before [`Self::stamp`].
    pub fn unstamped(&self) -> &[u8] {
        &self.random
    }

    /// Turns unstamped bytes, or their first pages, into those of `object`.
    pub fn stamp(&self, buffer: &mut [u8], object: u64) {
        for (page, random) in buffer.chunks_mut(PAGE_BYTES).zip(self.random.chunks(PAGE_BYTES)) {
            page.iter_mut().zip(stamp(random, object)).for_each(|(byte, stamp)| *byte = stamp);
        }
    }

    /// Whether `bytes` are those of `object`. Spoils the stamps, so that a later get which writes nothing cannot pass.
    pub fn check(&self, bytes: &mut [u8], object: u64, in_full: bool) -> bool {
        let mut intact = bytes.len() == self.size();
        for (page, random) in bytes.chunks_mut(PAGE_BYTES).zip(self.random.chunks(PAGE_BYTES)) {
            let (found, rest) = page.split_at_mut(STAMP_BYTES.min(page.len()));
            intact &= !in_full || *rest == random[found.len()..];
            for (byte, stamp) in found.iter_mut().zip(stamp(random, object)) {
                intact &= std::mem::replace(byte, !stamp) == stamp;
            }
        }
        intact
    }
}

/// The page's own random bytes tell its place, and an odd factor keeps any two objects apart.
fn stamp(random: &[u8], object: u64) -> impl Iterator<Item = u8> {
    object.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes().into_iter().zip(random).map(|(mask, byte)| mask ^ byte)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn object(pattern: &Pattern, object: u64) -> Vec<u8> {
        let mut bytes = pattern.unstamped().to_vec();
        pattern.stamp(&mut bytes, object);
        bytes
    }

    #[test]
    fn the_right_bytes_pass_once() {
        for size in [1, 9, PAGE_BYTES, 2 * PAGE_BYTES + 3] {
            let pattern = Pattern::new(size);
            let mut bytes = object(&pattern, 7);
            assert!(pattern.check(&mut bytes, 7, true));
            assert!(!pattern.check(&mut bytes, 7, false), "a buffer that no get wrote to passed");
        }
    }

    #[test]
    fn wrong_bytes_fail() {
        let pattern = Pattern::new(3 * PAGE_BYTES);
        let damaged = |damage: fn(&mut Vec<u8>)| {
            let mut bytes = object(&pattern, 7);
            damage(&mut bytes);
            bytes
        };
        assert!(!pattern.check(&mut object(&pattern, 8), 7, false));
        assert!(!pattern.check(&mut damaged(|bytes| bytes.rotate_left(PAGE_BYTES)), 7, false));
        assert!(!pattern.check(&mut damaged(|bytes| bytes.truncate(PAGE_BYTES)), 7, false));
        assert!(!pattern.check(&mut damaged(|bytes| bytes[2 * PAGE_BYTES..].fill(0)), 7, false));
        assert!(!pattern.check(&mut damaged(|bytes| bytes[5000] ^= 1), 7, true));
    }
}
