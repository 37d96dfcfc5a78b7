//! A block device or file before it is a drive: opening and locking it, and finding out what it holds.

use std::fs::{self, File, Metadata, OpenOptions, TryLockError};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use headrace_fabric::{Buffer, Region};
use headrace_proto::{Error, Result};
use rustix::fs::{AtFlags, FallocateFlags, OFlags, StatxFlags, major, minor};
use rustix::io::Errno;

use super::superblock::{MIN_CAPACITY_BYTES, Superblock, Unreadable};
use crate::error;
use crate::record::PAGE_BYTES;

/// Partition tables, file systems and RAID all leave their marks within this much of either end.
const END_BYTES: usize = 1 << 20;

pub struct Device {
    pub path: PathBuf,
    pub file: File,
    pub size_bytes: u64,
    pub read_alignment: usize,
    /// The kernel hands a larger transfer to a thread of its own.
    pub max_transfer_bytes: usize,
    is_file: bool,
}

/// The same for every name of one device or file.
pub fn inode(path: &Path) -> Result<(u64, u64)> {
    let metadata = fs::metadata(path).map_err(|cause| error::io("open the drive", path, cause))?;
    Ok(if metadata.file_type().is_block_device() { (metadata.rdev(), 0) } else { (metadata.dev(), metadata.ino()) })
}

pub fn check_capacity(path: &Path, bytes: u64) -> Result<()> {
    if bytes < MIN_CAPACITY_BYTES {
        return Err(error::refused(
            format!("the drive {path:?} is too small at {}", ByteSize(bytes)),
            format!("give it at least {}", ByteSize(MIN_CAPACITY_BYTES)),
        ));
    }
    Ok(())
}

pub fn aligned_buffer(len: usize) -> io::Result<Buffer> {
    Ok(Buffer::from(Region::anonymous(len)?).split_to(len))
}

/// Reads a superblock without taking the drive. Whatever is wrong with it, opening it says so.
pub fn peek(path: &Path) -> Option<Superblock> {
    let mut page = aligned_buffer(PAGE_BYTES).ok()?;
    let flags = OFlags::DIRECT | OFlags::NONBLOCK;
    OpenOptions::new()
        .read(true)
        .custom_flags(flags.bits() as i32)
        .open(path)
        .ok()?
        .read_exact_at(&mut page, 0)
        .ok()?;
    Superblock::decode(&page).ok()
}

impl Device {
    pub fn open(path: &Path) -> Result<Self> {
        let failed = |cause| error::io("open the drive", path, cause);
        let metadata = fs::metadata(path).map_err(failed)?;
        let is_file = metadata.is_file();
        if !is_file && !metadata.file_type().is_block_device() {
            return Err(error::refused(
                format!("{path:?} is neither a block device nor a file"),
                "name a device with --drive, or a folder with --data-dir and --capacity",
            ));
        }
        // On a block device O_EXCL fails if it is mounted, or part of RAID or LVM.
        let flags = if is_file { OFlags::DIRECT } else { OFlags::DIRECT | OFlags::EXCL };
        let opened = OpenOptions::new().read(true).write(true).custom_flags(flags.bits() as i32).open(path);
        let file = opened.map_err(|cause| match Errno::from_io_error(&cause) {
            Some(Errno::BUSY) => in_use(path),
            Some(Errno::INVAL) => no_direct_io(path),
            _ => failed(cause),
        })?;
        file.try_lock().map_err(|cause| match cause {
            TryLockError::WouldBlock => in_use(path),
            TryLockError::Error(cause) => failed(cause),
        })?;
        Ok(Self {
            path: path.into(),
            size_bytes: (&file).seek(SeekFrom::End(0)).map_err(failed)?,
            read_alignment: read_alignment(&file).ok_or_else(|| no_direct_io(path))?,
            max_transfer_bytes: max_transfer_bytes(&metadata),
            file,
            is_file,
        })
    }

    /// `None` if the device is blank.
    pub fn read_superblock(&self) -> Result<Option<Superblock>> {
        let path = &self.path;
        let read = |offset| {
            let mut bytes = aligned_buffer(END_BYTES)?;
            self.file.read_exact_at(&mut bytes, offset).map(|()| bytes)
        };
        check_capacity(path, self.size_bytes)?;
        let [front, back] = self.ends().map(|end| read(end).map_err(|cause| error::io("read the drive", path, cause)));
        let (front, back) = (front?, back?);
        let is_blank = |bytes: &[u8]| bytes.chunks(PAGE_BYTES).all(|page| page == [0; PAGE_BYTES]);
        let problem = match Superblock::decode(&front) {
            Ok(superblock) => return Ok(Some(superblock)),
            Err(Unreadable::NotHeadrace) if is_blank(&front) && is_blank(&back) => return Ok(None),
            Err(Unreadable::NotHeadrace) => "holds data that is not Headrace's",
            Err(Unreadable::Damaged) => "has a damaged superblock",
            Err(Unreadable::Newer(version)) => return Err(error::newer_format(path, version)),
        };
        Err(self.refusal(problem))
    }

