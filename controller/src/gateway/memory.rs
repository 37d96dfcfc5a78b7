//! The memory that all downloads share, and taking it back from those that have stalled.

use std::{
    io::{self, IoSlice},
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use headrace::Pool;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Sleep, sleep, timeout},
};

/// All downloads together hold at most this much. Further ones wait.
const MEMORY_BYTES: usize = 512 << 20;
/// While downloads wait, a client that takes no byte for this long loses its connection, and a download that gets
/// none from the cluster loses its memory.
pub const STALL_UNDER_PRESSURE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Memory {
    free: Arc<Semaphore>,
    /// One byte, held by the download that is next in line. A pool serves a backlog from both ends, so a crowd of
    /// clients that will stall does not stand between a newcomer and the memory.
    turn: Pool,
}

impl Memory {
    pub fn new() -> Self {
        Self { free: Arc::new(Semaphore::new(MEMORY_BYTES)), turn: Pool::new(vec![0].into(), 1) }
    }

    pub async fn take(&self, len: usize) -> OwnedSemaphorePermit {
        if let Ok(taken) = self.free.clone().try_acquire_many_owned(len as u32) {
            return taken;
        }
        let _turn = self.turn.lease(1).await;
        self.free.clone().acquire_many_owned(len as u32).await.expect("never closed")
    }

    /// Drops `work` if it outlasts `patience` while others wait for memory.
    pub async fn unless_stalled<T>(&self, patience: Duration, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        loop {
            let done = timeout(patience, &mut work).await.ok();
            if done.is_some() || self.is_awaited() {
                return done;
            }
        }
    }

    pub fn watch(&self, socket: TcpStream) -> Watched {
        Watched { socket, memory: self.clone(), stalled: None }
    }

    fn is_awaited(&self) -> bool {
        self.turn.free_bytes() == 0
    }
}

/// A client's socket, whose writes fail if they stall while others wait for memory.
pub struct Watched {
    socket: TcpStream,
    memory: Memory,
    stalled: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for Watched {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, space: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, space)
    }
}

impl AsyncWrite for Watched {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        pieces: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        if let written @ Poll::Ready(_) = Pin::new(&mut self.socket).poll_write_vectored(context, pieces) {
            self.stalled = None;
            return written;
        }
        loop {
            ready!(self.stalled.get_or_insert_with(|| Box::pin(sleep(STALL_UNDER_PRESSURE))).as_mut().poll(context));
            if self.memory.is_awaited() {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
            self.stalled = None;
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
