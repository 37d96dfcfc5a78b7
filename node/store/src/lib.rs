//! One node's storage: drives filled as logs of segments, the index that finds chunks and heads in them, and the
//! memory tier. It knows nothing of sessions, ownership or other nodes. `docs/storage.md` describes the design.
//!
//! Four kinds of thread meet here. Ring workers move payload (`read`, `write`). One committer makes every change
//! to the index (`index`). One reclaimer per drive frees segments (`reclaim`), as `space` decides. One trimmer evicts
//! the objects that lie in no segment (`empties`).

mod admin;
mod blocks;
mod config;
mod contents;
mod drive;
mod empties;
mod error;
mod fetch;
mod folder;
mod index;
mod open;
mod pack;
mod purge;
mod quotas;
mod read;
mod reclaim;
mod record;
mod scan;
mod segment;
mod space;
mod stats;
mod store;
mod tier;
mod write;

pub use blocks::{BlockSums, Blocks, Tier};
pub use config::{BucketPolicy, Config, Drives, Faults, Identity, Io, WhenFull};
pub use index::{Change, ChunkState, HeadWrite, Retention};
pub use quotas::{Limit, QuotaUsage};
pub use record::OwnedChunkId;
pub use scan::{ChunkPage, Holding, Listed, LocalChunk, Position, StoredHead};
pub use stats::{BucketUsage, DriveState, DriveStats, IoStats, Stats};
pub use store::Store;
pub use write::Incoming;

/// The stored formats, for the fuzzers.
#[doc(hidden)]
pub mod formats {
    pub use crate::drive::superblock;
    pub use crate::index::db;
    pub use crate::index::entry::{Entry, PackedEntry, Place, Tag};
    pub use crate::segment::SegmentId;

    pub mod record {
        pub use crate::record::{block_count, finish, footprint, locate};
    }
}
