//! The same-host transport: a Unix socket, over which a client also passes memory for the node to write into.

use std::{
    cell::{RefCell, RefMut},
    collections::{HashMap, VecDeque},
    io,
    net::Shutdown,
    ops::Range,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
};

use bytes::{Buf, Bytes};
use headrace_fabric::{
    Buffer,
    shared::{Attached, MAX_REGIONS, copy_for_another_core},
};
use headrace_proto::{
    Result,
    frame::{Delivery, Remote, malformed},
};
use headrace_ring::Registered;
use headrace_store::Blocks;

use super::wire::Wire;
use crate::telemetry::counts::Transport;

pub struct Local {
    socket: UnixStream,
    regions: RefCell<Regions>,
}

/// The memory that a client has passed.
#[derive(Default)]
pub struct Regions {
    /// Files arrive no later than the frames that name them.
    unnamed: VecDeque<OwnedFd>,
    /// The registration is first, so that it ends before the addresses can be used again.
    attached: HashMap<u32, (Registered, Attached)>,
}

/// Pages of the client's that stand for a part of a reply's payload.
pub struct Offer {
    region: Attached,
    pages: Remote,
    /// How much payload comes before them.
    skip: usize,
}

impl Local {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, regions: RefCell::default() }
    }
}

impl Wire for Local {
    const TRANSPORT: Transport = Transport::Local;

    async fn recv(&self, buffer: Buffer, range: Range<usize>) -> (Buffer, io::Result<usize>) {
        let (buffer, received) = headrace_ring::recv_with_file(&self.socket, buffer, range).await;
        let unnamed = &mut self.regions.borrow_mut().unnamed;
        let count = received.and_then(|(count, file)| {
            unnamed.extend(file);
            if unnamed.len() > MAX_REGIONS { Err(io::Error::other("too many files were passed")) } else { Ok(count) }
        });
        (buffer, count)
    }

    async fn send(&self, pieces: Vec<Bytes>) -> (Vec<Bytes>, io::Result<usize>) {
        headrace_ring::send(&self.socket, pieces, usize::MAX).await
    }

    fn finish(&self) {
        let _ = self.socket.shutdown(Shutdown::Write);
    }

    fn lending_socket(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }

    fn regions(&self) -> Result<RefMut<'_, Regions>> {
        Ok(self.regions.borrow_mut())
    }
}

impl Regions {
    pub fn attach(&mut self, region: u32) -> Result<()> {
        let file = self.unnamed.pop_front().ok_or_else(|| malformed("no file came with it"))?;
        // A region that is left out only costs a copy: its payload goes through the socket.
        match Attached::new(file) {
            Ok(attached) if self.attached.len() < MAX_REGIONS => {
                self.attached.insert(region, (Registered::new(attached.addresses()), attached));
            }
            Ok(_) => {}
            Err(error) => tracing::debug!(%error, "cannot map a client's memory"),
        }
        Ok(())
    }

    pub fn detach(&mut self, region: u32) {
        self.attached.remove(&region);
    }

    pub fn offer(&self, skip: u32, pages: Remote) -> Option<Offer> {
        let (_, region) = self.attached.get(&pages.region)?;
        Some(Offer { region: region.clone(), pages, skip: skip as usize })
    }
}

impl Offer {
    /// The pages, if the drive may fill them from the first byte of the payload on.
    pub fn target(&self) -> Option<Buffer> {
        self.buffer().filter(|_| self.skip == 0)
    }

    /// Copies in what the drive has not put there itself. Returns the payload before and after the pages.
    pub fn deliver(&self, Blocks { mut data, placed, .. }: Blocks) -> (Delivery, [Bytes; 2]) {
        let Some(mut pages) = self.buffer().filter(|_| placed > 0 || self.skip < data.len()) else {
            return (Delivery::Inline, [data, Bytes::new()]);
        };
        let before = data.split_to(self.skip);
        let copied = data.len().min(pages.len() - placed);
        copy_for_another_core(&mut pages[placed..][..copied], &data[..copied]);
        data.advance(copied);
        (Delivery::Pushed((placed + copied) as u32), [before, data])
    }

    fn buffer(&self) -> Option<Buffer> {
        self.region.buffer(self.pages.offset, self.pages.len as usize)
    }
}
