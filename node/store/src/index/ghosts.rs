//! Remembers roughly which chunks were evicted lately. One that is written again was evicted too early.

use super::entry::Tag;

/// 8 MiB in all.
const MAX_SLOTS: usize = 1 << 22;

/// A fingerprint for each slot, which the next eviction to hash there replaces.
#[derive(Default)]
pub struct Ghosts(Vec<u16>);

impl Ghosts {
    /// The memory reaches back about twice as many evictions as there are `chunks`.
    pub fn remember(&mut self, key: Tag, index: u32, chunks: u64) {
        let slots = (2 * chunks as usize).clamp(1, MAX_SLOTS);
        if !(slots / 2..slots * 2).contains(&self.0.len()) || self.0.is_empty() {
            self.0 = vec![0; slots];
        }
        if let Some((slot, fingerprint)) = self.slot(key, index) {
            *slot = fingerprint;
        }
    }

    pub fn take(&mut self, key: Tag, index: u32) -> bool {
        self.slot(key, index).is_some_and(|(slot, fingerprint)| *slot == fingerprint && std::mem::take(slot) != 0)
    }

    /// By key and not by version, which a new put changes.
    fn slot(&mut self, key: Tag, index: u32) -> Option<(&mut u16, u16)> {
        let position = (key.bits[0].wrapping_add(index) as usize).checked_rem(self.0.len())?;
        Some((&mut self.0[position], (key.bits[1] ^ index) as u16 | 1))
    }
}
