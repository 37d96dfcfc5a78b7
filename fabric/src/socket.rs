//! Socket settings that nodes and clients share.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    os::fd::AsFd,
};

use rustix::net::{SocketAddrAny, getpeername, getsockname, sockopt};

/// Room for several chunks, as far as `net.core.wmem_max` allows. TCP finds its own size, but a Unix socket does not.
const LOCAL_BUFFER_BYTES: usize = 4 << 20;

const SAME_HOST_BUFFER_BYTES: usize = 512 << 10;

/// Prepares a socket that will listen on `ip` or connect to it. One that has started with BBR stays paced, whatever
/// [`tune_tcp`] gives it later.
pub fn tune_before_handshake(socket: impl AsFd, ip: IpAddr) {
    if ip.to_canonical().is_loopback() {
        use_reno(socket);
    }
}

/// There is no network to be careful with, and where BBR is the default it halves the rate.
fn use_reno(socket: impl AsFd) {
    let _ = sockopt::set_tcp_congestion(socket, "reno");
}

/// Prepares a connected data-plane socket. Returns whether its other end is on this host.
pub fn tune_tcp(socket: impl AsFd) -> io::Result<bool> {
    sockopt::set_tcp_nodelay(&socket, true)?;
    let ip = |address: Option<SocketAddrAny>| {
        address.and_then(|address| SocketAddr::try_from(address).ok()).map(|address| address.ip())
    };
    let (local, peer) = (ip(Some(getsockname(&socket)?)), ip(getpeername(&socket)?));
    let same_host = local == peer || peer.is_some_and(|peer| peer.to_canonical().is_loopback());
    if same_host {
        use_reno(&socket);
        // There is no delay to cover: what the kernel would queue beyond this only falls out of the CPU's caches.
        sockopt::set_socket_send_buffer_size(&socket, SAME_HOST_BUFFER_BYTES)?;
    }
    Ok(same_host)
}

/// A deep queue of lent pages fills no cache, and lets the sender sleep for longer.
pub fn tune_local(socket: impl AsFd) -> io::Result<()> {
    Ok(sockopt::set_socket_send_buffer_size(socket, LOCAL_BUFFER_BYTES)?)
}

/// The same for exactly the processes that can reach each other's abstract Unix sockets.
pub fn host_id() -> Option<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = std::fs::read_link("/proc/thread-self/ns/net").ok()?;
    Some(format!("{} {}", boot.trim(), namespace.display()))
}

#[cfg(all(test, not(miri)))]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_connection_on_loopback_starts_with_reno() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        tune_before_handshake(&listener, address.ip());
        let _client = TcpStream::connect(address).unwrap();
        assert_eq!(sockopt::tcp_congestion(listener.accept().unwrap().0).unwrap(), "reno");
    }
}
