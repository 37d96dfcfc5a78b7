//! Nodes and clients over Soft-RoCE, on NVMe devices. Run by `integration-tests/vm/test`, and fails anywhere else.

mod access;
mod addresses;
mod costs;
mod doctor;
mod faults;
mod strain;
mod transfers;

use headrace::{Client, Route, Transport};
use headrace_integration_tests::{
    Cluster, Etcd, Node, NodeSpec, PATIENCE, Target, behaviour_suite,
    vm::{Afterwards, DRIVES, shell},
};

/// The address of `eth0`, which `rxe0` sits on.
const NIC_ADDRESS: &str = "192.0.2.1";

mod one_node {
    use super::*;

    behaviour_suite!(Target::from(spec_on(&DRIVES).trusted_ip(NIC_ADDRESS).start()).over(Transport::Rdma).modest());
}

mod two_nodes {
    use super::*;

    behaviour_suite!({
        let specs = DRIVES.map(|drive| spec_on(&[drive]).trusted_ip(NIC_ADDRESS).flag("--workers", 1));
        Target::from(Cluster::start_with(Etcd::start(), 1, specs)).over(Transport::Rdma).modest()
    });
}

/// A node on these drives, which are wiped first. It listens on loopback, so that it stays reachable without `eth0`.
fn spec_on(drives: &[&str]) -> NodeSpec {
    Target::release();
    drives.iter().fold(Node::spec().switch("--no-local"), |spec, drive| {
        shell(&format!("blkdiscard --force --zeroout --length 4MiB {drive}"));
        spec.drive(drive)
    })
}

fn start_node() -> Node {
    spec_on(&DRIVES).start()
}

fn client_over(node: &Node, transport: Transport) -> Client {
    let mut config = node.config();
    (config.transport, config.timeout) = (transport, PATIENCE);
    Client::new(config).unwrap()
}

async fn route(client: &Client) -> headrace::Result<Route> {
    client.status().await?.remove(0).route
}
