//! Starting the store: every drive is checked before anything is written to any.

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytesize::ByteSize;
use futures::executor::block_on;
use hashbrown::{HashMap, HashSet};
use headrace_fabric::{Buffer, Pool};
use headrace_proto::{Error, Kind, Result};
use parking_lot::Mutex;

use crate::drive::candidate::Candidate;
use crate::drive::device::{self, Device};
use crate::drive::{Drive, Setting};
use crate::folder::{self, Folder};
use crate::index::Index;
use crate::index::db::{self, DriveRecord, SegmentRecord};
use crate::pack::Packer;
use crate::record::PAGE_BYTES;
use crate::segment::{Segment, Stream};
use crate::space::Space;
use crate::stats::Counters;
use crate::store::{Handle, Running, Shared};
use crate::tier::Tier;
use crate::{Config, Drives, Identity, Store, error};

const MIN_MEMORY_BYTES: usize = 32 << 20;

impl Store {
    /// The identity that [`open`](Self::open) would find, or `None` if it would take the configured one.
    pub fn peek_identity(data_dir: &Path, drives: &Drives) -> Result<Option<Identity>> {
        let on_drives = || paths(data_dir, drives).iter().find_map(|path| device::peek(path)).map(|found| found.owner);
        Ok(folder::read_identity(data_dir)?.or_else(on_drives))
    }

    /// Blocks until the store serves. `memory` is the arena: page-aligned, and at least 32 MiB.
    pub fn open(config: Config, memory: Buffer) -> Result<Self> {
        let (transfers, packer, tier) = divide(memory)?;
        let folder = Folder::lock(&config.data_dir)?;
        let saved_identity = folder::read_identity(&config.data_dir)?;
        let mut candidates = configured(&config)?;
        let on_drives = candidates.iter().find_map(|candidate| Some(candidate.superblock?.owner));
        let identity = saved_identity.or(on_drives).unwrap_or(config.identity);
        Candidate::check_all(&candidates, identity)?;

        let index_path = folder.index_path();
        let unusable = |cause: &dyn std::fmt::Display| {
            error::refused(
                format!("cannot open the index in {index_path:?}: {cause}"),
                "check that file system, and free some space if it is full; \
                 if the index is damaged, delete that folder and the node starts empty",
            )
        };
        let rows = db::open(&index_path).map_err(|cause| unusable(&cause))?;
        let known: Vec<DriveRecord> = db::all(&rows, db::DRIVE)?;
        let stored_segments: Vec<SegmentRecord> = db::all(&rows, db::SEGMENT)?;
        add_remembered(&mut candidates, &known)?;
        candidates.iter().try_for_each(|candidate| candidate.check_claim(&known, &index_path))?;
        if saved_identity.is_none() {
            folder.save_identity(identity)?;
        }
        let setting = Setting {
            transfer_pool_bytes: transfers.capacity_bytes(),
            workers: config.workers,
            faults: config.faults.clone(),
        };
        let mut drives = enlist(candidates, known, identity, &setting)?;
        // A missing drive is reported for one run, in which its chunks are dropped.
        let holds_nothing = |id| stored_segments.iter().all(|segment| segment.drive != id);
        for (drive, _) in drives.extract_if(.., |(drive, _)| !drive.is_readable() && holds_nothing(drive.id)) {
            rows.delete(db::drive_key(drive.id)).map_err(|cause| unusable(&cause))?;
        }

        let (space, counters, tier) = (Arc::<Space>::default(), Arc::<Counters>::default(), Arc::new(tier));
        let index = Index::new(rows, &config, space.clone(), tier.clone(), counters.clone());
        let mut segments = HashMap::new();
        for SegmentRecord { sequence, bucket, drive, units } in stored_segments {
            let (drive, _) =
                drives.iter().find(|(it, _)| it.id == drive).ok_or_else(|| unusable(&"a drive is unknown"))?;
            let segment = Segment::new(sequence, (bucket, space.contents(bucket)), Stream::Fresh, drive.clone(), units);
            segments.insert(segment.id(), segment);
        }
        index.load(&segments).map_err(|cause| unusable(&cause))?;
        for (drive, _) in &drives {
            let mut own: Vec<_> = segments.values().filter(|it| it.drive.id == drive.id).cloned().collect();
            own.sort_unstable_by_key(|segment| segment.sequence);
            if !drive.is_readable() {
                let lost = ByteSize(own.iter().map(|segment| segment.contents.live_bytes(0)).sum());
                tracing::warn!(drive = %drive.id, path = ?drive.path, %lost, "a drive is gone; dropping what it held");
            }
            space.add_drive(drive.clone(), own);
        }
        let shared = Shared { identity, index, space, tier, transfers, packer, counters, setting };
        Self::start(Arc::new(shared), folder, drives)
    }

