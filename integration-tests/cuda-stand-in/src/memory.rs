//! Device memory, pinned host memory, and the copies between them.

use std::{
    collections::BTreeMap,
    ffi::{c_int, c_uint, c_void},
    ptr, slice,
    sync::{Arc, Weak},
};

use cudarc::driver::sys::{
    CUDA_MEMCPY2D, CUmemorytype, CUpointer_attribute,
    CUresult::{self, *},
};
use parking_lot::Mutex;

use crate::{answer, call, current_gpu, misuse, streams::Stream};

static ALLOCATIONS: Mutex<BTreeMap<usize, Arc<Allocation>>> = Mutex::new(BTreeMap::new());
/// By the address that was pinned: a second mapping of the same pages.
static PINNED: Mutex<BTreeMap<usize, Arc<Mapping>>> = Mutex::new(BTreeMap::new());

struct Allocation {
    gpu: usize,
    /// The addresses that the caller sees, where any access faults.
    addresses: Mapping,
    bytes: Mutex<Vec<u8>>,
}

struct Mapping {
    start: usize,
    len: usize,
}

impl Mapping {
    fn new(start: *mut c_void, len: usize) -> Option<Self> {
        (start != libc::MAP_FAILED).then(|| Self { start: start.expose_provenance(), len })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own.
        unsafe { libc::munmap(ptr::with_exposed_provenance_mut(self.start), self.len) };
    }
}

/// Part of an allocation, for work that runs later.
struct OnDevice {
    allocation: Weak<Allocation>,
    gpu: usize,
    offset: usize,
    len: usize,
}

