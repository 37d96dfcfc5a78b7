//! What workers need to know about each partition, readable without a lock.

use std::{
    sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst},
    time::Duration,
};

use headrace_cluster::{Access, oldest_route};
use headrace_proto::{Partition, placement::Map};
use parking_lot::RwLock;
use rustix::time::{ClockId, clock_gettime};

const OPEN: u32 = 1;
const SOLE: u32 = 2;
/// The higher bits count closings, so that a reader that was paused notices one.
const ONE_CLOSING: u32 = 4;

/// The time on a clock that keeps running while the machine sleeps.
pub fn now() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().expect("the clock is not negative")
}

pub struct Gate {
    states: Box<[AtomicU32]>,
    oldest_routes: Box<[AtomicU64]>,
    epoch: AtomicU64,
    serve_until_ns: AtomicU64,
    started: Duration,
    /// Held by a direct write from its check until it is in the store's queue.
    leaving_sole: RwLock<()>,
}

impl Default for Gate {
    fn default() -> Self {
        Self {
            states: Partition::all().map(|_| AtomicU32::new(0)).collect(),
            oldest_routes: Partition::all().map(|_| AtomicU64::new(0)).collect(),
            epoch: AtomicU64::new(0),
            serve_until_ns: AtomicU64::new(0),
            started: now(),
            leaving_sole: RwLock::default(),
        }
    }
}

impl Gate {
    pub fn is_confirmed(&self) -> bool {
        (now().as_nanos() as u64) < self.serve_until_ns.load(SeqCst)
    }

    /// How long the map has gone unconfirmed since its last confirmation ran out.
    pub fn fenced_for(&self) -> Duration {
        now().saturating_sub(Duration::from_nanos(self.serve_until_ns.load(SeqCst)).max(self.started))
    }

    pub fn epoch(&self) -> u64 {
        self.epoch.load(SeqCst)
    }

    /// The result of `read`, if the partition was served from before it until after it.
    pub fn while_open<T>(&self, partition: Partition, read: impl FnOnce() -> T) -> Option<T> {
        let state = || self.states[partition.index()].load(SeqCst) & !SOLE;
        let before = Some(state()).filter(|state| state & OPEN != 0)?;
        let result = read();
        (self.is_confirmed() && state() == before).then_some(result)
    }

    /// Fails with one of `partitions` that is not served.
    pub fn all_open(&self, mut partitions: impl Iterator<Item = Partition>) -> Result<(), Partition> {
        let is_confirmed = self.is_confirmed();
        partitions.find(|at| !is_confirmed || self.states[at.index()].load(SeqCst) & OPEN == 0).map_or(Ok(()), Err)
    }

    pub fn is_sole(&self, partition: Partition) -> bool {
        self.states[partition.index()].load(SeqCst) & SOLE != 0
    }

    /// Lets `enqueue` put `write` straight into the store's queue if the partition has no other owner.
    pub fn if_sole<W, T>(&self, partition: Partition, write: W, enqueue: impl FnOnce(W) -> T) -> Result<T, W> {
        let _unchanged = self.leaving_sole.read();
        if self.is_sole(partition) && self.is_confirmed() { Ok(enqueue(write)) } else { Err(write) }
    }

    pub fn oldest_route(&self, partition: Partition) -> u64 {
        self.oldest_routes[partition.index()].load(SeqCst)
    }

    pub fn set_map(&self, map: &Map, me: Option<u16>) {
        for (partition, since) in Partition::all().zip(&self.oldest_routes) {
            since.store(oldest_route(map, me, partition), SeqCst);
        }
        self.epoch.store(map.epoch, SeqCst);
    }

    pub fn set_access(&self, partition: Partition, access: Access) {
        let _no_direct_write = self.is_sole(partition).then(|| self.leaving_sole.write());
        let state = &self.states[partition.index()];
        let closings = state.load(SeqCst) & !(OPEN | SOLE);
        let next = match access {
            Access::Closed => closings.wrapping_add(ONE_CLOSING),
            Access::Ordered => closings | OPEN,
            Access::Sole => closings | OPEN | SOLE,
        };
        state.store(next, SeqCst);
    }

    pub fn set_serve_until(&self, until: Duration) {
        self.serve_until_ns.store(until.as_nanos() as u64, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_counts_only_if_the_partition_was_served_throughout() {
        let (gate, partition) = (Gate::default(), Partition(3));
        let set = |access| gate.set_access(partition, access);
        gate.set_serve_until(now() + Duration::from_secs(3600));
        assert_eq!(gate.while_open(partition, || set(Access::Ordered)), None);
        set(Access::Ordered);
        assert_eq!(gate.while_open(partition, || set(Access::Sole)), Some(()));
        assert_eq!(gate.while_open(partition, || [Access::Closed, Access::Sole].map(set)), None);
        assert_eq!(gate.if_sole(partition, (), |()| ()), Ok(()));
        assert_eq!(gate.while_open(partition, || gate.set_serve_until(now())), None);
        assert_eq!(gate.if_sole(partition, (), |()| ()), Err(()));
    }
}
