//! A session's byte stream through TLS. The handshake has been done on Tokio.

use std::{
    cell::{Cell, RefCell},
    io::{self, ErrorKind, IoSlice, Read, Write},
    net::{Shutdown, TcpStream},
    ops::Range,
};

use bytes::{Buf, Bytes};
use headrace_fabric::Buffer;
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};
use rustls::ServerConnection;

use super::wire::Wire;
use crate::telemetry::counts::Transport;

/// How much is encrypted before it is sent: little enough to stay in the CPU's cache.
const BATCH_BYTES: usize = 256 << 10;
/// The buffer for ciphertext starts small, since most connections only send gets, and grows for puts.
const INBOX_BYTES: Range<usize> = 8 << 10..BATCH_BYTES;

pub struct Encrypted {
    socket: TcpStream,
    tls: RefCell<ServerConnection>,
    /// Ciphertext that rustls has not taken yet. Away while a receive is under way.
    inbox: Cell<Option<(Buffer, Range<usize>)>>,
}

impl Encrypted {
    pub fn new(socket: TcpStream, mut tls: ServerConnection) -> Self {
        tls.set_buffer_limit(Some(BATCH_BYTES));
        Self { socket, tls: RefCell::new(tls), inbox: Cell::default() }
    }

    async fn read(&self, space: &mut [u8]) -> io::Result<usize> {
        let (mut inbox, mut unread) = self.inbox.take().unwrap_or_else(|| (vec![0; INBOX_BYTES.start].into(), 0..0));
        loop {
            let mut ciphertext = &inbox[unread.clone()];
            let decrypted = self.decrypt(&mut ciphertext, space)?;
            unread.start = unread.end - ciphertext.len();
            if let Some(len) = decrypted {
                self.inbox.set(Some((inbox, unread)));
                return Ok(len);
            }
            if unread.end == inbox.len() && inbox.len() < INBOX_BYTES.end {
                inbox = vec![0; 2 * inbox.len()].into();
            }
            let all = 0..inbox.len();
            let received;
            (inbox, received) = headrace_ring::recv(&self.socket, inbox, all).await;
            unread = 0..received?;
            if unread.is_empty() {
                return Ok(0);
            }
        }
    }

    /// Fills the front of `space`. `None` if all of `ciphertext` gave nothing.
    fn decrypt(&self, ciphertext: &mut &[u8], space: &mut [u8]) -> io::Result<Option<usize>> {
        let (tls, mut filled) = (&mut *self.tls.borrow_mut(), 0);
        while filled < space.len() {
            match tls.reader().read(&mut space[filled..]) {
                Ok(0) => break,
                Ok(len) => filled += len,
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                Err(_) if ciphertext.is_empty() => return Ok(Some(filled).filter(|&filled| filled > 0)),
                Err(_) => {
                    tls.read_tls(ciphertext)?;
                    tls.process_new_packets().map_err(io::Error::other)?;
                }
            }
        }
        Ok(Some(filled))
    }

    async fn write(&self, pieces: &[Bytes]) -> io::Result<usize> {
        let (taken, mut unsent) = self.encrypt(pieces)?;
        // Without this, a fast client would keep the worker from its other sessions.
        headrace_ring::yield_now().await;
        while !unsent.is_empty() {
            unsent.advance(headrace_ring::send(&self.socket, vec![unsent.clone()], 1).await.1?);
        }
        Ok(taken)
    }

    /// Encrypts one batch and sends what the socket takes at once. Returns the batch's length and the rest of its
    /// ciphertext: rustls only lends its records, so what must wait in the ring has to be copied.
    fn encrypt(&self, pieces: &[Bytes]) -> io::Result<(usize, Bytes)> {
        let batch: Vec<_> = pieces.iter().map(|piece| IoSlice::new(piece)).collect();
        let tls = &mut *self.tls.borrow_mut();
        let taken = tls.writer().write_vectored(&batch)?;
        if let Err(error) = tls.write_tls(&mut Immediate(&self.socket))
            && error.kind() != ErrorKind::WouldBlock
        {
            return Err(error);
        }
        let mut unsent = Vec::new();
        while tls.wants_write() {
            tls.write_tls(&mut unsent)?;
        }
        Ok((taken, unsent.into()))
    }
}

impl Wire for Encrypted {
    const TRANSPORT: Transport = Transport::Tls;

    async fn recv(&self, mut buffer: Buffer, range: Range<usize>) -> (Buffer, io::Result<usize>) {
        let count = self.read(&mut buffer[range]).await;
        (buffer, count)
    }

    async fn send(&self, pieces: Vec<Bytes>) -> (Vec<Bytes>, io::Result<usize>) {
        let count = self.write(&pieces).await;
        (pieces, count)
    }

    fn finish(&self) {
        let tls = &mut *self.tls.borrow_mut();
        tls.send_close_notify();
        let _ = tls.write_tls(&mut Immediate(&self.socket));
        let _ = self.socket.shutdown(Shutdown::Write);
    }
}

/// Writes what fits the socket's buffer, and never waits.
struct Immediate<'a>(&'a TcpStream);

impl Write for Immediate<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, pieces: &[IoSlice]) -> io::Result<usize> {
        Ok(sendmsg(self.0, pieces, &mut SendAncillaryBuffer::default(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
