//! What moves between nodes outside the engine: chunks, and the heads of buckets that need no fence. Both are valid
//! wherever they are found, so one node lists what it holds and another fetches what it lacks.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, future::join_all, stream};
use headrace_cluster::HeadKey;
use headrace_proto::{Error, Head, Kind, NodeId, Partition, Result};
use headrace_store::{Change, ChunkState, HeadWrite, OwnedChunkId, Position};
use serde::{Deserialize, Serialize};

use super::membership::Membership;
use crate::node::{Node, blocking};

const PAGE_CHUNKS: usize = 1024;
const CHUNKS_IN_FLIGHT: usize = 64;
pub const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// Where a listing goes on. Heads come last, so that none arrives before its chunks.
#[derive(Clone, Serialize, Deserialize)]
pub enum Cursor {
    Chunks(Option<Position>),
    Heads(Option<HeadKey>),
}

impl Cursor {
    pub const START: Self = Self::Chunks(None);
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Holdings {
    /// Of the sender's catalog. Only one as new tells a bucket that was removed from one that is not known yet.
    catalog_revision: u64,
    pub chunks: Vec<Chunk>,
    pub heads: Vec<(Partition, HeadKey, Head)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Chunk {
    pub id: OwnedChunkId,
    len: u32,
    is_pinned: bool,
}

impl Holdings {
    pub fn partitions(&self) -> impl Iterator<Item = Partition> + '_ {
        self.chunks
            .iter()
            .map(|chunk| chunk.id.id().partition())
            .chain(self.heads.iter().map(|(partition, ..)| *partition))
    }

    pub fn retain(&mut self, keep: impl Fn(Partition) -> bool) {
        self.chunks.retain(|chunk| keep(chunk.id.id().partition()));
        self.heads.retain(|(partition, ..)| keep(*partition));
    }
}

impl Membership {
    /// One page of what this node holds of the `wanted` partitions, and where the next one starts.
    pub async fn holdings(
        &self,
        wanted: impl Fn(Partition) -> bool + Send + 'static,
        cursor: Cursor,
    ) -> Result<(Holdings, Option<Cursor>)> {
        let page_of = |chunks, heads| Holdings { catalog_revision: self.catalogs.current().revision, chunks, heads };
        match cursor {
            Cursor::Chunks(after) => {
                let page =
                    blocking(&self.store, move |store| store.chunks(wanted, after.as_ref(), PAGE_CHUNKS)).await?;
                let alive = page.chunks.into_iter().filter(|chunk| chunk.state != ChunkState::Dead);
                let chunks =
                    alive.map(|it| Chunk { id: it.id, len: it.len as u32, is_pinned: it.state == ChunkState::Pinned });
                let has_unordered = || self.catalogs.current().buckets().any(|bucket| !bucket.is_ordered());
                let next = page
                    .next
                    .map(|at| Cursor::Chunks(Some(at)))
                    .or_else(|| has_unordered().then_some(Cursor::Heads(None)));
                Ok((page_of(chunks.collect(), Vec::new()), next))
            }
            Cursor::Heads(after) => {
                let mut page = self.page_of_heads(wanted, after).await?;
                page.heads.retain(|(_, key, _)| self.catalogs.is_unordered(key.bucket));
                Ok((page_of(Vec::new(), page.heads), page.next.map(|at| Cursor::Heads(Some(at)))))
            }
        }
    }
}

/// Stores those of `source`'s holdings that this node lacks.
pub async fn take(node: &Node, source: NodeId, Holdings { catalog_revision, chunks, heads }: Holdings) -> Result<()> {
    let membership = node.cluster.membership()?;
    let catalog = node.cluster.catalog_with(|catalog| catalog.revision >= catalog_revision).await?.clone();
    if catalog.revision < catalog_revision {
        return Err(Error::unavailable("it does not have the newest buckets yet"));
    }
    let exists = |bucket| catalog.bucket(bucket).is_ok();

    let (held, lacking): (Vec<_>, Vec<_>) = chunks
        .into_iter()
        .filter(|chunk| exists(chunk.id.bucket))
        .partition(|chunk| node.store.has_chunk(chunk.id.id()));
    // They may have been pinned while this node was away.
    let pins =
        held.iter().filter(|it| it.is_pinned).map(|it| node.store.set_chunk_state(it.id.id(), ChunkState::Pinned));
    join_all(pins).await.into_iter().try_for_each(|result| excuse(result.map(drop)))?;
    let fetch =
        |chunk: Chunk| async move { excuse(membership.throttle.pass(chunk.len, fetch(node, source, chunk)).await) };
    stream::iter(lacking).map(fetch).buffer_unordered(CHUNKS_IN_FLIGHT).try_collect::<()>().await?;

    let written =
        heads.into_iter().filter(|(_, key, _)| membership.catalogs.is_unordered(key.bucket)).map(|(_, key, head)| {
            let change = Change::PutIfAbsent(head);
            node.store.write_head(HeadWrite { bucket: key.bucket, key: key.key.to_string(), change, sync: false })
        });
    join_all(written).await.into_iter().try_for_each(|result| excuse(result.map(drop)))
}

async fn fetch(node: &Node, source: NodeId, Chunk { id, is_pinned, .. }: Chunk) -> Result<()> {
    let Some((bytes, sums)) = node.peers.read_chunk(source, id.id()).await? else { return Ok(()) };
    let store = node.store.clone();
    let write = move || async move {
        store.write_copy(id.id(), &sums, &bytes).await?;
        if is_pinned {
            store.set_chunk_state(id.id(), ChunkState::Pinned).await?;
        }
        Ok(())
    };
    node.workers.run(write).await
}

/// What has no room here, or no bucket any more, is left behind as eviction would leave it.
fn excuse(result: Result<()>) -> Result<()> {
    result.or_else(|error| if matches!(error.kind(), Kind::Full | Kind::NoSuchBucket) { Ok(()) } else { Err(error) })
}

pub fn report(error: &Error, action: &str, node: NodeId) {
    match error.kind() {
        Kind::Moved | Kind::Unavailable => tracing::debug!(%node, %error, "cannot {action} another node yet"),
        _ => tracing::warn!(%node, %error, "cannot {action} another node; trying again"),
    }
}
