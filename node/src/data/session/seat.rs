//! How many sessions a node takes, how many requests each may have in flight, and how long it may stall.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use headrace_proto::{Error, Result, connection::WINDOW};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::node::Node;

/// The most sessions at once, counting connections that have not shown a ticket yet.
const MAX_SESSIONS: usize = 16_384;
/// A session that holds memory and moves no byte for this long is reset. Others' need shortens it.
pub const STALL: Duration = Duration::from_secs(15);
const STALL_UNDER_PRESSURE: Duration = Duration::from_secs(2);
/// How long a client gets to read the goodbye. Closing with its bytes unread would reset the stream under it.
pub const LINGER: Duration = Duration::from_secs(1);

/// Counts towards the node's sessions until it is dropped.
pub struct Seat(pub Arc<Node>);

impl Seat {
    pub fn take(node: Arc<Node>) -> Result<Self> {
        let taken = node.sessions.fetch_add(1, Relaxed);
        let full = "it has 16,384 sessions, which is its limit; close idle clients, or lower their HEADRACE_FLOWS";
        // Made in either case, because dropping it gives the count back.
        let seat = Self(node);
        if taken < MAX_SESSIONS { Ok(seat) } else { Err(Error::unavailable(full)) }
    }

    /// How long a transfer may make no progress.
    pub fn stall_limit(&self) -> Duration {
        if self.0.store.transfer_pool().has_waiters() { STALL_UNDER_PRESSURE } else { STALL }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.sessions.fetch_sub(1, Relaxed);
    }
}

/// Part of a session's window or of its share of memory. The transport holds it until the reply has left.
pub type Permit = OwnedSemaphorePermit;

/// The requests that one connection may have in flight.
pub struct Window(Arc<Semaphore>);

impl Window {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(WINDOW)))
    }

    /// Waits only if the client sends more than it has credit for.
    pub async fn enter(&self) -> Permit {
        take(&self.0, 1).await
    }

    pub fn try_enter(&self) -> Option<Permit> {
        self.0.clone().try_acquire_owned().ok()
    }

    pub fn is_idle(&self) -> bool {
        self.0.available_permits() == WINDOW
    }

    pub async fn idle(&self) {
        drop(take(&self.0, WINDOW).await);
    }
}

async fn take(semaphore: &Arc<Semaphore>, count: usize) -> Permit {
    semaphore.clone().acquire_many_owned(count as u32).await.expect("the semaphore is never closed")
}
