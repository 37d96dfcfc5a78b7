//! Makes and checks a [`Pattern`] in a lane's buffers.
//!
//! The CPU reaches GPU memory only by copies, which would cost more than the calls that are measured. So there only an
//! object's first page is stamped, and only the gets that are compared in full are looked at.

use std::io;

use headrace::AnyBuffer;

use super::pattern::{PAGE_BYTES, Pattern};

/// Readies a buffer for [`stamp`].
pub fn fill(buffer: &mut AnyBuffer, pattern: &Pattern) -> io::Result<()> {
    match buffer {
        AnyBuffer::Host(buffer) => buffer.copy_from_slice(pattern.unstamped()),
        AnyBuffer::Device(buffer) => buffer.copy_from_host(pattern.unstamped())?,
    }
    Ok(())
}

/// Turns a filled buffer into the bytes of `object`.
pub fn stamp(buffer: &mut AnyBuffer, pattern: &Pattern, object: u64) -> io::Result<()> {
    match buffer {
        AnyBuffer::Host(buffer) => pattern.stamp(buffer, object),
        AnyBuffer::Device(buffer) => buffer.copy_from_host(&first_page(pattern, object))?,
    }
    Ok(())
}

/// Sees to it that a get which writes nothing cannot pass [`check`]. In host memory, the check before has done that.
pub fn prepare_check(buffer: &mut AnyBuffer, in_full: bool) -> io::Result<()> {
    match buffer {
        AnyBuffer::Device(buffer) if in_full => buffer.copy_from_host(&vec![0; buffer.len()]),
        _ => Ok(()),
    }
}

/// Whether the first `len` bytes are those of `object`.
pub fn check(buffer: &mut AnyBuffer, len: usize, pattern: &Pattern, object: u64, in_full: bool) -> io::Result<bool> {
    match buffer {
        AnyBuffer::Host(buffer) => Ok(pattern.check(&mut buffer[..len], object, in_full)),
        AnyBuffer::Device(buffer) if in_full => {
            let (mut bytes, first) = (vec![0; len], first_page(pattern, object));
            buffer.copy_to_host(&mut bytes)?;
            Ok(bytes.strip_prefix(&first[..]) == Some(&pattern.unstamped()[first.len()..]))
        }
        AnyBuffer::Device(_) => Ok(len == pattern.size()),
    }
}

fn first_page(pattern: &Pattern, object: u64) -> Vec<u8> {
    let mut page = pattern.unstamped()[..PAGE_BYTES.min(pattern.size())].to_vec();
    pattern.stamp(&mut page, object);
    page
}
