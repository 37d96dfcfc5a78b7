//! The periods that the rules depend on. Times are offsets on a clock that keeps running while a machine sleeps.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Every node of a cluster must use the same `fence`. The others may differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timing {
    /// How long a silent node stays registered in etcd.
    pub lease: Duration,
    /// How long a node serves heads after it asked whether its map is current.
    pub fence: Duration,
    /// How long an absent node keeps its place.
    pub grace: Duration,
}

impl Timing {
    /// How often the driver calls [`Engine::tick`](crate::Engine::tick).
    pub const TICK: Duration = Duration::from_millis(100);
    /// How long a message may go unanswered before it is sent again.
    pub(crate) const RETRY: Duration = Duration::from_millis(250);

    /// How often the driver asks etcd whether the map is current.
    pub fn confirm_period(&self) -> Duration {
        self.fence / 4
    }

    /// How long it takes until a node that can no longer confirm its map has surely stopped. The margin covers clocks
    /// that run at different rates.
    pub fn fence_with_margin(&self) -> Duration {
        self.fence + self.fence / 3
    }
}
