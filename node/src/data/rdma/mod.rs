//! The node's RDMA NICs, and the sessions that clients open on them.
//!
//! The arena is registered for remote reads only, so no peer can write to it. A remote key opens all of it, so only a
//! caller that may read every bucket gets a queue pair that allows them.

mod link;

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use anyhow::bail;
use clap::{Args, builder::BoolishValueParser};
use headrace::peer::framed::{self, Framed, unavailable};
use headrace_fabric::{
    Region,
    verbs::{self, Gid, Nic, Options, Path, PeerAccess, QueuePair},
};
use headrace_proto::{
    Error, Result,
    connection::WINDOW,
    grpc::{ConnectRdmaRequest, EVERY_BUCKET, Finding, NicOffer, NicStatus, RdmaLink, Right},
};
use tokio::sync::mpsc;

use super::session::Seat;
use crate::{access::Caller, node::Node, topology};

#[derive(Args)]
#[command(next_help_heading = "RDMA")]
pub struct RdmaSettings {
    /// RDMA NICs to use, as `mlx5_0,mlx5_1:2`; the node does not start without them [default: all that work]
    #[arg(long, env = "HEADRACE_RDMA_DEVICES", value_name = "LIST", value_delimiter = ',')]
    rdma_devices: Vec<String>,

    /// Entry of each NIC's GID table [default: RoCE v2 on the address nearest to the one that the client dialled]
    #[arg(long, env = "HEADRACE_RDMA_GID_INDEX", value_name = "INDEX")]
    rdma_gid_index: Option<u8>,

    /// Traffic class on RoCE, which is four times the DSCP value; clients use it too
    #[arg(long, env = "HEADRACE_RDMA_TRAFFIC_CLASS", value_name = "0-255", default_value_t = 0)]
    rdma_traffic_class: u8,

    /// Offer no RDMA
    #[arg(long, env = "HEADRACE_NO_RDMA", value_parser = BoolishValueParser::new())]
    no_rdma: bool,
}

#[derive(Default)]
pub struct Rdma {
    ports: Vec<Port>,
    /// Why there are no ports.
    refusal: Option<String>,
    /// Set if the machine has NICs that the node cannot use.
    pub warning: Option<String>,
    is_required: bool,
}

struct Port {
    nic: Arc<Nic>,
    /// The workers on the NIC's NUMA node, or else all. They take its links in turn.
    workers: Vec<usize>,
    links: AtomicUsize,
}

/// A link lasts while both ends of this channel do. Its one message is the node's side of the connection.
type Lifeline = mpsc::Sender<RdmaLink>;

impl Rdma {
    /// RDMA is not encrypted, so it needs `allows_plain`.
    pub fn open(settings: &RdmaSettings, allows_plain: bool) -> anyhow::Result<Self> {
        let is_required = settings.rdma_devices.iter().any(|name| !name.trim().is_empty());
        let refusing = |refusal: &str| Ok(Self { refusal: Some(refusal.into()), ..Self::default() });
        if settings.no_rdma {
            return refusing("it was started with --no-rdma");
        }
        if !allows_plain {
            return refusing("RDMA is not encrypted, so it needs --trusted-network");
        }
        let options = Options {
            devices: settings.rdma_devices.clone(),
            gid_index: settings.rdma_gid_index,
            traffic_class: Some(settings.rdma_traffic_class),
        };
        let mut rdma = Self { is_required, ..Self::default() };
        match Nic::open_all(&options, PeerAccess::Read) {
            Ok(nics) => rdma.ports.extend(nics.into_iter().map(|nic| Port { nic, workers: vec![], links: 0.into() })),
            Err(error) => rdma.give_up(error)?,
        }
        Ok(rdma)
    }

    pub fn numa_nodes(&self) -> impl Iterator<Item = u32> {
        self.ports.iter().filter_map(|port| port.nic.numa_node())
    }

    /// Registers the arena with every NIC. `cores` are those of the workers.
    pub fn attach(&mut self, arena: &Region, cores: &[Option<usize>]) -> anyhow::Result<()> {
        let mut failure = None;
        self.ports.retain(|port| port.nic.register(arena).map_err(|error| failure = Some(error)).is_ok());
        for port in &mut self.ports {
            let is_near = |core: &Option<usize>| {
                core.zip(port.nic.numa_node()).is_some_and(|(core, node)| topology::is_on(core, node))
            };
            let any_is_near = cores.iter().any(is_near);
            port.workers = (0..cores.len()).filter(|&worker| !any_is_near || is_near(&cores[worker])).collect();
            tracing::info!(nic = port.nic.name(), "serving RDMA");
        }
        failure.map_or(Ok(()), |error| self.give_up(error))
    }

