//! A client's NICs, and the bounce pool that is registered with all of them.

use std::sync::{Arc, Once, OnceLock};

use headrace_fabric::{
    Buffer, Pool, Region,
    verbs::{self, Nic, Options, PeerAccess},
};
use headrace_proto::{CHUNK_BYTES, Error, Result, grpc::NicStatus};

use super::framed::nic_status;
use crate::{Config, Transport};

/// The sizes to try for the bounce pool. The last holds one chunk, and fits the usual locked-memory limit of 8 MiB.
const BOUNCE_SIZES: [usize; 2] = [32 << 20, CHUNK_BYTES];
const BOUNCE_UNIT_BYTES: usize = 4096;

/// Opened on first use, once.
#[derive(Default)]
pub(crate) struct Adapters(OnceLock<Result<Arc<Opened>>>);

pub(super) struct Opened {
    pub nics: Vec<Arc<Nic>>,
    pub bounce: Pool,
    warned: Once,
}

impl Adapters {
    /// Whether this client has found that it can never use RDMA.
    pub fn is_ruled_out(&self) -> bool {
        self.0.get().is_some_and(Result::is_err)
    }

    /// Registers `region` with every NIC now, so that no call has to wait for that.
    pub fn register(&self, config: &Config, region: &Region) {
        if matches!(config.transport, Transport::Auto | Transport::Rdma)
            && let Ok(opened) = self.open(config)
        {
            opened.nics.iter().for_each(|nic| opened.register(nic, region));
        }
    }

    pub fn status(&self) -> Vec<NicStatus> {
        self.0.get().into_iter().flatten().flat_map(|opened| &opened.nics).map(|nic| nic_status(nic)).collect()
    }

    pub(super) fn open(&self, config: &Config) -> Result<Arc<Opened>> {
        let options = || Options {
            devices: config.rdma_devices.split(',').map(Into::into).collect(),
            gid_index: config.rdma_gid_index,
            traffic_class: config.rdma_traffic_class,
        };
        self.0.get_or_init(|| Opened::new(&options()).map(Arc::new)).clone()
    }
}

impl Opened {
    fn new(options: &Options) -> Result<Self> {
        let unusable = |error: verbs::Error| Error::invalid(error.to_string());
        let nics = Nic::open_all(options, PeerAccess::ReadWrite).map_err(unusable)?;
        let pool = |len| {
            let memory = Buffer::from(Region::anonymous(len)?);
            nics.iter().try_for_each(|nic| nic.register(memory.region())).map_err(unusable)?;
            Ok::<_, Error>(Pool::new(memory, BOUNCE_UNIT_BYTES))
        };
        let bounce = pool(BOUNCE_SIZES[0]).or_else(|error| {
            pool(BOUNCE_SIZES[1]).inspect(|_| tracing::warn!("RDMA moves only one chunk at a time, because {error}"))
        })?;
        Ok(Self { nics, bounce, warned: Once::new() })
    }

    /// Memory that cannot be registered still works, through the bounce pool.
    pub fn register(&self, nic: &Nic, region: &Region) {
        if let Err(error) = nic.register(region) {
            self.warned.call_once(|| tracing::warn!("RDMA transfers cost an extra copy, because {error}"));
        }
    }
}
