//! The data plane. A transport's driver turns frames into calls on a [`session::Session`].

mod rdma;
mod session;
mod tcp;
mod tickets;
mod wire;

use std::{sync::Arc, time::Duration};

pub use rdma::{Rdma, RdmaSettings};
use rustix::net::sockopt;
pub use tickets::Tickets;
use tokio::net::{TcpListener, TcpStream};

use crate::{control::KEEPALIVE, node::Node};

/// Hands each TCP connection to the next worker, until the node stops.
pub async fn accept(node: Arc<Node>, listener: TcpListener) {
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            () = node.stopped() => return,
        };
        match accepted.and_then(|(socket, _)| for_worker(socket)) {
            Ok(socket) => {
                let served = node.clone();
                node.workers.spawn(move || tcp::serve(served, wire::Plain(socket)));
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection; if files have run out, raise `ulimit -n`");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

fn for_worker(socket: TcpStream) -> std::io::Result<std::net::TcpStream> {
    let socket = socket.into_std()?;
    // The ring does the waiting; on a non-blocking socket some kernels would hand it back.
    socket.set_nonblocking(false)?;
    socket.set_nodelay(true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, KEEPALIVE)?;
    Ok(socket)
}
