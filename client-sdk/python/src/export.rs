//! A Python object's memory, held in place through the buffer protocol.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_int},
    mem::MaybeUninit,
    ops::Range,
    ptr::NonNull,
};

use headrace_fabric::HUGE_PAGE_BYTES;
use pyo3::{exceptions::PyTypeError, ffi, prelude::*, types::PyString};
use rustix::mm::{Advice, madvise};

use crate::results::invalid;

/// Contiguous plain bytes. While this lives, their object can neither free nor resize them.
pub struct Export(ffi::Py_buffer);

// SAFETY: only the address and length are read, and the release attaches to the interpreter.
unsafe impl Send for Export {}
// SAFETY: as above.
unsafe impl Sync for Export {}

impl Export {
    /// Whether the object's type has the buffer protocol.
    pub fn is_offered_by(object: &Bound<'_, PyAny>) -> bool {
        // SAFETY: the object is alive and this thread is attached.
        unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) != 0 }
    }

    pub fn readable(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        if !Self::is_offered_by(object) {
            if object.is_instance_of::<PyString>() {
                return Err(PyTypeError::new_err("expected a buffer, not str; encode() the text first"));
            }
            return Self::readable(&object.py().import("headrace._tensors")?.call_method1("as_buffer", (object,))?);
        }
        // numpy has no format for some plain types, such as datetime64 and bfloat16.
        let export =
            Self::request(object, ffi::PyBUF_FULL_RO).or_else(|_| Self::request(object, ffi::PyBUF_INDIRECT))?;
        // SAFETY: the view was just filled.
        if unsafe { ffi::PyBuffer_IsContiguous(&export.0, b'C' as _) } == 0 {
            return Err(invalid(
                "the buffer is not contiguous in C order; pass a copy, as from numpy.ascontiguousarray",
            ));
        }
        if export.holds_objects(object) {
            return Err(PyTypeError::new_err("the buffer holds Python objects, not data; use a plain element type"));
        }
        Ok(export)
    }

    pub fn writable(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let export = Self::readable(object)?;
        if export.0.readonly != 0 {
            let name = object.get_type().name()?;
            return Err(PyTypeError::new_err(format!(
                "this {name} is read-only; use a writable buffer, such as a bytearray or client.allocate()"
            )));
        }
        Ok(export)
    }

    pub fn start(&self) -> NonNull<u8> {
        NonNull::new(self.0.buf.cast()).unwrap_or(NonNull::dangling())
    }

    pub fn addresses(&self) -> Range<usize> {
        let start = self.start().as_ptr().addr();
        start..start + self.0.len as usize
    }

    fn request(object: &Bound<'_, PyAny>, flags: c_int) -> PyResult<Self> {
        let mut view = MaybeUninit::<ffi::Py_buffer>::uninit();
        // SAFETY: the object is alive, this thread is attached, and success fills the view. The protocol allows
        // releasing a copy of it, once the shape and strides that point into the original are put right.
        unsafe {
            if ffi::PyObject_GetBuffer(object.as_ptr(), view.as_mut_ptr(), flags) != 0 {
                return Err(PyErr::fetch(object.py()));
            }
            let points_into_itself = (*view.as_ptr()).shape.cast_const() == &raw const (*view.as_ptr()).len;
            let mut view = view.assume_init();
            if points_into_itself {
                (view.shape, view.strides) = Default::default();
            }
            Ok(Self(view))
        }
    }

    /// Overwriting such a buffer would crash the interpreter.
    fn holds_objects(&self, object: &Bound<'_, PyAny>) -> bool {
        if self.0.format.is_null() {
            let has_object = object.getattr("dtype").and_then(|dtype| dtype.getattr("hasobject")?.is_truthy());
            return has_object.unwrap_or(false);
        }
        // SAFETY: a format is a C string that lives as long as its view.
        let format = unsafe { CStr::from_ptr(self.0.format) }.to_bytes();
        // Field names stand between colons.
        format.split(|&byte| byte == b':').step_by(2).any(|codes| codes.contains(&b'O'))
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        // SAFETY: the view was filled and is released once. If the interpreter is gone, there is nothing to release.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut self.0) });
    }
}

/// For memory that nothing has touched yet. Touching small pages for the first time costs more than a transfer.
#[pyfunction]
pub fn prefer_huge_pages(buffer: &Bound<'_, PyAny>) -> PyResult<()> {
    let export = Export::readable(buffer)?;
    let Range { start, end } = export.addresses();
    let huge = start.next_multiple_of(HUGE_PAGE_BYTES)..end - end % HUGE_PAGE_BYTES;
    if !huge.is_empty() {
        // SAFETY: the range lies in the export, and the advice changes no contents.
        let _ =
            unsafe { madvise(export.start().as_ptr().with_addr(huge.start).cast(), huge.len(), Advice::LinuxHugepage) };
    }
    Ok(())
}
