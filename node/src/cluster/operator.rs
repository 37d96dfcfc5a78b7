//! Draining and forgetting nodes, changing the replicas, and refilling etcd.

use std::{
    collections::{BTreeSet, HashMap},
    time::Instant,
};

use etcd_client::{Compare, CompareOp, DeleteOptions, TxnOp};
use futures::{StreamExt, stream};
use headrace_cluster::{
    Mark, Timing,
    placement::{Stored, check_drain, check_replicas, refilled_map},
};
use headrace_proto::{
    Error, Kind, NodeId, Result,
    grpc::{Empty, admin_client::AdminClient},
    placement::{MAX_REPLICAS, Map, Member, MemberState},
    unix_ms,
};
use tokio::time::{sleep, timeout};

use super::{
    etcd::{CALL_TIMEOUT, is_missing},
    layout::{self, CATALOG_REVISION, CHARTER, EPOCH, MAP, MARKS, NODES, REPLICAS},
    membership::Membership,
    sharing::{CALLS_IN_FLIGHT, State},
};

/// Epochs that refills take from the clock count from the start of 2026, which keeps them short in the map.
const CLOCK_ORIGIN_S: u64 = 1_767_225_600;

fn find(map: &Map, node: NodeId) -> Result<&Member> {
    let unknown = || Error::invalid(format!("the cluster has no node {node}; see `headrace node ls`"));
    map.index_of(node).map(|index| map.member(index)).ok_or_else(unknown)
}

impl Membership {
    pub async fn drain(&self, node: NodeId, force: bool) -> Result<()> {
        let (contents, _) = self.etcd.read_all().await?;
        self.check_cluster(&contents.summary)?;
        let (view, mut map) = (contents.view(self.charter.cluster), Map::clone(&self.map()));
        find(&map, node)?;
        let (present, mark) = (view.marks.get(&node).copied(), if force { Mark::ForcedDrain } else { Mark::Drain });
        match present {
            Some(Mark::Drain) if force => return self.replace_mark(node, Mark::Drain, mark).await,
            Some(present) if present.is_drain() => return Ok(()),
            _ => {}
        }
        if view.registered.get(&node).is_none_or(|member| member.state == MemberState::Absent) {
            return Err(Error::invalid(format!(
                "node {node} is absent, so its data cannot move; start it, or forget it"
            )));
        }
        // Drains that began a moment ago are not in the map yet.
        let marked = map.members.iter_mut().filter(|member| view.marks.contains_key(&member.id));
        marked.for_each(|member| member.state = MemberState::Draining);
        map.replicas = view.replicas.unwrap_or(map.replicas);
        check_drain(&map, node, &self.stored(&map).await, force)?;
        let unmarked = is_missing(self.etcd.node_key(MARKS, node));
        self.etcd.commit([self.etcd.has_charter(&self.charter), unmarked], [self.mark(node, mark)]).await.map(drop)
    }

    /// Returns once this node's map keeps that many.
    pub async fn set_replicas(&self, replicas: u32, force: bool) -> Result<()> {
        let replicas = u8::try_from(replicas).ok().filter(|replicas| (1..=MAX_REPLICAS).contains(replicas));
        let replicas =
            replicas.ok_or_else(|| Error::invalid(format!("a cluster keeps 1 to {MAX_REPLICAS} replicas")))?;
        self.check_cluster(&self.etcd.read_summary().await?)?;
        let map = self.map();
        if !force {
            check_replicas(&map, replicas, &self.stored(&map).await)?;
        }
        let set = TxnOp::put(self.etcd.key(REPLICAS), replicas.to_string(), None);
        self.etcd.commit([self.etcd.has_charter(&self.charter)], [set]).await?;
        let mut maps = self.map.subscribe();
        let changed = timeout(2 * self.timing.lease, maps.wait_for(|map| map.replicas == replicas)).await;
        let message = "the change is stored, but the map has not followed it yet; see `headrace status`";
        changed.map(drop).map_err(|_| Error::new(Kind::Unconfirmed, message))
    }

