//! A bucket as an [`ObjectStore`], for DataFusion, Parquet readers and the like. Needs the feature `object-store`.
//!
//! ```no_run
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! use object_store::ObjectStoreExt;
//! let store = headrace::store::HeadraceStore::new(headrace::Client::from_env()?.bucket("tables"));
//! let footer = store.get_range(&"part-0.parquet".into(), 0..4).await?;
//! # Ok(()) }
//! ```
//!
//! Attributes and `PutMode::Update` are not implemented. A copy passes through the client, and a rename is a copy
//! and a delete. Listings leave out keys that are no valid [`Path`].

use std::{fmt, ops::Range};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{
    FutureExt, StreamExt, TryStreamExt,
    future::ready,
    stream::{self, BoxStream},
};
use object_store::{
    Attributes, CopyMode, CopyOptions, Error, GetOptions, GetRange, GetResult, GetResultPayload, ListResult,
    MultipartUpload, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, PutMultipartOptions, PutOptions, PutPayload,
    PutResult, RenameOptions, RenameTargetMode, Result, UploadPart, path::Path,
};
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

use crate::{Bucket, Entry, Head, Kind, ListOptions, Object, Version, Writer, telemetry::Span};

const NAME: &str = "Headrace";
const CALLS_IN_FLIGHT: usize = 64;

#[derive(Clone)]
pub struct HeadraceStore(Bucket);

impl HeadraceStore {
    pub fn new(bucket: Bucket) -> Self {
        Self(bucket)
    }

    async fn open(&self, location: &Path, range: Range<u64>) -> Result<Object> {
        let found = self.0.open_for(location.as_ref(), range).await.map_err(failed(location))?;
        found.ok_or_else(|| Error::NotFound { path: location.to_string(), source: "not in the cache".into() })
    }

    async fn writer(&self, location: &Path, if_absent: bool) -> Result<Writer> {
        self.0
            .writer(location.as_ref(), crate::PutOptions::default().if_absent(if_absent))
            .await
            .map_err(failed(location))
    }

    fn entries(&self, prefix: Option<&Path>, options: ListOptions) -> BoxStream<'static, Result<(Path, Option<Head>)>> {
        let prefix = prefix.cloned().unwrap_or_default();
        let folder = if prefix.as_ref().is_empty() { String::new() } else { format!("{prefix}/") };
        let as_path = |Entry { name, head }| {
            let name = if head.is_some() { &name } else { name.strip_suffix('/')? };
            Path::parse(name).ok().filter(|path| path.as_ref() == name && !name.is_empty()).map(|path| (path, head))
        };
        let entries = self.0.list(options.prefix(folder)).map_err(move |error| failed(&prefix)(error));
        entries.try_filter_map(move |entry| ready(Ok(as_path(entry)))).boxed()
    }
}

#[async_trait]
impl ObjectStore for HeadraceStore {
    async fn put_opts(&self, location: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        refuse_attributes(&options.attributes)?;
        let if_absent = match options.mode {
            PutMode::Overwrite => false,
            PutMode::Create => true,
            PutMode::Update(_) => return Err(not_implemented("`put_opts` with `PutMode::Update`")),
        };
        let options = crate::PutOptions::default().if_absent(if_absent);
        let stored = self.0.put_version(location.as_ref(), Bytes::from(payload).into(), options).await;
        outcome(location, stored.map_err(failed(location))?, if_absent)
    }

    async fn put_multipart_opts(
        &self,
        location: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        refuse_attributes(&options.attributes)?;
        Ok(Box::new(Upload::start(location, self.writer(location, false).await?)))
    }

    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        let guess = match &options.range {
            _ if options.head => 0..0,
            None => 0..u64::MAX,
            Some(GetRange::Bounded(range)) => range.clone(),
            Some(GetRange::Offset(offset)) => *offset..u64::MAX,
            Some(GetRange::Suffix(_)) => 0..0,
        };
        let object = self.open(location, guess).await?;
        let meta = describe(location.clone(), object.head());
        options.check_preconditions(&meta)?;
        let range = options.range.map_or(Ok(0..meta.size), |range| range.as_range(meta.size)).map_err(generic)?;
        let location = location.clone();
        let pieces = object
            .stream(if options.head { 0..0 } else { range.clone() })
            .map_err(move |error| failed(&location)(error));
        let (attributes, extensions) = Default::default();
        Ok(GetResult { payload: GetResultPayload::Stream(pieces.boxed()), meta, range, attributes, extensions })
    }

    /// All from one version, and without coalescing, since a small range costs little here.
    async fn get_ranges(&self, location: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let object = &self.open(location, ranges.first().cloned().unwrap_or_default()).await?;
        let read = |range: Range<u64>| async move {
            let range = GetRange::Bounded(range).as_range(object.size()).map_err(generic)?;
            object.read(range).await.map_err(failed(location))
        };
        stream::iter(ranges.iter().cloned()).map(read).buffered(CALLS_IN_FLIGHT).try_collect().await
    }

    fn delete_stream(&self, locations: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let bucket = self.0.clone();
        let delete = move |location: Result<Path>| {
            let bucket = bucket.clone();
            async move {
                let location = location?;
                bucket.delete(location.as_ref()).await.map_err(failed(&location))?;
                Ok(location)
            }
        };
        locations.map(delete).buffered(CALLS_IN_FLIGHT).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.list_with_offset(prefix, &Path::default())
    }

    fn list_with_offset(&self, prefix: Option<&Path>, offset: &Path) -> BoxStream<'static, Result<ObjectMeta>> {
        let entries = self.entries(prefix, ListOptions::default().start_after(offset.as_ref()));
        entries.try_filter_map(|(path, head)| ready(Ok(head.map(|head| describe(path, &head))))).boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        let (mut objects, mut common_prefixes) = (Vec::new(), Vec::new());
        let mut entries = self.entries(prefix, ListOptions::default().delimiter("/"));
        while let Some((path, head)) = entries.try_next().await? {
            match head {
                Some(head) => objects.push(describe(path, &head)),
                None => common_prefixes.push(path),
            }
        }
        Ok(ListResult { objects, common_prefixes, extensions: Default::default() })
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        let if_absent = options.mode == CopyMode::Create;
        let mut pieces = self.open(from, 0..u64::MAX).await?.stream(..);
        let mut writer = self.writer(to, if_absent).await?;
        while let Some(piece) = pieces.try_next().await.map_err(failed(from))? {
            writer.write(piece).await.map_err(failed(to))?;
        }
        finish(to, writer, if_absent).await.map(drop)
    }

    /// Deletes only what it has stored elsewhere. An immutable bucket keeps what it has at `to`, so that is an error.
    async fn rename_opts(&self, from: &Path, to: &Path, options: RenameOptions) -> Result<()> {
        let is_exclusive = options.target_mode == RenameTargetMode::Create;
        if from == to && !is_exclusive {
            return self.head(from).await.map(drop);
        }
        let is_exclusive = is_exclusive || self.0.known_info().await.map_err(failed(to))?.immutable;
        let mode = if is_exclusive { CopyMode::Create } else { CopyMode::Overwrite };
        self.copy_opts(from, to, CopyOptions { mode, extensions: options.extensions }).await?;
        self.delete(from).await
    }
}

