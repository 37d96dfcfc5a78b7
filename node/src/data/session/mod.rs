//! One client's requests, whatever the transport. The transport only pulls payload into the memory that
//! [`Session::reserve`] gives it, and pushes the blocks that [`Session::serve`] returns.

mod clock;
mod reads;
mod seat;

use std::{
    cell::Cell,
    pin::{Pin, pin},
    sync::Arc,
    time::{Duration, Instant},
};

use headrace::telemetry;
use headrace_fabric::Buffer;
use headrace_proto::{
    CHUNK_BYTES, ChunkId, Error, Head, Kind, MAX_CHUNKS, Partition, Result, Version, check_key, check_size,
    checksum::sums_len,
    frame::{Delivery, Operation, Reply, Request, Sums},
    grpc::{BucketInfo, Right},
    unix_ms,
};
use headrace_store::{Blocks, Change, ChunkState, Incoming, Retention};
use tokio::sync::Semaphore;

use self::clock::Clock;
pub use self::seat::{LINGER, Permit, STALL, Seat, Window};
use crate::{
    access::Caller,
    node::Node,
    objects::Allowed,
    telemetry::counts::{self, Found, OPERATIONS, TRANSPORTS, Transport},
};

/// The most payload that one session holds, and it never holds more than a quarter of the transfer pool.
const MAX_SHARE_BYTES: usize = 32 << 20;

pub struct Session {
    node: Arc<Node>,
    caller: Caller,
    transport: Transport,
    share: Arc<Semaphore>,
    /// For reads that wait for an origin, so that a slow one holds up no hit.
    miss_share: Arc<Semaphore>,
    /// Where the last read was found, so that a client of the drives does not pay for two looks at each key.
    was_from_memory: Cell<bool>,
    pub clock: Clock,
}

/// A request, and when its client stops waiting.
pub struct Job {
    pub request: Request,
    arrived: Instant,
    deadline: Instant,
    /// The client's own memory, for the drive to read into.
    pub target: Cell<Option<Buffer>>,
}

/// The memory for a write's payload, which the transport puts in `incoming.buffer[incoming.payload]`.
pub struct Upload {
    pub incoming: Incoming,
    pub sums: Sums,
    _share: Permit,
}

pub enum Served {
    Reply(Reply),
    /// The transport delivers these, and answers `Reply::Found`.
    Blocks {
        head: Option<Head>,
        blocks: Blocks,
        share: Permit,
    },
}

impl Served {
    fn found(&self) -> Found {
        match self {
            Self::Reply(reply) => Found { is_hit: !matches!(reply, Reply::Miss), sent: None },
            Self::Blocks { blocks, .. } => {
                Found { is_hit: true, sent: Some((blocks.tier, blocks.placed + blocks.data.len())) }
            }
        }
    }
}

impl Job {
    pub fn new(request: Request) -> Self {
        let arrived = Instant::now();
        Self {
            arrived,
            deadline: arrived + Duration::from_millis(request.timeout_ms.into()),
            request,
            target: Cell::new(None),
        }
    }

    fn chunk(&self, version: Version, index: u32) -> ChunkId<'_> {
        ChunkId { bucket: self.request.bucket, key: &self.request.key, version, index }
    }

    /// Gives up on an origin just before the client does, so that the error names the cause.
    async fn within_deadline<T>(&self, bucket: &BucketInfo, work: impl Future<Output = Result<T>>) -> Result<T> {
        if !bucket.policy().has_origin() {
            return work.await;
        }
        let left = self.deadline.saturating_duration_since(Instant::now());
        tokio::select! {
            biased;
            result = work => result,
            () = headrace_ring::sleep(left - left / 16) => Err(crate::origin::too_slow()),
        }
    }

    /// Under overload, this keeps the node from working for clients that have left.
    fn check_deadline(&self) -> Result<()> {
        if Instant::now() > self.deadline {
            return Err(Error::new(Kind::TimedOut, "the request waited past its deadline"));
        }
        Ok(())
    }
}

impl Session {
    pub fn new(node: Arc<Node>, caller: Caller, transport: Transport) -> Self {
        let share = (node.store.transfer_pool().capacity_bytes() / 4).clamp(CHUNK_BYTES, MAX_SHARE_BYTES);
        let [share, miss_share] = [share; 2].map(|bytes| Arc::new(Semaphore::new(bytes)));
        Self { node, caller, transport, share, miss_share, was_from_memory: false.into(), clock: Clock::default() }
    }

    /// A client can keep a view of the pages that it is lent, whatever they hold later. So only the node's own token
    /// gets any: it may read everything, and ends only with this process.
    pub fn may_borrow(&self) -> bool {
        self.caller == Caller::Root
    }

    /// Fails the requests that still wait, once no reply can reach the client.
    pub fn abandon(&self) {
        self.clock.stop();
        self.share.close();
        self.miss_share.close();
    }

