//! How a node enters its cluster at start, and what makes it refuse to.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, bail, ensure};
use headrace::peer::Peers;
use headrace_cluster::{
    Mark, Saved,
    placement::{first_map, voters},
};
use headrace_proto::{
    ClusterId, Kind, NodeId, Partition,
    placement::{MAX_REPLICAS, Map, Member, MemberState},
};
use headrace_store::{Identity, Store};

use super::{
    ClusterSettings,
    catalogs::Catalogs,
    disk,
    etcd::{Etcd, MAX_DOUBLINGS, is_missing},
    layout::{self, CHARTER, Charter, Contents, NODES, Record, Registration},
    membership::{Membership, Start},
    registration::{self, Claim},
};
use crate::catalog::Catalog;

const RECORD: &str = "membership";
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// A node waits this many lease periods for its last process to be unregistered, or for a map that forgets it.
const LEASES_OF_PATIENCE: u32 = 2;

/// A node that has reached etcd, and found nothing against joining before it opens its drives.
pub struct Applicant {
    settings: ClusterSettings,
    etcd: Etcd,
    charter: Charter,
    address: String,
    /// By etcd's map, if it has one.
    replicas: Option<u8>,
    /// The member whose place a blank node takes.
    predecessor: Option<NodeId>,
}

impl Applicant {
    /// `found` is the identity on the node's disks. Makes a new cluster only for a node without one. `None` if the
    /// node runs alone.
    pub async fn apply(
        settings: &ClusterSettings,
        found: Option<Identity>,
        name: &str,
        listening: SocketAddr,
    ) -> Result<Option<Self>> {
        if settings.etcd.is_empty() {
            return Ok(None);
        }
        let cluster = found.map_or_else(ClusterId::random, |found| found.cluster);
        let charter = Charter { cluster, replicas: settings.replicas, fence: settings.timing().fence };
        let (etcd, address) = (Etcd::new(settings), settings.address(listening));
        let mut applicant =
            Self { settings: settings.clone(), etcd, charter, address, replicas: None, predecessor: None };
        let contents = if found.is_some() { applicant.read_etcd().await? } else { applicant.found_or_find().await? };
        if let Some(existing) = contents.charter {
            if found.is_none() {
                applicant.charter.cluster = existing.cluster;
            }
            applicant.accept(existing)?;
        }
        applicant.replicas = contents.map.as_ref().map(|map| map.replicas);
        if let Some(replicas) = applicant.replicas.filter(|replicas| *replicas != settings.replicas) {
            tracing::warn!(
                "the cluster keeps {replicas} replica(s), and --replicas {} counts only for a new one; \
                 `headrace cluster set --replicas` changes it",
                settings.replicas
            );
        }
        if found.is_none() {
            applicant.predecessor = applicant.find_predecessor(contents, name).await?;
        }
        Ok(Some(applicant))
    }

    /// For a node whose disks have none.
    pub fn new_identity(&self) -> Identity {
        Identity { cluster: self.charter.cluster, node: self.predecessor.unwrap_or_else(NodeId::random) }
    }

    /// Until the node has a map. With too many, a head only outlives a lost chunk for longer.
    pub fn replicas(&self) -> u8 {
        self.replicas.unwrap_or(MAX_REPLICAS)
    }

    fn cluster(&self) -> ClusterId {
        self.charter.cluster
    }

    async fn read_etcd(&self) -> Result<Contents> {
        Ok(self.persist(async || self.etcd.read_all().await).await?.0)
    }

    /// Makes a new cluster if etcd has none. If it has been emptied under running members, waits for their refill.
    async fn found_or_find(&self) -> Result<Contents> {
        let is_unused = [is_missing(self.etcd.key(CHARTER)), is_missing(self.etcd.key(NODES)).with_prefix()];
        let mut has_warned = false;
        loop {
            self.persist(async || self.etcd.commit(is_unused.clone(), [self.etcd.put_charter(&self.charter)]).await)
                .await?;
            let contents = self.read_etcd().await?;
            if contents.charter.is_some() {
                return Ok(contents);
            }
            if !std::mem::replace(&mut has_warned, true) {
                tracing::warn!(
                    "etcd has lost the cluster of the nodes that are running; waiting for `headrace etcd refill`"
                );
            }
            tokio::time::sleep(self.settings.timing().lease / 4).await;
        }
    }

