//! Streams, each a thread that does its work in order, and events, each a place in a stream's queue.

use std::{
    collections::BTreeMap,
    ffi::c_uint,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use cudarc::driver::sys::CUresult::{self, *};
use parking_lot::{Condvar, Mutex};

use crate::{answer, call, current_gpu};

/// Handles below this name the current GPU's default stream.
const FIRST_HANDLE: usize = 16;

static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(FIRST_HANDLE);
/// The default streams are under their GPUs' ordinals.
static STREAMS: Mutex<BTreeMap<usize, Arc<Stream>>> = Mutex::new(BTreeMap::new());
static EVENTS: Mutex<BTreeMap<usize, Event>> = Mutex::new(BTreeMap::new());
static SKIPPED_WAITS: LazyLock<String> =
    LazyLock::new(|| std::env::var("HEADRACE_TEST_SKIP_WAITS").unwrap_or_default());

type Work = Box<dyn FnOnce() + Send>;

pub struct Stream {
    pub gpu: usize,
    /// With the count of all that has been sent.
    queue: Mutex<(mpsc::Sender<Work>, u64)>,
    progress: Arc<Progress>,
    has_copies: AtomicBool,
}

#[derive(Default)]
struct Progress {
    done: Mutex<u64>,
    changed: Condvar,
}

#[derive(Clone)]
struct Event {
    gpu: usize,
    progress: Arc<Progress>,
    passes_at: u64,
}

impl Stream {
    fn new(gpu: usize) -> Arc<Self> {
        let ((sender, receiver), progress) = (mpsc::channel::<Work>(), Arc::<Progress>::default());
        let stream = Self { gpu, queue: Mutex::new((sender, 0)), progress: progress.clone(), has_copies: false.into() };
        thread::spawn(move || {
            for work in receiver {
                work();
                *progress.done.lock() += 1;
                progress.changed.notify_all();
            }
        });
        Arc::new(stream)
    }

    pub fn find(handle: usize) -> Result<Arc<Self>, CUresult> {
        let (gpu, mut streams) = (current_gpu()?, STREAMS.lock());
        if handle < FIRST_HANDLE {
            return Ok(streams.entry(gpu).or_insert_with(|| Self::new(gpu)).clone());
        }
        streams.get(&handle).cloned().ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    pub fn push(&self, work: impl FnOnce() + Send + 'static) {
        let (sender, sent) = &mut *self.queue.lock();
        sender.send(Box::new(work)).expect("the thread outlives its stream");
        *sent += 1;
    }

    pub fn push_copy(&self, copy: impl FnOnce() + Send + 'static) {
        // A test that skips the wait must lose the race on any machine.
        let lateness = Duration::from_millis(if *SKIPPED_WAITS == "copies" { 60_000 } else { 2 });
        let due = Instant::now() + lateness;
        self.has_copies.store(true, Relaxed);
        self.push(move || {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            copy();
        });
    }

    /// The point after all that has been pushed.
    fn now(&self) -> Event {
        Event { gpu: self.gpu, progress: self.progress.clone(), passes_at: self.queue.lock().1 }
    }

    pub fn synchronize(&self) {
        self.now().wait();
    }
}

impl Event {
    fn find(handle: usize) -> Result<Self, CUresult> {
        EVENTS.lock().get(&handle).cloned().ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    fn wait(&self) {
        self.progress.changed.wait_while(&mut self.progress.done.lock(), |done| *done < self.passes_at);
    }
}

fn keep<T>(table: &Mutex<BTreeMap<usize, T>>, value: T) -> usize {
    let handle = NEXT_HANDLE.fetch_add(1, Relaxed);
    table.lock().insert(handle, value);
    handle
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuStreamCreate(stream: *mut usize, _flags: c_uint) -> CUresult {
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(stream, || Ok(keep(&STREAMS, Stream::new(current_gpu()?)))) }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamDestroy_v2(stream: usize) -> CUresult {
    call(|| STREAMS.lock().remove(&stream).map(drop).ok_or(CUDA_ERROR_INVALID_HANDLE))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamSynchronize(stream: usize) -> CUresult {
    call(|| Stream::find(stream).map(|stream| stream.synchronize()))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamWaitEvent(stream: usize, event: usize, _flags: c_uint) -> CUresult {
    call(|| {
        let event = Event::find(event)?;
        Stream::find(stream).map(|stream| stream.push(move || event.wait()))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuLaunchHostFunc(stream: usize, function: extern "C" fn(usize), argument: usize) -> CUresult {
    call(|| Stream::find(stream).map(|stream| stream.push(move || function(argument))))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuEventCreate(event: *mut usize, _flags: c_uint) -> CUresult {
    let new = || Ok(keep(&EVENTS, Event { gpu: current_gpu()?, progress: Arc::default(), passes_at: 0 }));
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(event, new) }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventRecord(event: usize, stream: usize) -> CUresult {
    call(|| {
        let stream = Stream::find(stream)?;
        if Event::find(event)?.gpu != stream.gpu {
            return Err(CUDA_ERROR_INVALID_HANDLE);
        }
        if *SKIPPED_WAITS != if stream.has_copies.load(Relaxed) { "copies" } else { "callers" } {
            EVENTS.lock().insert(event, stream.now());
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventQuery(event: usize) -> CUresult {
    call(|| {
        let event = Event::find(event)?;
        if *event.progress.done.lock() < event.passes_at { Err(CUDA_ERROR_NOT_READY) } else { Ok(()) }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventSynchronize(event: usize) -> CUresult {
    call(|| Event::find(event).map(|event| event.wait()))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventDestroy_v2(event: usize) -> CUresult {
    call(|| EVENTS.lock().remove(&event).map(drop).ok_or(CUDA_ERROR_INVALID_HANDLE))
}
