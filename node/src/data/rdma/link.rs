//! Drives a session over a queue pair: one task polls it, and each request has its own.
//!
//! A reply is queued behind the WRITE that it announces and only after its request's READ has ended. So once a client
//! has a reply, the node is done with that request's memory.

use std::{
    cell::{Cell, RefCell},
    collections::{HashMap, VecDeque},
    convert::Infallible,
    pin::pin,
    rc::Rc,
};

use headrace::peer::framed::{Framed, from_wire, to_wire, unavailable};
use headrace_fabric::Scatter;
use headrace_proto::{
    Error, Result,
    connection::HEARTBEAT,
    frame::{Delivery, Frame, Operation, Payload, Received, Remote, Reply, Request, Sums, malformed},
};
use headrace_ring::{readable, sleep, spawn, yield_now};
use smallvec::SmallVec;
use tokio::sync::{Notify, oneshot};

use super::Lifeline;
use crate::{
    access::Caller,
    data::session::{Job, LINGER, Permit, Seat, Served, Session, Upload, Window},
    telemetry::counts::Transport,
};

/// No request is started while this much of the replies waits for the client to read.
const UNSENT_BYTES: usize = 256 << 10;
/// From this size on, a reply follows its WRITE at once. Smaller ones share a message.
const LARGE_BYTES: usize = 64 << 10;
/// A pull costs the client a second round trip, which matters little only from this size on.
const PULL_BYTES: usize = 256 << 10;

pub async fn serve(seat: Seat, caller: Caller, may_pull: bool, framed: Framed, lifeline: Lifeline) {
    let node = &seat.0;
    let link = Rc::new(Link {
        framed: RefCell::new(Some(framed)),
        session: Session::new(node.clone(), caller.clone(), Transport::Rdma),
        may_pull,
        window: Window::new(),
        accepts_requests: Cell::new(true),
        charges: RefCell::default(),
        reads: RefCell::default(),
        next_read: Cell::new(0),
        has_work: Notify::new(),
        became_busy: Notify::new(),
    });
    let leave = async {
        let reason = tokio::select! {
            () = node.stopped() => Error::unavailable("it is stopping"),
            reason = node.revoked(&caller) => reason,
        };
        // Every request that was started is answered first: that is what the goodbye promises.
        link.accepts_requests.set(false);
        link.window.idle().await;
        link.push(&Frame::Goodbye(reason));
        sleep(LINGER).await;
    };
    let driver = spawn(link.clone().drive());
    tokio::select! {
        Err(reason) = driver => tracing::info!(%reason, "an RDMA session ends"),
        () = lifeline.closed() => {}
        () = leave => {}
        () = link.beat() => {}
    }
    // Destroying a queue pair waits for the NIC's firmware. Its transfers keep their memory until then.
    let framed = link.framed.take();
    link.reads.take();
    link.session.abandon();
    node.runtime.spawn_blocking(move || drop(framed));
}

struct Link {
    /// `None` once the link has ended. Requests may outlive it.
    framed: RefCell<Option<Framed>>,
    session: Session,
    may_pull: bool,
    window: Window,
    accepts_requests: Cell<bool>,
    /// What the session is charged for each WRITE that still holds its blocks, oldest first.
    charges: RefCell<VecDeque<[Permit; 2]>>,
    reads: RefCell<HashMap<u64, oneshot::Sender<Scatter>>>,
    next_read: Cell<u64>,
    has_work: Notify,
    became_busy: Notify,
}

/// A request that is owed a reply, and the client's memory that it names.
struct Owed {
    id: u32,
    pieces: SmallVec<Remote, 1>,
    may_pull: bool,
    slot: Permit,
}

impl Owed {
    fn len(&self) -> usize {
        self.pieces.iter().map(|piece| piece.len as usize).sum()
    }
}

impl Link {
    async fn drive(self: Rc<Self>) -> Result<Infallible> {
        let events = self.with(|framed| Ok(framed.queue_pair.events()))?;
        let mut signal = pin!(readable(&events));
        loop {
            if !self.with(|framed| self.turn(framed))? {
                yield_now().await;
                continue;
            }
            tokio::select! {
                biased;
                signalled = &mut signal => {
                    signalled?;
                    signal.set(readable(&events));
                    self.framed.borrow_mut().as_mut().ok_or_else(ended)?.queue_pair.take_event();
                }
                () = self.has_work.notified() => {}
            }
        }
    }

    /// Returns whether there is nothing more to do for now.
    fn turn(self: &Rc<Self>, framed: &mut Framed) -> Result<bool> {
        // So that replies share the doorbell of their WRITEs.
        framed.queue_unsent();
        let completed = framed.queue_pair.poll().map_err(unavailable)?;
        let ended_writes = self.charges.borrow().len() - framed.queue_pair.sources_held();
        self.charges.borrow_mut().drain(..ended_writes);
        while let Some((tag, memory)) = framed.queue_pair.finished_read() {
            let _ = self.reads.borrow_mut().remove(&tag).expect("every read is awaited").send(memory);
        }
        let was_full = framed.unsent_bytes() >= UNSENT_BYTES;
        while self.accepts_requests.get() && framed.unsent_bytes() < UNSENT_BYTES {
            let was_idle = self.window.is_idle();
            let Some(slot) = self.window.try_enter() else { break };
            match framed.receive()? {
                None => break,
                Some(Received { frame: Frame::Request { id, request }, sums, .. }) => {
                    self.start(framed, id, request, sums, slot);
                    if was_idle {
                        self.became_busy.notify_one();
                    }
                }
                // The client is testing the path.
                Some(Received { frame: Frame::Alive, .. }) => framed.push(&Frame::Alive, &[]),
                Some(_) => return Err(malformed("a client may not send it")),
            }
        }
        let may_wait = framed.flush(!completed)?;
        Ok(may_wait && !(was_full && framed.unsent_bytes() < UNSENT_BYTES))
    }

