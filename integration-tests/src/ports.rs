//! Ports that stay a server's own across its restarts.

use std::net::{Ipv4Addr, TcpListener};

/// Below the range from which the kernel picks the ports of outgoing connections.
const BLOCKS: std::ops::Range<u16> = 5_000..8_000;
const BLOCK_PORTS: u16 = 4;

/// Three free ports in a row. Listening on a fourth keeps other tests, in any process, away from them.
pub struct Ports {
    pub first: u16,
    _claim: TcpListener,
}

impl Ports {
    pub fn reserve() -> Self {
        let bind = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok();
        let try_block = |_| {
            let first = fastrand::u16(BLOCKS) * BLOCK_PORTS;
            let last = first + BLOCK_PORTS - 1;
            let claim = bind(last)?;
            (first..last).all(|port| bind(port).is_some()).then_some(Self { first, _claim: claim })
        };
        BLOCKS.into_iter().find_map(try_block).expect("no free loopback ports")
    }
}
