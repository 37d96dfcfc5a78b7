//! Keeps a forked child away from its parent's verbs objects.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;

use rdma_mummy_sys::{IBV_FORK_DISABLED, ibv_fork_init, ibv_is_fork_initialized};

/// Before Linux 5.12, a fork made the parent's registered pages copy-on-write, so the NIC went on using the child's.
/// There libibverbs must keep them out of the child, and must be told before the first registration.
pub(super) fn protect_registered_memory() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: neither call takes an argument, and `Once` keeps them from racing each other.
        if unsafe { ibv_is_fork_initialized() == IBV_FORK_DISABLED && ibv_fork_init() != 0 } {
            tracing::warn!("RDMA memory is not protected from fork; set RDMAV_FORK_SAFE=1, or use Linux 5.12 or newer");
        }
    });
}

/// A verbs object that only the process that made it destroys. A child shares its parent's device descriptor, so
/// destroying the child's copy would destroy the parent's object.
pub(super) struct ProcessBound<T> {
    object: ManuallyDrop<T>,
    process: u32,
}

impl<T> ProcessBound<T> {
    pub(super) fn new(object: T) -> Self {
        Self { object: ManuallyDrop::new(object), process: std::process::id() }
    }
}

impl<T> Deref for ProcessBound<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.object
    }
}

impl<T> DerefMut for ProcessBound<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.object
    }
}

impl<T> Drop for ProcessBound<T> {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            return;
        }
        // SAFETY: this is the only place that takes the object, and `self` is not used afterwards.
        let object = unsafe { ManuallyDrop::take(&mut self.object) };
        // sideway panics when the device has been removed. The kernel has then destroyed the object already.
        let _ = catch_unwind(AssertUnwindSafe(|| drop(object)));
    }
}
