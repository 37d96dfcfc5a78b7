//! Socket settings that nodes and clients share.

use std::{io, net::SocketAddr, os::fd::AsFd};

use rustix::net::{SocketAddrAny, getpeername, getsockname, sockopt};

/// Room for several chunks, as far as `net.core.wmem_max` allows. TCP finds its own size, but a Unix socket does not.
const LOCAL_BUFFER_BYTES: usize = 4 << 20;

const SAME_HOST_BUFFER_BYTES: usize = 512 << 10;

/// Prepares a connected data-plane socket. Returns whether its other end is on this host.
pub fn tune_tcp(socket: impl AsFd) -> io::Result<bool> {
    sockopt::set_tcp_nodelay(&socket, true)?;
    let ip = |address: Option<SocketAddrAny>| {
        address.and_then(|address| SocketAddr::try_from(address).ok()).map(|address| address.ip())
    };
    let (local, peer) = (ip(Some(getsockname(&socket)?)), ip(getpeername(&socket)?));
    let same_host = local == peer || peer.is_some_and(|peer| peer.to_canonical().is_loopback());
    if same_host {
        // There is no network to be careful with, and where BBR is the default its pacing halves the rate.
        let _ = sockopt::set_tcp_congestion(&socket, "reno");
        // Nor is there a delay to cover: what the kernel would queue beyond this only falls out of the CPU's caches.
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
