//! Threads for what one core cannot keep up with: verifying the chunks of a large read, and driving a node's further
//! connections. Small calls never come here, because handing one over costs as much as the call.

use std::{panic::resume_unwind, sync::OnceLock};

use tokio::{
    runtime::{Builder, Handle, Runtime, RuntimeFlavor},
    task::JoinError,
};
use tokio_util::task::AbortOnDropHandle;

use crate::telemetry::Span;

/// Enough to verify what a GPU's link or a 400 Gb/s NIC brings, on a host that runs a client for each GPU.
const MAX_THREADS: usize = 8;

/// A caller's multi-threaded runtime serves as it is. Beside any other, threads are started on first use.
#[derive(Default)]
pub(crate) struct Workers(OnceLock<Option<Threads>>);

struct Threads {
    runtime: Runtime,
    /// The runtime of the call that started them.
    caller: Handle,
}

impl Workers {
    /// Starts `work` on another thread, where there is one. Dropping the result cancels it, a moment later.
    pub fn run<F>(&self, work: F) -> impl Future<Output = F::Output> + use<F>
    where
        F: Future<Output: Send + 'static> + Send + 'static,
    {
        let task = AbortOnDropHandle::new(self.handle().spawn(Span::carry(work)));
        async {
            match task.await.map_err(JoinError::try_into_panic) {
                Ok(output) => output,
                Err(Ok(panic)) => resume_unwind(panic),
                // The caller's runtime is shutting down, and drops this future next.
                Err(Err(_)) => std::future::pending().await,
            }
        }
    }

    /// The runtime that small calls run on, even if this is one of the workers' threads.
    pub fn caller(&self) -> Handle {
        let current = Handle::current();
        match self.0.get() {
            Some(Some(threads)) if threads.runtime.handle().id() == current.id() => threads.caller.clone(),
            _ => current,
        }
    }

    fn handle(&self) -> Handle {
        let current = Handle::current();
        if current.runtime_flavor() == RuntimeFlavor::MultiThread {
            return current;
        }
        self.0.get_or_init(Threads::start).as_ref().map_or(current, |threads| threads.runtime.handle().clone())
    }
}

impl Threads {
    /// `None` where the caller's thread is better off alone, or no more threads can be had.
    fn start() -> Option<Self> {
        let spare_cores = std::thread::available_parallelism().ok()?.get() - 1;
        let count = spare_cores.min(MAX_THREADS);
        if count == 0 {
            return None;
        }
        // Tokio panics if it cannot start a thread.
        let build =
            || Builder::new_multi_thread().worker_threads(count).thread_name("headrace-worker").enable_all().build();
        let runtime = std::panic::catch_unwind(build).ok()?.ok()?;
        Some(Self { runtime, caller: Handle::current() })
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        // This may be one of its own threads, which cannot wait for itself.
        if let Some(Some(threads)) = self.0.take() {
            threads.runtime.shutdown_background();
        }
    }
}
