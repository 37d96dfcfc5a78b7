//! Registered memory, found again by address, so that any view into it shares its one registration.
#![allow(unsafe_code)]

use std::{
    collections::BTreeMap,
    ffi::c_int,
    ops::Range,
    sync::{Arc, Mutex, MutexGuard},
};

use headrace::{Buffer, Region};
use pyo3::{ffi, prelude::*, types::PyMemoryView};

use crate::{bytes::fill_view, export::Export, results::invalid};

/// Disjoint ranges by their start. Only locked with the GIL, so never while another thread forks.
static REGISTERED: Mutex<BTreeMap<usize, Arc<Buffer>>> = Mutex::new(BTreeMap::new());

fn registered() -> MutexGuard<'static, BTreeMap<usize, Arc<Buffer>>> {
    REGISTERED.lock().expect("no holder panics")
}

/// The last registered range that shares a byte with `addresses`.
fn overlapping(addresses: &Range<usize>) -> Option<Arc<Buffer>> {
    let registered = registered();
    let (start, memory) = registered.range(..addresses.end).next_back()?;
    (start + memory.len() > addresses.start && !addresses.is_empty()).then(|| memory.clone())
}

pub fn containing(addresses: &Range<usize>) -> Option<Arc<Buffer>> {
    overlapping(addresses)
        .filter(|memory| memory.address() <= addresses.start && addresses.end <= memory.address() + memory.len())
}

/// Memory that stays registered for as long as this lives.
#[pyclass(module = "headrace._native", frozen)]
pub struct Memory(Arc<Buffer>);

impl Memory {
    pub fn new(buffer: Buffer) -> Self {
        let memory = Arc::new(buffer);
        if !memory.is_empty() {
            registered().insert(memory.address(), memory.clone());
        }
        Self(memory)
    }

    /// Registers an object's memory, unless it already is.
    pub fn foreign(py: Python<'_>, client: &headrace::Client, export: Export) -> PyResult<Option<Self>> {
        let addresses = export.addresses();
        if addresses.is_empty() || containing(&addresses).is_some() {
            return Ok(None);
        }
        if overlapping(&addresses).is_some() {
            return Err(invalid("part of this memory is already registered; unregister that part first"));
        }
        // SAFETY: the export keeps the range valid, and it is only reached through views that calls are lent.
        let region = unsafe { Region::foreign(export.start(), addresses.len(), export) };
        // Pinning can take seconds, in which another thread may have registered the same memory.
        let buffer = py.detach(|| client.register(region));
        Ok(overlapping(&addresses).is_none().then(|| Self::new(buffer)))
    }

    pub fn addresses(&self) -> Range<usize> {
        self.0.address()..self.0.address() + self.0.len()
    }

    pub fn into_view(self, py: Python<'_>) -> PyResult<Bound<'_, PyMemoryView>> {
        PyMemoryView::from(Bound::new(py, self)?.as_any())
    }
}

#[pymethods]
impl Memory {
    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        // SAFETY: the interpreter provides the view, and `this` owns the memory, which Rust itself never writes to.
        unsafe { fill_view(this.as_any(), &raw const **this.get().0, true, view, flags) }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            registered().remove(&self.0.address());
        }
    }
}
