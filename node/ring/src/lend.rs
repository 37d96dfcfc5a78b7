//! Sends pages by reference, with `vmsplice` and `splice`. Within one host this is the only send that does not copy:
//! the receiver's read takes the bytes straight from the sender's memory, whenever that read happens.
#![allow(unsafe_code)]

use std::{
    cell::OnceCell,
    fs::File,
    io,
    os::fd::{AsFd, OwnedFd},
};

use rustix::{
    io::{Errno, ioctl_fionbio},
    pipe::{self, IoSliceRaw, PipeFlags, SpliceFlags},
};

/// The most that one call sends. What the socket does not take of it was looked up in vain.
const PIPE_BYTES: usize = 1 << 20;

thread_local! {
    /// Empty between calls, so that one serves all of a worker's sockets.
    static PIPE: OnceCell<Option<Pipe>> = const { OnceCell::new() };
}

struct Pipe {
    outlet: OwnedFd,
    inlet: OwnedFd,
    drain: File,
}

/// Part of what [`lend`] sends.
pub enum Piece<'a> {
    Copied(&'a [u8]),
    /// The receiver gets what these addresses hold when it reads, and can keep a view of them for good.
    Lent(&'a [u8]),
}

/// Whether [`lend`] works on this thread.
pub fn can_lend() -> bool {
    PIPE.with(|pipe| pipe.get_or_init(|| Pipe::new().ok()).is_some())
}

/// Sends from the front of `pieces` as much as the socket takes without waiting, which may be nothing.
pub fn lend<'a>(socket: &impl AsFd, pieces: impl IntoIterator<Item = Piece<'a>>) -> io::Result<usize> {
    PIPE.with(|pipe| {
        let pipe = pipe.get().and_then(Option::as_ref).ok_or(io::ErrorKind::Unsupported)?;
        let filled = pipe.fill(pieces)?;
        let sent = pipe.pour(socket, filled);
        pipe.discard(filled - sent.unwrap_or(0));
        Ok(sent?)
    })
}

impl Pipe {
    fn new() -> io::Result<Self> {
        let (outlet, inlet) = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        pipe::fcntl_setpipe_size(&inlet, PIPE_BYTES)?;
        let pipe = Self { outlet, inlet, drain: File::options().write(true).open("/dev/null")? };
        // Some seccomp profiles forbid these calls.
        let len = pipe.fill([Piece::Lent(b"probe")])?;
        pipe::splice(&pipe.outlet, None, &pipe.drain, None, len, SpliceFlags::NONBLOCK)?;
        Ok(pipe)
    }

    fn fill<'a>(&self, pieces: impl IntoIterator<Item = Piece<'a>>) -> io::Result<usize> {
        let mut filled = 0;
        for piece in pieces {
            let (len, taken) = match piece {
                Piece::Copied(bytes) => (bytes.len(), rustix::io::write(&self.inlet, bytes)),
                Piece::Lent(bytes) => {
                    let pages = [IoSliceRaw::from_slice(bytes)];
                    // SAFETY: at a pipe's inlet the kernel only reads the pages, and holds its own references to them.
                    (bytes.len(), unsafe { pipe::vmsplice(&self.inlet, &pages, SpliceFlags::NONBLOCK) })
                }
            };
            match taken {
                Ok(taken) if taken == len => filled += len,
                Err(error) if filled == 0 => return Err(error.into()),
                _ => return Ok(filled + taken.unwrap_or(0)),
            }
        }
        Ok(filled)
    }

    /// `splice` heeds only the socket's own flag, which the ring's operations want off.
    fn pour(&self, socket: &impl AsFd, len: usize) -> Result<usize, Errno> {
        ioctl_fionbio(socket, true)?;
        let sent = pipe::splice(&self.outlet, None, socket, None, len, SpliceFlags::NONBLOCK);
        ioctl_fionbio(socket, false).expect("the same call has just worked");
        sent.or_else(|error| if matches!(error, Errno::AGAIN | Errno::INTR) { Ok(0) } else { Err(error) })
    }

    fn discard(&self, mut len: usize) {
        while len > 0 {
            let dropped = rustix::io::retry_on_intr(|| {
                pipe::splice(&self.outlet, None, &self.drain, None, len, SpliceFlags::NONBLOCK)
            });
            len -= dropped.expect("what stayed in the pipe would reach another client");
        }
    }
}
