//! Builds a node from its settings, serves until a signal comes, and stops in order.

use std::{
    io::{self, Write},
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use headrace::{Client, Transport, peer::Peers};
use headrace_fabric::{HUGE_PAGE_BYTES, Region};
use headrace_proto::{
    ClusterId, NodeId,
    grpc::{Session, hash_secret},
    placement::{Member, MemberState},
};
use headrace_ring::Workers;
use headrace_store::{Drives, Identity, Store};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGINT, SIGTERM};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};

use crate::{
    access,
    cluster::{self, Applicant, Cluster},
    control, data,
    node::Node,
    origin::Origins,
    settings::Settings,
    status::Machine,
    sweeper::{self, HeadNews},
    telemetry::Telemetry,
    tls::Tls,
    topology,
};

/// How long requests in flight get to finish after a signal.
const FINISH_WITHIN: Duration = Duration::from_secs(10);

pub async fn run(settings: Settings) -> Result<()> {
    settings.check()?;
    raise_limits();
    // A container's first process would otherwise ignore these while it starts, and wait to be killed.
    let is_starting = Arc::new(AtomicBool::new(true));
    for number in [SIGTERM, SIGINT] {
        signal_hook::flag::register_conditional_shutdown(number, 128 + number, is_starting.clone())?;
    }
    // Whatever may refuse comes before the first write to a drive.
    let (control_listener, data_listener, metrics_listener) = listen(settings.listen).await?;
    let metrics = metrics_listener.local_addr()?;
    let telemetry = Telemetry::start(metrics_listener, !settings.no_metrics);
    let (data_listeners, session_offer) = data::Listeners::new(data_listener, !settings.no_local)?;
    let address = control_listener.local_addr()?;
    let (head_news, news_queue) = HeadNews::channel();
    let node = Arc::new(build(&settings, head_news, address, session_offer).await?);
    let _exporter = telemetry.observe(node.clone());
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    is_starting.store(false, Relaxed);

    let mut control = tokio::spawn(control::serve(node.clone(), control_listener));
    tokio::spawn(data::accept(node.clone(), data_listeners));
    tokio::spawn(cluster::move_data(node.clone()));
    tokio::spawn(sweeper::run(node.clone(), news_queue, settings.abandon_after));
    node.machine.warnings().for_each(|warning| tracing::warn!("{warning}"));
    let status = node.status(&access::Caller::Root);
    tracing::info!(node = %node.id, %address, %metrics, workers = status.workers, pages = status.pages, drives = status.drives.len(), "serving");
    // Nobody need be reading standard output.
    let _ = writeln!(io::stdout(), "listening on {address}");

    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        error = node.cluster.failed() => return Err(error.into()),
        ended = &mut control => return ended?.context("the control plane failed"),
    }
    tracing::info!("stopping");
    node.cluster.hand_over().await;
    node.stopping.cancel();
    let finished = async {
        while node.sessions.load(Relaxed) > 0 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let _ = tokio::time::timeout(FINISH_WITHIN, finished).await;
    node.store.close();
    Ok(())
}

async fn build(settings: &Settings, head_news: HeadNews, address: SocketAddr, session_offer: Session) -> Result<Node> {
    let token = access::root_token(settings.token.as_deref(), address)?;
    let tls = Tls::start(&settings.tls)?;
    let drives = settings.drives()?;
    let found = Store::peek_identity(&settings.data_dir, &drives)?;
    let applicant = Applicant::apply(&settings.cluster, found, &settings.name(), address).await?;
    let mut numa_nodes: Vec<_> = match &drives {
        Drives::Paths(paths) => paths.iter().filter_map(|path| topology::numa_node_of(path)).collect(),
        Drives::File { .. } => topology::numa_node_of(&settings.data_dir).into_iter().collect(),
    };
    let mut rdma = data::Rdma::open(&settings.rdma, settings.allows_plain())?;
    numa_nodes.extend(rdma.numa_nodes());
    numa_nodes.sort_unstable();
    numa_nodes.dedup();

    let arena = Region::arena(settings.memory.as_u64().next_multiple_of(HUGE_PAGE_BYTES as u64) as usize, &numa_nodes)
        .map_err(|error| anyhow!("cannot get {} of memory: {error}\n\nhint: lower --memory", settings.memory))?;
    let cores = topology::worker_cores(settings.workers, &numa_nodes);
    // Before the rings: if locked memory is enough for only one of the two, RDMA saves more.
    rdma.attach(&arena, &cores)?;
    let workers = Workers::start(&cores, arena.addresses())?;
    let machine = Machine::new(&arena, &workers, rdma.warning.take());
    let lone = || Identity { cluster: ClusterId::random(), node: NodeId::random() };
    let identity = applicant.as_ref().map_or_else(lone, Applicant::new_identity);
    let mut config = headrace_store::Config::new(&settings.data_dir, drives, identity);
    config.replicas = applicant.as_ref().map_or(1, Applicant::replicas);
    config.workers = workers.count();
    let store = Store::open(config, arena.registered().into())?;
    let peers = peers(address, &token, tls.as_ref())?;

    let id = store.identity().node;
    let member = Member {
        id,
        incarnation: 0,
        name: settings.name(),
        address: String::new(),
        zone: settings.zone.clone(),
        capacity_bytes: cluster::capacity_bytes(&store),
        state: MemberState::Up,
    };
    Ok(Node {
        id,
        cluster: Cluster::start(store.clone(), member, &peers, applicant).await?,
        origins: Origins::new(&settings.origins, &store),
        loan_limit: data::LoanLimit::of_pool(store.transfer_pool().capacity_bytes()),
        store,
        workers,
        runtime: tokio::runtime::Handle::current(),
        peers,
        head_news,
        root_token_hash: hash_secret(&token),
        tls,
        tickets: Default::default(),
        rdma,
        session_offer,
        sessions: 0.into(),
        machine,
        started: Instant::now(),
        stopping: Default::default(),
    })
}

fn peers(mut own_address: SocketAddr, token: &str, tls: Option<&Tls>) -> Result<Peers> {
    if own_address.ip().is_unspecified() {
        own_address.set_ip(if own_address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    let mut config = headrace::Config::default();
    config.endpoint = own_address.to_string();
    config.token = Some(token.into());
    // RDMA would make this node's memory remotely writable.
    config.transport = Transport::Tcp;
    tls.inspect(|tls| tls.secure(&mut config));
    Ok(Peers(Client::new(config)?))
}

/// The control, data and metrics ports.
async fn listen(address: SocketAddr) -> Result<(TcpListener, TcpListener, TcpListener)> {
    let bind = async |port, purpose| {
        let address = SocketAddr::new(address.ip(), port);
        TcpListener::bind(address).await.map_err(|error| {
            anyhow!(
                "cannot listen on {address} for {purpose}: {error}\n\nhint: stop what is using it, or give \
                 --listen an address of this machine whose port and the next two are free"
            )
        })
    };
    let (port, step) = (address.port(), u16::from(address.port() != 0));
    let last = port.checked_add(2 * step);
    let last = last.context("--listen needs a port below 65534, since data and metrics take the next two")?;
    Ok((
        bind(port, "the control plane").await?,
        bind(port + step, "the data plane").await?,
        bind(last, "metrics").await?,
    ))
}

/// Soft limits are often far below what the process may have.
fn raise_limits() {
    for resource in [Resource::Nofile, Resource::Memlock] {
        let maximum = getrlimit(resource).maximum;
        let _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    }
}