impl OnDevice {
    fn find(address: u64, len: usize) -> Result<Self, CUresult> {
        let allocations = ALLOCATIONS.lock();
        let (start, allocation) = allocations.range(..=address as usize).next_back().ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let offset = address as usize - start;
        if offset + len > allocation.addresses.len {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        Ok(Self { allocation: Arc::downgrade(allocation), gpu: allocation.gpu, offset, len })
    }

    fn with(&self, work: impl FnOnce(&mut [u8])) {
        let allocation = self.allocation.upgrade().unwrap_or_else(|| misuse("device memory was freed during a copy"));
        work(&mut allocation.bytes.lock()[self.offset..][..self.len]);
    }
}

/// Queues a copy between `device` and `len` bytes at `host`.
///
/// # Safety
/// Those bytes must stay valid until the copy has run.
unsafe fn copy_later(
    stream: usize,
    device: OnDevice,
    (host, len): (usize, usize),
    copy: impl FnOnce(&mut [u8], *mut u8) + Send + 'static,
) -> Result<(), CUresult> {
    let stream = Stream::find(stream)?;
    if stream.gpu != device.gpu {
        return Err(CUDA_ERROR_INVALID_VALUE);
    }
    let pinned = PINNED.lock().range(..=host).next_back().map(|(start, pages)| (host - start, pages.clone()));
    let pinned = pinned.filter(|(offset, pages)| offset + len <= pages.len);
    stream.push_copy(move || {
        let host = pinned.as_ref().map_or(host, |(offset, pages)| pages.start + offset);
        device.with(|bytes| copy(bytes, ptr::with_exposed_provenance_mut(host)));
    });
    Ok(())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemAlloc_v2(address: *mut usize, len: usize) -> CUresult {
    let allocate = || {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the kernel picks the address.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, libc::PROT_NONE, flags, -1, 0) };
        let addresses = Mapping::new(start, len).ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
        let allocation = Allocation { gpu: current_gpu()?, addresses, bytes: Mutex::new(vec![0; len]) };
        ALLOCATIONS.lock().insert(start.addr(), Arc::new(allocation));
        Ok(start.addr())
    };
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(address, allocate) }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFree_v2(address: usize) -> CUresult {
    call(|| ALLOCATIONS.lock().remove(&address).map(drop).ok_or(CUDA_ERROR_INVALID_VALUE))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuPointerGetAttributes(
    count: c_uint,
    names: *const CUpointer_attribute,
    values: *const *mut c_int,
    address: u64,
) -> CUresult {
    call(|| {
        let Ok(OnDevice { gpu, .. }) = OnDevice::find(address, 1) else { return Ok(()) };
        for at in 0..count as usize {
            // SAFETY: the caller vouches for `count` names and as many places for their values.
            unsafe {
                values.add(at).read().write(match names.add(at).read() {
                    CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE => {
                        CUmemorytype::CU_MEMORYTYPE_DEVICE as c_int
                    }
                    CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL => gpu as c_int,
                    _ => return Err(CUDA_ERROR_NOT_SUPPORTED),
                });
            }
        }
        Ok(())
    })
}

/// Only shared memory can be mapped twice. It is also the only kind that the SDK ever gives new pages.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemHostRegister_v2(start: *mut c_void, len: usize, _flags: c_uint) -> CUresult {
    call(|| {
        current_gpu()?;
        // SAFETY: with an old length of 0, the caller's mapping stays as it is.
        let second = unsafe { libc::mremap(start, 0, len, libc::MREMAP_MAYMOVE) };
        PINNED.lock().extend(Mapping::new(second, len).map(|pages| (start.addr(), Arc::new(pages))));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemHostUnregister(start: usize) -> CUresult {
    call(|| {
        PINNED.lock().remove(&start);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyHtoDAsync_v2(to: u64, from: usize, len: usize, stream: usize) -> CUresult {
    // SAFETY: the caller vouches for the host memory.
    call(|| unsafe {
        let copy = move |to: &mut [u8], from: *mut u8| to.copy_from_slice(slice::from_raw_parts(from, len));
        copy_later(stream, OnDevice::find(to, len)?, (from, len), copy)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyDtoHAsync_v2(to: usize, from: u64, len: usize, stream: usize) -> CUresult {
    // SAFETY: the caller vouches for the host memory.
    call(|| unsafe {
        copy_later(stream, OnDevice::find(from, len)?, (to, len), move |from, to| to.copy_from(from.as_ptr(), len))
    })
}

/// Only from rows in host memory to packed rows on the device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpy2DAsync_v2(copy: &CUDA_MEMCPY2D, stream: usize) -> CUresult {
    let &CUDA_MEMCPY2D { srcHost, srcPitch: stride, dstDevice, WidthInBytes: width, Height: count, .. } = copy;
    call(|| {
        if copy.srcMemoryType != CUmemorytype::CU_MEMORYTYPE_HOST || copy.dstPitch != width || stride < width {
            return Err(CUDA_ERROR_NOT_SUPPORTED);
        }
        let (to, from) = (OnDevice::find(dstDevice, width * count)?, srcHost.expose_provenance());
        // SAFETY: the caller vouches for the host memory.
        unsafe {
            copy_later(stream, to, (from, (count - 1) * stride + width), move |to, from| {
                for (row, to) in to.chunks_mut(width).enumerate() {
                    to.copy_from_slice(slice::from_raw_parts(from.add(row * stride), width));
                }
            })
        }
    })
}

/// Stands for a kernel of the caller's.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemsetD8Async(address: u64, byte: u8, len: usize, stream: usize) -> CUresult {
    call(|| {
        let device = OnDevice::find(address, len)?;
        Stream::find(stream).map(|stream| stream.push(move || device.with(|bytes| bytes.fill(byte))))
    })
}

/// Like the driver's, this waits for the default stream and no other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyHtoD_v2(to: u64, from: *const u8, len: usize) -> CUresult {
    call(|| {
        Stream::find(0)?.synchronize();
        // SAFETY: the caller vouches for the host memory.
        OnDevice::find(to, len).map(|to| to.with(|to| to.copy_from_slice(unsafe { slice::from_raw_parts(from, len) })))
    })
}

/// As above.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyDtoH_v2(to: *mut u8, from: u64, len: usize) -> CUresult {
    call(|| {
        Stream::find(0)?.synchronize();
        // SAFETY: the caller vouches for the host memory.
        OnDevice::find(from, len).map(|from| from.with(|from| unsafe { to.copy_from(from.as_ptr(), len) }))
    })
}
