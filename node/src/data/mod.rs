//! The data plane. A transport's driver turns frames into calls on a [`session::Session`].

mod local;
mod rdma;
mod session;
mod stream;
mod tickets;
mod wire;

use std::{io, sync::Arc, time::Duration};

use futures::future::OptionFuture;
use headrace_fabric::socket;
use headrace_proto::{Ticket, connection::WINDOW, grpc::Session};
pub use rdma::{Rdma, RdmaSettings};
use rustix::net::sockopt;
pub use tickets::Tickets;
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

use crate::{control::KEEPALIVE, node::Node};

/// The sockets that sessions arrive on.
pub struct Listeners {
    tcp: TcpListener,
    local: Option<UnixListener>,
}

impl Listeners {
    /// With `local`, adds an abstract Unix socket. Also returns what a session tells its client about them all.
    pub fn new(tcp: TcpListener, local: bool) -> io::Result<(Self, Session)> {
        let mut offer =
            Session { data_port: tcp.local_addr()?.port().into(), window: WINDOW as u32, ..Session::default() };
        let mut listeners = Self { tcp, local: None };
        if let Some(host) = socket::host_id().filter(|_| local) {
            (offer.host, offer.local_socket) = (host, format!("headrace-{}", Ticket::random()));
            listeners.local = Some(UnixListener::bind(format!("\0{}", offer.local_socket))?);
        }
        Ok((listeners, offer))
    }
}

/// Hands each connection to the next worker, until the node stops.
pub async fn accept(node: Arc<Node>, Listeners { tcp, local }: Listeners) {
    loop {
        let started = tokio::select! {
            accepted = tcp.accept() => accepted.and_then(|(socket, _)| start_tcp(&node, socket)),
            Some(accepted) = OptionFuture::from(local.as_ref().map(UnixListener::accept)) => {
                accepted.and_then(|(socket, _)| start_local(&node, socket))
            }
            () = node.stopped() => return,
        };
        if let Some(error) = started.err().filter(|error| error.kind() != io::ErrorKind::NotConnected) {
            tracing::warn!(%error, "cannot accept a connection; if files have run out, raise `ulimit -n`");
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}

fn start_tcp(node: &Arc<Node>, socket: TcpStream) -> io::Result<()> {
    let socket = socket.into_std()?;
    // The ring does the waiting; on a non-blocking socket some kernels would hand it back.
    socket.set_nonblocking(false)?;
    let same_host = socket::tune_tcp(&socket)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, KEEPALIVE)?;
    let served = node.clone();
    node.workers.spawn(move || stream::serve(served, wire::Plain::new(socket, same_host)));
    Ok(())
}

fn start_local(node: &Arc<Node>, socket: UnixStream) -> io::Result<()> {
    let socket = socket.into_std()?;
    socket.set_nonblocking(false)?;
    socket::tune_local(&socket)?;
    let served = node.clone();
    node.workers.spawn(move || stream::serve(served, local::Local::new(socket)));
    Ok(())
}
