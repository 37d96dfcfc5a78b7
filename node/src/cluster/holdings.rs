//! What moves between nodes outside the engine: chunks, and the heads of buckets that need no fence. Both are valid
//! wherever they are found, so one node lists what it holds and another fetches what it lacks.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, future::join_all, stream};
use headrace_cluster::{HeadKey, Mark};
use headrace_proto::{CHUNKS_PER_STRIPE, Error, Head, Kind, NodeId, Partition, Policy, Result};
use headrace_store::{Change, ChunkState, HeadWrite, LocalChunk, OwnedChunkId, Position, Retention};
use serde::{Deserialize, Serialize};

use super::membership::Membership;
use crate::node::{Node, blocking};

const PAGE_CHUNKS: usize = 1024;
const CHUNKS_IN_FLIGHT: usize = 64;
pub const RETRY_PAUSE: Duration = Duration::from_millis(500);
const FULL_PAUSE: Duration = Duration::from_secs(10);

/// Where a listing goes on. Heads come last, so that none arrives before its chunks.
#[derive(Clone, Serialize, Deserialize)]
pub enum Cursor {
    Chunks(Option<Position>),
    Heads(Option<HeadKey>),
    /// An empty page, which shows that the source still had the partitions when the others had been fetched.
    End,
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
    retention: Retention,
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
                let chunks = alive.map(|LocalChunk { id, len, state, expires_ms, .. }| Chunk {
                    id,
                    len: len as u32,
                    retention: Retention { is_pinned: state == ChunkState::Pinned, expires_ms },
                });
                let next = match page.next {
                    Some(at) => Cursor::Chunks(Some(at)),
                    None if self.catalogs.current().buckets().all(|bucket| bucket.policy().is_ordered()) => Cursor::End,
                    None => Cursor::Heads(None),
                };
                Ok((page_of(chunks.collect(), Vec::new()), Some(next)))
            }
            Cursor::Heads(after) => {
                let mut page = self.page_of_heads(wanted, after).await?;
                page.heads.retain(|(_, key, _)| self.catalogs.is_unordered(key.bucket));
                Ok((page_of(Vec::new(), page.heads), Some(page.next.map_or(Cursor::End, |at| Cursor::Heads(Some(at))))))
            }
            Cursor::End => Ok((page_of(Vec::new(), Vec::new()), None)),
        }
    }
}

/// Stores those of `source`'s holdings that this node lacks, with their pins and expiry. It fails rather than leave one
/// behind, so the source keeps them.
pub async fn take(node: &Node, source: NodeId, Holdings { catalog_revision, chunks, heads }: Holdings) -> Result<()> {
    let membership = node.cluster.membership()?;
    let catalog = node.cluster.catalog_with(|catalog| catalog.revision >= catalog_revision).await?.clone();
    if catalog.revision < catalog_revision {
        return Err(Error::unavailable("it does not have the newest buckets yet"));
    }
    let is_forced = membership.view.borrow().marks.values().any(|mark| *mark == Mark::ForcedDrain);
    let take_chunk = |(chunk, policy): (Chunk, Policy)| async move {
        // An origin can send it again.
        let may_be_left = is_forced || (policy.has_origin() && !chunk.retention.is_pinned);
        match take_chunk(node, membership, source, chunk, policy).await {
            Err(error) if error.kind() == Kind::Full && may_be_left => Ok(()),
            taken => unless_bucket_is_gone(taken),
        }
    };
    let with_policy = |chunk: Chunk| catalog.bucket(chunk.id.bucket).ok().map(|bucket| (chunk, bucket.policy()));
    let chunks: Vec<_> = chunks.into_iter().filter_map(with_policy).collect();
    stream::iter(chunks).map(take_chunk).buffer_unordered(CHUNKS_IN_FLIGHT).try_collect::<()>().await?;

    let written =
        heads.into_iter().filter(|(_, key, _)| membership.catalogs.is_unordered(key.bucket)).map(|(_, key, head)| {
            // It may have been pinned while this node was away.
            let lacks_pin = |own: Head| own.version == head.version && head.pinned && !own.pinned;
            let change = match node.store.last_synced_head(key.bucket, &key.key).is_some_and(lacks_pin) {
                true => Change::Put(head),
                false => Change::PutIfAbsent(head),
            };
            node.store.write_head(HeadWrite { bucket: key.bucket, key: key.key.to_string(), change, sync: false })
        });
    join_all(written).await.into_iter().try_for_each(|result| unless_bucket_is_gone(result.map(drop)))
}

async fn take_chunk(node: &Node, membership: &Membership, source: NodeId, chunk: Chunk, policy: Policy) -> Result<()> {
    let Chunk { id, len, retention } = chunk;
    if !node.store.has_chunk(id.id()) {
        if !membership.throttle.pass(len, fetch(node, source, id.clone())).await? {
            return Ok(());
        }
        // The source may not have heard that it was replaced. Such a head is here before its chunks, if it is current.
        if policy.is_ordered() && id.index < CHUNKS_PER_STRIPE {
            node.store.retire_if_headless(id.id()).await?;
        }
    }
    let has_retention = retention.is_pinned || retention.expires_ms != 0;
    if has_retention && !node.store.retain_chunk(id.id(), retention).await? && retention.is_pinned {
        return Err(Error::unavailable("a chunk was evicted before it could be pinned"));
    }
    Ok(())
}

/// Returns whether the source still had it.
async fn fetch(node: &Node, source: NodeId, id: OwnedChunkId) -> Result<bool> {
    let Some((bytes, sums)) = node.peers.read_chunk(source, id.id()).await? else { return Ok(false) };
    let store = node.store.clone();
    node.workers.run(move || async move { store.write_moved(id.id(), &sums, &bytes).await }).await.map(|()| true)
}

fn unless_bucket_is_gone(result: Result<()>) -> Result<()> {
    result.or_else(|error| if error.kind() == Kind::NoSuchBucket { Ok(()) } else { Err(error) })
}

pub fn report(error: &Error, action: &str, node: NodeId) {
    match error.kind() {
        Kind::Moved | Kind::Unavailable => tracing::debug!(%node, %error, "cannot {action} another node yet"),
        _ => tracing::warn!(%node, %error, "cannot {action} another node; trying again"),
    }
}

/// How long to wait before a failed move is tried again, which reads the source's index.
pub fn pause_after(error: &Error) -> Duration {
    if error.kind() == Kind::Full { FULL_PAUSE } else { RETRY_PAUSE }
}
