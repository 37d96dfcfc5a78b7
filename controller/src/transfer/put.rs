//! `headrace put`.

use std::{
    cell::OnceCell,
    fs::{File, Metadata},
    io::{self, Read},
    os::fd::AsFd,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use futures::{Stream, StreamExt, future::join_all, stream};
use headrace::{Bucket, CHUNK_BYTES, Client, Pool, PutOptions, Region, Writer};
use walkdir::{DirEntry, WalkDir};

use super::{MEMORY_BYTES, PAGE_OBJECTS, SMALL_BYTES, blocking, in_batches};
use crate::{
    Outcome,
    location::Location,
    output::Output,
    tally::{Fate, Tally},
    units,
};

#[derive(Args)]
pub struct Put {
    /// Where to store it. A bucket alone, or a name that ends in a slash, gets the file's name added
    #[arg(value_name = "BUCKET/KEY")]
    place: Location,
    /// A file, - for standard input, or with -r a folder
    #[arg(value_name = "FILE", value_hint = clap::ValueHint::AnyPath)]
    source: PathBuf,
    /// Store each file in the folder under KEY/ and its path there
    #[arg(short, long)]
    recursive: bool,
    /// Keep any object that is already there
    #[arg(long)]
    if_absent: bool,
    /// How long the objects live, in place of the bucket's setting
    #[arg(long, value_name = "DURATION", value_parser = units::parse_duration)]
    ttl: Option<Duration>,
}

impl Put {
    pub async fn run(self, client: &Client, output: Output) -> Result<Outcome> {
        let source = &self.source;
        let from_stdin = source == Path::new("-");
        let file =
            if from_stdin { io::stdin().as_fd().try_clone_to_owned().map(File::from) } else { File::open(source) };
        let file = file.with_context(|| format!("{}; the order is `put BUCKET/KEY FILE`", unreadable(source)))?;
        let metadata = file.metadata()?;
        let uploader = Uploader {
            bucket: client.bucket(&self.place.bucket),
            options: PutOptions::default().if_absent(self.if_absent).ttl(self.ttl),
            tally: Tally::new(output, output.byte_progress(metadata.is_file().then_some(metadata.len()))),
            buffers: OnceCell::new(),
        };
        match (self.recursive, metadata.is_dir()) {
            (true, true) => uploader.put_folder(source, &self.place.folder()).await?,
            (true, false) => bail!("{source:?} is not a folder; leave out -r"),
            (false, true) => bail!("{source:?} is a folder; add -r to store the files in it"),
            (false, false) => {
                let mut key = self.place.key.clone();
                if self.place.is_folder() {
                    let name = source.file_name().and_then(|name| name.to_str()).filter(|_| !from_stdin);
                    key += name.context("the object needs a name; write BUCKET/KEY")?;
                }
                uploader.tally.count(&self.place, &key, uploader.stream(&key, file, source).await?);
            }
        }
        uploader.tally.finish("stored")
    }
}

struct Uploader {
    bucket: Bucket,
    options: PutOptions,
    tally: Tally,
    buffers: OnceCell<Pool>,
}

/// A file in the folder that is being stored.
struct Found {
    path: PathBuf,
    key: String,
    size: u64,
    stamp: Option<Stamp>,
}

impl Uploader {
    async fn put_folder(&self, root: &Path, place: &Location) -> Result<()> {
        self.bucket.info().await?.check_writable()?;
        in_batches(
            self.walk(root, &place.key),
            |found| found.size,
            async |batch| {
                let read = move || batch.into_iter().map(|found| (read_if_small(&found), found)).collect::<Vec<_>>();
                let puts = blocking(read).await.into_iter().map(async |(bytes, found)| {
                    self.tally.record(place, &found.key, self.put_found(&found, bytes).await)
                });
                join_all(puts).await.into_iter().collect()
            },
        )
        .await
    }

    /// The files under `root`, page by page. What cannot be stored is reported.
    fn walk(&self, root: &Path, prefix: &str) -> impl Stream<Item = Result<Vec<Found>>> {
        let (root, prefix) = (root.to_owned(), prefix.to_owned());
        let entries = WalkDir::new(&root).follow_links(true).into_iter();
        let entries = entries.filter(|entry| !entry.as_ref().is_ok_and(|entry| entry.file_type().is_dir()));
        let files = entries.map(move |entry| examine(entry, &root, &prefix));
        let pages = stream::unfold(files, |mut files| {
            blocking(move || {
                let page: Vec<_> = files.by_ref().take(PAGE_OBJECTS).collect();
                (!page.is_empty()).then_some((page, files))
            })
        });
        let storable = |examined| match examined {
            Ok(Examined::File(found)) => Some(found),
            Ok(Examined::Special(path)) => {
                self.tally.warn(&format!("left out {path:?}, which is a pipe, socket or device"));
                None
            }
            Err(error) => {
                self.tally.fail(&error);
                None
            }
        };
        pages.map(move |page| Ok(page.into_iter().filter_map(storable).collect()))
    }

    async fn put_found(&self, Found { path, key, .. }: &Found, bytes: io::Result<Option<Vec<u8>>>) -> Result<Fate> {
        let Some(bytes) = bytes.with_context(|| unreadable(path))? else {
            let file = File::open(path).with_context(|| unreadable(path))?;
            return Box::pin(self.stream(key, file, path)).await;
        };
        let len = bytes.len() as u64;
        let stored = self.bucket.put_with(key, bytes, self.options).await?;
        self.tally.bar.inc(len);
        Ok(if stored { Fate::Done(len) } else { Fate::Kept })
    }

    async fn stream(&self, key: &str, file: File, path: &Path) -> Result<Fate> {
        let before = stamp(&file.metadata()?);
        // A pipe is read to its end even so, or its writer would fail.
        if self.options.if_absent && before.is_some() && self.bucket.exists(key).await? {
            return Ok(Fate::Kept);
        }
        let mut writer = self.bucket.writer(key, self.options).await?;
        match self.copy(file, path, before, &mut writer).await {
            Ok(total) => Ok(if writer.finish().await? { Fate::Done(total) } else { Fate::Kept }),
            Err(error) => {
                writer.discard().await;
                Err(error)
            }
        }
    }

    /// Returns the file's length. `before` is its stamp.
    async fn copy(&self, mut file: File, path: &Path, before: Option<Stamp>, writer: &mut Writer) -> Result<u64> {
        let (mut total, mut at_end) = (0, false);
        while !at_end {
            let mut buffer = self.buffers()?.lease(CHUNK_BYTES).await;
            let filled;
            (filled, buffer, file) = blocking(move || (fill(&mut file, &mut buffer), buffer, file)).await;
            buffer.truncate(filled.with_context(|| unreadable(path))?);
            at_end = buffer.len() < CHUNK_BYTES;
            total += buffer.len() as u64;
            self.tally.bar.inc(buffer.len() as u64);
            writer.write(buffer).await?;
        }
        ensure!(
            stamp(&file.metadata()?) == before,
            "{path:?} changed while it was read, so it was not stored; put it again"
        );
        Ok(total)
    }

    /// Registered memory, whose pages are only touched on use.
    fn buffers(&self) -> Result<&Pool> {
        if let Some(pool) = self.buffers.get() {
            return Ok(pool);
        }
        let region = Region::anonymous(MEMORY_BYTES).context("cannot allocate buffers")?;
        Ok(self.buffers.get_or_init(|| Pool::new(self.bucket.client().register(region), CHUNK_BYTES)))
    }
}

enum Examined {
    File(Found),
    Special(PathBuf),
}

fn examine(entry: Result<DirEntry, walkdir::Error>, root: &Path, prefix: &str) -> Result<Examined> {
    // The error's own text names the path and the cause.
    let entry = entry.map_err(|error| anyhow!("{error}"))?;
    if !entry.file_type().is_file() {
        return Ok(Examined::Special(entry.into_path()));
    }
    let name = entry.path().strip_prefix(root)?.to_str();
    let name = name.with_context(|| format!("{:?} is not UTF-8, as a key must be; rename it", entry.path()))?;
    let metadata = entry.path().metadata().with_context(|| format!("cannot read {:?}", entry.path()))?;
    let key = format!("{prefix}{name}");
    Ok(Examined::File(Found { path: entry.into_path(), key, size: metadata.len(), stamp: stamp(&metadata) }))
}

/// `None` if the file is large, or has changed since it was found. Then it is streamed.
fn read_if_small(found: &Found) -> io::Result<Option<Vec<u8>>> {
    if found.size > SMALL_BYTES {
        return Ok(None);
    }
    let mut bytes = Vec::with_capacity(found.size as usize + 1);
    let file = File::open(&found.path)?;
    // A file such as those in /proc holds more than its size says.
    let len = (&file).take(found.size + 1).read_to_end(&mut bytes)?;
    Ok((len as u64 <= found.size && stamp(&file.metadata()?) == found.stamp).then_some(bytes))
}

/// Returns less than the buffer's length only at the end of the file.
fn fill(file: &mut File, buffer: &mut [u8]) -> io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        match file.read(&mut buffer[filled..]) {
            Ok(0) => break,
            Ok(len) => filled += len,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(filled)
}

/// What changes when a regular file is written to.
type Stamp = (u64, SystemTime);

/// `None` for any other file.
fn stamp(metadata: &Metadata) -> Option<Stamp> {
    metadata.is_file().then_some((metadata.len(), metadata.modified().ok()?))
}

fn unreadable(path: &Path) -> String {
    format!("cannot read {path:?}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_file_that_is_being_rewritten_is_not_taken_as_it_is() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("a"), "whole").unwrap();
        let entry = WalkDir::new(folder.path()).into_iter().last().unwrap();
        let Ok(Examined::File(found)) = examine(entry, folder.path(), "") else { panic!("it is a file") };
        assert_eq!(read_if_small(&found).unwrap(), Some(b"whole".into()));
        std::fs::write(&found.path, "ha").unwrap();
        assert_eq!(read_if_small(&found).unwrap(), None);
    }
}
