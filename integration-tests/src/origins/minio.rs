//! A MinIO server with one bucket, `data`.

use std::{
    io::{Read, Write},
    net::TcpStream,
    ops::{Deref, DerefMut},
};

use bytes::Bytes;
use headrace::BucketInfo;
use object_store::{
    ObjectStoreExt,
    aws::{AmazonS3, AmazonS3Builder},
    path::Path,
};
use tempfile::TempDir;

use crate::{Ports, Process, command, wait_until};

pub const ACCESS_KEY: &str = "test-access-key";
pub const SECRET_KEY: &str = "test-secret-key-0123456789";

pub struct Minio {
    // Ends before its folder and ports are given up.
    process: Process,
    pub address: String,
    _folder: TempDir,
    _ports: Ports,
}

impl Minio {
    /// Returns once it serves.
    pub fn start() -> Self {
        let (folder, ports) = (TempDir::new().expect("make a folder"), Ports::reserve());
        let (address, drive) = (format!("127.0.0.1:{}", ports.first), folder.path().join("drive"));
        std::fs::create_dir_all(drive.join("data")).expect("make the bucket");
        let mut command = command(["minio", "server", "--quiet", "--address", &address]);
        command.arg(drive).env("HOME", folder.path()).envs([
            ("MINIO_ROOT_USER", ACCESS_KEY),
            ("MINIO_ROOT_PASSWORD", SECRET_KEY),
            ("MINIO_BROWSER", "off"),
            ("MINIO_UPDATE", "off"),
        ]);
        let process = Process::spawn("minio", command);
        wait_until("MinIO serves", || {
            let (mut stream, mut reply) = (TcpStream::connect(&address).ok()?, String::new());
            // It refuses strangers only once it has started.
            stream.write_all(b"GET /data HTTP/1.0\r\nHost: minio\r\n\r\n").ok()?;
            stream.read_to_string(&mut reply).ok().filter(|_| reply.contains("AccessDenied"))
        });
        Self { process, address, _folder: folder, _ports: ports }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// The settings of a bucket that reads `prefix` of MinIO's through `endpoint`.
    pub fn settings(name: &str, endpoint: &str, prefix: &str) -> BucketInfo {
        let (origin, origin_endpoint) = (Some(format!("s3://data/{prefix}")), Some(endpoint.into()));
        BucketInfo { name: name.into(), origin, origin_endpoint, ..Default::default() }
    }

    /// A plain S3 client for the bucket.
    pub fn client(endpoint: &str) -> AmazonS3 {
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let builder = AmazonS3Builder::new().with_endpoint(endpoint).with_allow_http(true).with_bucket_name("data");
        let builder = builder.with_access_key_id(ACCESS_KEY).with_secret_access_key(SECRET_KEY);
        builder.with_unsigned_payload(true).build().expect("valid settings")
    }

    pub async fn put(&self, objects: impl IntoIterator<Item = (impl AsRef<str>, Bytes)>) {
        let client = Self::client(&self.url());
        for (key, bytes) in objects {
            client.put(&Path::parse(key).expect("a path"), bytes.into()).await.expect("MinIO stores it");
        }
    }
}

impl Deref for Minio {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Minio {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
