//! Stands in for the CUDA driver, with two GPUs, so that the GPU path is tested on machines that have none.
//!
//! It is as awkward as a real one may be. The CPU cannot read device memory. Copies end late, in the order of their
//! stream. Pinned memory stays on the pages that it had when it was pinned. A call from a forked child, or a copy that
//! outlives its device memory, ends the process.
//!
//! `HEADRACE_TEST_SKIP_WAITS=copies` or `callers` makes events pass at once on the streams that have copies, or on all
//! others. That is the same as taking a wait out of the SDK, and shows that the tests would notice.
#![allow(unsafe_code, non_snake_case)]
#![allow(clippy::missing_safety_doc, reason = "each function has the contract of the driver's own")]

mod memory;
mod streams;

use std::{
    cell::RefCell,
    ffi::{c_char, c_int, c_uint},
    sync::OnceLock,
};

use cudarc::driver::sys::CUresult::{self, *};

const GPUS: c_int = 2;

static PROCESS: OnceLock<u32> = OnceLock::new();

thread_local! {
    /// The thread's stack of contexts. A context is its GPU's ordinal plus one.
    static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

fn misuse(what: &str) -> ! {
    eprintln!("the CUDA stand-in was misused: {what}");
    std::process::abort()
}

/// Runs the body of any call but `cuInit`.
fn call(body: impl FnOnce() -> Result<(), CUresult>) -> CUresult {
    match PROCESS.get() {
        None => CUDA_ERROR_NOT_INITIALIZED,
        Some(&process) if process != std::process::id() => misuse("a forked child called it"),
        Some(_) => body().err().unwrap_or(CUDA_SUCCESS),
    }
}

/// Runs the body of a call that returns one value through a pointer.
unsafe fn answer<T>(out: *mut T, body: impl FnOnce() -> Result<T, CUresult>) -> CUresult {
    // SAFETY: the driver's caller vouches for the pointer.
    call(|| body().map(|value| unsafe { out.write(value) }))
}

fn current_gpu() -> Result<usize, CUresult> {
    CONTEXTS.with_borrow(|stack| stack.last().map(|context| context - 1)).ok_or(CUDA_ERROR_INVALID_CONTEXT)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuInit(_flags: c_uint) -> CUresult {
    PROCESS.get_or_init(std::process::id);
    call(|| Ok(()))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuGetErrorString(_error: c_uint, text: *mut *const c_char) -> CUresult {
    // SAFETY: the caller vouches for the pointer.
    unsafe { text.write(c"the stand-in refused".as_ptr()) };
    CUDA_SUCCESS
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuDeviceGetCount(count: *mut c_int) -> CUresult {
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(count, || Ok(GPUS)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuDeviceGet(device: *mut c_int, ordinal: c_int) -> CUresult {
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(device, || (0..GPUS).contains(&ordinal).then_some(ordinal).ok_or(CUDA_ERROR_INVALID_DEVICE)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuDevicePrimaryCtxRetain(context: *mut usize, device: c_int) -> CUresult {
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(context, || Ok(device as usize + 1)) }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxPushCurrent_v2(context: usize) -> CUresult {
    call(|| {
        CONTEXTS.with_borrow_mut(|stack| stack.push(context));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuCtxPopCurrent_v2(context: *mut usize) -> CUresult {
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(context, || CONTEXTS.with_borrow_mut(Vec::pop).ok_or(CUDA_ERROR_INVALID_CONTEXT)) }
}

/// There are no graphs here, so the mode has no effect.
#[unsafe(no_mangle)]
pub extern "C" fn cuThreadExchangeStreamCaptureMode(_mode: *mut c_uint) -> CUresult {
    call(|| Ok(()))
}
