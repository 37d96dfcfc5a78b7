//! One `headrace-node`, with its own data folder and home.

use std::{
    fmt::Display,
    ops::{Deref, DerefMut},
    path::{Path, PathBuf},
    sync::Arc,
};

use headrace::{Client, Config, Transport};
use headrace_proto::grpc::{Empty, NodeStatus, admin_client::AdminClient};
use tempfile::TempDir;
use tonic::transport::{self, Channel, ClientTlsConfig};

use crate::{Certificate, Cli, Etcd, Host, Ports, Process, binary, command, wait_until};

/// The admin token of every node whose test does not say otherwise.
pub const TOKEN: &str = "integration-test-token-0123456789abcdef";

/// How to start a node. Flags are named with their dashes.
#[derive(Clone)]
pub struct NodeSpec {
    flags: Vec<(String, Option<String>)>,
    env: Vec<(String, String)>,
    wrapper: Vec<String>,
    ip: String,
    certificate: Option<Certificate>,
}

impl Default for NodeSpec {
    fn default() -> Self {
        Self { flags: Vec::new(), env: Vec::new(), wrapper: Vec::new(), ip: "127.0.0.1".into(), certificate: None }
            .flag("--memory", "64MiB")
            .flag("--capacity", "256MiB")
            .flag("--workers", 2)
            .flag("--token", TOKEN)
    }
}

impl NodeSpec {
    /// Sets a flag, in place of any earlier value.
    pub fn flag(self, name: &str, value: impl Display) -> Self {
        self.without(name).push(name, Some(value.to_string()))
    }

    /// Sets a flag that takes no value.
    pub fn switch(self, name: &str) -> Self {
        self.without(name).push(name, None)
    }

    pub fn without(mut self, name: &str) -> Self {
        self.flags.retain(|(flag, _)| flag != name);
        self
    }

    pub fn env(mut self, name: &str, value: impl Display) -> Self {
        self.env.push((name.into(), value.to_string()));
        self
    }

    /// Adds a device or file, in place of the drive that the node makes for itself.
    pub fn drive(self, path: impl AsRef<Path>) -> Self {
        self.without("--capacity").push("--drive", Some(path.as_ref().display().to_string()))
    }

    pub fn etcd(self, etcd: &Etcd) -> Self {
        self.flag("--etcd", etcd.url())
    }

    /// Serves TLS. The node's clients here trust the certificate's CA, and expect its first name.
    pub fn tls(self, certificate: &Certificate) -> Self {
        Self { certificate: Some(certificate.clone()), ..self }
            .flag("--tls-cert", certificate.cert().display())
            .flag("--tls-key", certificate.key().display())
            .flag("--tls-ca", certificate.ca().display())
    }

    /// Runs the node through a program that executes it in place, such as `prlimit`.
    pub fn wrapper(mut self, words: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.wrapper.extend(words.into_iter().map(Into::into));
        self
    }

    /// Listens on this address of the machine, and declares its network trusted.
    pub fn trusted_ip(self, ip: impl Display) -> Self {
        Self { ip: ip.to_string(), ..self }.switch("--trusted-network")
    }

    /// Runs the node in a network namespace.
    pub fn on(self, host: &Host) -> Self {
        self.wrapper(host.enter()).trusted_ip(host.ip())
    }

    /// Returns once the node serves.
    #[track_caller]
    pub fn start(self) -> Node {
        let mut node = self.spawn();
        node.wait_until_serving();
        node
    }

    /// Returns at once; see [`Node::wait_until_serving`].
    pub fn spawn(self) -> Node {
        let (home, ports) = (Arc::new(TempDir::new().expect("make a folder")), Ports::reserve());
        let process = self.launch(home.path(), &ports);
        Node { process, spec: self, endpoint: String::new(), home, ports }
    }

    /// Expects the node to refuse to start, and returns its standard error.
    #[track_caller]
    pub fn refused(self) -> String {
        self.spawn().refusal()
    }

    fn push(mut self, name: &str, value: Option<String>) -> Self {
        self.flags.push((name.into(), value));
        self
    }

    fn value(&self, name: &str) -> Option<&str> {
        self.flags.iter().find(|(flag, _)| flag == name)?.1.as_deref()
    }

    fn data_dir(&self, home: &Path) -> PathBuf {
        self.value("--data-dir").map_or_else(|| home.join("data"), PathBuf::from)
    }

    fn launch(&self, home: &Path, ports: &Ports) -> Process {
        let listen = self.value("--listen").map_or_else(|| format!("{}:{}", self.ip, ports.first), Into::into);
        let spec = self.clone().flag("--listen", &listen).flag("--data-dir", self.data_dir(home).display());
        let mut command = command(&self.wrapper);
        command.arg(binary("headrace-node"));
        for (name, value) in &spec.flags {
            command.arg(name).args(value);
        }
        command.env("HOME", home).env_remove("XDG_CONFIG_HOME").envs(self.env.iter().cloned());
        Process::spawn(&format!("node {listen}"), command)
    }
}

/// Signals, logs and measurements are those of its latest [`Process`]. A panic in the node fails the test.
pub struct Node {
    // Ends before its folder and ports are given up.
    process: Process,
    /// Change it before a restart.
    pub spec: NodeSpec,
    endpoint: String,
    home: Arc<TempDir>,
    ports: Ports,
}

