//! The task that owns the [`Engine`]: it feeds it events in batches, and carries out its actions.

use std::{collections::HashMap, sync::Arc, time::Duration};

use headrace_cluster::{
    Action, Condition, DiskWrite, Engine, HeadKey, Heads, Limit, Message, Outcome, Page, Timing, Update, Usage, Usages,
    View, Write, quota_weight,
};
use headrace_proto::{Error, Head, Kind, NodeId, Partition, Result, placement::Map};
use headrace_store::{Change, HeadWrite, QuotaUsage};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinHandle,
    time::{MissedTickBehavior, interval},
};

use super::{
    gate,
    links::Links,
    membership::{Membership, too_many_writes},
};

/// The most events, and the most writes, that share one round of messages and one sync.
const MAX_BATCH: usize = 1024;
const WARNING_PERIOD: Duration = Duration::from_secs(60);

pub enum Event {
    Map(Arc<Map>),
    View(View),
    Confirmed { asked_at: Duration, epoch: u64, catalog: u64 },
    Message(Message),
    Synced(usize),
    Scanned { newcomer: NodeId, page: Option<Page> },
    ChunksCopied(Vec<(Partition, u64)>),
}

pub struct Request {
    pub partition: Partition,
    pub write: HeadWrite,
    pub reply: oneshot::Sender<Reply>,
}

pub enum Reply {
    Ended(Result<bool>),
    /// The partition has lost its other owners while the write waited. Conditions hold only on one path at a time.
    GoDirect(HeadWrite),
}

/// The store, as the engine sees it.
struct Stored(Arc<Membership>);

impl Heads for Stored {
    fn head(&self, key: &HeadKey) -> Option<Head> {
        self.0.store.last_synced_head(key.bucket, &key.key)
    }
}

impl Usages for Stored {
    fn usage(&self, map: &Map) -> Vec<Usage> {
        let Membership { store, catalogs, regained, .. } = &*self.0;
        let (me, catalog, regained) = (self.0.index_in(map), catalogs.current(), regained.lock());
        let weight = |partition| if regained.contains_key(&partition) { 0.0 } else { quota_weight(map, me, partition) };
        let with_settings = |QuotaUsage { bucket, counted_bytes, level_bytes, wanted_bytes }| {
            let settings = catalog.bucket(bucket).ok()?;
            let (quota_bytes, keeps) = (settings.quota_bytes?, settings.keep_when_full);
            Some(Usage { bucket, quota_bytes, keeps, counted_bytes, level_bytes, wanted_bytes })
        };
        store.quota_usage(weight).into_iter().filter_map(with_settings).collect()
    }
}

pub struct Driver {
    membership: Arc<Membership>,
    engine: Engine,
    stored: Stored,
    links: Links,
    /// Bounded by the engine, which limits the writes that it has not finished.
    disk: mpsc::UnboundedSender<DiskWrite>,
    unfinished: HashMap<u64, (Partition, oneshot::Sender<Reply>)>,
    last_ticket: u64,
    /// Only a new map can undo catching up, which takes a while to check.
    has_new_map: bool,
    /// When to say next that the node is cut off.
    warn_at: Option<Duration>,
    /// The last map that was offered to etcd, by its epoch.
    proposal: Option<(u64, JoinHandle<()>)>,
}

impl Driver {
    pub fn new(membership: Arc<Membership>, engine: Engine, disk: mpsc::UnboundedSender<DiskWrite>) -> Self {
        let (stored, links) = (Stored(membership.clone()), Links::default());
        Self {
            membership,
            engine,
            stored,
            links,
            disk,
            unfinished: HashMap::new(),
            last_ticket: 0,
            has_new_map: true,
            warn_at: None,
            proposal: None,
        }
    }

    pub async fn run(mut self, mut event_queue: mpsc::Receiver<Event>, mut write_queue: mpsc::Receiver<Request>) {
        let mut ticks = interval(Timing::TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut events, mut writes) = (Vec::new(), Vec::new());
        loop {
            self.act();
            // See `Access::Sole`.
            let takes_writes = self.engine.stored_epoch() == self.engine.map().epoch;
            tokio::select! {
                _ = ticks.tick() => self.tick(),
                () = self.membership.store.limit_wanted() => self.engine.want_quota(gate::now()),
                _ = event_queue.recv_many(&mut events, MAX_BATCH) => {
                    self.engine.set_catalog(self.membership.catalogs.current().revision);
                    events.drain(..).for_each(|event| self.handle(event));
                }
                _ = write_queue.recv_many(&mut writes, MAX_BATCH), if takes_writes => {
                    self.engine.set_catalog(self.membership.catalogs.current().revision);
                    writes.drain(..).for_each(|request| self.write(request));
                }
            }
        }
    }

    fn tick(&mut self) {
        self.engine.tick(gate::now());
        self.watch_reach();
        self.membership.progress.send_if_modified(|progress| {
            let before = *progress;
            let was_and_is = before.is_caught_up && !std::mem::take(&mut self.has_new_map);
            progress.is_caught_up = was_and_is || self.engine.is_caught_up();
            progress.has_handed_over = before.is_stopping && self.engine.has_handed_over();
            *progress != before
        });
    }

