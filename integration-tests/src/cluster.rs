//! Nodes that share an etcd.

use std::time::Duration;

use headrace::{Client, Config};
use headrace_proto::{
    PROTOCOL_VERSION,
    grpc::{WatchMapRequest, cache_client::CacheClient},
    placement::{Map, MemberState},
};

use crate::{Cli, Etcd, Node, NodeSpec, block_on, wait_until};

/// How long one node may take to send its map before it counts as not having one.
const MAP_TIMEOUT: Duration = Duration::from_secs(5);
/// Sending and reading a map takes an unoptimized build tens of milliseconds.
const MAP_POLL_PAUSE: Duration = Duration::from_millis(200);

pub struct Cluster {
    pub nodes: Vec<Node>,
    pub etcd: Etcd,
    /// What new nodes are started with, and what the cluster has once it is at rest.
    pub replicas: u8,
}

impl Cluster {
    /// Default nodes on loopback. Returns once the cluster is at rest.
    pub fn start(nodes: usize, replicas: u8) -> Self {
        Self::start_with(Etcd::start(), replicas, vec![Node::spec(); nodes])
    }

    pub fn start_with(etcd: Etcd, replicas: u8, specs: impl IntoIterator<Item = NodeSpec>) -> Self {
        let mut cluster = Self { nodes: Vec::new(), etcd, replicas };
        cluster.nodes = specs.into_iter().map(|spec| cluster.member(spec).spawn()).collect();
        cluster.nodes.iter_mut().for_each(Node::wait_until_serving);
        cluster.wait_until_at_rest();
        cluster
    }

    /// Adds a node. Returns once it serves, which may be before any data has moved.
    pub fn join(&mut self, spec: NodeSpec) {
        self.nodes.push(self.member(spec).start());
    }

    /// Settings for a client that knows every node, over TCP.
    pub fn config(&self) -> Config {
        let mut config = self.nodes[0].config();
        config.endpoint = self.nodes.iter().map(Node::endpoint).collect::<Vec<_>>().join(",");
        config
    }

    pub fn client(&self) -> Client {
        Client::new(self.config()).expect("valid settings")
    }

    pub fn cli(&self) -> Cli {
        Cli::default().with_config(&self.config())
    }

    /// Waits until all of `nodes` have one map, in which they are up and every partition is whole and at home.
    pub fn wait_until_at_rest(&self) -> Map {
        wait_until("the cluster is at rest", || {
            std::thread::sleep(MAP_POLL_PAUSE);
            let mut maps = self.nodes.iter().map(Node::map);
            let map = maps.next()?.filter(|map| self.is_at_rest(map))?;
            maps.all(|other| other.is_some_and(|other| other.epoch == map.epoch)).then_some(map)
        })
    }

    fn is_at_rest(&self, map: &Map) -> bool {
        let up = |node: &Node| {
            map.members.iter().any(|member| member.address == node.endpoint() && member.state == MemberState::Up)
        };
        let is_running = |member: u16| self.nodes.iter().any(|node| node.endpoint() == map.member(member).address);
        let copies = self.nodes.len().min(self.replicas.into());
        self.nodes.iter().all(up)
            && map.placements.iter().all(|placement| {
                let (owners, homes) = (&placement.owners, &placement.homes);
                (owners.len(), homes.len()) == (copies, copies)
                    && owners[0].member == homes[0]
                    && owners
                        .iter()
                        .all(|owner| owner.complete && homes.contains(&owner.member) && is_running(owner.member))
            })
    }

    fn member(&self, spec: NodeSpec) -> NodeSpec {
        spec.etcd(&self.etcd).flag("--replicas", self.replicas)
    }
}

impl Node {
    /// The node's current map, if it answers.
    pub fn map(&self) -> Option<Map> {
        let ask = async {
            let request = WatchMapRequest { protocol_version: PROTOCOL_VERSION, ..Default::default() };
            let maps = CacheClient::new(self.channel()).watch_map(self.request(request)).await;
            Map::decode(&maps.ok()?.into_inner().message().await.ok()??.map).ok()
        };
        block_on(async { tokio::time::timeout(MAP_TIMEOUT, ask).await.ok()? })
    }
}
