//! When a thread that waits for the other side should poll instead of sleeping. Workers and clients share the rule.

use std::time::Duration;

/// Waking a sleeping core costs both sides tens of microseconds, so a thread polls while work keeps arriving this
/// closely.
const POLL_FOR: Duration = Duration::from_micros(150);

#[derive(Default)]
pub struct Polling {
    has_paid: bool,
}

impl Polling {
    /// Whether to look again after waiting for this long. If so, it first lets the other side have this very core.
    pub fn goes_on(&self, waited: Duration) -> bool {
        let goes_on = self.has_paid && waited < POLL_FOR;
        if goes_on {
            std::thread::yield_now();
        }
        goes_on
    }

    /// Work has arrived.
    pub fn arrived(&mut self, waited: Duration) {
        // A sleep includes the time to wake, which polling would have saved.
        self.has_paid = waited < POLL_FOR + POLL_FOR / 3;
    }
}
