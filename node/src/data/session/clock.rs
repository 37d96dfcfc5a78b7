//! A coarse clock for one session's requests, because a timer for each would cost more than a small get.

use std::{cell::Cell, time::Instant};

use tokio::sync::Notify;

#[derive(Default)]
pub struct Clock {
    ticks: Notify,
    has_stopped: Cell<bool>,
}

impl Clock {
    /// The transport calls this at each heartbeat, for as long as it owes replies.
    pub fn tick(&self) {
        self.ticks.notify_waiters();
    }

    /// Ends every wait, also later ones.
    pub fn stop(&self) {
        self.has_stopped.set(true);
        self.ticks.notify_waiters();
    }

    /// Ends at the first tick at which `is_due`.
    pub async fn until(&self, is_due: impl Fn(Instant) -> bool) {
        while !self.has_stopped.get() {
            self.ticks.notified().await;
            if is_due(Instant::now()) {
                return;
            }
        }
    }
}
