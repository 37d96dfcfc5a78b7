//! Links over RDMA. Frames travel in a queue pair's byte stream, and payload by one-sided transfers.
//!
//! A link is connected by a gRPC call, and lasts as long as that call's stream: an idle queue pair would never learn
//! that its peer has gone.

mod adapters;
mod driver;
pub mod framed;
mod staging;

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

pub(crate) use adapters::Adapters;
use framed::Framed;
use headrace_fabric::verbs::{self, Gid, Nic, PeerAccess, QueuePair};
use headrace_proto::{
    Error, NodeId, PROTOCOL_VERSION, Result,
    grpc::{ConnectRdmaRequest, ListNicsRequest, cache_client::CacheClient},
};
use parking_lot::Mutex;
pub(super) use staging::Staging;
use tokio::{sync::Semaphore, task::spawn_blocking, time::timeout};

use super::{Link, SILENCE};
use crate::{client::Shared, control::Channel, node::check_identity};

/// How many pairs of NICs one attempt tries. Each that has no path costs seconds.
const PAIRS_PER_ATTEMPT: usize = 2;

/// The pairs of a local NIC and one node's NIC. Successive links take them in turn.
pub(crate) struct Rails {
    tries: Mutex<HashMap<(Gid, Gid), u32>>,
    last_good: Mutex<Option<(Gid, Gid)>>,
    count: AtomicUsize,
    bounce_share: Arc<Semaphore>,
}

struct Rail {
    nic: Arc<Nic>,
    local: Gid,
    remote: Gid,
}

impl Default for Rails {
    fn default() -> Self {
        let bounce_share = Arc::new(Semaphore::new(staging::BOUNCE_BYTES_PER_NODE));
        Self { tries: Mutex::default(), last_good: Mutex::default(), count: 0.into(), bounce_share }
    }
}

impl Rails {
    /// How many there were when a link was last made.
    pub fn count(&self) -> usize {
        self.count.load(Relaxed)
    }

    /// Makes a link and describes its path. The outer error is the node's; the inner one says why RDMA does not work.
    pub async fn connect(
        &self,
        shared: &Arc<Shared>,
        channel: Channel,
        node: NodeId,
        is_first: bool,
    ) -> Result<Result<(Link, String)>> {
        let opening = shared.clone();
        let opened = match blocking(move || opening.rdma.open(&opening.config)).await {
            Ok(opened) => opened,
            Err(error) => return Ok(Err(error)),
        };
        let mut client = CacheClient::new(channel);
        let offer = timeout(SILENCE, client.list_nics(ListNicsRequest { protocol_version: PROTOCOL_VERSION })).await;
        let offer = offer.map_err(|_| Error::unavailable("it does not answer"))??.into_inner();
        check_identity(node, &offer.node)?;
        if let Some(refusal) = offer.refusal {
            return Ok(Err(Error::invalid(format!("the node does not offer RDMA: {refusal}"))));
        }

        let mut failure = Error::unavailable(format!("on the node, {}", offer.fault()));
        let rails = match self.order(&opened.nics, &offer.gids, is_first) {
            Ok(rails) => rails,
            Err(error) => return Ok(Err(error)),
        };
        for rail in rails.into_iter().take(PAIRS_PER_ATTEMPT) {
            *self.tries.lock().entry((rail.local, rail.remote)).or_default() += 1;
            let (local, remote) = (rail.local.to_canonical(), rail.remote.to_canonical());
            let path = format!("{} ({local}) to {remote}", rail.nic.name());
            let staging = |may_pull| Staging {
                nic: rail.nic.clone(),
                opened: opened.clone(),
                bounce_share: self.bounce_share.clone(),
                fresh: shared.fresh.clone(),
                may_pull,
            };
            match timeout(SILENCE, rail.connect(&mut client, staging)).await {
                Ok(Ok(link)) => {
                    *self.last_good.lock() = Some((rail.local, rail.remote));
                    return Ok(Ok((link, path)));
                }
                Ok(Err(error)) => failure = Error::unavailable(format!("no RDMA from {path}: {error}")),
                Err(_) => failure = Error::unavailable(format!("no RDMA from {path}: nothing came back")),
            }
        }
        Ok(Err(failure))
    }

    /// The least tried first, then those within a subnet, then at random, which spreads clients over a node's NICs.
    /// But calls wait for a node's first link, so that one starts with a pair that has worked.
    fn order(&self, nics: &[Arc<Nic>], offered: &[String], is_first: bool) -> Result<Vec<Rail>> {
        let remote: Vec<Gid> = offered.iter().filter_map(|gid| gid.parse().ok()).collect();
        let Some(&near) = remote.first() else { return Ok(Vec::new()) };
        let mut down = None;
        let is_up =
            |nic| Some((nic, Nic::gid(Arc::as_ref(nic), near.into()).map_err(|error| down = Some(error)).ok()?));
        let (nics, local): (Vec<_>, Vec<_>) = nics.iter().filter_map(is_up).unzip();
        if let Some(error) = down.filter(|_| nics.is_empty()) {
            return Err(framed::unavailable(error));
        }
        let rail = |(ours, theirs): (usize, usize)| Rail {
            nic: nics[ours].clone(),
            local: local[ours],
            remote: remote[theirs],
        };
        let mut rails: Vec<_> = verbs::pair_up(&local, &remote).into_iter().map(rail).collect();
        self.count.store(rails.len(), Relaxed);
        fastrand::shuffle(&mut rails);
        let (tries, safest) = (self.tries.lock(), self.last_good.lock().take_if(|_| is_first));
        rails.sort_by_key(|rail| {
            let pair = (rail.local, rail.remote);
            (Some(pair) != safest, tries.get(&pair).copied(), !verbs::share_subnet(rail.local, rail.remote))
        });
        Ok(rails)
    }
}

impl Rail {
    async fn connect(&self, client: &mut CacheClient<Channel>, staging: impl FnOnce(bool) -> Staging) -> Result<Link> {
        let (nic, near) = (self.nic.clone(), self.remote.into());
        let queue_pair = blocking(move || QueuePair::new(&nic, near, PeerAccess::ReadWrite)).await;
        let mut queue_pair = queue_pair.map_err(framed::unavailable)?;
        let request = ConnectRdmaRequest {
            protocol_version: PROTOCOL_VERSION,
            gid: self.remote.to_string(),
            endpoint: framed::encode_endpoint(&queue_pair.endpoint()),
        };
        let mut lifeline = client.connect_rdma(request).await?.into_inner();
        let accepted = lifeline.message().await?.ok_or_else(|| Error::unavailable("the node hung up"))?;
        let peer = framed::decode_endpoint(&accepted.endpoint)?;
        let connected = blocking(move || queue_pair.connect(&peer).map(|()| queue_pair)).await;
        let framed = Framed::new(connected.map_err(framed::unavailable)?);

        let (link, calls) = Link::new(accepted.window as usize, Some(staging(accepted.may_pull)));
        driver::start(framed, calls, lifeline).await?;
        Ok(link)
    }
}

/// Opening devices, pinning memory and finding a peer's link address all take too long for a runtime's thread.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop this task too.
        Err(Err(_)) => std::future::pending().await,
    }
}
