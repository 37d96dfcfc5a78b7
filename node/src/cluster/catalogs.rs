//! The catalog that is in force on this node, and its copy on disk.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use arc_swap::{ArcSwap, Guard};
use headrace_cluster::shares;
use headrace_proto::{BucketId, Kind, Result, placement::Map};
use headrace_store::Store;
use tokio::sync::{Mutex, watch};

use crate::{
    catalog::Catalog,
    node::{blocking, stopping},
    telemetry::counts,
};

const RECORD: &str = "catalog";
const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub struct Catalogs {
    store: Store,
    current: ArcSwap<Catalog>,
    /// Of the catalog that is in force. On a member, that one is always on disk.
    pub revision: watch::Sender<u64>,
    /// This node's part of its cluster's writes. `None` on a lone node.
    share: parking_lot::Mutex<Option<f64>>,
    /// Whether the write of the catalog that is in force failed, so that the store has yet to repeat it.
    was_unconfirmed: AtomicBool,
    adopting: Arc<Mutex<()>>,
    freeing: Mutex<()>,
}

impl Catalogs {
    pub fn saved(store: &Store) -> Result<Catalog> {
        Ok(store.get_record(RECORD)?.map(|bytes| Catalog::decode(&bytes)).transpose()?.unwrap_or_default())
    }

    pub async fn start(store: Store, catalog: Catalog) -> Result<Arc<Self>> {
        let catalogs = Arc::new(Self {
            store,
            current: ArcSwap::default(),
            revision: watch::Sender::default(),
            share: None.into(),
            was_unconfirmed: false.into(),
            adopting: Arc::default(),
            freeing: Mutex::default(),
        });
        catalogs.replace(catalog).await?;
        catalogs.free_removed_buckets().await?;
        tokio::spawn(catalogs.clone().free_after(catalogs.revision.subscribe()));
        Ok(catalogs)
    }

    pub fn current(&self) -> Guard<Arc<Catalog>> {
        self.current.load()
    }

    /// [`Self::current`], unless a restart could still undo it.
    pub fn durable(&self) -> Result<Guard<Arc<Catalog>>> {
        let catalog = self.current();
        if self.was_unconfirmed.load(SeqCst) {
            self.store.health()?;
        }
        Ok(catalog)
    }

    /// Changes a lone node's catalog. Whatever reaches the disk comes into force now, or it would at the next restart.
    pub async fn change(self: &Arc<Self>, change: impl FnOnce(&mut Catalog) -> Result<()>) -> Result<()> {
        let in_order = self.adopting.clone().lock_owned().await;
        let (next, catalogs) = (self.durable()?.changed(change)?, self.clone());
        // A task, since the write goes on if the caller gives up.
        let save = tokio::spawn(async move {
            let _in_order = in_order;
            let saved = catalogs.store.put_record(RECORD, next.encode()).await;
            // The store repeats such a write before it serves again. After any other error it has done nothing.
            let is_unconfirmed = saved.as_ref().is_err_and(|error| error.kind() == Kind::Unconfirmed);
            if saved.is_ok() || is_unconfirmed {
                catalogs.was_unconfirmed.store(is_unconfirmed, SeqCst);
                catalogs.put_in_force(next);
            }
            saved
        });
        save.await.map_err(|_| stopping())?
    }

    /// Takes `catalog` if it is newer than the one in force.
    pub async fn adopt(&self, catalog: Catalog) -> Result<()> {
        let _in_order = self.adopting.lock().await;
        if catalog.revision > self.current().revision { self.replace(catalog).await } else { Ok(()) }
    }

    async fn replace(&self, catalog: Catalog) -> Result<()> {
        self.store.put_record(RECORD, catalog.encode()).await?;
        self.put_in_force(catalog);
        Ok(())
    }

    fn put_in_force(&self, catalog: Catalog) {
        let (share, revision) = (self.share.lock(), catalog.revision);
        catalog.set_limits(&self.store, *share);
        self.current.store(Arc::new(catalog));
        self.revision.send_replace(revision);
    }

    /// A share sets the size of a bucket's segments. It takes nothing away, since the engine gives the limits.
    pub fn follow_map(&self, map: &Map) {
        let me = map.index_of(self.store.identity().node);
        let mut share = self.share.lock();
        *share = Some(me.map_or(0.0, |me| shares(map)[usize::from(me)]));
        self.current().set_limits(&self.store, *share);
    }

    async fn free_after(self: Arc<Self>, mut revisions: watch::Receiver<u64>) {
        while revisions.changed().await.is_ok() {
            counts::keep_buckets(|id| self.current().bucket(id).is_ok());
            // The store says why it fails, and resumes when it can.
            while self.free_removed_buckets().await.is_err() {
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        }
    }

    pub async fn free_removed_buckets(&self) -> Result<()> {
        let _one_at_a_time = self.freeing.lock().await;
        // No data goes before its bucket's removal is on disk.
        self.store.health()?;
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
        self.current().bucket(bucket).is_ok_and(|bucket| !bucket.policy().is_ordered())
    }
}
