//! What engines tell each other. Any message may be lost, late or repeated.

use std::time::Duration;

use headrace_proto::{NodeId, Partition};
use serde::{Deserialize, Serialize};

use crate::{HeadKey, Page, Update, quotas::Note};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub(crate) from: NodeId,
    pub(crate) knows: Knowledge,
    pub(crate) body: Body,
}

/// How up to date a node is. Every field only grows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Knowledge {
    pub epoch: u64,
    /// The newest map on its disk.
    pub stored: u64,
    /// The newest map that it knows to be settled.
    pub settled: u64,
    /// The version of its catalog of buckets and tokens.
    pub catalog: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Body {
    /// Asks for the receiver's [`Knowledge`].
    Ask(Question),
    Answer(Question),
    /// Tells a planner which partitions the sender has finished copying, each with the epoch at which it gained it.
    Copied(Vec<(Partition, u64)>),
    Quota(Note),
    /// From a stream's sender to its receiver.
    Forward(Forward),
    /// From a stream's receiver to its sender.
    Back(Back),
}

/// Means something only to the process that asked.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Question {
    pub run: u64,
    pub asked_at: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Forward {
    Open {
        attempt: u64,
    },
    /// Without entries, asks how far the receiver has come.
    Append {
        stream: u64,
        first: u64,
        entries: Vec<Entry>,
        acknowledged: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Back {
    Opened {
        attempt: u64,
        stream: u64,
    },
    /// The first `count` entries are dealt with: synced, except for those `refused`.
    Synced {
        stream: u64,
        count: u64,
        refused: Vec<u64>,
    },
    Resend {
        stream: u64,
        from: u64,
    },
    Unknown {
        stream: u64,
    },
}

/// One item on the ordered stream between two nodes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Entry {
    /// The sender's epoch. The receiver holds the entry back until it has that map too.
    pub epoch: u64,
    pub item: Item,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Item {
    /// The orderer's writes to this partition from `oldest_unfinished` on may not have reached every owner yet.
    Write { partition: Partition, orderer: Orderer, id: u64, oldest_unfinished: u64, update: Update },
    /// A newcomer asks the first owner for heads. One pass over the index serves all the partitions.
    Copy { partitions: Vec<Partition>, after: Option<HeadKey> },
    /// Covers those of the partitions that the sender serves, each given with its term.
    Page { terms: Vec<(Partition, u64)>, after: Option<HeadKey>, page: Page },
    /// Nobody serves the partition under a term before this one any more.
    Released { partition: Partition, term: u64 },
}

/// One process's time as a partition's first owner.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Orderer {
    pub term: u64,
    pub run: u64,
}

impl Entry {
    /// About the encoded size.
    pub(crate) fn size_bytes(&self) -> usize {
        const FIXED_BYTES: usize = 160;
        let of_key = |key: &HeadKey| FIXED_BYTES + key.key.len();
        match &self.item {
            Item::Write { update, .. } => of_key(&update.key),
            Item::Copy { partitions, .. } => size_of_val(&partitions[..]),
            Item::Page { terms, page, .. } => {
                size_of_val(&terms[..]) + page.heads.iter().map(|(_, key, _)| of_key(key)).sum::<usize>()
            }
            Item::Released { .. } => FIXED_BYTES,
        }
    }
}
