//! Going through the index in key order. All of this blocks.

use futures::executor::block_on;
use headrace_proto::{BucketId, Head, Partition, Result, unix_ms};
use serde::{Deserialize, Serialize};

use crate::index::Batch;
use crate::index::db::{self, Row, Step};
use crate::{ChunkState, OwnedChunkId, Store};

/// Rows are removed so many at a time, so that other index writes get in between.
const ROUND_ROWS: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Listed {
    Object {
        key: String,
        head: Head,
    },
    /// Stands for all the keys that start with it. It ends in the delimiter.
    Prefix(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredHead {
    pub bucket: BucketId,
    pub key: String,
    pub head: Head,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalChunk {
    pub id: OwnedChunkId,
    pub len: usize,
    pub written_ms: u64,
    pub state: ChunkState,
    /// Whether this node's head for the key has this version.
    pub has_head: bool,
}

#[derive(Clone, Debug)]
pub struct ChunkPage {
    pub chunks: Vec<LocalChunk>,
    /// Where the next page starts; `None` after the last.
    pub next: Option<Position>,
}

/// A head, a chunk, or a head with its first chunk.
#[derive(Clone, Debug)]
pub struct Holding {
    pub id: OwnedChunkId,
    pub head: Option<Head>,
    /// 0 without a chunk.
    pub len: usize,
    pub written_ms: u64,
    pub state: ChunkState,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position(pub Vec<u8>);

impl Store {
    /// Up to `limit` keys and common prefixes under `prefix` that sort after `start_after`, from the partitions that
    /// `keep` accepts. An empty `start_after` or `delimiter` is none.
    pub fn list(
        &self,
        bucket: BucketId,
        prefix: &str,
        start_after: &str,
        delimiter: &str,
        limit: usize,
        keep: impl Fn(Partition) -> bool,
    ) -> Result<Vec<Listed>> {
        let (mut listed, now_ms) = (Vec::new(), unix_ms());
        let from = db::successor(&db::head_key(bucket, start_after));
        self.scan_rows(&db::head_key(bucket, prefix), &from, |_, Row { id, entry, .. }| {
            if listed.len() == limit {
                return Step::Stop;
            }
            if entry.head.is_expired(now_ms) || !keep(id.partition()) {
                return Step::Next;
            }
            let Some(at) = id.key[prefix.len()..].find(delimiter).filter(|_| !delimiter.is_empty()) else {
                listed.push(Listed::Object { key: id.key.into(), head: entry.head });
                return Step::Next;
            };
            let common = &id.key[..prefix.len() + at + delimiter.len()];
            listed.extend((common > start_after).then(|| Listed::Prefix(common.into())));
            // No text contains this byte.
            Step::Seek([&db::head_key(bucket, common)[..], &[0xff]].concat())
        })?;
        Ok(listed)
    }

    /// The next heads of the `wanted` partitions; fewer than `limit` only at the end. Paging through them reads all
    /// heads once, however many partitions are wanted.
    pub fn partition_heads(
        &self,
        wanted: impl Fn(Partition) -> bool,
        after: Option<(BucketId, &str)>,
        limit: usize,
    ) -> Result<Vec<StoredHead>> {
        let (mut heads, now_ms) = (Vec::new(), unix_ms());
        let from = after.map(|(bucket, key)| db::successor(&db::head_key(bucket, key))).unwrap_or_default();
        self.scan_rows(&[db::HEAD], &from, |_, Row { id, entry, .. }| {
            if heads.len() < limit && wanted(id.partition()) && !entry.head.is_expired(now_ms) {
                heads.push(StoredHead { bucket: id.bucket, key: id.key.into(), head: entry.head });
            }
            if heads.len() < limit { Step::Next } else { Step::Stop }
        })?;
        Ok(heads)
    }

    /// The next chunks of the `wanted` partitions. A live chunk that is here throughout is on at least one page.
    pub fn chunks(
        &self,
        wanted: impl Fn(Partition) -> bool,
        after: Option<&Position>,
        limit: usize,
    ) -> Result<ChunkPage> {
        let index = &self.shared().index;
        if after.is_none() {
            // First chunks that wait for their heads have no row yet.
            block_on(index.apply(|batch| batch.adopt_staged(|_| true)))?;
        }
        let mut page = ChunkPage { chunks: Vec::new(), next: None };
        let from = after.map(|position| db::successor(&position.0)).unwrap_or_default();
        // In this order, because a first chunk moves from its own row to its head's.
        for kind in [db::CHUNK, db::HEAD] {
            self.scan_rows(&[kind], &from, |key, Row { id, entry, .. }| {
                if entry.place.is_none() || !wanted(id.partition()) {
                    return Step::Next;
                }
                let head = index.table.get(index.tagger.key(id.bucket, id.key));
                page.chunks.push(LocalChunk {
                    id: id.into(),
                    len: entry.chunk_len(),
                    written_ms: entry.head.written_ms,
                    state: entry.state,
                    has_head: head.is_some_and(|entry| entry.head.version == id.version),
                });
                page.next = (page.chunks.len() >= limit).then(|| Position(key.to_vec()));
                if page.next.is_some() { Step::Stop } else { Step::Next }
            })?;
            if page.next.is_some() {
                break;
            }
        }
        Ok(page)
    }

    /// The next heads and chunks, expired ones too, of the keys that start with `prefix`, and where to go on.
    pub fn holdings(
        &self,
        bucket: BucketId,
        prefix: &str,
        after: Option<&Position>,
        limit: usize,
    ) -> Result<(Vec<Holding>, Option<Position>)> {
        let (mut found, mut next) = (Vec::new(), None);
        let from = after.map(|position| db::successor(&position.0)).unwrap_or_default();
        for kind in [db::CHUNK, db::HEAD] {
            let rows = [&db::bucket_prefix(kind, bucket), prefix.as_bytes()].concat();
            self.scan_rows(&rows, &from, |key, Row { id, is_head, entry }| {
                // A chunk's row goes on with its version, which may look like the rest of the prefix.
                found.extend(id.key.starts_with(prefix).then(|| Holding {
                    id: id.into(),
                    head: is_head.then_some(entry.head),
                    len: entry.place.map_or(0, |_| entry.chunk_len()),
                    written_ms: entry.head.written_ms,
                    state: entry.state,
                }));
                next = (found.len() >= limit).then(|| Position(key.to_vec()));
                if next.is_some() { Step::Stop } else { Step::Next }
            })?;
            if next.is_some() {
                break;
            }
        }
        Ok((found, next))
    }

    /// Drops the heads of the `dropped` partitions, except in buckets that `keep` accepts, and syncs. Their chunks
    /// stay. Covers every head write called before it; the caller holds back later ones for these partitions.
    pub fn drop_partition_heads(
        &self,
        dropped: impl Fn(Partition) -> bool,
        keep: impl Fn(BucketId) -> bool,
    ) -> Result<()> {
        let is_dropped = |row: &Row| !keep(row.id.bucket) && dropped(row.id.partition());
        self.change_rows(&[db::HEAD], is_dropped, |batch, id| batch.detach_head(id.bucket, &id.key))
    }

    /// Frees the entries and pins of expired objects. Eviction does that too, but never meets a head without a chunk.
    pub fn drop_expired_heads(&self) -> Result<()> {
        let is_expired = |row: &Row| row.entry.head.is_expired(unix_ms());
        self.change_rows(&[db::HEAD], is_expired, |batch, id| {
            batch.remove_head_if(id.bucket, &id.key, |head| head.is_expired(unix_ms()));
        })
    }

    /// Frees all that the bucket has here, and refuses its writes from now on. If the node stops meanwhile,
    /// [`usage`](Self::usage) still shows the bucket after the restart.
    pub fn remove_bucket(&self, bucket: BucketId) -> Result<()> {
        let shared = self.shared();
        block_on(shared.index.apply(move |batch| batch.close_bucket(bucket)))?;
        self.change_rows(
            &db::bucket_prefix(db::HEAD, bucket),
            |_| true,
            |batch, id| {
                batch.remove_head_if(id.bucket, &id.key, |_| true);
            },
        )?;
        self.change_rows(&db::bucket_prefix(db::CHUNK, bucket), |_| true, |batch, id| _ = batch.remove_chunk(id.id()))?;
        shared.space.remove_bucket(bucket, || shared.index.check())
    }

    fn scan_rows(&self, prefix: &[u8], from: &[u8], mut visit: impl FnMut(&[u8], Row) -> Step) -> Result<()> {
        self.shared().index.scan(prefix, from, |key, value| Ok(visit(key, Row::decode(key, value)?)))
    }

    /// Applies `change` to the rows under `prefix` that `picks` accepts, then syncs.
    fn change_rows(
        &self,
        prefix: &[u8],
        picks: impl Fn(&Row) -> bool,
        change: fn(&mut Batch, &OwnedChunkId),
    ) -> Result<()> {
        let index = &self.shared().index;
        // Lets the writes that are still queued reach RocksDB, where the scan sees them.
        block_on(index.apply(|_| ()))?;
        let mut from = Some(Vec::new());
        while let Some(start) = from.take() {
            let mut ids = Vec::new();
            self.scan_rows(prefix, &start, |key, row| {
                ids.extend(picks(&row).then(|| OwnedChunkId::from(row.id)));
                from = (ids.len() == ROUND_ROWS).then(|| db::successor(key));
                if from.is_some() { Step::Stop } else { Step::Next }
            })?;
            block_on(index.apply(move |batch| ids.iter().for_each(|id| change(batch, id))))?;
        }
        block_on(index.apply(|batch| batch.require_sync()))
    }
}
