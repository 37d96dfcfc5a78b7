//! This node's place in its cluster: the map, the catalog, and the right to read and write heads.
//!
//! A lone node needs only this file and `catalogs`. With etcd, `joining` starts a `Membership`: `driver` runs the
//! rules of the `headrace-cluster` crate, fed by `mirror` and `registration` from etcd, by `links` from other nodes,
//! and by `disk`. Requests meet it at the `gate`. `gains` and `strays` move chunks, `regained` finds
//! those that are out of date, and `operator` carries out commands.

mod catalog_changes;
mod catalogs;
mod disk;
mod driver;
mod etcd;
mod gains;
mod gate;
mod holdings;
mod joining;
mod layout;
mod links;
mod membership;
mod mirror;
mod operator;
mod regained;
mod registration;
mod service;
mod settings;
mod sharing;
mod strays;
mod throttle;

use std::{collections::BTreeSet, sync::Arc};

use arc_swap::Guard;
use headrace::peer::Peers;
use headrace_cluster::{check_client_map, check_route};
use headrace_proto::{
    Error, Kind, NodeId, Partition, Result,
    grpc::MemberStatus,
    placement::{Map, Member},
};
use headrace_store::{DriveState, HeadWrite, Store};
use tokio::sync::{Mutex, watch};

use self::{catalogs::Catalogs, membership::Membership};
pub use self::{joining::Applicant, settings::ClusterSettings};
use crate::{catalog::Catalog, node::Node};

/// A member that cannot confirm its buckets and tokens honours jobs' tokens for so long: a minute, by default.
const TOKEN_FENCE_PERIODS: u32 = 20;

pub struct Cluster {
    store: Store,
    map: watch::Sender<Arc<Map>>,
    catalogs: Arc<Catalogs>,
    changing_catalog: Mutex<()>,
    /// `None` on a lone node, which serves every head and answers to nobody.
    membership: Option<Arc<Membership>>,
}

impl Cluster {
    /// Joins the cluster that `applicant` has found, or else runs alone.
    pub async fn start(
        store: Store,
        member: Member,
        peers: &Peers,
        applicant: Option<Applicant>,
    ) -> anyhow::Result<Self> {
        let (map, catalogs, membership) = match applicant {
            Some(applicant) => {
                let membership = applicant.join(&store, member, peers).await?;
                (membership.map.clone(), membership.catalogs.clone(), Some(membership))
            }
            None => {
                joining::check_never_joined(&store)?;
                let catalogs = Catalogs::start(store.clone(), Catalogs::saved(&store)?).await?;
                let map = Arc::new(Map::lone(store.identity().cluster, member));
                peers.follow(&map);
                (watch::Sender::new(map), catalogs, None)
            }
        };
        Ok(Self { store, map, catalogs, changing_catalog: Mutex::default(), membership })
    }

    pub fn map(&self) -> Arc<Map> {
        self.map.borrow().clone()
    }

    pub fn watch_map(&self) -> watch::Receiver<Arc<Map>> {
        self.map.subscribe()
    }

    /// Runs `read` on heads of `partition`, and returns its result only if this node served them throughout.
    pub fn while_serving<T>(&self, partition: Partition, read: impl FnOnce() -> Result<T>) -> Result<T> {
        match &self.membership {
            None => read(),
            Some(membership) => {
                membership.gate.while_open(partition, read).unwrap_or_else(|| Err(membership.not_serving(partition)))
            }
        }
    }

    /// Returns the map of `epoch` if this node has that map and serves every partition that it is first for.
    pub fn serving_all(&self, epoch: u64) -> Result<Arc<Map>> {
        let map = self.map();
        if map.epoch != epoch {
            return Err(map_has_changed());
        }
        if let Some(membership) = &self.membership {
            let me = map.index_of(membership.id);
            let mine = Partition::all().filter(|&partition| Some(map.owners(partition)[0].member) == me);
            membership.gate.all_open(mine).map_err(|partition| membership.not_serving(partition))?;
        }
        Ok(map)
    }

    /// Refuses a write from a client whose map of `epoch` lacks one of the partition's owners. A chunk that was stored
    /// before this passes is one that any later newcomer finds.
    pub fn check_route(&self, partition: Partition, epoch: u64) -> Result<()> {
        let Some(Membership { gate, .. }) = self.membership.as_deref() else { return Ok(()) };
        check_route(epoch, gate.oldest_route(partition), gate.is_confirmed())
    }

    /// Refuses to tell a client whose map has `epoch` that something is not here, if it may be elsewhere by a newer one.
    /// Call it after looking.
    pub fn check_client_map(&self, epoch: u64) -> Result<()> {
        let Some(Membership { gate, .. }) = self.membership.as_deref() else { return Ok(()) };
        check_client_map(epoch, gate.epoch(), gate.is_confirmed())
    }

