//! Runs one worker's tasks, and decides when it polls and when it sleeps.

use std::{
    cell::{OnceCell, RefCell},
    collections::VecDeque,
    io,
    os::fd::OwnedFd,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Poll, Waker},
    time::{Duration, Instant},
};

use async_task::Runnable;
/// A spawned future. Dropping it cancels the future; `detach` lets it run on.
pub use async_task::Task;
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};

use crate::{driver::Driver, ops::readable};

/// How many tasks run before the ring gets a turn.
const TASKS_PER_TURN: usize = 256;
/// Waking a sleeping core costs tens of microseconds, so a worker polls while work keeps arriving this closely.
const POLL_FOR: Duration = Duration::from_micros(50);

thread_local! {
    static READY: RefCell<VecDeque<Runnable>> = const { RefCell::new(VecDeque::new()) };
    static AFTER_TURN: RefCell<Vec<Waker>> = const { RefCell::new(Vec::new()) };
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

/// Starts a task on this worker.
pub fn spawn<F: Future + 'static>(future: F) -> Task<F::Output> {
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
    let mut poll_first = false;
    while read_letters(&mailbox) {
        let drained = run_ready();
        let completed = Driver::turn(false);
        let resumed = AFTER_TURN.with_borrow_mut(|wakers| wakers.drain(..).map(Waker::wake).count());
        if completed || resumed > 0 || !drained {
            continue;
        }
        let idle_since = Instant::now();
        if !(poll_first && poll(&mailbox, idle_since + POLL_FOR)) {
            mailbox.asleep.store(true, SeqCst);
            Driver::turn(!mailbox.has_letters.load(SeqCst));
            mailbox.asleep.store(false, SeqCst);
        }
        // A sleep includes the time to wake, which polling would have saved.
        poll_first = idle_since.elapsed() < 2 * POLL_FOR;
    }
    drop(bell);
    while !run_ready() {}
    Driver::uninstall();
    std::mem::forget((READY.take(), AFTER_TURN.take()));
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

/// Returns whether work arrived before `until`.
fn poll(mailbox: &Mailbox, until: Instant) -> bool {
    while Instant::now() < until {
        if Driver::turn(false) || mailbox.has_letters.load(SeqCst) {
            return true;
        }
        // Whoever the worker waits for may need this very core.
        std::thread::yield_now();
    }
    false
}

async fn answer_bell(mailbox: Arc<Mailbox>) {
    loop {
        readable(&mailbox.bell).await.expect("an eventfd can be polled");
        let _ = rustix::io::read(&mailbox.bell, &mut [0; 8]);
    }
}
