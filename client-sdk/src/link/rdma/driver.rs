//! Drives a link over a queue pair.
//!
//! The node can reach a call's memory from its request until its reply, which arrives after all its transfers have
//! ended. So memory goes back to a caller only on that reply, or after the queue pair has been destroyed.

use std::{
    collections::HashMap,
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use futures::{
    StreamExt,
    stream::{SelectAll, select_all},
};
use headrace_fabric::{Scatter, verbs::Events};
use headrace_proto::{
    Error, Result,
    connection::HEARTBEAT,
    frame::{Delivery, Frame, Received, Reply, malformed},
    grpc::RdmaLink,
};
use tokio::{
    io::unix::AsyncFd,
    sync::oneshot,
    time::{Instant, Sleep, sleep},
};
use tonic::Streaming;

use super::framed::{Framed, from_wire, unavailable};
use crate::link::{
    Answer, Body,
    calls::{Call, Calls, Ending},
};

/// How long an overdue call waits for its reply, which a node sends at its next heartbeat. After that the queue pair is
/// destroyed, which fails its other calls.
const GRACE: Duration = HEARTBEAT.saturating_add(Duration::from_millis(250));
/// Calls wait unsent beyond this, where they are cheap to cancel and safe to send elsewhere.
const UNSENT_BYTES: usize = 16 << 10;

/// Returns once a frame has gone to the node and one has come back, which proves the path.
pub(super) async fn start(mut framed: Framed, calls: Calls, lifeline: Streaming<RdmaLink>) -> Result<()> {
    let events = framed.queue_pair.events().in_tokio()?;
    framed.push(&Frame::Alive, &[]);
    let (proof, proved) = oneshot::channel();
    let driver = Driver {
        framed,
        events,
        lifeline: select_all([lifeline]),
        calls,
        given_up: HashMap::new(),
        grace_timer: Box::pin(sleep(GRACE)),
        pulls: HashMap::new(),
        next_pull: 0,
        proof: Some(proof),
    };
    tokio::spawn(driver.run());
    proved.await.unwrap_or_else(|_| Err(Error::unavailable("the client is closed")))
}

struct Driver {
    // Drops first, also when the runtime drops this task: the calls below own memory that the node can reach.
    framed: Framed,
    events: AsyncFd<Events>,
    /// `SelectAll` polls the stream only when it has news, which keeps HTTP/2's lock out of every turn.
    lifeline: SelectAll<Streaming<RdmaLink>>,
    calls: Calls,
    /// Calls that were sent and then cancelled or overdue, by id, each with the end of its grace.
    given_up: HashMap<u32, (Instant, Call)>,
    grace_timer: Pin<Box<Sleep>>,
    pulls: HashMap<u64, Pull>,
    next_pull: u64,
    proof: Option<oneshot::Sender<Result<()>>>,
}

/// A call whose bytes are being read from the node's memory tier. The queue pair holds the front of its target.
struct Pull {
    call: Call,
    answer: Answer,
}

impl Pull {
    fn end(mut self, mut front: Scatter, failure: Option<Error>) {
        if let Body::Target { buffers: Some(rest), .. } = &mut self.call.body {
            front.append(std::mem::take(rest));
            *rest = front;
        }
        self.call.end(failure.map_or(Ok(self.answer), Err));
    }
}

impl Driver {
    async fn run(mut self) {
        let ending = loop {
            match poll_fn(|context| self.turn(context)).await {
                Ok(()) => tokio::task::yield_now().await,
                Err(ending) => break ending,
            }
        };
        let (Ending::Goodbye(error) | Ending::Broken(error)) = &ending;
        tracing::debug!(%error, "an RDMA link ended");
        for (tag, front) in self.framed.queue_pair.close() {
            let pull = self.pulls.remove(&tag).expect("every read is a pull");
            pull.end(front, Some(Error::unavailable(error.message())));
        }
        self.given_up.into_values().for_each(|(_, call)| call.time_out());
        if let Some(proof) = self.proof {
            let _ = proof.send(Err(error.clone()));
        }
        self.calls.fail(ending);
    }

    /// Ready when others should run before the next turn.
    fn turn(&mut self, context: &mut Context) -> Poll<Result<(), Ending>> {
        let now = Instant::now();
        if self.calls.is_stale(now) {
            return Poll::Ready(Ok(()));
        }
        while let Poll::Ready(ready) = self.events.poll_read_ready(context) {
            ready?.clear_ready();
            self.framed.queue_pair.take_event();
        }
        // Replies, and a goodbye, that came before the link ended still count.
        let hung_up = self.lifeline.poll_next_unpin(context);
        let polled = self.framed.queue_pair.poll();
        self.receive(now)?;
        let completed = polled.map_err(unavailable)?;
        if let (Poll::Ready(last), false) = (&hung_up, completed) {
            let cause = last.clone().and_then(|last| last.err()).map(Error::from);
            return Poll::Ready(Err(cause.unwrap_or_else(|| Error::unavailable("it closed the connection")).into()));
        }

        self.give_up(context, now)?;
        while hung_up.is_pending()
            && self.framed.unsent_bytes() < UNSENT_BYTES
            && let Some((id, call)) = self.calls.connection.start_next()
        {
            let frame = call.frame(id, now);
            self.framed.push(&frame, if let Body::Source { sums, .. } = &call.body { sums } else { &[] });
        }
        let was_full = self.framed.unsent_bytes() >= UNSENT_BYTES;
        // With no reply to come, another turn would find nothing.
        let is_quiet = !completed || !self.calls.connection.expects_reply();
        // A failure shows again in the next turn, after the frames that came with it.
        let may_wait = self.framed.flush(is_quiet).unwrap_or(false);
        self.calls.arm_timer(context);
        let has_room_again = was_full && self.framed.unsent_bytes() < UNSENT_BYTES;
        if may_wait && hung_up.is_pending() && !has_room_again { Poll::Pending } else { Poll::Ready(Ok(())) }
    }

    fn receive(&mut self, now: Instant) -> Result<(), Ending> {
        while let Some((tag, front)) = self.framed.queue_pair.finished_read() {
            self.pulls.remove(&tag).expect("every read is a pull").end(front, None);
        }
        while let Some(Received { frame, sums, .. }) = self.framed.receive()? {
            self.calls.last_heard = now;
            match frame {
                Frame::Reply { id, result } => self.finish(id, result.map(|reply| Answer { reply, sums, len: 0 }))?,
                Frame::Alive => drop(self.proof.take().map(|proof| proof.send(Ok(())))),
                Frame::Goodbye(error) => return Err(Ending::Goodbye(error)),
                _ => return Err(malformed("a node may not send it").into()),
            }
        }
        Ok(())
    }

    fn finish(&mut self, id: u32, result: Result<Answer>) -> Result<()> {
        let Some(mut call) = self.calls.connection.finish(id)? else {
            self.given_up.remove(&id).into_iter().for_each(|(_, call)| call.time_out());
            return Ok(());
        };
        let Ok(mut answer @ Answer { reply: Reply::Found { delivery, .. }, .. }) = result else {
            call.end(result);
            return Ok(());
        };
        answer.len = match delivery {
            Delivery::Pushed(len) => len as usize,
            Delivery::Resident(remote) => remote.len as usize,
            Delivery::None | Delivery::Inline | Delivery::Lent => 0,
        };
        match (&mut call.body, delivery) {
            _ if answer.len == 0 => call.end(Ok(answer)),
            (Body::Target { buffers: Some(buffers), .. }, Delivery::Resident(remote))
                if answer.len <= buffers.len() =>
            {
                let front = buffers.split_to(answer.len);
                let pull = Pull { call, answer };
                self.next_pull += 1;
                match self.framed.queue_pair.read(self.next_pull, front, [from_wire(&remote)]) {
                    Ok(()) => drop(self.pulls.insert(self.next_pull, pull)),
                    Err((front, error)) => pull.end(front, Some(malformed(error))),
                }
            }
            (Body::Target { buffers: Some(buffers), .. }, _) if answer.len <= buffers.len() => call.end(Ok(answer)),
            _ => call.end(Err(malformed("its payload was not asked for"))),
        }
        Ok(())
    }

    /// A cancelled call simply keeps its memory until the reply, unless that was lent and its owner waits for it.
    fn give_up(&mut self, context: &mut Context, now: Instant) -> Result<(), Ending> {
        for (id, call) in self.calls.poll(context, now)? {
            match id {
                Some(id) if !matches!(call.body, Body::None) => drop(self.given_up.insert(id, (now + GRACE, call))),
                _ => call.time_out(),
            }
        }
        let awaited = self.given_up.values().filter(|(_, call)| !call.is_cancelled() || call.body.is_lent());
        if let Some(&until) = awaited.map(|(until, _)| until).min() {
            self.grace_timer.as_mut().reset(until);
            if self.grace_timer.as_mut().poll(context).is_ready() || until <= now {
                return Err(Error::unavailable("the link was reset to take back the memory of an overdue call").into());
            }
        }
        Ok(())
    }
}
