//! Drives a session over a byte stream: one task reads, one writes, and each request has its own.
//! Blocks go from the arena to the socket, and large payload from the socket to the arena, with no copy here.

mod loans;
mod outbox;
mod reader;

use std::{
    cell::{Cell, OnceCell, RefCell},
    convert::Infallible,
    rc::Rc,
    sync::Arc,
    time::Instant,
};

use bytes::Bytes;
use headrace_proto::{
    Error, Result,
    connection::HEARTBEAT,
    frame::{Delivery, Frame, Reply, Request, malformed},
};
use headrace_ring::{sleep, spawn, yield_to_ring};
use headrace_store::Blocks;
use tokio::sync::{Notify, oneshot};

pub use self::loans::LoanLimit;
use self::{
    loans::Loans,
    outbox::{Cargo, Outbox, Unsent},
    reader::Reader,
};
use super::{
    local::Offer,
    session::{LINGER, Permit, Seat, Served, Session, Window},
    wire::Wire,
};
use crate::{lobby::Visitor, node::Node};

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
            self.session.get().inspect(|session| session.clock.tick());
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
