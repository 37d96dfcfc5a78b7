//! Finds and opens RDMA devices.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use sideway::ibverbs::address::GidType;
use sideway::ibverbs::device::{DeviceInfo, DeviceList, TransportType};
use sideway::ibverbs::device_context::{DeviceAttr, DeviceContext, PortAttr, PortState};
use sideway::ibverbs::protection_domain::ProtectionDomain;

use super::fork::{self, ProcessBound};
use super::gid::{self, Entry, Gid};
use super::{Error, PeerAccess, memory};

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The devices to use, each as `mlx5_0` or with a port as `mlx5_0:1`. Empty means all.
    pub devices: Vec<String>,
    /// Overrides the choice of a GID by address.
    pub gid_index: Option<u8>,
    /// The IP header's traffic class byte on RoCE v2: four times the DSCP value. `None` follows the peer.
    pub traffic_class: Option<u8>,
}

/// Work requests that completed without error on one NIC, and the calls that posted them.
#[derive(Debug, Default)]
pub struct Counters {
    pub sends: AtomicU64,
    pub receives: AtomicU64,
    pub writes: AtomicU64,
    pub reads: AtomicU64,
    pub sent_bytes: AtomicU64,
    pub written_bytes: AtomicU64,
    pub read_bytes: AtomicU64,
    /// Posts to a send queue, each of any number of work requests.
    pub doorbells: AtomicU64,
    /// Work requests posted to a send queue, completed or not.
    pub posted: AtomicU64,
    /// Entries taken from completion queues.
    pub completions: AtomicU64,
    /// Events taken, each of which cost an interrupt and a system call.
    pub wakeups: AtomicU64,
}

/// One port of an RDMA device, with a protection domain of its own: its queue pairs reach only memory that was
/// registered with this very value.
pub struct Nic {
    name: String,
    numa_node: Option<u32>,
    gid_index: Option<u8>,
    counters: Counters,
    pub(super) access: PeerAccess,
    pub(super) port: u8,
    pub(super) traffic_class: Option<u8>,
    pub(super) limits: DeviceLimits,
    pub(super) registered: Arc<memory::Table>,
    pub(super) domain: ProcessBound<Arc<ProtectionDomain>>,
    pub(super) context: ProcessBound<Arc<DeviceContext>>,
}

pub struct Path {
    pub gid: Gid,
    pub is_routable: bool,
    pub mtu_bytes: u32,
}

#[derive(Clone, Copy)]
pub(super) struct DeviceLimits {
    /// READs in flight on one queue pair, in either direction.
    pub read_depth: u8,
    pub completion_vectors: u32,
}

impl Nic {
    /// Opens every port that `options` selects; at least one. Ports whose link is down are included, since it may
    /// come up later. `access` is the most that any peer can do to memory that is registered with them.
    pub fn open_all(options: &Options, access: PeerAccess) -> Result<Vec<Arc<Self>>, Error> {
        let list = DeviceList::new().map_err(|_| Error::NoDevice)?;
        let wanted: Vec<_> = options.devices.iter().map(|name| name.trim()).filter(|name| !name.is_empty()).collect();
        let (mut nics, mut found, mut failure) = (Vec::new(), Vec::new(), None);
        // Others (iWARP, AWS EFA) cannot connect reliable queue pairs from exchanged endpoints.
        for device in list.iter().filter(|device| matches!(device.transport_type(), TransportType::InfiniBand)) {
            fork::protect_registered_memory();
            let name = device.name();
            if wanted.is_empty() || wanted.iter().any(|wanted| wanted.split(':').next() == Some(&name)) {
                let opened = device.open().map_err(Error::verbs("open a context", &name));
                match opened.and_then(|context| Self::open_ports(&context, options, access)) {
                    Ok(ports) => nics.extend(ports),
                    // A container sees all of its host's devices, and may open only those that it was given.
                    Err(error) if wanted.is_empty() => failure = Some(error),
                    Err(error) => return Err(error),
                }
            }
            found.push(name);
        }
        if !found.is_empty()
            && let Some(unknown) = wanted.iter().find(|name| !nics.iter().any(|nic| nic.is_named(name)))
        {
            return Err(Error::UnknownDevice { wanted: unknown.to_string(), found: found.join(", ") });
        }
        nics.retain(|nic| wanted.is_empty() || wanted.iter().any(|name| nic.is_named(name)));
        if nics.is_empty() { Err(failure.unwrap_or(Error::NoDevice)) } else { Ok(nics) }
    }

