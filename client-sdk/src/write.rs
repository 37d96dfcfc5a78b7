//! A put: every copy of every chunk, then the head, which makes it atomic. And a delete, which is only a head.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, future::join_all, stream};
use headrace_proto::{
    CHUNK_BYTES, ChunkId, Error, Kind, Partition, Result, Version, check_key, check_size,
    checksum::ObjectChecksum,
    frame::{Operation, Reply, malformed},
    grpc::BucketInfo,
    placement::Map,
};
use tokio::{sync::OwnedSemaphorePermit, time::Instant};

use crate::{
    Bucket, Source,
    leftovers::{self, Leftovers},
    link::Body,
    lookup::lookup,
    node::Node,
    route::{Failure, Locator, Step, is_passing},
    source::HostBytes,
};

/// How many chunks one put has in flight, which bounds the memory of a streaming put.
pub(crate) const CHUNKS_IN_FLIGHT: usize = 16;
/// A put that took longer checks that its first chunks have not been evicted meanwhile.
const RECHECK_AFTER: Duration = Duration::from_secs(60);
/// So does one that fills more than one part in this many of the room for its bucket.
const RECHECK_FROM_PART: u64 = 64;

/// How a put behaves.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct PutOptions {
    /// Leave an existing object alone. Always so in an immutable bucket.
    pub if_absent: bool,
    /// How long the object lives, in place of the bucket's setting.
    pub ttl: Option<Duration>,
}

impl PutOptions {
    #[must_use]
    pub fn if_absent(self, if_absent: bool) -> Self {
        Self { if_absent, ..self }
    }

    #[must_use]
    pub fn ttl(self, ttl: impl Into<Option<Duration>>) -> Self {
        Self { ttl: ttl.into(), ..self }
    }
}

/// One version of one key, being written.
pub(crate) struct Put {
    pub bucket: Bucket,
    pub info: Arc<BucketInfo>,
    pub key: String,
    pub version: Version,
    options: PutOptions,
    started: Instant,
    first_epoch: u64,
    has_used_stand_ins: AtomicBool,
    pub leftovers: Leftovers,
}

/// The chunks of a put so far.
#[derive(Default)]
pub(crate) struct Contents {
    checksum: ObjectChecksum,
    pub size: u64,
}

/// A chunk with its sums, ready to send.
#[derive(Clone)]
pub(crate) struct Chunk {
    index: u32,
    bytes: HostBytes,
    sums: Bytes,
}

impl Put {
    pub async fn start(bucket: &Bucket, info: &Arc<BucketInfo>, key: &str, options: PutOptions) -> Result<Self> {
        check_key(key)?;
        info.check_writable()?;
        if options.ttl.is_some_and(|ttl| ttl < Duration::from_millis(1)) {
            return Err(Error::invalid("the time to live must be at least 1 ms; leave it out to keep the object"));
        }
        Ok(Self {
            bucket: bucket.clone(),
            info: info.clone(),
            key: key.into(),
            version: Version::random(),
            options: options.if_absent(options.if_absent || info.policy().keeps_first_put()),
            started: Instant::now(),
            first_epoch: bucket.step().await?.view.map.epoch,
            has_used_stand_ins: false.into(),
            leftovers: Leftovers::default(),
        })
    }

    /// Writes an object that is all in memory. Returns whether it was stored.
    pub async fn write_all(&self, bytes: Source) -> Result<bool> {
        let stored = self.try_write_all(bytes).await;
        if leftovers::is_refusal(&stored) {
            Box::pin(self.give_up()).await;
        }
        stored
    }

