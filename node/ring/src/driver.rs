//! This thread's io_uring, and the table of operations that the kernel has not finished.
#![allow(unsafe_code)]

use std::{
    any::Any,
    cell::RefCell,
    io,
    ops::Range,
    os::fd::AsRawFd,
    pin::Pin,
    task::{Context, Poll, Waker},
};

use io_uring::{EnterFlags, IoUring, opcode, squeue};
use slab::Slab;

const ENTRIES: u32 = 1024;
/// The kernel's limit on one fixed buffer.
const FIXED_BUFFER_BYTES: usize = 1 << 30;
/// The tag of a cancellation, whose own result nobody wants.
const UNTRACKED: u64 = u64::MAX;

thread_local! {
    static DRIVER: RefCell<Option<Driver>> = const { RefCell::new(None) };
}

pub(crate) struct Driver {
    ring: IoUring,
    operations: Slab<State>,
    /// The addresses that are registered as fixed buffers; empty if none are.
    fixed: Range<usize>,
}

enum State {
    Running(Option<Waker>),
    Finished(i32),
    Abandoned { _in_use_by_the_kernel: Box<dyn Any> },
}

/// Registers `arena` with `ring`, in as few fixed buffers as the kernel allows.
pub(crate) fn register(ring: &IoUring, arena: &Range<usize>) -> io::Result<()> {
    let buffer =
        |start: usize| libc::iovec { iov_base: start as _, iov_len: FIXED_BUFFER_BYTES.min(arena.end - start) };
    let buffers: Vec<_> = arena.clone().step_by(FIXED_BUFFER_BYTES).map(buffer).collect();
    // SAFETY: registering only pins pages. Each fixed operation owns the part that it names.
    unsafe { ring.submitter().register_buffers(&buffers) }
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
            ring.submitter().register_buffers_clone(template.as_raw_fd()).or_else(|_| register(&ring, &arena));
        let fixed = if registered.is_ok() { arena } else { 0..0 };
        DRIVER.set(Some(Self { ring, operations: Slab::new(), fixed }));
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
        let fixed = Self::with(|driver| driver.fixed.clone());
        let index = |address| fixed.contains(&address).then(|| ((address - fixed.start) / FIXED_BUFFER_BYTES) as u16);
        let first = bytes.as_ptr().addr();
        index(first).filter(|&found| index(first + bytes.len().saturating_sub(1)) == Some(found))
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
        let key = completion.user_data() as usize;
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

/// An operation in flight, with the memory `T` that the kernel uses for it.
pub(crate) struct Operation<T: 'static> {
    key: usize,
    memory: Option<T>,
    _stays_on_its_thread: std::marker::PhantomData<*const ()>,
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
        Self { key, memory: Some(memory), _stays_on_its_thread: std::marker::PhantomData }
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
        let result = usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result));
        Poll::Ready((self.memory.take().expect("checked above"), result))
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
