//! Read-through: buckets that fill themselves from an origin.
//!
//! `source` talks to one origin, on Tokio. `heads` decides when an object is checked against it, `fill` fetches each
//! chunk once, and `read_ahead` picks chunks to fetch before they are asked for.

mod address;
mod cloud;
mod files;
mod fill;
mod heads;
mod list;
mod read_ahead;
mod source;
mod threads;

use std::{
    collections::HashMap,
    num::NonZeroU16,
    path::PathBuf,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use clap::Args;
use headrace_proto::{BucketId, CHUNK_BYTES, Error, Kind, Partition, Result, grpc::BucketInfo};
use headrace_store::Store;
use parking_lot::Mutex;
use tokio::sync::{MutexGuard, OnceCell, Semaphore};

pub use self::heads::expiry;
use self::{address::Address, fill::Flights, read_ahead::Sizes, source::Source};
use crate::node::Node;

/// How many keys can have their heads changed at once.
const HEAD_TURNS: usize = 4096;
/// How many chunks are copied from other nodes at once. Each is on the heap meanwhile.
const COPIES: usize = 4;

#[derive(Args, Clone)]
#[command(next_help_heading = "Origins")]
pub struct OriginSettings {
    /// A folder under which file:// origins may lie; may be repeated. Without one they are refused
    #[arg(long = "origin-root", env = "HEADRACE_ORIGIN_ROOT", value_name = "DIR", value_delimiter = ',', value_parser = files::root)]
    roots: Vec<PathBuf>,

    /// The most fetches, and the most checks, that this node has under way at one bucket's origin
    #[arg(long = "origin-requests", env = "HEADRACE_ORIGIN_REQUESTS", value_name = "COUNT", default_value = "64")]
    requests: NonZeroU16,

    /// How long an origin may send nothing before the request is made again
    #[arg(long = "origin-stall", env = "HEADRACE_ORIGIN_STALL", value_name = "DURATION", default_value = "5s",
          value_parser = headrace::parse_duration)]
    stall: std::time::Duration,
}

/// What all read-through buckets on this node share.
pub struct Origins {
    settings: OriginSettings,
    sources: Mutex<HashMap<BucketId, Arc<OnceCell<Arc<Source>>>>>,
    flights: Flights,
    sizes: Sizes,
    /// Fills take at most half of the transfer pool, so that hits go on beside a slow origin.
    memory: Arc<Semaphore>,
    head_turns: Box<[tokio::sync::Mutex<()>]>,
    pub copies: Semaphore,
    pub fetches: AtomicU64,
    pub fetched_bytes: AtomicU64,
}

impl Origins {
    pub fn new(settings: &OriginSettings, store: &Store) -> Self {
        // It fails only if another part of the node has installed the same provider.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        Self {
            settings: settings.clone(),
            sources: Mutex::default(),
            flights: Flights::default(),
            sizes: Sizes::default(),
            memory: Semaphore::new(memory_bytes(store, 4)).into(),
            head_turns: (0..HEAD_TURNS).map(|_| Default::default()).collect(),
            copies: Semaphore::new(COPIES),
            fetches: AtomicU64::default(),
            fetched_bytes: AtomicU64::default(),
        }
    }

    /// Checks that a new bucket's origin can be read, and spells its URL in the usual way.
    pub async fn admit(&self, bucket: &mut BucketInfo) -> Result<()> {
        let address = Address::of(bucket)?;
        (bucket.origin, bucket.origin_endpoint) = (Some(address.url.to_string()), address.endpoint.clone());
        Source::probe(address, &self.settings).await
    }

    fn opened(&self, bucket: BucketId) -> Option<Arc<Source>> {
        self.sources.lock().get(&bucket)?.get().cloned()
    }

    /// Keeps a check and a pin of one key from undoing each other, since each rewrites the whole head.
    pub async fn head_turn(&self, bucket: &BucketInfo, key: &str) -> MutexGuard<'_, ()> {
        self.head_turns[Partition::of_key(bucket.bucket_id(), key).index() % HEAD_TURNS].lock().await
    }
}

impl Node {
    /// Made on first use, because another node may have admitted the bucket.
    async fn source(&self, bucket: &BucketInfo) -> Result<Arc<Source>> {
        if let Some(source) = self.origins.opened(bucket.bucket_id()) {
            return Ok(source);
        }
        let cell = {
            let (catalog, mut sources) = (self.cluster.catalog(), self.origins.sources.lock());
            sources.retain(|&id, _| catalog.bucket(id).is_ok());
            sources.entry(bucket.bucket_id()).or_default().clone()
        };
        let (address, settings, bytes) =
            (Address::of(bucket)?, self.origins.settings.clone(), memory_bytes(&self.store, 3));
        let open = || self.on_tokio(async move { Source::open(address, &settings, bytes).await.map(Arc::new) });
        cell.get_or_try_init(open).await.cloned()
    }
}

/// So many eighths of the transfer pool, but room for a chunk.
fn memory_bytes(store: &Store, eighths: usize) -> usize {
    (store.transfer_pool().capacity_bytes() / 8 * eighths).max(CHUNK_BYTES)
}

pub fn too_slow() -> Error {
    Error::new(
        Kind::Origin,
        "the origin did not deliver in time; it is down, slow or throttling, so check it or allow a longer timeout",
    )
}

async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(limit, work).await.unwrap_or_else(|_| Err(too_slow()))
}
