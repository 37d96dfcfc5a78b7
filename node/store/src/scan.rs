//! Reading the index in key order. All of this blocks.

use futures::executor::block_on;
use headrace_proto::{BucketId, Head, Partition, Result, unix_ms};
use serde::{Deserialize, Serialize};

use crate::index::db::{self, Row, Step};
use crate::{ChunkState, OwnedChunkId, Store};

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
    /// 0 for never, or if this node has not been told.
    pub expires_ms: u64,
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
        self.shared().index.scan_rows(&db::head_key(bucket, prefix), &from, |_, Row { id, entry, .. }| {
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
        self.shared().index.scan_rows(&[db::HEAD], &from, |_, Row { id, entry, .. }| {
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
        let mut chunks = Vec::new();
        let takes = |Row { id, entry, .. }: Row| {
            let is_wanted = entry.place.is_some() && wanted(id.partition());
            let head = || index.table.get(index.tagger.key(id.bucket, id.key));
            chunks.extend(is_wanted.then(|| LocalChunk {
                id: id.into(),
                len: entry.chunk_len(),
                written_ms: entry.head.written_ms,
                expires_ms: entry.head.expires_ms,
                state: entry.state,
                has_head: head().is_some_and(|entry| entry.head.version == id.version),
            }));
            is_wanted
        };
        let next = self.page(|kind| vec![kind], after, limit, takes)?;
        Ok(ChunkPage { chunks, next })
    }

    /// The next heads and chunks, expired ones too, of the keys that start with `prefix`, and where to go on.
    pub fn holdings(
        &self,
        bucket: BucketId,
        prefix: &str,
        after: Option<&Position>,
        limit: usize,
    ) -> Result<(Vec<Holding>, Option<Position>)> {
        let mut found = Vec::new();
        let rows = |kind| [&db::bucket_prefix(kind, bucket), prefix.as_bytes()].concat();
        let next = self.page(rows, after, limit, |Row { id, is_head, entry }| {
            // A chunk's row goes on with its version, which may look like the rest of the prefix.
            let is_wanted = id.key.starts_with(prefix);
            found.extend(is_wanted.then(|| Holding {
                id: id.into(),
                head: is_head.then_some(entry.head),
                len: entry.place.map_or(0, |_| entry.chunk_len()),
                written_ms: entry.head.written_ms,
                state: entry.state,
            }));
            is_wanted
        })?;
        Ok((found, next))
    }

    /// Visits the chunks and then the heads under `prefix` of each kind, until `takes` has accepted `limit` of them.
    /// Returns where to go on.
    fn page(
        &self,
        prefix: impl Fn(u8) -> Vec<u8>,
        after: Option<&Position>,
        limit: usize,
        mut takes: impl FnMut(Row) -> bool,
    ) -> Result<Option<Position>> {
        let from = after.map(|position| db::successor(&position.0)).unwrap_or_default();
        let (mut taken, mut next) = (0, None);
        // In this order, because a first chunk moves from its own row to its head's.
        for kind in [db::CHUNK, db::HEAD] {
            self.shared().index.scan_rows(&prefix(kind), &from, |key, row| {
                taken += usize::from(takes(row));
                next = (taken >= limit).then(|| Position(key.to_vec()));
                if next.is_some() { Step::Stop } else { Step::Next }
            })?;
            if next.is_some() {
                break;
            }
        }
        Ok(next)
    }
}
