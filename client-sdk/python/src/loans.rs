//! Lends Python's memory to one call without a copy, and knows when all of it is back.
#![allow(unsafe_code)]

use std::{any::Any, ops::Range, sync::Arc};

use headrace::{AnyBuffer, Buffer, Memory};
use headrace_fabric::Scatter;
use pyo3::{
    exceptions::PyMemoryError,
    ffi,
    prelude::*,
    types::{PyList, PyTuple},
};
use tokio::sync::oneshot;

use crate::{
    export::Export,
    gpu::{Events, GpuArray},
    registered,
    results::invalid,
};

pub struct Loans {
    held: Vec<Held>,
    /// Every lent buffer holds this sender, so the receiver wakes when the last one is dropped.
    guard: Arc<dyn Any + Send + Sync>,
    returned: oneshot::Receiver<()>,
}

/// One of Python's buffers or arrays, whose memory stays in place while this lives. Dropping it needs the GIL.
pub enum Held {
    Host(Export),
    Gpu(GpuArray),
}

impl Held {
    /// CUDA gives host and GPU memory one address space.
    fn addresses(&self) -> Range<usize> {
        match self {
            Self::Host(export) => export.addresses(),
            Self::Gpu(array) => array.address as usize..array.address as usize + array.size,
        }
    }
}

/// Finds the memory of a call's objects.
struct Finder<'py> {
    will_write: bool,
    /// A `headrace._tensors.Finder`, made for the first object that needs one.
    arrays: Option<Bound<'py, PyAny>>,
}

impl<'py> Finder<'py> {
    fn hold(&mut self, object: &Bound<'py, PyAny>) -> PyResult<Held> {
        let on_host = || if self.will_write { Export::writable(object) } else { Export::readable(object) };
        // CuPy's and JAX's arrays have the buffer protocol too, which fails for those on a GPU.
        let as_buffer = match Export::is_offered_by(object).then(on_host) {
            Some(Ok(export)) => return Ok(Held::Host(export)),
            failed => failed,
        };
        let arrays = match &self.arrays {
            Some(arrays) => arrays,
            None => &object.py().import("headrace._tensors")?.call_method1("Finder", (self.will_write,))?,
        };
        let held = match arrays.call_method1("on_gpu", (object,))?.extract()? {
            Some(array) => Held::Gpu(array),
            None => Held::Host(as_buffer.unwrap_or_else(on_host)?),
        };
        self.arrays = Some(arrays.clone());
        Ok(held)
    }
}

impl Loans {
    /// Memory for a call to read. Each object is a buffer, or a list of them that is used as one run of bytes.
    pub fn sources(objects: &[Bound<'_, PyAny>]) -> PyResult<(Self, Vec<Memory>)> {
        Self::lend_all(objects, false)
    }

    /// Memory for a call to fill.
    pub fn destinations(objects: &[Bound<'_, PyAny>]) -> PyResult<(Self, Vec<Memory>)> {
        let (loans, lent) = Self::lend_all(objects, true)?;
        let mut ranges: Vec<Range<usize>> =
            loans.held.iter().map(Held::addresses).filter(|range| !range.is_empty()).collect();
        ranges.sort_unstable_by_key(|range| range.start);
        if ranges.windows(2).any(|pair| pair[1].start < pair[0].end) {
            return Err(invalid("two destination buffers overlap; give each key or range memory of its own"));
        }
        Ok((loans, lent))
    }

    pub fn source(object: &Bound<'_, PyAny>) -> PyResult<(Self, Memory)> {
        Self::sources(std::slice::from_ref(object)).map(|(loans, mut lent)| (loans, lent.remove(0)))
    }

    pub fn destination(object: &Bound<'_, PyAny>) -> PyResult<(Self, Memory)> {
        Self::destinations(std::slice::from_ref(object)).map(|(loans, mut lent)| (loans, lent.remove(0)))
    }

    /// A new `bytes` for a call to fill. Python must not see it unless the call has filled all of it.
    pub fn new_bytes(py: Python<'_>, len: u64) -> PyResult<(Self, Memory, Py<PyAny>)> {
        // SAFETY: a null pointer asks for uninitialised contents, and the result is a new reference or null.
        let bytes =
            unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyBytes_FromStringAndSize(std::ptr::null(), len as _)) };
        let bytes = bytes.map_err(|_| PyMemoryError::new_err(format!("no memory for {len} bytes; read a range")))?;
        crate::export::prefer_huge_pages(&bytes)?;
        let (loans, lent) = Self::source(&bytes)?;
        Ok((loans, lent, bytes.unbind()))
    }

    /// Waits until every lent buffer has been dropped. Only then may Python's objects be released.
    pub async fn returned(self) -> Vec<Held> {
        drop(self.guard);
        let _ = self.returned.await;
        self.held
    }

    fn lend_all(objects: &[Bound<'_, PyAny>], will_write: bool) -> PyResult<(Self, Vec<Memory>)> {
        let mut finder = Finder { will_write, arrays: None };
        let (mut held, mut counts) = (Vec::with_capacity(objects.len()), Vec::with_capacity(objects.len()));
        for object in objects {
            let before = held.len();
            if object.is_exact_instance_of::<PyList>() || object.is_exact_instance_of::<PyTuple>() {
                for piece in object.try_iter()? {
                    held.push(finder.hold(&piece?)?);
                }
            } else {
                held.push(finder.hold(object)?);
            }
            counts.push(held.len() - before);
        }

        let (sender, returned) = oneshot::channel();
        let loans = Self { held, guard: Arc::new(sender), returned };
        let (mut rest, mut events) = (&loans.held[..], Events::default());
        let lend = |count| loans.lend(rest.split_off(..count).expect("they were counted"), &mut events);
        let lent = counts.into_iter().map(lend).collect::<PyResult<_>>()?;
        Ok((loans, lent))
    }

    /// A call that has been polled keeps `self` until [`Self::returned`], and one that has not never touches the memory.
    /// Destinations are writable and apart. As with `readinto`, the program keeps off them meanwhile.
    fn lend(&self, pieces: &[Held], events: &mut Events) -> PyResult<Memory> {
        let on_host = |export: &Export| {
            let within = registered::containing(&export.addresses());
            // SAFETY: see above.
            unsafe { Buffer::lent(export.start(), export.addresses().len(), within, self.guard.clone()) }
        };
        if let [Held::Host(export)] = pieces {
            return Ok(Memory::Host(on_host(export).into()));
        }
        let buffers = pieces.iter().map(|piece| match piece {
            Held::Host(export) => Ok(on_host(export).into()),
            // An empty array need not have an address.
            Held::Gpu(GpuArray { size: 0, .. }) => Ok(Buffer::from(Vec::new()).into()),
            // SAFETY: see above. The array's owner keeps its stream too.
            Held::Gpu(array) => unsafe { events.lend(array, self.guard.clone()) }.map(AnyBuffer::Device),
        });
        Ok(buffers.collect::<PyResult<Scatter<AnyBuffer>>>()?.into())
    }
}
