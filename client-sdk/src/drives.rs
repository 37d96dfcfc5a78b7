//! Adding and removing a running node's drives. [`Client::status`] lists them.

use std::{pin::pin, time::Duration};

use headrace_proto::{
    DriveId, NodeId, Result,
    grpc::{DrivePath, DriveRef, DriveStatus, admin_client::AdminClient},
};
use tokio::time::timeout;

use crate::{Client, control::after};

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
            let status = node.status(self.step_deadline()).await?;
            status.drives.iter().filter(|drive| drive.id == id).for_each(&mut progress);
        }
    }
}
