//! What the tasks of a cluster's member share, and its answers to requests.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
};

use headrace::peer::Peers;
use headrace_cluster::{Engine, FENCED, Identity, Saved, Timing, View};
use headrace_proto::{
    Error, Kind, NodeId, Partition, Result,
    grpc::MemberStatus,
    placement::{Map, MemberState},
};
use headrace_store::{HeadWrite, Store};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot, watch};

use super::{
    ClusterSettings,
    catalogs::Catalogs,
    driver::{Driver, Event, Reply, Request},
    etcd::Etcd,
    gate::{self, Gate},
    layout::{Charter, Registration},
    regained::Regained,
    throttle::Throttle,
};

/// Whoever has a further event for the engine waits.
const MAX_EVENTS: usize = 1024;
/// Further head writes are refused.
const MAX_WAITING_WRITES: usize = 65_536;
/// Further requests that name an unknown bucket or token are refused without a look at etcd.
const MAX_WAITING_REFRESHES: usize = 16_384;

pub struct Membership {
    pub id: NodeId,
    pub incarnation: u64,
    pub charter: Charter,
    pub timing: Timing,
    pub etcd: Etcd,
    pub store: Store,
    pub catalogs: Arc<Catalogs>,
    pub peers: Peers,
    pub gate: Gate,
    pub map: watch::Sender<Arc<Map>>,
    pub view: watch::Sender<View>,
    pub progress: watch::Sender<Progress>,
    pub etcd_problem: watch::Sender<Option<Error>>,
    pub failure: watch::Sender<Option<Error>>,
    /// The partitions whose chunks this node must fetch, each with the epoch at which it gained it.
    pub chunks_wanted: watch::Sender<BTreeMap<Partition, u64>>,
    pub regained: Mutex<Regained>,
    /// Of the map that was on disk at start.
    pub saved_epoch: u64,
    pub registration_changed: Notify,
    /// The last one that etcd granted.
    pub lease: AtomicI64,
    pub throttle: Throttle,
    pub refreshes: mpsc::Sender<oneshot::Sender<()>>,
    events: mpsc::Sender<Event>,
    writes: mpsc::Sender<Request>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Progress {
    pub stored_epoch: u64,
    /// The heads of all partitions that the node lost while it was down are gone.
    pub has_dropped_old_heads: bool,
    pub is_cut_off: bool,
    pub is_caught_up: bool,
    pub is_stopping: bool,
    pub has_handed_over: bool,
    pub has_left: bool,
    /// The last map under which the node held nothing of other nodes' partitions.
    pub strays_gone_in: u64,
}

pub struct Start {
    pub settings: ClusterSettings,
    pub etcd: Etcd,
    pub charter: Charter,
    pub registration: Registration,
    pub store: Store,
    pub catalogs: Arc<Catalogs>,
    pub peers: Peers,
    pub saved: Saved,
    pub map: Arc<Map>,
}

impl Membership {
    pub fn start(start: Start) -> Arc<Self> {
        let Start { settings, etcd, charter, registration, store, catalogs, peers, saved, map } = start;
        let (events, event_queue) = mpsc::channel(MAX_EVENTS);
        let (writes, write_queue) = mpsc::channel(MAX_WAITING_WRITES);
        let (refreshes, refresh_queue) = mpsc::channel(MAX_WAITING_REFRESHES);
        let (id, incarnation) = (registration.member.id, registration.member.incarnation);
        let is_up = registration.member.state == MemberState::Up;
        let membership = Arc::new(Self {
            id,
            incarnation,
            charter,
            timing: settings.timing(),
            etcd,
            store,
            catalogs,
            peers,
            gate: Gate::default(),
            map: watch::Sender::new(map.clone()),
            view: watch::Sender::default(),
            progress: watch::Sender::new(Progress {
                has_dropped_old_heads: is_up,
                is_cut_off: !is_up,
                ..Progress::default()
            }),
            etcd_problem: watch::Sender::default(),
            failure: watch::Sender::default(),
            chunks_wanted: watch::Sender::default(),
            regained: Mutex::default(),
            saved_epoch: saved.map.as_ref().map_or(0, |map| map.epoch),
            registration_changed: Notify::new(),
            lease: 0.into(),
            throttle: Throttle::new(settings.repair_rate.as_u64()),
            refreshes,
            events,
            writes,
        });
        membership.follow_map(&map);
        let disk = membership.start_disk(saved.map.as_deref());
        let me = Identity { node: id, incarnation, run: registration.run };
        let engine = Engine::new(gate::now(), me, membership.timing, saved, map);
        tokio::spawn(Driver::new(membership.clone(), engine, disk).run(event_queue, write_queue));
        tokio::spawn(membership.clone().mirror_etcd());
        tokio::spawn(membership.clone().watch_etcd_space());
        tokio::spawn(membership.clone().stay_registered(registration));
        tokio::spawn(membership.clone().tend_catalog(refresh_queue));
        membership
    }

