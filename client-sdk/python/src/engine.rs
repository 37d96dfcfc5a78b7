//! One process's SDK client, and the runtime that its connections live on.
//!
//! A blocking call drives the runtime on its own thread. A background thread drives it only while there is work that
//! no thread waits for: asyncio calls, read-ahead and open writers.

use std::sync::{Arc, Mutex};

use futures::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use headrace::{Config, Result};
use tokio::{runtime::Runtime, sync::mpsc};

type Job = BoxFuture<'static, ()>;

pub struct Engine {
    pub client: headrace::Client,
    /// Unbounded, because Python holds an object for each job in it.
    jobs: Mutex<Option<mpsc::UnboundedSender<Job>>>,
    runtime: Arc<Runtime>,
}

impl Engine {
    pub fn new(config: Config) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self { client: headrace::Client::new(config)?, jobs: Mutex::default(), runtime: Arc::new(runtime) })
    }

    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        self.runtime.block_on(future)
    }

    /// Runs `job` to its end, even if the engine is dropped first.
    pub fn in_background(&self, job: impl Future<Output = ()> + Send + 'static) -> Result<()> {
        let mut jobs = self.jobs.lock().expect("no holder panics");
        let jobs = match &*jobs {
            Some(jobs) => jobs,
            None => {
                let ((sender, receiver), runtime) = (mpsc::unbounded_channel(), self.runtime.clone());
                std::thread::Builder::new().name("headrace".into()).spawn(move || drive(&runtime, receiver))?;
                jobs.insert(sender)
            }
        };
        jobs.send(Box::pin(job)).map_err(|_| headrace::Error::internal("the client's background thread has stopped"))
    }
}

fn drive(runtime: &Runtime, mut jobs: mpsc::UnboundedReceiver<Job>) {
    while let Some(first) = jobs.blocking_recv() {
        let mut running = FuturesUnordered::from_iter([first]);
        runtime.block_on(async {
            while !running.is_empty() {
                tokio::select! {
                    Some(job) = jobs.recv() => running.push(job),
                    _ = running.next() => {}
                }
            }
        });
    }
}
