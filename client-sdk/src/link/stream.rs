//! Drives a link over a byte stream. Large payload moves straight between the socket and the caller's memory.

use std::{
    collections::VecDeque,
    future::poll_fn,
    io::{self, IoSlice},
    ops::Range,
    pin::Pin,
    task::{Context, Poll, ready},
};

use headrace_fabric::Polling;
use headrace_proto::{
    Error, PROTOCOL_VERSION, Result,
    frame::{self, Decoder, Delivery, Frame, Payload, Received, Reply, malformed},
    grpc::Session,
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::Instant,
};

use super::{
    Answer, Body, Link,
    calls::{Calls, Ending},
    local::Sharing,
};
use crate::{Source, buffers::FreshMemory};

/// Frames and small payloads are read through a buffer of this size: copying them costs less than a read each.
const STAGING_BYTES: usize = 256 << 10;
/// Payload from this size on is read in place.
const DIRECT_BYTES: usize = 32 << 10;
/// How much is read for a frame when large payload probably follows it.
const FRAME_READ_BYTES: usize = 8 << 10;
/// Calls wait unsent beyond this, where they are cheap to cancel and safe to send elsewhere.
const OUTBOX_BYTES: usize = 1 << 20;
const MAX_VECTORS: usize = 512;
/// Receipts travel with the next request, unless this much is on loan.
const RECEIPT_BYTES: usize = 4 << 20;

/// Says hello on a new stream, and starts its driver.
pub(crate) fn start<S>(stream: S, session: &Session, fresh: FreshMemory, sharing: Option<Sharing>) -> Result<Link>
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let (link, calls) = Link::new(session.window as usize, None);
    let mut outbox = Outbox::default();
    outbox.push(&Frame::Hello { version: PROTOCOL_VERSION, ticket: session.ticket.parse()? }, 0, &Body::None);
    let inbox = Inbox { decoder: Decoder::default(), arriving: None, expects_large: false, borrowed: (0, 0), fresh };
    tokio::spawn(
        Driver { stream, calls, outbox, inbox, sharing, staging: vec![0; STAGING_BYTES], polling: Polling::default() }
            .run(),
    );
    Ok(link)
}

