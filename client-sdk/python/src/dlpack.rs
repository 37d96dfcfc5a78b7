//! Reads a DLPack capsule. The capsule is left unconsumed, so it keeps its array's memory until it is itself dropped.
#![allow(unsafe_code)]

use std::{ffi::c_void, slice};

use pyo3::{prelude::*, types::PyCapsule};

use crate::results::invalid;

const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

/// `DLTensor`, which is also how a `DLManagedTensor` starts.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    dimensions: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements. Null means C order.
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    manager: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

/// The address of the first element, the shape, the strides in elements, an element's bits, and whether a write
/// reaches the array.
type Layout = (u64, Vec<i64>, Option<Vec<i64>>, u32, bool);

/// What the result of `__dlpack__` describes.
#[pyfunction]
pub fn read_dlpack(capsule: &Bound<'_, PyCapsule>) -> PyResult<Layout> {
    let (tensor, flags) = if capsule.is_valid_checked(Some(c"dltensor_versioned")) {
        let managed = capsule.pointer_checked(Some(c"dltensor_versioned"))?.cast::<Versioned>();
        // SAFETY: under this name the capsule holds a structure that starts with its version.
        let major = unsafe { managed.cast::<u32>().read() };
        if major != 1 {
            return Err(invalid(format!("the array speaks DLPack {major}, and this version of headrace only 1")));
        }
        // SAFETY: version 1 has this layout, and the capsule keeps it alive.
        let managed = unsafe { managed.as_ref() };
        (&managed.tensor, managed.flags)
    } else {
        // SAFETY: under this name the capsule holds a `DLManagedTensor`, and keeps it alive.
        (unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref() }, 0)
    };
    let list = |values: *const i64| {
        // SAFETY: the shape and the strides, where there are any, have a value for each dimension.
        (!values.is_null())
            .then(|| unsafe { slice::from_raw_parts(values, tensor.dimensions.max(0) as usize) }.to_vec())
    };
    Ok((
        tensor.data.addr() as u64 + tensor.byte_offset,
        list(tensor.shape).unwrap_or_default(),
        list(tensor.strides),
        u32::from(tensor.bits) * u32::from(tensor.lanes),
        flags & (READ_ONLY | IS_COPIED) == 0,
    ))
}
