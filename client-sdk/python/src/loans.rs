//! Lends Python's memory to one call without a copy, and knows when all of it is back.
#![allow(unsafe_code)]

use std::{any::Any, ops::Range, sync::Arc};

use headrace::{Buffer, Buffers};
use headrace_fabric::{HUGE_PAGE_BYTES, Scatter};
use pyo3::{
    exceptions::PyMemoryError,
    ffi,
    prelude::*,
    types::{PyList, PyTuple},
};
use rustix::mm::{Advice, madvise};
use tokio::sync::oneshot;

use crate::{export::Export, registered, results::invalid};

pub struct Loans {
    exports: Vec<Export>,
    /// Every lent buffer holds this sender, so the receiver wakes when the last one is dropped.
    guard: Arc<dyn Any + Send + Sync>,
    returned: oneshot::Receiver<()>,
}

/// One key's memory: a buffer, or several that are used as one run of bytes.
pub struct Lent(Scatter);

impl Buffers for Lent {
    fn into_scatter(self) -> Scatter {
        self.0
    }

    fn from_scatter(scatter: Scatter) -> Self {
        Self(scatter)
    }
}

impl Lent {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Takes up to `len` bytes from the front.
    pub fn split_to(&mut self, len: usize) -> Self {
        Self(self.0.split_to(len.min(self.0.len())))
    }
}

impl Loans {
    /// Memory for a call to read.
    pub fn sources(objects: &[Bound<'_, PyAny>]) -> PyResult<(Self, Vec<Lent>)> {
        Self::lend_all(objects, Export::readable)
    }

    /// Memory for a call to fill.
    pub fn destinations(objects: &[Bound<'_, PyAny>]) -> PyResult<(Self, Vec<Lent>)> {
        let (loans, lent) = Self::lend_all(objects, Export::writable)?;
        let mut ranges: Vec<Range<usize>> =
            loans.exports.iter().map(Export::addresses).filter(|range| !range.is_empty()).collect();
        ranges.sort_unstable_by_key(|range| range.start);
        if ranges.windows(2).any(|pair| pair[1].start < pair[0].end) {
            return Err(invalid("two destination buffers overlap; give each key memory of its own"));
        }
        Ok((loans, lent))
    }

    pub fn source(object: &Bound<'_, PyAny>) -> PyResult<(Self, Lent)> {
        Self::sources(std::slice::from_ref(object)).map(|(loans, mut lent)| (loans, lent.remove(0)))
    }

    pub fn destination(object: &Bound<'_, PyAny>) -> PyResult<(Self, Lent)> {
        Self::destinations(std::slice::from_ref(object)).map(|(loans, mut lent)| (loans, lent.remove(0)))
    }

    /// A new `bytes` for a call to fill. Python must not see it unless the call has filled all of it.
    pub fn new_bytes(py: Python<'_>, len: u64) -> PyResult<(Self, Lent, Py<PyAny>)> {
        // SAFETY: a null pointer asks for uninitialised contents, and the result is a new reference or null.
        let bytes =
            unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyBytes_FromStringAndSize(std::ptr::null(), len as _)) };
        let bytes = bytes.map_err(|_| PyMemoryError::new_err(format!("no memory for {len} bytes; read a range")))?;
        let (loans, lent) = Self::source(&bytes)?;
        let (start, Range { start: first, end }) = (loans.exports[0].start(), loans.exports[0].addresses());
        let huge = first.next_multiple_of(HUGE_PAGE_BYTES)..end - end % HUGE_PAGE_BYTES;
        if !huge.is_empty() {
            // Touching small pages for the first time costs more than the transfer.
            // SAFETY: the range lies in the new object, and the advice changes no contents.
            let _ = unsafe { madvise(start.as_ptr().with_addr(huge.start).cast(), huge.len(), Advice::LinuxHugepage) };
        }
        Ok((loans, lent, bytes.unbind()))
    }

    /// Waits until every lent buffer has been dropped. Only then may the exports be released.
    pub async fn returned(self) -> Vec<Export> {
        drop(self.guard);
        let _ = self.returned.await;
        self.exports
    }

    fn lend_all(
        objects: &[Bound<'_, PyAny>],
        export: impl Fn(&Bound<'_, PyAny>) -> PyResult<Export>,
    ) -> PyResult<(Self, Vec<Lent>)> {
        let (sender, returned) = oneshot::channel();
        let mut loans = Self { exports: Vec::with_capacity(objects.len()), guard: Arc::new(sender), returned };
        let mut lent = Vec::with_capacity(objects.len());
        for object in objects {
            lent.push(Lent(if object.is_exact_instance_of::<PyList>() || object.is_exact_instance_of::<PyTuple>() {
                object.try_iter()?.map(|piece| Ok(loans.lend(export(&piece?)?))).collect::<PyResult<_>>()?
            } else {
                loans.lend(export(object)?).into()
            }));
        }
        Ok((loans, lent))
    }

    fn lend(&mut self, export: Export) -> Buffer {
        let (start, addresses, guard) = (export.start(), export.addresses(), self.guard.clone());
        self.exports.push(export);
        // SAFETY: a call that has been polled keeps its exports until `returned`, and one that has not never touches
        // the memory. Destinations are writable and apart. As with `readinto`, the program keeps off them meanwhile.
        unsafe { Buffer::lent(start, addresses.len(), registered::containing(&addresses), guard) }
    }
}
