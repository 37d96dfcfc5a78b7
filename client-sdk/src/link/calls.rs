//! The calls on one link, from submission to outcome, whatever the transport.

use std::{
    ops::Range,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use headrace_proto::{
    Error, Kind, Result,
    connection::Connection,
    frame::{Frame, Payload, Request},
};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, Sleep, sleep},
};

use super::{Answer, Body, SILENCE};

/// After this long without a turn, a link looks whether the node has left before it sends anything.
const STALE: Duration = Duration::from_millis(10);

#[expect(clippy::large_enum_variant, reason = "nearly every message is a call")]
pub(super) enum Message {
    Call(Call),
    /// Some caller has dropped its future.
    Cancelled,
}

pub(super) struct Call {
    /// Taken when the call is sent.
    request: Option<Request>,
    writes_head: bool,
    deadline: Instant,
    pub body: Body,
    /// The part of the target that a node on this host may write to. Only its goodbye ends that, or a reply other
    /// than `TimedOut`.
    pub exposed: Option<Range<usize>>,
    done: Done,
}

/// Where a call's outcome goes.
pub(crate) enum Done {
    Alone(oneshot::Sender<Outcome>),
    /// With its position in a batch, whose size bounds the channel.
    Among(usize, mpsc::UnboundedSender<(usize, Outcome)>),
}

pub(crate) struct Outcome {
    pub body: Body,
    pub answer: Result<Answer>,
}

impl Call {
    pub fn new(request: Request, body: Body, deadline: Instant, done: Done) -> Self {
        Self {
            writes_head: request.operation.writes_head(),
            request: Some(request),
            deadline,
            body,
            exposed: None,
            done,
        }
    }

    pub fn deliver_by(&mut self, payload: Payload) {
        self.request.as_mut().expect("the call has not been sent").payload = payload;
    }

    pub fn expose(&mut self, payload: Payload, pages: Range<usize>) {
        self.deliver_by(payload);
        self.exposed = Some(pages);
    }

    /// The frame to send, once.
    pub fn frame(&mut self, id: u32, now: Instant) -> Frame {
        let mut request = self.request.take().expect("a call is sent once");
        request.timeout_ms = (self.deadline - now).as_millis().try_into().unwrap_or(u32::MAX);
        Frame::Request { id, request }
    }

    /// Hands the memory back. No transfer may be able to reach it any more, except through exposed pages.
    pub fn end(mut self, result: Result<Answer>) {
        if let (Some(exposed), Body::Target { buffers: Some(buffers), .. }) = (self.exposed, &mut self.body) {
            let pages = buffers.slices_mut(exposed.start).next().expect("the pages are in the target");
            headrace_fabric::shared::retire(&mut pages[..exposed.len()]);
        }
        let outcome = Outcome { body: self.body, answer: result };
        match self.done {
            Done::Alone(done) => drop(done.send(outcome)),
            Done::Among(position, done) => drop(done.send((position, outcome))),
        }
    }

    pub fn is_cancelled(&self) -> bool {
        match &self.done {
            Done::Alone(done) => done.is_closed(),
            Done::Among(_, done) => done.is_closed(),
        }
    }

    pub fn time_out(self) {
        self.end(Err(Error::new(Kind::TimedOut, "the deadline passed")));
    }
}

/// Why a link ends.
pub(super) enum Ending {
    /// The node said goodbye, so it never started the calls that it did not answer.
    Goodbye(Error),
    Broken(Error),
}

impl From<Error> for Ending {
    fn from(error: Error) -> Self {
        Self::Broken(error)
    }
}

impl From<std::io::Error> for Ending {
    fn from(error: std::io::Error) -> Self {
        Self::Broken(error.into())
    }
}

pub(super) struct Calls {
    pub connection: Connection<Call>,
    messages: mpsc::UnboundedReceiver<Message>,
    /// When the node last sent anything, or last owed nothing.
    pub last_heard: Instant,
    last_turn: Instant,
    was_stale: bool,
    timer: Pin<Box<Sleep>>,
    went_silent: Arc<AtomicBool>,
}

