//! A drive in service: moving bytes to and from it, and noticing when it has failed.

pub mod candidate;
pub mod device;
mod errors;
pub mod load;
pub mod superblock;

use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::Duration;

use futures::future::join_all;
use headrace_fabric::Buffer;
use headrace_proto::{DriveId, Error};
use rustix::io::Errno;

use self::device::Device;
use self::errors::Errors;
use self::load::Load;
use self::superblock::Layout;
use crate::record::PAGE_BYTES;
use crate::stats::IoCounters;
use crate::{DriveState, Faults, Io};

/// So many failed reads, or writes, in a row and on different pages take a drive out. Slowness never does.
pub const ERRORS_TO_FAIL: u32 = 8;
const STALL_PAUSE: Duration = Duration::from_millis(10);

/// Workers use their ring; other threads block.
#[derive(Clone, Copy)]
pub enum Via {
    Ring,
    Thread,
}

#[derive(Clone, Copy)]
pub struct Extent {
    pub offset: u64,
    pub len: usize,
}

/// What all of a store's drives have in common.
pub struct Setting {
    pub transfer_pool_bytes: usize,
    pub workers: usize,
    pub faults: Option<Arc<dyn Faults>>,
}

pub struct Drive {
    pub id: DriveId,
    pub path: PathBuf,
    pub layout: Layout,
    /// `None` for a missing drive.
    pub device: Option<Device>,
    pub load: Load,
    state: AtomicU8,
    counters: [IoCounters; 2],
    errors_in_a_row: [Errors; 2],
    faults: Option<Arc<dyn Faults>>,
}

impl Drive {
    pub fn new(id: DriveId, path: PathBuf, layout: Layout, device: Option<Device>, setting: &Setting) -> Arc<Self> {
        let state = AtomicU8::new(if device.is_some() { DriveState::Serving } else { DriveState::Missing } as u8);
        let (counters, errors_in_a_row) = Default::default();
        let (load, faults) = (Load::new(setting), setting.faults.clone());
        Arc::new(Self { id, path, layout, device, load, state, counters, errors_in_a_row, faults })
    }

    pub fn state(&self) -> DriveState {
        use DriveState::*;
        [Serving, Draining, Failed, Missing][usize::from(self.state.load(Relaxed))]
    }

    pub fn change_state(&self, from: DriveState, to: DriveState) -> bool {
        self.state.compare_exchange(from as u8, to as u8, Relaxed, Relaxed).is_ok()
    }

    pub fn is_readable(&self) -> bool {
        matches!(self.state(), DriveState::Serving | DriveState::Draining)
    }

    pub fn unit_bytes(&self) -> usize {
        self.layout.unit_bytes as usize
    }

    pub fn read_alignment(&self) -> usize {
        self.device.as_ref().map_or(PAGE_BYTES, |device| device.read_alignment)
    }

    pub fn max_transfer_bytes(&self) -> usize {
        self.device.as_ref().map_or(usize::MAX, |device| device.max_transfer_bytes)
    }

    pub fn too_slow(&self) -> Error {
        Error::unavailable(format!("the drive {:?} is too slow now", self.path))
    }

    pub fn counters(&self, io: Io) -> &IoCounters {
        &self.counters[io as usize]
    }

    /// Moves `extents`, all at once, to or from consecutive parts of `buffer`. The caller must see it through.
    pub async fn transfer(&self, via: Via, io: Io, mut buffer: Buffer, extents: &[Extent]) -> (Buffer, io::Result<()>) {
        let _writing = (io == Io::Write).then(|| self.load.start_write(extents.iter().map(|extent| extent.len).sum()));
        let result;
        if let [extent] = extents {
            (buffer, result) = self.transfer_extent(via, io, buffer, *extent).await;
        } else {
            let mut whole = buffer.split_to(0);
            let parts =
                extents.iter().map(|extent| self.transfer_extent(via, io, buffer.split_to(extent.len), *extent));
            let (parts, results): (Vec<_>, Vec<_>) = join_all(parts).await.into_iter().unzip();
            parts.into_iter().chain([buffer]).for_each(|part| whole.join(part).expect("the parts are in order"));
            (buffer, result) = (whole, results.into_iter().collect());
        }
        self.judge(io, extents, &result);
        (buffer, result)
    }