    /// Checks a write of `len` bytes, and takes all the memory that it needs.
    pub async fn reserve(&self, job: &Job, sums: Sums, len: usize) -> Result<Upload> {
        // A write that is refused here is never served.
        let count = |error: &Error| counts::request(&self.counted(job, 0), Err(error.kind()));
        self.in_time(job, pin!(self.take_memory(job, sums, len)), Kind::TimedOut).await.inspect_err(count)
    }

    async fn take_memory(&self, job: &Job, sums: Sums, len: usize) -> Result<Upload> {
        let chunk = match job.request.operation {
            Operation::Write { version, index } if index < MAX_CHUNKS => job.chunk(version, index),
            Operation::Put { version, size, .. } if size == len as u64 => job.chunk(version, 0),
            _ => return Err(Error::invalid("the request does not go with its payload")),
        };
        if len > CHUNK_BYTES || sums.len() != sums_len(len) {
            return Err(Error::invalid("the payload is longer than a chunk, or does not go with its checksums"));
        }
        self.allow(job).await?;
        self.node.cluster.check_route(chunk.partition(), job.request.epoch)?;
        let share = self.take_share(job, len).await?;
        Ok(Upload { incoming: self.node.store.reserve(chunk, len).await?, sums, _share: share })
    }

    /// Carries out a request. `room` is the most payload that the client can take.
    pub async fn serve(&self, job: Job, upload: Option<Upload>, room: usize) -> Result<Served> {
        let counted = self.counted(&job, upload.as_ref().map_or(0, |upload| upload.incoming.payload.len()));
        let span = telemetry::Span::serve(|| format!("serve {}", OPERATIONS[counted.operation]), job.request.trace)
            .with("headrace.transport", TRANSPORTS[self.transport as usize]);
        let kind = if job.request.operation.writes_head() { Kind::Unconfirmed } else { Kind::TimedOut };
        let served = self.in_time(&job, pin!(span.run(pin!(self.carry_out(&job, upload, room)))), kind).await;
        counts::request(&counted, served.as_ref().map(Served::found).map_err(Error::kind));
        served
    }

    /// A request that waited on for a drive or a replica would keep its part of the window and the share, until the
    /// client could ask for nothing else. What the store has begun goes on, even a read into the client's pages.
    async fn in_time<T>(&self, job: &Job, work: Pin<&mut impl Future<Output = Result<T>>>, kind: Kind) -> Result<T> {
        tokio::select! {
            biased;
            result = work => result,
            () = self.clock.until(|now| now > job.deadline) => {
                Err(Error::new(kind, "the request waited for a drive, a replica or memory until its deadline"))
            }
        }
    }

    fn counted(&self, Job { request, arrived, .. }: &Job, received_bytes: usize) -> counts::Request {
        let (operation, bucket) = (counts::classify(&request.operation), request.bucket);
        counts::Request { operation, transport: self.transport, bucket, arrived: *arrived, received_bytes }
    }

    async fn carry_out(&self, job: &Job, upload: Option<Upload>, room: usize) -> Result<Served> {
        let bucket = self.allow(job).await?;
        let (node, store, epoch) = (&self.node, &self.node.store, job.request.epoch);
        let miss = || node.check_miss(&bucket, epoch).map(|()| Served::Reply(Reply::Miss));
        let changed = match job.request.operation.clone() {
            Operation::Get { range, whole } => return self.get(job, &bucket, range, whole, room).await,
            Operation::Read { version, index, blocks } => {
                return self.read(job, &bucket, None, job.chunk(version, index), blocks).await?.map_or_else(miss, Ok);
            }
            Operation::Probe { version, index, damaged } => {
                if damaged {
                    let _share = self.take_share(job, CHUNK_BYTES).await?;
                    Box::pin(store.check(job.chunk(version, index))).await?;
                }
                let found = Served::Reply(Reply::Found { head: None, delivery: Delivery::None });
                return if store.has_chunk(job.chunk(version, index)) { Ok(found) } else { miss() };
            }
            Operation::Write { version, index } => {
                let upload = upload.ok_or_else(|| Error::invalid("a write needs payload"))?;
                Box::pin(self.write(job.chunk(version, index), upload, false)).await?;
                node.cluster.check_route(job.chunk(version, index).partition(), job.request.epoch)?;
                true
            }
            Operation::Put { version, size, checksum, ttl_ms, if_absent } => {
                check_size(size)?;
                let written_ms = unix_ms();
                let expires_ms = ttl_ms.or(bucket.ttl_ms).map_or(0, |ttl_ms| written_ms.saturating_add(ttl_ms));
                let head = Head { version, size, checksum, written_ms, expires_ms, pinned: false };
                // Boxed, so that gets do not carry this state around.
                Box::pin(self.put(job, &bucket, head, if_absent || bucket.policy().keeps_first_put(), upload)).await?
            }
            Operation::Delete => Box::pin(self.delete(job, &bucket)).await?,
            Operation::Retire { version, index } => {
                Box::pin(store.set_chunk_state(job.chunk(version, index), ChunkState::Dead)).await?
            }
            Operation::Expire { version, index, expires_ms } => {
                Box::pin(store.retain_chunk(job.chunk(version, index), Retention { is_pinned: false, expires_ms }))
                    .await?
            }
            Operation::Keep { version, index } => {
                let is_here = Box::pin(store.keep_chunk(job.chunk(version, index))).await?;
                if !is_here {
                    node.check_miss(&bucket, epoch)?;
                }
                is_here
            }
            Operation::Lost { version, index } => {
                Box::pin(node.drop_head_if_lost(&bucket, job.chunk(version, index).into())).await?
            }
            Operation::Hold { version, index, pin } => {
                let hold = node.hold(&bucket, job.chunk(version, index), pin);
                let held = Box::pin(job.within_deadline(&bucket, hold)).await?;
                // An owner that the client's map lacks may have copied the chunk before it was pinned.
                node.cluster.check_route(job.chunk(version, index).partition(), epoch)?;
                let Some(lacked) = held else { return miss() };
                lacked
            }
            Operation::Pin { version } => {
                let is_pinned = Box::pin(node.pin_head(&bucket, &job.request.key, version)).await?;
                node.cluster.check_route(job.chunk(version, 0).partition(), epoch)?;
                is_pinned
            }
        };
        Ok(Served::Reply(Reply::Written { changed }))
    }