impl Calls {
    pub fn new(window: usize, messages: mpsc::UnboundedReceiver<Message>, went_silent: Arc<AtomicBool>) -> Self {
        let (last_heard, timer) = (Instant::now(), Box::pin(sleep(SILENCE)));
        Self {
            connection: Connection::new(window),
            messages,
            last_heard,
            last_turn: last_heard,
            was_stale: false,
            timer,
            went_silent,
        }
    }

    /// Call this first in each turn, and yield if it is true. A blocking client's reactor stands still between calls,
    /// so it may not know that the connection has closed.
    pub fn is_stale(&mut self, now: Instant) -> bool {
        let gap = now - std::mem::replace(&mut self.last_turn, now);
        // Never twice in a row, or a runtime whose every round is slow would starve the link.
        self.was_stale = gap > STALE && !self.was_stale;
        self.was_stale
    }

    /// Queues new calls, and returns those that are overdue or cancelled, each with its id if it was sent.
    /// The driver puts their memory out of reach and then calls [`Call::time_out`].
    ///
    /// Call this after taking in what the node sent, or a pause of the client looks like silence of the node.
    pub fn poll(&mut self, context: &mut Context, now: Instant) -> Result<Vec<(Option<u32>, Call)>, Ending> {
        if !self.connection.expects_reply() {
            self.last_heard = now;
        } else if now - self.last_heard >= SILENCE {
            self.went_silent.store(true, Relaxed);
            return Err(Error::unavailable("it stopped answering").into());
        }
        let mut cancelled = false;
        while let Poll::Ready(message) = self.messages.poll_recv(context) {
            match message.ok_or_else(|| Error::unavailable("the client is closed"))? {
                Message::Call(call) => self.connection.submit(call.deadline.into(), call),
                Message::Cancelled => cancelled = true,
            }
        }
        // Waiting for the reply costs a caller that has left nothing, and saves its pages from being retired.
        // The owner of lent memory has not left: it waits for it.
        let unwanted = |call: &Call| call.is_cancelled() && (call.exposed.is_none() || call.body.is_lent());
        let due = self.connection.next_deadline().is_some_and(|deadline| deadline <= now.into());
        Ok(if due || cancelled { self.connection.give_up(now.into(), unwanted) } else { Vec::new() })
    }

    /// Arranges a wake-up for the next deadline. Call this last before waiting.
    pub fn arm_timer(&mut self, context: &mut Context) {
        let silent = self.connection.expects_reply().then(|| self.last_heard + SILENCE);
        let Some(wake) = silent.into_iter().chain(self.connection.next_deadline().map(Instant::from)).min() else {
            return;
        };
        // Waking early is harmless, and cheaper than moving the timer for every call.
        if self.timer.is_elapsed() || wake < self.timer.deadline() {
            self.timer.as_mut().reset(wake);
        }
        if self.timer.as_mut().poll(context).is_ready() {
            context.waker().wake_by_ref();
        }
    }

    /// Fails every call. The driver has already put their memory out of reach.
    pub fn fail(mut self, ending: Ending) {
        self.messages.close();
        while let Ok(message) = self.messages.try_recv() {
            if let Message::Call(call) = message {
                self.connection.submit(call.deadline.into(), call);
            }
        }
        for (id, mut call) in self.connection.give_up(Instant::now().into(), |_| true) {
            call.exposed.take_if(|_| matches!(ending, Ending::Goodbye(_)));
            let error = match &ending {
                Ending::Goodbye(error) => error.clone(),
                Ending::Broken(error) if id.is_some() && call.writes_head => Error::new(
                    Kind::Unconfirmed,
                    format!(
                        "the connection broke before the node confirmed the write, which may still take effect: {error}"
                    ),
                ),
                Ending::Broken(error) => Error::unavailable(error.message()),
            };
            call.end(Err(error));
        }
    }
}
