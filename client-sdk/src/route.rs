//! Which nodes a request goes to, in what order, and when it is tried again.

use std::{sync::Arc, time::Duration};

use headrace_proto::{
    BucketId, Error, Kind, Partition, Result,
    frame::{Operation, Payload, Request},
    grpc::BucketInfo,
    placement::STAND_INS,
};
use smallvec::SmallVec;
use tokio::time::Instant;

use crate::{
    Client,
    control::{Channel, after},
    node::Node,
    view::View,
};

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// Whether another node, or the same one later, may do better. Such a request had no effect.
pub(crate) fn is_passing(error: &Error) -> bool {
    matches!(error.kind(), Kind::Unavailable | Kind::Moved)
}

impl View {
    pub fn request(&self, bucket: BucketId, key: &str, operation: Operation) -> Request {
        let (epoch, key) = (self.map.epoch, key.to_owned());
        Request { epoch, timeout_ms: 0, trace: None, bucket, key, operation, payload: Payload::Inline }
    }

    pub fn owners(&self, partition: Partition) -> impl ExactSizeIterator<Item = &Arc<Node>> {
        self.map.owners(partition).iter().map(|owner| self.node(owner.member))
    }

    pub fn stand_ins(&self, partition: Partition) -> impl Iterator<Item = &Arc<Node>> {
        self.map.stand_ins(partition).take(STAND_INS).map(|member| self.node(member))
    }

    /// A few nodes at random, those that seem to be up first.
    pub fn any_order(&self) -> Vec<Arc<Node>> {
        let mut nodes = self.nodes.clone();
        fastrand::shuffle(&mut nodes);
        nodes.sort_by_cached_key(|node| node.is_down());
        nodes.truncate(1 + STAND_INS);
        nodes
    }

    /// Every node that may hold a head in `partition`.
    pub fn head_holders(&self, bucket: &BucketInfo, partition: Partition) -> Vec<&Arc<Node>> {
        match bucket.is_ordered() {
            true => self.owners(partition).take(1).collect(),
            false => self.owners(partition).chain(self.stand_ins(partition)).collect(),
        }
    }
}

/// One step of a call: tries that share a deadline, each on the newest view.
pub(crate) struct Step<'a> {
    client: &'a Client,
    pub view: Arc<View>,
    pub deadline: Instant,
    pause: Duration,
}

impl<'a> Step<'a> {
    pub async fn start(client: &'a Client, deadline: Instant) -> Result<Self> {
        Ok(Self { client, view: client.view(deadline).await?, deadline, pause: FIRST_PAUSE })
    }

    /// Makes a gRPC call that any node can answer and that is safe to repeat.
    pub async fn ask_any<T, F>(mut self, call: impl Fn(Channel) -> F) -> Result<T>
    where
        F: Future<Output = Result<tonic::Response<T>, tonic::Status>>,
    {
        loop {
            let mut failures = Vec::new();
            for node in self.view.any_order() {
                match node.ask(self.deadline, &call).await {
                    Err(error) if is_passing(&error) || error.kind() == Kind::Untrusted => {
                        failures.push(Failure::at(&node, error));
                    }
                    result => return result,
                }
            }
            self.again(Failure::most_hopeful(failures).unwrap_or_else(Failure::no_owner)).await?;
        }
    }

    /// Waits until another try makes sense, or returns the error to give up with.
    pub async fn again(&mut self, failure: Failure) -> Result<()> {
        if !is_passing(&failure.error) {
            return Err(failure.error);
        }
        // Even a hopeless node may have been replaced in a map that is on its way.
        let until = after(self.pause.mul_f32(0.5 + fastrand::f32())).min(self.deadline);
        Box::pin(self.client.views().outdated(&self.view, until)).await;
        self.pause = LONGEST_PAUSE.min(2 * self.pause);
        let seen = std::mem::replace(&mut self.view, self.client.view(self.deadline).await?);
        if Instant::now() >= self.deadline || (failure.hopeless && Arc::ptr_eq(&seen, &self.view)) {
            return Err(Error::unavailable(failure.error.message()));
        }
        Ok(())
    }
}

/// Why a try failed.
#[derive(Clone)]
pub(crate) struct Failure {
    pub error: Error,
    hopeless: bool,
}

impl Failure {
    pub fn at(node: &Node, error: Error) -> Self {
        Self { error, hopeless: node.is_hopeless() }
    }

    pub fn no_owner() -> Self {
        Error::unavailable("no node owns this key yet; see `headrace status`").into()
    }

    /// The failure that is most worth another try.
    pub fn most_hopeful(failures: impl IntoIterator<Item = Self>) -> Option<Self> {
        failures.into_iter().min_by_key(|failure| failure.hopeless)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, hopeless: false }
    }
}