    fn open_ports(
        context: &Arc<DeviceContext>,
        options: &Options,
        access: PeerAccess,
    ) -> Result<Vec<Arc<Self>>, Error> {
        let device = context.name();
        let attributes: DeviceAttr = context.query_device().map_err(Error::verbs("read the limits", &device))?;
        let limits = DeviceLimits {
            read_depth: attributes.max_qp_rd_atom().min(attributes.max_qp_init_rd_atom()).clamp(1, 16) as u8,
            // SAFETY: `context` keeps the struct alive, and the field is constant once the device is open.
            completion_vectors: unsafe { context.context().as_ref() }.num_comp_vectors.max(1) as u32,
        };
        // The kernel writes -1 where there is no NUMA, which does not parse.
        let numa_node = std::fs::read_to_string(format!("/sys/class/infiniband/{device}/device/numa_node"));
        let numa_node = numa_node.ok().and_then(|text| text.trim().parse().ok());
        let open = |port| {
            let domain = context.alloc_pd().map_err(Error::verbs("make a protection domain", &device))?;
            Ok(Arc::new(Self {
                name: format!("{device}:{port}"),
                numa_node,
                gid_index: options.gid_index,
                counters: Counters::default(),
                access,
                port,
                traffic_class: options.traffic_class,
                limits,
                registered: Arc::default(),
                domain: ProcessBound::new(domain),
                context: ProcessBound::new(context.clone()),
            }))
        };
        (1..=attributes.phys_port_cnt()).map(open).collect()
    }

    fn is_named(&self, name: &str) -> bool {
        self.name == name || self.name.split(':').next() == Some(name)
    }

    /// The device and port, such as `mlx5_0:1`.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn numa_node(&self) -> Option<u32> {
        self.numa_node
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    /// The address that a queue pair made now would use to reach `near`, an address of this host or of the peer.
    pub fn gid(&self, near: IpAddr) -> Result<Gid, Error> {
        Ok(self.route(near)?.1.gid)
    }

    /// What a queue pair made now would use to reach `near`.
    pub fn path(&self, near: IpAddr) -> Result<Path, Error> {
        let (port, entry) = self.route(near)?;
        Ok(Path {
            gid: entry.gid,
            is_routable: entry.kind != GidType::RoceV1,
            mtu_bytes: 128 << port.active_mtu() as u32,
        })
    }

    /// Asks the device each time, because links and GID tables change while a process runs.
    pub(super) fn route(&self, near: IpAddr) -> Result<(PortAttr, Entry), Error> {
        let port = self.context.query_port(self.port).map_err(Error::verbs("read the port's state", &self.name))?;
        if port.port_state() != PortState::Active {
            return Err(Error::LinkDown(self.name.clone()));
        }
        let entries = self.context.query_gid_table().map_err(Error::verbs("read the GID table", &self.name))?;
        let table: Vec<_> = entries
            .iter()
            .filter(|entry| entry.port_num() == u32::from(self.port))
            .filter_map(|entry| {
                Some(Entry {
                    index: entry.gid_index().try_into().ok()?,
                    gid: entry.gid().into(),
                    kind: entry.gid_type(),
                })
            })
            .filter(|entry| self.gid_index.is_none_or(|index| index == entry.index))
            .collect();
        match (gid::choose(&table, near), self.gid_index) {
            (Some(entry), _) => Ok((port, entry)),
            (None, Some(index)) => Err(Error::UnknownGidIndex { nic: self.name.clone(), index }),
            (None, None) => Err(Error::NoGid(self.name.clone())),
        }
    }
}
