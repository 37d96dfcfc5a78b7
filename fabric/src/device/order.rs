//! Streams and events: how a copy comes after the caller's work, and how its end is known.
#![allow(unsafe_code)]

use std::{
    collections::HashSet,
    io, ptr,
    sync::Arc,
    time::{Duration, Instant},
};

use cudarc::driver::sys::{self, CUevent_flags, CUresult};

use super::{DeviceBuffer, Gpu, gpu::check};

/// A small copy ends sooner than a sleeping thread wakes, so an event is polled for this long first.
const POLL_FOR: Duration = Duration::from_micros(100);

/// A `CUstream` or `cudaStream_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawStream(usize);

impl RawStream {
    /// The legacy default stream, where CUDA's runtime puts work that names no other.
    pub const DEFAULT: Self = Self(0);

    /// # Safety
    /// The stream must exist for as long as this value, or a buffer that was given it, is used.
    pub unsafe fn new(handle: usize) -> Self {
        Self(handle)
    }

    pub(super) fn as_ptr(self) -> sys::CUstream {
        ptr::with_exposed_provenance_mut(self.0)
    }
}

/// A stream that waits for no other unless it is told to.
pub struct Stream {
    gpu: Gpu,
    raw: RawStream,
}

impl Stream {
    pub fn new(gpu: Gpu) -> io::Result<Self> {
        let _current = gpu.enter()?;
        Ok(Self { gpu, raw: create_stream()? })
    }

    /// The stream as other libraries take it.
    pub fn handle(&self) -> usize {
        self.raw.0
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Ok(_current) = self.gpu.enter() {
            // SAFETY: the stream is this value's own. The driver keeps it until its work has ended.
            unsafe { sys::cuStreamDestroy_v2(self.raw.as_ptr()) };
        }
    }
}

/// A stream on the thread's current GPU.
pub(super) fn create_stream() -> io::Result<RawStream> {
    let (mut stream, flags) = (ptr::null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING);
    // SAFETY: the driver writes only to `stream`.
    check("make a stream", unsafe { sys::cuStreamCreate(&mut stream, flags as u32) })?;
    Ok(RawStream(stream.expose_provenance()))
}

/// The point at which all the work that a stream had been given has ended. Cheap to clone.
#[derive(Clone)]
pub struct Event(Arc<Recorded>);

struct Recorded {
    gpu: Gpu,
    raw: sys::CUevent,
}

// SAFETY: any thread may wait for or destroy an event, and it is recorded only once, before it is shared.
unsafe impl Send for Recorded {}
// SAFETY: as above.
unsafe impl Sync for Recorded {}

impl Event {
    /// Marks the work that `stream`, which belongs to `gpu`, has been given so far.
    pub fn record(gpu: Gpu, stream: RawStream) -> io::Result<Self> {
        let _current = gpu.enter()?;
        let flags = CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32 | CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        let mut raw = ptr::null_mut();
        // SAFETY: the driver writes only to `raw`.
        check("make an event", unsafe { sys::cuEventCreate(&mut raw, flags) })?;
        let event = Self(Arc::new(Recorded { gpu, raw }));
        // SAFETY: the event is new, and whoever made the `RawStream` vouches for the stream.
        check("record an event", unsafe { sys::cuEventRecord(raw, stream.as_ptr()) })?;
        Ok(event)
    }

    /// Dropping the future stops the wait, not the work.
    pub async fn wait(&self) -> io::Result<()> {
        let started = Instant::now();
        while !self.has_passed()? {
            if started.elapsed() > POLL_FOR {
                let event = self.clone();
                return tokio::task::spawn_blocking(move || event.block()).await?;
            }
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    /// [`Self::wait`] on this thread.
    pub fn block(&self) -> io::Result<()> {
        let _current = self.0.gpu.enter()?;
        // SAFETY: the event lives as long as `self`.
        check("finish its work", unsafe { sys::cuEventSynchronize(self.0.raw) })
    }

    fn has_passed(&self) -> io::Result<bool> {
        let _current = self.0.gpu.enter()?;
        // SAFETY: the event lives as long as `self`.
        match unsafe { sys::cuEventQuery(self.0.raw) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("finish its work", result).map(|()| true),
        }
    }
}

impl Drop for Recorded {
    fn drop(&mut self) {
        if let Ok(_current) = self.gpu.enter() {
            // SAFETY: nothing else has the event. The driver keeps it until its stream has passed it.
            unsafe { sys::cuEventDestroy_v2(self.raw) };
        }
    }
}

/// The work that must end before a call reads or writes a [`DeviceBuffer`].
#[derive(Clone)]
pub enum After {
    /// All that this stream has been given when the call starts.
    Stream(RawStream),
    Event(Event),
}

/// The events to wait for before these buffers are touched, each once.
pub fn earlier_work<'a>(buffers: impl IntoIterator<Item = &'a DeviceBuffer>) -> io::Result<Vec<Event>> {
    let (mut streams, mut recorded, mut events) = (HashSet::new(), HashSet::new(), Vec::new());
    for buffer in buffers {
        match &buffer.after {
            After::Stream(stream) => {
                if streams.insert((buffer.gpu().ordinal(), *stream)) {
                    events.push(Event::record(buffer.gpu(), *stream)?);
                }
            }
            After::Event(event) => {
                if recorded.insert(Arc::as_ptr(&event.0)) {
                    events.push(event.clone());
                }
            }
        }
    }
    Ok(events)
}