    /// Shows the client that the node is alive, for as long as it owes replies.
    async fn beat(&self) {
        loop {
            if self.window.is_idle() {
                self.became_busy.notified().await;
            }
            sleep(HEARTBEAT).await;
            self.session.clock.tick();
            // Small WRITEs end without an event, and may be all that keeps the window from being idle.
            self.has_work.notify_one();
            yield_now().await;
            if !self.window.is_idle() && self.with(|framed| Ok(framed.unsent_bytes())) == Ok(0) {
                self.push(&Frame::Alive);
            }
        }
    }

    fn start(self: &Rc<Self>, framed: &mut Framed, id: u32, mut request: Request, sums: Sums, slot: Permit) {
        let (pieces, may_pull) = match std::mem::take(&mut request.payload) {
            Payload::Remote { pieces, may_pull } => (pieces, may_pull && self.may_pull),
            Payload::Inline | Payload::Borrowed | Payload::Shared { .. } => Default::default(),
        };
        let (job, owed) = (Job::new(request), Owed { id, pieces, may_pull, slot });
        match self.session.serve_from_memory(&job, owed.len()) {
            Some(served) => self.reply(framed, owed, Ok(served)),
            None => spawn(self.clone().answer(job, sums, owed)).detach(),
        }
    }

    async fn answer(self: Rc<Self>, job: Job, sums: Sums, owed: Owed) {
        let len = owed.len();
        let uploads = len > 0 && matches!(job.request.operation, Operation::Write { .. } | Operation::Put { .. });
        let served = async {
            let upload = match uploads {
                true => Some(self.pull(self.session.reserve(&job, sums, len).await?, &owed.pieces).await?),
                false => None,
            };
            self.session.serve(job, upload, len).await
        }
        .await;
        if let Some(framed) = &mut *self.framed.borrow_mut() {
            self.reply(framed, owed, served);
            self.has_work.notify_one();
        }
    }

    fn reply(&self, framed: &mut Framed, Owed { id, pieces, may_pull, slot }: Owed, served: Result<Served>) {
        let frame = |result| Frame::Reply { id, result };
        let (head, blocks, share) = match served {
            Ok(Served::Blocks { head, blocks, share }) => (head, blocks, share),
            Ok(Served::Reply(reply)) => return framed.push(&frame(Ok(reply)), &[]),
            Err(error) => return framed.push(&frame(Err(error)), &[]),
        };
        let len = blocks.data.len();
        let pulled = may_pull && blocks.resident && len >= PULL_BYTES;
        let delivery = match pulled.then(|| framed.queue_pair.nic().remote(&blocks.data)).flatten() {
            Some(remote) => Delivery::Resident(to_wire(remote)),
            None => {
                if let Err(error) = framed.queue_pair.write(blocks.data, pieces.iter().map(from_wire)) {
                    return framed.push(&frame(Err(Error::invalid(error.to_string()))), &[]);
                }
                self.charges.borrow_mut().push_back([slot, share]);
                Delivery::Pushed(len as u32)
            }
        };
        framed.push(&frame(Ok(Reply::Found { head, delivery })), &blocks.sums);
        if len >= LARGE_BYTES {
            framed.queue_unsent();
        }
    }

    /// READs a write's payload from the client.
    async fn pull(&self, mut upload: Upload, pieces: &[Remote]) -> Result<Upload> {
        let mut rest = Scatter::from(upload.incoming.buffer);
        let payload = rest.split_to(upload.incoming.payload.len());

        let (tag, (sender, filled)) = (self.next_read.replace(self.next_read.get() + 1), oneshot::channel());
        self.with(|framed| {
            let queued = framed.queue_pair.read(tag, payload, pieces.iter().map(from_wire));
            queued.map_err(|(_, error)| Error::internal(error.to_string()))
        })?;
        self.reads.borrow_mut().insert(tag, sender);
        self.has_work.notify_one();

        let mut whole = filled.await.map_err(|_| ended())?;
        whole.append(rest);
        upload.incoming.buffer = whole.into_buffers().next().expect("the cuts make one buffer again");
        Ok(upload)
    }

    fn push(&self, frame: &Frame) {
        if let Some(framed) = &mut *self.framed.borrow_mut() {
            framed.push(frame, &[]);
            self.has_work.notify_one();
        }
    }

    fn with<T>(&self, action: impl FnOnce(&mut Framed) -> Result<T>) -> Result<T> {
        action(self.framed.borrow_mut().as_mut().ok_or_else(ended)?)
    }
}

fn ended() -> Error {
    Error::unavailable("the link has ended")
}