    pub fn refusal(&self, problem: &str) -> Error {
        let path = &self.path;
        let erase = if self.is_file { "delete the file" } else { "erase it with `blkdiscard --zeroout`" };
        error::refused(
            format!("the drive {path:?} {problem}"),
            format!("check the path; if nothing on it is needed, {erase}"),
        )
    }

    /// Gives a file all its blocks now, so that no later write finds the file system full.
    pub fn preallocate(&mut self, bytes: u64) -> Result<()> {
        if !self.is_file {
            return Ok(());
        }
        let failed = |cause: io::Error| error::io(&format!("set aside {} for", ByteSize(bytes)), &self.path, cause);
        let held = self.file.metadata().map_err(failed)?.blocks() * 512;
        let space = rustix::fs::fstatvfs(&self.file).map_err(|cause| failed(cause.into()))?;
        // An attempt that fails would first fill the file system.
        if bytes.saturating_sub(held) > space.f_bavail * space.f_frsize {
            return Err(failed(Errno::NOSPC.into()));
        }
        match rustix::fs::fallocate(&self.file, FallocateFlags::empty(), 0, bytes) {
            Err(Errno::OPNOTSUPP) => self.file.set_len(bytes.max(self.size_bytes)),
            result => result.map_err(Into::into),
        }
        .map_err(failed)?;
        self.size_bytes = self.size_bytes.max(bytes);
        Ok(())
    }

    pub fn write_superblock(&self, superblock: &Superblock) -> Result<()> {
        self.write_synced(PAGE_BYTES, 0, |page| superblock.encode(page))
    }

    /// Makes the device blank again. The superblock goes last, so a crash leaves it either ours or blank.
    pub fn erase(&self) -> Result<()> {
        self.write_synced(END_BYTES, self.ends()[1], |_| ())?;
        self.write_synced(END_BYTES - PAGE_BYTES, PAGE_BYTES as u64, |_| ())?;
        self.write_synced(PAGE_BYTES, 0, |_| ())
    }

    fn write_synced(&self, len: usize, offset: u64, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let write = || {
            let mut bytes = aligned_buffer(len)?;
            fill(&mut bytes);
            self.file.write_all_at(&bytes, offset)?;
            self.file.sync_all()
        };
        write().map_err(|cause| error::io("write to the drive", &self.path, cause))
    }

    fn ends(&self) -> [u64; 2] {
        [0, self.size_bytes - self.size_bytes % PAGE_BYTES as u64 - END_BYTES as u64]
    }
}

fn in_use(path: &Path) -> Error {
    error::refused(format!("the drive {path:?} is in use"), "unmount it, or stop the node that has it")
}

fn no_direct_io(path: &Path) -> Error {
    error::refused(
        format!("{path:?} does not support direct I/O in 4 KiB pages"),
        "use a raw device, or a file system such as ext4 or XFS",
    )
}

fn read_alignment(file: &File) -> Option<usize> {
    let status = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok();
    let reported = status.filter(|status| status.stx_mask & StatxFlags::DIOALIGN.bits() != 0);
    match reported.map(|status| status.stx_dio_offset_align.max(status.stx_dio_mem_align) as usize) {
        // Older kernels and some file systems do not say, and a page suits them all.
        None | Some(0) => Some(PAGE_BYTES),
        Some(alignment) => (alignment <= PAGE_BYTES).then_some(alignment),
    }
}

fn max_transfer_bytes(metadata: &Metadata) -> usize {
    let device = if metadata.is_file() { metadata.dev() } else { metadata.rdev() };
    let folder = format!("/sys/dev/block/{}:{}", major(device), minor(device));
    // A partition has no queue of its own.
    let kib = ["queue", "../queue"].iter().find_map(|queue| {
        fs::read_to_string(format!("{folder}/{queue}/max_sectors_kb")).ok()?.trim().parse::<usize>().ok()
    });
    kib.map_or(usize::MAX, |kib| (kib * 1024 / PAGE_BYTES).max(1) * PAGE_BYTES)
}
