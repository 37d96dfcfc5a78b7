//! The byte stream under a session. A filter such as TLS is another implementation around the socket.

use std::{
    cell::RefMut,
    io,
    net::{Shutdown, TcpStream},
    ops::Range,
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use bytes::Bytes;
use headrace_fabric::Buffer;
use headrace_proto::{Result, frame::malformed};
use headrace_ring::ZeroCopy;

use super::local::Regions;
use crate::telemetry::counts::Transport;

/// At most one `recv` and one `send` are under way at a time.
pub trait Wire: 'static {
    const TRANSPORT: Transport;

    /// Fills the front of `buffer[range]`. A count of 0 is the end of the stream.
    async fn recv(&self, buffer: Buffer, range: Range<usize>) -> (Buffer, io::Result<usize>);

    /// Sends from the front of `pieces`, and returns them unchanged with the count.
    async fn send(&self, pieces: Vec<Bytes>) -> (Vec<Bytes>, io::Result<usize>);

    /// Ends the stream towards the client.
    fn finish(&self);

    /// The socket, if pages that are lent to it reach a client on this host without a copy.
    fn lending_socket(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// The memory that the client has passed.
    fn regions(&self) -> Result<RefMut<'_, Regions>> {
        Err(malformed("shared memory needs the Unix socket"))
    }
}

/// Below this, pinning a payload until it is acknowledged, and a system call of its own, cost more than its copy.
const ZERO_COPY_BYTES: usize = 64 << 10;

pub struct Plain {
    socket: TcpStream,
    zero_copy: Option<ZeroCopy>,
}

impl Plain {
    /// Within one host the kernel always copies.
    pub fn new(socket: TcpStream, same_host: bool) -> Self {
        Self { socket, zero_copy: (!same_host).then(ZeroCopy::default) }
    }
}

impl Wire for Plain {
    const TRANSPORT: Transport = Transport::Tcp;

    async fn recv(&self, buffer: Buffer, range: Range<usize>) -> (Buffer, io::Result<usize>) {
        headrace_ring::recv(&self.socket, buffer, range).await
    }

    async fn send(&self, pieces: Vec<Bytes>) -> (Vec<Bytes>, io::Result<usize>) {
        let first_large = |zero_copy: &ZeroCopy| {
            pieces.iter().position(|piece| piece.len() >= ZERO_COPY_BYTES && zero_copy.takes(piece))
        };
        match (&self.zero_copy, self.zero_copy.as_ref().and_then(first_large)) {
            (Some(zero_copy), Some(0)) => {
                let sent = zero_copy.send(&self.socket, pieces[0].clone()).await;
                (pieces, sent)
            }
            (_, before_it) => headrace_ring::send(&self.socket, pieces, before_it.unwrap_or(usize::MAX)).await,
        }
    }

    fn finish(&self) {
        let _ = self.socket.shutdown(Shutdown::Write);
    }

    fn lending_socket(&self) -> Option<BorrowedFd<'_>> {
        self.zero_copy.as_ref().is_none_or(ZeroCopy::was_copied).then(|| self.socket.as_fd())
    }
}

impl Drop for Plain {
    /// A client that has stopped reading must not keep arena memory in the socket's queue.
    fn drop(&mut self) {
        if self.zero_copy.as_ref().is_some_and(ZeroCopy::is_lending) {
            let _ = rustix::net::sockopt::set_socket_linger(&self.socket, Some(Duration::ZERO));
            let _ = self.socket.shutdown(Shutdown::Both);
        }
    }
}
