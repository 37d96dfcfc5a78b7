//! The driver, its GPUs, and the host memory that is pinned for them.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_void},
    fmt, io, process, ptr,
    sync::OnceLock,
};

use cudarc::driver::{
    DriverError,
    sys::{self, CUresult, CUstreamCaptureMode},
};
use parking_lot::Mutex;

use super::{RawStream, order::create_stream};
use crate::Region;

static DRIVER: OnceLock<Result<Driver, String>> = OnceLock::new();

struct Driver {
    /// The driver's state does not survive `fork`, so only this process may call it.
    process: u32,
    /// By ordinal. A context takes hundreds of MiB of its GPU, so none is opened before it is needed.
    opened: Mutex<Vec<Option<Gpu>>>,
}

/// One GPU, through its primary context, which is the one that CUDA's runtime and the frameworks use.
#[derive(Clone, Copy)]
pub struct Gpu(&'static Opened);

struct Opened {
    ordinal: usize,
    context: Context,
    /// One stream for each direction, because a GPU can copy both ways at once.
    uploads: RawStream,
    downloads: RawStream,
}

#[derive(Clone, Copy)]
struct Context(sys::CUcontext);

// SAFETY: any thread may use a context.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Gpu {
    /// How many GPUs this process sees.
    pub fn count() -> io::Result<usize> {
        Ok(driver()?.opened.lock().len())
    }

    /// The GPU with this number, as in `cuda:0`.
    pub fn open(ordinal: usize) -> io::Result<Self> {
        let mut opened = driver()?.opened.lock();
        let count = opened.len();
        let slot = opened.get_mut(ordinal).ok_or_else(|| {
            unusable(format!("there is no GPU {ordinal}: this process sees {count}, numbered from 0"))
        })?;
        if let Some(gpu) = slot {
            return Ok(*gpu);
        }
        let (mut device, mut context) = (0, ptr::null_mut());
        // SAFETY: the driver is initialised, and writes only to these two variables.
        unsafe {
            check("find the GPU", sys::cuDeviceGet(&mut device, ordinal as i32))?;
            check("open the GPU", sys::cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        let context = Context(context);
        let _current = context.enter()?;
        let (uploads, downloads) = (create_stream()?, create_stream()?);
        Ok(*slot.insert(Self(Box::leak(Box::new(Opened { ordinal, context, uploads, downloads })))))
    }

    /// The GPU that has memory at `address`.
    pub fn at(address: u64) -> io::Result<Self> {
        driver()?;
        let mut names = [
            sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        ];
        let (mut memory_type, mut ordinal) = (0u32, 0i32);
        let mut values = [(&raw mut memory_type).cast::<c_void>(), (&raw mut ordinal).cast()];
        // SAFETY: each value has the type of its attribute. An unknown address leaves the memory type at 0.
        let found = unsafe { sys::cuPointerGetAttributes(2, names.as_mut_ptr(), values.as_mut_ptr(), address) };
        check("look up a buffer", found)?;
        if memory_type != sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32 {
            return Err(unusable(format!(
                "the address {address:#x} is not in this process's GPU memory; check that the array has not been freed"
            )));
        }
        Self::open(ordinal as usize)
    }

    pub fn ordinal(self) -> usize {
        self.0.ordinal
    }

    /// Locks the region's pages for every GPU until it is dropped, so that copies need not pass through the driver's
    /// own small buffers.
    pub fn pin(self, region: &mut Region) -> io::Result<()> {
        let (start, len) = (region.start().as_ptr().cast(), region.addresses().len());
        let _current = self.enter()?;
        // SAFETY: the region drops its pinning before its memory.
        check("pin host memory", unsafe { sys::cuMemHostRegister_v2(start, len, sys::CU_MEMHOSTREGISTER_PORTABLE) })?;
        region.pinning = Some(Pinning { gpu: self, start });
        Ok(())
    }

    pub(super) fn uploads(self) -> RawStream {
        self.0.uploads
    }

    pub(super) fn downloads(self) -> RawStream {
        self.0.downloads
    }

    /// Makes this GPU the thread's current one, until the result is dropped. Fails in a forked child.
    pub(super) fn enter(self) -> io::Result<Current> {
        driver()?;
        self.0.context.enter()
    }
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        self.ordinal() == other.ordinal()
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuda:{}", self.ordinal())
    }
}

impl Context {
    fn enter(self) -> io::Result<Current> {
        // While another thread captures a CUDA graph, waiting for an event in the default mode would spoil its capture.
        let mut capture_mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context is never released, and `Current` undoes both calls.
        unsafe {
            check("select the GPU", sys::cuCtxPushCurrent_v2(self.0))?;
            sys::cuThreadExchangeStreamCaptureMode(&mut capture_mode);
        }
        Ok(Current { capture_mode, _stays_on_its_thread: std::marker::PhantomData })
    }
}

/// Gives the thread its own GPU back when dropped, since it may be one of the caller's.
pub(super) struct Current {
    capture_mode: CUstreamCaptureMode,
    _stays_on_its_thread: std::marker::PhantomData<*const ()>,
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: this undoes `Context::enter`, on the same thread.
        unsafe {
            sys::cuThreadExchangeStreamCaptureMode(&mut self.capture_mode);
            sys::cuCtxPopCurrent_v2(&mut ptr::null_mut());
        }
    }
}

/// A region's registration with the driver.
pub(crate) struct Pinning {
    gpu: Gpu,
    start: *mut c_void,
}

impl Drop for Pinning {
    fn drop(&mut self) {
        if let Ok(_current) = self.gpu.enter() {
            // SAFETY: every copy holds a buffer of the region, so none is under way.
            unsafe { sys::cuMemHostUnregister(self.start) };
        }
    }
}

fn driver() -> io::Result<&'static Driver> {
    let driver = DRIVER.get_or_init(load_driver).as_ref().map_err(|reason| unusable(reason.clone()))?;
    if driver.process != process::id() {
        return Err(unusable(FORKED.into()));
    }
    Ok(driver)
}

const FORKED: &str = "CUDA does not work in a forked child of a process that has used it; start the child with 'spawn'";

fn load_driver() -> Result<Driver, String> {
    // SAFETY: it only loads the driver's library. Without one, any other call would panic.
    if !unsafe { sys::is_culib_present() } {
        return Err(
            "GPU memory needs the NVIDIA driver, and libcuda.so.1 was not found; install the driver, or start \
                    the container with access to a GPU"
                .into(),
        );
    }
    let mut count = 0;
    // SAFETY: the library is there, and writes only to `count`.
    let started = match unsafe { sys::cuInit(0) } {
        CUresult::CUDA_ERROR_NOT_INITIALIZED => return Err(FORKED.into()),
        started => {
            // SAFETY: as above.
            check("start", started).and_then(|()| check("count GPUs", unsafe { sys::cuDeviceGetCount(&mut count) }))
        }
    };
    started.map_err(|error| format!("{error}; check `nvidia-smi` and CUDA_VISIBLE_DEVICES"))?;
    Ok(Driver { process: process::id(), opened: Mutex::new(vec![None; count as usize]) })
}

pub(super) fn check(action: &str, result: CUresult) -> io::Result<()> {
    if result == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let error = DriverError(result);
    let cause = error.error_string().map_or_else(|_| "unknown error".into(), CStr::to_string_lossy);
    Err(io::Error::other(format!("CUDA could not {action}: {cause} (error {})", result as u32)))
}

fn unusable(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}
