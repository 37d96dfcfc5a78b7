//! The command line. Each command's own flags are beside its code.

use std::{
    num::{NonZeroU8, NonZeroUsize},
    path::PathBuf,
    time::Duration,
};

use anyhow::Result;
use clap::{Args, Parser, Subcommand};
use headrace::{Client, Config, Transport};

use crate::{bench, bucket, drive, gateway, membership, objects, retention, token, top, transfer, units};

/// Stores and fetches objects in Headrace, a cache on a cluster's NVMe drives.
#[derive(Parser)]
#[command(name = "headrace", version, after_help = "Exit codes: 0 done, 1 a miss, 2 a failure.")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print the result as one JSON document
    #[arg(long, global = true, help_heading = "Output")]
    pub json: bool,
    /// Print no progress and no summary
    #[arg(short, long, global = true, help_heading = "Output")]
    pub quiet: bool,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Subcommand)]
pub enum Command {
    /// Store a file, standard input or a folder
    Put(transfer::Put),
    /// Fetch an object, a range of one, or a folder
    Get(transfer::Get),
    /// Show an object's size, version, checksum and times
    Stat(objects::Stat),
    /// List buckets or objects
    Ls(objects::List),
    /// Remove objects
    Rm(objects::Remove),
    /// Have the nodes fetch objects from their origin before they are read
    Warm(retention::Warm),
    /// Warm objects, and keep them from being evicted
    Pin(retention::Objects),
    /// Let pinned objects be evicted again
    Unpin(retention::Objects),
    /// Drop the cached copies of an origin's objects
    Evict(retention::Objects),
    /// Create, change, list and remove buckets
    #[command(subcommand)]
    Bucket(bucket::Command),
    /// Create, list and revoke access tokens
    #[command(subcommand)]
    Token(token::Command),
    /// Show each node's state, drives, transport and warnings
    Status,
    /// Watch nodes, drives and buckets live
    Top(top::Top),
    /// Check each node's machine, and make a real transfer to it on each transport
    Doctor,
    /// List, drain and forget a cluster's nodes
    #[command(subcommand)]
    Node(membership::NodeCommand),
    /// Change how many nodes hold each object
    #[command(subcommand)]
    Cluster(membership::ClusterCommand),
    /// List, add and remove drives while their node runs
    #[command(subcommand)]
    Drive(drive::Command),
    /// Recover from the loss of etcd's data
    #[command(subcommand)]
    Etcd(membership::EtcdCommand),
    /// Measure gets and puts, in a temporary bucket
    Bench(bench::Bench),
    /// Let S3 clients read from Headrace
    S3Gateway(gateway::Gateway),
    /// Print the keys with which your token reads through the S3 gateway
    S3Credentials,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

// The SDK reads the variables, so that they mean the same here as in every other client.
#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// One or more nodes, separated by commas [env: HEADRACE_ENDPOINT] [default: 127.0.0.1:7400]
    #[arg(long, global = true, value_name = "HOST:PORT")]
    endpoint: Option<String>,
    /// The access token [env: HEADRACE_TOKEN] [default: the one that your lone node saved]
    #[arg(long, global = true)]
    token: Option<String>,
    /// Use TLS, and trust the CAs in this PEM file [env: HEADRACE_TLS_CA]
    #[arg(long, global = true, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// The name in the nodes' certificates [env: HEADRACE_TLS_NAME] [default: the endpoint's host]
    #[arg(long, global = true, value_name = "NAME")]
    tls_name: Option<String>,
    /// auto, rdma, local or tcp. Only auto falls back [env: HEADRACE_TRANSPORT] [default: auto]
    #[arg(long, global = true)]
    transport: Option<Transport>,
    /// How long one step, such as a lookup or a chunk, may take [env: HEADRACE_TIMEOUT] [default: 30s]
    #[arg(long, global = true, value_name = "DURATION", value_parser = units::parse_duration)]
    timeout: Option<Duration>,
    /// The most connections to one node [env: HEADRACE_FLOWS] [default: 4]
    #[arg(long, global = true, value_name = "N")]
    flows: Option<NonZeroUsize>,
    /// Read from replicas in this zone first [env: HEADRACE_ZONE]
    #[arg(long, global = true)]
    zone: Option<String>,
    /// The RDMA NICs to use, as in mlx5_0,mlx5_1:2 [env: HEADRACE_RDMA_DEVICES] [default: all]
    #[arg(long, global = true, value_name = "NAMES", hide_short_help = true)]
    rdma_devices: Option<String>,
    /// Overrides the choice of a NIC's address [env: HEADRACE_RDMA_GID_INDEX]
    #[arg(long, global = true, value_name = "N", hide_short_help = true)]
    rdma_gid_index: Option<u8>,
    /// Four times the DSCP value [env: HEADRACE_RDMA_TRAFFIC_CLASS] [default: each node's]
    #[arg(long, global = true, value_name = "N", hide_short_help = true)]
    rdma_traffic_class: Option<u8>,
    /// Threads that drive the connections [default: one per four cores, from 1 to 8]
    #[arg(long, global = true, value_name = "N", env = "HEADRACE_THREADS")]
    threads: Option<NonZeroU8>,
}

impl Connection {
    pub fn client(&self) -> Result<Client> {
        let mut config = Config::from_env()?;
        config.endpoint = self.endpoint.clone().unwrap_or(config.endpoint);
        config.token = self.token.clone().or(config.token);
        config.tls_ca = self.tls_ca.clone().or(config.tls_ca);
        config.tls_name = self.tls_name.clone().or(config.tls_name);
        config.transport = self.transport.unwrap_or(config.transport);
        config.timeout = self.timeout.unwrap_or(config.timeout);
        config.flows = self.flows.map_or(config.flows, Into::into);
        config.zone = self.zone.clone().or(config.zone);
        config.rdma_devices = self.rdma_devices.clone().unwrap_or(config.rdma_devices);
        config.rdma_gid_index = self.rdma_gid_index.or(config.rdma_gid_index);
        config.rdma_traffic_class = self.rdma_traffic_class.or(config.rdma_traffic_class);
        config.needs_listener = true;
        Ok(Client::new(config)?)
    }

    pub fn threads(&self) -> usize {
        let by_cores = || std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 4).clamp(1, 8));
        self.threads.map_or_else(by_cores, |threads| threads.get().into())
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn no_flags_clash() {
        super::Cli::command().debug_assert();
    }
}
