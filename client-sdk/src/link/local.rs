//! The same-host transport: the byte-stream driver on a Unix socket, plus memory that the node writes straight into.

use std::{
    collections::HashMap,
    io::{self, IoSlice},
    mem::MaybeUninit,
    ops::Range,
    os::fd::AsFd,
    pin::Pin,
    sync::{Arc, Weak, mpsc},
    task::{Context, Poll, ready},
};

use headrace_fabric::{Scatter, shared::SharedFile, socket};
use headrace_proto::{
    CHUNK_BYTES, Error, Result,
    frame::{Frame, Payload, Remote},
    grpc::Session,
};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf},
    net::UnixStream,
};

use super::{Link, stream};
use crate::client::Shared;

pub(crate) async fn connect(session: &Session, shared: &Shared) -> Result<Link> {
    if session.local_socket.is_empty() {
        return Err(Error::invalid("the node runs with --no-local"));
    }
    // Elsewhere, anyone could have bound that name.
    if socket::host_id().as_ref() != Some(&session.host) {
        return Err(Error::invalid("the node is on another host, or in another network namespace"));
    }
    let unreachable = |error: io::Error| Error::unavailable(format!("cannot reach its Unix socket: {error}"));
    let socket = UnixStream::connect(format!("\0{}", session.local_socket)).await.map_err(unreachable)?;
    socket::tune_local(&socket).map_err(unreachable)?;
    let (to_send, files) = mpsc::channel();
    stream::start(
        Socket { socket, files, next: None },
        session,
        shared,
        Some(Sharing { attached: HashMap::new(), to_send }),
    )
}

/// The regions that the node has been shown.
pub(crate) struct Sharing {
    attached: HashMap<u32, Weak<SharedFile>>,
    to_send: mpsc::Sender<Arc<SharedFile>>,
}

impl Sharing {
    /// Offers the node the first run of shared pages in `target`, and returns where that lies in it. `announce`
    /// gets the frames that must go first.
    pub fn offer(&mut self, target: &Scatter, mut announce: impl FnMut(Frame)) -> Option<(Payload, Range<usize>)> {
        let mut start = 0;
        let pages = target.buffers().find_map(|buffer| {
            let pages = buffer.shared_pages(CHUNK_BYTES.saturating_sub(start));
            start += if pages.is_none() { buffer.len() } else { 0 };
            pages
        })?;
        let region = pages.file.id;
        if !self.attached.contains_key(&region) {
            self.release(&mut announce);
            self.attached.insert(region, Arc::downgrade(pages.file));
            let _ = self.to_send.send(pages.file.clone());
            announce(Frame::Attach { region });
        }
        let offered = start + pages.bytes.start..start + pages.bytes.end;
        let pages = Remote { region, offset: pages.file_offset, len: offered.len() as u32 };
        Some((Payload::Shared { skip: offered.start as u32, pages }, offered))
    }

    /// Lets the node unmap the regions that have been freed.
    pub fn release(&mut self, mut announce: impl FnMut(Frame)) {
        self.attached
            .extract_if(|_, file| file.strong_count() == 0)
            .for_each(|(region, _)| announce(Frame::Detach { region }));
    }
}

/// A Unix socket that sends each waiting file no later than the frame that announces it.
struct Socket {
    socket: UnixStream,
    files: mpsc::Receiver<Arc<SharedFile>>,
    next: Option<Arc<SharedFile>>,
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, space: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, space)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context,
        vectors: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let Self { socket, files, next } = self.get_mut();
        *next = next.take().or_else(|| files.try_recv().ok());
        // A file travels with one byte, which is less than any frame.
        let vectors = if next.is_some() { &[IoSlice::new(&vectors[0][..1])] } else { vectors };
        loop {
            ready!(socket.poll_write_ready(context))?;
            let sent = socket.try_io(Interest::WRITABLE, || {
                let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
                let mut control = SendAncillaryBuffer::new(&mut space);
                let file = next.as_ref().map(|file| [file.as_fd()]);
                file.iter().for_each(|file| _ = control.push(SendAncillaryMessage::ScmRights(file)));
                Ok(rustix::net::sendmsg(&*socket, vectors, &mut control, SendFlags::NOSIGNAL)?)
            });
            if !sent.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
                *next = None;
                return Poll::Ready(sent);
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
