//! Drives a session over a byte stream: one task reads, one writes, and each request has its own.
//! Blocks go from the arena to the socket, and large payload from the socket to the arena, with no copy here.

use std::{
    cell::{Cell, OnceCell, RefCell},
    convert::Infallible,
    ops::Range,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use headrace_fabric::Buffer;
use headrace_proto::{
    CHUNK_BYTES, Error, PROTOCOL_VERSION, Result,
    connection::HEARTBEAT,
    frame::{Decoder, Delivery, Frame, Payload, Received, Reply, Request, malformed},
};
use headrace_ring::{sleep, spawn, yield_to_ring};
use headrace_store::Blocks;
use tokio::sync::{Notify, oneshot};

use super::{
    loans::Loans,
    local::Offer,
    outbox::{Cargo, Outbox, Unsent},
    session::{Job, Permit, Seat, Served, Session, Upload, Window},
    wire::Wire,
};
use crate::{access::Caller, lobby::Visitor, node::Node};

/// How long a connection may take to show its ticket.
const HELLO_WITHIN: Duration = Duration::from_secs(5);
/// How long a client gets to read the goodbye. Closing with its bytes unread would reset the stream under it.
const LINGER: Duration = Duration::from_secs(1);
/// The read buffer starts small, since most connections only send gets, and grows for batches of small puts.
const READ_BUFFER_BYTES: Range<usize> = 8 << 10..128 << 10;
/// Payload from this size on is received in place.
const DIRECT_BYTES: usize = 32 << 10;
/// A batch of gets is answered so many at a time, so that the client takes in the first while the node finds the rest.
const GETS_PER_TURN: usize = 16;

pub async fn serve<W: Wire>(node: Arc<Node>, wire: W, visitor: Arc<Visitor>) {
    let Ok(seat) = Seat::take(node) else { return };
    let link = Rc::new(Link {
        wire,
        seat,
        session: OnceCell::new(),
        loans: RefCell::default(),
        window: Window::new(),
        outbox: RefCell::default(),
        to_send: Notify::new(),
        became_busy: Notify::new(),
        sending: Progress::default(),
        receiving: Progress::default(),
    });
    let writer = spawn(link.clone().write());
    let converse = async {
        let (introduce, introduced) = oneshot::channel();
        let reader = spawn(Reader::new(link.clone()).run(introduce));
        let revoked = async {
            let caller = introduced.await.ok()?;
            visitor.admit();
            Some(link.seat.0.revoked(&caller).await)
        };
        let reason = tokio::select! {
            Err(reason) = reader => reason,
            Some(reason) = revoked => reason,
            () = link.seat.0.stopped() => Error::unavailable("it is stopping"),
        };
        tracing::debug!(%reason, "a session ends");
        // Every request that was started is answered first: that is what the goodbye promises.
        link.window.idle().await;
        link.queue_bare(&Frame::Goodbye(reason), Some(link.window.enter().await));
        link.window.idle().await;
        link.wire.finish();
        let mut rest = Reader::new(link.clone());
        tokio::select! {
            () = sleep(LINGER) => {}
            _ = rest.skip(usize::MAX) => {}
        }
    };
    tokio::select! {
        () = converse => {}
        _ = writer => {}
        () = visitor.evicted() => {}
        () = link.watch() => tracing::warn!("reset a session whose client stopped sending or receiving"),
    }
    // Requests that are still running must not queue memory that nobody will send.
    *link.outbox.borrow_mut() = Outbox::closed();
    link.loans.take();
    link.session.get().inspect(|session| session.abandon());
}

struct Link<W> {
    wire: W,
    seat: Seat,
    /// Set by the hello.
    session: OnceCell<Rc<Session>>,
    loans: RefCell<Loans>,
    window: Window,
    outbox: RefCell<Outbox>,
    to_send: Notify,
    became_busy: Notify,
    sending: Progress,
    receiving: Progress,
}

/// How the payload of a reply may reach the client.
enum Way {
    Copy,
    Loan,
    Pages(Offer),
}

/// Whether one direction is waiting for the client, and how many transfers it has finished.
#[derive(Clone, Default, PartialEq)]
struct Progress {
    waiting: Cell<bool>,
    finished: Cell<u64>,
}

impl Progress {
    async fn track<T>(&self, transfer: impl Future<Output = T>) -> T {
        self.waiting.set(true);
        let result = transfer.await;
        self.waiting.set(false);
        self.finished.update(|finished| finished + 1);
        result
    }
}

impl<W: Wire> Link<W> {
    /// Deals with any frame but a request, and returns a request.
    fn request_in(&self, frame: Frame, payload_len: usize) -> Result<Option<(u32, Request)>> {
        match (frame, payload_len) {
            (Frame::Request { id, request }, _) => return Ok(Some((id, request))),
            (Frame::Attach { region }, 0) => self.wire.regions()?.attach(region)?,
            (Frame::Detach { region }, 0) => self.wire.regions()?.detach(region),
            (Frame::Receipt { count }, 0) => self.loans.borrow_mut().take_receipt(count as usize),
            _ => return Err(malformed("only requests may follow the hello")),
        }
        Ok(None)
    }

    fn reply(&self, id: u32, served: Result<Served>, way: Way, slot: Permit) {
        let frame = |result| Frame::Reply { id, result };
        match served {
            Ok(Served::Blocks { head, mut blocks, share }) => {
                let sums = std::mem::take(&mut blocks.sums);
                let (delivery, payload) = match way {
                    Way::Pages(offer) => offer.deliver(blocks),
                    Way::Loan if self.lend(&blocks) => (Delivery::Lent, [blocks.data, Bytes::new()]),
                    Way::Loan | Way::Copy => (Delivery::Inline, [blocks.data, Bytes::new()]),
                };
                let cargo = Cargo { payload, is_lent: delivery == Delivery::Lent, permits: [Some(slot), Some(share)] };
                self.queue(&frame(Ok(Reply::Found { head, delivery })), &sums, cargo);
            }
            Ok(Served::Reply(reply)) => self.queue_bare(&frame(Ok(reply)), Some(slot)),
            Err(error) => self.queue_bare(&frame(Err(error)), Some(slot)),
        }
    }

    fn lend(&self, blocks: &Blocks) -> bool {
        self.wire.lending_socket().is_some() && self.loans.borrow_mut().open(blocks, &self.seat.0.loan_limit)
    }

    fn queue_bare(&self, frame: &Frame, slot: Option<Permit>) {
        self.queue(frame, &[], Cargo { permits: [slot, None], ..Cargo::default() });
    }

    fn queue(&self, frame: &Frame, sums: &[u8], cargo: Cargo) {
        let outbox = &mut *self.outbox.borrow_mut();
        if outbox.is_empty() {
            self.to_send.notify_one();
        }
        outbox.push(frame, sums, cargo);
    }

    /// Sends all that is queued at once.
    async fn write(self: Rc<Self>) -> std::io::Result<Infallible> {
        let mut unsent = Unsent::default();
        loop {
            if unsent.pieces.is_empty() {
                self.to_send.notified().await;
            }
            unsent.take_from(&mut self.outbox.borrow_mut());
            if !unsent.pieces.is_empty() {
                let count = self.sending.track(self.send(&mut unsent)).await?;
                unsent.advance(count);
            }
        }
    }

    async fn send(&self, unsent: &mut Unsent) -> std::io::Result<usize> {
        while let Some((socket, pieces)) = self.wire.lending_socket().zip(unsent.with_loans()) {
            match headrace_ring::lend(&socket, pieces)? {
                0 => headrace_ring::writable(&socket).await?,
                count => {
                    // Without this, a fast client would keep the worker from its other work.
                    yield_to_ring().await;
                    return Ok(count);
                }
            }
        }
        let count;
        (unsent.pieces, count) = self.wire.send(std::mem::take(&mut unsent.pieces)).await;
        count
    }

    /// Sends heartbeats while replies are owed. Ends if the client stalls.
    async fn watch(&self) {
        let mut still_since = [Instant::now(); 2];
        loop {
            if self.window.is_idle() && self.loans.borrow().is_empty() {
                self.became_busy.notified().await;
                still_since = [Instant::now(); 2];
            }
            let before = [self.sending.clone(), self.receiving.clone()];
            sleep(HEARTBEAT).await;
            self.loans.borrow_mut().expire(self.seat.stall_limit());
            for ((now, before), since) in
                [&self.sending, &self.receiving].into_iter().zip(&before).zip(&mut still_since)
            {
                if now != before || !now.waiting.get() {
                    *since = Instant::now();
                } else if since.elapsed() > self.seat.stall_limit() {
                    return;
                }
            }
            if self.sending == before[0] && !self.sending.waiting.get() && !self.window.is_idle() {
                self.queue_bare(&Frame::Alive, None);
            }
        }
    }
}

struct Reader<W> {
    link: Rc<Link<W>>,
    decoder: Decoder,
    /// Away while a receive is under way.
    buffer: Option<Buffer>,
    unread: Range<usize>,
    buffer_bytes: usize,
    /// Reading ahead would only take payload that is better received in place.
    expects_large: bool,
}

impl<W: Wire> Reader<W> {
    fn new(link: Rc<Link<W>>) -> Self {
        Self {
            link,
            decoder: Decoder::default(),
            buffer: None,
            unread: 0..0,
            buffer_bytes: READ_BUFFER_BYTES.start,
            expects_large: false,
        }
    }

    async fn run(mut self, introduce: oneshot::Sender<Caller>) -> Result<Infallible> {
        let hello = tokio::select! {
            hello = self.frame() => hello?,
            () = sleep(HELLO_WITHIN) => return Err(Error::unavailable("no ticket came in time")),
        };
        let Received { frame: Frame::Hello { version: PROTOCOL_VERSION, ticket }, payload_len: 0, .. } = hello else {
            return Err(malformed("a session starts with a hello of this protocol version"));
        };
        let node = &self.link.seat.0;
        let caller = node.tickets.redeem(ticket)?;
        let _ = introduce.send(caller.clone());
        let session = Rc::new(Session::new(node.clone(), caller, W::TRANSPORT));
        let lends = session.may_borrow() && headrace_ring::can_lend();
        if let Some(socket) = self.link.wire.lending_socket().filter(|_| lends) {
            headrace_fabric::socket::tune_local(socket)?;
        }
        self.link.session.get_or_init(|| session.clone());
        let mut gets = 0;
        loop {
            gets = if self.unread.is_empty() { 0 } else { gets };
            if gets == GETS_PER_TURN {
                gets = 0;
                yield_to_ring().await;
            }
            let Received { frame, sums, payload_len } = self.frame().await?;
            let Some((id, request)) = self.link.request_in(frame, payload_len)? else { continue };
            gets += usize::from(payload_len == 0);
            let way = match request.payload {
                Payload::Borrowed if lends => Way::Loan,
                Payload::Borrowed | Payload::Inline => Way::Copy,
                Payload::Shared { skip, pages } => {
                    self.link.wire.regions()?.offer(skip, pages).map_or(Way::Copy, Way::Pages)
                }
                Payload::Remote { .. } => return Err(malformed("remote memory needs RDMA")),
            };
            if self.link.window.is_idle() {
                self.link.became_busy.notify_one();
            }
            let (job, slot) = (Job::new(request), self.link.window.enter().await);
            let upload = match payload_len {
                0 => Ok(None),
                len => match session.reserve(&job, sums, len).await {
                    Ok(upload) => Ok(Some(self.receive(upload).await?)),
                    Err(refusal) => self.skip(len).await.map(|()| Err(refusal))?,
                },
            };
            match upload {
                Ok(None) if let Some(served) = session.serve_from_memory(&job, CHUNK_BYTES) => {
                    self.link.reply(id, Ok(served), way, slot);
                }
                Ok(upload) => {
                    let (link, session) = (self.link.clone(), session.clone());
                    if let Way::Pages(offer) = &way {
                        job.target.set(offer.target());
                    }
                    spawn(async move { link.reply(id, session.serve(job, upload, CHUNK_BYTES).await, way, slot) })
                        .detach();
                }
                Err(refusal) => self.link.reply(id, Err(refusal), Way::Copy, slot),
            }
        }
    }

    async fn frame(&mut self) -> Result<Received> {
        loop {
            let mut unread = self.buffer.as_ref().map_or(&[][..], |buffer| &buffer[self.unread.clone()]);
            let received = self.decoder.next(&mut unread)?;
            self.unread.start = self.unread.end - unread.len();
            match received {
                Some(received) => return Ok(received),
                None => self.fill().await?,
            }
        }
    }

    async fn receive(&mut self, mut upload: Upload) -> Result<Upload> {
        let link = self.link.clone();
        let mut missing = upload.incoming.payload.clone();
        self.expects_large = missing.len() >= DIRECT_BYTES;
        while !missing.is_empty() {
            if !self.unread.is_empty() {
                let taken = self.take(missing.len());
                upload.incoming.buffer[missing.start..][..taken.len()].copy_from_slice(taken);
                missing.start += taken.len();
            } else if self.expects_large {
                let count;
                (upload.incoming.buffer, count) =
                    link.receiving.track(link.wire.recv(upload.incoming.buffer, missing.clone())).await;
                missing.start += received(count)?;
            } else {
                link.receiving.track(self.fill()).await?;
            }
        }
        Ok(upload)
    }

    async fn skip(&mut self, mut len: usize) -> Result<()> {
        let link = self.link.clone();
        while len > 0 {
            if self.unread.is_empty() {
                link.receiving.track(self.fill()).await?;
            }
            len -= self.take(len).len();
        }
        Ok(())
    }

    fn take(&mut self, at_most: usize) -> &[u8] {
        let taken = self.unread.start..self.unread.start + at_most.min(self.unread.len());
        self.unread.start = taken.end;
        &self.buffer.as_ref().expect("there are unread bytes")[taken]
    }

    async fn fill(&mut self) -> Result<()> {
        let buffer = self.buffer.take().filter(|buffer| buffer.len() == self.buffer_bytes);
        let buffer = buffer.unwrap_or_else(|| vec![0; self.buffer_bytes].into());
        let len = if std::mem::take(&mut self.expects_large) { READ_BUFFER_BYTES.start / 2 } else { self.buffer_bytes };
        let (buffer, count) = self.link.wire.recv(buffer, 0..len).await;
        (self.buffer, self.unread) = (Some(buffer), 0..received(count)?);
        if self.unread.len() == self.buffer_bytes {
            self.buffer_bytes = READ_BUFFER_BYTES.end.min(2 * self.buffer_bytes);
        }
        Ok(())
    }
}

fn received(count: std::io::Result<usize>) -> Result<usize> {
    Some(count?).filter(|&count| count > 0).ok_or_else(|| Error::unavailable("the client closed the connection"))
}
