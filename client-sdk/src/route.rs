//! Steps of a call, and when they are tried again. The [`Locator`] says which nodes they ask.

use std::{sync::Arc, time::Duration};

use headrace_proto::{
    BucketId, Error, Kind, Partition, Result,
    frame::{Operation, Payload, Request},
    locator::STAND_INS,
};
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

    /// A few nodes at random, those that seem to be up first.
    pub fn any_order(&self) -> Vec<Arc<Node>> {
        let mut nodes = self.nodes.clone();
        fastrand::shuffle(&mut nodes);
        nodes.sort_by_cached_key(|node| node.is_down());
        nodes.truncate(1 + STAND_INS);
        nodes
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

    /// Whether the node has a newer map, by which other nodes may be the ones to ask.
    pub fn is_moved(&self) -> bool {
        self.error.kind() == Kind::Moved
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, hopeless: false }
    }
}

impl AsRef<Error> for Failure {
    fn as_ref(&self) -> &Error {
        &self.error
    }
}

pub(crate) type Locator = headrace_proto::locator::Locator<Failure>;
