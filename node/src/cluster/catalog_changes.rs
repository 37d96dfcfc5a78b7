//! How a member changes the catalog in etcd, and learns of the changes that others make.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use headrace_cluster::placement::voters;
use headrace_proto::{Error, Kind, Result};
use tokio::{
    sync::{mpsc, oneshot},
    time::sleep,
};

use super::{
    layout::{CATALOG, CATALOG_REVISION, CHARTER},
    membership::Membership,
    sharing::State,
};
use crate::catalog::Catalog;

/// Requests with wrong tokens must not be able to flood etcd.
const REFRESH_PAUSE: Duration = Duration::from_millis(20);

impl Membership {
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
        let mut waiting = Vec::new();
        while refreshes.recv_many(&mut waiting, usize::MAX).await > 0 {
            if let Err(error) = self.fetch_newer_catalog().await {
                tracing::debug!(%error, "could not refresh the catalog");
            }
            waiting.clear();
            sleep(REFRESH_PAUSE).await;
        }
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
