//! The GPU arrays of one call, each with an event that marks the work which the caller had queued for it.
#![allow(unsafe_code)]

use std::{any::Any, collections::HashMap, io, sync::Arc};

use headrace::{After, DeviceBuffer, Event, Gpu, RawStream};
use headrace_fabric::device::Stream;
use pyo3::prelude::*;

use crate::results::{invalid, raise};

/// What `headrace._tensors.GpuArray` says of an array.
#[derive(FromPyObject)]
pub struct GpuArray {
    pub address: u64,
    pub size: usize,
    stream: usize,
    #[pyo3(attribute("owner"))]
    _owner: Py<PyAny>,
}

/// Events are recorded here, on the caller's thread, because that is where "the current stream" has its meaning.
#[derive(Default)]
pub struct Events(HashMap<(usize, usize), Event>);

impl Events {
    /// Every array of the call must have been found before the first is lent, or an event could come too early.
    ///
    /// # Safety
    /// As for [`DeviceBuffer::foreign`], and the array's stream must exist.
    pub unsafe fn lend(&mut self, array: &GpuArray, guard: Arc<dyn Any + Send + Sync>) -> PyResult<DeviceBuffer> {
        let &GpuArray { address, size, stream, .. } = array;
        // SAFETY: the caller vouches for the memory and the stream.
        let (buffer, raw) =
            unsafe { (DeviceBuffer::foreign(address, size, guard).map_err(failed)?, RawStream::new(stream)) };
        let key = (buffer.gpu().ordinal(), stream);
        let event = match self.0.get(&key) {
            Some(event) => event.clone(),
            None => Event::record(buffer.gpu(), raw).map_err(failed)?,
        };
        self.0.insert(key, event.clone());
        Ok(buffer.after(After::Event(event)))
    }
}

/// A new CUDA stream, for a DLPack producer to order after its own.
#[pyclass(module = "headrace._native", frozen)]
pub struct GpuStream(Stream);

#[pymethods]
impl GpuStream {
    #[new]
    fn new(ordinal: usize) -> PyResult<Self> {
        Gpu::open(ordinal).and_then(Stream::new).map(Self).map_err(failed)
    }

    #[getter]
    fn handle(&self) -> usize {
        self.0.handle()
    }
}

fn failed(error: io::Error) -> PyErr {
    if error.kind() == io::ErrorKind::InvalidInput { invalid(error.to_string()) } else { raise(error.into()) }
}
