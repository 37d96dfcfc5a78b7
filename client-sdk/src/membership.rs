//! Draining and forgetting nodes, changing the replicas, refilling etcd, and seeing what is on the move.

use std::time::Duration;

use headrace_proto::{
    Error, NodeId, Partition, Result,
    grpc::{DrainRequest, Empty, NodeRef, RefillRequest, ReplicasRequest, membership_client::MembershipClient},
    placement::{Map, Member, MemberState},
};
use serde::Serialize;
use tokio::time::{Instant, sleep};

use crate::{Client, control::Channel, route::Step};

const DRAIN_POLL_PERIOD: Duration = Duration::from_millis(200);

/// How many partitions a member has, by the map.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Share {
    /// Those that it holds in full.
    pub held: usize,
    /// Those that it is still copying.
    pub arriving: usize,
    /// Those of `held` that it gives up once another node has copied them.
    pub leaving: usize,
}

impl Share {
    /// One for each member.
    pub(crate) fn all(map: &Map) -> Vec<Self> {
        let mut shares = vec![Self::default(); map.members.len()];
        for placement in Partition::all().map(|partition| map.placement(partition)) {
            for owner in &placement.owners {
                let share = &mut shares[usize::from(owner.member)];
                share.held += usize::from(owner.complete);
                share.arriving += usize::from(!owner.complete);
                share.leaving += usize::from(!placement.homes.contains(&owner.member));
            }
        }
        shares
    }
}

/// What a draining node still has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct DrainProgress {
    pub partitions_left: usize,
    /// A node lets go of a partition's bytes a moment after it has let go of the partition.
    pub bytes_left: u64,
}

impl Client {
    /// The member with this id, start of an id, name or address.
    pub async fn find_node(&self, text: &str) -> Result<Member> {
        let (view, text) = (self.view(self.step_deadline()).await?, text.trim());
        // A lone node's address is not in its map.
        let dialled = view.nodes.iter().find(|node| node.address.to_string() == text).map(|node| node.id);
        let by_name = |member: &&Member| {
            !text.is_empty() && (member.name == text || member.address == text || dialled == Some(member.id))
        };
        let by_id = |member: &&Member| text.len() >= 4 && member.id.to_string().starts_with(&text.to_ascii_lowercase());
        let mut found = view.map.members.iter().filter(|member| by_name(member) || by_id(member));
        match (found.next(), found.next()) {
            (Some(member), None) => Ok(member.clone()),
            (None, _) => Err(Error::invalid(format!("the cluster has no node {text:?}; see `headrace node ls`"))),
            _ => Err(Error::invalid(format!("{text:?} fits several nodes; give the node's id or address"))),
        }
    }

    /// Moves all of a node's data to the others, reports `progress` a few times a second, and returns once the node
    /// may be switched off. If this call fails or is cancelled the drain goes on, and another call takes up the wait.
    ///
    /// Fails with [`Kind::Full`](crate::Kind::Full) if the other nodes lack room or are fewer than the replicas,
    /// unless `force` is set.
    pub async fn drain_node(&self, node: NodeId, force: bool, mut progress: impl FnMut(DrainProgress)) -> Result<()> {
        let request = &DrainRequest { id: node.to_string(), force };
        self.membership(|mut service| async move { service.drain(request.clone()).await }).await?;
        let (mut deadline, mut has_begun) = (self.step_deadline(), false);
        loop {
            match self.drain_progress(node, deadline).await {
                Ok(None) => return Ok(()),
                Ok(Some(left)) => {
                    progress(left);
                    (deadline, has_begun) = (self.step_deadline(), true);
                }
                Err(_) if has_begun && self.is_up(node).await => {
                    return Err(Error::unavailable("the drain was cancelled, and the node is not draining any more"));
                }
                Err(error) if Instant::now() + 2 * DRAIN_POLL_PERIOD >= deadline => return Err(error),
                Err(_) => {}
            }
            sleep(DRAIN_POLL_PERIOD).await;
        }
    }

    async fn is_up(&self, node: NodeId) -> bool {
        let is_it = |member: &Member| member.id == node && member.state == MemberState::Up;
        self.view(self.step_deadline()).await.is_ok_and(|view| view.map.members.iter().any(is_it))
    }

    /// `None` once the node is drained.
    async fn drain_progress(&self, node: NodeId, deadline: Instant) -> Result<Option<DrainProgress>> {
        let view = self.view(deadline).await?;
        let index = view.map.index_of(node).filter(|&index| view.map.member(index).state == MemberState::Draining);
        let index = index.ok_or_else(|| {
            Error::unavailable(format!(
                "node {node} is not draining: it has stopped, the drain was cancelled, or the map cannot change; \
                 see `headrace status`"
            ))
        })?;
        let status = view.node(index).status(deadline).await?;
        let left = DrainProgress {
            partitions_left: Share::all(&view.map)[usize::from(index)].held,
            bytes_left: status.buckets.iter().map(|bucket| bucket.used_bytes).sum(),
        };
        let is_drained = status.member.is_some_and(|member| member.drained);
        Ok((!is_drained).then_some(left))
    }

    /// Lets a draining or drained node take partitions again.
    pub async fn cancel_drain(&self, node: NodeId) -> Result<()> {
        self.membership(|mut service| async move { service.cancel_drain(NodeRef { id: node.to_string() }).await }).await
    }

    /// Declares a node **powered off**, so that the cluster goes on without waiting for it. What only it held is lost.
    /// A node that is in fact running, cut off with a majority of the others, could serve stale data.
    pub async fn forget_node(&self, node: NodeId) -> Result<()> {
        self.membership(|mut service| async move { service.forget(NodeRef { id: node.to_string() }).await }).await
    }

    /// Puts the nodes' map, buckets and tokens back into an emptied etcd. Every member must answer, except those in
    /// `forget`, which are [forgotten](Self::forget_node).
    pub async fn refill_etcd(&self, forget: &[NodeId]) -> Result<()> {
        let request = &RefillRequest { forget: forget.iter().map(NodeId::to_string).collect() };
        self.membership(|mut service| async move { service.refill_etcd(request.clone()).await }).await
    }

    /// Changes how many nodes hold each object. It returns once the map says so, and the nodes then copy or drop the
    /// difference, as they do for a join.
    ///
    /// Fails with [`Kind::Full`](crate::Kind::Full) if the copies would not fit the nodes or a quota, or if the nodes
    /// are fewer than the replicas, unless `force` is set.
    pub async fn set_replicas(&self, replicas: u8, force: bool) -> Result<()> {
        let request = ReplicasRequest { replicas: replicas.into(), force };
        self.membership(|mut service| async move { service.set_replicas(request).await }).await
    }

    async fn membership<F>(&self, call: impl Fn(MembershipClient<Channel>) -> F) -> Result<()>
    where
        F: Future<Output = Result<tonic::Response<Empty>, tonic::Status>>,
    {
        let step = Step::start(self, self.step_deadline()).await?;
        step.ask_any(|channel| call(MembershipClient::new(channel))).await.map(drop)
    }
}
