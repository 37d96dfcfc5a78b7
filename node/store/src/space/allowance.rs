//! How much of a bucket's evicted data may be carried forward instead, and which.

/// A bucket may copy one byte for every so many that it writes.
const WRITTEN_PER_CARRIED: u64 = 5;

#[derive(Clone, Copy, Default)]
pub struct Allowance {
    bytes: u64,
    /// One lap of the bucket's log earns this much, and no more is saved up.
    limit_bytes: u64,
}

impl Allowance {
    pub fn earn(&mut self, written_bytes: usize, used_bytes: u64) {
        self.limit_bytes = used_bytes / WRITTEN_PER_CARRIED;
        self.bytes = (self.bytes + written_bytes as u64 / WRITTEN_PER_CARRIED).min(self.limit_bytes);
    }

    pub fn spend(&mut self, bytes: u64) {
        self.bytes = self.bytes.saturating_sub(bytes);
    }

    /// Each time the allowance halves, a chunk needs one more read. So it goes to the hottest chunks, wherever in
    /// the log they lie.
    pub fn admits(&self, heat: u8, bytes: usize) -> bool {
        self.bytes >= bytes as u64 && self.bytes >= self.limit_bytes >> heat
    }
}