/// What a miss at one node proves.
#[derive(Clone, Copy, PartialEq)]
enum Miss {
    /// The node orders this head, or has asked the origin.
    Final,
    /// An immutable head: absent once a stand-in lacks it too. The caller can simply put it again.
    UntilStandIn,
    /// A chunk: gone only if every owner answered and no stand-in has it. See also [`Search::doubt`].
    Everywhere,
}

/// One pass over the nodes that may hold a head or a chunk.
pub(crate) struct Search {
    partition: Partition,
    miss: Miss,
    /// Members still to ask, last first.
    left: SmallVec<u16, 8>,
    stand_ins: StandIns,
    missed: bool,
    failure: Option<Failure>,
    /// Why stand-ins did not say whether they have a chunk.
    silences: Vec<Failure>,
}

#[derive(PartialEq)]
enum StandIns {
    Never,
    /// They are worked out only when needed, which is rare and takes longer.
    Later,
    /// Likewise, with all that may have stood in earlier.
    AllLater,
    Now,
}

impl Search {
    pub fn head(view: &View, bucket: &BucketInfo, partition: Partition) -> Self {
        let final_answer = bucket.is_ordered() || bucket.origin.is_some();
        let mut search = Self::new(view, partition, if final_answer { Miss::Final } else { Miss::UntilStandIn });
        if bucket.is_ordered() {
            search.left = search.left.last().copied().into_iter().collect();
            search.stand_ins = StandIns::Never;
        }
        search
    }

    /// Prefers a replica in the client's zone, then the least busy. A read-through chunk is always asked of the
    /// same node, so that the origin sends it once.
    pub fn chunk(view: &View, bucket: &BucketInfo, partition: Partition, zone: Option<&str>) -> Self {
        if bucket.origin.is_some() {
            return Self::new(view, partition, Miss::Final);
        }
        let mut search = Self::new(view, partition, Miss::Everywhere);
        search.left.sort_by_cached_key(|&member| {
            let (node, near) = (view.node(member), Some(&*view.map.members[usize::from(member)].zone) == zone);
            std::cmp::Reverse((node.is_down(), !near, node.load()))
        });
        search
    }

    /// Looks for a chunk wherever its writer may have left it.
    pub fn thorough(mut self) -> Self {
        if self.miss == Miss::Everywhere {
            self.stand_ins = StandIns::AllLater;
        }
        self
    }

    fn new(view: &View, partition: Partition, miss: Miss) -> Self {
        let left = view.map.owners(partition).iter().rev().map(|owner| owner.member).collect();
        Self { partition, miss, left, stand_ins: StandIns::Later, missed: false, failure: None, silences: Vec::new() }
    }

    /// The member to ask next.
    pub fn next(&mut self, view: &View) -> Option<u16> {
        if self.left.is_empty() {
            self.left = match self.stand_ins {
                StandIns::Never | StandIns::Now => return None,
                StandIns::Later => view.map.stand_ins(self.partition).take(STAND_INS).collect(),
                StandIns::AllLater => {
                    // A stand-in may hand the chunk over after the owners were asked, and before it is.
                    let owners = view.map.owners(self.partition).iter().filter(|_| self.failure.is_none());
                    view.map.past_stand_ins(self.partition).chain(owners.map(|owner| owner.member)).collect()
                }
            };
            self.stand_ins = StandIns::Now;
            self.left.reverse();
        }
        self.left.pop()
    }

    /// The node that was asked does not have it.
    pub fn missed(&mut self) {
        self.missed = true;
        if self.miss == Miss::Final || (self.miss == Miss::UntilStandIn && self.stand_ins == StandIns::Now) {
            self.stop();
        }
    }

    pub fn failed(&mut self, node: &Node, error: Error) {
        // Another replica may serve what one node's drive cannot.
        let local = is_passing(&error) || matches!(error.kind(), Kind::Internal | Kind::Corrupt | Kind::Untrusted);
        if !local {
            self.stop();
            self.missed = false;
        }
        if !local || self.stand_ins != StandIns::Now {
            self.failure = Some(Failure::at(node, error));
        } else if self.miss == Miss::Everywhere {
            self.silences.push(Failure::at(node, error));
        }
    }

    /// Why a chunk that was not found may still exist.
    pub fn doubt(&self, view: &View) -> Option<Failure> {
        self.silences.last().filter(|_| view.map.may_hide_chunk(self.silences.len())).cloned()
    }

    /// The outcome when no node had it: `Ok` for a miss.
    pub fn conclude(&mut self) -> Result<(), Failure> {
        match self.failure.take() {
            Some(failure) if !self.missed || self.miss == Miss::Everywhere => Err(failure),
            None if !self.missed => Err(Failure::no_owner()),
            _ => Ok(()),
        }
    }

    fn stop(&mut self) {
        self.left.clear();
        self.stand_ins = StandIns::Never;
    }
}
