//! What a read returns.

use std::ops::{Deref, Range};

use bytes::Bytes;
use headrace_proto::checksum::SUM_BYTES;
use headrace_proto::frame::Sums;

use crate::record;

/// Where a read found its blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tier {
    Memory,
    #[default]
    Drive,
    /// For callers that fill the store while they answer.
    Origin,
}

/// Consecutive blocks of a chunk, with their checksums.
#[derive(Clone, Debug, Default)]
pub struct Blocks {
    /// Contiguous, in the arena.
    pub data: Bytes,
    pub sums: BlockSums,
    /// Whether `data` stays in the memory tier for now, so that a client may pull it by address.
    pub resident: bool,
    /// How many bytes come before `data`, and went straight to the target of [`crate::Store::read_into`].
    pub placed: usize,
    pub tier: Tier,
}

impl Blocks {
    /// Some blocks of a whole chunk.
    pub fn slice(&self, blocks: &Range<usize>) -> Self {
        let (payload, _) = record::locate(self.data.len(), blocks);
        let sums = self.sums.slice(blocks.start * SUM_BYTES..blocks.end * SUM_BYTES);
        Self { data: self.data.slice(payload), sums, ..*self }
    }
}

#[derive(Clone, Debug)]
pub enum BlockSums {
    /// Those of a small chunk, which in the arena would cost each get a cache miss.
    Inline(Sums),
    /// On the heap, those of a large memory tier would take more than the node may use beside it.
    Beside(Bytes),
}

impl BlockSums {
    pub fn within(record: &Bytes, range: Range<usize>) -> Self {
        match range.len() <= Sums::inline_size() {
            true => Self::Inline(Sums::from(&record[range])),
            false => Self::Beside(record.slice(range)),
        }
    }

    fn slice(&self, range: Range<usize>) -> Self {
        match self {
            Self::Inline(sums) => Self::Inline(Sums::from(&sums[range])),
            Self::Beside(sums) => Self::within(sums, range),
        }
    }
}

impl Default for BlockSums {
    fn default() -> Self {
        Self::Inline(Sums::new())
    }
}

impl Deref for BlockSums {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Inline(sums) => sums,
            Self::Beside(sums) => sums,
        }
    }
}