struct Driver<S> {
    stream: S,
    calls: Calls,
    outbox: Outbox,
    inbox: Inbox,
    sharing: Option<Sharing>,
    staging: Vec<u8>,
    polling: Polling,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Driver<S> {
    async fn run(mut self) {
        let ending = loop {
            match poll_fn(|context| self.turn(context)).await {
                // Unlike a plain wake-up, this lets the reactor and the callers run first.
                Ok(()) => tokio::task::yield_now().await,
                Err(ending) => break ending,
            }
        };
        drop((self.stream, self.outbox));
        self.calls.fail(ending);
    }

    /// Ready when others should run before the next turn.
    fn turn(&mut self, context: &mut Context) -> Poll<Result<(), Ending>> {
        let now = Instant::now();
        if self.calls.is_stale(now) {
            self.sharing
                .iter_mut()
                .for_each(|sharing| sharing.release(|frame| self.outbox.push(&frame, 0, &Body::None)));
            return Poll::Ready(Ok(()));
        }
        let waited = self.calls.connection.expects_reply().then(|| now - self.calls.last_heard);
        let more_to_read = self.receive(context, now)?.is_ready();
        if let Some(waited) = waited.filter(|_| self.calls.last_heard == now) {
            self.polling.arrived(waited);
        }
        for (id, call) in self.calls.poll(context, now)? {
            id.inspect(|&id| self.outbox.detach(id));
            call.time_out();
        }
        if let Poll::Ready(Err(error)) = self.send(context, now) {
            // The node's goodbye may be waiting behind the failed write.
            while self.receive(context, now)?.is_ready() {}
            return Poll::Ready(Err(error.into()));
        }
        self.calls.arm_timer(context);
        let waited = self.calls.connection.expects_reply().then(|| now - self.calls.last_heard);
        let goes_on = more_to_read || waited.is_some_and(|waited| self.polling.goes_on(waited));
        if goes_on { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    /// Reads until the socket is empty, or until a caller has enough to verify while it is still in the cache.
    fn receive(&mut self, context: &mut Context, now: Instant) -> Poll<Result<(), Ending>> {
        let mut total = 0;
        while total < 2 * STAGING_BYTES {
            let staging_len = if self.inbox.expects_large { FRAME_READ_BYTES } else { STAGING_BYTES };
            let direct = self.inbox.direct_space(&mut self.calls);
            let in_place = direct.is_some();
            let mut space = ReadBuf::new(direct.unwrap_or(&mut self.staging[..staging_len]));
            match ready!(Pin::new(&mut self.stream).poll_read(context, &mut space)) {
                // That is how TLS reports a node that was killed.
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
                read => read?,
            }
            let len = space.filled().len();
            if len == 0 {
                return Poll::Ready(Err(Error::unavailable("it closed the connection").into()));
            }
            self.calls.last_heard = now;
            total += len;
            if in_place {
                self.inbox.advance(len, &mut self.calls, &mut self.outbox)?;
            } else {
                self.inbox.take_in(&self.staging[..len], &mut self.calls, &mut self.outbox)?;
            }
        }
        Poll::Ready(Ok(()))
    }

    fn send(&mut self, context: &mut Context, now: Instant) -> Poll<io::Result<()>> {
        loop {
            while self.outbox.len < OUTBOX_BYTES
                && let Some((id, call)) = self.calls.connection.start_next()
            {
                if let Body::Target { may_borrow: true, .. } = call.body {
                    call.deliver_by(Payload::Borrowed);
                }
                if let (Some(sharing), Body::Target { buffers: Some(buffers), .. }) = (&mut self.sharing, &call.body)
                    && let Some((payload, offered)) =
                        sharing.offer(buffers, |frame| self.outbox.push(&frame, 0, &Body::None))
                {
                    call.expose(payload, offered);
                }
                self.inbox.give_receipt(1, &mut self.outbox);
                self.outbox.push(&call.frame(id, now), id, &call.body);
            }
            self.inbox.give_receipt(RECEIPT_BYTES, &mut self.outbox);
            if self.outbox.len == 0 {
                return Pin::new(&mut self.stream).poll_flush(context);
            }
            let sent = ready!(Pin::new(&mut self.stream).poll_write_vectored(context, &self.outbox.vectors()))?;
            self.outbox.advance(sent);
        }
    }
}

/// Routes the bytes that arrive to the calls that they answer.
struct Inbox {
    decoder: Decoder,
    arriving: Option<Arriving>,
    expects_large: bool,
    /// The count and the bytes of the lent payloads that have had no receipt.
    borrowed: (u32, usize),
    fresh: FreshMemory,
}

/// A reply whose payload is still coming.
struct Arriving {
    id: u32,
    result: Result<Answer>,
    received: usize,
    len: usize,
    /// The part of the target that the node has written itself, and that the stream leaves out.
    pushed: Range<usize>,
    is_lent: bool,
}

impl Arriving {
    /// Where in the target the next bytes go, as far as they go in a row.
    fn next(&self) -> Range<usize> {
        match self.received < self.pushed.start {
            true => self.received..self.pushed.start,
            false => self.received + self.pushed.len()..self.len + self.pushed.len(),
        }
    }
}

impl Inbox {
    fn give_receipt(&mut self, from_bytes: usize, outbox: &mut Outbox) {
        if self.borrowed.1 >= from_bytes {
            outbox.push(&Frame::Receipt { count: std::mem::take(&mut self.borrowed).0 }, 0, &Body::None);
        }
    }

    /// Where the next bytes belong, if they are worth a read of their own.
    fn direct_space<'a>(&self, calls: &'a mut Calls) -> Option<&'a mut [u8]> {
        let arriving =
            self.arriving.as_ref().filter(|arriving| arriving.len >= DIRECT_BYTES && arriving.result.is_ok())?;
        let Body::Target { buffers: Some(buffers), .. } = &mut calls.connection.get_mut(arriving.id)?.body else {
            return None;
        };
        let space = buffers.slices_mut(arriving.next().start).next()?;
        let len = space.len().min(arriving.next().len());
        Some(&mut space[..len]).filter(|space| space.len() >= FRAME_READ_BYTES)
    }

    fn take_in(&mut self, mut bytes: &[u8], calls: &mut Calls, outbox: &mut Outbox) -> Result<(), Ending> {
        loop {
            let Some(arriving) = &self.arriving else {
                let Some(received) = self.decoder.next(&mut bytes)? else { return Ok(()) };
                self.begin(received, calls)?;
                continue;
            };
            let (payload, rest) = bytes.split_at(bytes.len().min(arriving.next().len()));
            // The payload of a call that was given up goes nowhere.
            if let Some(Body::Target { buffers: Some(buffers), .. }) =
                calls.connection.get_mut(arriving.id).map(|call| &mut call.body)
            {
                buffers.write(arriving.next().start, payload);
            }
            bytes = rest;
            self.advance(payload.len(), calls, outbox)?;
            if bytes.is_empty() {
                return Ok(());
            }
        }
    }

    fn begin(&mut self, Received { frame, sums, payload_len: len }: Received, calls: &mut Calls) -> Result<(), Ending> {
        let (id, result) = match frame {
            Frame::Reply { id, result } => (id, result),
            Frame::Alive if len == 0 => return Ok(()),
            Frame::Goodbye(error) => return Err(Ending::Goodbye(error)),
            _ => return Err(malformed("a node may not send it").into()),
        };
        let exposed = calls.connection.get_mut(id).map(|call| call.exposed.take().unwrap_or_default());
        let pushed = match (&result, exposed) {
            (Ok(Reply::Found { delivery: Delivery::Pushed(pushed), .. }), Some(exposed)) => {
                if *pushed as usize > exposed.len() || len < exposed.start {
                    return Err(malformed("its payload does not fit the pages that were offered").into());
                }
                exposed.start..exposed.start + *pushed as usize
            }
            _ => 0..0,
        };
        let is_lent = matches!(result, Ok(Reply::Found { delivery: Delivery::Lent, .. }));
        let mut result = result.map(|reply| Answer { reply, sums, len: len + pushed.len() });
        if len > 0 {
            self.expects_large = len >= DIRECT_BYTES;
            match calls.connection.get_mut(id).map(|call| &mut call.body) {
                Some(Body::Target { buffers: buffers @ None, .. }) => match self.fresh.take(len) {
                    Ok(buffer) => *buffers = Some(buffer.into()),
                    Err(error) => result = Err(error),
                },
                Some(Body::Target { buffers: Some(buffers), .. }) if buffers.len() >= len + pushed.len() => {}
                Some(_) => return Err(malformed("its payload was not asked for").into()),
                None => {}
            }
        }
        self.arriving = Some(Arriving { id, result, received: 0, len, pushed, is_lent });
        Ok(())
    }

    /// Counts `len` more bytes of payload, and ends the call with the last.
    fn advance(&mut self, len: usize, calls: &mut Calls, outbox: &mut Outbox) -> Result<()> {
        let complete = |arriving: &mut Arriving| {
            arriving.received += len;
            arriving.received == arriving.len
        };
        let Some(Arriving { id, result, len, is_lent, .. }) = self.arriving.take_if(complete) else { return Ok(()) };
        if is_lent {
            self.borrowed = (self.borrowed.0 + 1, self.borrowed.1 + len);
        }
        if let Some(call) = calls.connection.finish(id)? {
            if let Body::Source { .. } = call.body {
                outbox.detach(id);
            }
            call.end(result);
        }
        Ok(())
    }
}

/// What is left to send: frames, each run of them followed by the payload of its last.
#[derive(Default)]
struct Outbox {
    runs: VecDeque<Run>,
    /// How much of the first run has been sent.
    sent: usize,
    len: usize,
}

#[derive(Default)]
struct Run {
    frames: Vec<u8>,
    payload: Option<(u32, Source)>,
}

impl Run {
    fn len(&self) -> usize {
        self.frames.len() + self.payload.as_ref().map_or(0, |(_, bytes)| bytes.len())
    }

