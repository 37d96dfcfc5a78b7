//! Copies between host memory and buffers of any kind. A GPU's copy cannot be called off, so its memory is owned here
//! until it has ended.
#![allow(unsafe_code)]

use std::{io, marker::PhantomData, ops::Range, ptr};

use cudarc::driver::sys::{self, CUmemorytype};

use super::{AnyBuffer, DeviceBuffer, Event, Gpu, RawStream, gpu::check};
use crate::{Divisible, Scatter, shared::is_retired};

/// `count` runs of `width` bytes. The first is at `start`, and each next one starts `stride` bytes later.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    pub start: usize,
    pub width: usize,
    pub stride: usize,
    pub count: usize,
}

impl Rows {
    pub fn one(start: usize, width: usize) -> Self {
        Self { start, width, stride: width, count: 1 }
    }

    /// From the first byte to the last.
    fn extent(&self) -> Range<usize> {
        self.start..self.start + (self.count - 1) * self.stride + self.width
    }
}

/// Runs the copies that `start` makes within `memory`, and gives that back once they have all ended, with any result.
/// They do not wait for a buffer's [earlier work](super::earlier_work).
///
/// Dropping the future blocks until they have ended, which takes no longer than the GPU needs for the copies that are
/// already queued.
pub async fn transfer<T: 'static>(
    memory: T,
    start: impl for<'a> FnOnce(&'a mut T, &mut Queue<'a>) -> io::Result<()>,
) -> (T, io::Result<()>) {
    // The box keeps even bytes that lie within `T` itself in place. It is declared first, to be dropped last.
    let mut memory = Box::new(memory);
    let mut queue = Queue { streams: Vec::new(), spills: Vec::new(), memory: PhantomData };
    let mut result = start(&mut memory, &mut queue);
    for (gpu, stream) in queue.streams.clone() {
        let ended = async { Event::record(gpu, stream)?.wait().await };
        match ended.await {
            Ok(()) => queue.streams.retain(|&waited| waited != (gpu, stream)),
            Err(error) => result = result.and(Err(error)),
        }
    }
    drop(queue);
    (*memory, result)
}

/// The copies of one [`transfer`]. Those within host memory end at once.
pub struct Queue<'a> {
    /// The streams that may still have copies of this transfer.
    streams: Vec<(Gpu, RawStream)>,
    /// Bytes that had to be moved before a GPU could read them.
    spills: Vec<Vec<u8>>,
    /// Invariant, so that nothing with a shorter life than the transfer's memory can be queued.
    memory: PhantomData<fn(&'a ()) -> &'a ()>,
}

impl<'a> Queue<'a> {
    /// Fills the first `len` bytes of `target` from `source`. `rows` says where in `source` a range of them lies.
    pub fn scatter<I: IntoIterator<Item = Rows>>(
        &mut self,
        source: &'a [u8],
        target: &'a mut Scatter<AnyBuffer>,
        len: usize,
        rows: impl Fn(Range<usize>) -> I,
    ) -> io::Result<()> {
        let mut done = 0;
        for buffer in target.buffers_mut() {
            let taken = buffer.size().min(len - done);
            let mut at = 0;
            for rows in rows(done..done + taken).into_iter().filter(|rows| rows.width * rows.count > 0) {
                let (bytes, written) = (&source[rows.extent()], at..at + rows.width * rows.count);
                assert!(written.end <= taken, "the rows do not fit their buffer");
                at = written.end;
                match buffer {
                    AnyBuffer::Host(buffer) => {
                        for (to, from) in buffer[written].chunks_mut(rows.width).zip(bytes.chunks(rows.stride)) {
                            to.copy_from_slice(&from[..rows.width]);
                        }
                    }
                    AnyBuffer::Device(buffer) => self.upload(bytes, rows, buffer, written.start)?,
                }
            }
            done += taken;
        }
        Ok(())
    }

    /// Fills `target` with the bytes of `source` from `offset` on.
    pub fn gather(
        &mut self,
        source: &'a Scatter<AnyBuffer>,
        mut offset: usize,
        mut target: &'a mut [u8],
    ) -> io::Result<()> {
        assert!(!is_retired(target), "a GPU would write to the pages that this memory used to have");
        for buffer in source.buffers() {
            let skipped = offset.min(buffer.size());
            offset -= skipped;
            let to = target.split_off_mut(..target.len().min(buffer.size() - skipped)).expect("within the slice");
            match buffer {
                _ if to.is_empty() => {}
                AnyBuffer::Host(buffer) => to.copy_from_slice(&buffer[skipped..][..to.len()]),
                AnyBuffer::Device(buffer) => {
                    let (gpu, from) = (buffer.gpu(), buffer.address() + skipped as u64);
                    // SAFETY: both ranges lie in the transfer's memory, which it keeps until the copy has ended.
                    self.start(gpu, gpu.downloads(), |stream| unsafe {
                        sys::cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), stream)
                    })?;
                }
            }
        }
        assert!(target.is_empty(), "the source is too short");
        Ok(())
    }

    /// `bytes` are the extent of `rows`, which fit `target` from `offset` on.
    fn upload(&mut self, bytes: &'a [u8], rows: Rows, target: &DeviceBuffer, offset: usize) -> io::Result<()> {
        let mut from = bytes.as_ptr();
        if is_retired(bytes) {
            // The driver pinned the pages that these addresses had before, and would copy those.
            self.spills.push(bytes.to_vec());
            from = self.spills.last().expect("just pushed").as_ptr();
        }
        let (gpu, to) = (target.gpu(), target.address() + offset as u64);
        if rows.count == 1 {
            // SAFETY: both ranges lie in the transfer's memory or in a spill, which last until the copy has ended.
            return self.start(gpu, gpu.uploads(), |stream| unsafe {
                sys::cuMemcpyHtoDAsync_v2(to, from.cast(), rows.width, stream)
            });
        }
        let copy = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_HOST,
            srcHost: from.cast(),
            srcDevice: 0,
            srcArray: ptr::null_mut(),
            srcPitch: rows.stride,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
            dstHost: ptr::null_mut(),
            dstDevice: to,
            dstArray: ptr::null_mut(),
            dstPitch: rows.width,
            WidthInBytes: rows.width,
            Height: rows.count,
        };
        // SAFETY: as above.
        self.start(gpu, gpu.uploads(), |stream| unsafe { sys::cuMemcpy2DAsync_v2(&copy, stream) })
    }

    fn start(
        &mut self,
        gpu: Gpu,
        stream: RawStream,
        copy: impl FnOnce(sys::CUstream) -> sys::CUresult,
    ) -> io::Result<()> {
        let _current = gpu.enter()?;
        if !self.streams.contains(&(gpu, stream)) {
            self.streams.push((gpu, stream));
        }
        check("start a copy", copy(stream.as_ptr()))
    }
}

impl Drop for Queue<'_> {
    fn drop(&mut self) {
        for (gpu, stream) in &self.streams {
            if let Ok(_current) = gpu.enter() {
                // SAFETY: a GPU's own streams are never destroyed. This fails only if the GPU has stopped for good.
                unsafe { sys::cuStreamSynchronize(stream.as_ptr()) };
            }
        }
    }
}
