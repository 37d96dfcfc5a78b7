//! `headrace status`.

use anyhow::Result;
use headrace::{Client, NodeReport, NodeStatus, Share};
use serde_json::{Value, json};

use crate::{
    Outcome,
    output::{Output, printable},
    units,
};

pub async fn run(client: &Client, output: Output) -> Result<Outcome> {
    let nodes = client.status().await?;
    let text = || nodes.iter().map(describe).collect::<Vec<_>>().join("\n");
    output.show(&json!({ "nodes": nodes.iter().map(to_json).collect::<Value>() }), text)?;
    let all_serve = nodes.iter().all(|node| node.error().is_none());
    Ok(if all_serve { Outcome::Done } else { Outcome::Failed })
}

/// The bytes used of the drives that work, and their capacity. The map stands in for a node that does not answer.
pub fn space(node: &NodeReport) -> (Option<u64>, u64) {
    let Ok(status) = &node.status else { return (None, node.member.capacity_bytes) };
    let working = || status.drives.iter().filter(|drive| matches!(&*drive.state, "serving" | "draining"));
    (Some(working().map(|drive| drive.used_bytes).sum()), working().map(|drive| drive.capacity_bytes).sum())
}

/// The partitions that are on their way to or from the node, if any are.
pub fn moves(Share { arriving, leaving, .. }: Share) -> Option<String> {
    (arriving + leaving > 0).then(|| format!("{arriving} arriving, {leaving} leaving"))
}

pub fn to_json(node: &NodeReport) -> Value {
    json!({
        "id": node.member.id.to_string(),
        "name": node.member.name,
        "address": node.address,
        "zone": node.member.zone,
        "state": node.state(),
        "capacity_bytes": space(node).1,
        "used_bytes": space(node).0,
        "partitions": node.share,
        "route": node.route.as_ref().ok(),
        "status": node.status.as_ref().ok(),
        "error": node.error().map(ToString::to_string),
    })
}

fn describe(node: &NodeReport) -> String {
    let mut fields = vec![("id", node.member.id.to_string())];
    fields.extend((!node.member.zone.is_empty()).then(|| ("zone", node.member.zone.clone())));
    fields.push(match space(node) {
        (Some(used_bytes), capacity_bytes) => ("capacity", usage(used_bytes, capacity_bytes)),
        (None, capacity_bytes) => ("capacity", units::size(capacity_bytes)),
    });
    let moves = moves(node.share).unwrap_or_else(|| "none moving".into());
    fields.push(("partitions", format!("{} held, {moves}", node.share.held)));
    match &node.status {
        Ok(status) => {
            fields.push(match &node.route {
                Ok(route) => ("transport", format!("{} ({})", route.transport, route.reason)),
                Err(error) => ("error", error.to_string()),
            });
            fields.extend(details(status));
        }
        Err(error) => fields.push(("error", error.to_string())),
    }
    let lines = fields.iter().map(|(name, value)| format!("  {name:12}{}\n", printable(value)));
    format!("{} at {}: {}\n", printable(&node.member.name), printable(&node.address), node.state())
        + &lines.collect::<String>()
}

fn details(status: &NodeStatus) -> Vec<(&'static str, String)> {
    let process = [
        format!("version {}", status.version),
        format!("up {}", units::duration(status.uptime_ms / 1000 * 1000)),
        units::count(status.workers.into(), "worker"),
        units::count(status.connections, "connection"),
    ];
    let fixed = if status.fixed_buffers { "registered" } else { "not registered" };
    let reads = [
        format!("{} from memory", status.memory_hits),
        format!("{} from drives", status.memory_misses),
        units::count(status.checksum_failures, "checksum failure"),
    ];
    let mut fields = vec![
        ("process", process.join(", ")),
        ("memory", format!("{}, pages: {}, {fixed} with io_uring", units::size(status.arena_bytes), status.pages)),
        ("reads", reads.join(", ")),
    ];
    fields.extend(status.drives.iter().map(|drive| {
        ("drive", format!("{}: {}, {}", drive.path, drive.state, usage(drive.used_bytes, drive.capacity_bytes)))
    }));
    fields.extend(status.nics.iter().map(|nic| {
        let [written, read] = [nic.written_bytes, nic.read_bytes].map(units::size);
        ("rdma", format!("{}: {written} written to clients, {read} read from them", nic.name))
    }));
    fields.extend(status.buckets.iter().map(|bucket| {
        let objects = units::count(bucket.objects, "object");
        let pinned = if bucket.pinned_bytes == 0 {
            String::new()
        } else {
            format!(", {} pinned", units::size(bucket.pinned_bytes))
        };
        ("bucket", format!("{}: {objects}, {}{pinned}", bucket.name, units::size(bucket.used_bytes)))
    }));
    if status.origin_fetches > 0 {
        let chunks = units::count(status.origin_fetches, "chunk");
        fields.push(("origins", format!("{chunks} fetched, {}", units::size(status.origin_bytes))));
    }
    if let Some(member) = &status.member {
        let (copied, replicas) = (units::size(member.copied_bytes), units::count(member.replicas.into(), "replica"));
        fields.push(("cluster", format!("map {}, {replicas}, {copied} copied from other nodes", member.epoch)));
        fields.extend(member.etcd_problem.iter().map(|problem| ("warning", format!("etcd: {problem}"))));
    }
    fields.extend(status.warnings.iter().map(|warning| ("warning", warning.clone())));
    fields
}

fn usage(used_bytes: u64, capacity_bytes: u64) -> String {
    format!("{} of {} used", units::size(used_bytes), units::size(capacity_bytes))
}
