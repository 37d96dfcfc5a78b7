//! One SDK call, which Python waits for, or starts now and collects later.
//!
//! However a call ends, Python hears of it only once no transfer can reach the memory that it was lent.

use std::{
    panic::AssertUnwindSafe,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use headrace::Error;
use pyo3::{IntoPyObjectExt, exceptions::PyRuntimeError, prelude::*};
use rustix::{
    event::{EventfdFlags, eventfd},
    fd::{AsRawFd, OwnedFd},
};
use tokio::sync::oneshot;

use crate::{
    engine::Engine,
    fork::ProcessLocal,
    loans::{Held, Loans},
    results::{invalid, raise},
};

/// How often a waiting thread lets Python run its signal handlers.
const SIGNAL_CHECK_EVERY: Duration = Duration::from_millis(50);
/// About the longest that starting a call holds up its thread.
const QUICK: Duration = Duration::from_millis(1);

/// A result that becomes a Python object once a thread has the GIL.
type Outcome = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

struct Finished {
    outcome: Outcome,
    /// Releasing these needs the GIL too.
    _held: Vec<Held>,
}

struct Running {
    finished: Progress,
    /// Dropping these cancels the call.
    wanted: Vec<oneshot::Sender<()>>,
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
            let held = match loans {
                Some(loans) => loans.returned().await,
                None => Vec::new(),
            };
            Finished { outcome: Box::new(|py| result.map_err(raise)?.into_py_any(py)), _held: held }
        };
        Self::from(Running { finished: Progress::Unstarted(Box::pin(finished)), wanted: vec![wanted], engine })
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

    /// One call that runs these at once. Its result has each one's result or exception.
    #[staticmethod]
    fn together(calls: Vec<PyRefMut<'_, Self>>) -> PyResult<Self> {
        let running = calls.into_iter().map(|mut call| call.expect()).collect::<PyResult<Vec<_>>>()?;
        let engine = running.first().ok_or_else(|| invalid("there are no calls"))?.engine.clone();
        let (wanted, ends): (Vec<_>, Vec<_>) = running
            .into_iter()
            .map(|Running { mut finished, wanted, .. }| (wanted, async move { finished.end().await }))
            .unzip();
        let finished = join_all(ends).map(|all| {
            let outcome = |py: Python<'_>| {
                let result = |Finished { outcome, _held }| outcome(py).or_else(|error| error.into_py_any(py));
                all.into_iter().map(result).collect::<PyResult<Vec<_>>>()?.into_py_any(py)
            };
            Finished { outcome: Box::new(outcome), _held: Vec::new() }
        });
        let wanted = wanted.into_iter().flatten().collect();
        Ok(Self::from(Running { finished: Progress::Unstarted(Box::pin(finished)), wanted, engine }))
    }

    /// Runs the call in the background. `completions` gets `ticket` once `wait` would return at once.
    ///
    /// If it is the caller's only one and the last was quick, this thread first runs it for a moment, because handing
    /// it to another thread and back would take as long as the call itself.
    #[pyo3(signature = (completions = None, ticket = 0, is_alone = false))]
    fn start(
        &mut self,
        py: Python<'_>,
        completions: Option<PyRef<'_, Completions>>,
        ticket: u64,
        is_alone: bool,
    ) -> PyResult<()> {
        let mut running = self.expect()?;
        if let Progress::Unstarted(mut call) = running.finished {
            let (sender, receiver) = oneshot::channel();
            let (queue, started) = (completions.map(|completions| completions.0.clone()), Instant::now());
            let runs_here = is_alone && queue.as_ref().is_some_and(|queue| queue.was_quick.load(Relaxed));
            let announce = move |finished| {
                drop(sender.send(finished));
                queue.inspect(|queue| queue.push(ticket, started.elapsed() < QUICK));
            };
            let moment = || running.engine.block_on(async { tokio::time::timeout(QUICK, &mut call).await.ok() });
            match runs_here.then(|| py.detach(moment)).flatten() {
                // Only now, with the GIL, or a thread that drains the ticket would find this call still borrowed.
                Some(finished) => announce(finished),
                None => running.engine.in_background(call.map(announce)).map_err(raise)?,
            }
            running.finished = Progress::Started(receiver);
        }
        *self = running.into();
        Ok(())
    }

    /// Asks a started call to end early.
    fn interrupt(&mut self) -> PyResult<()> {
        *self = Running { wanted: Vec::new(), ..self.expect()? }.into();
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
    was_quick: AtomicBool,
}

impl Queue {
    fn push(&self, ticket: u64, was_quick: bool) {
        self.was_quick.store(was_quick, Relaxed);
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
        Ok(Self(Arc::new(Queue { tickets: Mutex::default(), event, was_quick: false.into() })))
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
