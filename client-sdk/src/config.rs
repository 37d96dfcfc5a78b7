//! Where a client connects and how, from code or from `HEADRACE_*` variables.

use std::{
    fmt, io,
    net::IpAddr,
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use headrace_proto::{Error, Result};
use serde::{Deserialize, Serialize};
use tonic::transport::Uri;

pub const DEFAULT_ENDPOINT: &str = "127.0.0.1:7400";
const DEFAULT_PORT: u16 = 7400;
const BYTE_ORDER_MARK: char = '\u{feff}';

/// A client's settings. Start from [`Config::from_env`] or [`Config::default`] and change fields.
#[derive(Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Config {
    /// `HEADRACE_ENDPOINT`: one or more nodes as `HOST[:PORT]`, separated by commas. The rest are discovered.
    pub endpoint: String,
    /// `HEADRACE_TOKEN`. Without one, the client uses the token that this user's lone node saved for the endpoint.
    pub token: Option<String>,
    /// `HEADRACE_TLS_CA`: a PEM file with the CAs that sign the nodes' certificates. It turns TLS on, as does an
    /// `https://` endpoint, which without this trusts the system's CAs.
    pub tls_ca: Option<PathBuf>,
    /// `HEADRACE_TLS_NAME`: the name that every node's certificate must have. Without it, a certificate must name its
    /// node's address or the endpoint's host. It turns TLS on.
    pub tls_name: Option<String>,
    /// For nodes: a name from their own certificate, which stands in for the endpoint's host.
    #[doc(hidden)]
    pub tls_shared_name: Option<String>,
    /// For the CLI: a first call fails at once if nothing listens at any endpoint, instead of waiting for the timeout.
    #[doc(hidden)]
    pub needs_listener: bool,
    /// `HEADRACE_TRANSPORT`.
    pub transport: Transport,
    /// `HEADRACE_TIMEOUT`: how long one step of a call may take, retries included.
    pub timeout: Duration,
    /// `HEADRACE_FLOWS`: the most connections to one node, but on RDMA at least one for each NIC. More than one are
    /// opened only under load.
    pub flows: usize,
    /// `HEADRACE_ZONE`: where this client runs. It reads from replicas in that zone first.
    pub zone: Option<String>,
    /// `HEADRACE_RDMA_DEVICES`: the NICs to use, as `mlx5_0,mlx5_1:2`. Empty means all.
    pub rdma_devices: String,
    /// `HEADRACE_RDMA_GID_INDEX`: overrides the choice of a NIC's address.
    pub rdma_gid_index: Option<u8>,
    /// `HEADRACE_RDMA_TRAFFIC_CLASS`: four times the DSCP value. Without one, the client uses each node's.
    pub rdma_traffic_class: Option<u8>,
}

/// How payload travels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Transport {
    /// The best one that works, chosen for each node. The others never fall back.
    #[default]
    Auto,
    Rdma,
    /// Shared memory and a Unix socket, to a node on the same host and in the same network namespace.
    Local,
    Tcp,
}

impl FromStr for Transport {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let named = |transport: &Self| transport.to_string().eq_ignore_ascii_case(text.trim());
        let found = [Self::Auto, Self::Rdma, Self::Local, Self::Tcp].into_iter().find(named);
        found.ok_or_else(|| Error::invalid(format!("{text:?} is not a transport; use auto, rdma, local or tcp")))
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Rdma => "rdma",
            Self::Local => "local",
            Self::Tcp => "tcp",
        })
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            endpoint: DEFAULT_ENDPOINT.into(),
            token: None,
            tls_ca: None,
            tls_name: None,
            tls_shared_name: None,
            needs_listener: false,
            transport: Transport::Auto,
            timeout: Duration::from_secs(30),
            flows: 4,
            zone: None,
            rdma_devices: String::new(),
            rdma_gid_index: None,
            rdma_traffic_class: None,
        }
    }
}

impl Config {
    /// The defaults, changed by whichever variables are set and not blank.
    pub fn from_env() -> Result<Self> {
        let default = Self::default();
        Ok(Self {
            endpoint: variable("HEADRACE_ENDPOINT")?.unwrap_or(default.endpoint),
            token: variable("HEADRACE_TOKEN")?,
            tls_ca: variable("HEADRACE_TLS_CA")?,
            tls_name: variable("HEADRACE_TLS_NAME")?,
            tls_shared_name: None,
            needs_listener: false,
            transport: variable("HEADRACE_TRANSPORT")?.unwrap_or(default.transport),
            timeout: parse_variable("HEADRACE_TIMEOUT", crate::parse_duration)?.unwrap_or(default.timeout),
            flows: variable("HEADRACE_FLOWS")?.unwrap_or(default.flows),
            zone: variable("HEADRACE_ZONE")?,
            rdma_devices: variable("HEADRACE_RDMA_DEVICES")?.unwrap_or_default(),
            rdma_gid_index: variable("HEADRACE_RDMA_GID_INDEX")?,
            rdma_traffic_class: variable("HEADRACE_RDMA_TRAFFIC_CLASS")?,
        })
    }

    pub(crate) fn seeds(&self) -> Result<Vec<Address>> {
        let listed = self.endpoint.split(',').map(str::trim).filter(|seed| !seed.is_empty());
        let seeds: Vec<_> = listed.map(str::parse).collect::<Result<_>>()?;
        if seeds.is_empty() {
            return Err(Error::invalid("the endpoint is empty; set HEADRACE_ENDPOINT to a node's HOST:PORT"));
        }
        Ok(seeds)
    }

