//! One node as the client sees it: its links, made on demand, and a breaker for when it is down.

use std::{sync::Arc, time::Duration};

use headrace_proto::{
    Error, Kind, NodeId, PROTOCOL_VERSION, Result,
    frame::Request,
    grpc::{OpenSessionRequest, cache_client::CacheClient},
};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

use crate::{
    Transport,
    client::Shared,
    config::Address,
    control::{self, Channel, after},
    link::{Answer, Body, Link, SILENCE, tcp},
};

/// How long calls wait for a node that is down to restart or be replaced. After that they fail at once.
const PATIENCE: Duration = Duration::from_secs(20);
/// The least time between attempts to reach a node that is down.
const PROBE_EVERY: Duration = Duration::from_millis(50);
/// How long the one call that starts such an attempt waits for it.
const PROBE_WAIT: Duration = Duration::from_millis(250);
/// A flow with this much payload under way is busy enough for the next call to use another.
const BUSY_BYTES: usize = 8 << 20;

/// The transport in use to one node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Route {
    pub transport: Transport,
    /// Why this one, and not a faster one.
    pub reason: String,
}

pub(crate) struct Node {
    pub id: NodeId,
    pub address: Address,
    shared: Arc<Shared>,
    channel: std::sync::OnceLock<Channel>,
    state: Mutex<State>,
    connected: Notify,
}

#[derive(Default)]
struct State {
    links: Vec<Link>,
    route: Option<Route>,
    connecting: bool,
    outage: Option<Outage>,
}

struct Outage {
    since: Instant,
    latest: Instant,
    error: Error,
}

impl Node {
    pub fn new(id: NodeId, address: Address, shared: Arc<Shared>) -> Self {
        Self { id, address, shared, channel: Default::default(), state: Mutex::default(), connected: Notify::new() }
    }

    pub fn channel(&self) -> Channel {
        self.channel.get_or_init(|| self.shared.credentials.channel(&self.address)).clone()
    }

    /// Sends one request. `body` is back in place when this returns.
    pub async fn call(self: &Arc<Self>, request: Request, body: &mut Body, deadline: Instant) -> Result<Answer> {
        let link = self.link(deadline).await?;
        link.call(request, body, deadline).await.map_err(|error| match error.kind() {
            Kind::TimedOut => control::timed_out(&self.address),
            _ => control::at(&self.address, error),
        })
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
        if let Some(link) = state.links.iter().find(|link| link.load() < BUSY_BYTES) {
            return Some(link.clone());
        }
        let least_busy = state.links.iter().min_by_key(|link| link.load())?.clone();
        if state.links.len() < self.shared.config.flows && state.outage.is_none() {
            self.connect(state);
        }
        Some(least_busy)
    }

    /// Starts adding a link. A task does it, so that no caller's deadline or cancellation fails the others.
    fn connect(self: &Arc<Self>, state: &mut State) {
        if std::mem::replace(&mut state.connecting, true) {
            return;
        }
        let node = self.clone();
        tokio::spawn(async move {
            let opened = node.open().await;
            let mut state = node.state.lock();
            state.connecting = false;
            state.links.retain(Link::is_open);
            match opened {
                Ok((link, route)) => {
                    if state.route.as_ref() != Some(&route) {
                        tracing::info!(node = %node.address, transport = %route.transport, reason = route.reason, "connected");
                    }
                    (state.route, state.outage) = (Some(route), None);
                    if state.links.len() < node.shared.config.flows {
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
    async fn open(&self) -> Result<(Link, Route)> {
        let reason = match self.shared.config.transport {
            Transport::Tcp => "asked for".to_owned(),
            Transport::Auto => "this build has no RDMA".to_owned(),
            Transport::Rdma => return Err(Error::invalid("this build has no RDMA; use the transport auto or tcp")),
        };
        let opened = timeout_at(after(SILENCE), self.open_tcp()).await;
        let link = opened.unwrap_or_else(|_| Err(Error::unavailable("it does not answer")));
        Ok((link.map_err(|error| control::at(&self.address, error))?, Route { transport: Transport::Tcp, reason }))
    }

    async fn open_tcp(&self) -> Result<Link> {
        let request = OpenSessionRequest { protocol_version: PROTOCOL_VERSION };
        let session = CacheClient::new(self.channel()).open_session(request).await?.into_inner();
        if session.node.parse::<NodeId>()? != self.id {
            return Err(Error::unavailable("another node has taken its address"));
        }
        tcp::connect(&self.address.host, &session, self.shared.fresh.clone()).await
    }
}

impl State {
    fn fail(&mut self, error: Error) {
        let now = Instant::now();
        // A failure long ago says nothing about how long this outage has lasted.
        let ongoing = self.outage.take().filter(|outage| now - outage.latest < PATIENCE);
        self.outage = Some(Outage { since: ongoing.map_or(now, |outage| outage.since), latest: now, error });
    }
}