    /// The member with this node's name and address, unless it is running. With its id and a new incarnation, this node
    /// has the cluster refill that member's partitions at once, and not wait out the grace period.
    async fn find_predecessor(&self, mut contents: Contents, name: &str) -> Result<Option<NodeId>> {
        let give_up_at = Instant::now() + self.settings.timing().lease * LEASES_OF_PATIENCE;
        loop {
            let (marks, members) =
                (contents.view(self.cluster()).marks, contents.map.iter().flat_map(|map| &map.members));
            let mut alike = members.filter(|member| member.name == name && member.address == self.address);
            let Some(id) = alike.find(|it| marks.get(&it.id) != Some(&Mark::Forget)).map(|it| it.id) else {
                return Ok(None);
            };
            if contents.registrations.get(&id).is_none_or(|other| other.has_ended_for(&boot_id(), &self.address)) {
                tracing::info!(node = %id, "this node is blank, and takes the place of the member with its name and address");
                return Ok(Some(id));
            }
            if Instant::now() >= give_up_at {
                return Ok(None);
            }
            tokio::time::sleep(self.settings.timing().lease / 4).await;
            contents = self.read_etcd().await?;
        }
    }

    /// Tries every member of etcd with the most patience, and for at least a lease period, since it may be starting too.
    async fn persist<T>(&self, call: impl AsyncFn() -> headrace_proto::Result<T>) -> Result<T> {
        let give_up_at = Instant::now() + self.settings.timing().lease;
        let (mut tries, least_tries) = (0, self.settings.etcd.len() * (1 + MAX_DOUBLINGS));
        loop {
            tries += 1;
            match call().await {
                Err(error) if error.kind() != Kind::Unavailable => bail!(error),
                Err(error) if tries >= least_tries && Instant::now() >= give_up_at => {
                    bail!(
                        "{error}\n\nhint: a node needs etcd to start; check that it runs, and --etcd and its other flags"
                    )
                }
                Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
                Ok(answer) => return Ok(answer),
            }
        }
    }

    /// Takes the cluster's charter for this node's own, unless they clash.
    fn accept(&mut self, existing: Charter) -> Result<()> {
        let Charter { cluster, fence, .. } = self.charter;
        ensure!(
            cluster == existing.cluster,
            "this node belongs to cluster {cluster}, but etcd holds another cluster, {}, under {:?}\n\n\
             hint: check --etcd and --etcd-prefix; to move the node there, erase its data folder and drives",
            existing.cluster,
            self.etcd.prefix()
        );
        ensure!(
            fence == existing.fence,
            "this node has --fence {}, but the cluster uses {1}\n\nhint: pass --fence '{1}'",
            humantime::format_duration(fence),
            humantime::format_duration(existing.fence)
        );
        self.charter = existing;
        Ok(())
    }

