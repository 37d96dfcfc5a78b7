//! The result of a get: the SDK's own memory, which Python reads without a copy.
#![allow(unsafe_code)]

use std::ffi::c_int;

use pyo3::{
    IntoPyObjectExt,
    exceptions::PyAttributeError,
    ffi,
    prelude::*,
    pyclass::CompareOp,
    types::{PyBytes, PyMemoryView, PySlice, PyType},
};

use crate::{export::Export, fork::ProcessLocal};

/// How much of a value its `repr` shows.
const SHOWN_BYTES: usize = 64;

/// Read-only bytes with the buffer protocol. It compares, hashes and pickles as `bytes`, and has its methods.
#[pyclass(module = "headrace", frozen, sequence)]
pub struct Bytes(ProcessLocal<headrace::Bytes>);

impl From<headrace::Bytes> for Bytes {
    fn from(bytes: headrace::Bytes) -> Self {
        Self(ProcessLocal::new(bytes))
    }
}

#[pymethods]
impl Bytes {
    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        // SAFETY: the interpreter provides the view, and `this` owns the memory.
        unsafe { fill_view(this.as_any(), &raw const **this.get().0.inherited(), false, view, flags) }
    }

    fn __len__(&self) -> usize {
        self.0.inherited().len()
    }

    fn __bytes__<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, self.0.inherited())
    }

    fn __richcmp__(&self, other: &Bound<'_, PyAny>, operator: CompareOp) -> PyResult<Py<PyAny>> {
        let Ok(export) = PyMemoryView::from(other).and_then(|view| Export::readable(&view)) else {
            return Ok(other.py().NotImplemented());
        };
        // SAFETY: the export keeps the range valid.
        let theirs = unsafe { std::slice::from_raw_parts(export.start().as_ptr(), export.addresses().len()) };
        operator.matches(self.0.inherited()[..].cmp(theirs)).into_py_any(other.py())
    }

    // As on `bytes`, these are a sequence's operators. A number's would take `+=` away from a `bytearray`.
    fn __concat__<'py>(&self, other: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.__bytes__(other.py()).add(other)
    }

    fn __repeat__<'py>(&self, py: Python<'py>, count: isize) -> PyResult<Bound<'py, PyAny>> {
        self.__bytes__(py).mul(count)
    }

    fn __hash__(&self, py: Python<'_>) -> PyResult<isize> {
        self.__bytes__(py).hash()
    }

    fn __getitem__<'py>(this: &Bound<'py, Self>, index: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let item = PyMemoryView::from(this.as_any())?.get_item(index)?;
        if index.is_instance_of::<PySlice>() { item.call_method0("tobytes") } else { Ok(item) }
    }

    fn __contains__(&self, part: &Bound<'_, PyAny>) -> PyResult<bool> {
        self.__bytes__(part.py()).contains(part)
    }

    fn __getattr__<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
        // Libraries probe for attributes, which must not cost a copy.
        if name.starts_with('_') || !py.get_type::<PyBytes>().hasattr(name)? {
            return Err(PyAttributeError::new_err(format!("'headrace.Bytes' object has no attribute '{name}'")));
        }
        self.__bytes__(py).getattr(name)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (Bound<'py, PyBytes>,)) {
        (py.get_type::<PyBytes>(), (self.__bytes__(py),))
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        let bytes = self.0.inherited();
        let shown = PyBytes::new(py, &bytes[..bytes.len().min(SHOWN_BYTES)]).repr()?;
        let rest = if bytes.len() > SHOWN_BYTES { format!("... {} bytes", bytes.len()) } else { String::new() };
        Ok(format!("Bytes({shown}{rest})"))
    }
}

/// Answers a request of the buffer protocol.
///
/// # Safety
/// `view` is valid for writing, and `memory` for as long as `owner` lives.
pub unsafe fn fill_view(
    owner: &Bound<'_, PyAny>,
    memory: *const [u8],
    writable: bool,
    view: *mut ffi::Py_buffer,
    flags: c_int,
) -> PyResult<()> {
    let (start, len) = (memory.cast_mut().cast(), memory.len() as isize);
    // SAFETY: the view takes a reference to the owner, and the caller vouches for the rest.
    match unsafe { ffi::PyBuffer_FillInfo(view, owner.as_ptr(), start, len, (!writable).into(), flags) } {
        0 => Ok(()),
        _ => Err(PyErr::fetch(owner.py())),
    }
}
