//! Sole ownership of a range of GPU memory.
#![allow(unsafe_code)]

use std::{any::Any, fmt, io, sync::Arc};

use cudarc::driver::sys;

use super::{After, Event, Gpu, RawStream, earlier_work, gpu::check};

/// A [`Buffer`](crate::Buffer) in GPU memory, which the CPU cannot dereference. A call waits for the default stream
/// before it touches the bytes, unless [`Self::after`] names other work.
///
/// ```compile_fail,E0608
/// fn first(buffer: headrace_fabric::device::DeviceBuffer) -> u8 {
///     buffer[0]
/// }
/// ```
pub struct DeviceBuffer {
    gpu: Gpu,
    address: u64,
    len: usize,
    pub(super) after: After,
    owner: Arc<dyn Any + Send + Sync>,
}

struct Allocation {
    gpu: Gpu,
    address: u64,
}

impl Gpu {
    /// Memory on this GPU, with arbitrary contents.
    pub fn allocate(self, len: usize) -> io::Result<DeviceBuffer> {
        let _current = self.enter()?;
        let mut address = 0;
        // SAFETY: the driver writes only to `address`. It refuses a length of 0.
        check(&format!("allocate {len} bytes"), unsafe { sys::cuMemAlloc_v2(&mut address, len.max(1)) })?;
        Ok(DeviceBuffer::new(self, address, len, Arc::new(Allocation { gpu: self, address })))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Ok(_current) = self.gpu.enter() {
            // SAFETY: every copy holds its buffer, and every buffer holds this.
            unsafe { sys::cuMemFree_v2(self.address) };
        }
    }
}

impl DeviceBuffer {
    /// GPU memory that something else allocated, such as a tensor. `owner` is dropped with the last part of the buffer,
    /// when no copy can reach it any more.
    ///
    /// # Safety
    /// The range must stay valid until `owner` is dropped. While a call has the buffer, no other work may write to the
    /// range, nor read it if the call writes.
    pub unsafe fn foreign(address: u64, len: usize, owner: Arc<dyn Any + Send + Sync>) -> io::Result<Self> {
        Ok(Self::new(Gpu::at(address)?, address, len, owner))
    }

    fn new(gpu: Gpu, address: u64, len: usize, owner: Arc<dyn Any + Send + Sync>) -> Self {
        Self { gpu, address, len, after: After::Stream(RawStream::DEFAULT), owner }
    }

    /// Makes calls wait for this work, in place of the default stream's.
    #[must_use]
    pub fn after(self, after: After) -> Self {
        Self { after, ..self }
    }

    pub fn gpu(&self) -> Gpu {
        self.gpu
    }

    /// The `CUdeviceptr` of the first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Takes the first `len` bytes as a buffer of their own.
    ///
    /// # Panics
    /// If the buffer is shorter.
    #[must_use]
    pub fn split_to(&mut self, len: usize) -> Self {
        assert!(len <= self.len, "cannot take {len} bytes of {}", self.len);
        let front = Self { len, after: self.after.clone(), owner: self.owner.clone(), ..*self };
        self.address += len as u64;
        self.len -= len;
        front
    }

    /// Undoes a split. Gives `next` back unless it starts where this buffer ends, in the same memory.
    pub fn join(&mut self, next: Self) -> Result<(), Self> {
        if !Arc::ptr_eq(&self.owner, &next.owner) || self.address + self.len as u64 != next.address {
            return Err(next);
        }
        self.len += next.len;
        Ok(())
    }

    /// Fills the front of the buffer with `bytes`, and blocks until they are there.
    ///
    /// # Panics
    /// If the buffer is shorter.
    pub fn copy_from_host(&mut self, bytes: &[u8]) -> io::Result<()> {
        // SAFETY: `copy_now` checks the length, and returns only once the copy has ended.
        self.copy_now(bytes.len(), self.gpu.uploads(), |stream| unsafe {
            sys::cuMemcpyHtoDAsync_v2(self.address, bytes.as_ptr().cast(), bytes.len(), stream)
        })
    }

    /// Fills `bytes` from the front of the buffer, and blocks until they are there.
    ///
    /// # Panics
    /// If the buffer is shorter.
    pub fn copy_to_host(&self, bytes: &mut [u8]) -> io::Result<()> {
        // SAFETY: as in `copy_from_host`.
        self.copy_now(bytes.len(), self.gpu.downloads(), |stream| unsafe {
            sys::cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), self.address, bytes.len(), stream)
        })
    }

    fn copy_now(
        &self,
        len: usize,
        stream: RawStream,
        start: impl FnOnce(sys::CUstream) -> sys::CUresult,
    ) -> io::Result<()> {
        assert!(len <= self.len, "cannot copy {len} bytes of {}", self.len);
        earlier_work([self])?.iter().try_for_each(Event::block)?;
        let _current = self.gpu.enter()?;
        check("start a copy", start(stream.as_ptr()))?;
        // SAFETY: a GPU's own streams are never destroyed.
        check("finish a copy", unsafe { sys::cuStreamSynchronize(stream.as_ptr()) })
    }
}

impl fmt::Debug for DeviceBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceBuffer({} bytes on {:?})", self.len, self.gpu)
    }
}