    /// Registers the node and starts its part in the cluster.
    pub(super) async fn join(mut self, store: &Store, member: Member, peers: &Peers) -> Result<Arc<Membership>> {
        let record = store.get_record(RECORD)?.map(|bytes| layout::decode::<Record>(&bytes)).transpose()?;
        record.iter().try_for_each(|record| self.accept(record.charter))?;
        let incarnation = record.map_or_else(random, |record| record.incarnation);
        let member = Member { incarnation, address: self.address.clone(), ..member };
        let mut registration = Registration { cluster: self.cluster(), member, run: random(), boot: boot_id() };
        let saved = disk::saved(store)?;

        let give_up_at = Instant::now() + self.settings.timing().lease * LEASES_OF_PATIENCE;
        let (map, catalog) = loop {
            let contents = self.read_etcd().await?;
            contents.charter.into_iter().try_for_each(|existing| self.accept(existing))?;
            if contents.charter.is_some() && contents.map.is_none() && saved.map.is_none() {
                let first =
                    first_map(self.cluster(), self.charter.replicas, registration.member.clone(), Partition::COUNT);
                let is_founder = self.persist(async || self.etcd.propose(&self.charter, &first).await).await?;
                ensure!(
                    is_founder || contents.summary.epoch == 0,
                    "etcd has lost the cluster's map, but not its other keys\n\nhint: delete those under {:?}, and \
                     refill etcd from the other nodes",
                    self.etcd.prefix()
                );
                continue;
            }
            let id = registration.member.id;
            let was_forgotten = contents.view(self.cluster()).marks.get(&id) == Some(&Mark::Forget);
            let (map, catalog) = self.choose_state(contents, store, &saved)?;
            // A node that has lost its partitions says that it is up only once it has dropped their heads.
            let is_present = voters(&map).any(|voter| voter == id);
            registration.member.state = if is_present { MemberState::Up } else { MemberState::Absent };
            let obstacle = match self
                .persist(async || registration::claim(&self.etcd, &registration, self.settings.timing()).await)
                .await?
            {
                Claim::Granted { .. } if !was_forgotten => break (map, catalog),
                Claim::Forgotten if map.index_of(id).is_none() => break (map, catalog),
                Claim::Taken(error) => anyhow!(error),
                Claim::Forgotten | Claim::Granted { .. } => anyhow!(
                    "this node has been forgotten, but the cluster has not let it go yet\n\n\
                     hint: start the other nodes first; this one then joins as a new node"
                ),
            };
            ensure!(Instant::now() < give_up_at, obstacle);
            tokio::time::sleep(RETRY_PAUSE).await;
        };

        let Self { settings, etcd, charter, .. } = self;
        store.put_record(RECORD, layout::encode(&Record { charter, incarnation })).await?;
        let catalogs = Catalogs::start(store.clone(), catalog).await?;
        let (store, peers) = (store.clone(), peers.clone());
        Ok(Membership::start(Start { settings, etcd, charter, registration, store, catalogs, peers, saved, map }))
    }

    /// The map and catalog to start with: etcd's, or this node's own while etcd is empty.
    fn choose_state(&self, contents: Contents, store: &Store, saved: &Saved) -> Result<(Arc<Map>, Catalog)> {
        let own_catalog = Catalogs::saved(store)?;
        let Some(map) = contents.map else {
            let map = saved.map.clone().ok_or_else(|| {
                anyhow!(
                    "this node belongs to cluster {}, but etcd holds no cluster under {:?} and the node has no map of it\n\n\
                     hint: check --etcd and --etcd-prefix; if etcd was emptied, refill it from the other nodes; if this \
                     node has only run alone, erase its data folder and drives",
                    self.cluster(),
                    self.etcd.prefix()
                )
            })?;
            return Ok((map, own_catalog));
        };
        let catalog = contents.catalog.unwrap_or_default();
        let lacks_catalog = map.index_of(store.identity().node).is_some() && catalog.revision < own_catalog.revision;
        ensure!(
            saved.map.as_ref().is_none_or(|own| own.epoch <= map.epoch && !lacks_catalog),
            "etcd holds an older state of the cluster than this node, as it would after a restore from a backup\n\n\
             hint: delete etcd's keys under {:?}, start the nodes, and refill etcd from them",
            self.etcd.prefix()
        );
        Ok((map.into(), catalog))
    }
}

/// A member that ran alone would serve heads that its cluster has replaced.
pub fn check_never_joined(store: &Store) -> Result<()> {
    ensure!(
        store.get_record(RECORD)?.is_none(),
        "this node is a member of cluster {}, and cannot run alone\n\nhint: pass --etcd, or erase its data folder and drives",
        store.identity().cluster
    );
    Ok(())
}

fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}

fn random() -> u64 {
    NodeId::random().0 as u64
}
