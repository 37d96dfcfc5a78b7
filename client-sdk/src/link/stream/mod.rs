//! Drives a link over a byte stream. Large payload moves straight between the socket and the caller's memory.

mod inbox;
mod lead;
mod outbox;

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures::{StreamExt, stream::FuturesUnordered};
use headrace_fabric::Polling;
use headrace_proto::{
    Error, PROTOCOL_VERSION, Result,
    frame::{Frame, Payload},
    grpc::Session,
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    task::yield_now,
    time::Instant,
};

use self::{
    inbox::{FRAME_READ_BYTES, Inbox},
    lead::Lead,
    outbox::Outbox,
};
use super::{
    Body, Link,
    calls::{Calls, Ending},
    local::Sharing,
};
use crate::client::Shared;

/// Frames and small payloads are read through a buffer of this size: copying them costs less than a read each.
const STAGING_BYTES: usize = 256 << 10;
/// Receipts travel with the next request, unless this much is on loan.
const RECEIPT_BYTES: usize = 4 << 20;

/// Says hello on a new stream, and starts its driver.
pub(crate) fn start<S>(stream: S, session: &Session, shared: &Shared, sharing: Option<Sharing>) -> Result<Link>
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let (link, calls) = Link::new(session.window as usize, None);
    let mut outbox = Outbox::default();
    outbox.announce(Frame::Hello { version: PROTOCOL_VERSION, ticket: session.ticket.parse()? });
    let inbox = Inbox::new(shared.fresh.clone());
    tokio::spawn(
        Driver { stream, calls, outbox, inbox, sharing, staging: vec![0; STAGING_BYTES], polling: Polling::default() }
            .run(Lead::over(shared.workers.caller())),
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

/// How long a driver that has more to do lets others run.
enum Pause {
    Brief,
    ForAllOthers,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Driver<S> {
    async fn run(mut self, mut lead: Option<Lead>) {
        let ending = loop {
            if let Some(lead) = &mut lead {
                lead.limit(self.inbox.allocated_bytes).await;
            }
            match poll_fn(|context| self.turn(context)).await {
                // Unlike a plain wake-up, this lets the reactor and the callers run first.
                Ok(Pause::Brief) => yield_now().await,
                // With a waker of its own, a new call cannot cut it short. A link whose callers kept it busy would
                // otherwise leave the other links one turn in sixty.
                Ok(Pause::ForAllOthers) => _ = FuturesUnordered::from_iter([yield_now()]).next().await,
                Err(ending) => break ending,
            }
        };
        drop((self.stream, self.outbox));
        self.calls.fail(ending);
    }

    /// Ready when others should run before the next turn.
    fn turn(&mut self, context: &mut Context) -> Poll<Result<Pause, Ending>> {
        let now = Instant::now();
        if self.calls.is_stale(now) {
            self.sharing.iter_mut().for_each(|sharing| sharing.release(|frame| self.outbox.announce(frame)));
            return Poll::Ready(Ok(Pause::ForAllOthers));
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
        match waited {
            _ if more_to_read => Poll::Ready(Ok(Pause::ForAllOthers)),
            Some(waited) if self.polling.goes_on(waited) => Poll::Ready(Ok(Pause::Brief)),
            _ => Poll::Pending,
        }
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
            while self.outbox.has_room()
                && let Some((id, call)) = self.calls.connection.start_next()
            {
                if let Body::Target { may_borrow: true, .. } = call.body {
                    call.deliver_by(Payload::Borrowed);
                }
                if let (Some(sharing), Body::Target { buffers: Some(buffers), .. }) = (&mut self.sharing, &call.body)
                    && let Some((payload, offered)) = sharing.offer(buffers, |frame| self.outbox.announce(frame))
                {
                    call.expose(payload, offered);
                }
                self.inbox.give_receipt(1, &mut self.outbox);
                self.outbox.push(&call.frame(id, now), id, &call.body);
            }
            self.inbox.give_receipt(RECEIPT_BYTES, &mut self.outbox);
            if self.outbox.is_empty() {
                return Pin::new(&mut self.stream).poll_flush(context);
            }
            let sent = ready!(Pin::new(&mut self.stream).poll_write_vectored(context, &self.outbox.vectors()))?;
            self.outbox.advance(sent);
        }
    }
}