    /// One replica of each bucket, judged by the partitions of the members that answer.
    async fn stored(&self, map: &Map) -> Vec<Stored> {
        let ask = |(index, node): (usize, NodeId)| async move {
            let mut admin = AdminClient::new(self.channel_to(node).ok()?);
            let status = timeout(CALL_TIMEOUT, admin.get_node_status(Empty {})).await.ok()?.ok()?;
            Some((index, status.into_inner().buckets))
        };
        let nodes: Vec<_> = map.members.iter().map(|member| member.id).enumerate().collect();
        let answers: Vec<_> = stream::iter(nodes).map(ask).buffer_unordered(CALLS_IN_FLIGHT).collect().await;
        let (mut has_answered, mut totals) = (vec![false; map.members.len()], HashMap::<_, u64>::new());
        for (index, buckets) in answers.into_iter().flatten() {
            has_answered[index] = true;
            buckets.into_iter().for_each(|usage| *totals.entry(usage.name).or_default() += usage.live_bytes);
        }
        let owners = map.placements.iter().flat_map(|placement| &placement.owners);
        let seen = owners.filter(|owner| owner.complete && has_answered[usize::from(owner.member)]).count();
        let (copies, catalog) = (seen.max(1) as f64 / map.placements.len() as f64, self.catalogs.current());
        let stored = |(name, total): (String, u64)| Stored {
            quota_bytes: catalog.bucket_named(&name).ok().and_then(|bucket| bucket.quota_bytes),
            bytes: (total as f64 / copies) as u64,
            name,
        };
        totals.into_iter().map(stored).collect()
    }

    pub async fn cancel_drain(&self, node: NodeId) -> Result<()> {
        let key = self.etcd.node_key(MARKS, node);
        let is_draining = Compare::value(key.clone(), CompareOp::NotEqual, layout::encode(&Mark::Forget));
        self.etcd.commit([is_draining], [TxnOp::delete(key, None)]).await.map(drop)
    }

    /// Lets the map drop this node as soon as it is switched off. Call only once it holds nothing by `map`.
    pub async fn mark_if_drained(&self, map: &Map) -> Result<()> {
        let mark = self.view.borrow().marks.get(&self.id).copied();
        match mark {
            Some(mark @ (Mark::Drain | Mark::ForcedDrain))
                if self.has_given_up_all(map) && self.map().epoch == map.epoch =>
            {
                self.replace_mark(self.id, mark, Mark::Drained).await
            }
            _ => Ok(()),
        }
    }

    /// Does nothing unless the node has the `old` one.
    async fn replace_mark(&self, node: NodeId, old: Mark, new: Mark) -> Result<()> {
        let has_old = Compare::value(self.etcd.node_key(MARKS, node), CompareOp::Equal, layout::encode(&old));
        self.etcd.commit([has_old], [self.mark(node, new)]).await.map(drop)
    }

    /// Waits out the lease of a node that has only just been switched off.
    pub async fn forget(&self, node: NodeId) -> Result<()> {
        self.check_cluster(&self.etcd.read_summary().await?)?;
        if self.view.borrow().marks.get(&node) == Some(&Mark::Forget) {
            return Ok(());
        }
        let address = find(&self.map(), node)?.address.clone();
        let give_up_at = Instant::now() + self.timing.lease + CALL_TIMEOUT;
        let is_off = [self.etcd.has_charter(&self.charter), is_missing(self.etcd.node_key(NODES, node))];
        while self.sync_with(node, &self.state()).await.is_err() && Instant::now() < give_up_at {
            if self.etcd.commit(is_off.clone(), [self.mark(node, Mark::Forget)]).await? {
                return Ok(());
            }
            sleep(Timing::TICK).await;
        }
        Err(still_running(node, &address))
    }

    fn mark(&self, node: NodeId, mark: Mark) -> TxnOp {
        TxnOp::put(self.etcd.node_key(MARKS, node), layout::encode(&mark), None)
    }

