//! Fetching the chunks that a sequential reader will ask for next.
//!
//! A node sees only the reads of its own stripes, and in any order. So it keeps nothing per reader: a read from the
//! start of a chunk counts as sequential if the node's chunks before it are here or on their way.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use headrace_proto::{CHUNK_BYTES, ChunkId, Version, grpc::BucketInfo};
use parking_lot::RwLock;

use crate::node::Node;

/// The shortest run that counts. A node fetches as far ahead as the run is long, so it wastes no more than was read.
const MIN_RUN: usize = 2;
const MAX_CHUNKS_AHEAD: usize = 16;
/// What is fetched ahead takes at most one part in this many of a node's room, or it could be evicted unread.
const ROOM_PARTS: u64 = 16;
const MAX_SIZES: usize = 4096;

/// The chunk counts of large objects that were opened or fetched lately, since a chunk's owner has no head.
#[derive(Default)]
pub struct Sizes(RwLock<HashMap<Version, u32>>);

impl Sizes {
    pub fn note(&self, version: Version, size: u64) {
        let chunks = size.div_ceil(CHUNK_BYTES as u64) as u32;
        if chunks as usize > MIN_RUN + 1 && !self.0.read().contains_key(&version) {
            let mut sizes = self.0.write();
            if sizes.len() >= MAX_SIZES {
                sizes.clear();
            }
            sizes.insert(version, chunks);
        }
    }
}

impl Node {
    pub fn read_ahead(self: &Arc<Self>, bucket: &BucketInfo, chunk: ChunkId<'_>) {
        if (chunk.index as usize) < MIN_RUN {
            return;
        }
        let Some(chunk_count) = self.origins.sizes.0.read().get(&chunk.version).copied() else { return };
        let map = self.cluster.map();
        let Some(me) = map.index_of(self.id) else { return };
        let at = |index| ChunkId { index, ..chunk };
        let is_mine = |&index: &u32| map.owners(at(index).partition())[0].member == me;
        // Twice the distance over which this node's chunks lie on average; a node that owns nothing looks no further.
        let reach = 2 * MAX_CHUNKS_AHEAD as u32 * map.members.len() as u32;
        let ahead = (chunk.index.saturating_add(1)..chunk_count).take(reach as usize).filter(is_mine);
        let is_missing = |&index: &u32| !self.store.has_chunk(at(index));
        if !ahead.clone().take(MAX_CHUNKS_AHEAD).any(|index| is_missing(&index)) {
            return;
        }
        let Some(source) = self.origins.opened(chunk.bucket) else { return };
        let is_wanted = |index: &u32| is_missing(index) && !self.origins.flights.has(at(*index));
        let behind = (0..chunk.index).rev().take(reach as usize).filter(is_mine);
        let run = behind.take(MAX_CHUNKS_AHEAD).take_while(|index| !is_wanted(index)).count();
        if run < MIN_RUN || source.is_refused.load(Relaxed) {
            return;
        }
        let quota = bucket.quota_bytes.map_or(u64::MAX, |quota| quota / map.members.len() as u64);
        let room = quota.min(map.member(me).capacity_bytes) / ROOM_PARTS / CHUNK_BYTES as u64;
        for index in ahead.take(run.min(room as usize)).filter(is_wanted) {
            // Half of the origin's requests are left to those who wait.
            let is_spare = source.fetches.available_permits() > usize::from(self.origins.settings.requests.get()) / 2;
            let Some(slot) = is_spare.then(|| source.fetches.clone().try_acquire_owned().ok()).flatten() else {
                return;
            };
            self.prefetch(source.clone(), at(index), slot);
        }
    }
}