impl Node {
    pub fn spec() -> NodeSpec {
        NodeSpec::default()
    }

    /// A lone node with 64 MiB of memory and 256 MiB of capacity.
    #[track_caller]
    pub fn start() -> Self {
        Self::spec().start()
    }

    /// The gRPC address.
    pub fn endpoint(&self) -> &str {
        &self.endpoint
    }

    /// The address `offset` ports after the gRPC port: 1 for data, and 2 for metrics.
    pub fn address(&self, offset: u16) -> String {
        let (host, port) = self.endpoint.rsplit_once(':').expect("the node serves");
        format!("{host}:{}", port.parse::<u16>().expect("a port") + offset)
    }

    /// The node's `HOME`, a temporary folder that the test may use too.
    pub fn home(&self) -> &Path {
        self.home.path()
    }

    pub fn data_dir(&self) -> PathBuf {
        self.spec.data_dir(self.home())
    }

    /// Settings for a client of this node, over TCP.
    pub fn config(&self) -> Config {
        let mut config = Config::default();
        config.endpoint = self.endpoint.clone();
        config.token = self.spec.value("--token").map(Into::into);
        config.transport = Transport::Tcp;
        (config.tls_ca, config.tls_name) =
            self.spec.certificate.as_ref().map(|own| (own.ca(), own.name.clone())).unzip();
        config
    }

    pub fn client(&self) -> Client {
        Client::new(self.config()).expect("valid settings")
    }

    /// For gRPC calls without the SDK.
    pub fn channel(&self) -> Channel {
        let at = |scheme| Channel::from_shared(format!("{scheme}://{}", self.endpoint)).expect("the node serves");
        let Some(certificate) = &self.spec.certificate else { return at("http").connect_lazy() };
        let ca = transport::Certificate::from_pem(std::fs::read(certificate.ca()).expect("read the CA"));
        let tls = ClientTlsConfig::new().ca_certificate(ca).domain_name(&certificate.name);
        at("https").tls_config(tls).expect("a usable CA").connect_lazy()
    }

    /// A gRPC request with the node's token.
    pub fn request<T>(&self, message: T) -> tonic::Request<T> {
        let mut request = tonic::Request::new(message);
        let header = format!("Bearer {}", self.spec.value("--token").expect("the node was given a token"));
        request.metadata_mut().insert("authorization", header.parse().expect("a plain token"));
        request
    }

    pub async fn status(&self) -> NodeStatus {
        let status = AdminClient::new(self.channel()).get_node_status(self.request(Empty {})).await;
        status.expect("the node answers").into_inner()
    }

    /// Checks the most memory that a node with `--memory 64MiB` has had, given the most chunks that it has held.
    #[track_caller]
    pub fn expect_memory_within_bound(&self, chunks: usize) {
        self.expect_memory_within_bound_plus(80 * chunks);
    }

    /// The same, given what its chunks and clients may add.
    #[track_caller]
    pub fn expect_memory_within_bound_plus(&self, bytes: usize) {
        let (peak, bound) = (self.peak_rss_bytes(), ((64 + 256) << 20) + bytes);
        println!("the node's memory peaked at {} MiB", peak >> 20);
        assert!(peak <= bound, "the node took {peak} bytes, above its bound of {bound}");
    }

    /// The CLI of the user who runs this node.
    pub fn cli(&self) -> Cli {
        Cli::at_home(self.home.clone()).with_config(&self.config())
    }

    /// Starts the node again on the same ports, after a `kill -9` if it still runs.
    #[track_caller]
    pub fn restart(&mut self) {
        self.respawn();
        self.wait_until_serving();
    }

    /// [`Self::restart`] on other ports.
    #[track_caller]
    pub fn restart_elsewhere(&mut self) {
        self.ports = Ports::reserve();
        self.restart();
    }

    /// [`Self::restart`] without waiting until it serves.
    pub fn respawn(&mut self) {
        self.end();
        self.process = self.spec.launch(self.home.path(), &self.ports);
    }

    #[track_caller]
    pub fn wait_until_serving(&mut self) {
        self.endpoint = self.outcome().unwrap_or_else(|| panic!("the node did not start:\n{}", self.log()));
    }

    /// Expects the node that was just spawned to refuse to start, and returns its standard error.
    #[track_caller]
    pub fn refusal(&mut self) -> String {
        assert_eq!(self.outcome(), None, "the node started");
        let status = self.wait();
        assert!(status.code().is_some_and(|code| code != 0), "the node ended with {status}");
        self.log()
    }

    /// Waits until the node names its address or exits.
    pub fn outcome(&mut self) -> Option<String> {
        wait_until("the node serves or exits", || {
            let stdout = self.stdout();
            let line = stdout.split_inclusive('\n').find_map(|line| line.strip_prefix("listening on "));
            match line.and_then(|line| line.strip_suffix('\n')) {
                Some(address) => Some(Some(address.to_owned())),
                None => self.exit_status().map(|_| None),
            }
        })
    }

    fn end(&mut self) {
        self.kill();
        let log = self.log();
        assert!(std::thread::panicking() || !log.contains("panicked at"), "the node panicked:\n{log}");
    }
}

impl Deref for Node {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Node {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.end();
    }
}