    fn give_up(&mut self, error: verbs::Error) -> anyhow::Result<()> {
        if self.is_required {
            bail!("cannot use the NICs in --rdma-devices: {error}");
        }
        if !matches!(error, verbs::Error::NoDevice) {
            let cost =
                if self.ports.is_empty() { "clients get TCP and not RDMA" } else { "some RDMA NICs stay unused" };
            self.warning = Some(format!("{cost}, because {error}"));
        }
        self.refusal = self.ports.is_empty().then(|| error.to_string());
        Ok(())
    }

    pub fn diagnose(&self, dialled: IpAddr) -> Vec<Finding> {
        const CHECK: &str = "GID and MTU";
        let examine = |Port { nic, .. }: &Port| match nic.path(dialled) {
            Err(error) => Finding::problem(CHECK, format!("{error}; until then its clients get TCP")),
            Ok(Path { is_routable: false, gid, .. }) => Finding::problem(
                CHECK,
                format!(
                    "{} has only RoCE v1 ({gid}), which no router forwards; give it an IP address and enable RoCE v2",
                    nic.name()
                ),
            ),
            Ok(Path { mtu_bytes: mtu_bytes @ ..4096, .. }) => Finding::problem(
                CHECK,
                format!(
                    "{} sends packets of {mtu_bytes} bytes, whose headers cost up to 7% of the link; set the MTU of its interface and switches to 4200 or more",
                    nic.name()
                ),
            ),
            Ok(Path { gid, mtu_bytes, .. }) => {
                Finding::fine(CHECK, format!("{} is at {gid}, with an MTU of {mtu_bytes}", nic.name()))
            }
        };
        let unused = self.refusal.iter().filter(|_| self.ports.is_empty());
        self.ports
            .iter()
            .map(examine)
            .chain(unused.map(|why| Finding::fine(CHECK, format!("no RDMA NIC is in use: {why}"))))
            .collect()
    }

    pub fn status(&self) -> Vec<NicStatus> {
        self.ports.iter().map(|port| framed::nic_status(&port.nic)).collect()
    }
}

impl Node {
    /// `dialled` is the address at which the client reached the control plane.
    pub fn offer_nics(&self, dialled: IpAddr) -> NicOffer {
        let mut offer =
            NicOffer { node: self.id.to_string(), refusal: self.rdma.refusal.clone(), ..NicOffer::default() };
        for port in &self.rdma.ports {
            match port.nic.gid(dialled) {
                Ok(gid) => offer.gids.push(gid.to_string()),
                Err(error) => offer.fault = Some(error.to_string()),
            }
        }
        offer
    }

    /// Connects a queue pair and hands it to a worker. This blocks for up to a second.
    pub fn connect_rdma(
        self: &Arc<Self>,
        caller: Caller,
        request: &ConnectRdmaRequest,
    ) -> Result<mpsc::Receiver<RdmaLink>> {
        let seat = Seat::take(self.clone())?;
        let peer = framed::decode_endpoint(&request.endpoint)?;
        let gid: Gid = request.gid.parse().map_err(|_| Error::invalid(format!("{:?} is not a GID", request.gid)))?;
        let port = self.rdma.ports.iter().find(|port| port.nic.gid(gid.into()).is_ok_and(|own| own == gid));
        let port = port.ok_or_else(|| Error::unavailable(format!("no NIC of the node is up at {gid}")))?;

        let may_pull = caller.may(&self.cluster.catalog(), EVERY_BUCKET, Right::Read);
        let access = if may_pull { PeerAccess::Read } else { PeerAccess::None };
        let mut queue_pair = QueuePair::new(&port.nic, gid.into(), access).map_err(unavailable)?;
        queue_pair.connect(&peer).map_err(unavailable)?;
        queue_pair.spare_events();

        let (lifeline, stream): (Lifeline, _) = mpsc::channel(1);
        let endpoint = framed::encode_endpoint(&queue_pair.endpoint());
        lifeline.try_send(RdmaLink { endpoint, window: WINDOW as u32, may_pull }).expect("the channel is new");
        let worker = port.workers[port.links.fetch_add(1, Relaxed) % port.workers.len()];
        self.workers.spawn_on(worker, move || link::serve(seat, caller, may_pull, Framed::new(queue_pair), lifeline));
        Ok(stream)
    }
}
