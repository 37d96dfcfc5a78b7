//! What a node shows its operator: logs, metrics and probes. Spans are made where the work is.
//!
//! `counts` is all that requests pay for. `metrics` reads the rest from the node when someone asks, through
//! Prometheus's `endpoint` or through `otlp`.

pub mod counts;
mod endpoint;
mod family;
pub mod logs;
mod metrics;
mod otlp;
pub mod refusals;

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use headrace::telemetry::Exporter;
use parking_lot::Mutex;
use tokio::net::TcpListener;

use self::family::Family;
use crate::node::Node;

/// A reading is reused for this many times as long as it took, which bounds the CPU that scrapes can use.
const REUSE_FACTOR: u32 = 20;
const LONGEST_REUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Telemetry {
    /// Empty while the node starts, which may take a while with a large index.
    node: OnceLock<Arc<Node>>,
    has_caught_up: AtomicBool,
    latest: Mutex<Option<(Instant, Arc<Reading>)>>,
}

struct Reading {
    families: Vec<Family>,
    text: bytes::Bytes,
}

impl Telemetry {
    /// Answers probes from now on.
    pub fn start(listener: TcpListener, shows_metrics: bool) -> Arc<Self> {
        let telemetry = Arc::<Self>::default();
        tokio::spawn(endpoint::serve(telemetry.clone(), listener, shows_metrics));
        telemetry
    }

    /// Reports on `node` from now on, and exports over OTLP until the result is dropped.
    pub fn observe(self: &Arc<Self>, node: Arc<Node>) -> Option<Exporter> {
        let exporting = Exporter::for_node(self.node.get_or_init(|| node).id.to_string());
        // The variables may be meant for other programs, and are no reason not to serve.
        let (exporter, meter) = exporting.inspect_err(|error| tracing::warn!("{error}")).ok()?;
        meter.inspect(|meter| otlp::register(self, meter));
        Some(exporter)
    }

    /// Says why the node should get no new clients, if so.
    fn readiness(&self) -> Result<(), String> {
        let node = self.node.get().ok_or("starting")?;
        if node.stopping.is_cancelled() {
            return Err("stopping".into());
        }
        node.store.health().map_err(|error| error.to_string())?;
        // Only the first catch-up counts. After a loss every node copies at once, and they must all go on serving.
        if !self.has_caught_up.load(Relaxed) && node.cluster.status().is_some_and(|it| !it.caught_up || it.fenced) {
            return Err("catching up with the cluster".into());
        }
        self.has_caught_up.store(true, Relaxed);
        Ok(())
    }

    fn read(&self) -> Option<Arc<Reading>> {
        let (node, mut latest, started) = (self.node.get()?, self.latest.lock(), Instant::now());
        if latest.as_ref().is_none_or(|(good_until, _)| *good_until < started) {
            let families = metrics::collect(node, self.readiness().is_ok());
            let reading = Reading { text: family::to_text(&families).into(), families };
            *latest = Some((Instant::now() + LONGEST_REUSE.min(REUSE_FACTOR * started.elapsed()), Arc::new(reading)));
        }
        latest.as_ref().map(|(_, reading)| reading.clone())
    }
}
