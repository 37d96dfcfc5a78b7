//! `headrace drive`.

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use headrace::{Client, DriveStatus, NodeReport};
use serde_json::json;

use crate::{Outcome, output::Output, table::table, units};

/// A shorter start of an id is more likely a slip than a choice.
const MIN_ID_CHARS: usize = 4;

#[derive(Subcommand)]
pub enum Command {
    /// List the drives
    Ls(Scope),
    /// Give a node a blank device or file. It keeps it across restarts
    Add {
        /// Its full path on the node. Name a device under /dev/disk/by-id, which outlasts a reboot
        path: String,
        #[command(flatten)]
        scope: Scope,
    },
    /// Move a drive's data to its node's other drives, and leave it blank
    ///
    /// The other drives evict if they lack room. The removal goes on if this command is stopped.
    #[command(alias = "rm")]
    Remove {
        /// Its id or path
        drive: String,
        #[command(flatten)]
        scope: Scope,
    },
}

#[derive(Args)]
pub struct Scope {
    /// The node, by name, address or id
    #[arg(long)]
    node: Option<String>,
}

impl Scope {
    async fn nodes(&self, client: &Client) -> Result<Vec<NodeReport>> {
        let Some(node) = &self.node else { return Ok(client.status().await?) };
        let id = client.find_node(node).await?.id;
        Ok(client.status().await?.into_iter().filter(|node| node.member.id == id).collect())
    }
}

impl Command {
    pub async fn run(self, client: &Client, output: Output) -> Result<Outcome> {
        match self {
            Self::Ls(scope) => return list(&scope.nodes(client).await?, output),
            Self::Add { path, scope } => {
                let [node] = &scope.nodes(client).await?[..] else {
                    bail!("the cluster has several nodes; say which with --node (see `headrace node ls`)");
                };
                let id = client.add_drive(node.member.id, &path).await?.to_string();
                output.done(&json!({ "added": id }), &format!("added {path:?} to {} as drive {id}", node.address))?;
            }
            Self::Remove { drive, scope } => remove(client, &scope.nodes(client).await?, &drive, output).await?,
        }
        Ok(Outcome::Done)
    }
}

fn list(nodes: &[NodeReport], output: Output) -> Result<Outcome> {
    let to_json = |(node, drive): (&NodeReport, &DriveStatus)| {
        let mut value = json!(drive);
        value["node"] = json!({ "id": node.member.id.to_string(), "name": node.member.name, "address": node.address });
        value
    };
    let row = |(node, drive): (&NodeReport, &DriveStatus)| {
        let [used, capacity] = [drive.used_bytes, drive.capacity_bytes].map(units::size);
        let (name, address) = (node.member.name.clone(), node.address.clone());
        [units::short_id(&drive.id), name, address, drive.state.clone(), used, capacity, drive.path.clone()]
    };
    let text = || table(["ID", "NODE", "ADDRESS", "STATE", "USED", "CAPACITY", "PATH"], drives(nodes).map(row));
    output.show(&drives(nodes).map(to_json).collect(), text)?;
    Ok(if warn_of_silent(nodes, output) { Outcome::Failed } else { Outcome::Done })
}

async fn remove(client: &Client, nodes: &[NodeReport], wanted: &str, output: Output) -> Result<()> {
    let by_id = |drive: &DriveStatus| wanted.len() >= MIN_ID_CHARS && drive.id.starts_with(&wanted.to_lowercase());
    let found: Vec<_> = drives(nodes).filter(|(_, drive)| by_id(drive) || drive.path == wanted).collect();
    // A node that does not answer may have a drive at the same path.
    let unsure = warn_of_silent(nodes, output);
    let (node, drive) = match found[..] {
        [] => bail!("found no drive {wanted:?}; see `headrace drive ls`"),
        [(node, drive)] if !unsure || by_id(drive) => (node, drive),
        _ => bail!("{wanted:?} may be one of several drives; give the drive's id, or --node"),
    };
    let mut countdown = output.countdown();
    let progress = move |now: &DriveStatus| countdown(now.used_bytes, format!("{} left", units::size(now.used_bytes)));
    client.remove_drive(node.member.id, drive.id.parse()?, progress).await?;
    let (path, address) = (&drive.path, &node.address);
    let summary = format!("removed {path:?} from {address}; if the node's flags name it, its next start takes it back");
    output.done(&json!({ "removed": drive.id }), &summary)
}

fn drives(nodes: &[NodeReport]) -> impl Iterator<Item = (&NodeReport, &DriveStatus)> {
    nodes.iter().flat_map(|node| node.status.iter().flat_map(|status| &status.drives).map(move |drive| (node, drive)))
}

/// Returns whether any node did not answer.
fn warn_of_silent(nodes: &[NodeReport], output: Output) -> bool {
    let errors: Vec<_> = nodes.iter().filter_map(|node| node.status.as_ref().err()).collect();
    errors.iter().for_each(|error| output.warn(&format!("some drives are unknown: {error}")));
    !errors.is_empty()
}
