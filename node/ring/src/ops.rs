//! The operations that workers use, each behind a safe signature.
#![allow(unsafe_code)]

use std::{
    io,
    ops::Range,
    os::fd::{AsFd, AsRawFd},
    time::Duration,
};

use bytes::Bytes;
use headrace_fabric::Buffer;
use io_uring::{opcode, types};

use crate::driver::{Driver, Operation};

/// The kernel's limit on the pieces of one `sendmsg`.
const MAX_PIECES: usize = 1024;

fn fd(file: &impl AsFd) -> types::Fd {
    types::Fd(file.as_fd().as_raw_fd())
}

/// Reads into `buffer[range]`. The count may be short.
pub async fn read_at(
    file: &impl AsFd,
    mut buffer: Buffer,
    range: Range<usize>,
    offset: u64,
) -> (Buffer, io::Result<usize>) {
    let bytes = &mut buffer[range];
    let entry = match Driver::fixed_index(bytes) {
        Some(index) => {
            opcode::ReadFixed::new(fd(file), bytes.as_mut_ptr(), bytes.len() as u32, index).offset(offset).build()
        }
        None => opcode::Read::new(fd(file), bytes.as_mut_ptr(), bytes.len() as u32).offset(offset).build(),
    };
    // SAFETY: a buffer's bytes stay in place when it moves.
    unsafe { Operation::start(entry, buffer) }.await
}

/// Writes `buffer[range]`. The count may be short.
pub async fn write_at(
    file: &impl AsFd,
    buffer: Buffer,
    range: Range<usize>,
    offset: u64,
) -> (Buffer, io::Result<usize>) {
    let bytes = &buffer[range];
    let entry = match Driver::fixed_index(bytes) {
        Some(index) => {
            opcode::WriteFixed::new(fd(file), bytes.as_ptr(), bytes.len() as u32, index).offset(offset).build()
        }
        None => opcode::Write::new(fd(file), bytes.as_ptr(), bytes.len() as u32).offset(offset).build(),
    };
    // SAFETY: a buffer's bytes stay in place when it moves.
    unsafe { Operation::start(entry, buffer) }.await
}

/// Makes the writes that have completed durable.
pub async fn sync_data(file: &impl AsFd) -> io::Result<()> {
    let entry = opcode::Fsync::new(fd(file)).flags(types::FsyncFlags::DATASYNC).build();
    // SAFETY: the entry names no memory.
    unsafe { Operation::start(entry, ()) }.await.1.map(drop)
}

/// Receives into `buffer[range]`. A count of 0 is the end of the stream.
pub async fn recv(socket: &impl AsFd, mut buffer: Buffer, range: Range<usize>) -> (Buffer, io::Result<usize>) {
    let bytes = &mut buffer[range];
    let entry = opcode::Recv::new(fd(socket), bytes.as_mut_ptr(), bytes.len() as u32).build();
    // SAFETY: a buffer's bytes stay in place when it moves.
    unsafe { Operation::start(entry, buffer) }.await
}

/// Sends from the front of `pieces`, in one system call. The count may be short.
pub async fn send(socket: &impl AsFd, pieces: Vec<Bytes>) -> (Vec<Bytes>, io::Result<usize>) {
    let vector = |piece: &Bytes| libc::iovec { iov_base: piece.as_ptr().cast_mut().cast(), iov_len: piece.len() };
    let mut vectors: Vec<_> = pieces.iter().take(MAX_PIECES).map(vector).collect();
    // SAFETY: all zeros is a valid, empty message.
    let mut message = vec![unsafe { std::mem::zeroed::<libc::msghdr>() }];
    message[0].msg_iov = vectors.as_mut_ptr();
    message[0].msg_iovlen = vectors.len() as _;
    let entry = opcode::SendMsg::new(fd(socket), message.as_ptr()).flags(libc::MSG_NOSIGNAL as u32).build();
    // SAFETY: the message, its vectors and their bytes are all on the heap, held by this tuple.
    let ((pieces, ..), sent) = unsafe { Operation::start(entry, (pieces, vectors, message)) }.await;
    (pieces, sent)
}

/// Waits until `file` has something to read.
pub async fn readable(file: &impl AsFd) -> io::Result<()> {
    // SAFETY: the entry names no memory.
    unsafe { Operation::start(opcode::PollAdd::new(fd(file), libc::POLLIN as u32).build(), ()) }.await.1.map(drop)
}

pub async fn sleep(duration: Duration) {
    let timeout = vec![types::Timespec::from(duration)];
    // SAFETY: the timeout is on the heap, held by its vector. The operation always ends with `ETIME`.
    let _ = unsafe { Operation::start(opcode::Timeout::new(timeout.as_ptr()).build(), timeout) }.await;
}
