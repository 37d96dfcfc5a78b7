//! The flags that make a node part of a cluster.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use headrace_cluster::Timing;
use headrace_proto::placement::MAX_REPLICAS;
use tonic::transport::Uri;

use crate::settings::size;

/// etcd keeps no shorter lease with its default election timeout.
const MIN_LEASE: Duration = Duration::from_secs(2);
const MIN_FENCE: Duration = Duration::from_secs(1);
const LONGEST_PERIOD: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Args, Clone)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterSettings {
    /// The URLs of etcd's members. Without them the node runs alone
    #[arg(long, env = "HEADRACE_ETCD", value_name = "URL", value_delimiter = ',', value_parser = etcd_url)]
    pub(super) etcd: Vec<String>,

    /// Where in etcd this cluster keeps its keys, so that clusters can share one
    #[arg(long, env = "HEADRACE_ETCD_PREFIX", value_name = "PREFIX", default_value = "/headrace")]
    pub(super) etcd_prefix: String,

    /// PEM file with the authority that signed etcd's certificate, for https URLs
    #[arg(long, env = "HEADRACE_ETCD_CA", value_name = "FILE", requires = "etcd")]
    pub(super) etcd_ca: Option<PathBuf>,

    /// PEM file with the certificate that this node shows to etcd
    #[arg(long, env = "HEADRACE_ETCD_CERT", value_name = "FILE", requires_all = ["etcd_key", "etcd_ca"])]
    pub(super) etcd_cert: Option<PathBuf>,

    /// PEM file with that certificate's key
    #[arg(long, env = "HEADRACE_ETCD_KEY", value_name = "FILE", requires = "etcd_cert")]
    pub(super) etcd_key: Option<PathBuf>,

    /// An etcd user that may read and write under the prefix
    #[arg(long, env = "HEADRACE_ETCD_USER", value_name = "NAME", requires_all = ["etcd", "etcd_password"])]
    pub(super) etcd_user: Option<String>,

    /// That user's password
    #[arg(
        long,
        env = "HEADRACE_ETCD_PASSWORD",
        value_name = "PASSWORD",
        hide_env_values = true,
        requires = "etcd_user"
    )]
    pub(super) etcd_password: Option<String>,

    /// How many nodes hold each object in a new cluster, 1 to 3. `headrace cluster set` changes it later
    #[arg(long, env = "HEADRACE_REPLICAS", value_name = "COUNT", default_value_t = 1,
          value_parser = clap::value_parser!(u8).range(1..=i64::from(MAX_REPLICAS)))]
    pub replicas: u8,

    /// The address at which clients and other nodes reach this one [default: that of --listen]
    #[arg(long, env = "HEADRACE_ADVERTISE", value_name = "HOST[:PORT]", value_parser = authority, requires = "etcd")]
    advertise: Option<(String, Option<u16>)>,

    /// How long a silent node stays registered, before its replicas take over
    #[arg(long, env = "HEADRACE_LEASE", value_name = "TIME", default_value = "5s", value_parser = |text: &str| period(text, MIN_LEASE))]
    lease: Duration,

    /// How long a node serves without confirming its map. The same on all nodes, and fixed when the cluster is made
    #[arg(long, env = "HEADRACE_FENCE", value_name = "TIME", default_value = "3s", value_parser = |text: &str| period(text, MIN_FENCE))]
    fence: Duration,

    /// How long an absent node keeps its place, before its share is rebuilt elsewhere
    #[arg(long, env = "HEADRACE_GRACE", value_name = "TIME", default_value = "10m", value_parser = |text: &str| period(text, Duration::ZERO))]
    grace: Duration,

    /// The most bytes per second that this node fetches from others for repairs, joins and drains
    #[arg(long, env = "HEADRACE_REPAIR_RATE", value_name = "SIZE", default_value = "1GiB", value_parser = rate)]
    pub(super) repair_rate: ByteSize,
}

impl ClusterSettings {
    pub fn check(&self, has_token: bool, listen: SocketAddr) -> Result<()> {
        if self.etcd.is_empty() {
            ensure!(
                self.replicas == 1,
                "a lone node cannot keep {} replicas\n\nhint: pass --etcd, or leave --replicas out",
                self.replicas
            );
            return Ok(());
        }
        ensure!(
            has_token,
            "the nodes of a cluster need a token in common\n\nhint: make one with `openssl rand -hex 16`, and give it to \
             every node as --token or HEADRACE_TOKEN"
        );
        ensure!(
            self.advertise.is_some() || !listen.ip().is_unspecified(),
            "{listen} is no address that others can reach\n\nhint: pass --advertise with this machine's name or address"
        );
        ensure!(
            self.etcd.iter().all(|url| url.starts_with("https:") == self.etcd_ca.is_some()),
            "https URLs for --etcd and the flag --etcd-ca go together\n\nhint: give both, or neither"
        );
        Ok(())
    }

    pub(super) fn timing(&self) -> Timing {
        Timing { lease: self.lease, fence: self.fence, grace: self.grace }
    }

    pub(super) fn address(&self, listening: SocketAddr) -> String {
        match &self.advertise {
            Some((host, port)) => format!("{host}:{}", port.unwrap_or(listening.port())),
            None => listening.to_string(),
        }
    }
}

/// A host, and its port if the text has one.
fn authority(text: &str) -> Result<(String, Option<u16>), String> {
    let text = text.trim().to_ascii_lowercase();
    if let Ok(ip) = text.parse::<std::net::Ipv6Addr>() {
        return Ok((format!("[{ip}]"), None));
    }
    let parse = || {
        let host = text.parse::<Uri>().ok()?.host().filter(|host| !host.is_empty())?.to_owned();
        match text.strip_prefix(&host)? {
            "" => Some((host, None)),
            port => Some((host, Some(port.strip_prefix(':')?.parse().ok()?))),
        }
    };
    parse().ok_or("expected a host name or address, with or without :PORT".into())
}

fn etcd_url(text: &str) -> Result<String, String> {
    let text = text.trim().trim_end_matches('/').to_ascii_lowercase();
    match text.split_once("://").unwrap_or(("http", &text)) {
        (scheme @ ("http" | "https"), rest) if let Ok((host, port)) = authority(rest) => {
            Ok(format!("{scheme}://{host}:{}", port.unwrap_or(2379)))
        }
        _ => Err("expected a URL such as http://10.0.0.1:2379".into()),
    }
}

fn period(text: &str, least: Duration) -> Result<Duration, String> {
    let period = headrace::parse_duration(text).map_err(|error| error.to_string())?;
    let least_text = humantime::format_duration(least);
    (least..=LONGEST_PERIOD).contains(&period).then_some(period).ok_or(format!("expected {least_text} to a year"))
}

fn rate(text: &str) -> Result<ByteSize, String> {
    let rate = size(text.trim().trim_end_matches("/s"))?;
    Some(rate).filter(|rate| *rate >= ByteSize::mb(1)).ok_or("expected at least 1MB".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_people_type_them() {
        assert_eq!(etcd_url(" etcd-0 ").unwrap(), "http://etcd-0:2379");
        assert_eq!(etcd_url("HTTPS://[::1]:12379/\n").unwrap(), "https://[::1]:12379");
        assert_eq!(authority("fd00::1").unwrap(), ("[fd00::1]".into(), None));
        for wrong in ["", "s3://a", "http://a:port", "http://a/path", "http://user:secret@a"] {
            assert!(etcd_url(wrong).is_err(), "{wrong}");
        }
    }
}