    async fn try_write_all(&self, mut bytes: Source) -> Result<bool> {
        let mut contents = Contents::default();
        if bytes.is_empty() {
            return self.commit(&contents, None).await;
        }
        if bytes.len() <= CHUNK_BYTES {
            let (bytes, _share) = self.on_host(bytes, 0).await?;
            let only = self.sum(&mut contents, bytes);
            return self.commit(&contents, Some(only)).await;
        }
        Box::pin(async {
            if self.is_needless().await? {
                return Ok(false);
            }
            self.check_room(bytes.len() as u64).await?;
            let failure = &std::sync::OnceLock::new();
            let pieces = std::iter::from_fn(|| {
                (!bytes.is_empty() && failure.get().is_none()).then(|| bytes.split_to(CHUNK_BYTES))
            });
            let chunks = stream::iter(pieces.zip(0..))
                .then(|(piece, index)| self.on_host(piece, index))
                .map_ok(|(bytes, share)| (self.sum(&mut contents, bytes), share));
            // Every write is awaited, even after a failure, because each may be reading the caller's memory.
            let write = |chunk: Result<(Chunk, _)>| async move {
                let written = match chunk {
                    Ok((chunk, _share)) => self.write_chunk(chunk).await,
                    Err(error) => Err(error),
                };
                drop(written.map_err(|error| failure.set(error)));
            };
            chunks.for_each_concurrent(CHUNKS_IN_FLIGHT, write).await;
            match failure.get() {
                Some(error) => Err(error.clone()),
                None => self.commit(&contents, None).await,
            }
        })
        .await
    }

    /// Whether the key is known to be taken already, which spares sending a large object.
    pub async fn is_needless(&self) -> Result<bool> {
        if !self.options.if_absent {
            return Ok(false);
        }
        Ok(lookup(&self.bucket, &self.info, &[&self.key]).await.remove(0)?.is_some())
    }

    /// Refuses an object that could only evict everything else, and then its own first chunks.
    pub async fn check_room(&self, size: u64) -> Result<()> {
        check_size(size)?;
        let map = &self.bucket.step().await?.view.map;
        // The quota may have been raised since it was remembered.
        if size <= room_bytes(map, &self.info) || size <= room_bytes(map, &self.bucket.info().await?) {
            return Ok(());
        }
        let room = room_bytes(map, &self.info);
        let message = format!(
            "the object is larger than the {room} bytes that its bucket can hold; raise the quota or the nodes' capacity"
        );
        Err(Error::new(Kind::Full, message))
    }

    /// [`Source::on_host`] for bytes of the chunk with this index.
    pub async fn on_host(&self, bytes: Source, index: u32) -> Result<(HostBytes, Option<OwnedSemaphorePermit>)> {
        bytes.on_host(&self.bucket, || self.chunk_id(index).partition()).await
    }

    /// Adds the next chunk to `contents`.
    pub fn sum(&self, contents: &mut Contents, bytes: HostBytes) -> Chunk {
        let index = (contents.size / CHUNK_BYTES as u64) as u32;
        contents.size += bytes.len() as u64;
        let sums = contents.checksum.add_chunk(self.chunk_id(index), bytes.slices()).into();
        Chunk { index, bytes, sums }
    }

    pub async fn write_chunk(&self, chunk: Chunk) -> Result<()> {
        let mut step = self.bucket.step().await?;
        while let Err(failure) = self.write_copies(&step, &chunk, 0).await {
            step.again(failure).await?;
        }
        Ok(())
    }

    /// Writes the head. An object's `only` chunk travels with it, and any others must have been written.
    pub async fn commit(&self, contents: &Contents, only: Option<Chunk>) -> Result<bool> {
        let operation = Operation::Put {
            version: self.version,
            size: contents.size,
            checksum: contents.checksum.value(),
            ttl_ms: self.options.ttl.map(|ttl| ttl.as_millis().try_into().unwrap_or(u64::MAX)),
            if_absent: self.options.if_absent,
        };
        let mut step = self.bucket.step().await?;
        loop {
            if only.is_none() && self.may_have_lost_chunks(&step.view.map, contents.size) {
                let count = contents.size.div_ceil(CHUNK_BYTES as u64) as u32;
                let checks = stream::iter(0..count).map(|index| self.check_chunk(index, contents.size));
                Box::pin(checks.buffer_unordered(CHUNKS_IN_FLIGHT).try_collect::<()>()).await?;
            }
            let outcome = match self.info.policy().is_ordered() {
                true => self.commit_ordered(&step, &operation, only.as_ref()).await,
                false => self.commit_unordered(&step, &operation, only.as_ref()).await,
            };
            match outcome {
                Ok(stored) => return Ok(stored),
                Err(failure) => step.again(failure).await?,
            }
        }
    }

