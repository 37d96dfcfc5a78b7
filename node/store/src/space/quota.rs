//! One bucket's use of this node's drives, and its quota.
//!
//! A quota counts live bytes. A node of a cluster does not decide its part of one by itself: it reports its level, and
//! is given a [`Limit`]. The level leaves out what has come from other nodes, since that is counted there already.

use std::sync::Arc;

use super::allowance::Allowance;
use super::state::Lack;
use crate::contents::Contents;
use crate::record::{MAX_FOOTPRINT_BYTES, PAGE_BYTES};
use crate::{BucketPolicy, Limit, WhenFull};

/// A quota is freed in so many steps.
const SEGMENTS_PER_QUOTA: u64 = 32;
/// Dead and expired chunks are compacted away once they take one part in this many beyond the quota.
const GARBAGE_PARTS: u64 = 4;

#[derive(Default)]
pub struct BucketSpace {
    /// Of the whole cluster.
    pub quota_bytes: Option<u64>,
    pub when_full: WhenFull,
    /// This node's part of the quota, if data were spread evenly. `None` if no other node shares it.
    share: Option<f64>,
    limit: Option<Limit>,
    /// All that has been copied here from other nodes.
    pub copied_bytes: u64,
    /// The lengths of its segments.
    pub used_bytes: u64,
    pub contents: Arc<Contents>,
    pub allowance: Allowance,
    /// What the first of its waiting writers needs.
    pub wanted: Option<(usize, Lack)>,
    pub line: Arc<tokio::sync::Mutex<()>>,
}

impl BucketSpace {
    pub fn set_policy(&mut self, policy: Option<&BucketPolicy>) {
        let (quota_bytes, share, when_full) =
            policy.map(|policy| (policy.quota_bytes, policy.share, policy.when_full)).unwrap_or_default();
        if quota_bytes != self.quota_bytes {
            // The cluster may have room under the new quota.
            self.limit = self.limit.map(|limit| Limit { is_final: false, ..limit });
        }
        (self.quota_bytes, self.share, self.when_full) = (quota_bytes, share, when_full);
    }

    pub fn set_limit(&mut self, limit: Limit) {
        self.limit = Some(limit);
    }

    pub fn level_bytes(&self, now_ms: u64) -> i64 {
        self.contents.live_bytes(now_ms) as i64 - self.copied_bytes as i64
    }

    /// This node's part of the quota, if data were spread evenly.
    pub fn share_bytes(&self) -> Option<u64> {
        Some((self.quota_bytes? as f64 * self.share.unwrap_or(1.0)).ceil() as u64)
    }

    /// How much may be live here now.
    pub fn limit_bytes(&self) -> Option<u64> {
        let share_bytes = self.share_bytes()?;
        Some(self.limit.map_or(share_bytes, |limit| self.copied_bytes.saturating_add_signed(limit.level_bytes)))
    }

    /// The more of the last two.
    pub fn room_bytes(&self) -> Option<u64> {
        self.share_bytes().max(self.limit_bytes())
    }

    /// Whether a writer that meets the limit evicts or fails. Otherwise it waits to hear if other nodes have room.
    pub fn is_limit_final(&self) -> bool {
        self.share.is_none() || self.limit.is_some_and(|limit| limit.is_final)
    }

    pub fn has_quota_for(&self, bytes: usize, now_ms: u64) -> bool {
        self.limit_bytes().is_none_or(|limit| self.contents.live_bytes(now_ms) + bytes as u64 <= limit)
    }

    pub fn segment_limit(&self) -> u64 {
        self.share_bytes().map_or(u64::MAX, |bytes| (bytes / SEGMENTS_PER_QUOTA).max(4 * PAGE_BYTES as u64))
    }

    pub fn has_too_much_garbage(&self, now_ms: u64) -> bool {
        let garbage_bytes = || self.used_bytes.saturating_sub(self.contents.live_bytes(now_ms));
        self.room_bytes().is_some_and(|room| garbage_bytes() > room / GARBAGE_PARTS)
    }

    pub fn must_evict_for_quota(&self, now_ms: u64) -> bool {
        let Some(limit) = self.limit_bytes().filter(|_| self.is_limit_final()) else { return false };
        let (live_bytes, segment_bytes) = (self.contents.live_bytes(now_ms), self.segment_limit());
        match (self.when_full, self.wanted) {
            // Only a lowered quota takes from a bucket that keeps.
            (WhenFull::Keep, _) => live_bytes > limit + segment_bytes,
            (WhenFull::Evict, Some((bytes, Lack::Quota))) => live_bytes + bytes as u64 > limit,
            // Freeing ahead of the writers would take too large a part of a small quota.
            (WhenFull::Evict, _) if segment_bytes > MAX_FOOTPRINT_BYTES as u64 => live_bytes + segment_bytes > limit,
            (WhenFull::Evict, _) => live_bytes > limit,
        }
    }
}
