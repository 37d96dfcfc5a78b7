//! Lends parts of one buffer, first come first served unless the queue stands still.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use offset_allocator::{Allocation, Allocator};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::Buffer;

/// The allocator sets aside about 32 bytes for each lease or gap that it may ever track. Past this many, a
/// pool is full.
const MAX_LEASES: usize = 1 << 20;
/// Once the oldest waiter has waited this long, every other lease goes to the newest. A crowd of stalled clients, each
/// of which holds its lease until it is reset, then slows later clients down but does not shut them out.
const BACKLOG: Duration = Duration::from_secs(1);

/// A fixed amount of memory. A lease is a [`Buffer`] that returns by itself when its last part is dropped.
/// It holds whatever its last user left in it.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    /// Never read or written as a whole: only through leases.
    memory: Buffer,
    len: usize,
    unit_bytes: usize,
    state: Mutex<State>,
}

struct State {
    allocator: Allocator,
    waiters: VecDeque<Waiter>,
    served_oldest_last: bool,
}

struct Waiter {
    len: usize,
    since: Instant,
    grant: oneshot::Sender<Buffer>,
}

pub(crate) struct Lease {
    pool: Pool,
    allocation: Allocation,
}

impl Pool {
    /// Leases start at multiples of `unit_bytes` from the start of `memory`.
    pub fn new(memory: Buffer, unit_bytes: usize) -> Self {
        let len = memory.len();
        let units = u32::try_from(len / unit_bytes).expect("a pool has fewer than 2^32 units");
        let allocator = Allocator::with_max_allocs(units, (units as usize + 3).min(MAX_LEASES) as u32);
        Self(Arc::new(Shared {
            memory,
            len,
            unit_bytes,
            state: Mutex::new(State { allocator, waiters: VecDeque::new(), served_oldest_last: false }),
        }))
    }

    /// Whether both are handles to the same pool.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub fn capacity_bytes(&self) -> usize {
        self.0.len
    }

    pub fn free_bytes(&self) -> usize {
        self.0.state.lock().allocator.storage_report().total_free_space as usize * self.0.unit_bytes
    }

    pub fn has_waiters(&self) -> bool {
        self.0.state.lock().waiters.iter().any(|waiter| !waiter.grant.is_closed())
    }

    /// `None` if there is no room, or if others are waiting.
    pub fn try_lease(&self, len: usize) -> Option<Buffer> {
        let mut state = self.0.state.lock();
        if state.waiters.is_empty() { self.allocate(&mut state.allocator, len) } else { None }
    }

    /// Waits for room.
    ///
    /// # Panics
    /// If even the empty pool has none. The allocator rounds a length up by as much as an eighth.
    pub async fn lease(&self, len: usize) -> Buffer {
        if let Some(buffer) = self.try_lease(len) {
            return buffer;
        }
        let needed = offset_allocator::ext::min_allocator_size(self.units(len)) as usize * self.0.unit_bytes;
        assert!(needed <= self.0.len, "a lease of {len} bytes can never fit a pool of {}", self.0.len);
        let (grant, receiver) = oneshot::channel();
        self.change(|state| state.waiters.push_back(Waiter { len, since: Instant::now(), grant }));
        receiver.await.expect("the pool outlives its waiters")
    }

    fn units(&self, len: usize) -> u32 {
        len.div_ceil(self.0.unit_bytes).clamp(1, 1 << 31) as u32
    }

    fn allocate(&self, allocator: &mut Allocator, len: usize) -> Option<Buffer> {
        let allocation = allocator.allocate(self.units(len))?;
        let offset = allocation.offset as usize * self.0.unit_bytes;
        // SAFETY: the allocator hands this range to nobody else until the lease frees it.
        Some(unsafe { Buffer::leased(Lease { pool: self.clone(), allocation }, offset, len) })
    }

    /// Applies `change`, then serves the waiters that now fit.
    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut granted = Vec::new();
        {
            let state = &mut *self.0.state.lock();
            change(state);
            while let Some(oldest) = state.waiters.front() {
                let newest_turn = state.served_oldest_last && oldest.since.elapsed() > BACKLOG;
                let next = if newest_turn { state.waiters.len() - 1 } else { 0 };
                if state.waiters[next].grant.is_closed() {
                    state.waiters.remove(next);
                    continue;
                }
                let Some(buffer) = self.allocate(&mut state.allocator, state.waiters[next].len) else { break };
                granted.push((state.waiters.remove(next).expect("just seen").grant, buffer));
                state.served_oldest_last = !newest_turn;
            }
        }
        // Outside the lock, because a waiter that has just left drops its lease here.
        granted.into_iter().for_each(|(waiter, buffer)| drop(waiter.send(buffer)));
    }
}

impl Lease {
    pub(crate) fn memory(&self) -> &Buffer {
        &self.pool.0.memory
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.pool.change(|state| state.allocator.free(self.allocation));
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn waiters_are_served_in_order_once_every_part_is_back() {
        let pool = Pool::new(vec![0; 8 * 512].into(), 512);
        let mut held = pool.try_lease(6 * 512).unwrap();
        let part = held.split_to(1);
        let mut left = Box::pin(pool.lease(8 * 512));
        let mut large = Box::pin(pool.lease(4 * 512));
        assert!((&mut left).now_or_never().is_none() && (&mut large).now_or_never().is_none());
        assert!(pool.try_lease(1).is_none(), "a small lease may not jump the queue");

        drop((left, held));
        assert!((&mut large).now_or_never().is_none());
        drop(part);
        assert_eq!(large.now_or_never().unwrap().len(), 4 * 512);
        assert_eq!(pool.free_bytes(), 8 * 512);
    }

    #[test]
    fn a_backlog_is_served_from_both_ends() {
        let pool = Pool::new(vec![0; 512].into(), 512);
        let mut held = pool.try_lease(512);
        let mut waiters: Vec<_> = (0..5).map(|_| Box::pin(pool.lease(512))).collect();
        assert!(waiters.iter_mut().all(|waiter| waiter.now_or_never().is_none()));
        pool.0.state.lock().waiters.iter_mut().for_each(|waiter| waiter.since -= 2 * BACKLOG);
        for next in [0, 4, 1, 3, 2] {
            drop(held.take().expect("the lease went to the expected waiter"));
            held = (&mut waiters[next]).now_or_never();
        }
    }
}