    async fn allow(&self, Job { request, .. }: &Job) -> Result<Allowed> {
        check_key(&request.key)?;
        let right = match request.operation {
            Operation::Get { .. }
            | Operation::Read { .. }
            | Operation::Probe { .. }
            | Operation::Lost { .. }
            | Operation::Hold { pin: false, .. } => Right::Read,
            Operation::Write { .. }
            | Operation::Put { .. }
            | Operation::Delete
            | Operation::Retire { .. }
            | Operation::Expire { .. }
            | Operation::Keep { .. }
            | Operation::Hold { pin: true, .. }
            | Operation::Pin { .. } => Right::Write,
        };
        let bucket = self.node.allow(&self.caller, request.bucket, right).await?;
        if request.operation.writes_head() || matches!(request.operation, Operation::Write { .. }) {
            bucket.check_writable()?;
        }
        Ok(bucket)
    }

    async fn put(
        &self,
        job: &Job,
        bucket: &BucketInfo,
        head: Head,
        if_absent: bool,
        upload: Option<Upload>,
    ) -> Result<bool> {
        let (node, key) = (&self.node, &job.request.key);
        let partition = Partition::of_key(job.request.bucket, key);
        node.cluster.check_route(partition, job.request.epoch)?;
        // This also refuses a key that the node does not serve, before its chunk takes any space.
        if let Some(present) = node.head(bucket, key).await?
            && if_absent
        {
            // An unordered head may be sent twice.
            return Ok(present.version == head.version);
        }
        if let Some(upload) = upload {
            self.write(job.chunk(head.version, 0), upload, true).await?;
            node.cluster.check_route(partition, job.request.epoch)?;
        }
        job.check_deadline()?;
        let change = if if_absent { Change::PutIfAbsent(head) } else { Change::Put(head) };
        let is_stored = node.write_head(bucket, key.clone(), change).await?;
        if !is_stored {
            // Another put has won meanwhile. Its client frees only the chunks that it has sent apart from the head.
            node.store.retire_if_headless(job.chunk(head.version, 0)).await?;
        } else if !bucket.policy().is_ordered() {
            node.cluster.check_route(partition, job.request.epoch)?;
        }
        Ok(is_stored)
    }

    async fn delete(&self, job: &Job, bucket: &BucketInfo) -> Result<bool> {
        job.check_deadline()?;
        // An unordered head may have been copied to a node that the client's map lacks, even while it is deleted here.
        let check =
            || if bucket.policy().is_ordered() { Ok(()) } else { self.node.check_miss(bucket, job.request.epoch) };
        check()?;
        let existed = self.node.write_head(bucket, job.request.key.clone(), Change::Delete).await?;
        check().map(|()| existed)
    }

    async fn write(&self, chunk: ChunkId<'_>, upload: Upload, head_follows: bool) -> Result<()> {
        telemetry::Span::step("store write")
            .run(pin!(self.node.store.write(chunk, &upload.sums, upload.incoming, head_follows)))
            .await
    }

    async fn take_share(&self, job: &Job, len: usize) -> Result<Permit> {
        take_share(&self.share, job, len).await
    }
}

async fn take_share(shares: &Arc<Semaphore>, job: &Job, len: usize) -> Result<Permit> {
    if let Ok(share) = shares.clone().try_acquire_many_owned(len as u32) {
        return Ok(share);
    }
    let share = shares.clone().acquire_many_owned(len as u32).await;
    let share = share.map_err(|_| Error::unavailable("the session has ended"))?;
    job.check_deadline().map(|()| share)
}
