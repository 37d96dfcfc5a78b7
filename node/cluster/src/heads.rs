//! Head writes, as clients ask for them and as owners pass them on.

use std::sync::Arc;

use headrace_proto::{BucketId, Head, Partition, Version};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct HeadKey {
    pub bucket: BucketId,
    pub key: Arc<str>,
}

/// Sets a head, or with `None` removes it, whatever was there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Update {
    pub key: HeadKey,
    pub head: Option<Head>,
}

/// What a client asks of a partition's first owner.
#[derive(Clone, Debug)]
pub struct Write {
    pub partition: Partition,
    pub update: Update,
    pub condition: Condition,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Always,
    Absent,
    Version(Version),
}

impl Condition {
    pub fn allows(self, current: Option<&Head>) -> bool {
        match self {
            Self::Always => true,
            Self::Absent => current.is_none(),
            Self::Version(version) => current.is_some_and(|head| head.version == version),
        }
    }
}

/// How a [`Write`] ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Every owner has it. A failed condition changes nothing, nor does a delete of an absent key.
    Done { changed: bool },
    /// Not started: this node does not serve the partition now.
    NotServing,
    /// Not started: another owner, or the disk, is too far behind.
    Backlog,
    /// The partition changed hands while it was under way. It may still take effect.
    Unknown,
}

/// The heads that a node has synced.
pub trait Heads {
    /// Does not wait for I/O. An expired head counts as absent.
    fn head(&self, key: &HeadKey) -> Option<Head>;
}

/// A run of some partitions' heads, in an order that all nodes share.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Page {
    pub heads: Vec<(Partition, HeadKey, Head)>,
    /// What the next page comes after; `None` on the last page.
    pub next: Option<HeadKey>,
}
