//! Taking drives into service and out of it.

use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use bytesize::ByteSize;
use futures::executor::block_on;
use headrace_proto::{DriveId, Error, Result};

use crate::drive::Drive;
use crate::drive::device::{self, Device};
use crate::drive::superblock::{Layout, Superblock};
use crate::index::db::{self, DriveRecord};
use crate::store::Shared;
use crate::{Faults, Identity, Store, error};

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
        faults: Option<Arc<dyn Faults>>,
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
        Ok((Drive::new(id, path, layout, Some(device), faults), record))
    }
}

impl Store {
    /// Adds a blank drive, or one that this node once had, which starts empty. The node finds it again after a
    /// restart, at this path or through its flags. Blocks.
    pub fn add_drive(&self, path: &Path) -> Result<DriveId> {
        let shared = self.shared();
        shared.index.check()?;
        let path = std::path::absolute(path).map_err(|cause| error::io("open the drive", path, cause))?;
        let id = device::peek(&path).map(|superblock| superblock.id);
        if let Some(drive) = shared.space.drives().into_iter().find(|drive| Some(drive.id) == id) {
            if drive.is_readable() {
                let problem = format!("{path:?} is, or is a copy of, the drive {:?}", drive.path);
                return Err(error::refused(problem, "this node has it already"));
            }
            // A drive that failed or was missing gets a fresh start.
            let id = drive.id;
            drop(drive);
            self.forget_drive(id)?;
        }
        let candidate = Candidate::open(&path, true)?;
        Candidate::check_all(std::slice::from_ref(&candidate), shared.identity)?;
        let (drive, record) = candidate.enlist(shared.identity, None, shared.faults.clone())?;
        let id = drive.id;
        block_on(self.save_drive(id, Some(record)))?;
        shared.space.add_drive(drive, Vec::new());
        self.start_reclaimer(id).map(|()| id)
    }

    /// Moves a drive's chunks to the others, which evict as they would for new writes, and leaves it blank. A failed
    /// or missing drive is just forgotten. Blocks.
    pub fn remove_drive(&self, id: DriveId) -> Result<()> {
        let drive = self.forget_drive(id)?;
        drive.device.as_ref().filter(|_| drive.is_readable()).map_or(Ok(()), Device::erase)
    }

    fn forget_drive(&self, id: DriveId) -> Result<Arc<Drive>> {
        let shared = self.shared();
        let drive = shared.space.remove_drive(id, || shared.index.check())?;
        // Its reclaimer must have let go of the device before anyone opens that again.
        let reclaimer = self.0.running.lock().as_mut().and_then(|running| running.reclaimers.remove(&id));
        drop(reclaimer.map(JoinHandle::join));
        block_on(self.save_drive(id, None)).map(|()| drive)
    }

    pub(crate) fn save_drive(&self, id: DriveId, record: Option<DriveRecord>) -> impl Future<Output = Result<()>> {
        self.shared().index.apply(move |batch| {
            batch.set_row(&db::drive_key(id), record.as_ref().map(db::encode).as_deref());
            batch.require_sync();
        })
    }

    pub(crate) fn start_reclaimer(&self, drive: DriveId) -> Result<()> {
        let mut running = self.0.running.lock();
        let reclaimers = &mut running.as_mut().ok_or_else(error::closed)?.reclaimers;
        reclaimers.insert(drive, spawn_thread("reclaimer", self.shared(), move |shared| shared.reclaim(drive))?);
        Ok(())
    }
}

pub fn spawn_thread(
    name: &str,
    shared: &Arc<Shared>,
    run: impl FnOnce(&Shared) + Send + 'static,
) -> Result<JoinHandle<()>> {
    let shared = shared.clone();
    let spawned = thread::Builder::new().name(name.into()).spawn(move || run(&shared));
    spawned.map_err(|cause| Error::internal(format!("cannot start a thread ({cause}); check `ulimit -u`")))
}
