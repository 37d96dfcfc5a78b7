//! One data-plane connection. A [`Link`] hands calls to a driver task, which owns their memory until it
//! answers. [`Calls`] is the part of a driver that every transport shares.

mod calls;
pub(crate) mod local;
#[cfg_attr(not(feature = "rdma"), path = "no_rdma.rs")]
pub(crate) mod rdma;
pub(crate) mod stream;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use calls::{Call, Calls, Message};
pub(crate) use calls::{Done, Outcome};
use headrace_fabric::Scatter;
use headrace_proto::{
    CHUNK_BYTES, Error, Result,
    frame::{Payload, Reply, Request, Sums},
};
use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};

use crate::source::HostBytes;

/// A node that owes a reply and sends nothing for this long, not even a heartbeat, is taken to be down.
pub(crate) const SILENCE: Duration = Duration::from_secs(4);

/// The memory that goes with a request.
#[derive(Default)]
pub(crate) enum Body {
    #[default]
    None,
    /// The payload of a write.
    Source { bytes: HostBytes, sums: Bytes },
    /// Where a read's blocks go. If `buffers` is `None`, the link provides memory when payload comes.
    Target {
        buffers: Option<Scatter>,
        /// Whether the bytes may be read in place from the node's memory, which can be reused meanwhile.
        may_borrow: bool,
    },
}

impl Body {
    fn is_lent(&self) -> bool {
        match self {
            Self::Source { bytes, .. } => bytes.is_lent(),
            Self::Target { buffers, .. } => buffers.as_ref().is_some_and(Scatter::is_lent),
            Self::None => false,
        }
    }

    /// The payload that this call may move, as far as is known.
    fn load(&self) -> usize {
        match self {
            Self::Source { bytes, .. } => bytes.len(),
            Self::Target { buffers: Some(buffers), .. } => buffers.len().min(CHUNK_BYTES),
            Self::Target { buffers: None, .. } | Self::None => 0,
        }
    }
}

/// A node's reply. Its payload, not yet verified, is the first `len` bytes of the target.
pub(crate) struct Answer {
    pub reply: Reply,
    pub sums: Sums,
    pub len: usize,
}

/// The driver ends when the last clone is dropped.
#[derive(Clone)]
pub(crate) struct Link(Arc<Handle>);

struct Handle {
    /// Unbounded, because each call in it has a caller waiting.
    messages: mpsc::UnboundedSender<Message>,
    load: AtomicUsize,
    went_silent: Arc<AtomicBool>,
    /// Only on RDMA, where the node reaches into the memory of a call.
    staging: Option<rdma::Staging>,
}

impl Link {
    fn new(window: usize, staging: Option<rdma::Staging>) -> (Self, Calls) {
        let (messages, receiver) = mpsc::unbounded_channel();
        let went_silent = Arc::<AtomicBool>::default();
        let calls = Calls::new(window, receiver, went_silent.clone());
        (Self(Arc::new(Handle { messages, load: 0.into(), went_silent, staging })), calls)
    }

    pub fn is_open(&self) -> bool {
        !self.0.messages.is_closed()
    }

    pub fn went_silent(&self) -> bool {
        self.0.went_silent.load(Relaxed)
    }

    pub fn load(&self) -> usize {
        self.0.load.load(Relaxed)
    }

    /// `body` is back in place, and out of every transfer's reach, when this returns.
    pub async fn call(&self, mut request: Request, body: &mut Body, deadline: Instant) -> Result<Answer> {
        if let Some(staging) = &self.0.staging
            && let Some(len) = staging.name_in_place(&mut request, body)?
        {
            return Box::pin(staging.call_bounced(self, request, body, len, deadline)).await;
        }
        self.send(request, body, deadline).await
    }

    async fn send(&self, request: Request, body: &mut Body, deadline: Instant) -> Result<Answer> {
        let (done, outcome) = oneshot::channel();
        let waiting = self.clone().start(request, std::mem::take(body), deadline, Done::Alone(done));
        let outcome = outcome.await.expect("the runtime that made this client's connections has stopped");
        waiting.answered();
        *body = outcome.body;
        outcome.answer
    }

    /// How a get of a whole object names its target, if [`Self::start`] will do for it, as on every byte stream.
    pub fn name_target(&self, target: Option<&Scatter>) -> Option<Payload> {
        self.0.staging.as_ref().map_or(Some(Payload::Inline), |staging| staging.name_target(target?))
    }

    /// Hands a call to the driver.
    pub fn start(self, request: Request, body: Body, deadline: Instant, done: Done) -> Waiting {
        let load = body.load();
        self.0.load.fetch_add(load, Relaxed);
        let call = Message::Call(Call::new(request, body, deadline, done));
        if let Err(mpsc::error::SendError(Message::Call(call))) = self.0.messages.send(call) {
            call.end(Err(Error::unavailable("the connection has closed")));
        }
        Waiting { link: self, load, answered: false }
    }
}

/// Counts a call's load, and tells the driver if the caller goes away. It must be dropped after the receiver of the
/// call's outcome, since that is what the driver then looks at.
pub(crate) struct Waiting {
    link: Link,
    load: usize,
    answered: bool,
}

impl Waiting {
    pub fn answered(mut self) {
        self.answered = true;
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.link.0.load.fetch_sub(self.load, Relaxed);
        if !self.answered {
            let _ = self.link.0.messages.send(Message::Cancelled);
        }
    }
}
