//! The client's copy of the map, and the task that keeps it current.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::future::join_all;
use headrace_proto::{
    Error, Kind, NodeId, PROTOCOL_VERSION, Result,
    grpc::{EncodedMap, WatchMapRequest, cache_client::CacheClient},
    placement::Map,
};
use tokio::{
    net::TcpStream,
    sync::{Notify, OnceCell, watch},
    time::{Instant, sleep, timeout, timeout_at},
};
use tonic::Streaming;

use crate::{
    client::Shared,
    config::Address,
    control::{self, Channel, after},
    link::SILENCE,
    node::Node,
};

/// The least time that the watch stays with one node.
const WATCH_PAUSE: Duration = Duration::from_millis(200);

/// A map, with a handle for each of its members.
pub(crate) struct View {
    pub map: Arc<Map>,
    pub nodes: Vec<Arc<Node>>,
}

impl View {
    pub fn node(&self, member: u16) -> &Arc<Node> {
        &self.nodes[usize::from(member)]
    }

    pub fn find(&self, id: NodeId) -> Result<&Arc<Node>> {
        let found = self.nodes.iter().find(|node| node.id == id);
        found.ok_or_else(|| Error::unavailable(format!("node {id} is not in the map")))
    }

    /// Keeps the connections of the nodes that have not moved.
    fn new(map: Arc<Map>, source: &Address, previous: Option<&Self>, shared: &Arc<Shared>) -> Result<Self> {
        let known: HashMap<_, _> = previous.iter().flat_map(|view| &view.nodes).map(|node| (node.id, node)).collect();
        let nodes = map.members.iter().map(|member| {
            // A lone node names no address, so that it works behind any port forward.
            let address = if member.address.is_empty() { source.clone() } else { member.address.parse()? };
            Ok(match known.get(&member.id) {
                Some(&node) if node.address == address => node.clone(),
                _ => Arc::new(Node::new(member.id, address, shared.clone())),
            })
        });
        Ok(Self { nodes: nodes.collect::<Result<_>>()?, map })
    }
}

#[derive(Default)]
pub(crate) struct Views {
    current: OnceCell<watch::Receiver<Arc<View>>>,
    /// Only in a node, which gives its client each map.
    given: OnceLock<watch::Sender<Arc<View>>>,
    doubt: Arc<Notify>,
}

impl Views {
    /// The first call asks the endpoints until one of them answers.
    pub async fn current(&self, shared: &Arc<Shared>, deadline: Instant) -> Result<Arc<View>> {
        match self.current.get() {
            Some(current) => Ok(current.borrow().clone()),
            None => Box::pin(self.first(shared, deadline)).await,
        }
    }

    async fn first(&self, shared: &Arc<Shared>, deadline: Instant) -> Result<Arc<View>> {
        let mut failure = control::timed_out(&shared.seeds[0]);
        let tries = async {
            loop {
                match self.current.get_or_try_init(|| self.start(shared)).await {
                    Ok(current) => return Ok(current.borrow().clone()),
                    Err(error) if error.kind() == Kind::Unavailable => failure = error,
                    Err(error) => return Err(error),
                }
                if shared.config.needs_listener && !any_listens(&shared.seeds).await {
                    return Err(failure.clone());
                }
                sleep(WATCH_PAUSE.mul_f32(0.5 + fastrand::f32())).await;
            }
        };
        timeout_at(deadline, tries).await.unwrap_or(Err(failure))
    }

    /// Call it before any other method, and with each new map.
    pub fn set(&self, map: Arc<Map>, shared: &Arc<Shared>) -> Result<()> {
        let previous = self.given.get().map(|given| given.borrow().clone());
        let view = Arc::new(View::new(map, &shared.seeds[0], previous.as_deref(), shared)?);
        let given = self.given.get_or_init(|| watch::Sender::new(view.clone()));
        given.send_replace(view);
        // It is set already from the second map on.
        let _ = self.current.set(given.subscribe());
        Ok(())
    }

    /// Says that `seen` led nowhere, and waits until there is another view or it is `until`.
    pub async fn outdated(&self, seen: &Arc<View>, until: Instant) {
        self.doubt.notify_one();
        let mut current = self.current.get().expect("a view was seen").clone();
        let _ = timeout_at(until, current.wait_for(|view| !Arc::ptr_eq(view, seen))).await;
    }

