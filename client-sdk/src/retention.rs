//! Deciding what stays cached: warming, pinning, unpinning and evicting. No payload passes through the client.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, future::join_all, stream};
use headrace_proto::{
    Error, Head, Kind, Partition, Result, Version,
    frame::{Operation, Reply, malformed},
    grpc::{BucketInfo, MAX_LOOKUP_KEYS, ReleaseRequest, cache_client::CacheClient},
    placement::MemberState,
};

use crate::{
    Bucket, Object,
    bucket::with_info,
    link::Body,
    node::Node,
    read::Reader,
    route::{Failure, is_passing},
};

/// Chunks of one object that are asked for at once.
const CHUNKS_PER_NODE: usize = 16;
const MAX_CHUNKS_IN_FLIGHT: usize = 512;
/// How often an object may be replaced while it is warmed.
const MAX_VERSIONS: usize = 4;

/// An object that is now wholly cached.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Warmed {
    pub head: Head,
    /// How much of it was not cached before.
    pub fetched_bytes: u64,
}

/// Some of a bucket's objects.
#[derive(Clone, Debug)]
pub enum Selection {
    Keys(Vec<String>),
    /// Every key that starts with this.
    Prefix(String),
}

/// What an unpin or an eviction changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Released {
    pub objects: u64,
    /// Of all replicas together.
    pub bytes: u64,
}

impl Bucket {
    /// Has every owner get the chunks of an object that it lacks. `None` if there is no such object.
    ///
    /// # Errors
    /// [`Kind::Full`] if the bucket keeps what it has and is full.
    pub async fn warm(&self, key: &str) -> Result<Option<Warmed>> {
        self.open_and_warm(key, false).await
    }

    /// [`Self::warm`], and keeps this version from being evicted on any replica.
    ///
    /// # Errors
    /// [`Kind::Full`] if the pin does not fit. After any error, an object that was not pinned is still not.
    pub async fn pin(&self, key: &str) -> Result<Option<Warmed>> {
        self.open_and_warm(key, true).await
    }

    async fn open_and_warm(&self, key: &str, pin: bool) -> Result<Option<Warmed>> {
        let Some(object) = self.open(key).await? else { return Ok(None) };
        object.warm(pin, |_| ()).await
    }

    /// Lets objects be evicted again. It asks every node, and never the origin.
    pub async fn unpin(&self, selection: &Selection) -> Result<Released> {
        with_info!(self, |info| self.release(selection.request(&info, false)).await)
    }

    /// Drops the cached copies of a read-through bucket's objects, pinned or not. The origin keeps its own.
    pub async fn evict(&self, selection: &Selection) -> Result<Released> {
        with_info!(self, |info| self.release(selection.request(&info, true)).await)
    }

    pub(crate) async fn release_version(
        &self,
        info: &BucketInfo,
        key: &str,
        version: Version,
        evict: bool,
    ) -> Result<Released> {
        let request = Selection::Keys(vec![key.into()]).request(info, evict);
        self.release(ReleaseRequest { version: Some(version.to_string()), ..request }).await
    }

    /// Every node that answers does its part, even if another does not.
    async fn release(&self, mut request: ReleaseRequest) -> Result<Released> {
        let (names, mut released) = (std::mem::take(&mut request.names), Released::default());
        let mut step = self.step().await?;
        loop {
            let request = ReleaseRequest { epoch: step.view.map.epoch, ..request.clone() };
            let parts: Vec<_> = step.view.nodes.iter().map(|node| self.release_at(node, &request, &names)).collect();
            let (mut failures, mut has_progressed) = (Vec::new(), false);
            for (part, failure) in join_all(parts).await {
                released = released.plus(part.objects, part.bytes);
                has_progressed |= part != Released::default();
                failures.extend(failure);
            }
            if let Some(lasting) = failures.iter().find(|failure| !is_passing(&failure.error)) {
                return Err(lasting.error.clone());
            }
            let Some(failure) = Failure::most_hopeful(failures) else { return Ok(released) };
            if has_progressed {
                step.deadline = self.step_deadline();
            }
            step.again(failure).await?;
        }
    }

    /// What one node has released, and why it has not finished.
    async fn release_at(
        &self,
        node: &Arc<Node>,
        request: &ReleaseRequest,
        mut left: &[String],
    ) -> (Released, Option<Failure>) {
        let (mut cursor, mut released) = (Vec::new(), Released::default());
        while !left.is_empty() {
            let names = left[..left.len().min(MAX_LOOKUP_KEYS)].to_vec();
            let request = ReleaseRequest { names, cursor, ..request.clone() };
            let ask = |channel| async { CacheClient::new(channel).release(request).await };
            let reply = match node.ask(self.step_deadline(), ask).await {
                Ok(reply) => reply,
                Err(error) => return (released, Some(Failure::at(node, error))),
            };
            (left, cursor) = (left.get(reply.finished as usize..).unwrap_or_default(), reply.cursor);
            released = released.plus(reply.objects, reply.bytes);
        }
        (released, None)
    }
}

