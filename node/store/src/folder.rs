//! The data folder: its lock, and the file that gives its format version and the node's identity.

use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use headrace_proto::Result;

use crate::{Identity, error};

/// Covers the index too, so that a newer one is refused before RocksDB touches it.
const FORMAT_VERSION: u32 = 1;
const IDENTITY_FILE: &str = "identity";

pub struct Folder {
    path: PathBuf,
    _lock: File,
}

impl Folder {
    pub fn lock(path: &Path) -> Result<Self> {
        fs::create_dir_all(path).map_err(|cause| error::io("create the data folder", path, cause))?;
        let lock = File::open(path).map_err(|cause| error::io("open the data folder", path, cause))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path: path.into(), _lock: lock }),
            Err(TryLockError::WouldBlock) => Err(error::refused(
                format!("the data folder {path:?} is in use by another node"),
                "stop that node, or give this one its own --data-dir",
            )),
            Err(TryLockError::Error(cause)) => Err(error::io("lock the data folder", path, cause)),
        }
    }

    pub fn index_path(&self) -> PathBuf {
        self.path.join("index")
    }

    pub fn save_identity(&self, identity: Identity) -> Result<()> {
        let (draft, path) = (self.path.join("identity.new"), self.path.join(IDENTITY_FILE));
        let Identity { cluster, node } = identity;
        let save = || {
            let mut file = File::create(&draft)?;
            write!(file, "format {FORMAT_VERSION}\ncluster {cluster}\nnode {node}\n")?;
            file.sync_all()?;
            fs::rename(&draft, &path)?;
            File::open(&self.path)?.sync_all()
        };
        save().map_err(|cause| error::io("write", &path, cause))
    }
}

/// Where the store keeps its own drive when it is given a capacity and no paths.
pub fn drive_path(data_dir: &Path) -> PathBuf {
    data_dir.join("drive")
}

pub fn read_identity(data_dir: &Path) -> Result<Option<Identity>> {
    let path = data_dir.join(IDENTITY_FILE);
    let text = match fs::read(&path) {
        Ok(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
        Err(cause) => return Err(error::io("read", &path, cause)),
    };
    let field = |name: &str| text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    let identity = || Some(Identity { cluster: field("cluster ")?.parse().ok()?, node: field("node ")?.parse().ok()? });
    match (field("format ").and_then(|version| version.parse().ok()), identity()) {
        (Some(FORMAT_VERSION), Some(identity)) => Ok(Some(identity)),
        (Some(version), _) if version > FORMAT_VERSION => Err(error::newer_format(data_dir, version)),
        _ => Err(error::refused(
            format!("{path:?} is damaged"),
            "delete it; the node then takes its identity from its drives",
        )),
    }
}