    /// Whether the client will use TLS.
    ///
    /// # Errors
    /// If the settings ask both for TLS and for an `http://` endpoint.
    pub fn uses_tls(&self) -> Result<bool> {
        let has = |scheme| self.endpoint.to_ascii_lowercase().split(',').any(|seed| seed.trim().starts_with(scheme));
        let uses_tls = has("https://") || self.tls_ca.is_some() || self.tls_name.is_some();
        if uses_tls && has("http://") {
            return Err(Error::invalid(
                "an http:// endpoint is unencrypted, but other settings ask for TLS; write https://, or unset them",
            ));
        }
        Ok(uses_tls)
    }

    pub(crate) fn find_token(&self, seeds: &[Address]) -> Option<String> {
        // Every seed is sent the token, and a saved one is for one node alone.
        let is_for_all = |path: &PathBuf| seeds.iter().all(|seed| seed.saved_token_path().as_ref() == Some(path));
        let saved = || read_text(&seeds[0].saved_token_path().filter(is_for_all)?).ok();
        let token = self.token.clone().or_else(saved)?;
        Some(trimmed(&token).to_owned())
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("endpoint", &self.endpoint)
            .field("transport", &self.transport)
            .finish_non_exhaustive()
    }
}

/// A file as editors and shells save it: UTF-8 or, with a byte-order mark, UTF-16. Files that were joined have marks
/// in the middle too.
pub fn read_text(path: &Path) -> io::Result<String> {
    Ok(encoding_rs::UTF_8.decode(&std::fs::read(path)?).0.replace(BYTE_ORDER_MARK, ""))
}

/// A value without what the file that it came from has put around it.
pub fn trimmed(value: &str) -> &str {
    value.trim_matches(|c: char| c.is_whitespace() || c == BYTE_ORDER_MARK)
}

pub(crate) fn variable<T: FromStr<Err: fmt::Display>>(name: &str) -> Result<Option<T>> {
    parse_variable(name, str::parse)
}

fn parse_variable<T, E: fmt::Display>(name: &str, parse: impl Fn(&str) -> Result<T, E>) -> Result<Option<T>> {
    let value = std::env::var_os(name).unwrap_or_default();
    let value = value.to_string_lossy();
    let set = Some(trimmed(&value)).filter(|value| !value.is_empty());
    set.map(|value| parse(value).map_err(|error| Error::invalid(format!("{name}={value:?}: {error}")))).transpose()
}

/// Where a lone node at `endpoint` saves the token that it made. There is a file per address, so that a
/// client never sends that token to any other node.
pub fn saved_token_path(endpoint: &str) -> Option<PathBuf> {
    endpoint.parse::<Address>().ok()?.saved_token_path()
}

/// A node's gRPC address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    /// An IPv6 address keeps its brackets.
    pub host: String,
    pub port: u16,
}

impl Address {
    fn saved_token_path(&self) -> Option<PathBuf> {
        let ip = self.host.trim_matches(['[', ']']).parse::<IpAddr>();
        let host = if ip.is_ok_and(|ip| ip.is_loopback() || ip.is_unspecified()) { "localhost" } else { &self.host };
        Some(dirs::config_dir()?.join("headrace").join(format!("{host}-{}.token", self.port)))
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let uri: Uri = text.to_ascii_lowercase().parse().ok()?;
            let plain = matches!(uri.scheme_str(), None | Some("http" | "https")) && matches!(uri.path(), "" | "/");
            let host = uri.host().filter(|host| plain && !host.is_empty())?;
            let port = match uri.authority()?.as_str().strip_prefix(host)? {
                "" => DEFAULT_PORT,
                port => port.strip_prefix(':')?.parse().ok()?,
            };
            Some(Self { host: host.into(), port })
        };
        parse().ok_or_else(|| {
            Error::invalid(format!("{text:?} is not an endpoint; write HOST:PORT, as in {DEFAULT_ENDPOINT}"))
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seeds(endpoint: &str) -> Result<Vec<String>> {
        Ok(Config { endpoint: endpoint.into(), ..Config::default() }.seeds()?.iter().map(Address::to_string).collect())
    }

    #[test]
    fn endpoints_are_read_as_people_type_them() {
        assert_eq!(seeds(" Cache , http://b:1/,[::1]:2,\n").unwrap(), ["cache:7400", "b:1", "[::1]:2"]);
        for wrong in ["", "a:99999", "a:port", "a b", "s3://a", "http://a/bucket", "user@a", ":1"] {
            assert!(seeds(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn any_sign_of_tls_turns_it_on_for_every_node() {
        let uses_tls = |endpoint: &str, ca: Option<&str>| {
            Config { endpoint: endpoint.into(), tls_ca: ca.map(Into::into), ..Config::default() }.uses_tls().ok()
        };
        assert_eq!(uses_tls("a,http://b", None), Some(false));
        assert_eq!(uses_tls("a, HTTPS://b", None), Some(true));
        assert_eq!(uses_tls("a", Some("ca.pem")), Some(true));
        assert_eq!(uses_tls("http://a", Some("ca.pem")), None);
        assert_eq!(uses_tls("http://a,https://b", None), None);
    }

    #[test]
    fn a_saved_token_belongs_to_one_address() {
        assert_eq!(saved_token_path("0.0.0.0:7400"), saved_token_path("localhost"));
        assert_ne!(saved_token_path("127.0.0.1:7400"), saved_token_path("elsewhere:7400"));
    }
}
