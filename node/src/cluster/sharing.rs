//! How catalogs are changed, and how maps and catalogs pass between nodes without etcd.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use headrace_cluster::placement::voters;
use headrace_proto::{Error, Kind, NodeId, Result, grpc::peer_client::PeerClient};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{mpsc, oneshot},
    time::{sleep, timeout},
};

use super::{
    driver::Event,
    layout::{self, CATALOG, CATALOG_REVISION, CHARTER},
    links::parcel,
    membership::Membership,
};
use crate::catalog::Catalog;

pub const CALLS_IN_FLIGHT: usize = 64;
/// Requests with wrong tokens must not be able to flood etcd.
const REFRESH_PAUSE: Duration = Duration::from_millis(20);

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
            let theirs: State = layout::decode(&reply.into_inner().body)?;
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
        // etcd is usually about to deliver the same.
        sleep(REFRESH_PAUSE).await;
        if let Err(error) = self.sync_with(node, &self.state()).await {
            tracing::debug!(%node, %error, "could not get a newer map or catalog");
        }
    }

    /// Does not hold up the caller while the disk is slow or failing.
    pub fn adopt_catalog_soon(&self, catalog: Catalog) {
        let catalogs = self.catalogs.clone();
        tokio::spawn(async move {
            while catalogs.adopt(catalog.clone()).await.is_err() && catalogs.current().revision < catalog.revision {
                sleep(Duration::from_secs(1)).await;
            }
        });
    }

    /// Returns once the catalog is as new as etcd's was at this call, or at once while etcd is of no use.
    pub async fn refresh_catalog(&self) -> Result<()> {
        if self.etcd_problem.borrow().is_none() {
            let (done, refreshed) = oneshot::channel();
            let busy = || Error::unavailable("too many requests name buckets or tokens that it does not know");
            self.refreshes.try_send(done).map_err(|_| busy())?;
            let _ = refreshed.await;
        }
        Ok(())
    }

    pub async fn tend_catalog(self: Arc<Self>, mut refreshes: mpsc::Receiver<oneshot::Sender<()>>) {
        let refresh = async {
            let mut waiting = Vec::new();
            while refreshes.recv_many(&mut waiting, usize::MAX).await > 0 {
                if let Err(error) = self.fetch_newer_catalog().await {
                    tracing::debug!(%error, "could not refresh the catalog");
                }
                waiting.clear();
                sleep(REFRESH_PAUSE).await;
            }
        };
        let free = async {
            let mut revisions = self.catalogs.revision.subscribe();
            while revisions.changed().await.is_ok() {
                if let Err(error) = self.catalogs.free_removed_buckets().await {
                    tracing::warn!("could not free a removed bucket's space: {error}");
                }
            }
        };
        tokio::join!(refresh, free);
    }

    async fn fetch_newer_catalog(&self) -> Result<()> {
        if self.etcd.read_keys(&[CATALOG_REVISION]).await?.summary.catalog_revision > self.catalogs.current().revision {
            self.catalogs.adopt(self.read_catalog().await?).await?;
        }
        Ok(())
    }

    async fn read_catalog(&self) -> Result<Catalog> {
        let contents = self.etcd.read_keys(&[CHARTER, CATALOG]).await?;
        self.check_cluster(&contents.summary)?;
        Ok(contents.catalog.unwrap_or_default())
    }

    /// Changes the catalog in etcd. Returns it as it was and as it is.
    pub async fn commit_catalog(&self, change: impl Fn(&mut Catalog) -> Result<()>) -> Result<(Catalog, Catalog)> {
        loop {
            let old = self.read_catalog().await?;
            let new = old.changed(&change)?;
            let unchanged =
                [self.etcd.has_charter(&self.charter), self.etcd.has_number(CATALOG_REVISION, old.revision)];
            let unknown =
                |error| Error::new(Kind::Unconfirmed, format!("the change may or may not have been made: {error}"));
            if self.etcd.commit(unchanged, self.etcd.put_catalog(&new)).await.map_err(unknown)? {
                return Ok((old, new));
            }
        }
    }

    /// Returns once every node has `new`, or is fenced, or needs only to refresh when it meets what `new` has added.
    pub async fn spread_catalog(&self, old: &Catalog, new: Catalog) -> Result<()> {
        let only_adds = old.buckets().all(|bucket| new.bucket(bucket.bucket_id()) == Ok(bucket))
            && old.tokens().all(|token| new.token(&token.hash) == Some(token));
        let state = State { catalog: Some(new.encode()), ..self.state() };
        self.catalogs.adopt(new).await?;
        let map = self.map();
        let mut nodes: BTreeSet<_> = self.view.borrow().registered.keys().copied().collect();
        nodes.extend(map.members.iter().map(|member| member.id).filter(|_| !only_adds));
        nodes.remove(&self.id);
        let answers = self.sync_with_all(nodes.into_iter().collect(), &state).await;
        let silent: BTreeSet<_> =
            answers.into_iter().filter(|(_, answer)| answer.is_err()).map(|(node, _)| node).collect();
        if only_adds || silent.is_empty() {
            return Ok(());
        }
        // As with a map: once half of the voters have it, no majority confirms the old one.
        if 2 * voters(&map).filter(|voter| silent.contains(voter)).count() > voters(&map).count() {
            let message =
                "the change is stored, but most nodes do not answer and may not apply it yet; see `headrace status`";
            return Err(Error::new(Kind::Unconfirmed, message));
        }
        sleep(self.timing.fence_with_margin()).await;
        Ok(())
    }
}
