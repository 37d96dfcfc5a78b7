//! The parts of a running node that both planes share.

use std::{sync::atomic::AtomicUsize, time::Instant};

use headrace::peer::Peers;
use headrace_proto::{Error, NodeId, Result, grpc::Session};
use headrace_ring::Workers;
use headrace_store::Store;
use tokio_util::sync::CancellationToken;

use crate::{
    cluster::Cluster,
    data::{LoanLimit, Rdma, Tickets},
    origin::Origins,
    status::Machine,
    sweeper::HeadNews,
    tls::Tls,
};

pub struct Node {
    pub id: NodeId,
    pub store: Store,
    pub cluster: Cluster,
    pub workers: Workers,
    /// Where workers send what needs Tokio.
    pub runtime: tokio::runtime::Handle,
    /// A client of the node's own cluster.
    pub peers: Peers,
    pub head_news: HeadNews,
    pub origins: Origins,
    pub root_token_hash: String,
    pub tls: Option<Tls>,
    pub tickets: Tickets,
    pub loan_limit: LoanLimit,
    pub rdma: Rdma,
    /// What every session tells its client, but for the node and the ticket.
    pub session_offer: Session,
    pub sessions: AtomicUsize,
    pub machine: Machine,
    pub started: Instant,
    pub stopping: CancellationToken,
}

impl Node {
    /// Ends once the node has been told to stop.
    pub async fn stopped(&self) {
        self.stopping.cancelled().await;
    }

    /// Runs `work` on Tokio from any thread. Dropping the future cancels it.
    pub async fn on_tokio<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let mut task = tokio::task::JoinSet::new();
        task.spawn_on(work, &self.runtime);
        task.join_next().await.and_then(|ended| ended.ok()).unwrap_or_else(|| Err(stopping()))
    }
}

/// Runs one of the store's blocking calls off Tokio's own threads.
pub async fn blocking<T: Send + 'static>(
    store: &Store,
    call: impl FnOnce(&Store) -> Result<T> + Send + 'static,
) -> Result<T> {
    let store = store.clone();
    tokio::task::spawn_blocking(move || call(&store)).await.map_err(|_| stopping())?
}

pub fn stopping() -> Error {
    Error::unavailable("the node is stopping")
}
