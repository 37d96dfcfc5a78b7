//! The same calls for programs without a Tokio runtime. They panic inside one.
//!
//! The calling thread itself drives the connections, which spares a small call two thread switches. Any
//! number of threads may share a client. Their small calls then share one core; for more, give each its own.
//!
//! ```no_run
//! let bucket = headrace::blocking::Client::from_env()?.bucket("kv");
//! bucket.put("greeting", "hello")?;
//! assert!(bucket.exists("greeting")?);
//! # Ok::<(), headrace::Error>(())
//! ```

use std::{
    io,
    ops::RangeBounds,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::{Buf, Bytes};
use futures::{StreamExt, stream::BoxStream};
use tokio::{runtime::Runtime, sync::oneshot};

use crate::{
    BucketInfo, Buffer, Buffers, Config, DriveId, Entry, Head, ListOptions, NodeId, NodeReport, Page, PutOptions,
    Region, Result, Right, Source, TokenInfo,
};

/// Declares methods that run the async method of the same name to its end.
macro_rules! forward {
    ($type:ident: $(fn $name:ident $([$($generics:tt)*])? ($($argument:ident: $argument_type:ty),*) -> $output:ty;)*) => {
        impl $type {$(
            #[doc = concat!("See [`crate::", stringify!($type), "::", stringify!($name), "`].")]
            pub fn $name $(<$($generics)*>)? (&self, $($argument: $argument_type),*) -> $output {
                self.runtime.block_on(self.inner.$name($($argument),*))
            }
        )*}
    };
}

/// See [`crate::Client`].
#[derive(Clone)]
pub struct Client {
    inner: crate::Client,
    runtime: Arc<Runtime>,
}

impl Client {
    pub fn new(config: Config) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self { inner: crate::Client::new(config)?, runtime: Arc::new(runtime) })
    }

    pub fn from_env() -> Result<Self> {
        Self::new(Config::from_env()?)
    }

    pub fn bucket(&self, name: &str) -> Bucket {
        Bucket { inner: self.inner.bucket(name), runtime: self.runtime.clone() }
    }

    /// See [`crate::Client::allocate`].
    pub fn allocate(&self, len: usize) -> Result<Buffer> {
        self.inner.allocate(len)
    }

    /// See [`crate::Client::register`].
    pub fn register(&self, memory: impl Into<Region>) -> Buffer {
        self.inner.register(memory)
    }
}

forward! { Client:
    fn create_bucket(settings: BucketInfo) -> Result<BucketInfo>;
    fn update_bucket(change: &crate::BucketChange) -> Result<BucketInfo>;
    fn list_buckets() -> Result<Vec<BucketInfo>>;
    fn remove_bucket(name: &str) -> Result<()>;
    fn create_token(name: &str, rights: &[(&str, Right)]) -> Result<String>;
    fn list_tokens() -> Result<Vec<TokenInfo>>;
    fn revoke_token(name: &str) -> Result<()>;
    fn s3_credentials(access_key: Option<&str>) -> Result<crate::S3Credentials>;
    fn status() -> Result<Vec<NodeReport>>;
    fn diagnose(node: NodeId) -> Result<Vec<crate::Finding>>;
    fn test_transfer(node: NodeId, bucket: &BucketInfo) -> Result<usize>;
    fn find_node(text: &str) -> Result<crate::Member>;
    fn drain_node(node: NodeId, force: bool, progress: impl FnMut(crate::DrainProgress)) -> Result<()>;
    fn cancel_drain(node: NodeId) -> Result<()>;
    fn forget_node(node: NodeId) -> Result<()>;
    fn set_replicas(replicas: u8, force: bool) -> Result<()>;
    fn refill_etcd(forget: &[NodeId]) -> Result<()>;
    fn add_drive(node: NodeId, path: &str) -> Result<DriveId>;
    fn remove_drive(node: NodeId, drive: DriveId, progress: impl FnMut(&crate::DriveStatus)) -> Result<()>;
}

/// See [`crate::Bucket`].
#[derive(Clone)]
pub struct Bucket {
    inner: crate::Bucket,
    runtime: Arc<Runtime>,
}

impl Bucket {
    /// See [`crate::Bucket::with_timeout`].
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { inner: self.inner.with_timeout(timeout), runtime: self.runtime.clone() }
    }

    /// See [`crate::Bucket::with_deadline`].
    #[must_use]
    pub fn with_deadline(&self, deadline: Instant) -> Self {
        Self { inner: self.inner.with_deadline(deadline), runtime: self.runtime.clone() }
    }

    /// See [`crate::Bucket::open`].
    pub fn open(&self, key: &str) -> Result<Option<Object>> {
        Ok(self.runtime.block_on(self.inner.open(key))?.map(|inner| Object { inner, runtime: self.runtime.clone() }))
    }

    /// See [`crate::Bucket::writer`].
    pub fn writer(&self, key: &str, options: PutOptions) -> Result<Writer> {
        Ok(Writer {
            inner: self.runtime.block_on(self.inner.writer(key, options))?,
            background: Background::start(&self.runtime)?,
        })
    }

    /// See [`crate::Bucket::list`].
    pub fn list(&self, options: ListOptions) -> impl Iterator<Item = Result<Entry>> + use<> {
        let (mut entries, runtime) = (self.inner.list(options), self.runtime.clone());
        std::iter::from_fn(move || runtime.block_on(entries.next()))
    }
}