    async fn start(&self, shared: &Arc<Shared>) -> Result<watch::Receiver<Arc<View>>> {
        let ask = |seed| {
            Box::pin(async move {
                let mut maps = open(seed, shared.channel(seed), WatchMapRequest::default()).await?;
                View::new(next(seed, &mut maps).await?, seed, None, shared)
            })
        };
        let (view, _) =
            futures::future::select_ok(shared.seeds.iter().map(ask)).await.map_err(|error| match error.kind() {
                Kind::Unavailable => Error::unavailable(format!("{error}; check that it runs, and HEADRACE_ENDPOINT")),
                _ => error,
            })?;
        let (sender, receiver) = watch::channel(Arc::new(view));
        let (shared, doubt) = (shared.clone(), self.doubt.clone());
        tokio::spawn(async move {
            tokio::select! {
                () = sender.closed() => {}
                () = keep_current(&shared, &sender, &doubt) => {}
            }
        });
        Ok(receiver)
    }
}

/// False if each endpoint refuses a connection or has no address, which a busy one does not.
async fn any_listens(seeds: &[Address]) -> bool {
    let connect = async |seed: &Address| timeout(SILENCE, TcpStream::connect(seed.to_string())).await;
    join_all(seeds.iter().map(connect).collect::<Vec<_>>()).await.iter().any(|outcome| !matches!(outcome, Ok(Err(_))))
}

/// Follows one node at a time. It moves on when that node fails, or when calls fail, since a node that is cut
/// off from the others has no news.
async fn keep_current(shared: &Arc<Shared>, views: &watch::Sender<Arc<View>>, doubt: &Notify) {
    // Endpoints take every other turn, in case every node has a new address.
    for from_seed in [false, true].into_iter().cycle() {
        let node = fastrand::choice(&views.borrow().nodes).filter(|_| !from_seed).cloned();
        // A second connection to a node would cost it as much memory as the first.
        let (source, channel) = node.map(|node| (node.address.clone(), node.channel())).unwrap_or_else(|| {
            let seed = &shared.seeds[fastrand::usize(..shared.seeds.len())];
            (seed.clone(), shared.channel(seed))
        });
        let doubted = async {
            sleep(2 * WATCH_PAUSE).await;
            doubt.notified().await;
        };
        tokio::select! {
            Err(error) = follow(shared, &source, channel, from_seed, views) => {
                tracing::debug!(%error, "lost the map watch");
                sleep(WATCH_PAUSE).await;
            }
            () = doubted => {}
        }
    }
}

async fn follow(
    shared: &Arc<Shared>,
    source: &Address,
    channel: Channel,
    from_seed: bool,
    views: &watch::Sender<Arc<View>>,
) -> Result<()> {
    let mut known = views.borrow().clone();
    let lone = known.map.members.iter().any(|member| member.address.is_empty());
    let newer_than =
        |map: &Map| WatchMapRequest { cluster: map.cluster.to_string(), epoch: map.epoch, ..Default::default() };
    let request = if lone { WatchMapRequest::default() } else { newer_than(&known.map) };
    let mut maps = open(source, channel.clone(), request).await?;
    loop {
        let map = next(source, &mut maps).await?;
        // Only the user's own endpoints may lead to another cluster: a member's address may have been reused.
        let replaces = if map.cluster == known.map.cluster { lone || map.epoch > known.map.epoch } else { from_seed };
        if replaces {
            known = Arc::new(View::new(map, source, Some(&known), shared)?);
            views.send_replace(known.clone());
            if !lone {
                // For as long as a stream is open, the node keeps the buffer of the largest map that it has sent.
                maps = open(source, channel.clone(), newer_than(&known.map)).await?;
            }
        }
    }
}

async fn open(source: &Address, channel: Channel, request: WatchMapRequest) -> Result<Streaming<EncodedMap>> {
    let mut cache = CacheClient::new(channel);
    control::reply(
        source,
        after(2 * SILENCE),
        cache.watch_map(WatchMapRequest { protocol_version: PROTOCOL_VERSION, ..request }),
    )
    .await
}

async fn next(source: &Address, maps: &mut Streaming<EncodedMap>) -> Result<Arc<Map>> {
    let message =
        maps.message().await.map_err(Error::from).and_then(|map| map.ok_or(Error::unavailable("it is stopping")));
    let map = Map::decode(&message.map_err(|error| control::at(source, error))?.map);
    map.map(Arc::new)
        .map_err(|error| Error::internal(format!("node {source} sent a map that this SDK cannot use: {error}")))
}
