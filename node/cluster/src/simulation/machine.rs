//! A simulated node: its disk, its clock, and the process that runs on it.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Bound,
    time::Duration,
};

use headrace_proto::{
    BucketId, Head, NodeId, Partition,
    placement::{Member, MemberState},
};

use super::{
    objects::BUCKETS,
    store::{Holdings, Quota},
    world::PARTITIONS,
};
use crate::{Access, DiskWrite, Engine, HeadKey, Heads, Page, Saved, Update};

/// Small enough that copies take several pages.
const PAGE_HEADS: usize = 2;

/// Keys are told apart by their bucket.
pub fn head_key(key: usize) -> HeadKey {
    HeadKey { bucket: BucketId(key as u64), key: Default::default() }
}

pub fn partition_of(key: usize) -> Partition {
    Partition((key % PARTITIONS) as u16)
}

/// Holds only what has been synced.
#[derive(Default)]
pub struct Disk {
    pub heads: BTreeMap<usize, Head>,
    pub holdings: Holdings,
    pub saved: Saved,
}

impl Disk {
    pub fn apply(&mut self, write: DiskWrite) {
        match write {
            DiskWrite::Head(Update { key, head: Some(head) }) => _ = self.heads.insert(key.bucket.0 as usize, head),
            DiskWrite::Head(Update { key, head: None }) => _ = self.heads.remove(&(key.bucket.0 as usize)),
            DiskWrite::DropHeads(partitions) => self.heads.retain(|key, _| !partitions.contains(&partition_of(*key))),
            DiskWrite::Map(map) => self.saved.map = Some(map),
            DiskWrite::Cleared(epoch) => self.saved.cleared = epoch,
        }
    }

    pub fn page(&self, partitions: &[Partition], after: Option<HeadKey>) -> Page {
        let start = after.map_or(Bound::Unbounded, |after| Bound::Excluded(after.bucket.0 as usize));
        let heads =
            self.heads.range((start, Bound::Unbounded)).map(|(&key, &head)| (partition_of(key), head_key(key), head));
        let heads: Vec<_> = heads.filter(|(partition, ..)| partitions.contains(partition)).take(PAGE_HEADS).collect();
        Page { next: heads.get(PAGE_HEADS - 1).map(|(_, key, _)| key.clone()), heads }
    }
}

impl Heads for Disk {
    fn head(&self, key: &HeadKey) -> Option<Head> {
        self.heads.get(&(key.bucket.0 as usize)).copied()
    }
}

pub struct Process {
    pub run: u64,
    pub engine: Engine,
    pub access: [Access; PARTITIONS],
    pub unsynced: VecDeque<DiskWrite>,
    pub is_syncing: bool,
    pub quotas: [Quota; BUCKETS.len()],
    /// Of the last answer from etcd.
    pub revision: u64,
    /// When a graceful stop gives up waiting.
    pub stop_by: Option<Duration>,
}

pub struct Machine {
    pub member: Member,
    pub disk: Disk,
    pub process: Option<Process>,
    /// Ticks of its clock per 100 true ones.
    pub clock_rate: u32,
    pub paused_until: Duration,
    pub slow_disk_until: Duration,
    /// Until when each other machine, and last etcd, does not hear from it.
    pub muted_until: Vec<Duration>,
    pub is_forgotten: bool,
    /// When etcd first lacked it, or it first said that it was stopping.
    pub first_missing_at: Option<Duration>,
}

impl Machine {
    pub fn new(index: usize, machines: usize, rng: &mut fastrand::Rng) -> Self {
        let member = Member {
            id: NodeId(u128::from(rng.u32(..)) << 8 | index as u128),
            incarnation: 0,
            name: String::new(),
            address: String::new(),
            zone: ["", "", "b"][rng.usize(..3)].into(),
            capacity_bytes: rng.u64(2..5),
            state: MemberState::Up,
        };
        Self {
            member,
            disk: Disk::default(),
            process: None,
            clock_rate: rng.u32(95..=105),
            paused_until: Duration::ZERO,
            slow_disk_until: Duration::ZERO,
            muted_until: vec![Duration::ZERO; machines + 1],
            is_forgotten: false,
            first_missing_at: None,
        }
    }

    pub fn index_of(node: NodeId) -> usize {
        node.0 as u8 as usize
    }

    pub fn clock(&self, now: Duration) -> Duration {
        Duration::from_nanos(now.as_nanos() as u64 * u64::from(self.clock_rate) / 100)
    }

    pub fn serves(&self, now: Duration, partition: Partition) -> bool {
        self.process.as_ref().is_some_and(|process| {
            process.access[partition.index()] != Access::Closed && self.clock(now) < process.engine.serve_until()
        })
    }
}
