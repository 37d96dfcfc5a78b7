//! Deciding whether a device may become one of this node's drives, and making it one.

use std::path::Path;
use std::sync::Arc;

use bytesize::ByteSize;
use headrace_proto::{DriveId, Result};

use super::device::Device;
use super::superblock::{Layout, Superblock};
use super::{Drive, Setting};
use crate::index::db::DriveRecord;
use crate::{Identity, error};

/// A device that is open and locked, and has not been written to.
pub struct Candidate {
    pub device: Device,
    /// `None` if it is blank.
    pub superblock: Option<Superblock>,
    pub capacity_bytes: u64,
    pub added: bool,
}

impl Candidate {
    pub fn open(path: &Path, added: bool) -> Result<Self> {
        let device = Device::open(path)?;
        let superblock = device.read_superblock()?;
        let size_bytes = device.size_bytes;
        let capacity_bytes = match superblock.map(|superblock| superblock.layout) {
            Some(layout) if !layout.can_become(size_bytes) => layout.capacity_bytes,
            _ => size_bytes,
        };
        Ok(Self { device, superblock, capacity_bytes, added })
    }

    pub fn id(&self) -> Option<DriveId> {
        self.superblock.map(|superblock| superblock.id)
    }

    pub fn check_all(candidates: &[Self], identity: Identity) -> Result<()> {
        for (position, Self { device, superblock, .. }) in candidates.iter().enumerate() {
            let Some(Superblock { owner, id, layout, .. }) = *superblock else { continue };
            let problem = if owner.cluster != identity.cluster {
                format!("belongs to cluster {}, and this node to {}", owner.cluster, identity.cluster)
            } else if owner.node != identity.node {
                format!("belongs to node {}, and this is node {}", owner.node, identity.node)
            } else if let Some(twin) = candidates[..position].iter().find(|other| other.id() == Some(id)) {
                format!("is a copy of {:?}", twin.device.path)
            } else if device.size_bytes < layout.capacity_bytes {
                format!("has shrunk from {} to {}", ByteSize(layout.capacity_bytes), ByteSize(device.size_bytes))
            } else {
                continue;
            };
            return Err(device.refusal(&problem));
        }
        Ok(())
    }

    /// An index that missed a stretch of the node's life would serve heads that have since been replaced.
    pub fn check_claim(&self, known: &[DriveRecord], index_path: &Path) -> Result<()> {
        let Some(Superblock { id, claim, .. }) = self.superblock else { return Ok(()) };
        if known.iter().any(|record| record.id == id && record.claim != claim) {
            return Err(error::refused(
                format!("the drive {:?} has been used with another data folder since this one", self.device.path),
                format!("use that data folder, or delete {index_path:?} and the node starts empty"),
            ));
        }
        Ok(())
    }

    /// Writes the superblock if it is new or has changed. `known` is what the index has on this drive.
    pub fn enlist(
        self,
        owner: Identity,
        known: Option<&DriveRecord>,
        setting: &Setting,
    ) -> Result<(Arc<Drive>, DriveRecord)> {
        let Self { mut device, superblock: old, capacity_bytes, added } = self;
        let path = device.path.clone();
        let id = old.map_or_else(DriveId::random, |old| old.id);
        let claim = known.map_or_else(|| DriveId::random().0 as u64, |record| record.claim);
        let layout = known.map_or(Layout::for_capacity(capacity_bytes), |it| Layout { capacity_bytes, ..it.layout });
        let superblock = Superblock { owner, id, claim, layout };
        if old != Some(superblock) {
            device.preallocate(capacity_bytes)?;
            device.write_superblock(&superblock)?;
        }
        match (old, known) {
            (None, _) => {
                tracing::info!(drive = %id, ?path, capacity = %ByteSize(capacity_bytes), "adopted a blank drive")
            }
            (Some(_), None) => {
                tracing::warn!(drive = %id, ?path, "the index does not know this drive, so it starts empty")
            }
            (Some(_), Some(_)) => {}
        }
        let record = DriveRecord { id, claim, layout, path: path.clone().into(), added };
        Ok((Drive::new(id, path, layout, Some(device), setting), record))
    }
}