    async fn transfer_extent(&self, via: Via, io: Io, mut buffer: Buffer, extent: Extent) -> (Buffer, io::Result<()>) {
        let _turn = if let Via::Ring = via { self.load.turn(io, extent.len).await } else { None };
        let Some(device) = self.device.as_ref().filter(|_| self.is_readable()) else {
            return (buffer, Err(io::Error::other("the drive has been taken out")));
        };
        let mut done = 0;
        while done < extent.len {
            let (left, offset) = (extent.len - done, extent.offset + done as u64);
            let started = self.counters(io).start();
            let allowed = match &self.faults {
                Some(faults) => Box::pin(self.misbehave(&**faults, via, io, left)).await,
                None => Ok(left),
            };
            let moved;
            (buffer, moved) = match (allowed.map(|len| done..done + len), via, io) {
                (Err(cause), ..) => (buffer, Err(cause)),
                (Ok(range), Via::Ring, Io::Read) => headrace_ring::read_at(&device.file, buffer, range, offset).await,
                (Ok(range), Via::Ring, Io::Write) => headrace_ring::write_at(&device.file, buffer, range, offset).await,
                (Ok(range), Via::Thread, _) => {
                    let moved = match io {
                        Io::Read => device.file.read_at(&mut buffer[range], offset),
                        Io::Write => device.file.write_at(&buffer[range], offset),
                    };
                    (buffer, moved)
                }
            };
            self.counters(io).finish(started, moved.as_ref().ok().copied());
            // Direct I/O can only go on from an aligned position.
            match moved.map(|count| count - count % device.read_alignment) {
                Ok(0) => return (buffer, Err(io::ErrorKind::UnexpectedEof.into())),
                Ok(count) => done += count,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return (buffer, Err(cause)),
            }
        }
        (buffer, Ok(()))
    }

    async fn misbehave(&self, faults: &dyn Faults, via: Via, io: Io, len: usize) -> io::Result<usize> {
        while faults.stalls(&self.path) {
            match via {
                Via::Ring => headrace_ring::sleep(STALL_PAUSE).await,
                Via::Thread => std::thread::sleep(STALL_PAUSE),
            }
        }
        faults.drive(&self.path, io, len)
    }

    /// Makes completed writes durable. Blocks.
    pub fn flush(&self) -> io::Result<()> {
        let result = self.device.as_ref().map_or(Ok(()), |device| device.file.sync_data());
        if let Err(cause) = &result {
            // Nobody can say which writes were lost.
            self.fail(cause);
        }
        result
    }

    fn judge(&self, io: Io, extents: &[Extent], result: &io::Result<()>) {
        let errors = &self.errors_in_a_row[io as usize];
        match result {
            Ok(()) => errors.clear(),
            Err(cause) if is_drive_fault(cause) && self.is_readable() => {
                tracing::warn!(drive = ?self.path, ?io, %cause, "drive error");
                if errors.add(extents) >= ERRORS_TO_FAIL {
                    self.fail(cause);
                }
            }
            Err(_) => {}
        }
    }

    fn fail(&self, cause: &io::Error) {
        if [DriveState::Serving, DriveState::Draining].iter().any(|&from| self.change_state(from, DriveState::Failed)) {
            tracing::error!(drive = ?self.path, %cause, "took a failed drive out and dropped its chunks; replace it");
        }
    }
}

/// A kernel that is short of memory, a cancelled transfer or a client's bad page says nothing about the drive.
pub fn is_drive_fault(cause: &io::Error) -> bool {
    !matches!(Errno::from_io_error(cause), Some(Errno::NOMEM | Errno::AGAIN | Errno::CANCELED | Errno::FAULT))
}
