//! The calls on one key. Batches are in `batch`, and listing in `list`.

use std::{
    ops::{Bound, RangeBounds},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use headrace_fabric::{Buffer, Scatter};
use headrace_proto::{
    Error, Head, Kind, Result, Version, check_bucket_name, check_key,
    grpc::{BucketInfo, BucketName, cache_client::CacheClient},
};
use tokio::time::Instant;

use crate::{
    Buffers, Client, Object, PutOptions, Source, Writer,
    buffers::Memory,
    client::Named,
    control::after,
    lookup::lookup,
    read::{Landing, Reader, Wanted},
    route::Step,
    telemetry::Span,
    write::{self, Put},
};

/// Evaluates `$call` with the bucket's settings in `$info`, and again if the name now means another bucket.
macro_rules! with_info {
    ($bucket:expr, |$info:ident| $call:expr) => {
        loop {
            let $info = $bucket.known_info().await?;
            match $call {
                Err(error) if $bucket.was_replaced(&$info, &error).await => {}
                result => break result,
            }
        }
    };
}
pub(crate) use with_info;

/// A namespace of keys. Cheap to clone.
#[derive(Clone)]
pub struct Bucket {
    client: Client,
    named: Arc<Named>,
    pub(crate) timeout: Duration,
    deadline: Option<Instant>,
}

impl Bucket {
    pub(crate) fn new(client: Client, named: Arc<Named>) -> Self {
        Self { timeout: client.config().timeout, client, named, deadline: None }
    }

    pub fn name(&self) -> &str {
        &self.named.name
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    /// A handle whose calls allow each step `timeout`, in place of the client's setting.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    /// A handle whose calls all end by `deadline`, however large they are.
    #[must_use]
    pub fn with_deadline(&self, deadline: std::time::Instant) -> Self {
        Self { deadline: Some(deadline.into()), ..self.clone() }
    }

    /// The bucket's current settings.
    pub async fn info(&self) -> Result<BucketInfo> {
        Ok(Arc::unwrap_or_clone(self.resolve().await?))
    }

    /// The whole object, or `None` on a miss.
    pub async fn get(&self, key: &str) -> Result<Option<Bytes>> {
        self.get_range(key, ..).await
    }

    /// Part of an object. The range is cut off at the end of the object.
    ///
    /// # Errors
    /// [`Kind::OutOfRange`] if it starts past the end.
    pub async fn get_range(&self, key: &str, range: impl RangeBounds<u64>) -> Result<Option<Bytes>> {
        let mut target = None;
        Ok(self.read(key, wanted(range)?, Landing::Host(&mut target)).await?.map(|_| freeze(target)))
    }

    /// Reads the whole object into the front of `buffers` and returns its length. After a miss or an error,
    /// their contents are arbitrary.
    ///
    /// # Errors
    /// [`Kind::BufferTooSmall`] if it does not fit.
    pub async fn get_into<B: Buffers>(&self, key: &str, buffers: B) -> (B, Result<Option<usize>>) {
        self.read_into(key, None, buffers).await
    }

    /// Fills `buffers` from `offset` on, as far as the object goes, and returns the length.
    pub async fn get_range_into<B: Buffers>(&self, key: &str, offset: u64, buffers: B) -> (B, Result<Option<usize>>) {
        self.read_into(key, Some(offset), buffers).await
    }

    /// Fixes the current version, for several reads or a stream.
    pub async fn open(&self, key: &str) -> Result<Option<Object>> {
        with_info!(self, |info| {
            let object = |head| Object::new(self, info.clone(), key, head);
            lookup(self, &info, &[key]).await.remove(0).map(|head| head.map(object))
        })
    }

    /// The version that `head` describes, without a lookup. The head may come from a listing or another process.
    pub async fn open_version(&self, key: &str, head: Head) -> Result<Object> {
        check_key(key)?;
        Ok(Object::new(self, self.known_info().await?, key, head))
    }

    /// [`Self::open`] for a caller that will probably read `range` next. If that lies in one chunk, its bytes come
    /// in the same round trip.
    pub async fn open_for(&self, key: &str, range: impl RangeBounds<u64>) -> Result<Option<Object>> {
        check_key(key)?;
        let wanted = wanted(range)?;
        with_info!(self, |info| {
            let mut target = None;
            let found = Reader { bucket: self, info: &info, key }.get_current(&wanted, &mut target).await;
            let object = |(head, span): (_, Option<_>)| Object {
                early: span.map(|span| (span, freeze(target))),
                ..Object::new(self, info.clone(), key, head)
            };
            found.map(|found| found.map(object))
        })
    }

    pub async fn stat(&self, key: &str) -> Result<Option<Head>> {
        Ok(self.open(key).await?.map(|object| object.head))
    }

    pub async fn exists(&self, key: &str) -> Result<bool> {
        Ok(self.stat(key).await?.is_some())
    }

    /// Stores an object, atomically. Returns `false` only if the bucket is immutable and already holds the key.
    ///
    /// # Errors
    /// After [`Kind::TimedOut`] or [`Kind::Unconfirmed`] the put may still take effect.
    pub async fn put(&self, key: &str, bytes: impl Into<Source>) -> Result<bool> {
        self.put_with(key, bytes, PutOptions::default()).await
    }

    /// Stores an object unless the key is taken, and returns whether it did.
    pub async fn put_if_absent(&self, key: &str, bytes: impl Into<Source>) -> Result<bool> {
        self.put_with(key, bytes, PutOptions::default().if_absent(true)).await
    }

    /// [`Self::put`] with options. Returns whether the object was stored.
    pub async fn put_with(&self, key: &str, bytes: impl Into<Source>, options: PutOptions) -> Result<bool> {
        let bytes = bytes.into();
        if !bytes.is_on_host() {
            Box::pin(self.after_earlier_work(bytes.device_buffers())).await?;
        }
        Ok(self.put_version(key, bytes, options).await?.is_some())
    }

    /// Returns the version that was stored, if any. The caller has waited for the earlier work on GPU memory.
    pub(crate) async fn put_version(&self, key: &str, bytes: Source, options: PutOptions) -> Result<Option<Version>> {
        let put = pin!(async {
            with_info!(self, |info| {
                let put = Put::start(self, &info, key, options).await?;
                put.write_all(bytes.clone()).await.map(|stored| stored.then_some(put.version))
            })
        });
        self.span("put").run(put).await
    }

    /// [`Self::put_with`] for memory that the caller wants back.
    pub async fn put_from<B: Buffers>(&self, key: &str, buffers: B, options: PutOptions) -> (B, Result<bool>) {
        let source = Source::from(buffers);
        let result = self.put_with(key, source.clone(), options).await;
        (source.into_buffers(), result)
    }

    /// Starts a put whose bytes follow piece by piece.
    pub async fn writer(&self, key: &str, options: PutOptions) -> Result<Writer> {
        // A stream cannot be sent again, so a remembered id will not do.
        let put = Put::start(self, &self.resolve().await?, key, options).await?;
        Ok(Writer::new(put, self.client.shared().fresh.clone()))
    }

    /// Returns whether the key existed. Errors are those of [`Self::put`].
    pub async fn delete(&self, key: &str) -> Result<bool> {
        self.span("delete").run(async { with_info!(self, |info| write::delete(self, &info, key).await) }).await
    }

    async fn read_into<B: Buffers>(&self, key: &str, offset: Option<u64>, buffers: B) -> (B, Result<Option<usize>>) {
        let wanted = |len: usize| offset.map_or(Wanted::all_of(len), |offset| Wanted::at(offset, len as u64));
        let (memory, result) = match buffers.into_memory() {
            Memory::Host(buffers) => {
                let (wanted, mut target) = (wanted(buffers.len()), Some(buffers));
                let result = self.read(key, wanted, Landing::Host(&mut target)).await;
                (Memory::Host(target.expect("a read returns the caller's memory")), result)
            }
            Memory::Device(mut buffers) => {
                let read = Box::pin(async {
                    self.after_earlier_work(buffers.device_buffers()).await?;
                    self.read(key, wanted(buffers.len()), Landing::Device(&mut buffers)).await
                });
                let result = read.await;
                (Memory::Device(buffers), result)
            }
        };
        (B::from_memory(memory), result)
    }

    pub(crate) async fn read(&self, key: &str, wanted: Wanted, mut landing: Landing<'_>) -> Result<Option<usize>> {
        check_key(key)?;
        let get = pin!(async {
            with_info!(self, |info| Reader { bucket: self, info: &info, key }.get(&wanted, &mut landing).await)
        });
        self.span("get").run(get).await
    }

    /// Keys stay out of traces, since they may be as private as the objects.
    pub(crate) fn span(&self, call: &'static str) -> Span {
        Span::call(call).with("headrace.bucket", self.name())
    }

    pub(crate) fn step_deadline(&self) -> Instant {
        let timeout = after(self.timeout);
        self.deadline.map_or(timeout, |deadline| deadline.min(timeout))
    }

    pub(crate) async fn step(&self) -> Result<Step<'_>> {
        Step::start(&self.client, self.step_deadline()).await
    }

    /// The settings that routing needs never change, so they are asked for once.
    pub(crate) async fn known_info(&self) -> Result<Arc<BucketInfo>> {
        match self.named.info.load_full() {
            Some(info) => Ok(info),
            None => Box::pin(self.resolve()).await,
        }
    }

    pub(crate) async fn was_replaced(&self, used: &BucketInfo, error: &Error) -> bool {
        error.kind() == Kind::NoSuchBucket && Box::pin(self.resolve()).await.is_ok_and(|info| info.id != used.id)
    }

    async fn resolve(&self) -> Result<Arc<BucketInfo>> {
        check_bucket_name(self.name())?;
        let request = || BucketName { name: self.name().into() };
        let ask = |channel| async move { CacheClient::new(channel).get_bucket(request()).await };
        let info = self.step().await?.ask_any(ask).await.map(Arc::new);
        self.named.info.store(info.as_ref().ok().cloned());
        info
    }
}

pub(crate) fn wanted(range: impl RangeBounds<u64>) -> Result<Wanted> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => u64::MAX,
    };
    let len = end
        .checked_sub(start)
        .ok_or_else(|| Error::invalid(format!("the range {start}..{end} ends before it starts")))?;
    Ok(Wanted::at(start, len))
}

/// The result of a read that brought no memory of its own.
pub(crate) fn freeze(target: Option<Scatter>) -> Bytes {
    target.and_then(|target| target.into_buffers().next()).map_or_else(Bytes::new, Buffer::freeze)
}
