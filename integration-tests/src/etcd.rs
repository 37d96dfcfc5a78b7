//! A real etcd server of one member.

use std::{
    io::{Read, Write},
    net::TcpStream,
    ops::{Deref, DerefMut},
    path::Path,
};

use tempfile::TempDir;

use crate::{Host, Output, PATIENCE, Ports, Process, command, wait_until};

/// Signals and logs are those of its latest [`Process`].
pub struct Etcd {
    // Ends before its folder and ports are given up.
    process: Process,
    /// The command line.
    words: Vec<String>,
    address: String,
    folder: TempDir,
    ports: Ports,
}

impl Etcd {
    /// On loopback. Returns once it serves.
    pub fn start() -> Self {
        Self::launch(Vec::new(), "127.0.0.1")
    }

    pub fn start_on(host: &Host) -> Self {
        Self::launch(host.enter().into(), host.ip())
    }

    /// Also returns an https URL, which admits only certificates from `authority`. The arguments name PEM files.
    pub fn start_with_tls(authority: &str, certificate: &str, key: &str) -> (Self, String) {
        let mut etcd = Self::start();
        let url = format!("https://127.0.0.1:{}", etcd.ports.first + 2);
        etcd.words.extend([
            format!("--listen-client-urls={},{url}", etcd.url()),
            format!("--trusted-ca-file={authority}"),
            format!("--cert-file={certificate}"),
            format!("--key-file={key}"),
            "--client-cert-auth".into(),
        ]);
        etcd.restart();
        (etcd, url)
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Starts it again with its data, after a `kill -9` if it still runs.
    pub fn restart(&mut self) {
        self.kill();
        self.process = spawn(&self.words, self.folder.path());
        self.wait_until_healthy();
    }

    /// [`Self::restart`] with one more flag.
    pub fn restart_with(&mut self, flag: &str) {
        self.words.push(flag.into());
        self.restart();
    }

    /// Starts it again with nothing in it.
    pub fn restart_empty(&mut self) {
        self.kill();
        self.folder = TempDir::new().expect("make a folder");
        self.restart();
    }

    /// Runs an `etcdctl` command that must succeed.
    #[track_caller]
    pub fn ctl(&self, arguments: &[&str]) -> Output {
        Output::of(command(["etcdctl", "--endpoints", &self.url()]).args(arguments)).exited(0)
    }

    fn launch(mut words: Vec<String>, ip: &str) -> Self {
        let (folder, ports) = (TempDir::new().expect("make a folder"), Ports::reserve());
        let address = format!("{ip}:{}", ports.first);
        let peer = format!("http://127.0.0.1:{}", ports.first + 1);
        words.extend([
            "etcd".into(),
            format!("--listen-client-urls=http://{address}"),
            format!("--advertise-client-urls=http://{address}"),
            format!("--listen-peer-urls={peer}"),
            format!("--initial-advertise-peer-urls={peer}"),
            format!("--initial-cluster=default={peer}"),
            // A lone member waits out an election before it serves.
            "--heartbeat-interval=50".into(),
            "--election-timeout=500".into(),
            "--logger=zap".into(),
            "--log-level=error".into(),
        ]);
        let mut etcd = Self { process: spawn(&words, folder.path()), words, address, folder, ports };
        etcd.wait_until_healthy();
        etcd
    }

    fn wait_until_healthy(&mut self) {
        wait_until("etcd is healthy", || {
            assert_eq!(self.exit_status(), None, "etcd ended");
            let (mut stream, mut reply) = (TcpStream::connect(&self.address).ok()?, String::new());
            stream.set_read_timeout(Some(PATIENCE)).ok()?;
            stream.write_all(b"GET /health HTTP/1.0\r\n\r\n").ok()?;
            stream.read_to_string(&mut reply).ok()?;
            reply.contains(r#""health":"true""#).then_some(())
        });
    }
}

fn spawn(words: &[String], folder: &Path) -> Process {
    let mut command = command(words);
    command.arg("--data-dir").arg(folder.join("etcd"));
    Process::spawn("etcd", command)
}

impl Deref for Etcd {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Etcd {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