/// A task writes the parts in order, however their futures are polled.
struct Upload {
    location: Path,
    /// Unbounded, because the parts are the caller's memory, which it bounds by awaiting them.
    parts: Option<mpsc::UnboundedSender<(PutPayload, oneshot::Sender<crate::Result<()>>)>>,
    /// `None` once the upload has ended.
    writing: Option<AbortOnDropHandle<Writer>>,
}

impl Upload {
    fn start(location: &Path, mut writer: Writer) -> Self {
        let (sender, mut parts) = mpsc::unbounded_channel::<(PutPayload, oneshot::Sender<_>)>();
        let write = async move {
            while let Some((payload, done)) = parts.recv().await {
                let mut written = Ok(());
                // After a failure the writer refuses every piece.
                for piece in payload {
                    written = writer.write(piece).await;
                }
                drop(done.send(written));
            }
            writer
        };
        let writing = AbortOnDropHandle::new(tokio::spawn(Span::carry(write)));
        Self { location: location.clone(), parts: Some(sender), writing: Some(writing) }
    }
}

#[async_trait]
impl MultipartUpload for Upload {
    fn put_part(&mut self, payload: PutPayload) -> UploadPart {
        let ((done, written), location) = (oneshot::channel(), self.location.clone());
        drop(self.parts.as_ref().map(|parts| parts.send((payload, done))));
        written.map(move |written| written.unwrap_or_else(|_| Err(ended())).map_err(failed(&location))).boxed()
    }

    async fn complete(&mut self) -> Result<PutResult> {
        self.parts = None;
        let writer = self.writing.take().ok_or_else(ended).map_err(generic)?.await.map_err(generic)?;
        finish(&self.location, writer, false).await
    }

    async fn abort(&mut self) -> Result<()> {
        (self.parts, self.writing) = (None, None);
        Ok(())
    }
}

async fn finish(location: &Path, writer: Writer, if_absent: bool) -> Result<PutResult> {
    let version = writer.version();
    outcome(location, writer.finish().await.map_err(failed(location))?.then_some(version), if_absent)
}

/// An immutable bucket keeps what it has, which by its rule is the same bytes.
fn outcome(location: &Path, stored: Option<Version>, if_absent: bool) -> Result<PutResult> {
    if stored.is_none() && if_absent {
        return Err(Error::AlreadyExists { path: location.to_string(), source: "the key is taken".into() });
    }
    Ok(PutResult { e_tag: stored.map(|version| version.to_string()), version: None, extensions: Default::default() })
}

fn describe(location: Path, head: &Head) -> ObjectMeta {
    let last_modified = (std::time::UNIX_EPOCH + std::time::Duration::from_millis(head.written_ms)).into();
    ObjectMeta { location, last_modified, size: head.size, e_tag: Some(head.version.to_string()), version: None }
}

fn refuse_attributes(attributes: &Attributes) -> Result<()> {
    if attributes.is_empty() { Ok(()) } else { Err(not_implemented("a put with attributes")) }
}

fn not_implemented(operation: &str) -> Error {
    Error::NotImplemented { operation: operation.into(), implementer: NAME.into() }
}

fn ended() -> crate::Error {
    crate::Error::invalid("the upload has been completed or aborted")
}

fn generic(source: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::Generic { store: NAME, source: Box::new(source) }
}

fn failed(location: &Path) -> impl Fn(crate::Error) -> Error {
    move |error| match error.kind() {
        Kind::Unauthenticated => Error::Unauthenticated { path: location.to_string(), source: error.into() },
        Kind::Denied => Error::PermissionDenied { path: location.to_string(), source: error.into() },
        _ => generic(error),
    }
}

impl fmt::Display for HeadraceStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{NAME}({})", self.0.name())
    }
}

impl fmt::Debug for HeadraceStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Debug for Upload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Upload").field("location", &self.location).finish_non_exhaustive()
    }
}
