//! Takes a stream's frames and payload in, and starts each request.

use std::{collections::VecDeque, convert::Infallible, ops::Range, rc::Rc, time::Duration};

use headrace_fabric::Buffer;
use headrace_proto::{
    CHUNK_BYTES, Error, PROTOCOL_VERSION, Result,
    frame::{Decoder, Frame, Operation, Payload, Received, malformed},
};
use headrace_ring::{sleep, spawn, yield_to_ring};
use tokio::sync::oneshot;

use super::{Link, Way};
use crate::{
    access::Caller,
    data::{
        session::{Job, Session, Upload},
        wire::Wire,
    },
};

/// How long a connection may take to show its ticket.
const HELLO_WITHIN: Duration = Duration::from_secs(5);
/// The read buffer starts small, since most connections only send gets, and grows for batches of small puts.
const READ_BUFFER_BYTES: Range<usize> = 8 << 10..128 << 10;
/// Payload from this size on is received in place.
const DIRECT_BYTES: usize = 32 << 10;
/// A batch of gets is answered so many at a time, so that the client takes in the first while the node finds the rest.
const GETS_PER_TURN: usize = 16;

pub struct Reader<W> {
    link: Rc<Link<W>>,
    decoder: Decoder,
    /// The frames of this turn. Only the last may have payload, which is what `unread` then starts with.
    turn: VecDeque<Received>,
    /// Away while a receive is under way.
    buffer: Option<Buffer>,
    unread: Range<usize>,
    buffer_bytes: usize,
    /// Reading ahead would only take payload that is better received in place.
    expects_large: bool,
}

impl<W: Wire> Reader<W> {
    pub(super) fn new(link: Rc<Link<W>>) -> Self {
        Self {
            link,
            decoder: Decoder::default(),
            turn: VecDeque::new(),
            buffer: None,
            unread: 0..0,
            buffer_bytes: READ_BUFFER_BYTES.start,
            expects_large: false,
        }
    }

    pub async fn run(mut self, introduce: oneshot::Sender<Caller>) -> Result<Infallible> {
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
        let mut was_full = false;
        loop {
            let Received { frame, sums, payload_len } = match self.turn.pop_front() {
                Some(received) => received,
                None => {
                    if was_full && !self.unread.is_empty() {
                        yield_to_ring().await;
                    }
                    let first = self.frame().await?;
                    self.look_ahead(&first)?;
                    was_full = self.turn.len() + 1 == GETS_PER_TURN;
                    first
                }
            };
            let Some((id, request)) = self.link.request_in(frame, payload_len)? else { continue };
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
            match self.decode()? {
                Some(received) => return Ok(received),
                None => self.fill().await?,
            }
        }
    }

    fn decode(&mut self) -> Result<Option<Received>> {
        let mut unread = self.buffer.as_ref().map_or(&[][..], |buffer| &buffer[self.unread.clone()]);
        let received = self.decoder.next(&mut unread)?;
        self.unread.start = self.unread.end - unread.len();
        Ok(received)
    }

    /// Takes the frames that have come with `first`, and has the store ready their keys.
    fn look_ahead(&mut self, first: &Received) -> Result<()> {
        while self.turn.len() + 1 < GETS_PER_TURN
            && self.turn.back().unwrap_or(first).payload_len == 0
            && let Some(received) = self.decode()?
        {
            self.turn.push_back(received);
        }
        if !self.turn.is_empty() {
            let gets = [first].into_iter().chain(&self.turn).filter_map(|received| match &received.frame {
                Frame::Request { request, .. } if matches!(request.operation, Operation::Get { .. }) => {
                    Some((request.bucket, request.key.as_str()))
                }
                _ => None,
            });
            self.link.seat.0.store.prefetch(gets);
        }
        Ok(())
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

    pub async fn skip(&mut self, mut len: usize) -> Result<()> {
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