    fn start(shared: Arc<Shared>, folder: Folder, drives: Vec<(Arc<Drive>, DriveRecord)>) -> Result<Self> {
        let committer = shared.spawn("committer", |shared| shared.index.run())?;
        let running = Running { committer, trimmer: None, reclaimers: Default::default(), _folder: folder };
        let store = Self(Arc::new(Handle { shared, running: Mutex::new(Some(running)) }));
        for (drive, record) in drives {
            // Syncing also settles what the last run removed, which a put of an absent key relies on.
            block_on(store.save_drive(drive.id, Some(record)))?;
            store.start_reclaimer(drive.id)?;
        }
        let trimmer = store.shared().spawn("trimmer", Shared::trim_empty_objects)?;
        store.shared().index.trimmer.get_or_init(|| trimmer.thread().clone());
        store.0.running.lock().as_mut().expect("nobody else has the store yet").trimmer = Some(trimmer);
        Ok(store)
    }
}

/// A quarter of the arena carries transfers, a little holds packs, and the rest is the memory tier.
fn divide(mut memory: Buffer) -> Result<(Pool, Packer, Tier)> {
    let len = memory.len();
    if len < MIN_MEMORY_BYTES {
        let least = format!("set --memory to at least {}", ByteSize(MIN_MEMORY_BYTES as u64));
        return Err(error::refused(format!("{} of memory is too little", ByteSize(len as u64)), least));
    }
    if !memory.address().is_multiple_of(PAGE_BYTES) {
        return Err(Error::internal("the arena does not start on a page"));
    }
    let mut take = |bytes: usize| memory.split_to(bytes.next_multiple_of(PAGE_BYTES));
    let transfers = Pool::new(take((len / 4).clamp(18 << 20, 4 << 30)), PAGE_BYTES);
    let packer = Packer::new(take((len / 64).clamp(2 << 20, 64 << 20)));
    Ok((transfers, packer, Tier::new(memory)))
}

fn paths(data_dir: &Path, drives: &Drives) -> Vec<PathBuf> {
    match drives {
        Drives::File { .. } => vec![folder::drive_path(data_dir)],
        Drives::Paths(paths) => paths.clone(),
    }
}

fn configured(config: &Config) -> Result<Vec<Candidate>> {
    let paths = match &config.drives {
        Drives::File { capacity_bytes } => return Ok(vec![own_file(&config.data_dir, *capacity_bytes)?]),
        Drives::Paths(paths) if paths.is_empty() => {
            return Err(error::refused("there is no drive", "name one with --drive, or give --capacity"));
        }
        Drives::Paths(paths) => paths,
    };
    // A pattern under /dev/disk/by-id often matches two names of one device.
    let (mut seen, mut candidates, mut broken) = (HashSet::new(), Vec::new(), None);
    for path in paths {
        if !seen.insert(device::inode(path)?) {
            continue;
        }
        match Candidate::open(path, false) {
            Err(error) if error.kind() == Kind::Unavailable => {
                tracing::error!(%error, "left a failed drive out");
                broken = Some(error);
            }
            opened => candidates.push(opened?),
        }
    }
    broken.filter(|_| candidates.is_empty()).map_or(Ok(candidates), Err)
}

fn own_file(data_dir: &Path, capacity_bytes: u64) -> Result<Candidate> {
    let path = folder::drive_path(data_dir);
    device::check_capacity(&path, capacity_bytes)?;
    let created = OpenOptions::new().append(true).create(true).mode(0o600).open(&path);
    created.map_err(|cause| error::io("create the drive", &path, cause))?;
    let mut device = Device::open(&path)?;
    if device.size_bytes == 0 {
        device.preallocate(capacity_bytes)?;
    }
    let superblock = device.read_superblock()?;
    if let Some(layout) = superblock.map(|it| it.layout).filter(|layout| !layout.can_become(capacity_bytes)) {
        let (old, new) = (ByteSize(layout.capacity_bytes), ByteSize(capacity_bytes));
        return Err(error::refused(
            format!("the drive {path:?} was made for {old} and cannot become {new}"),
            format!("start with --capacity {}, or delete that file and the node starts empty", layout.capacity_bytes),
        ));
    }
    Ok(Candidate { device, superblock, capacity_bytes, added: false })
}

/// Finds the drives that were added while the node ran and that its flags do not name.
fn add_remembered(candidates: &mut Vec<Candidate>, known: &[DriveRecord]) -> Result<()> {
    for record in known.iter().filter(|record| record.added) {
        let is_there = device::peek(&record.path()).is_some_and(|superblock| superblock.id == record.id);
        if is_there && !candidates.iter().any(|candidate| candidate.id() == Some(record.id)) {
            candidates.push(Candidate::open(&record.path(), true)?);
        }
    }
    Ok(())
}

/// Takes the candidates into service. Known drives that are not among them come back as missing.
fn enlist(
    candidates: Vec<Candidate>,
    mut known: Vec<DriveRecord>,
    identity: Identity,
    setting: &Setting,
) -> Result<Vec<(Arc<Drive>, DriveRecord)>> {
    let mut drives = Vec::new();
    for candidate in candidates {
        let record = known.extract_if(.., |record| Some(record.id) == candidate.id()).next();
        drives.push(candidate.enlist(identity, record.as_ref(), setting)?);
    }
    drives.extend(known.into_iter().map(|it| (Drive::new(it.id, it.path(), it.layout, None, setting), it)));
    Ok(drives)
}
