//! What the node tells the store.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use headrace_proto::{BucketId, ClusterId, NodeId};
use serde::{Deserialize, Serialize};

#[derive(Clone)]
pub struct Config {
    pub data_dir: PathBuf,
    pub drives: Drives,
    /// Taken only if neither the data folder nor any drive has an identity yet.
    pub identity: Identity,
    /// Decides whether a head outlives a lost chunk, until [`Store::set_replicas`](crate::Store::set_replicas).
    pub replicas: u8,
    /// How many threads will read and write, which sets how much each drive is given at a time.
    pub workers: usize,
    pub faults: Option<Arc<dyn Faults>>,
}

impl Config {
    pub fn new(data_dir: impl Into<PathBuf>, drives: Drives, identity: Identity) -> Self {
        Self { data_dir: data_dir.into(), drives, identity, replicas: 1, workers: 1, faults: None }
    }
}

#[derive(Clone, Debug)]
pub enum Drives {
    /// One file in the data folder, which the store creates.
    File { capacity_bytes: u64 },
    /// Raw devices or existing files, each used whole.
    Paths(Vec<PathBuf>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub cluster: ClusterId,
    pub node: NodeId,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct BucketPolicy {
    pub id: BucketId,
    /// The most live bytes, in the whole cluster.
    pub quota_bytes: Option<u64>,
    /// This node's part of the cluster, from 0 to 1. With one, the store waits for [limits](crate::Store::set_limits)
    /// before it evicts for a quota.
    pub share: Option<f64>,
    pub when_full: WhenFull,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WhenFull {
    #[default]
    Evict,
    /// A write that would evict the bucket's own objects fails with [`Kind::Full`](headrace_proto::Kind::Full).
    Keep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Io {
    Read,
    Write,
}

/// Lets a test make drives and the index misbehave. Each method runs just before the real operation.
pub trait Faults: Send + Sync {
    /// How many of `len` bytes the drive at `path` moves, in whole pages, or the error that it gives.
    fn drive(&self, path: &Path, io: Io, len: usize) -> io::Result<usize>;

    /// A transfer does not begin while this holds.
    fn stalls(&self, path: &Path) -> bool;

    fn index_write(&self, sync: bool) -> io::Result<()>;
}
