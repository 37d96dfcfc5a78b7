//! The node's flags, each of which is also a `HEADRACE_*` variable.

use std::{
    net::{SocketAddr, ToSocketAddrs},
    num::NonZeroUsize,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use clap::{Parser, builder::BoolishValueParser};
use headrace_store::Drives;

use crate::{
    cluster::ClusterSettings,
    data::RdmaSettings,
    origin::OriginSettings,
    telemetry::logs::{self, LogFormat},
    tls::TlsSettings,
};

const MIN_MEMORY: ByteSize = ByteSize::mib(64);
const DEFAULT_CAPACITY: ByteSize = ByteSize::gib(10);

/// Holds objects on this machine's drives and serves them over RDMA and TCP.
#[derive(Parser)]
#[command(name = "headrace-node", version)]
pub struct Settings {
    /// Folder for the index, and for the cache file if no drive is named
    #[arg(long, env = "HEADRACE_DATA_DIR", value_name = "DIR")]
    pub data_dir: PathBuf,

    /// Size of the cache file in the data folder [default: 10GiB]
    #[arg(long, env = "HEADRACE_CAPACITY", value_name = "SIZE", value_parser = size, conflicts_with = "drives")]
    capacity: Option<ByteSize>,

    /// Blank raw devices or files to use whole; may be a glob, and may be repeated
    #[arg(long = "drive", env = "HEADRACE_DRIVE", value_name = "PATH", value_delimiter = ',')]
    drives: Vec<String>,

    /// Memory for transfers and for the chunks that are read most
    #[arg(long, env = "HEADRACE_MEMORY", value_name = "SIZE", value_parser = memory, default_value = "1GiB")]
    pub memory: ByteSize,

    /// Address of the control plane; data and metrics take the next two ports. Port 0 picks free ones
    #[arg(long, env = "HEADRACE_LISTEN", value_name = "HOST:PORT", value_parser = address, default_value = headrace::DEFAULT_ENDPOINT)]
    pub listen: SocketAddr,

    /// Allow RDMA, which is never encrypted, and without --tls-cert plain TCP off loopback
    #[arg(long, env = "HEADRACE_TRUSTED_NETWORK", value_parser = BoolishValueParser::new())]
    pub trusted_network: bool,

    /// Serve clients on this host like any other, and not through shared memory
    #[arg(long, env = "HEADRACE_NO_LOCAL", value_parser = BoolishValueParser::new())]
    pub no_local: bool,

    /// The token with every right. A lone node without one makes its own and saves it for this user
    #[arg(long, env = "HEADRACE_TOKEN", hide_env_values = true)]
    pub token: Option<String>,

    /// Threads that move payload, each pinned to a core [default: half the cores, up to 16]
    #[arg(long, env = "HEADRACE_WORKERS", value_name = "COUNT")]
    pub workers: Option<NonZeroUsize>,

    /// What `headrace status` calls this node [default: the host name]
    #[arg(long, env = "HEADRACE_NAME")]
    name: Option<String>,

    /// The failure domain; replicas go to different zones. `@FILE` reads it from a file
    #[arg(long, env = "HEADRACE_ZONE", value_parser = zone, default_value = "", hide_default_value = true)]
    pub zone: String,

    /// How long a put may send a node nothing before its chunks there become the first to be evicted
    #[arg(long, env = "HEADRACE_ABANDON_AFTER", value_name = "DURATION", default_value = "10m",
          value_parser = headrace::parse_duration)]
    pub abandon_after: Duration,

    /// Log level, or a filter such as `info,headrace_store=debug`
    #[arg(
        long,
        env = "HEADRACE_LOG",
        value_name = "FILTER",
        value_parser = logs::filter,
        default_value = "info,object_store=warn,headrace=warn,headrace_=info"
    )]
    pub log: String,

    /// How the log is written
    #[arg(long, env = "HEADRACE_LOG_FORMAT", value_name = "FORMAT", default_value = "text", ignore_case = true)]
    pub log_format: LogFormat,

    /// Serve only the probes on the metrics port. Metrics name buckets and drives, and need no token
    #[arg(long, env = "HEADRACE_NO_METRICS", value_parser = BoolishValueParser::new())]
    pub no_metrics: bool,

    #[command(flatten)]
    pub tls: TlsSettings,

    #[command(flatten)]
    pub rdma: RdmaSettings,

    #[command(flatten)]
    pub cluster: ClusterSettings,

    #[command(flatten)]
    pub origins: OriginSettings,
}

impl Settings {
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.tls.is_on() || self.allows_plain(),
            "listening on {} would send tokens and objects over the network unencrypted\n\n\
             hint: pass --tls-cert and --tls-key, listen on 127.0.0.1, or pass --trusted-network if only trusted hosts \
             can reach or observe that network",
            self.listen
        );
        self.cluster.check(self.token.is_some(), self.listen)
    }

    /// Whether bytes may travel unencrypted.
    pub fn allows_plain(&self) -> bool {
        self.trusted_network || (self.listen.ip().is_loopback() && !self.tls.is_on())
    }

    pub fn name(&self) -> String {
        self.name.clone().unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into_owned())
    }

    pub fn drives(&self) -> Result<Drives> {
        if self.drives.is_empty() {
            return Ok(Drives::File { capacity_bytes: self.capacity.unwrap_or(DEFAULT_CAPACITY).as_u64() });
        }
        let mut paths = Vec::new();
        for pattern in self.drives.iter().map(|pattern| pattern.trim()).filter(|pattern| !pattern.is_empty()) {
            let matches = glob::glob(pattern).with_context(|| format!("--drive {pattern:?} is not a valid glob"))?;
            let matches =
                matches.collect::<Result<Vec<_>, _>>().with_context(|| format!("cannot search {pattern:?}"))?;
            if matches.is_empty() {
                bail!(
                    "--drive {pattern:?} matches nothing\n\nhint: check the path, or use --capacity to let the node make a file"
                );
            }
            for path in matches {
                paths.push((path.canonicalize().with_context(|| format!("cannot follow {path:?}"))?, path));
            }
        }
        // /dev/disk/by-id has several names for one device, and a glob may match them all.
        paths.sort();
        paths.dedup_by(|(one, _), (other, _)| one == other);
        Ok(Drives::Paths(paths.into_iter().map(|(_, path)| path).collect()))
    }
}

pub fn size(text: &str) -> Result<ByteSize, String> {
    headrace_proto::parse_size(text).map(ByteSize).map_err(|error| error.to_string())
}

fn memory(text: &str) -> Result<ByteSize, String> {
    Some(size(text)?).filter(|size| *size >= MIN_MEMORY).ok_or(format!("a node needs at least {MIN_MEMORY}"))
}

fn zone(text: &str) -> Result<String, String> {
    let zone = text.strip_prefix('@').map_or(Ok(text.into()), std::fs::read_to_string);
    zone.map(|zone| zone.trim().into()).map_err(|error| format!("cannot read that file: {error}"))
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let found = text.trim().to_socket_addrs().map_err(|error| format!("{error}; expected HOST:PORT"))?;
    found.min_by_key(SocketAddr::is_ipv6).ok_or("that name has no address".into())
}
