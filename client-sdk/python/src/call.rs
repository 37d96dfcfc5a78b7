//! One SDK call, which Python waits for, or starts now and collects later.
//!
//! However a call ends, Python hears of it only once no transfer can reach the memory that it was lent.

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use headrace::Error;
use pyo3::{IntoPyObjectExt, exceptions::PyRuntimeError, prelude::*};
use rustix::{
    event::{EventfdFlags, eventfd},
    fd::{AsRawFd, OwnedFd},
};
use tokio::sync::oneshot;

use crate::{engine::Engine, export::Export, fork::ProcessLocal, loans::Loans, results::raise};

/// How often a waiting thread lets Python run its signal handlers.
const SIGNAL_CHECK_EVERY: Duration = Duration::from_millis(50);

/// A result that becomes a Python object once a thread has the GIL.
type Outcome = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

struct Finished {
    outcome: Outcome,
    /// Releasing these needs the GIL too.
    _exports: Vec<Export>,
}

struct Running {
    finished: Progress,
    /// Dropping this cancels the call.
    wanted: Option<oneshot::Sender<()>>,
    engine: Arc<Engine>,
}

enum Progress {
    Unstarted(BoxFuture<'static, Finished>),
    Started(oneshot::Receiver<Finished>),
}

#[pyclass(module = "headrace._native", generic)]
pub struct Call(Mutex<Option<ProcessLocal<Running>>>);

impl Call {
    pub fn new<T>(
        engine: Arc<Engine>,
        loans: Option<Loans>,
        call: impl Future<Output = headrace::Result<T>> + Send + 'static,
    ) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let (wanted, cancelled) = oneshot::channel();
        // Boxed once, so that the SDK's large futures are not copied into each wrapper.
        let call = AssertUnwindSafe(Box::pin(call)).catch_unwind();
        let finished = async move {
            let result = tokio::select! {
                biased;
                _ = cancelled => Err(Error::internal("the call was cancelled")),
                result = call => result.unwrap_or_else(|_| Err(Error::internal("the SDK panicked; see standard error"))),
            };
            // Dropping the SDK's future only asks its links to let go.
            let exports = match loans {
                Some(loans) => loans.returned().await,
                None => Vec::new(),
            };
            Finished { outcome: Box::new(|py| result.map_err(raise)?.into_py_any(py)), _exports: exports }
        };
        Self::from(Running { finished: Progress::Unstarted(Box::pin(finished)), wanted: Some(wanted), engine })
    }

    fn take(&mut self) -> Option<Running> {
        self.0.get_mut().expect("never locked").take()?.into_inner()
    }

    fn expect(&mut self) -> PyResult<Running> {
        self.take().ok_or_else(|| PyRuntimeError::new_err("this call has ended, or belongs to the parent process"))
    }
}

impl From<Running> for Call {
    fn from(running: Running) -> Self {
        Self(Mutex::new(Some(ProcessLocal::new(running))))
    }
}

#[pymethods]
impl Call {
    /// Runs the call to its end, without the GIL, and returns its result.
    fn wait(&mut self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let mut running = self.expect()?;
        if let Progress::Started(receiver) = &mut running.finished
            && let Ok(finished) = receiver.try_recv()
        {
            return (finished.outcome)(py);
        }
        loop {
            let Running { finished, engine, .. } = &mut running;
            let slice = async { tokio::time::timeout(SIGNAL_CHECK_EVERY, finished.end()).await };
            if let Ok(finished) = py.detach(|| engine.block_on(slice)) {
                return (finished.outcome)(py);
            }
            // A signal handler may fork.
            *self = running.into();
            py.check_signals().inspect_err(|_| self.cancel(py))?;
            running = self.expect()?;
        }
    }

    /// Runs the call in the background. `completions` gets `ticket` once `wait` would return at once.
    #[pyo3(signature = (completions = None, ticket = 0))]
    fn start(&mut self, completions: Option<PyRef<'_, Completions>>, ticket: u64) -> PyResult<()> {
        let mut running = self.expect()?;
        if let Progress::Unstarted(call) = running.finished {
            let ((sender, receiver), queue) =
                (oneshot::channel(), completions.map(|completions| completions.0.clone()));
            let job = call.map(move |finished| {
                drop(sender.send(finished));
                queue.inspect(|queue| queue.push(ticket));
            });
            running.engine.in_background(job).map_err(raise)?;
            running.finished = Progress::Started(receiver);
        }
        *self = running.into();
        Ok(())
    }

    /// Asks a started call to end early.
    fn interrupt(&mut self) -> PyResult<()> {
        *self = Running { wanted: None, ..self.expect()? }.into();
        Ok(())
    }

    /// Ends the call, and returns once nothing can touch its buffers any more.
    fn cancel(&mut self, py: Python<'_>) {
        if let Some(Running { mut finished, wanted, engine }) = self.take() {
            drop(wanted);
            py.detach(|| engine.block_on(finished.end()));
        }
    }
}

impl Progress {
    async fn end(&mut self) -> Finished {
        match self {
            Self::Unstarted(call) => call.await,
            Self::Started(receiver) => receiver.await.expect("the background thread finishes every job"),
        }
    }
}

/// The tickets of started calls that have ended, behind a descriptor that is readable while there are any.
#[pyclass(module = "headrace._native", frozen)]
pub struct Completions(Arc<Queue>);

struct Queue {
    tickets: Mutex<Vec<u64>>,
    event: OwnedFd,
}

impl Queue {
    fn push(&self, ticket: u64) {
        let mut tickets = self.tickets.lock().expect("no holder panics");
        tickets.push(ticket);
        let is_first = tickets.len() == 1;
        drop(tickets);
        if is_first {
            // It fails only if the counter overflows, and then the descriptor is readable anyway.
            let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
        }
    }
}

#[pymethods]
impl Completions {
    #[new]
    fn new() -> std::io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self(Arc::new(Queue { tickets: Mutex::default(), event })))
    }

    fn fileno(&self) -> i32 {
        self.0.event.as_raw_fd()
    }

    fn drain(&self) -> Vec<u64> {
        // It fails only if nothing has ended.
        let _ = rustix::io::read(&self.0.event, &mut [0; 8]);
        std::mem::take(&mut self.0.tickets.lock().expect("no holder panics"))
    }
}
