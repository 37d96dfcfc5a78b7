//! Origins for read-through buckets, all on loopback: a real S3 server, a web server that misbehaves on request, and
//! a relay that counts what passes through it.

mod minio;
mod relay;
mod web;
mod webdav;

use std::{
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
};

pub use minio::{ACCESS_KEY, Minio, SECRET_KEY};
pub use relay::Relay;
pub use web::{Fault, Request, Web};
pub use webdav::WebDav;

use crate::{Node, NodeSpec};

/// A node with [`Minio`]'s credentials, so that it has no reason to ask a cloud's metadata service for any.
pub fn node_spec() -> NodeSpec {
    Node::spec()
        .env("AWS_ACCESS_KEY_ID", ACCESS_KEY)
        .env("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
        .env("NO_PROXY", "127.0.0.1")
}

/// Serves each connection on a thread of its own, and takes no more once it is dropped.
struct Server {
    address: SocketAddr,
    stopped: Arc<AtomicBool>,
}

impl Server {
    fn start(serve: impl Fn(TcpStream) -> std::io::Result<()> + Clone + Send + 'static) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("a free port");
        let server = Self { address: listener.local_addr().expect("an address"), stopped: Arc::default() };
        let stopped = server.stopped.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten().take_while(|_| !stopped.load(Relaxed)) {
                let serve = serve.clone();
                thread::spawn(move || stream.set_nodelay(true).and_then(|()| serve(stream)));
            }
        });
        server
    }

    fn url(&self) -> String {
        format!("http://{}", self.address)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stopped.store(true, Relaxed);
        drop(TcpStream::connect(self.address));
    }
}
