//! What a simulated node holds apart from ordered heads, and how it keeps to the limits that its engine gives it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use headrace_proto::{BucketId, Error, Head, Kind, Partition, Result, placement::Map};

use super::{
    machine::{Machine, partition_of},
    objects::{BUCKETS, CHUNK_BYTES, Chunk, bucket_of},
};
use crate::{Limit, Usage, check_client_map, check_route, oldest_route, quota_weight};

#[derive(Clone, Copy)]
pub struct Held {
    pub is_pinned: bool,
    pub expires_ms: u64,
    /// When it came to this node.
    pub arrived: u64,
}

#[derive(Default)]
pub struct Holdings {
    pub chunks: BTreeMap<Chunk, Held>,
    /// Those that are not ordered.
    pub heads: BTreeMap<usize, Head>,
}

/// A bucket's quota in one process.
#[derive(Clone, Copy, Default)]
pub struct Quota {
    pub limit: Option<Limit>,
    pub copied_bytes: u64,
    pub is_wanted: bool,
}

impl Holdings {
    pub fn of_partition(&self, partition: Partition) -> Self {
        let chunks = self.chunks.iter().filter(|(chunk, _)| chunk.partition() == partition);
        let heads = self.heads.iter().filter(|(key, _)| partition_of(**key) == partition);
        Self {
            chunks: chunks.map(|(id, held)| (*id, *held)).collect(),
            heads: heads.map(|(key, head)| (*key, *head)).collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty() && self.heads.is_empty()
    }

    fn chunks_of(&self, bucket: usize) -> impl Iterator<Item = (&Chunk, &Held)> {
        self.chunks.iter().filter(move |(chunk, _)| bucket_of(chunk.key) == bucket)
    }

    fn level_bytes(&self, bucket: usize, quota: &Quota) -> i64 {
        self.chunks_of(bucket).count() as i64 * CHUNK_BYTES as i64 - quota.copied_bytes as i64
    }

    pub fn usage(&self, quotas: &[Quota], quota_bytes: u64, map: &Map, me: Option<u16>) -> Vec<Usage> {
        let usage = |(bucket, quota): (usize, &Quota)| {
            let weights = self.chunks_of(bucket).map(|(chunk, _)| quota_weight(map, me, chunk.partition()));
            Usage {
                bucket: BucketId(bucket as u64),
                quota_bytes,
                keeps: BUCKETS[bucket].keeps,
                counted_bytes: (weights.sum::<f64>() * CHUNK_BYTES as f64) as u64,
                level_bytes: self.level_bytes(bucket, quota),
                wanted_bytes: if quota.is_wanted { CHUNK_BYTES } else { 0 },
            }
        };
        quotas.iter().enumerate().map(usage).collect()
    }

    /// Evicts the oldest, if the limit says so, until `bytes` more fit. `Ok(false)` if they must wait for the next.
    pub fn make_room(&mut self, bucket: usize, quota: &Quota, bytes: u64) -> Result<bool> {
        let Some(limit) = quota.limit else { return Ok(false) };
        while self.level_bytes(bucket, quota) + bytes as i64 > limit.level_bytes {
            if !limit.is_final {
                return Ok(false);
            }
            let unpinned = self.chunks_of(bucket).filter(|(_, held)| !held.is_pinned && !BUCKETS[bucket].keeps);
            let oldest = unpinned.min_by_key(|(_, held)| held.arrived).map(|(chunk, _)| *chunk);
            self.chunks.remove(&oldest.ok_or_else(|| Error::new(Kind::Full, "the quota is full"))?);
        }
        Ok(true)
    }
}

/// These are for a machine whose process runs. `now` is the true time.
impl Machine {
    pub fn map(&self) -> &Arc<Map> {
        self.process.as_ref().expect("it runs").engine.map()
    }

    pub fn index_in(&self, map: &Map) -> Option<u16> {
        map.index_of_incarnation(self.member.id, self.member.incarnation)
    }

    fn is_confirmed(&self, now: Duration) -> bool {
        self.process.as_ref().is_some_and(|process| self.clock(now) < process.engine.serve_until())
    }

    pub fn check_miss(&self, now: Duration, client: &Map) -> Result<()> {
        check_client_map(client.epoch, self.map().epoch, self.is_confirmed(now))
    }

    pub fn check_write(&self, now: Duration, client: &Map, partition: Partition) -> Result<()> {
        let oldest = oldest_route(self.map(), self.index_in(self.map()), partition);
        check_route(client.epoch, oldest, self.is_confirmed(now))
    }
}
