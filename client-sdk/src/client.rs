//! The handle to a cluster, and what all its calls share.

use std::{collections::HashMap, sync::Arc};

use arc_swap::ArcSwapOption;
use headrace_fabric::{Buffer, HUGE_PAGE_BYTES, Pages, Region};
use headrace_proto::{
    Error, Kind, Result,
    grpc::{BucketInfo, NicStatus},
};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    Bucket, Config, Transport,
    buffers::FreshMemory,
    config::Address,
    control::{Channel, Credentials, after},
    dial::Dialler,
    link::rdma::Adapters,
    pinned::PinnedRing,
    view::{View, Views},
    workers::Workers,
};

/// How many buckets' ids a client remembers by name. Beyond that it forgets them all and asks again.
const MAX_KNOWN_BUCKETS: usize = 4096;

/// A handle to a cluster. Clones share their connections, which are made on first use and belong to the Tokio
/// runtime of that call. A forked child makes a client of its own.
#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    shared: Arc<Shared>,
    views: Views,
    buckets: Mutex<HashMap<String, Arc<Named>>>,
}

/// What connections need. It does not keep the client alive.
pub(crate) struct Shared {
    pub config: Config,
    pub seeds: Vec<Address>,
    credentials: Credentials,
    pub dialler: Dialler,
    pub fresh: FreshMemory,
    pub pinned: PinnedRing,
    pub rdma: Adapters,
    pub workers: Workers,
}

impl Shared {
    pub fn channel(&self, address: &Address) -> Channel {
        self.credentials.channel(&self.dialler, address)
    }
}

/// A bucket's name, and what it meant when last asked.
pub(crate) struct Named {
    pub name: String,
    pub info: ArcSwapOption<BucketInfo>,
}

impl Client {
    /// Checks the settings. Nothing is contacted until the first call.
    pub fn new(mut config: Config) -> Result<Self> {
        if config.flows == 0 || config.timeout.is_zero() {
            return Err(Error::invalid("the timeout and the number of flows must both be above zero"));
        }
        if let Some(path) = &mut config.tls_ca {
            // It is read again for each connection, by when the process may be in another folder.
            *path = std::path::absolute(&path)
                .map_err(|error| Error::invalid(format!("cannot read certificates from {path:?}: {error}")))?;
        }
        let seeds = config.seeds()?;
        let credentials = Credentials::new(config.find_token(&seeds))?;
        let dialler = Dialler::new(&config, &seeds)?;
        let shared = Arc::new(Shared {
            config,
            seeds,
            credentials,
            dialler,
            fresh: FreshMemory::default(),
            pinned: PinnedRing::default(),
            rdma: Adapters::default(),
            workers: Workers::default(),
        });
        Ok(Self(Arc::new(Inner { shared, views: Views::default(), buckets: Mutex::default() })))
    }

    /// A client with [`Config::from_env`].
    pub fn from_env() -> Result<Self> {
        Self::new(Config::from_env()?)
    }

    pub fn config(&self) -> &Config {
        &self.0.shared.config
    }

    /// A handle to a bucket. Its calls fail with [`Kind::NoSuchBucket`] while there is none of that name.
    pub fn bucket(&self, name: &str) -> Bucket {
        let mut buckets = self.0.buckets.lock();
        if buckets.len() >= MAX_KNOWN_BUCKETS {
            buckets.clear();
        }
        let unknown = || Arc::new(Named { name: name.into(), info: Default::default() });
        Bucket::new(self.clone(), buckets.entry(name.into()).or_insert_with(unknown).clone())
    }

    /// Zeroed memory on huge pages that NICs, and nodes on this host, write to directly. Allocate once, and
    /// [split](Buffer::split_to) it as needed.
    ///
    /// A forked child may read into it without disturbing anyone, but what the parent had in it is no snapshot.
    pub fn allocate(&self, len: usize) -> Result<Buffer> {
        let region = match self.config().transport {
            Transport::Local => Region::shared(len).ok(),
            // Where shared memory gets only small pages, it would slow the other transports.
            Transport::Auto => {
                Region::shared(len).ok().filter(|region| len < HUGE_PAGE_BYTES || region.pages() != Pages::Small)
            }
            _ => None,
        };
        let region =
            region.map_or_else(|| Region::anonymous(len).and_then(|region| region.populate().map(|()| region)), Ok);
        let region = region.map_err(|error| Error::new(Kind::Io, format!("cannot allocate {len} bytes: {error}")))?;
        Ok(self.register(region))
    }

    /// Lets NICs write directly to memory that the caller made: a `Vec<u8>`, or any [`Region`].
    pub fn register(&self, memory: impl Into<Region>) -> Buffer {
        let buffer = Buffer::from(memory.into().registered());
        self.shared().rdma.register(self.config(), buffer.region());
        buffer
    }

    /// What this client's own RDMA NICs have done for it. Empty until it has opened them.
    pub fn nics(&self) -> Vec<NicStatus> {
        self.shared().rdma.status()
    }

    pub(crate) fn shared(&self) -> &Shared {
        &self.0.shared
    }

    pub(crate) fn shared_handle(&self) -> &Arc<Shared> {
        &self.0.shared
    }

    pub(crate) fn views(&self) -> &Views {
        &self.0.views
    }

    pub(crate) async fn view(&self, deadline: Instant) -> Result<Arc<View>> {
        self.0.views.current(&self.0.shared, deadline).await
    }

    /// The deadline of a step that starts now.
    pub(crate) fn step_deadline(&self) -> Instant {
        after(self.config().timeout)
    }
}
