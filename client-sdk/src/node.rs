//! One node as the client sees it: its links, made on demand, and a breaker for when it is down.

use std::{pin::pin, sync::Arc, time::Duration};

use headrace_proto::{
    Error, Kind, NodeId, PROTOCOL_VERSION, Result,
    frame::Request,
    grpc::{OpenSessionRequest, Session, cache_client::CacheClient},
};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::{
    sync::{Notify, Semaphore},
    time::{Instant, timeout_at},
};

use crate::{
    Transport,
    client::Shared,
    config::Address,
    control::{self, Channel, after},
    link::{Answer, Body, Link, SILENCE, local, rdma::Rails, stream},
    pinned::PINNED_BYTES_PER_NODE,
    telemetry::Span,
};

/// How long calls wait for a node that is down to restart or be replaced. After that they fail at once.
const PATIENCE: Duration = Duration::from_secs(20);
/// The least time between attempts to reach a node that is down.
const PROBE_EVERY: Duration = Duration::from_millis(50);
/// How long the one call that starts such an attempt waits for it.
const PROBE_WAIT: Duration = Duration::from_millis(250);
/// A flow with this much payload under way is busy enough for the next call to use another.
const BUSY_BYTES: usize = 8 << 20;
/// The same on RDMA, where it is about twice what a 400 Gb/s NIC has on the wire.
const BUSY_RDMA_BYTES: usize = 1 << 20;
/// After RDMA to a node has failed, the pause before the next attempt doubles from the first to the last of these.
const RDMA_PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(64)];

/// The transport in use to one node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Route {
    pub transport: Transport,
    /// Why this one, and not a faster one. On RDMA, the NICs of the newest link.
    pub reason: String,
}

pub(crate) struct Node {
    pub id: NodeId,
    pub address: Address,
    /// The bytes of the pinned ring that this node's chunks may still take.
    pub pinned_share: Arc<Semaphore>,
    shared: Arc<Shared>,
    channel: std::sync::OnceLock<Channel>,
    rails: Rails,
    state: Mutex<State>,
    connected: Notify,
}

#[derive(Default)]
struct State {
    links: Vec<Link>,
    route: Option<Route>,
    connecting: bool,
    outage: Option<Outage>,
    setback: Option<Setback>,
}

/// The last attempt at RDMA failed although the node answered.
struct Setback {
    error: Error,
    at: Instant,
    pause: Duration,
}

struct Outage {
    since: Instant,
    latest: Instant,
    error: Error,
}

impl Node {
    pub fn new(id: NodeId, address: Address, shared: Arc<Shared>) -> Self {
        Self {
            id,
            address,
            pinned_share: Arc::new(Semaphore::new(PINNED_BYTES_PER_NODE)),
            shared,
            channel: Default::default(),
            rails: Rails::default(),
            state: Mutex::default(),
            connected: Notify::new(),
        }
    }

    pub fn channel(&self) -> Channel {
        self.channel.get_or_init(|| self.shared.channel(&self.address)).clone()
    }

    /// Sends one request. `body` is back in place when this returns.
    pub async fn call(self: &Arc<Self>, mut request: Request, body: &mut Body, deadline: Instant) -> Result<Answer> {
        let ready = self.pick(&mut self.state.lock());
        let link = match ready {
            Some(link) => link,
            None => Box::pin(self.link(deadline)).await?,
        };
        let span = Span::request("request").with("server.address", &self.address);
        request.trace = span.context();
        span.run(pin!(link.call(request, body, deadline))).await.map_err(|error| match error.kind() {
            Kind::TimedOut => control::timed_out(&self.address),
            _ => control::at(&self.address, error),
        })
    }

    /// A link to [start](Link::start) calls on, if one is open.
    pub fn open_link(self: &Arc<Self>) -> Option<Link> {
        self.pick(&mut self.state.lock())
    }

    /// Makes one gRPC call, unless the node is known to be down.
    pub async fn ask<T, F>(self: &Arc<Self>, deadline: Instant, call: impl FnOnce(Channel) -> F) -> Result<T>
    where
        F: Future<Output = Result<tonic::Response<T>, tonic::Status>>,
    {
        if self.is_down() {
            self.link(deadline).await?;
        }
        let reply = control::reply(&self.address, deadline, call(self.channel())).await;
        if reply.as_ref().is_err_and(|error| error.kind() == Kind::Unavailable) {
            // Only a failure to connect tells a node that is down from one that refused this call.
            self.connect(&mut self.state.lock());
        }
        reply
    }