impl Object {
    /// [`Bucket::warm`] or [`Bucket::pin`] for this object, or for the one that replaces it meanwhile. `progress`
    /// gets the length of each chunk that is in place.
    pub async fn warm(mut self, pin: bool, progress: impl Fn(u64) + Sync) -> Result<Option<Warmed>> {
        for _ in 0..MAX_VERSIONS {
            let (head, reader) = (self.head, self.reader());
            let outcome = reader.hold(&head, pin, &progress).await;
            if pin && !head.pinned && outcome.is_err() {
                let _ = self.bucket.release_version(&self.info, &self.key, head.version, false).await;
            }
            match outcome {
                Ok(fetched_bytes) => {
                    return Ok(Some(Warmed { head: Head { pinned: head.pinned || pin, ..head }, fetched_bytes }));
                }
                Err(Stop::Failed(error)) => return Err(error),
                Err(Stop::Gone(index)) => _ = reader.report_lost(reader.chunk(&head, index)).await,
            }
            let Some(next) = self.bucket.open(&self.key).await? else { return Ok(None) };
            self = next;
        }
        Err(Error::new(Kind::Gone, "the object keeps being replaced, or has lost a chunk; try again later"))
    }
}

impl Released {
    fn plus(self, objects: u64, bytes: u64) -> Self {
        Self { objects: self.objects + objects, bytes: self.bytes + bytes }
    }
}

impl Selection {
    fn request(&self, info: &BucketInfo, evict: bool) -> ReleaseRequest {
        let (names, prefixes) = match self {
            Self::Keys(keys) => (keys.clone(), false),
            Self::Prefix(prefix) => (vec![prefix.clone()], true),
        };
        ReleaseRequest { bucket: info.id, names, prefixes, evict, ..Default::default() }
    }
}

enum Stop {
    /// The version has lost this chunk, or is no longer current.
    Gone(u32),
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Reader<'_> {
    /// Returns how many bytes the first owners lacked. The head is pinned last, so it never promises too much.
    async fn hold(self, head: &Head, pin: bool, progress: &(impl Fn(u64) + Sync)) -> Result<u64, Stop> {
        let in_flight = (self.bucket.step().await?.view.nodes.len() * CHUNKS_PER_NODE).min(MAX_CHUNKS_IN_FLIGHT);
        let (version, stop) = (head.version, &std::sync::OnceLock::<Result<u32>>::new());
        let hold = |index| async move {
            let operation = Operation::Hold { version, index, pin };
            let len = head.chunk_len(index) as u64;
            match self.tell_owners(self.chunk(head, index).partition(), usize::MAX, operation).await {
                Ok(Some(changes)) => {
                    progress(len);
                    return if changes.first() == Some(&true) { len } else { 0 };
                }
                Ok(None) => drop(stop.set(Ok(index))),
                Err(error) => drop(stop.set(Err(error))),
            }
            0
        };
        // Those under way are awaited after a failure, or one could pin its chunk after the pins were undone.
        let indexes = stream::iter(0..head.chunk_count()).take_while(|_| std::future::ready(stop.get().is_none()));
        let fetched_bytes =
            indexes.map(hold).buffer_unordered(in_flight).fold(0, |sum, len| async move { sum + len }).await;
        if let Some(stop) = stop.get() {
            return Err(Stop::Gone(stop.clone()?));
        }
        if pin {
            let (partition, owners) =
                (self.chunk(head, 0).partition(), if self.info.policy().is_ordered() { 1 } else { usize::MAX });
            let changes = self.tell_owners(partition, owners, Operation::Pin { version }).await?;
            changes.filter(|changes| changes.contains(&true)).ok_or(Stop::Gone(0))?;
        }
        Ok(fetched_bytes)
    }

    /// Sends a request to the first `count` owners in turn, so that the later ones can copy from the first. Returns
    /// the change that each reports, or `None` if one misses.
    async fn tell_owners(self, partition: Partition, count: usize, operation: Operation) -> Result<Option<Vec<bool>>> {
        let mut step = self.bucket.step().await?;
        loop {
            let (view, deadline) = (&step.view, step.deadline);
            let request = &view.request(self.info.bucket_id(), self.key, operation.clone());
            let owners = view.map.owners(partition).iter().take(count).enumerate();
            // A replica that is away copies what it missed when it returns.
            let present =
                owners.filter(|(rank, owner)| *rank == 0 || view.map.member(owner.member).state != MemberState::Absent);
            let nodes: Vec<_> = present.map(|(_, owner)| view.node(owner.member).clone()).collect();
            let replies = stream::iter(nodes).then(|node| async move {
                match node.call(request.clone(), &mut Body::None, deadline).await.map(|answer| answer.reply) {
                    Ok(Reply::Written { changed }) => Ok(Some(changed)),
                    Ok(Reply::Miss) => Ok(None),
                    Ok(_) => Err(malformed("it does not answer a write").into()),
                    Err(error) => Err(Failure::at(&node, error)),
                }
            });
            match replies.try_collect::<Vec<_>>().await {
                Ok(changes) => return Ok(changes.into_iter().collect()),
                Err(failure) => step.again(failure).await?,
            }
        }
    }
}
