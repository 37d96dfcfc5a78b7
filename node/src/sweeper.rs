//! Keeps heads and chunks on different nodes in step: a head must not outlive its chunks, and chunks that no head
//! names must not hold on to space.
//!
//! Marking a chunk dead only puts it first in line for eviction, so a wrong guess here loses nothing by itself.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, future::try_join_all, stream};
use headrace_proto::{BucketId, CHUNKS_PER_STRIPE, ChunkId, Head, Partition, Result, frame::Operation, unix_ms};
use headrace_store::{ChunkState, LocalChunk, OwnedChunkId, Retention, Store};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::node::{Node, blocking};

const PAGE_CHUNKS: usize = 4096;
/// Scanning takes at most one part in this many of the time.
const REST_FACTOR: u32 = 300;
const CALLS_IN_FLIGHT: usize = 16;
/// News beyond this much is left for the next sweep to find.
const MAX_NEWS: usize = 4096;
/// Lost chunks that wait for an absent node's word. Beyond this many, the next get drops the head.
const MAX_UNSETTLED: usize = 32_768;
const REPORT_PAUSE: Duration = Duration::from_secs(2);

/// Changes of heads whose later stripes lie on other nodes, which do not see them.
pub struct HeadNews(mpsc::Sender<Item>);

pub type Item = (BucketId, String, News);

#[derive(Clone, Copy)]
pub enum News {
    /// Or deleted.
    Replaced(Head),
    Expires(Head),
}

impl News {
    fn head(&self) -> &Head {
        let (Self::Replaced(head) | Self::Expires(head)) = self;
        head
    }

    pub fn concerns_others(&self) -> bool {
        self.head().chunk_count() > CHUNKS_PER_STRIPE
    }
}

impl HeadNews {
    pub fn channel() -> (Self, mpsc::Receiver<Item>) {
        let (sender, receiver) = mpsc::channel(MAX_NEWS);
        (Self(sender), receiver)
    }

    pub fn add(&self, bucket: BucketId, key: String, news: News) {
        let _ = self.0.try_send((bucket, key, news));
    }
}

/// Runs for as long as the node does. A put that sends this node nothing for `patience` is taken to have died.
pub async fn run(node: Arc<Node>, news: mpsc::Receiver<Item>, patience: Duration) {
    let (unsettled, to_repeat) = mpsc::channel(MAX_UNSETTLED);
    tokio::join!(
        report_losses(&node, unsettled),
        repeat_reports(&node, to_repeat),
        spread_news(&node, news),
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
    let bucket =
        node.cluster.catalog().bucket(chunk.bucket).ok().filter(|bucket| !bucket.policy().has_origin()).cloned();
    let Some(bucket) = bucket else { return true };
    node.peers.report_lost(&bucket, chunk.id()).await
}

async fn spread_news(node: &Node, mut queue: mpsc::Receiver<Item>) {
    while let Some((bucket, key, news)) = queue.recv().await {
        let Head { version, expires_ms, .. } = *news.head();
        let tell = |index| {
            let operation = match news {
                News::Replaced(_) => Operation::Retire { version, index },
                News::Expires(_) => Operation::Expire { version, index, expires_ms },
            };
            node.peers.tell_owners(ChunkId { bucket, key: &key, version, index }, operation)
        };
        stream::iter(CHUNKS_PER_STRIPE..news.head().chunk_count()).for_each_concurrent(CALLS_IN_FLIGHT, tell).await;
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
    let before_ms = unix_ms().saturating_sub(patience.as_millis() as u64);
    sweep_chunks(node, Arc::new(move |_| Some(before_ms)), scans).await
}

/// Marks the chunks that no head names, in each partition for which `before_ms` gives a time, if they are older.
pub async fn sweep_chunks_from_before(
    node: &Node,
    before_ms: impl Fn(Partition) -> Option<u64> + Send + Sync + 'static,
) -> Result<()> {
    sweep_chunks(node, Arc::new(before_ms), &mut Scans::default()).await
}

type Before = Arc<dyn Fn(Partition) -> Option<u64> + Send + Sync>;

async fn sweep_chunks(node: &Node, before_ms: Before, scans: &mut Scans) -> Result<()> {
    let (mut after, mut headless) = (None, Vec::<LocalChunk>::new());
    loop {
        let times = before_ms.clone();
        let scan = move |store: &Store| store.chunks(|at| times(at).is_some(), after.as_ref(), PAGE_CHUNKS);
        let page = scans.run(&node.store, scan).await?;
        headless.extend(page.chunks.into_iter().filter(|chunk| !chunk.has_head));
        let mut versions: Vec<_> = headless.chunk_by(|one, other| one.id.version == other.id.version).collect();
        // The last version may go on in the next page.
        let unfinished = versions.pop_if(|_| page.next.is_some()).map_or(0, <[_]>::len);
        judge(node, &versions, &before_ms).await?;
        headless.drain(..headless.len() - unfinished);
        after = page.next;
        if after.is_none() {
            return Ok(());
        }
    }
}

/// Asks the heads' owners which of these versions, each given by its chunks here, are current.
async fn judge(node: &Node, versions: &[&[LocalChunk]], before_ms: &Before) -> Result<()> {
    let mut by_bucket: HashMap<_, Vec<_>> = HashMap::new();
    versions.iter().for_each(|&chunks| by_bucket.entry(chunks[0].id.bucket).or_default().push(chunks));
    for (id, versions) in by_bucket {
        // Looking up a read-through key would cost a call to its origin.
        let bucket = node.cluster.catalog().bucket(id).ok().filter(|bucket| !bucket.policy().has_origin()).cloned();
        let Some(bucket) = bucket else { continue };
        let keys: Vec<_> = versions.iter().map(|chunks| chunks[0].id.key.as_str()).collect();
        for (chunks, head) in versions.iter().zip(node.peers.heads(&bucket, &keys).await) {
            let is_old = |chunk: &LocalChunk| Some(chunk.written_ms) < before_ms(chunk.id.id().partition());
            match head {
                Ok(Some(head)) if head.version == chunks[0].id.version => {
                    try_join_all(chunks.iter().map(|chunk| follow_head(&node.store, chunk, &head))).await?;
                }
                Ok(_) if chunks.iter().all(is_old) => {
                    let alive = chunks.iter().filter(|chunk| chunk.state != ChunkState::Dead);
                    try_join_all(alive.map(|chunk| node.store.set_chunk_state(chunk.id.id(), ChunkState::Dead)))
                        .await?;
                }
                _ => {}
            }
        }
    }
    Ok(())
}

/// Revives a chunk of a current version, and gives it its head's expiry.
async fn follow_head(store: &Store, chunk: &LocalChunk, head: &Head) -> Result<()> {
    let was_dead = chunk.state == ChunkState::Dead;
    if was_dead {
        store.set_chunk_state(chunk.id.id(), ChunkState::Live).await?;
    }
    if was_dead || chunk.expires_ms != head.expires_ms {
        // A live chunk may be unpinned already, just before its head is.
        let retention = Retention { is_pinned: was_dead && head.pinned, expires_ms: head.expires_ms };
        store.retain_chunk(chunk.id.id(), retention).await?;
    }
    Ok(())
}