    fn may_have_lost_chunks(&self, map: &Map, size: u64) -> bool {
        let may_have_moved = map.epoch != self.first_epoch || self.has_used_stand_ins.load(Relaxed);
        may_have_moved || self.started.elapsed() > RECHECK_AFTER || self.is_large(map, size)
    }

    fn is_large(&self, map: &Map, size: u64) -> bool {
        size > room_bytes(map, &self.info) / RECHECK_FROM_PART
    }

    async fn commit_ordered(
        &self,
        step: &Step<'_>,
        operation: &Operation,
        only: Option<&Chunk>,
    ) -> Result<bool, Failure> {
        let mut owners = step.view.owners(self.chunk_id(0).partition());
        let first = owners.next().ok_or_else(Failure::no_owner)?;
        if let Some(chunk) = only.filter(|_| owners.len() > 0) {
            Box::pin(self.write_copies(step, chunk, 1)).await?;
        }
        self.send_head(step, first, operation, only).await
    }

    /// Immutable heads need no order, so each copy is sent like a chunk, and may be sent twice.
    async fn commit_unordered(
        &self,
        step: &Step<'_>,
        operation: &Operation,
        only: Option<&Chunk>,
    ) -> Result<bool, Failure> {
        let partition = self.chunk_id(0).partition();
        let wanted = step.view.owners(partition).len();
        let (mut copies, mut last_failure) = (0, None);
        for member in step.view.map.head_takers(self.info.policy(), partition) {
            match self.send_head(step, step.view.node(member), operation, only).await {
                Ok(false) if copies == 0 => return Ok(false),
                Ok(_) => copies += 1,
                Err(failure) if failure.is_moved() => return Err(failure),
                Err(failure) if is_passing(&failure.error) || failure.error.kind() == Kind::Unconfirmed => {
                    last_failure = Some(failure);
                }
                Err(failure) => return Err(failure),
            }
            if copies == wanted {
                break;
            }
        }
        if copies > 0 { Ok(true) } else { Err(last_failure.unwrap_or_else(Failure::no_owner)) }
    }

    /// Sends a chunk to its owners after the first `skipped`, and to a stand-in for each that cannot be reached.
    async fn write_copies(&self, step: &Step<'_>, chunk: &Chunk, skipped: usize) -> Result<(), Failure> {
        let partition = self.chunk_id(chunk.index).partition();
        let write =
            |node| self.send(step, node, Operation::Write { version: self.version, index: chunk.index }, Some(chunk));
        let (map, owners) = (&step.view.map, step.view.owners(partition));
        self.leftovers.note_chunk(chunk.index);
        let failures: Vec<_> =
            join_all(owners.skip(skipped).map(write)).await.into_iter().filter_map(Result::err).collect();
        if let Some(lasting) = failures.iter().find(|failure| failure.error.kind() != Kind::Unavailable) {
            return Err(lasting.clone());
        }
        let mut copies = map.owners(partition).len() - failures.len();
        let needed = map.copies_needed(self.info.policy(), partition, copies);
        if !failures.is_empty() {
            self.has_used_stand_ins.store(true, Relaxed);
            for member in map.stand_ins(partition) {
                if copies < map.copies_wanted(partition) && write(step.view.node(member)).await.is_ok() {
                    copies += 1;
                }
            }
        }
        if copies >= needed { Ok(()) } else { Err(Failure::most_hopeful(failures).unwrap_or_else(Failure::no_owner)) }
    }

