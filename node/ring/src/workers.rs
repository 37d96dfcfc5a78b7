//! Starts the worker threads, and hands them work from any other thread.

use std::{
    io,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    thread,
};

use io_uring::{IoUring, Probe, opcode};
use rustix::thread::{CpuSet, sched_setaffinity};
use tokio::sync::{Semaphore, oneshot};

use crate::{
    driver::Driver,
    executor::{self, Letter, Mailbox, spawn},
    fixed,
};

/// How many [`Workers::run`] calls may be under way. Further callers wait.
const MAX_RUNNING: usize = 4096;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(
        "io_uring is denied ({0}); in a container use a seccomp profile that allows io_uring_setup, io_uring_enter \
         and io_uring_register, and on the host set `sysctl kernel.io_uring_disabled=0`"
    )]
    Denied(io::Error),
    #[error("this kernel's io_uring lacks operations that Headrace needs; use Linux 5.15 or later")]
    TooOld,
    #[error("cannot start a worker ({0}); check `ulimit -l` and `ulimit -n`")]
    Thread(#[from] io::Error),
}

/// The worker threads. They stop when the last clone is dropped.
#[derive(Clone)]
pub struct Workers(Arc<Shared>);

struct Shared {
    mailboxes: Vec<Arc<Mailbox>>,
    next: AtomicUsize,
    running: Arc<Semaphore>,
    unregistered: Option<io::Error>,
}

impl Workers {
    /// Starts a worker for each entry of `cpus`, pinned to that CPU if it names one. `arena` holds the
    /// addresses to register as fixed buffers, which must stay mapped while the workers run.
    pub fn start(cpus: &[Option<usize>], arena: Range<usize>) -> Result<Self, StartError> {
        let template = Arc::new(probed_ring()?);
        // If this fails, so does each worker's own attempt, which gives the reason.
        let _ = fixed::register_arena(&template, &arena);
        let running = Arc::new(Semaphore::new(MAX_RUNNING));
        let mut shared = Shared { mailboxes: Vec::new(), next: 0.into(), running, unregistered: None };
        for (number, &cpu) in cpus.iter().enumerate() {
            let mailbox = Mailbox::new()?;
            shared.mailboxes.push(mailbox.clone());
            let (template, arena) = (template.clone(), arena.clone());
            let (report, started) = mpsc::channel();
            thread::Builder::new().name(format!("worker-{number}")).spawn(move || {
                let installed = cpu.map_or(Ok(()), pin).and_then(|()| Driver::install(arena, &template));
                let ready = installed.is_ok();
                drop(template);
                if report.send(installed).is_ok() && ready {
                    executor::run(mailbox);
                }
            })?;
            shared.unregistered = started.recv().map_err(io::Error::other)??.or(shared.unregistered.take());
        }
        Ok(Self(Arc::new(shared)))
    }

    pub fn count(&self) -> usize {
        self.0.mailboxes.len()
    }

    /// Why the arena is not registered as fixed buffers on every worker, if it is not.
    pub fn unregistered(&self) -> Option<&io::Error> {
        self.0.unregistered.as_ref()
    }

    /// Starts a task on worker `number`, modulo their count, and does not wait for it.
    pub fn spawn_on<F: Future<Output = ()> + 'static>(&self, number: usize, task: impl FnOnce() -> F + Send + 'static) {
        self.0.mailboxes[number % self.count()].post(Letter::Run(Box::new(move || spawn(task()).detach())));
    }

    /// Starts a task on the next worker in turn.
    pub fn spawn<F: Future<Output = ()> + 'static>(&self, task: impl FnOnce() -> F + Send + 'static) {
        self.spawn_on(self.0.next.fetch_add(1, Relaxed), task);
    }

    /// Runs a task on the next worker in turn. Once started, it finishes even if this future is dropped.
    pub async fn run<F>(&self, task: impl FnOnce() -> F + Send + 'static) -> F::Output
    where
        F: Future<Output: Send> + 'static,
    {
        let permit = self.0.running.clone().acquire_owned().await;
        let (sender, receiver) = oneshot::channel();
        self.spawn(|| async move {
            let _ = sender.send(task().await);
            drop(permit);
        });
        receiver.await.expect("a worker panicked")
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.mailboxes.iter().for_each(|mailbox| mailbox.post(Letter::Stop));
    }
}

fn probed_ring() -> Result<IoUring, StartError> {
    let ring = IoUring::new(1).map_err(|error| match error.raw_os_error() {
        Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => StartError::Denied(error),
        _ => StartError::Thread(error),
    })?;
    let mut probe = Probe::new();
    ring.submitter().register_probe(&mut probe).map_err(StartError::Denied)?;
    let needed = [opcode::Read::CODE, opcode::ReadFixed::CODE, opcode::Recv::CODE, opcode::SendMsg::CODE];
    if needed.iter().all(|&code| probe.is_supported(code)) && ring.params().is_feature_fast_poll() {
        Ok(ring)
    } else {
        Err(StartError::TooOld)
    }
}

fn pin(cpu: usize) -> io::Result<()> {
    let mut set = CpuSet::new();
    set.set(cpu);
    Ok(sched_setaffinity(None, &set)?)
}