forward! { Bucket:
    fn info() -> Result<BucketInfo>;
    fn get(key: &str) -> Result<Option<Bytes>>;
    fn get_range(key: &str, range: impl RangeBounds<u64>) -> Result<Option<Bytes>>;
    fn get_into[B: Buffers](key: &str, buffers: B) -> (B, Result<Option<usize>>);
    fn get_range_into[B: Buffers](key: &str, offset: u64, buffers: B) -> (B, Result<Option<usize>>);
    fn stat(key: &str) -> Result<Option<Head>>;
    fn exists(key: &str) -> Result<bool>;
    fn put(key: &str, bytes: impl Into<Source>) -> Result<bool>;
    fn put_if_absent(key: &str, bytes: impl Into<Source>) -> Result<bool>;
    fn put_with(key: &str, bytes: impl Into<Source>, options: PutOptions) -> Result<bool>;
    fn put_from[B: Buffers](key: &str, buffers: B, options: PutOptions) -> (B, Result<bool>);
    fn delete(key: &str) -> Result<bool>;
    fn warm(key: &str) -> Result<Option<crate::Warmed>>;
    fn pin(key: &str) -> Result<Option<crate::Warmed>>;
    fn unpin(selection: &crate::Selection) -> Result<crate::Released>;
    fn evict(selection: &crate::Selection) -> Result<crate::Released>;
    fn list_page(options: &ListOptions) -> Result<Page>;
    fn get_many[K: AsRef<str> + Sync](keys: &[K]) -> Vec<Result<Option<Bytes>>>;
    fn get_many_into[K: AsRef<str> + Send + Sync, B: Buffers](items: Vec<(K, B)>) -> Vec<(B, Result<Option<usize>>)>;
    fn put_many[K: AsRef<str> + Send + Sync, S: Into<Source> + Send](items: Vec<(K, S)>, options: PutOptions) -> Vec<Result<bool>>;
    fn put_many_from[K: AsRef<str> + Send + Sync, B: Buffers](items: Vec<(K, B)>, options: PutOptions) -> Vec<(B, Result<bool>)>;
    fn delete_many[K: AsRef<str> + Sync](keys: &[K]) -> Vec<Result<bool>>;
    fn stat_many[K: AsRef<str> + Sync](keys: &[K]) -> Vec<Result<Option<Head>>>;
    fn exists_many[K: AsRef<str> + Sync](keys: &[K]) -> Vec<Result<bool>>;
}

/// See [`crate::Object`].
#[derive(Clone)]
pub struct Object {
    inner: crate::Object,
    runtime: Arc<Runtime>,
}

impl Object {
    pub fn head(&self) -> &Head {
        self.inner.head()
    }

    pub fn size(&self) -> u64 {
        self.inner.size()
    }

    /// [`crate::Object::stream`] as a [`BufRead`](io::BufRead).
    pub fn reader(&self, range: impl RangeBounds<u64>) -> Result<Reader> {
        Ok(Reader {
            pieces: self.inner.stream(range),
            piece: Ok(Bytes::new()),
            background: Background::start(&self.runtime)?,
        })
    }
}

forward! { Object:
    fn read(range: impl RangeBounds<u64>) -> Result<Bytes>;
    fn read_into[B: Buffers](offset: u64, buffers: B) -> (B, Result<usize>);
    fn read_ranges_into[P: Into<crate::Place>, B: Buffers](ranges: Vec<(P, B)>) -> (Vec<B>, Result<Vec<usize>>);
}

/// Part of an object, in order. Its I/O errors hold an [`Error`](crate::Error).
pub struct Reader {
    pieces: BoxStream<'static, Result<Bytes>>,
    /// An error stays, so that a later read does not mistake it for the end.
    piece: Result<Bytes>,
    background: Background,
}

impl io::BufRead for Reader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.piece.as_ref().is_ok_and(Bytes::is_empty) {
            self.piece = self.background.runtime.block_on(self.pieces.next()).unwrap_or(Ok(Bytes::new()));
        }
        self.piece.as_deref().map_err(|error| io::Error::other(error.clone()))
    }

    fn consume(&mut self, len: usize) {
        self.piece.iter_mut().for_each(|piece| piece.advance(len));
    }
}

impl io::Read for Reader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = io::BufRead::fill_buf(self)?.read(out)?;
        io::BufRead::consume(self, len);
        Ok(len)
    }
}

/// [`crate::Writer`] as a [`Write`](io::Write). Its I/O errors hold an [`Error`](crate::Error).
pub struct Writer {
    inner: crate::Writer,
    background: Background,
}

impl Writer {
    /// See [`crate::Writer::finish`].
    pub fn finish(self) -> Result<bool> {
        let stored = self.background.runtime.block_on(self.inner.finish());
        if stored.is_ok() {
            let _ = self.background.stop.send(());
        }
        stored
    }
}

impl io::Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(crate::CHUNK_BYTES)];
        self.background.runtime.block_on(self.inner.write(piece.to_vec())).map_err(io::Error::other)?;
        Ok(piece.len())
    }

    /// Nothing is visible before [`Self::finish`], so there is nothing to flush.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A thread that keeps a stream's transfers moving between the caller's calls, until this is dropped.
struct Background {
    runtime: Arc<Runtime>,
    stop: oneshot::Sender<()>,
}

impl Background {
    fn start(runtime: &Arc<Runtime>) -> io::Result<Self> {
        let (stop, stopped) = oneshot::channel();
        let driven = runtime.clone();
        std::thread::Builder::new()
            .name("headrace-stream".into())
            .spawn(move || driven.block_on(crate::leftovers::drive_writer(stopped)))?;
        Ok(Self { runtime: runtime.clone(), stop })
    }
}