    fn watch_reach(&mut self) {
        let (is_cut_off, now) = (self.engine.is_cut_off(), gate::now());
        let Membership { progress, registration_changed, timing, .. } = &*self.membership;
        if progress.send_if_modified(|progress| std::mem::replace(&mut progress.is_cut_off, is_cut_off) != is_cut_off) {
            registration_changed.notify_one();
        }
        let warn_at = self.warn_at.take().unwrap_or(now + timing.lease);
        self.warn_at = is_cut_off.then_some(if now < warn_at { warn_at } else { now + WARNING_PERIOD });
        if is_cut_off && now >= warn_at && !progress.borrow().is_stopping {
            tracing::error!(
                "this node takes no partitions, since no other node answers it; check that all have the same --token \
                 and TLS settings, and can reach each other at their --listen or --advertise addresses"
            );
        }
    }

    fn handle(&mut self, event: Event) {
        let now = gate::now();
        match event {
            Event::Map(map) => self.engine.adopt(now, map),
            Event::View(view) => self.engine.observe(now, view),
            Event::Confirmed { asked_at, epoch, catalog } => self.engine.confirm(asked_at, epoch, catalog),
            Event::Message(message) => self.engine.receive(now, message),
            Event::Synced(count) => self.engine.synced(count),
            Event::Scanned { newcomer, page } => self.engine.scanned(newcomer, page),
            Event::ChunksCopied(copied) => {
                copied.into_iter().for_each(|(partition, since)| self.engine.chunks_copied(partition, since));
            }
        }
    }

    fn write(&mut self, Request { partition, write, reply }: Request) {
        if let Err(error) = self.membership.store.health() {
            return drop(reply.send(Reply::Ended(Err(error))));
        }
        if self.membership.gate.is_sole(partition) {
            let is_confirmed = self.membership.gate.is_confirmed();
            let refusal = || Reply::Ended(Err(self.membership.not_serving(partition)));
            return drop(reply.send(if is_confirmed { Reply::GoDirect(write) } else { refusal() }));
        }
        let (head, condition) = match write.change {
            Change::Put(head) => (Some(head), Condition::Always),
            Change::PutIfAbsent(head) => (Some(head), Condition::Absent),
            Change::Update(head) => (Some(head), Condition::Version(head.version)),
            Change::Delete => (None, Condition::Always),
            Change::DeleteVersion(version) => (None, Condition::Version(version)),
        };
        let update = Update { key: HeadKey { bucket: write.bucket, key: write.key.into() }, head };
        self.last_ticket += 1;
        self.unfinished.insert(self.last_ticket, (partition, reply));
        self.engine.write(gate::now(), self.last_ticket, Write { partition, update, condition }, &self.stored);
    }

    fn act(&mut self) {
        let membership = self.membership.clone();
        let mut actions = self.engine.poll(gate::now(), &self.stored);
        // Before the lease is extended, which may have been confirmed for a map that closes some of these.
        for action in actions.extract_if(.., |action| matches!(action, Action::Serve(..))) {
            self.perform(action);
        }
        membership.gate.set_serve_until(self.engine.serve_until());
        let map = self.engine.map();
        if map.epoch > membership.map.borrow().epoch {
            tracing::info!(epoch = map.epoch, members = map.members.len(), "took a new map");
            membership.follow_map(map);
            self.has_new_map = true;
        }
        let stored = self.engine.stored_epoch();
        membership
            .progress
            .send_if_modified(|progress| std::mem::replace(&mut progress.stored_epoch, stored) != stored);
        actions.into_iter().for_each(|action| self.perform(action));
    }

    fn perform(&mut self, action: Action) {
        let membership = &self.membership;
        match action {
            Action::Serve(partition, access) => membership.gate.set_access(partition, access),
            Action::Disk(write) => drop(self.disk.send(write)),
            Action::Send(node, message) => self.links.send(membership, node, &message),
            Action::Finish { ticket, outcome } => {
                let (partition, reply) = self.unfinished.remove(&ticket).expect("each write finishes once");
                drop(reply.send(Reply::Ended(match outcome {
                    Outcome::Done { changed } => Ok(changed),
                    Outcome::NotServing => Err(membership.not_serving(partition)),
                    Outcome::Backlog => Err(too_many_writes()),
                    Outcome::Unknown => Err(Error::new(
                        Kind::Unconfirmed,
                        "another node took the key over while it was written; the write may still take effect",
                    )),
                })));
            }
            Action::Scan { newcomer, partitions, after } => {
                tokio::spawn(membership.clone().scan_heads(newcomer, partitions, after));
            }
            Action::CopyChunks(partitions) => membership.chunks_wanted.send_modify(|wanted| wanted.extend(partitions)),
            Action::Limit(limits) => {
                let convert = |Limit { level_bytes, is_final }| headrace_store::Limit { level_bytes, is_final };
                membership.store.set_limits(limits.into_iter().map(|(bucket, limit)| (bucket, convert(limit))));
            }
            Action::Fetch(node) => drop(tokio::spawn(membership.clone().catch_up_from(node))),
            // The engine repeats itself, and more copies of a map would only slow a slow etcd down.
            Action::Propose(map)
                if self.proposal.as_ref().is_some_and(|(epoch, call)| *epoch == map.epoch && !call.is_finished()) => {}
            Action::Propose(map) => {
                let (membership, epoch) = (membership.clone(), map.epoch);
                let call = tokio::spawn(async move {
                    if let Err(error) = membership.etcd.propose(&membership.charter, &map).await {
                        tracing::warn!("could not store the next map: {error}");
                    }
                });
                self.proposal = Some((epoch, call));
            }
        }
    }
}
