//! `headrace status`.

use anyhow::Result;
use headrace::{Client, DriveStatus, NodeReport, NodeStatus};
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
    let all_serve = nodes.iter().all(|node| node.status.is_ok() && node.route.is_ok());
    Ok(if all_serve { Outcome::Done } else { Outcome::Failed })
}

/// The map's word for the node, unless this client knows better.
pub fn state(node: &NodeReport) -> String {
    match (format!("{:?}", node.member.state).to_lowercase(), &node.status) {
        (state, Err(_)) if state == "up" => "unreachable".into(),
        (state, _) => state,
    }
}

pub fn to_json(node: &NodeReport) -> Value {
    json!({
        "id": node.member.id.to_string(),
        "name": node.member.name,
        "address": node.address,
        "zone": node.member.zone,
        "state": state(node),
        "capacity_bytes": node.member.capacity_bytes,
        "route": node.route.as_ref().ok(),
        "status": node.status.as_ref().ok(),
        "error": node.status.as_ref().err().or(node.route.as_ref().err()).map(ToString::to_string),
    })
}

fn describe(node: &NodeReport) -> String {
    let mut fields = vec![("id", node.member.id.to_string())];
    fields.extend((!node.member.zone.is_empty()).then(|| ("zone", node.member.zone.clone())));
    match &node.status {
        Ok(status) => {
            fields.push(match &node.route {
                Ok(route) => ("transport", format!("{} ({})", route.transport, route.reason)),
                Err(error) => ("error", error.to_string()),
            });
            fields.extend(details(status));
        }
        Err(error) => {
            fields.extend([("capacity", units::size(node.member.capacity_bytes)), ("error", error.to_string())])
        }
    }
    let lines = fields.iter().map(|(name, value)| format!("  {name:11}{}\n", printable(value)));
    format!("{} at {}: {}\n", printable(&node.member.name), printable(&node.address), state(node))
        + &lines.collect::<String>()
}

fn details(status: &NodeStatus) -> Vec<(&'static str, String)> {
    let total = |bytes: fn(&DriveStatus) -> u64| status.drives.iter().map(bytes).sum();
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
        ("capacity", usage(total(|drive| drive.used_bytes), total(|drive| drive.capacity_bytes))),
        ("reads", reads.join(", ")),
    ];
    fields.extend(status.drives.iter().map(|drive| {
        ("drive", format!("{}: {}, {}", drive.path, drive.state, usage(drive.used_bytes, drive.capacity_bytes)))
    }));
    fields.extend(status.buckets.iter().map(|bucket| {
        let objects = units::count(bucket.objects, "object");
        ("bucket", format!("{}: {objects}, {}", bucket.name, units::size(bucket.used_bytes)))
    }));
    fields.extend(status.warnings.iter().map(|warning| ("warning", warning.clone())));
    fields
}

fn usage(used_bytes: u64, capacity_bytes: u64) -> String {
    format!("{} of {} used", units::size(used_bytes), units::size(capacity_bytes))
}
