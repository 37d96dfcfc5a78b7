//! The byte stream under a TCP session. A filter such as TLS is another implementation around the socket.

use std::{
    io,
    net::{Shutdown, TcpStream},
    ops::Range,
};

use bytes::Bytes;
use headrace_fabric::Buffer;

/// At most one `recv` and one `send` are under way at a time.
pub trait Wire: 'static {
    /// Fills the front of `buffer[range]`. A count of 0 is the end of the stream.
    async fn recv(&self, buffer: Buffer, range: Range<usize>) -> (Buffer, io::Result<usize>);

    /// Sends from the front of `pieces`, and returns them unchanged with the count.
    async fn send(&self, pieces: Vec<Bytes>) -> (Vec<Bytes>, io::Result<usize>);

    /// Ends the stream towards the client.
    fn finish(&self);
}

pub struct Plain(pub TcpStream);

impl Wire for Plain {
    async fn recv(&self, buffer: Buffer, range: Range<usize>) -> (Buffer, io::Result<usize>) {
        headrace_ring::recv(&self.0, buffer, range).await
    }

    async fn send(&self, pieces: Vec<Bytes>) -> (Vec<Bytes>, io::Result<usize>) {
        headrace_ring::send(&self.0, pieces).await
    }

    fn finish(&self) {
        let _ = self.0.shutdown(Shutdown::Write);
    }
}
