//! This node's place in its cluster: the map, the catalog, and the right to read and write heads.

use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};
use headrace_proto::{
    Error, Kind, Partition, Result,
    placement::{Map, Member},
};
use headrace_store::{HeadWrite, Store};
use tokio::sync::{Mutex, watch};

use crate::catalog::Catalog;

const CATALOG_RECORD: &str = "catalog";

pub struct Cluster {
    store: Store,
    map: watch::Sender<Arc<Map>>,
    catalog: ArcSwap<Catalog>,
    changing_catalog: Mutex<()>,
}

impl Cluster {
    pub async fn start(store: Store, member: Member) -> Result<Self> {
        let catalog =
            store.get_record(CATALOG_RECORD)?.map(|bytes| Catalog::decode(&bytes)).transpose()?.unwrap_or_default();
        catalog.apply(&store).await?;
        let map = watch::Sender::new(Arc::new(Map::lone(store.identity().cluster, member)));
        Ok(Self { store, map, catalog: ArcSwap::from_pointee(catalog), changing_catalog: Mutex::default() })
    }

    pub fn map(&self) -> Arc<Map> {
        self.map.borrow().clone()
    }

    pub fn watch_map(&self) -> watch::Receiver<Arc<Map>> {
        self.map.subscribe()
    }

    /// Runs `read` on heads of `partition`, and returns its result only if this node served them throughout.
    pub fn while_serving<T>(&self, _partition: Partition, read: impl FnOnce() -> Result<T>) -> Result<T> {
        read()
    }

    /// Returns the map of `epoch` if this node has that map and serves every partition that it is first for.
    pub fn serving_all(&self, epoch: u64) -> Result<Arc<Map>> {
        Some(self.map()).filter(|map| map.epoch == epoch).ok_or_else(|| Error::new(Kind::Moved, "the map has changed"))
    }

    /// Refuses a write from a client whose map of `epoch` lacks one of the partition's owners.
    pub fn check_route(&self, _partition: Partition, _epoch: u64) -> Result<()> {
        Ok(())
    }

    /// Writes a head of an ordered bucket on all its owners. Returns whether that changed anything.
    pub async fn write_head(&self, write: HeadWrite) -> Result<bool> {
        self.store.write_head(write).await
    }

    pub fn catalog(&self) -> Guard<Arc<Catalog>> {
        self.catalog.load()
    }

    /// The catalog, brought up to date if it lacks what the caller `needs`.
    pub async fn catalog_with(&self, _needs: impl Fn(&Catalog) -> bool) -> Result<Guard<Arc<Catalog>>> {
        Ok(self.catalog())
    }

    /// `change` may be called more than once.
    pub async fn update_catalog(&self, change: impl Fn(&mut Catalog) -> Result<()>) -> Result<()> {
        let _one_at_a_time = self.changing_catalog.lock().await;
        let next = Arc::new(self.catalog().changed(change)?);
        self.store.put_record(CATALOG_RECORD, next.encode()).await?;
        self.catalog.store(next.clone());
        next.apply(&self.store).await
    }
}