    /// [`Self::check_client_map`] for what a fenced node may still ask an origin.
    pub fn check_client_epoch(&self, epoch: u64) -> Result<()> {
        self.membership.as_deref().map_or(Ok(()), |it| check_client_map(epoch, it.gate.epoch(), true))
    }

    /// Fails once this node has been cut off for so long that it could have missed any revocation.
    pub fn check_tokens_are_current(&self) -> Result<()> {
        let Some(Membership { gate, timing, .. }) = self.membership.as_deref() else { return Ok(()) };
        // The first period ran out before the node was fenced.
        if gate.fenced_for() < timing.fence * (TOKEN_FENCE_PERIODS - 1) {
            return Ok(());
        }
        Err(Error::unavailable("it reaches neither etcd nor most nodes, and cannot know whether the token was revoked"))
    }

    /// The members that etcd knows to be gone. The map lags behind that, for good if etcd takes no writes.
    pub fn unregistered(&self) -> BTreeSet<NodeId> {
        let Some(membership) = &self.membership else { return BTreeSet::new() };
        let (map, view) = (self.map(), membership.view.borrow());
        // If this node is missing too, etcd has dropped every lease.
        let is_gone = |id: &NodeId| view.registered.contains_key(&membership.id) && !view.registered.contains_key(id);
        map.members.iter().map(|member| member.id).filter(is_gone).collect()
    }

    /// Writes a head of an ordered bucket on all its owners. Returns whether that changed anything.
    pub async fn write_head(&self, write: HeadWrite) -> Result<bool> {
        match &self.membership {
            None => self.store.write_head(write).await,
            Some(membership) => membership.write_head(write).await,
        }
    }

    pub fn catalog(&self) -> Guard<Arc<Catalog>> {
        self.catalogs.current()
    }

    /// For listings, which must not show a change that a restart could still undo.
    pub fn durable_catalog(&self) -> Result<Guard<Arc<Catalog>>> {
        self.catalogs.durable()
    }

    /// Changes after each new catalog has come into force.
    pub fn watch_catalog(&self) -> watch::Receiver<u64> {
        self.catalogs.revision.subscribe()
    }

    /// The catalog, brought up to date if it lacks what the caller `needs`.
    pub async fn catalog_with(&self, needs: impl Fn(&Catalog) -> bool) -> Result<Guard<Arc<Catalog>>> {
        let catalog = self.catalog();
        let Some(membership) = self.membership.as_ref().filter(|_| !needs(&catalog)) else { return Ok(catalog) };
        Box::pin(membership.refresh_catalog()).await?;
        Ok(self.catalog())
    }

    /// Returns once no node serves what `change` removes. It may be called more than once.
    pub async fn update_catalog(&self, change: impl Fn(&mut Catalog) -> Result<()>) -> Result<()> {
        if let Some(membership) = &self.membership {
            let one_at_a_time = self.changing_catalog.lock().await;
            let (old, new) = membership.commit_catalog(change).await?;
            drop(one_at_a_time);
            membership.spread_catalog(&old, new).await?;
        } else {
            self.catalogs.change(change).await?;
        }
        self.catalogs.free_removed_buckets().await
    }

    /// Has the map show the node's capacity after a drive was added or removed.
    pub fn drives_changed(&self, peers: &Peers) {
        match &self.membership {
            Some(membership) => membership.registration_changed.notify_one(),
            None => {
                self.map.send_modify(|map| Arc::make_mut(map).members[0].capacity_bytes = capacity_bytes(&self.store));
                peers.follow(&self.map());
            }
        }
    }

    pub fn status(&self) -> Option<MemberStatus> {
        self.membership.as_deref().map(Membership::status)
    }

    /// Ends only if this node must not go on.
    pub async fn failed(&self) -> Error {
        match &self.membership {
            None => std::future::pending().await,
            Some(membership) => membership.failed().await,
        }
    }

    /// Before a restart: lets other owners take over what they can, so that nobody waits for this node's lease.
    pub async fn hand_over(&self) {
        if let Some(membership) = &self.membership {
            membership.hand_over().await;
        }
    }

    fn membership(&self) -> Result<&Arc<Membership>> {
        self.membership
            .as_ref()
            .ok_or_else(|| Error::invalid("this node runs alone; start nodes with --etcd to make a cluster"))
    }
}

/// Brings data to its owners, for as long as the node runs.
pub async fn move_data(node: Arc<Node>) {
    if let Ok(membership) = node.cluster.membership() {
        tokio::join!(
            gains::fetch_gained(&node, membership),
            membership.hand_over_strays(),
            regained::sweep_regained(&node, membership)
        );
    }
}

pub fn capacity_bytes(store: &Store) -> u64 {
    let serving = store.stats().drives.into_iter().filter(|drive| drive.state == DriveState::Serving);
    serving.map(|drive| drive.capacity_bytes).sum()
}

fn map_has_changed() -> Error {
    Error::new(Kind::Moved, "the map has changed")
}
