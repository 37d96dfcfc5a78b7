//! How maps and catalogs pass between nodes without etcd.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use headrace_proto::{Error, NodeId, Result, grpc::peer_client::PeerClient};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::{
    driver::Event,
    layout,
    links::{parcel, read_body},
    membership::Membership,
};
use crate::catalog::Catalog;

pub const CALLS_IN_FLIGHT: usize = 64;
/// etcd is usually about to deliver what another node has just shown.
const ETCD_HEAD_START: Duration = Duration::from_millis(20);

/// One side of a `Sync` call.
#[derive(Default, Serialize, Deserialize)]
pub struct State {
    /// What the sender has.
    pub epoch: u64,
    pub catalog_revision: u64,
    /// What the receiver may lack, encoded.
    pub map: Option<Vec<u8>>,
    pub catalog: Option<Vec<u8>>,
    /// Whether the sender may yet be handed a map by etcd.
    pub follows_etcd: bool,
}

impl Membership {
    /// This node's state, with nothing attached.
    pub fn state(&self) -> State {
        State {
            epoch: self.map().epoch,
            catalog_revision: self.catalogs.current().revision,
            follows_etcd: self.etcd_problem.borrow().is_none(),
            ..State::default()
        }
    }

    /// Answers `Sync`.
    pub async fn answer_sync(&self, theirs: State) -> Result<State> {
        let (epoch, catalog_revision) = (theirs.epoch, theirs.catalog_revision);
        self.adopt_state(theirs).await?;
        let (state, map, catalog) = (self.state(), self.map(), self.catalogs.current());
        Ok(State {
            map: (map.epoch > epoch).then(|| map.encode()),
            catalog: (catalog.revision > catalog_revision).then(|| catalog.encode()),
            ..state
        })
    }

    /// Returns once what is attached, or something newer, is on disk.
    async fn adopt_state(&self, state: State) -> Result<()> {
        if let Some(catalog) = state.catalog {
            self.catalogs.adopt(Catalog::decode(&catalog)?).await?;
        }
        let map = state.map.as_deref().map(layout::decode_map).transpose()?;
        if let Some(map) = map.filter(|map| map.cluster == self.charter.cluster) {
            let epoch = map.epoch;
            self.tell(Event::Map(map.into())).await;
            drop(self.progress.subscribe().wait_for(|progress| progress.stored_epoch >= epoch).await);
        }
        Ok(())
    }

    /// Gives `node` what is attached to `mine`, and adopts whatever it has that is newer. Returns its `follows_etcd`.
    pub async fn sync_with(&self, node: NodeId, mine: &State) -> Result<bool> {
        let exchange = async {
            let reply = PeerClient::new(self.channel_to(node)?).sync(parcel(node, mine)).await?;
            let theirs: State = read_body(&reply.into_inner().body)?;
            let follows_etcd = theirs.follows_etcd;
            self.adopt_state(theirs).await.map(|()| follows_etcd)
        };
        timeout(self.timing.fence, exchange).await.unwrap_or_else(|_| Err(Error::unavailable("it does not answer")))
    }

    pub async fn sync_with_all(&self, nodes: Vec<NodeId>, mine: &State) -> Vec<(NodeId, Result<bool>)> {
        let calls = stream::iter(nodes).map(|node| async move { (node, self.sync_with(node, mine).await) });
        calls.buffer_unordered(CALLS_IN_FLIGHT).collect().await
    }

    pub async fn catch_up_from(self: Arc<Self>, node: NodeId) {
        sleep(ETCD_HEAD_START).await;
        if let Err(error) = self.sync_with(node, &self.state()).await {
            tracing::debug!(%node, %error, "could not get a newer map or catalog");
        }
    }
}