    fn slices(&self) -> impl Iterator<Item = &[u8]> {
        std::iter::once(&self.frames[..]).chain(self.payload.iter().flat_map(|(_, bytes)| bytes.slices()))
    }
}

impl Outbox {
    fn push(&mut self, frame: &Frame, id: u32, body: &Body) {
        let mut run =
            self.runs.pop_back_if(|run| run.payload.is_none() && run.frames.len() < OUTBOX_BYTES).unwrap_or_default();
        let before = run.len();
        match body {
            Body::Source { bytes, sums } => {
                frame::encode(&mut run.frames, frame, sums, bytes.len());
                run.payload = Some((id, bytes.clone()));
            }
            _ => frame::encode(&mut run.frames, frame, &[], 0),
        }
        self.len += run.len() - before;
        self.runs.push_back(run);
    }

    /// Lets go of a call's memory. Its frame may be half sent, so the stream goes on with a copy.
    fn detach(&mut self, id: u32) {
        for run in &mut self.runs {
            if let Some((_, bytes)) = run.payload.take_if(|(owner, _)| *owner == id) {
                bytes.slices().for_each(|slice| run.frames.extend(slice));
            }
        }
    }

    fn vectors(&self) -> Vec<IoSlice<'_>> {
        let mut skip = self.sent;
        let unsent = self.runs.iter().flat_map(Run::slices).filter_map(|slice| {
            let skipped = skip.min(slice.len());
            skip -= skipped;
            (skipped < slice.len()).then(|| IoSlice::new(&slice[skipped..]))
        });
        unsent.take(MAX_VECTORS).collect()
    }

    fn advance(&mut self, sent: usize) {
        self.len -= sent;
        self.sent += sent;
        while let Some(run) = self.runs.pop_front_if(|run| run.len() <= self.sent) {
            self.sent -= run.len();
        }
    }
}