    /// Fails if a chunk that was written is no longer where readers will look. Nodes that took this put for dead keep
    /// their copies again.
    async fn check_chunk(&self, index: u32, object_bytes: u64) -> Result<()> {
        let partition = self.chunk_id(index).partition();
        let mut step = self.bucket.step().await?;
        loop {
            let map = &step.view.map;
            let (mut locator, mut copies) = (Locator::chunk(map, self.info.policy(), partition), 0);
            while copies < map.owners(partition).len()
                && let Some(member) = locator.next(map)
            {
                let keep = Operation::Keep { version: self.version, index };
                match self.send(&step, step.view.node(member), keep, None).await {
                    Ok(true) => copies += 1,
                    Ok(false) => locator.missed(),
                    Err(failure) => locator.failed(failure),
                }
            }
            match locator.verdict(map).into_result() {
                _ if copies > 0 => return Ok(()),
                Ok(()) if self.is_large(map, object_bytes) => {
                    let message = "part of the object was evicted to make room while it was written; \
                                   raise the quota, or add capacity";
                    return Err(Error::new(Kind::Full, message));
                }
                Ok(()) => {
                    return Err(Error::unavailable(
                        "part of the object was evicted or moved while it was written; put it again, or add capacity",
                    ));
                }
                Err(failure) => step.again(failure).await?,
            }
        }
    }

    async fn send_head(
        &self,
        step: &Step<'_>,
        node: &Arc<Node>,
        operation: &Operation,
        only: Option<&Chunk>,
    ) -> Result<bool, Failure> {
        self.leftovers.note_head();
        let outcome = self.send(step, node, operation.clone(), only).await;
        let has_done_nothing = match &outcome {
            Ok(stored) => !stored,
            // A node checks the map again after it has written an unordered head.
            Err(failure) if is_passing(&failure.error) => self.info.policy().is_ordered(),
            Err(failure) => failure.error.kind() == Kind::Full,
        };
        if has_done_nothing {
            self.leftovers.note_refused_head();
        }
        outcome
    }

    async fn send(
        &self,
        step: &Step<'_>,
        node: &Arc<Node>,
        operation: Operation,
        chunk: Option<&Chunk>,
    ) -> Result<bool, Failure> {
        let body = chunk.cloned().map_or(Body::None, |Chunk { bytes, sums, .. }| Body::Source { bytes, sums });
        write_at(step, node, &self.info, &self.key, operation, body).await
    }

    fn chunk_id(&self, index: u32) -> ChunkId<'_> {
        ChunkId { bucket: self.info.bucket_id(), key: &self.key, version: self.version, index }
    }
}

/// The most that a bucket could hold if it were the only one.
fn room_bytes(map: &Map, bucket: &BucketInfo) -> u64 {
    let capacity: u64 = map.members.iter().map(|member| member.capacity_bytes).sum();
    let copies = map.members.len().min(map.replicas.into()).max(1) as u64;
    (capacity / copies).min(bucket.quota_bytes.unwrap_or(u64::MAX))
}

/// Returns whether the key existed.
pub(crate) async fn delete(bucket: &Bucket, info: &BucketInfo, key: &str) -> Result<bool> {
    check_key(key)?;
    let (mut step, mut existed) = (bucket.step().await?, false);
    loop {
        let holders = step.view.map.head_holders(info.policy(), Partition::of_key(info.bucket_id(), key));
        let nodes: Vec<_> = holders.into_iter().map(|member| step.view.node(member)).collect();
        let deletes = nodes.into_iter().map(|node| write_at(&step, node, info, key, Operation::Delete, Body::None));
        let outcomes = join_all(deletes).await;
        existed |= outcomes.iter().any(|outcome| matches!(outcome, Ok(true)));
        let mut failures = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
        // Where several nodes hold the head it cannot go stale, so one that is away may keep it.
        let has_no_answer = outcomes.iter().all(Result::is_err);
        match failures.find(|failure| has_no_answer || failure.is_moved()) {
            Some(failure) => step.again(failure.clone()).await?,
            None => return Ok(existed),
        }
    }
}

/// Returns whether the write changed anything.
async fn write_at(
    step: &Step<'_>,
    node: &Arc<Node>,
    info: &BucketInfo,
    key: &str,
    operation: Operation,
    mut body: Body,
) -> Result<bool, Failure> {
    let answer = node.call(step.view.request(info.bucket_id(), key, operation), &mut body, step.deadline).await;
    match answer.map_err(|error| Failure::at(node, error))?.reply {
        Reply::Written { changed } => Ok(changed),
        _ => Err(malformed("it does not answer a write").into()),
    }
}
