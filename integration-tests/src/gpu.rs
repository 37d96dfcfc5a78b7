//! GPUs for tests: the stand-in driver, or with `HEADRACE_TEST_GPU=real` the machine's own.
//!
//! What is here calls the driver itself, so that no check rests on the code that it checks.
#![allow(unsafe_code)]

use std::{
    ffi::{CString, c_void},
    path::PathBuf,
    ptr,
    sync::{Once, mpsc},
};

use cudarc::driver::sys;
use headrace::{After, AnyBuffer, DeviceBuffer, Gpu, RawStream};

use crate::binary;

/// The library to preload in place of the driver, unless the tests are to use the real one.
pub fn stand_in() -> Option<PathBuf> {
    let is_real = std::env::var("HEADRACE_TEST_GPU").is_ok_and(|kind| kind == "real");
    (!is_real).then(|| binary("libcuda_stand_in.so"))
}

/// The GPU with this number, counted round and round, so that a check uses several where there are several.
pub fn gpu(number: usize) -> Gpu {
    static LOAD: Once = Once::new();
    LOAD.call_once(|| {
        let Some(path) = stand_in() else { return };
        let path = CString::new(path.into_os_string().into_encoded_bytes()).expect("a path has no NUL");
        // SAFETY: the library runs nothing when it is loaded.
        assert!(!unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) }.is_null(), "cannot load {path:?}");
    });
    Gpu::open(number % Gpu::count().expect("a driver")).expect("a GPU")
}

/// New memory on GPU `number` that holds `bytes`.
pub fn holding(number: usize, bytes: &[u8]) -> DeviceBuffer {
    let mut buffer = gpu(number).allocate(bytes.len()).expect("GPU memory");
    write(&mut buffer, bytes);
    buffer
}

pub fn write(buffer: &mut DeviceBuffer, bytes: &[u8]) {
    assert_eq!(buffer.len(), bytes.len());
    // SAFETY: both ranges have this length, and the copy ends before the stream is idle.
    on(buffer.gpu(), || unsafe {
        if !bytes.is_empty() {
            sys::cuMemcpyHtoD_v2(buffer.address(), bytes.as_ptr().cast(), bytes.len()).result()?;
        }
        sys::cuStreamSynchronize(ptr::null_mut()).result()
    });
}

/// What the buffer holds at this moment. It does not wait for copies on the SDK's streams.
pub fn read(buffer: &DeviceBuffer) -> Vec<u8> {
    let mut bytes = vec![0; buffer.len()];
    if !bytes.is_empty() {
        on(buffer.gpu(), || {
            // SAFETY: both ranges have this length, and the call returns when the copy has ended.
            unsafe { sys::cuMemcpyDtoH_v2(bytes.as_mut_ptr().cast(), buffer.address(), bytes.len()) }.result()
        });
    }
    bytes
}

pub fn read_any(buffer: &AnyBuffer) -> Vec<u8> {
    match buffer {
        AnyBuffer::Host(buffer) => buffer.to_vec(),
        AnyBuffer::Device(buffer) => read(buffer),
    }
}

/// A stream that is busy, as with a long kernel, until it is told to go on.
///
/// Meanwhile a real driver may block whatever frees or pins memory.
pub struct BusyStream {
    gpu: Gpu,
    stream: usize,
    busy: Option<mpsc::Sender<()>>,
}

impl BusyStream {
    pub fn new(gpu: Gpu) -> Self {
        unsafe extern "C" fn wait(receiver: *mut c_void) {
            // SAFETY: it is the box from below, and the driver calls this once.
            let _ = unsafe { Box::from_raw(receiver.cast::<mpsc::Receiver<()>>()) }.recv();
        }
        let ((busy, receiver), mut stream) = (mpsc::channel::<()>(), ptr::null_mut());
        // SAFETY: the driver writes only to `stream`, and passes the box on.
        on(gpu, || unsafe {
            sys::cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32).result()?;
            sys::cuLaunchHostFunc(stream, Some(wait), Box::into_raw(Box::new(receiver)).cast()).result()
        });
        Self { gpu, stream: stream.expose_provenance(), busy: Some(busy) }
    }

    /// Queues work that fills `buffer`, and makes this its stream. The buffer must outlive this value.
    pub fn fill_later(&self, buffer: DeviceBuffer, byte: u8) -> DeviceBuffer {
        // SAFETY: the stream is never destroyed, and dropping `self` waits for the work.
        unsafe {
            on(self.gpu, || sys::cuMemsetD8Async(buffer.address(), byte, buffer.len(), self.raw()).result());
            buffer.after(After::Stream(RawStream::new(self.stream)))
        }
    }

    /// Lets the stream go on, and waits until it is idle.
    pub fn finish(&mut self) {
        self.busy = None;
        // SAFETY: the stream is never destroyed.
        on(self.gpu, || unsafe { sys::cuStreamSynchronize(self.raw()) }.result());
    }

    fn raw(&self) -> sys::CUstream {
        ptr::with_exposed_provenance_mut(self.stream)
    }
}

impl Drop for BusyStream {
    fn drop(&mut self) {
        self.finish();
    }
}

fn on(gpu: Gpu, work: impl FnOnce() -> Result<(), cudarc::driver::DriverError>) {
    let (mut device, mut context) = (0, ptr::null_mut());
    // SAFETY: the driver is initialised, and writes only to these variables.
    unsafe {
        sys::cuDeviceGet(&mut device, gpu.ordinal() as i32).result().expect("find the GPU");
        sys::cuDevicePrimaryCtxRetain(&mut context, device).result().expect("open the GPU");
        sys::cuCtxPushCurrent_v2(context).result().expect("select the GPU");
        work().expect("a call to the driver");
        sys::cuCtxPopCurrent_v2(&mut context).result().expect("leave the GPU");
    }
}
