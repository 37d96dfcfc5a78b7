//! Waiting for the reclaimers to free all of a bucket or a drive.

use std::sync::Arc;

use bytesize::ByteSize;
use headrace_proto::{BucketId, DriveId, Error, Kind, Result, unix_ms};

use super::state::{DriveSpace, State};
use super::{PINNED_PERCENT, Space};
use crate::drive::Drive;
use crate::{DriveState, error};

impl Space {
    /// Blocks until `is_done`.
    fn wait(&self, is_healthy: impl Fn() -> Result<()>, mut is_done: impl FnMut(&mut State) -> bool) -> Result<()> {
        let mut state = self.state.lock();
        self.wake_all();
        while !is_done(&mut state) {
            is_healthy()?;
            if state.closed {
                return Err(error::closed());
            }
            self.changed.wait(&mut state);
        }
        Ok(())
    }

    /// Refuses the bucket's writes from now on, and blocks until its segments are free.
    pub fn remove_bucket(&self, id: BucketId, is_healthy: impl Fn() -> Result<()>) -> Result<()> {
        self.state.lock().removed.insert(id);
        self.retry_stuck();
        self.wait(is_healthy, |state| state.drives.iter().all(|space| !space.logs.contains_key(&id)))
    }

    /// Blocks until the drive is empty, then forgets it.
    pub fn remove_drive(&self, id: DriveId, is_healthy: impl Fn() -> Result<()>) -> Result<Arc<Drive>> {
        let drive = self.start_drain(id)?;
        let mut is_stuck = false;
        let drained = self.wait(is_healthy, |state| {
            state.drives.retain(|space| space.drive.id != id || !space.logs.is_empty());
            // The drive that was to take its chunks may have failed since.
            let is_last = state.serving_drives().next().is_none();
            is_stuck = state.drive(id).is_some_and(|it| !it.stuck.is_empty() || is_last && it.drive.is_readable());
            is_stuck || state.drive(id).is_none()
        });
        if drained.is_err() || is_stuck {
            drive.change_state(DriveState::Draining, DriveState::Serving);
        }
        self.retry_stuck();
        self.wake_all();
        match drained {
            Ok(()) if is_stuck => Err(Error::new(
                Kind::Full,
                "the other drives have failed, or have no room for this one's pinned or kept objects; \
                 add a drive or remove objects",
            )),
            drained => drained.map(|()| drive),
        }
    }

    fn start_drain(&self, id: DriveId) -> Result<Arc<Drive>> {
        let mut state = self.state.lock();
        let others = state.serving_drives().filter(|space| space.drive.id != id);
        let capacity_left: u64 = others.map(|space| space.drive.layout.capacity_bytes).sum();
        let segments = state.drives.iter().flat_map(DriveSpace::segments);
        let pinned: u64 = segments.map(|segment| segment.contents.pinned_bytes(unix_ms())).sum();
        let Some(space) = state.drive(id) else {
            return Err(error::refused(format!("this node has no drive {id}"), "`headrace drive ls` lists its drives"));
        };
        if space.is_serving() && capacity_left == 0 {
            return Err(error::refused("this is the node's last drive", "add another first, or drain the node"));
        }
        if space.is_serving() && pinned > capacity_left / 100 * PINNED_PERCENT {
            let problem = format!("{} of pinned objects do not fit the other drives", ByteSize(pinned));
            return Err(error::refused(problem, "unpin some, or add a drive first"));
        }
        space.drive.change_state(DriveState::Serving, DriveState::Draining);
        space.stuck.clear();
        Ok(space.drive.clone())
    }

    fn retry_stuck(&self) {
        self.state.lock().drives.iter_mut().for_each(|space| space.stuck.clear());
    }
}
