//! Where a get writes: a file that appears only once it is whole, or a stream. And keys as paths.

use std::{
    fs::{self, File, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use rustix::{
    fs::{FallocateFlags, OFlags, fallocate},
    io::Errno,
};
use tempfile::TempPath;

/// The kernel's own limit.
const MAX_LINKS: usize = 40;

/// What `-o` names.
pub enum Destination {
    /// A regular file, or none yet.
    File(PathBuf),
    /// A device, pipe or inherited descriptor, which must be written to rather than replaced.
    Stream(PathBuf),
}

impl Destination {
    /// Follows links, so that the file behind one is replaced and the link stays.
    pub fn of(given: &Path, key: &str) -> Result<Self> {
        let mut path = given.to_owned();
        if path.is_dir() {
            let name = key.rsplit('/').next().filter(|name| is_plain_name(name));
            path.push(name.with_context(|| format!("{key:?} does not end in a file name; give -o one"))?);
        }
        for _ in 0..MAX_LINKS {
            match fs::symlink_metadata(&path) {
                Ok(found) if found.is_symlink() => {
                    let folder = folder_of(&path).canonicalize()?;
                    // Such as /dev/stdout, which may lead to a file that the shell has opened for appending.
                    if folder.starts_with("/proc") {
                        return Ok(Self::Stream(path));
                    }
                    path = folder.join(fs::read_link(&path)?);
                }
                Ok(found) if !found.is_file() => return Ok(Self::Stream(path)),
                Err(_) if path.as_os_str().as_encoded_bytes().ends_with(b"/") => {
                    bail!("there is no folder {path:?}; create it first")
                }
                _ => return Ok(Self::File(path)),
            }
        }
        bail!("{given:?} is a loop of symbolic links")
    }

    /// Whether this is standard output under another name, such as `/dev/stdout`.
    pub fn is_stdout(&self) -> bool {
        let identity = |path: &Path| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
        matches!(self, Self::Stream(path) if identity(path) == identity(Path::new("/dev/stdout")))
    }
}

/// A hidden file beside its destination. It is removed when dropped, unless it was published.
pub struct Staged {
    temporary: TempPath,
    destination: PathBuf,
}

impl Staged {
    /// A file that this one replaces passes its permissions on.
    pub fn create(destination: &Path) -> io::Result<(Self, File)> {
        let replaced = fs::symlink_metadata(destination).ok().filter(fs::Metadata::is_file);
        let kept = replaced.map(|replaced| Permissions::from_mode(replaced.permissions().mode() & 0o777));
        let mode = kept.as_ref().map_or(0o666, Permissions::mode);
        let create = |path: &Path| File::options().write(true).create_new(true).mode(mode).open(path);
        let (file, temporary) =
            tempfile::Builder::new().prefix(".headrace-").make_in(folder_of(destination), create)?.into_parts();
        // The umask has taken some away.
        kept.map_or(Ok(()), |kept| file.set_permissions(kept))?;
        Ok((Self { temporary, destination: destination.into() }, file))
    }

    /// Opens it again, for writes that pass the page cache by.
    pub fn open_direct(&self) -> Option<File> {
        File::options().write(true).custom_flags(OFlags::DIRECT.bits() as i32).open(&self.temporary).ok()
    }

    pub fn publish(self) -> io::Result<()> {
        Ok(self.temporary.persist(self.destination)?)
    }
}

/// Fails at once if `len` bytes will not fit, and spares the file system from finding room for each write.
pub fn reserve(file: &File, len: u64) -> io::Result<()> {
    match fallocate(file, FallocateFlags::KEEP_SIZE, 0, len) {
        Err(error @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG)) => Err(error.into()),
        _ => Ok(()),
    }
}

/// Makes paths under one folder for keys, which can never lead out of it.
pub struct Tree {
    root: PathBuf,
    /// The folders of the last key. Keys come in order, so most share them.
    prepared: Option<String>,
}

impl Tree {
    pub fn new(root: &Path) -> Self {
        Self { root: root.into(), prepared: None }
    }

    /// Creates the folders on the way to `name`.
    pub fn prepare(&mut self, name: &str) -> Result<PathBuf> {
        ensure!(
            name.split('/').all(is_plain_name),
            "the key cannot be a path inside the folder; fetch it alone, with -o FILE"
        );
        let folders = name.rsplit_once('/').map_or("", |(folders, _)| folders);
        if self.prepared.as_deref() != Some(folders) {
            self.make_folders(folders)?;
            self.prepared = Some(folders.into());
        }
        Ok(self.root.join(name))
    }

    fn make_folders(&self, folders: &str) -> Result<()> {
        let mut path = self.root.clone();
        let uncreatable = |path: &Path| format!("cannot create the folder {path:?}");
        fs::create_dir_all(&path).with_context(|| uncreatable(&path))?;
        for folder in folders.split_terminator('/') {
            path.push(folder);
            match fs::create_dir(&path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => ensure!(
                    fs::symlink_metadata(&path)?.is_dir(),
                    "{path:?} is a file or a link where a folder is needed; move it away"
                ),
                result => result.with_context(|| uncreatable(&path))?,
            }
        }
        Ok(())
    }
}

fn is_plain_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains('\0')
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