    /// Connects, if need be, and says how.
    pub async fn route(self: &Arc<Self>, deadline: Instant) -> Result<Route> {
        self.link(deadline).await?;
        Ok(self.state.lock().route.clone().expect("set with the first link"))
    }

    pub fn is_down(&self) -> bool {
        self.state.lock().outage.as_ref().is_some_and(|outage| outage.error.kind() == Kind::Unavailable)
    }

    /// Whether the node has been down for so long that waiting for it is pointless.
    pub fn is_hopeless(&self) -> bool {
        let hopeless =
            |outage: &Outage| outage.latest - outage.since > PATIENCE && outage.latest.elapsed() < 2 * SILENCE;
        self.state.lock().outage.as_ref().is_some_and(hopeless)
    }

    /// The payload under way to and from this node.
    pub fn load(&self) -> usize {
        self.state.lock().links.iter().map(Link::load).sum()
    }

    async fn link(self: &Arc<Self>, deadline: Instant) -> Result<Link> {
        loop {
            let (connected, outage) = {
                let state = &mut *self.state.lock();
                if let Some(link) = self.pick(state) {
                    return Ok(link);
                }
                match &state.outage {
                    Some(outage) if state.connecting || outage.latest.elapsed() < PROBE_EVERY => {
                        return Err(outage.error.clone());
                    }
                    _ => self.connect(state),
                }
                (self.connected.notified(), state.outage.as_ref().map(|outage| outage.error.clone()))
            };
            let until = if outage.is_some() { deadline.min(after(PROBE_WAIT)) } else { deadline };
            if timeout_at(until, connected).await.is_err() {
                return Err(outage.unwrap_or_else(|| control::timed_out(&self.address)));
            }
        }
    }

    /// Fills one flow before it uses the next, so that small requests travel together.
    fn pick(self: &Arc<Self>, state: &mut State) -> Option<Link> {
        if state.links.iter().any(Link::went_silent) {
            state.links.clear();
            state.fail(control::at(&self.address, Error::unavailable("it stopped answering")));
        }
        state.links.retain(Link::is_open);
        let on_rdma = state.is_on_rdma();
        let busy_bytes = if on_rdma { BUSY_RDMA_BYTES } else { BUSY_BYTES };
        let idle = state.links.iter().find(|link| link.load() < busy_bytes);
        let link = idle.or_else(|| state.links.iter().min_by_key(|link| link.load()))?.clone();
        let grows = idle.is_none() && state.links.len() < self.most_links(on_rdma);
        let wants_link = match on_rdma {
            true => grows && self.rdma_setback(state).is_none(),
            false => grows || (state.setback.is_some() && self.rdma_setback(state).is_none()),
        };
        if wants_link && state.outage.is_none() {
            self.connect(state);
        }
        Some(link)
    }

    fn most_links(&self, on_rdma: bool) -> usize {
        self.shared.config.flows.max(if on_rdma { self.rails.count() } else { 0 })
    }

