//! Runs one worker's tasks, and decides when it polls and when it sleeps.

use std::{
    cell::{Cell, OnceCell, RefCell},
    collections::VecDeque,
    io,
    os::fd::OwnedFd,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Poll, Waker},
    time::Instant,
};

use async_task::Runnable;
/// A spawned future. Dropping it cancels the future; `detach` lets it run on.
pub use async_task::Task;
use headrace_fabric::Polling;
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};

use crate::{driver::Driver, ops::readable};

/// How many tasks run before the ring gets a turn.
const TASKS_PER_TURN: usize = 256;
/// With this much under way at the drives, a wake-up is short beside the wait, so polling would only burn the core.
const DEEP_BACKLOG_BYTES: usize = 256 << 10;

thread_local! {
    static READY: RefCell<VecDeque<Runnable>> = const { RefCell::new(VecDeque::new()) };
    static AFTER_TURN: RefCell<Vec<Waker>> = const { RefCell::new(Vec::new()) };
    static BACKLOG_BYTES: Cell<usize> = const { Cell::new(0) };
    static MAILBOX: OnceCell<Arc<Mailbox>> = const { OnceCell::new() };
}

pub(crate) type Job = Box<dyn FnOnce() + Send>;

/// How other threads reach a worker.
pub(crate) struct Mailbox {
    letters: Mutex<Vec<Letter>>,
    has_letters: AtomicBool,
    asleep: AtomicBool,
    bell: OwnedFd,
}

pub(crate) enum Letter {
    Wake(Runnable),
    Run(Job),
    Stop,
}

impl Mailbox {
    pub(crate) fn new() -> io::Result<Arc<Self>> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Arc::new(Self { letters: Mutex::default(), has_letters: false.into(), asleep: false.into(), bell }))
    }

    pub(crate) fn post(&self, letter: Letter) {
        self.letters.lock().push(letter);
        self.has_letters.store(true, SeqCst);
        if self.asleep.swap(false, SeqCst) {
            rustix::io::write(&self.bell, &1u64.to_ne_bytes()).expect("an eventfd takes a write");
        }
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        // A task may only be dropped on its own thread, which has ended.
        self.letters.get_mut().drain(..).filter(|letter| matches!(letter, Letter::Wake(_))).for_each(std::mem::forget);
    }
}

/// Counts bytes that this worker has asked a drive to move, until it is dropped.
pub(crate) struct Backlog(usize);

impl Backlog {
    pub(crate) fn of(bytes: usize) -> Self {
        BACKLOG_BYTES.set(BACKLOG_BYTES.get() + bytes);
        Self(bytes)
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        BACKLOG_BYTES.set(BACKLOG_BYTES.get() - self.0);
    }
}

/// Starts a task on this worker.
#[inline(always)]
pub fn spawn<F: Future + 'static>(future: F) -> Task<F::Output> {
    // Boxed where it is made, because each call below would copy kilobytes of state that is not in use yet.
    spawn_boxed(Box::pin(future))
}

fn spawn_boxed<F: Future + 'static>(future: Pin<Box<F>>) -> Task<F::Output> {
    let home = MAILBOX.with(|mailbox| mailbox.get().expect("tasks are spawned on a worker").clone());
    let schedule = move |runnable| {
        let at_home = MAILBOX.try_with(|here| here.get().is_some_and(|here| Arc::ptr_eq(here, &home)));
        if at_home == Ok(true) {
            READY.with_borrow_mut(|ready| ready.push_back(runnable));
        } else {
            home.post(Letter::Wake(runnable));
        }
    };
    let (runnable, task) = async_task::spawn_local(future, schedule);
    READY.with_borrow_mut(|ready| ready.push_back(runnable));
    task
}

/// Lets the tasks that are ready run first.
pub async fn yield_now() {
    pause(|waker| waker.wake_by_ref()).await;
}

/// Also lets the ring start what those tasks have queued.
pub async fn yield_to_ring() {
    pause(|waker| AFTER_TURN.with_borrow_mut(|wakers| wakers.push(waker.clone()))).await;
}

async fn pause(resume: impl FnOnce(&Waker)) {
    let mut resume = Some(resume);
    std::future::poll_fn(|context| {
        resume.take().map(|resume| resume(context.waker())).map_or(Poll::Ready(()), |()| Poll::Pending)
    })
    .await;
}

/// Serves `mailbox` on this thread until told to stop.
pub(crate) fn run(mailbox: Arc<Mailbox>) {
    MAILBOX.with(|here| here.get_or_init(|| mailbox.clone()).clone());
    let bell = spawn(answer_bell(mailbox.clone()));
    let mut polling = Polling::default();
    while read_letters(&mailbox) {
        let drained = run_ready();
        let completed = Driver::turn(false);
        let resumed = AFTER_TURN.with_borrow_mut(|wakers| wakers.drain(..).map(Waker::wake).count());
        if completed || resumed > 0 || !drained {
            continue;
        }
        let idle_since = Instant::now();
        if !poll(&mailbox, &polling, idle_since) {
            mailbox.asleep.store(true, SeqCst);
            Driver::turn(!mailbox.has_letters.load(SeqCst));
            mailbox.asleep.store(false, SeqCst);
        }
        polling.arrived(idle_since.elapsed());
    }
    drop(bell);
    while !run_ready() {}
    Driver::uninstall();
    READY.take().into_iter().for_each(std::mem::forget);
    AFTER_TURN.take().into_iter().for_each(std::mem::forget);
}

/// Returns false once told to stop.
fn read_letters(mailbox: &Mailbox) -> bool {
    let mut go_on = true;
    if mailbox.has_letters.load(SeqCst) {
        mailbox.has_letters.store(false, SeqCst);
        let letters = std::mem::take(&mut *mailbox.letters.lock());
        for letter in letters {
            match letter {
                Letter::Wake(runnable) => READY.with_borrow_mut(|ready| ready.push_back(runnable)),
                Letter::Run(job) => job(),
                Letter::Stop => go_on = false,
            }
        }
    }
    go_on
}

/// Returns whether no task is left ready.
fn run_ready() -> bool {
    (0..TASKS_PER_TURN).any(|_| READY.with_borrow_mut(VecDeque::pop_front).map(Runnable::run).is_none())
}

/// Returns whether work arrived while polling was worth it.
fn poll(mailbox: &Mailbox, polling: &Polling, since: Instant) -> bool {
    while BACKLOG_BYTES.get() < DEEP_BACKLOG_BYTES && polling.goes_on(since.elapsed()) {
        if Driver::turn(false) || mailbox.has_letters.load(SeqCst) {
            return true;
        }
    }
    false
}

async fn answer_bell(mailbox: Arc<Mailbox>) {
    loop {
        readable(&mailbox.bell).await.expect("an eventfd can be polled");
        let _ = rustix::io::read(&mailbox.bell, &mut [0; 8]);
    }
}
