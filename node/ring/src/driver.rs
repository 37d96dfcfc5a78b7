//! This thread's io_uring, and the table of operations that the kernel has not finished.
#![allow(unsafe_code)]

use std::{
    any::Any,
    cell::{Cell, RefCell},
    io,
    marker::PhantomData,
    ops::Range,
    os::fd::AsRawFd,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue};
use slab::Slab;
use tokio::sync::oneshot;

use crate::fixed::{FixedBuffers, register_arena};

const ENTRIES: u32 = 1024;
/// The tag of a cancellation, whose own result nobody wants.
const UNTRACKED: u64 = u64::MAX;
/// Set in the tags of zero-copy sends.
const LENT: u64 = 1 << 62;

thread_local! {
    static DRIVER: RefCell<Option<Driver>> = const { RefCell::new(None) };
}

pub(crate) struct Driver {
    ring: IoUring,
    operations: Slab<State>,
    lent: Slab<Lent>,
    fixed: FixedBuffers,
}

enum State {
    Running(Option<Waker>),
    Finished(i32),
    Abandoned { _in_use_by_the_kernel: Box<dyn Any> },
}

/// Bytes that the network stack reads in place until it says that it has finished.
struct Lent {
    _bytes: Bytes,
    sent: Option<oneshot::Sender<i32>>,
    copied: Rc<Cell<bool>>,
}

/// Keeps more addresses registered as fixed buffers of this worker's ring, as far as limits allow. They must stay
/// mapped until this is dropped.
pub struct Registered(Range<usize>, PhantomData<*const ()>);

impl Registered {
    pub fn new(addresses: Range<usize>) -> Self {
        Driver::with(|driver| driver.fixed.add(&driver.ring, &addresses));
        Self(addresses, PhantomData)
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        Driver::with(|driver| {
            // Queued entries name their slots by number.
            driver.enter(false);
            driver.fixed.remove(&driver.ring, &self.0);
        });
    }
}

impl Driver {
    /// Gives this thread a ring. Also returns why the arena could not be registered, if so.
    pub(crate) fn install(arena: Range<usize>, template: &IoUring) -> io::Result<Option<io::Error>> {
        let ring = IoUring::builder()
            .setup_cqsize(8 * ENTRIES)
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .build(ENTRIES)
            // Those flags need Linux 6.1.
            .or_else(|_| IoUring::new(ENTRIES))?;
        // A clone is not charged to the memlock limit again, but needs Linux 6.12.
        let registered =
            ring.submitter().register_buffers_clone(template.as_raw_fd()).or_else(|_| register_arena(&ring, &arena));
        let fixed = if registered.is_ok() { FixedBuffers::of_arena(&arena) } else { FixedBuffers::default() };
        DRIVER.set(Some(Self { ring, operations: Slab::new(), lent: Slab::new(), fixed }));
        Ok(registered.err())
    }

    /// Ends this thread's ring once the kernel has let go of every buffer.
    pub(crate) fn uninstall() {
        while Self::with(|driver| driver.operations.iter().any(|(_, state)| matches!(state, State::Abandoned { .. }))) {
            Self::turn(true);
        }
        // Whatever is still running belongs to a task that will never be polled or dropped.
        DRIVER.take();
    }

    fn with<T>(action: impl FnOnce(&mut Self) -> T) -> T {
        DRIVER.with_borrow_mut(|driver| action(driver.as_mut().expect("ring operations run on a worker")))
    }

    /// The fixed buffer that holds all of `bytes`.
    pub(crate) fn fixed_index(bytes: &[u8]) -> Option<u16> {
        Self::with(|driver| driver.fixed.find(bytes))
    }

    /// Starts a zero-copy send of `bytes`, and returns where its result will arrive. `copied` is set later if the
    /// kernel copied them after all.
    ///
    /// # Safety
    /// `entry` names no memory but `bytes`.
    pub(crate) unsafe fn lend(entry: squeue::Entry, bytes: Bytes, copied: Rc<Cell<bool>>) -> oneshot::Receiver<i32> {
        let (sent, result) = oneshot::channel();
        Self::with(|driver| {
            let key = driver.lent.insert(Lent { _bytes: bytes, sent: Some(sent), copied });
            // SAFETY: the table keeps the bytes until the last completion.
            unsafe { driver.push(&entry.user_data(LENT | key as u64)) };
            // The caller may close its socket at any time from now on.
            driver.enter(false);
        });
        result
    }

