//! The operations that workers use, each behind a safe signature.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    io,
    ops::Range,
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd},
    rc::Rc,
    time::Duration,
};

use bytes::Bytes;
use headrace_fabric::Buffer;
use io_uring::{opcode, types};

use crate::{
    driver::{Driver, Operation, count},
    executor::Backlog,
};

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
    let (_backlog, bytes) = (Backlog::of(range.len()), &mut buffer[range]);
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
    let (_backlog, bytes) = (Backlog::of(range.len()), &buffer[range]);
    let entry = match Driver::fixed_index(bytes) {
        Some(index) => {
            opcode::WriteFixed::new(fd(file), bytes.as_ptr(), bytes.len() as u32, index).offset(offset).build()
        }
        None => opcode::Write::new(fd(file), bytes.as_ptr(), bytes.len() as u32).offset(offset).build(),
    };
    // SAFETY: a buffer's bytes stay in place when it moves.
    unsafe { Operation::start(entry, buffer) }.await
}

/// Receives into `buffer[range]`. A count of 0 is the end of the stream.
pub async fn recv(socket: &impl AsFd, mut buffer: Buffer, range: Range<usize>) -> (Buffer, io::Result<usize>) {
    let bytes = &mut buffer[range];
    let entry = opcode::Recv::new(fd(socket), bytes.as_mut_ptr(), bytes.len() as u32).build();
    // SAFETY: a buffer's bytes stay in place when it moves.
    unsafe { Operation::start(entry, buffer) }.await
}

/// Like [`recv`], for a Unix socket whose other end may pass one file at a time.
pub async fn recv_with_file(
    socket: &impl AsFd,
    mut buffer: Buffer,
    range: Range<usize>,
) -> (Buffer, io::Result<(usize, Option<OwnedFd>)>) {
    let bytes = &mut buffer[range];
    let mut message = Message::new(vec![libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() }]);
    message.header.msg_control = (&raw mut message.passed).cast();
    // Without its padding, which would make room for a second file.
    message.header.msg_controllen = (size_of::<libc::cmsghdr>() + size_of::<RawFd>()) as _;
    let entry = opcode::RecvMsg::new(fd(socket), &raw mut message.header).flags(libc::MSG_CMSG_CLOEXEC as u32).build();
    // SAFETY: the message and the buffer's bytes are on the heap, held by this tuple.
    let ((buffer, mut message), count) = unsafe { Operation::start(entry, (buffer, message)) }.await;
    (buffer, count.map(|count| (count, message.passed.take())))
}

/// Sends from the first `at_most` of `pieces`, in one system call. The count may be short.
pub async fn send(socket: &impl AsFd, pieces: Vec<Bytes>, at_most: usize) -> (Vec<Bytes>, io::Result<usize>) {
    let vector = |piece: &Bytes| libc::iovec { iov_base: piece.as_ptr().cast_mut().cast(), iov_len: piece.len() };
    let message = Message::new(pieces.iter().take(at_most.min(MAX_PIECES)).map(vector).collect());
    let more = if message.vectors.len() < pieces.len() { libc::MSG_MORE } else { 0 };
    let entry =
        opcode::SendMsg::new(fd(socket), &raw const message.header).flags((libc::MSG_NOSIGNAL | more) as u32).build();
    // SAFETY: the message and the pieces' bytes are on the heap, held by this tuple.
    let ((pieces, _), sent) = unsafe { Operation::start(entry, (pieces, message)) }.await;
    (pieces, sent)
}

/// The arguments of `sendmsg` and `recvmsg`.
struct Message {
    header: libc::msghdr,
    vectors: Vec<libc::iovec>,
    passed: PassedFile,
}

#[repr(C)]
struct PassedFile(libc::cmsghdr, RawFd);

impl Message {
    fn new(mut vectors: Vec<libc::iovec>) -> Box<Self> {
        // SAFETY: all zeros is a valid, empty value of both.
        let (mut header, passed): (libc::msghdr, _) = unsafe { std::mem::zeroed() };
        (header.msg_iov, header.msg_iovlen) = (vectors.as_mut_ptr(), vectors.len() as _);
        Box::new(Self { header, vectors, passed })
    }
}

impl PassedFile {
    fn take(&mut self) -> Option<OwnedFd> {
        let is_file =
            (self.0.cmsg_level, std::mem::take(&mut self.0.cmsg_type)) == (libc::SOL_SOCKET, libc::SCM_RIGHTS);
        // SAFETY: the kernel has made this descriptor for us, and it is taken once.
        is_file.then(|| unsafe { OwnedFd::from_raw_fd(self.1) })
    }
}

impl Drop for PassedFile {
    fn drop(&mut self) {
        self.take();
    }
}

/// Sends one socket's payload from fixed buffers without a copy, for as long as the kernel really does that.
#[derive(Default)]
pub struct ZeroCopy {
    copied: Rc<Cell<bool>>,
    refused: Cell<bool>,
}

impl ZeroCopy {
    /// Whether `bytes` lie in a fixed buffer, and no send so far was copied or refused.
    pub fn takes(&self, bytes: &[u8]) -> bool {
        !self.copied.get() && !self.refused.get() && Driver::fixed_index(bytes).is_some()
    }

    /// Whether the kernel copied a send after all, as it does with every one that stays within the host.
    pub fn was_copied(&self) -> bool {
        self.copied.get()
    }

    /// Whether the network stack still holds bytes, as it does until they are acknowledged.
    pub fn is_lending(&self) -> bool {
        Rc::strong_count(&self.copied) > 1
    }

    /// The count may be short, and is 0 if this kernel cannot do it. Only shutting the socket down cancels the send.
    pub async fn send(&self, socket: &impl AsFd, bytes: Bytes) -> io::Result<usize> {
        const REPORT_USAGE: u16 = 1 << 3;
        let entry = opcode::SendZc::new(fd(socket), bytes.as_ptr(), bytes.len() as u32)
            .buf_index(Driver::fixed_index(&bytes))
            .zc_flags(REPORT_USAGE)
            .flags(libc::MSG_NOSIGNAL);
        // SAFETY: the entry names only `bytes`.
        match unsafe { Driver::lend(entry.build(), bytes, self.copied.clone()) }.await.map_err(io::Error::other)? {
            result if [libc::EINVAL, libc::EOPNOTSUPP, libc::ENOMEM, libc::ENOBUFS].contains(&-result) => {
                self.refused.set(true);
                Ok(0)
            }
            result => count(result),
        }
    }
}

/// Waits until `file` has something to read.
pub async fn readable(file: &impl AsFd) -> io::Result<()> {
    ready_for(file, libc::POLLIN).await.map(drop)
}

/// Waits until `file` has room for more.
pub async fn writable(file: &impl AsFd) -> io::Result<()> {
    // The ring also reports that the other end has stopped sending, and would do so again and again.
    let has_room = ready_for(file, libc::POLLOUT).await? & libc::POLLOUT as usize != 0;
    if has_room { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
}

async fn ready_for(file: &impl AsFd, event: i16) -> io::Result<usize> {
    // SAFETY: the entry names no memory.
    unsafe { Operation::start(opcode::PollAdd::new(fd(file), event as u32).build(), ()) }.await.1
}

pub async fn sleep(duration: Duration) {
    let timeout = vec![types::Timespec::from(duration)];
    // SAFETY: the timeout is on the heap, held by its vector. The operation always ends with `ETIME`.
    let _ = unsafe { Operation::start(opcode::Timeout::new(timeout.as_ptr()).build(), timeout) }.await;
}
