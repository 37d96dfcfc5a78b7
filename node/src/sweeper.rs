//! Keeps heads and chunks on different nodes in step: a head must not outlive its chunks, and chunks that no head
//! names must not hold on to space.
//!
//! Marking a chunk dead only puts it first in line for eviction, so a wrong guess here loses nothing by itself.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use headrace_proto::{BucketId, CHUNKS_PER_STRIPE, ChunkId, Head, Result, unix_ms};
use headrace_store::{ChunkState, LocalChunk, OwnedChunkId, Store};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::node::{Node, blocking};

const PAGE_CHUNKS: usize = 4096;
/// Scanning takes at most one part in this many of the time.
const REST_FACTOR: u32 = 300;
const CALLS_IN_FLIGHT: usize = 16;
/// Versions beyond this many are left for the next sweep to find.
const MAX_RETIRING: usize = 4096;
/// Lost chunks that wait for an absent node's word. Beyond this many, the next get drops the head.
const MAX_UNSETTLED: usize = 32_768;
const REPORT_PAUSE: Duration = Duration::from_secs(2);

/// Versions that have been replaced or deleted, and whose later stripes lie on other nodes.
pub struct Retired(mpsc::Sender<Version>);

pub struct Version {
    bucket: BucketId,
    key: String,
    head: Head,
}

impl Retired {
    pub fn channel() -> (Self, mpsc::Receiver<Version>) {
        let (sender, receiver) = mpsc::channel(MAX_RETIRING);
        (Self(sender), receiver)
    }

    /// Whether replacing `head` leaves chunks on nodes that do not see the change.
    pub fn concerns(head: &Head) -> bool {
        head.chunk_count() > CHUNKS_PER_STRIPE
    }

    pub fn add(&self, bucket: BucketId, key: String, head: Head) {
        let _ = self.0.try_send(Version { bucket, key, head });
    }
}

/// Runs for as long as the node does. A put that sends this node nothing for `patience` is taken to have died.
pub async fn run(node: Arc<Node>, retired: mpsc::Receiver<Version>, patience: Duration) {
    let (unsettled, to_repeat) = mpsc::channel(MAX_UNSETTLED);
    tokio::join!(
        report_losses(&node, unsettled),
        repeat_reports(&node, to_repeat),
        retire(&node, retired),
        sweep_now_and_then(&node, patience)
    );
}

async fn report_losses(node: &Node, unsettled: mpsc::Sender<OwnedChunkId>) {
    let losses = ReceiverStream::new(node.store.lost_chunks().expect("only the sweeper takes them"));
    let report = async |chunk: OwnedChunkId| {
        if !report_loss(node, &chunk).await {
            let _ = unsettled.try_send(chunk);
        }
    };
    losses.for_each_concurrent(CALLS_IN_FLIGHT, report).await;
}

/// Apart from the first tries, so that an absent node does not hold up the reports that do not concern it.
async fn repeat_reports(node: &Node, unsettled: mpsc::Receiver<OwnedChunkId>) {
    let repeat = async |chunk: OwnedChunkId| {
        while !report_loss(node, &chunk).await {
            tokio::time::sleep(REPORT_PAUSE).await;
        }
    };
    ReceiverStream::new(unsettled).for_each_concurrent(CALLS_IN_FLIGHT, repeat).await;
}

/// Returns whether that settled it.
async fn report_loss(node: &Node, chunk: &OwnedChunkId) -> bool {
    let bucket = node.cluster.catalog().bucket(chunk.bucket).ok().filter(|bucket| bucket.origin.is_none()).cloned();
    let Some(bucket) = bucket else { return true };
    node.peers.report_lost(&bucket, chunk.id()).await
}

async fn retire(node: &Node, mut retired: mpsc::Receiver<Version>) {
    while let Some(Version { bucket, key, head }) = retired.recv().await {
        let chunk = |index| ChunkId { bucket, key: &key, version: head.version, index };
        let later = stream::iter(CHUNKS_PER_STRIPE..head.chunk_count());
        later.for_each_concurrent(CALLS_IN_FLIGHT, |index| node.peers.retire(chunk(index))).await;
    }
}

async fn sweep_now_and_then(node: &Node, patience: Duration) {
    let mut scans = Scans::default();
    loop {
        tokio::time::sleep((patience / 4).max(std::mem::take(&mut scans.took) * REST_FACTOR)).await;
        if let Err(error) = sweep(node, patience, &mut scans).await {
            tracing::debug!(%error, "a sweep ended early");
        }
    }
}

/// Times a sweep's reads of the index. Waiting for an absent node or an origin costs nothing, and earns no rest.
#[derive(Default)]
pub struct Scans {
    took: Duration,
}

impl Scans {
    pub async fn run<T: Send + 'static>(
        &mut self,
        store: &Store,
        scan: impl FnOnce(&Store) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let started = Instant::now();
        let result = blocking(store, scan).await;
        self.took += started.elapsed();
        result
    }
}

async fn sweep(node: &Node, patience: Duration, scans: &mut Scans) -> Result<()> {
    scans.run(&node.store, Store::drop_expired_heads).await?;
    node.sweep_read_through(patience, scans).await?;
    let (mut after, mut headless) = (None, Vec::<LocalChunk>::new());
    loop {
        let page = scans.run(&node.store, move |store| store.chunks(|_| true, after.as_ref(), PAGE_CHUNKS)).await?;
        headless.extend(page.chunks.into_iter().filter(|chunk| !chunk.has_head));
        let mut versions: Vec<_> = headless.chunk_by(|one, other| one.id.version == other.id.version).collect();
        // The last version may go on in the next page.
        let unfinished = versions.pop_if(|_| page.next.is_some()).map_or(0, <[_]>::len);
        judge(node, &versions, patience).await?;
        headless.drain(..headless.len() - unfinished);
        after = page.next;
        if after.is_none() {
            return Ok(());
        }
    }
}

/// Asks the heads' owners which of these versions, each given by its chunks here, are current.
async fn judge(node: &Node, versions: &[&[LocalChunk]], patience: Duration) -> Result<()> {
    let mut by_bucket: HashMap<_, Vec<_>> = HashMap::new();
    versions.iter().for_each(|&chunks| by_bucket.entry(chunks[0].id.bucket).or_default().push(chunks));
    for (id, versions) in by_bucket {
        // Looking up a read-through key would cost a call to its origin.
        let bucket = node.cluster.catalog().bucket(id).ok().filter(|bucket| bucket.origin.is_none()).cloned();
        let Some(bucket) = bucket else { continue };
        let keys: Vec<_> = versions.iter().map(|chunks| chunks[0].id.key.as_str()).collect();
        for (chunks, head) in versions.iter().zip(node.peers.heads(&bucket, &keys).await) {
            let quiet =
                chunks.iter().all(|chunk| unix_ms().saturating_sub(chunk.written_ms) > patience.as_millis() as u64);
            let state = match head {
                Ok(Some(head)) if head.version == chunks[0].id.version => {
                    if head.pinned {
                        ChunkState::Pinned
                    } else {
                        ChunkState::Live
                    }
                }
                Ok(_) if quiet => ChunkState::Dead,
                _ => continue,
            };
            let wrong = chunks.iter().filter(|chunk| (chunk.state == ChunkState::Dead) != (state == ChunkState::Dead));
            futures::future::try_join_all(wrong.map(|chunk| node.store.set_chunk_state(chunk.id.id(), state))).await?;
        }
    }
    Ok(())
}
