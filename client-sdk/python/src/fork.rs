//! Keeps a forked child away from what its parent's runtime, threads and connections own.
#![allow(unsafe_code)]

use std::sync::{
    Once,
    atomic::{AtomicU64, Ordering::Relaxed},
};

/// How many forks lie between the first process and this one. Unlike a process id, it costs no system call.
static FORKS: AtomicU64 = AtomicU64::new(0);

/// A value that a forked child can neither reach nor drop.
///
/// The child shares its parent's sockets, epoll set and queue pairs, so dropping them would disturb the parent. And
/// their locks may be held by threads that the child does not have.
pub struct ProcessLocal<T> {
    value: Option<T>,
    forks: u64,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        extern "C" fn count() {
            FORKS.fetch_add(1, Relaxed);
        }
        static WATCHING: Once = Once::new();
        // Python's own hook is too late: it first drops everything that the other threads held.
        // SAFETY: the handler only changes an atomic, and Python never unloads an extension.
        WATCHING.call_once(|| assert_eq!(unsafe { libc::pthread_atfork(None, None, Some(count)) }, 0));
        Self { value: Some(value), forks: FORKS.load(Relaxed) }
    }

    pub fn get(&self) -> Option<&T> {
        self.value.as_ref().filter(|_| self.forks == FORKS.load(Relaxed))
    }

    pub fn into_inner(mut self) -> Option<T> {
        self.get()?;
        self.value.take()
    }

    /// The value, also in a child, for a use that takes no lock and touches no descriptor.
    pub fn inherited(&self) -> &T {
        self.value.as_ref().expect("only taken by value")
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.get().is_none() {
            std::mem::forget(self.value.take());
        }
    }
}
