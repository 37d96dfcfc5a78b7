//! Adding and removing a running node's drives. [`Client::status`] lists them.

use std::{pin::pin, sync::Arc, time::Duration};

use headrace_proto::{
    DriveId, Error, NodeId, Result,
    grpc::{DrivePath, DriveRef, DriveStatus, Empty, admin_client::AdminClient},
};
use tokio::time::timeout;

use crate::{Client, control::after, node::Node};

const PROGRESS_PERIOD: Duration = Duration::from_millis(200);

impl Client {
    /// Gives a node a blank device or file, by its absolute path on that node. The node keeps it across restarts.
    pub async fn add_drive(&self, node: NodeId, path: &str) -> Result<DriveId> {
        let add = |channel| async { AdminClient::new(channel).add_drive(DrivePath { path: path.into() }).await };
        self.node(node).await?.ask(self.step_deadline(), add).await?.id.parse()
    }

    /// Moves a drive's data to its node's other drives, which evict if they must, and leaves it blank. Reports
    /// `progress` a few times a second. If this call is cancelled, the removal goes on.
    pub async fn remove_drive(
        &self,
        node: NodeId,
        drive: DriveId,
        mut progress: impl FnMut(&DriveStatus),
    ) -> Result<()> {
        let (node, id) = (self.node(node).await?, drive.to_string());
        let remove = |channel| async { AdminClient::new(channel).remove_drive(DriveRef { id: id.clone() }).await };
        // It takes as long as the drive is large, so the calls for progress carry the deadline.
        let mut removal = pin!(node.ask(after(Duration::MAX), remove));
        loop {
            if let Ok(removed) = timeout(PROGRESS_PERIOD, &mut removal).await {
                return removed.map(drop);
            }
            let ask = |channel| async { AdminClient::new(channel).get_node_status(Empty {}).await };
            let status = node.ask(self.step_deadline(), ask).await?;
            status.drives.iter().filter(|drive| drive.id == id).for_each(&mut progress);
        }
    }

    async fn node(&self, id: NodeId) -> Result<Arc<Node>> {
        let view = self.view(self.step_deadline()).await?;
        let node = view.map.index_of(id).map(|index| view.node(index).clone());
        node.ok_or_else(|| Error::invalid(format!("the cluster has no node {id}; see `headrace node ls`")))
    }
}