    /// Submits what is queued and wakes the tasks whose operations finished. Returns whether any did.
    pub(crate) fn turn(wait: bool) -> bool {
        Self::with(|driver| driver.enter(wait));
        let mut any = false;
        // The previous state is used outside the borrow: waking or dropping it may start other operations.
        while let Some(previous) = Self::with(Self::complete_one) {
            any = true;
            if let State::Running(Some(waker)) = previous {
                waker.wake();
            }
        }
        any
    }

    fn enter(&mut self, wait: bool) {
        let queue = self.ring.submission();
        let (queued, due) = (queue.len() as u32, queue.taskrun() || queue.cq_overflow());
        drop(queue);
        if queued == 0 && !wait && !due {
            return;
        }
        // SAFETY: no argument is passed, and `Operation::start` vouches for the queued entries.
        let entered = unsafe {
            self.ring.submitter().enter::<libc::sigset_t>(queued, wait.into(), EnterFlags::GETEVENTS.bits(), None)
        };
        if let Err(error) = entered {
            let passing = matches!(error.raw_os_error(), Some(libc::EINTR | libc::EBUSY | libc::EAGAIN));
            assert!(passing, "io_uring_enter failed: {error}");
        }
    }

    fn complete_one(&mut self) -> Option<State> {
        let completion = self.ring.completion().find(|completion| completion.user_data() != UNTRACKED)?;
        let key = (completion.user_data() & !LENT) as usize;
        if completion.user_data() & LENT != 0 {
            let lent = &mut self.lent[key];
            match lent.sent.take() {
                Some(sent) => _ = sent.send(completion.result()),
                // The sign bit of the second completion is `IORING_NOTIF_USAGE_ZC_COPIED`.
                None => lent.copied.set(lent.copied.get() || completion.result() < 0),
            }
            let finished = (!cqueue::more(completion.flags())).then(|| self.lent.remove(key));
            return Some(State::Abandoned { _in_use_by_the_kernel: Box::new(finished) });
        }
        Some(match &mut self.operations[key] {
            State::Abandoned { .. } => self.operations.remove(key),
            state => std::mem::replace(state, State::Finished(completion.result())),
        })
    }

    /// # Safety
    /// As for [`Operation::start`].
    unsafe fn push(&mut self, entry: &squeue::Entry) {
        // SAFETY: the caller's promise.
        while unsafe { self.ring.submission().push(entry) }.is_err() {
            self.enter(false);
        }
    }
}

pub(crate) fn count(result: i32) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))
}

/// An operation in flight, with the memory `T` that the kernel uses for it.
pub(crate) struct Operation<T: 'static> {
    key: usize,
    memory: Option<T>,
    _stays_on_its_thread: PhantomData<*const ()>,
}

impl<T> Unpin for Operation<T> {}

impl<T> Operation<T> {
    /// # Safety
    /// Every address in `entry` must stay valid for as long as `memory` lives, even if it is moved.
    pub(crate) unsafe fn start(entry: squeue::Entry, memory: T) -> Self {
        let key = Driver::with(|driver| {
            let key = driver.operations.insert(State::Running(None));
            // SAFETY: `memory` is released only after the completion: by `poll`, or by the table after `drop`.
            unsafe { driver.push(&entry.user_data(key as u64)) };
            key
        });
        Self { key, memory: Some(memory), _stays_on_its_thread: PhantomData }
    }
}

impl<T> Future for Operation<T> {
    type Output = (T, io::Result<usize>);

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let key = self.key;
        assert!(self.memory.is_some(), "polled after it finished");
        let result = std::task::ready!(Driver::with(|driver| match &mut driver.operations[key] {
            &mut State::Finished(result) => {
                driver.operations.remove(key);
                Poll::Ready(result)
            }
            State::Running(Some(waker)) if waker.will_wake(context.waker()) => Poll::Pending,
            state => {
                *state = State::Running(Some(context.waker().clone()));
                Poll::Pending
            }
        }));
        Poll::Ready((self.memory.take().expect("checked above"), count(result)))
    }
}

impl<T> Drop for Operation<T> {
    fn drop(&mut self) {
        let Some(memory) = self.memory.take() else { return };
        let abandoned = State::Abandoned { _in_use_by_the_kernel: Box::new(memory) };
        let _dropped_outside_the_borrow = Driver::with(|driver| {
            let previous = std::mem::replace(&mut driver.operations[self.key], abandoned);
            if let State::Finished(_) = previous {
                return driver.operations.remove(self.key);
            }
            // SAFETY: a cancellation names no memory.
            unsafe { driver.push(&opcode::AsyncCancel::new(self.key as u64).build().user_data(UNTRACKED)) };
            // The caller may close its file next, and a queued entry must not meet that number's next owner.
            driver.enter(false);
            previous
        });
    }
}
