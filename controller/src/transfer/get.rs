//! `headrace get`.

use std::{
    cell::Cell,
    fs::File,
    io::{self, IsTerminal, Write},
    ops::Range,
    os::fd::AsFd,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use clap::Args;
use futures::{TryStreamExt, future::join_all, stream};
use headrace::{Bucket, Bytes, Client, Kind, ListOptions, Object};

use super::{
    PAGE_OBJECTS, SMALL_BYTES, blocking,
    destination::{Destination, Staged, Tree, reserve},
    in_batches,
    large::{self, LargeFile},
};
use crate::{
    Outcome,
    interrupt::interruptible,
    location::Location,
    output::{self, Output, unwritable},
    tally::{Fate, Tally},
};

/// How often a get starts again because its object was replaced while it was read.
const MAX_ATTEMPTS: usize = 4;
const WHOLE: Range<u64> = 0..u64::MAX;

#[derive(Args)]
pub struct Get {
    #[arg(value_name = "BUCKET/KEY")]
    place: Location,
    /// Write here instead of to standard output. A file appears, or is replaced, only once it is whole
    #[arg(short, long = "output", value_name = "PATH", value_hint = clap::ValueHint::AnyPath)]
    out: Option<PathBuf>,
    /// Start at this byte
    #[arg(long, value_name = "SIZE", value_parser = headrace::parse_size, conflicts_with = "recursive")]
    offset: Option<u64>,
    /// Stop after this many bytes, or at the end
    #[arg(long, value_name = "SIZE", value_parser = headrace::parse_size, conflicts_with = "recursive")]
    length: Option<u64>,
    /// Fetch everything in the folder KEY/ into the folder that -o names
    #[arg(short, long, requires = "out")]
    recursive: bool,
    /// With -r, take KEY as the start of any key
    #[arg(long, requires = "recursive")]
    prefix: bool,
}

impl Get {
    pub async fn run(self, client: &Client, output: Output) -> Result<Outcome> {
        let bucket = client.bucket(&self.place.bucket);
        let Some(root) = self.out.as_deref().filter(|_| self.recursive) else {
            return self.get_one(bucket, output).await;
        };
        let place = if self.prefix { self.place.clone() } else { self.place.folder() };
        let downloader = Downloader { bucket, tally: Tally::new(output, output.byte_progress(None)) };
        interruptible(downloader.get_folder(&place, root)).await?;
        downloader.tally.finish("fetched")
    }

    async fn get_one(&self, bucket: Bucket, output: Output) -> Result<Outcome> {
        let key = self.place.object_key()?;
        let offset = self.offset.unwrap_or(0);
        let range = offset..offset.saturating_add(self.length.unwrap_or(u64::MAX));
        let destination = self.out.as_deref().filter(|&out| out != Path::new("-"));
        let destination = destination.map(|out| Destination::of(out, key)).transpose()?;
        let to_stdout = destination.as_ref().is_none_or(Destination::is_stdout);

        let object = bucket.open(key).await?;
        // A bar would be drawn over the bytes themselves.
        let quiet = output.quiet || (to_stdout && io::stdout().is_terminal());
        let bar = Output { quiet, ..output }.byte_progress(object.as_ref().map(|object| len_of(object, &range)));
        let downloader = Downloader { bucket, tally: Tally::new(output, bar) };
        let fate = match (object, &destination) {
            (None, _) => Fate::Missed,
            (Some(object), Some(Destination::File(path))) => {
                interruptible(downloader.save(object, range, path)).await?
            }
            (Some(object), Some(Destination::Stream(path))) => {
                // Opening a pipe waits for its reader.
                let (what, path) = (format!("{path:?}"), path.clone());
                let file = blocking(move || File::options().append(true).open(path)).await;
                downloader.pour(object, range, file.map_err(|error| unwritable(&what, error))?, &what).await?
            }
            (Some(object), None) => {
                downloader.pour(object, range, io::stdout().as_fd().try_clone_to_owned()?.into(), "the output").await?
            }
        };
        let Downloader { tally, .. } = downloader;
        tally.count(&self.place, key, fate);
        if !to_stdout && (output.json || tally.outcome() == Outcome::Done) {
            return tally.finish("fetched");
        }
        tally.bar.finish_and_clear();
        if output.json {
            output::eprint_line(&output::to_json(&tally.to_json()));
        }
        Ok(tally.outcome())
    }
}

struct Downloader {
    bucket: Bucket,
    tally: Tally,
}

/// A key of a folder, and its size when it was listed.
struct Listed {
    key: String,
    size: u64,
}

/// How far a key of a folder has come.
enum Fetched {
    Missed,
    InMemory(Bytes),
    Written(u64),
    /// It must be streamed.
    Large,
}

impl Downloader {
    async fn get_folder(&self, place: &Location, root: &Path) -> Result<()> {
        let found = Cell::new(false);
        let entries = self.bucket.list(ListOptions::default().prefix(&place.key));
        let listed = entries.map_ok(|entry| Listed { size: entry.head.map_or(0, |head| head.size), key: entry.name });
        let pages = listed.try_chunks(PAGE_OBJECTS).map_err(|stream::TryChunksError(_, error)| error.into());
        let pages = pages.inspect_ok(|_| found.set(true));
        in_batches(pages, |listed| listed.size, async |batch| self.get_batch(place, root, batch).await).await?;
        if !found.get() {
            self.tally.count_nothing_under(place);
        }
        Ok(())
    }

    async fn get_batch(&self, place: &Location, root: &Path, batch: Vec<Listed>) -> Result<()> {
        let name_start = place.key.rfind('/').map_or(0, |slash| slash + 1);
        let fetched = join_all(batch.iter().map(|listed| self.fetch_if_small(listed))).await;
        let mut tree = Tree::new(root);
        let write = move |(Listed { key, .. }, fetched): (Listed, Result<Fetched>)| {
            let written = fetched.and_then(|fetched| match fetched {
                Fetched::InMemory(bytes) => write_small(&mut tree, &key[name_start..], &bytes).map(Fetched::Written),
                other => Ok(other),
            });
            (key, written)
        };
        for (key, written) in blocking(|| batch.into_iter().zip(fetched).map(write).collect::<Vec<_>>()).await {
            let fate = match written {
                Ok(Fetched::Written(len)) => {
                    self.tally.bar.inc(len);
                    Ok(Fate::Done(len))
                }
                Ok(Fetched::Missed) => Ok(Fate::Missed),
                Ok(_) => self.save_large(&key, root, &key[name_start..]).await,
                Err(error) => Err(error),
            };
            self.tally.record(place, &key, fate)?;
        }
        Ok(())
    }

    async fn fetch_if_small(&self, Listed { key, size }: &Listed) -> Result<Fetched> {
        if *size > SMALL_BYTES {
            return Ok(Fetched::Large);
        }
        // One byte more shows whether it has since been replaced by something larger, of whatever size.
        Ok(match self.bucket.get_range(key, ..=*size).await? {
            None => Fetched::Missed,
            Some(bytes) if bytes.len() as u64 > *size => Fetched::Large,
            Some(bytes) => Fetched::InMemory(bytes),
        })
    }

    async fn save_large(&self, key: &str, root: &Path, name: &str) -> Result<Fate> {
        match self.bucket.open(key).await? {
            Some(object) => self.save(object, WHOLE, &Tree::new(root).prepare(name)?).await,
            None => Ok(Fate::Missed),
        }
    }

    /// Writes a file that appears only once it is whole.
    async fn save(&self, mut object: Object, range: Range<u64>, path: &Path) -> Result<Fate> {
        let what = format!("{path:?}");
        let mut attempts = 1..;
        loop {
            let (staged, file) = Staged::create(path).map_err(|error| unwritable(&what, error))?;
            let len = len_of(&object, &range);
            reserve(&file, len).map_err(|error| unwritable(&what, error))?;
            let copied = if len < large::FROM_BYTES {
                self.copy(&object, range.clone(), &Arc::new(file), &what, &mut 0).await
            } else {
                let file = LargeFile::new(file, staged.open_direct());
                file.fill(self.bucket.client(), (&object, range.start, len), &what, &self.tally.bar).await
            };
            match copied {
                Ok(len) => {
                    blocking(|| staged.publish()).await.map_err(|error| unwritable(&what, error))?;
                    return Ok(Fate::Done(len));
                }
                Err(error) => match self.reopen(&object, error, attempts.next()).await? {
                    Some(newer) => object = newer,
                    None => return Ok(Fate::Missed),
                },
            }
        }
    }

    /// Writes to a stream, where nothing can be taken back.
    async fn pour(&self, mut object: Object, range: Range<u64>, file: File, what: &str) -> Result<Fate> {
        let (file, mut written, mut attempts) = (Arc::new(file), 0, 1..);
        loop {
            match self.copy(&object, range.clone(), &file, what, &mut written).await {
                Ok(len) => return Ok(Fate::Done(len)),
                Err(error) if written > 0 => return Err(error.context(format!("{what} ends after {written} bytes"))),
                Err(error) => match self.reopen(&object, error, attempts.next()).await? {
                    Some(newer) => object = newer,
                    None => return Ok(Fate::Missed),
                },
            }
        }
    }

    /// The version to go on with after reading `object` failed, or `None` if its key is now a miss.
    async fn reopen(&self, object: &Object, error: anyhow::Error, attempt: Option<usize>) -> Result<Option<Object>> {
        let gone = error.downcast_ref::<headrace::Error>().is_some_and(|error| error.kind() == Kind::Gone);
        if !gone || attempt == Some(MAX_ATTEMPTS) {
            return Err(error);
        }
        Ok(self.bucket.open(object.key()).await?.filter(|newer| newer.head().version != object.head().version))
    }

    async fn copy(
        &self,
        object: &Object,
        range: Range<u64>,
        file: &Arc<File>,
        what: &str,
        written: &mut u64,
    ) -> Result<u64> {
        let mut pieces = object.stream(range);
        while let Some(piece) = pieces.try_next().await? {
            let (len, file) = (piece.len() as u64, file.clone());
            blocking(move || (&*file).write_all(&piece)).await.map_err(|error| unwritable(what, error))?;
            *written += len;
            self.tally.bar.inc(len);
        }
        Ok(*written)
    }
}

fn write_small(tree: &mut Tree, name: &str, bytes: &[u8]) -> Result<u64> {
    // Tools for S3 mark a folder with an empty object.
    if bytes.is_empty() && (name.is_empty() || name.ends_with('/')) {
        return tree.prepare(&format!("{name}file")).map(|_| 0);
    }
    let path = tree.prepare(name)?;
    let write = || {
        let (staged, mut file) = Staged::create(&path)?;
        file.write_all(bytes)?;
        staged.publish()
    };
    write().with_context(|| format!("cannot write {path:?}"))?;
    Ok(bytes.len() as u64)
}

fn len_of(object: &Object, range: &Range<u64>) -> u64 {
    range.end.min(object.size()).saturating_sub(range.start)
}
