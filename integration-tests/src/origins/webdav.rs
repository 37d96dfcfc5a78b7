//! rclone's WebDAV server, over HTTP or HTTPS.

use std::{net::TcpStream, path::Path};

use headrace::BucketInfo;

use crate::{Certificate, Ports, Process, command, wait_until};

pub struct WebDav {
    // Ends before its port is given up.
    _process: Process,
    url: String,
    _ports: Ports,
}

impl WebDav {
    /// Returns once it serves `root`.
    pub fn start(root: &Path, certificate: Option<&Certificate>) -> Self {
        let ports = Ports::reserve();
        let address = format!("127.0.0.1:{}", ports.first);
        let mut rclone =
            command(["rclone", "--config=/dev/null", "serve", "webdav", "--read-only", "--addr", &address]);
        rclone.arg(root).env("HOME", root);
        if let Some(certificate) = certificate {
            rclone.arg("--cert").arg(certificate.cert()).arg("--key").arg(certificate.key());
        }
        let process = Process::spawn("rclone", rclone);
        wait_until("the WebDAV server listens", || TcpStream::connect(&address).ok());
        let scheme = if certificate.is_some() { "https" } else { "http" };
        Self { _process: process, url: format!("{scheme}://{address}"), _ports: ports }
    }

    /// The settings of the bucket `dav`, which reads this folder below the root.
    pub fn settings(&self, folder: &str) -> BucketInfo {
        BucketInfo { name: "dav".into(), origin: Some(format!("{}/{folder}", self.url)), ..Default::default() }
    }
}
