//! Keeps a link on a worker thread from running far ahead of its callers' thread, where results would pile up.

use tokio::{runtime::Handle, task::JoinHandle};

/// A link is at most two such steps ahead.
const STEP_BYTES: usize = 2 << 20;

pub(super) struct Lead {
    callers: Handle,
    /// What the link had allocated when `echo` was sent.
    allocated_bytes: usize,
    /// An empty task, which the callers' runtime runs after the callers that were woken before it.
    echo: Option<JoinHandle<()>>,
}

impl Lead {
    /// `None` if the link runs beside its callers, and so takes turns with them.
    pub fn over(callers: Handle) -> Option<Self> {
        (callers.id() != Handle::current().id()).then_some(Self { callers, allocated_bytes: 0, echo: None })
    }

    /// `allocated_bytes` is all the memory that the link has taken for results. What goes into the callers' own buffers
    /// costs none, and never waits.
    pub async fn limit(&mut self, allocated_bytes: usize) {
        if allocated_bytes - self.allocated_bytes >= STEP_BYTES {
            self.allocated_bytes = allocated_bytes;
            if let Some(earlier) = self.echo.replace(self.callers.spawn(async {})) {
                // It fails if that runtime has stopped, and then has nobody to wait for.
                let _ = earlier.await;
            }
        }
    }
}
