//! Follows the cluster's keys in etcd, and asks it again and again whether this node's map is current.

use std::{convert::Infallible, sync::Arc, time::Duration};

use etcd_client::EventType;
use headrace_proto::{Error, Result};
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::{
    driver::Event,
    gate,
    layout::{Contents, Summary},
    membership::Membership,
};

const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// A watch can hang on a member that is cut off. It is given up after this many reads in a row that it lagged behind.
const MAX_LAGS: u32 = 2;

impl Membership {
    pub async fn mirror_etcd(self: Arc<Self>) {
        loop {
            let Err(error) = self.follow_etcd().await;
            self.set_etcd_problem(Some(error));
            sleep(RETRY_PAUSE).await;
        }
    }

    pub async fn watch_etcd_space(self: Arc<Self>) {
        let mut was_full = false;
        loop {
            sleep(self.timing.lease).await;
            if self.etcd_problem.borrow().is_none() {
                // `mirror_etcd` reports an etcd that does not answer.
                let _ = self.etcd.look_at_space().await;
            }
            let space = self.etcd.check_space();
            match (std::mem::replace(&mut was_full, space.is_err()), space) {
                (false, Err(error)) => tracing::error!("the map stands still, so no node can fail over: {error}"),
                (true, Ok(())) => tracing::info!("etcd takes writes again"),
                _ => {}
            }
        }
    }

    async fn follow_etcd(&self) -> Result<Infallible> {
        loop {
            let asked_at = gate::now();
            let (mut contents, revision) = self.etcd.read_all().await?;
            self.publish(&mut contents).await;
            self.confirm(asked_at, contents.summary).await;
            self.watch_etcd(contents, revision).await?;
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Returns when the watch has lost track, as it does when etcd compacts or restarts.
    async fn watch_etcd(&self, mut contents: Contents, revision: i64) -> Result<()> {
        let mut changes = self.etcd.watch_after(revision).await?;
        let mut reads = interval(self.timing.confirm_period());
        reads.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut lags = 0;
        while lags < MAX_LAGS {
            tokio::select! {
                batch = changes.message() => {
                    let Some(batch) = batch.ok().flatten().filter(|batch| !batch.canceled()) else { break };
                    for change in batch.events() {
                        let is_deleted = change.event_type() == EventType::Delete;
                        change.kv().map_or(Ok(()), |pair| self.etcd.apply(&mut contents, pair, is_deleted))?;
                        lags = 0;
                    }
                    self.publish(&mut contents).await;
                }
                _ = reads.tick() => {
                    let asked_at = gate::now();
                    let summary = self.etcd.read_summary().await?;
                    self.confirm(asked_at, summary).await;
                    lags = if summary == contents.summary { 0 } else { lags + 1 };
                }
            }
        }
        Ok(())
    }

    async fn publish(&self, contents: &mut Contents) {
        let view = contents.view(self.charter.cluster);
        let (map, catalog) = (contents.map.take(), contents.catalog.take());
        if view.epoch > 0 {
            if let Some(map) = map {
                self.tell(Event::Map(map.into())).await;
            }
            if let Some(catalog) = catalog {
                self.adopt_catalog_soon(catalog);
            }
        }
        self.view.send_replace(view.clone());
        self.tell(Event::View(view)).await;
    }

    async fn confirm(&self, asked_at: Duration, summary: Summary) {
        let problem = self.check_cluster(&summary).err();
        if problem.is_none() {
            self.tell(Event::Confirmed { asked_at, epoch: summary.epoch, catalog: summary.catalog_revision }).await;
        } else if summary.catalog_revision > 0 && summary.cluster.is_some() && self.catalogs.current().revision == 0 {
            // Otherwise it would go on showing clients a cluster without their buckets.
            self.failure.send_replace(Some(Error::invalid(
                "etcd now holds another cluster, as it does after a refill, and this node's has never had a bucket\n\n\
                 hint: erase this node's data folder and drives, and start it again",
            )));
        }
        self.set_etcd_problem(problem);
    }

    /// Fails unless etcd holds this node's cluster.
    pub fn check_cluster(&self, summary: &Summary) -> Result<()> {
        let prefix = self.etcd.prefix();
        Err(Error::invalid(match summary.cluster {
            Some(cluster) if cluster == self.charter.cluster => return Ok(()),
            Some(other) if summary.catalog_revision == 0 => format!(
                "etcd holds another cluster, {other}, under {prefix:?}; it has no buckets, so `headrace etcd refill` replaces it"
            ),
            Some(other) => format!(
                "etcd holds another cluster, {other}, under {prefix:?}; stop its nodes, delete those keys, and run \
                 `headrace etcd refill`"
            ),
            None => format!("etcd holds nothing under {prefix:?}; if it was emptied, run `headrace etcd refill`"),
        }))
    }

    fn set_etcd_problem(&self, problem: Option<Error>) {
        let earlier = self.etcd_problem.send_replace(problem.clone());
        match (earlier, problem) {
            (Some(_), None) => tracing::info!("etcd is back"),
            (earlier, Some(error)) if earlier.as_ref().is_none_or(|earlier| earlier.kind() != error.kind()) => {
                tracing::warn!("the map stands still, and this node serves while most nodes confirm it: {error}");
            }
            _ => {}
        }
    }
}