    /// Why RDMA is not worth another attempt yet.
    fn rdma_setback<'a>(&self, state: &'a State) -> Option<&'a Error> {
        let stands = |setback: &&Setback| self.shared.rdma.is_ruled_out() || setback.at.elapsed() < setback.pause;
        state.setback.as_ref().filter(stands).map(|setback| &setback.error)
    }

    /// Starts adding a link. A task does it, so that no caller's deadline or cancellation fails the others.
    fn connect(self: &Arc<Self>, state: &mut State) {
        if std::mem::replace(&mut state.connecting, true) {
            return;
        }
        let node = self.clone();
        self.shared.workers.caller().spawn(async move {
            let opened = node.open().await;
            let mut state = node.state.lock();
            state.connecting = false;
            state.links.retain(Link::is_open);
            match opened {
                Ok((link, route)) => {
                    if state.route.as_ref().is_none_or(|old| old.transport != route.transport) {
                        tracing::info!(node = %node.address, transport = %route.transport, reason = route.reason, "connected");
                        // Calls under way keep their links until they end.
                        state.links.clear();
                    }
                    (state.route, state.outage) = (Some(route), None);
                    if state.links.len() < node.most_links(state.is_on_rdma()) {
                        state.links.push(link);
                    }
                }
                Err(error) if state.links.is_empty() => state.fail(error),
                Err(error) => tracing::debug!(%error, "could not add a flow"),
            }
            node.connected.notify_waiters();
        });
    }

    /// Picks the transport.
    async fn open(self: &Arc<Self>) -> Result<(Link, Route)> {
        let reason = match self.shared.config.transport {
            Transport::Local | Transport::Tcp => "asked for".to_owned(),
            transport => match self.open_rdma().await.map_err(|error| control::at(&self.address, error))? {
                Ok((link, path)) => return Ok((link, Route { transport: Transport::Rdma, reason: path })),
                Err(error) if transport == Transport::Auto && !self.state.lock().is_on_rdma() => error.to_string(),
                Err(error) => {
                    let message = format!("cannot use RDMA to node {}: {error}", self.address);
                    return Err(Error::new(error.kind(), message));
                }
            },
        };
        let opened = timeout_at(after(SILENCE), self.open_stream()).await;
        let opened = opened.unwrap_or_else(|_| Err(Error::unavailable("it does not answer")));
        let (link, transport) = opened.map_err(|error| control::at(&self.address, error))?;
        Ok((link, Route { transport, reason }))
    }

    /// The outer error is the node's; the inner one says why RDMA does not work.
    async fn open_rdma(&self) -> Result<Result<(Link, String)>> {
        if self.shared.config.transport == Transport::Auto
            && let Some(error) = self.rdma_setback(&self.state.lock())
        {
            return Ok(Err(error.clone()));
        }
        let is_first = !self.state.lock().is_on_rdma();
        let opened = self.rails.connect(&self.shared, self.channel(), self.id, is_first).await?;
        let setback = &mut self.state.lock().setback;
        let pause = setback.as_ref().map_or(RDMA_PAUSES[0], |earlier| RDMA_PAUSES[1].min(2 * earlier.pause));
        *setback = opened.as_ref().err().map(|error| Setback { error: error.clone(), at: Instant::now(), pause });
        Ok(opened)
    }

    async fn open_stream(self: &Arc<Self>) -> Result<(Link, Transport)> {
        // Lacking a NIC, or being refused RDMA, is no failure.
        let rdma_failed = self.state.lock().setback.as_ref().is_some_and(|it| it.error.kind() == Kind::Unavailable);
        let request = OpenSessionRequest { protocol_version: PROTOCOL_VERSION, rdma_failed };
        let session = CacheClient::new(self.channel()).open_session(request).await?.into_inner();
        check_identity(self.id, &session.node)?;
        if self.state.lock().links.iter().any(Link::is_open) {
            // Only load opens a further flow, so it gets a thread of its own. Small calls stay on the first.
            let node = self.clone();
            return self.shared.workers.run(async move { node.dial(session).await }).await;
        }
        self.dial(session).await
    }

    /// The link is driven by the runtime that this runs on.
    async fn dial(&self, session: Session) -> Result<(Link, Transport)> {
        let asked = self.shared.config.transport;
        if asked != Transport::Tcp {
            match local::connect(&session, &self.shared).await {
                Ok(link) => return Ok((link, Transport::Local)),
                Err(error) if asked == Transport::Local => {
                    let message = format!("cannot use the local transport to node {}: {error}", self.address);
                    return Err(Error::new(error.kind(), message));
                }
                Err(error) => tracing::debug!(%error, "not using the local transport"),
            }
        }
        let socket =
            self.shared.dialler.data(&Address { port: session.data_port as u16, ..self.address.clone() }).await?;
        Ok((stream::start(socket, &session, &self.shared, None)?, Transport::Tcp))
    }
}

pub(crate) fn check_identity(expected: NodeId, answering: &str) -> Result<()> {
    if answering.parse::<NodeId>()? != expected {
        return Err(Error::unavailable("another node has taken its address"));
    }
    Ok(())
}

impl State {
    fn is_on_rdma(&self) -> bool {
        let is_rdma = |route: &Route| route.transport == Transport::Rdma;
        self.route.as_ref().is_some_and(is_rdma) && self.links.iter().any(Link::is_open)
    }

    fn fail(&mut self, error: Error) {
        let now = Instant::now();
        // A failure long ago says nothing about how long this outage has lasted.
        let ongoing = self.outage.take().filter(|outage| now - outage.latest < PATIENCE);
        self.outage = Some(Outage { since: ongoing.map_or(now, |outage| outage.since), latest: now, error });
    }
}
