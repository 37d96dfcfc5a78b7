//! Taking drives into service and out of it.

use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;

use futures::executor::block_on;
use headrace_proto::{DriveId, Result};

use crate::drive::Drive;
use crate::drive::candidate::Candidate;
use crate::drive::device::{self, Device};
use crate::index::db::{self, DriveRecord};
use crate::{Store, error};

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
        let (drive, record) = candidate.enlist(shared.identity, None, &shared.setting)?;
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
        reclaimers.insert(drive, self.shared().spawn("reclaimer", move |shared| shared.reclaim(drive))?);
        Ok(())
    }
}
