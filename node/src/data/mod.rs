//! The data plane. A transport's driver turns frames into calls on a [`session::Session`].

mod local;
mod rdma;
mod session;
mod stream;
mod tickets;
mod tls;
mod wire;

use std::{io, sync::Arc};

use futures::future::OptionFuture;
use headrace_fabric::socket;
use headrace_proto::{Ticket, connection::WINDOW, grpc::Session};
pub use rdma::{Rdma, RdmaSettings};
pub use session::Seat;
pub use stream::LoanLimit;
pub use tickets::Tickets;
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio_rustls::server::TlsStream;

use crate::{
    lobby::{self, Visitor},
    node::Node,
};

/// The sockets that sessions arrive on.
pub struct Listeners {
    tcp: TcpListener,
    local: Option<UnixListener>,
}

impl Listeners {
    /// With `local`, adds an abstract Unix socket. Also returns what a session tells its client about them all.
    pub fn new(tcp: TcpListener, local: bool) -> io::Result<(Self, Session)> {
        socket::tune_before_handshake(&tcp, tcp.local_addr()?.ip());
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
    let local = local.map(|local| lobby::accept(local, |socket, visitor| start_local(node.clone(), socket, visitor)));
    tokio::select! {
        () = lobby::accept(tcp, |socket, visitor| start_tcp(node.clone(), socket, visitor)) => {}
        Some(()) = OptionFuture::from(local) => {}
        () = node.stopped() => {}
    }
}

/// The handshake happens here, so that strangers cannot keep workers busy with signatures.
async fn start_tcp(node: Arc<Node>, socket: TcpStream, visitor: Arc<Visitor>) -> io::Result<()> {
    let same_host = socket::tune_tcp(&socket)?;
    // A zero-copy send ends once it is queued, and then only the kernel can tell that the client has stopped reading.
    rustix::net::sockopt::set_tcp_user_timeout(&socket, session::STALL.as_millis() as u32)?;
    let (socket, tls) = match &node.tls {
        Some(tls) => tls.accept(socket).await.map(TlsStream::into_inner).map(|(socket, tls)| (socket, Some(tls)))?,
        None => (socket, None),
    };
    let socket = socket.into_std()?;
    // The ring does the waiting; on a non-blocking socket some kernels would hand it back.
    socket.set_nonblocking(false)?;
    let served = node.clone();
    match tls {
        Some(tls) => node.workers.spawn(move || stream::serve(served, tls::Encrypted::new(socket, tls), visitor)),
        None => node.workers.spawn(move || stream::serve(served, wire::Plain::new(socket, same_host), visitor)),
    }
    Ok(())
}

async fn start_local(node: Arc<Node>, socket: UnixStream, visitor: Arc<Visitor>) -> io::Result<()> {
    let socket = socket.into_std()?;
    socket.set_nonblocking(false)?;
    socket::tune_local(&socket)?;
    let served = node.clone();
    node.workers.spawn(move || stream::serve(served, local::Local::new(socket), visitor));
    Ok(())
}