    pub async fn refill_etcd(&self, forgotten: BTreeSet<NodeId>) -> Result<()> {
        self.remove_unused_cluster().await?;
        let summary = self.etcd.read_summary().await?;
        if summary.cluster.is_some() {
            self.check_cluster(&summary)?;
            return Err(Error::new(Kind::AlreadyExists, "etcd holds this cluster already; there is nothing to refill"));
        }
        let give_up_at = Instant::now() + self.timing.fence;
        while !self.agree_on_state(&forgotten).await? {
            if Instant::now() >= give_up_at {
                return Err(Error::invalid("some nodes still get maps from etcd; check that all have the same --etcd"));
            }
            sleep(Timing::TICK).await;
        }
        let (newest, clock) = (self.map(), (unix_ms() / 1000).saturating_sub(CLOCK_ORIGIN_S));
        let nobody = || Error::invalid("a refill cannot forget every member");
        let map = refilled_map(&newest, forgotten.clone(), clock).ok_or_else(nobody)?;
        let draining = map.members.iter().filter(|member| member.state == MemberState::Draining);
        let marks =
            draining.map(|member| (member.id, Mark::Drain)).chain(forgotten.iter().map(|&node| (node, Mark::Forget)));

        // One transaction cannot hold it all. Nodes heed none of it until the last one adds the charter.
        let mut steps: Vec<_> = marks.map(|(node, mark)| vec![self.mark(node, mark)]).collect();
        let catalog = self.catalogs.current().clone();
        steps.extend((catalog.revision > 0).then(|| self.etcd.put_catalog(&catalog).into()));
        steps.push(self.etcd.put_map(&map).into_iter().chain([self.etcd.put_charter(&self.charter)]).collect());
        for step in steps {
            if !self.etcd.commit([is_missing(self.etcd.key(CHARTER))], step).await? {
                return self.check_cluster(&self.etcd.read_summary().await?);
            }
        }
        Ok(())
    }

    /// A blank node that finds etcd emptied makes a new cluster. If that has never had a bucket or token, it may go.
    async fn remove_unused_cluster(&self) -> Result<()> {
        let charter = self.etcd.read_keys(&[CHARTER]).await?.charter;
        let Some(other) = charter.filter(|charter| charter.cluster != self.charter.cluster) else { return Ok(()) };
        let marks = TxnOp::delete(self.etcd.key(MARKS), Some(DeleteOptions::new().with_prefix()));
        let keys = [CHARTER, MAP, EPOCH, REPLICAS].map(|name| TxnOp::delete(self.etcd.key(name), None));
        let is_unused = [self.etcd.has_charter(&other), self.etcd.has_number(CATALOG_REVISION, 0)];
        self.etcd.commit(is_unused, keys.into_iter().chain([marks]).collect::<Vec<_>>()).await.map(drop)
    }

    /// One round of giving every member this node's state and taking theirs. Returns whether all now have the same,
    /// and no other map can reach them.
    async fn agree_on_state(&self, forgotten: &BTreeSet<NodeId>) -> Result<bool> {
        let (before, map) = (self.state(), self.map());
        forgotten.iter().try_for_each(|&node| find(&map, node).map(drop))?;
        let mine = State { map: Some(map.encode()), catalog: Some(self.catalogs.current().encode()), ..self.state() };
        let mut is_quiet = !before.follows_etcd;
        for (node, answer) in self.sync_with_all(map.members.iter().map(|member| member.id).collect(), &mine).await {
            let address = &find(&map, node)?.address;
            match (answer, forgotten.contains(&node)) {
                (Ok(follows_etcd), false) => is_quiet &= !follows_etcd,
                (Ok(_), true) => return Err(still_running(node, address)),
                (Err(error), false) => {
                    return Err(Error::invalid(format!(
                        "etcd was not refilled, since node {node} at {address:?} may have a newer map and cannot be \
                         asked ({error}); start it, or power it off and have the refill forget it"
                    )));
                }
                (Err(_), true) => {}
            }
        }
        let after = self.state();
        Ok(is_quiet && (after.epoch, after.catalog_revision) == (before.epoch, before.catalog_revision))
    }
}

fn still_running(node: NodeId, address: &str) -> Error {
    Error::invalid(format!(
        "node {node} at {address:?} is still running; drain it, or power it off before you forget it"
    ))
}
