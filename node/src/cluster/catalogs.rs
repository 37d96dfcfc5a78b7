//! The catalog that is in force on this node, and its copy on disk.

use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};
use headrace_proto::{
    BucketId, Result,
    placement::{Map, MemberState},
};
use headrace_store::Store;
use tokio::sync::{Mutex, watch};

use crate::{catalog::Catalog, node::blocking};

const RECORD: &str = "catalog";

pub struct Catalogs {
    store: Store,
    current: ArcSwap<Catalog>,
    /// Of the catalog that is both on disk and in force.
    pub revision: watch::Sender<u64>,
    /// This node's part of the cluster's capacity.
    share: parking_lot::Mutex<f64>,
    adopting: Mutex<()>,
    freeing: Mutex<()>,
}

impl Catalogs {
    pub fn saved(store: &Store) -> Result<Catalog> {
        Ok(store.get_record(RECORD)?.map(|bytes| Catalog::decode(&bytes)).transpose()?.unwrap_or_default())
    }

    pub async fn start(store: Store, catalog: Catalog) -> Result<Arc<Self>> {
        let catalogs = Self {
            store,
            current: ArcSwap::default(),
            revision: watch::Sender::default(),
            share: 1.0.into(),
            adopting: Mutex::default(),
            freeing: Mutex::default(),
        };
        catalogs.replace(catalog).await?;
        catalogs.free_removed_buckets().await?;
        Ok(Arc::new(catalogs))
    }

    pub fn current(&self) -> Guard<Arc<Catalog>> {
        self.current.load()
    }

    /// Takes `catalog` if it is newer than the one in force.
    pub async fn adopt(&self, catalog: Catalog) -> Result<()> {
        let _in_order = self.adopting.lock().await;
        if catalog.revision > self.current().revision { self.replace(catalog).await } else { Ok(()) }
    }

    async fn replace(&self, catalog: Catalog) -> Result<()> {
        self.store.put_record(RECORD, catalog.encode()).await?;
        let (share, revision) = (self.share.lock(), catalog.revision);
        catalog.set_limits(&self.store, *share);
        self.current.store(Arc::new(catalog));
        self.revision.send_replace(revision);
        Ok(())
    }

    /// Gives this node its part of each quota under `map`.
    pub fn follow_map(&self, map: &Map) {
        let me = self.store.identity().node;
        let Some(mine) = map.index_of(me).map(|index| map.member(index).capacity_bytes) else { return };
        let sharers = map.members.iter().filter(|member| member.id == me || member.state != MemberState::Draining);
        let mut share = self.share.lock();
        *share = mine as f64 / sharers.map(|member| member.capacity_bytes as f64).sum::<f64>().max(1.0);
        self.current().set_limits(&self.store, *share);
    }

    pub async fn free_removed_buckets(&self) -> Result<()> {
        let _one_at_a_time = self.freeing.lock().await;
        // In this order, since nothing is stored in a bucket before a catalog with that bucket is in force.
        for id in self.store.usage().into_keys() {
            if self.current().bucket(id).is_err() {
                blocking(&self.store, move |store| store.remove_bucket(id)).await?;
            }
        }
        Ok(())
    }

    /// Whether a bucket's heads cannot go stale, and so move like chunks.
    pub fn is_unordered(&self, bucket: BucketId) -> bool {
        self.current().bucket(bucket).is_ok_and(|bucket| !bucket.is_ordered())
    }
}
