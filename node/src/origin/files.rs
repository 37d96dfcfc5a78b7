//! A folder as an origin. `object_store`'s own follows any symbolic link, and misses a change during a read.

use std::{
    fs::{self, File, Metadata},
    io::{self, ErrorKind},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use headrace_proto::{Error, Kind, Result, unix_ms};
use parking_lot::Mutex;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

use super::{address::Address, source::Description, threads::off_runtime};

/// File times advance in steps of up to 10 ms, so those of a younger file may stay the same through another write.
const SETTLED_MS: u64 = 20;
/// A folder with more names than this is not read again for each page of a listing.
const LARGE_FOLDER: usize = 1000;

pub struct Files {
    /// As the bucket names it. It may be a link, which may change.
    folder: PathBuf,
    roots: Vec<PathBuf>,
    last_large: Mutex<Option<(Description, Arc<[String]>)>>,
}

pub struct Opened {
    pub origin: Arc<Files>,
    file: File,
    offset: u64,
    pub description: Description,
}

/// Parses `--origin-root`.
pub fn root(text: &str) -> Result<PathBuf, String> {
    let path = fs::canonicalize(text.trim()).map_err(|error| error.to_string())?;
    Some(path).filter(|path| path.is_dir()).ok_or("it is not a folder".into())
}

impl Files {
    pub async fn new(address: &Address, roots: Vec<PathBuf>) -> Result<Arc<Self>> {
        let folder = Path::new("/").join(&address.prefix);
        let files = Arc::new(Self { folder, roots, last_large: Mutex::default() });
        files.blocking(|files| fs::read_dir(files.base()?).map(drop).map_err(|error| files.failure(&error))).await?;
        Ok(files)
    }

    /// Runs the calls that block.
    pub async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(Arc<Self>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let files = self.clone();
        off_runtime(&self.folder, move || work(files)).await
    }

    /// `None` unless there is a regular file of that name.
    pub async fn open(self: &Arc<Self>, key: &str, offset: u64) -> Result<Option<Opened>> {
        let key = key.to_owned();
        self.blocking(move |files| {
            let Some((path, _)) = files.resolve(&key)?.filter(|(_, metadata)| metadata.is_file()) else {
                return Ok(None);
            };
            // The path has no link in it, unless one has been put there since it was checked.
            let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
            let opened = openat2(CWD, &path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS).map(File::from);
            let opened = opened.map_err(io::Error::from).and_then(|file| Ok((settled(&file)?, file)));
            Ok(files.found(opened)?.map(|(description, file)| Opened { origin: files, file, offset, description }))
        })
        .await
    }

    /// What a listing says about a key, or `None` if it cannot be read through this origin. Blocks.
    pub fn describe(&self, key: &str) -> Option<Description> {
        let (_, metadata) = self.resolve(key).ok()??;
        metadata.is_file().then(|| describe(&metadata))
    }

    /// The sorted names in a folder, those of folders with a slash. Links to folders are left out, since they can
    /// form loops. Blocks.
    pub fn names(&self, folder: &str) -> Result<Arc<[String]>> {
        let Some((path, metadata)) = self.resolve(folder)?.filter(|(_, metadata)| metadata.is_dir()) else {
            return Ok(Arc::default());
        };
        let stamp = describe(&metadata);
        if let Some((_, names)) = self.last_large.lock().as_ref().filter(|(known, _)| *known == stamp) {
            return Ok(names.clone());
        }
        let mut names = Vec::new();
        for entry in self.found(fs::read_dir(path))?.into_iter().flatten() {
            let entry = entry.map_err(|error| self.failure(&error))?;
            let slash = if entry.file_type().is_ok_and(|kind| kind.is_dir()) { "/" } else { "" };
            names.extend(entry.file_name().into_string().map(|name| name + slash));
        }
        names.sort_unstable();
        let names: Arc<[String]> = names.into();
        if names.len() > LARGE_FOLDER && is_settled(&metadata) {
            *self.last_large.lock() = Some((stamp, names.clone()));
        }
        Ok(names)
    }

    /// The origin's folder without links. If it is gone, as with a lost mount, that is an outage and not a miss.
    fn base(&self) -> Result<PathBuf> {
        let is_allowed = |path: &Path| self.roots.iter().any(|root| path.starts_with(root));
        match fs::canonicalize(&self.folder) {
            Ok(base) if is_allowed(&base) => Ok(base),
            Err(error) if is_allowed(&self.folder) => Err(self.failure(&error)),
            _ => Err(Error::new(
                Kind::Origin,
                format!(
                    "{:?} is not under a folder that this node may serve; start every node with --origin-root",
                    self.folder
                ),
            )),
        }
    }

    fn resolve(&self, key: &str) -> Result<Option<(PathBuf, Metadata)>> {
        let base = self.base()?;
        let Some(path) = self.found(fs::canonicalize(base.join(key)))? else { return Ok(None) };
        if !path.starts_with(&base) {
            let message =
                "the key is a link that leads out of the origin's folder; use an origin that holds its target too";
            return Err(Error::new(Kind::Origin, message));
        }
        Ok(self.found(fs::metadata(&path))?.map(|metadata| (path, metadata)))
    }

    fn found<T>(&self, result: io::Result<T>) -> Result<Option<T>> {
        result.map(Some).or_else(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::InvalidFilename => Ok(None),
            _ => Err(self.failure(&error)),
        })
    }

    fn failure(&self, error: &io::Error) -> Error {
        Error::new(Kind::Origin, format!("cannot read the origin {:?}: {error}; check it on every node", self.folder))
    }
}

impl Opened {
    /// Returns whether the file is still what it was when it was opened. Blocks.
    pub fn read(&self, target: &mut [u8]) -> Result<bool> {
        let read = self.file.read_exact_at(target, self.offset);
        let unchanged = self.file.metadata().map(|metadata| describe(&metadata) == self.description);
        let outcome = unchanged.and_then(|unchanged| if unchanged { read.map(|()| true) } else { Ok(false) });
        outcome.map_err(|error| Error::new(Kind::Origin, format!("cannot read the origin's file: {error}")))
    }
}

fn settled(file: &File) -> io::Result<Description> {
    let metadata = file.metadata()?;
    if !is_settled(&metadata) {
        std::thread::sleep(Duration::from_millis(SETTLED_MS));
    }
    Ok(describe(&metadata))
}

fn is_settled(metadata: &Metadata) -> bool {
    unix_ms().abs_diff(to_ms(metadata.ctime(), metadata.ctime_nsec())) > SETTLED_MS
}

fn describe(metadata: &Metadata) -> Description {
    // The time of the last change of any kind, which `cp -p` and `touch` cannot set back.
    let validator = format!("{}-{}.{}", metadata.ino(), metadata.ctime(), metadata.ctime_nsec());
    Description {
        size: metadata.len(),
        validator: Some(validator),
        modified_ms: to_ms(metadata.mtime(), metadata.mtime_nsec()),
    }
}

fn to_ms(seconds: i64, nanoseconds: i64) -> u64 {
    seconds.saturating_mul(1000).saturating_add(nanoseconds / 1_000_000).max(0) as u64
}