    pub fn map(&self) -> Arc<Map> {
        self.map.borrow().clone()
    }

    /// Tells the node's other parts of a new map. The gate comes first, since data moves only after it.
    pub fn follow_map(&self, map: &Arc<Map>) {
        self.gate.set_map(map, self.index_in(map));
        self.catalogs.follow_map(map);
        self.store.set_replicas(map.replicas);
        self.peers.follow(map);
        self.map.send_replace(map.clone());
    }

    /// Where `map` lists this node with this data folder.
    pub fn index_in(&self, map: &Map) -> Option<u16> {
        map.index_of_incarnation(self.id, self.incarnation)
    }

    pub async fn tell(&self, event: Event) {
        // The driver ends only with the process.
        let _ = self.events.send(event).await;
    }

    pub async fn write_head(&self, mut write: HeadWrite) -> Result<bool> {
        let partition = Partition::of_key(write.bucket, &write.key);
        loop {
            write = match self.gate.if_sole(partition, write, |write| self.store.write_head(write)) {
                Ok(written) => return written.await,
                Err(write) => write,
            };
            let (reply, replied) = oneshot::channel();
            self.writes.try_send(Request { partition, write, reply }).map_err(|_| too_many_writes())?;
            match replied.await.map_err(|_| Error::new(Kind::Unconfirmed, "the node is stopping"))? {
                Reply::Ended(result) => return result,
                Reply::GoDirect(returned) => write = returned,
            }
        }
    }

    /// Why the gate is closed.
    pub fn not_serving(&self, partition: Partition) -> Error {
        let map = self.map();
        if map.first_owner(partition).id != self.id {
            Error::new(Kind::Moved, "another node serves this key now")
        } else if self.gate.is_confirmed() {
            Error::unavailable("it is taking this key over from another node")
        } else {
            Error::unavailable(FENCED)
        }
    }

    /// Whether this node is draining and has no partition left.
    pub fn has_given_up_all(&self, map: &Map) -> bool {
        self.index_in(map).is_some_and(|me| map.member(me).state == MemberState::Draining) && map.owns_nothing(self.id)
    }

    pub fn status(&self) -> MemberStatus {
        let (map, progress) = (self.map(), *self.progress.borrow());
        MemberStatus {
            epoch: map.epoch,
            fenced: !self.gate.is_confirmed(),
            caught_up: progress.is_caught_up && !progress.is_stopping,
            drained: self.has_given_up_all(&map) && progress.strays_gone_in == map.epoch,
            etcd_problem: self
                .etcd_problem
                .borrow()
                .clone()
                .or_else(|| self.etcd.check_space().err())
                .map(|it| it.to_string()),
            copied_bytes: self.throttle.passed_bytes(),
            replicas: map.replicas.into(),
        }
    }

    pub async fn failed(&self) -> Error {
        let mut failure = self.failure.subscribe();
        let failure = failure.wait_for(Option::is_some).await.expect("this holds the sender");
        failure.clone().expect("it was waited for")
    }

    pub async fn hand_over(&self) {
        self.progress.send_modify(|progress| progress.is_stopping = true);
        self.registration_changed.notify_one();
        let (mut progress, mut etcd_problem) = (self.progress.subscribe(), self.etcd_problem.subscribe());
        tokio::select! {
            biased;
            _ = progress.wait_for(|progress| progress.has_handed_over) => {}
            _ = etcd_problem.wait_for(Option::is_some) => tracing::warn!("without etcd, no other node can take over"),
            () = tokio::time::sleep(self.timing.lease) => tracing::warn!("the other nodes have not taken over in time"),
        }
        self.progress.send_modify(|progress| progress.has_left = true);
        if self.etcd_problem.borrow().is_none() {
            // Otherwise it runs out by itself, which only delays a restart at another address.
            let lease = self.lease.load(Relaxed);
            let _ = self.etcd.call(|mut client| async move { client.lease_revoke(lease).await }).await;
        }
    }
}

pub fn too_many_writes() -> Error {
    Error::unavailable("too many writes are waiting for it, or for another owner of this key")
}
