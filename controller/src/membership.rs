//! `headrace node`, `headrace cluster` and `headrace etcd`.

use anyhow::Result;
use clap::Subcommand;
use futures::future::try_join_all;
use headrace::{Client, DrainProgress, Member, NodeReport};
use serde_json::json;

use crate::{
    Outcome,
    output::Output,
    status,
    table::{or_dash, table},
    units,
};

#[derive(Subcommand)]
pub enum NodeCommand {
    /// List the nodes, one on each line
    Ls,
    /// Move all of a node's data to the others, and wait until it can be switched off
    ///
    /// The drain goes on if this command is stopped. Run it again to take up the wait.
    Drain {
        /// Its name, address or id
        node: String,
        /// Go on even if the others must evict data, or are fewer than the replicas
        #[arg(long)]
        force: bool,
        /// Let the node take data again
        #[arg(long, conflicts_with = "force")]
        cancel: bool,
    },
    /// Declare a node powered off, so that the cluster stops waiting for it
    ///
    /// What only that node held is lost. Make sure that it is off: a node that is merely cut off could serve stale data.
    Forget {
        /// Its name, address or id
        node: String,
    },
}

impl NodeCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<Outcome> {
        let (member, change, summary) = match self {
            Self::Ls => return list(client, output).await,
            Self::Drain { node, cancel: true, .. } => {
                let member = client.find_node(&node).await?;
                client.cancel_drain(member.id).await?;
                (member, "restored", "takes data again")
            }
            Self::Drain { node, force, .. } => {
                let member = client.find_node(&node).await?;
                drain(client, &member, force, output).await?;
                (member, "drained", "is drained and can be switched off")
            }
            Self::Forget { node } => {
                let member = client.find_node(&node).await?;
                client.forget_node(member.id).await?;
                (member, "forgotten", "is forgotten")
            }
        };
        let Member { id, name, address, .. } = member;
        output.done(&json!({ change: id.to_string() }), &format!("node {name} at {address} {summary}"))?;
        Ok(Outcome::Done)
    }
}

async fn list(client: &Client, output: Output) -> Result<Outcome> {
    let nodes = client.status().await?;
    let row = |node: &NodeReport| {
        let (used_bytes, capacity_bytes) = status::space(node);
        [
            units::short_id(&node.member.id.to_string()),
            node.member.name.clone(),
            node.address.clone(),
            or_dash(Some(node.member.zone.clone())),
            node.state().into(),
            or_dash(used_bytes.map(units::size)),
            units::size(capacity_bytes),
            node.share.held.to_string(),
            or_dash(status::moves(node.share)),
        ]
    };
    let headings = ["ID", "NAME", "ADDRESS", "ZONE", "STATE", "USED", "CAPACITY", "PARTITIONS", "MOVES"];
    output.show(&nodes.iter().map(status::to_json).collect(), || table(headings, nodes.iter().map(row)))?;
    Ok(Outcome::Done)
}

async fn drain(client: &Client, member: &Member, force: bool, output: Output) -> Result<()> {
    let mut countdown = output.countdown();
    let progress = |DrainProgress { partitions_left, bytes_left, .. }| {
        let partitions = units::count(partitions_left as u64, "partition");
        countdown(partitions_left as u64, format!("{partitions} and {} left", units::size(bytes_left)));
    };
    Ok(client.drain_node(member.id, force, progress).await?)
}

#[derive(Subcommand)]
pub enum ClusterCommand {
    /// Change the cluster's settings while it serves
    ///
    /// The nodes then copy or drop the difference, as they do for a join. `headrace node ls` shows how far they are.
    Set {
        /// How many nodes hold each object
        #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u8).range(1..=3))]
        replicas: u8,
        /// Go on even if that evicts data, or the nodes are fewer than the replicas
        #[arg(long)]
        force: bool,
    },
}

impl ClusterCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<Outcome> {
        let Self::Set { replicas, force } = self;
        client.set_replicas(replicas, force).await?;
        let summary = format!("the cluster keeps {}", units::count(replicas.into(), "replica"));
        output.done(&json!({ "replicas": replicas }), &summary)?;
        Ok(Outcome::Done)
    }
}

#[derive(Subcommand)]
pub enum EtcdCommand {
    /// Put the nodes' map, buckets and tokens back into an etcd that has lost them
    Refill {
        /// A node that is powered off, by name, address or id. Every other node must answer
        ///
        /// The keys that it served start empty, whatever the replicas, since it may have taken newer writes.
        #[arg(long, value_name = "NODE", value_delimiter = ',')]
        forget: Vec<String>,
    },
}

impl EtcdCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<Outcome> {
        let Self::Refill { forget } = self;
        let forgotten = try_join_all(forget.iter().map(|node| client.find_node(node))).await?;
        let ids: Vec<_> = forgotten.iter().map(|member| member.id).collect();
        client.refill_etcd(&ids).await?;
        let ids: Vec<_> = ids.iter().map(ToString::to_string).collect();
        output.done(&json!({ "refilled": true, "forgotten": ids }), "refilled etcd from the nodes")?;
        Ok(Outcome::Done)
    }
}
