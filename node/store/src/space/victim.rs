//! Which segment to free next.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use headrace_proto::BucketId;

use super::state::{BucketSpace, DriveSpace, HEADROOM_UNITS, Lack, SEGMENT_UNITS, State};
use crate::record::{MAX_FOOTPRINT_BYTES, PAGE_BYTES};
use crate::segment::{Segment, Stream};
use crate::{DriveState, WhenFull};

/// A segment that is at most this live is always compacted: that costs no more than carrying does.
const CHEAP_LIVE_PERCENT: usize = 20;
/// Up to this it is compacted where the alternative is worse: refusing a write, or evicting though there is room.
const DEAR_LIVE_PERCENT: usize = 75;
/// There is room while live chunks take less than this much of a drive or a quota.
const ROOMY_PERCENT: u64 = 60;
/// Evicting a segment that is this pinned frees too little.
const SKIP_PINNED_PERCENT: usize = 90;

/// Hot segments stay this many times as long. With a full allowance they then take up to half of a bucket's space.
const HOT_LIFETIMES: u64 = 4;

/// Once a drive has taken this long over one segment, a quota is kept on the other drives.
const PASSED_OVER_AFTER: Duration = Duration::from_secs(2);

/// What happens to the live chunks of a segment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Plan {
    /// Pinned ones and some that were read are carried forward.
    Evict,
    /// All are carried forward.
    Compact,
    /// All move to other drives.
    Drain,
    /// All are lost with their drive.
    Discard,
}

type Choice<'a> = Option<(&'a Arc<Segment>, Plan)>;

impl State {
    /// What the reclaimer of this drive should do now.
    pub fn victim<'a>(&'a self, space: &'a DriveSpace, now_ms: u64) -> Choice<'a> {
        let any = |plan| space.segments().find(|segment| space.may_free(segment)).map(|segment| (segment, plan));
        match space.drive.state() {
            DriveState::Failed | DriveState::Missing => return space.segments().next().map(|it| (it, Plan::Discard)),
            DriveState::Draining => return any(Plan::Drain),
            DriveState::Serving => {}
        }
        let for_a_bucket = space.logs.iter().find_map(|(&id, log)| match self.removed.contains(&id) {
            true => log.segments.iter().find(|segment| space.may_free(segment)).map(|it| (it, Plan::Discard)),
            false => self.quota_victim(id, now_ms).filter(|(segment, _)| segment.drive.id == space.drive.id),
        });
        for_a_bucket.or_else(|| self.room_victim(space, now_ms))
    }

    /// The drives whose reclaimers can end a writer's lack, if it waits.
    pub fn making_room(&self, bucket: BucketId, lack: Lack, now_ms: u64) -> impl Iterator<Item = &DriveSpace> {
        let next = (lack == Lack::Quota).then(|| self.quota_victim(bucket, now_ms)).flatten();
        self.drives.iter().filter(move |space| match lack {
            Lack::Quota => space.is_reclaiming(bucket) || next.is_some_and(|(it, _)| it.drive.id == space.drive.id),
            Lack::Room => space.is_serving() && (space.reclaiming.is_some() || self.victim(space, now_ms).is_some()),
            Lack::Drive => false,
        })
    }

    fn is_short_of_room(&self, space: &DriveSpace) -> bool {
        space.free.len() < space.reserve_units + HEADROOM_UNITS.max(space.units_for(self.wanted_room()))
    }

    fn quota_victim(&self, id: BucketId, now_ms: u64) -> Choice<'_> {
        let bucket = &self.buckets[&id];
        let keeps = bucket.when_full == WhenFull::Keep;
        let is_prompt = |space: &DriveSpace| space.is_serving() && !space.is_held_up_for(PASSED_OVER_AFTER);
        // Copies count twice until their segment is freed. A drain takes too long for writers to wait for that.
        let is_under_way = |space: &DriveSpace| space.is_reclaiming(id) && (keeps || is_prompt(space));
        if !bucket.is_short_of_quota() || self.drives.iter().any(is_under_way) {
            return None;
        }
        let quota = bucket.quota_bytes?;
        [is_prompt, DriveSpace::is_serving].into_iter().find_map(|is_eligible: fn(&DriveSpace) -> bool| {
            let logs = self.drives.iter().filter_map(|space| Some((space, space.logs.get(&id)?)));
            let segments = (logs.filter(|(space, _)| is_eligible(space)))
                .flat_map(|(space, log)| log.segments.iter().filter(|segment| space.may_free(segment)));
            wasteful(segments.clone(), quota, |_| keeps, now_ms).or_else(|| match keeps {
                // Only a lowered quota takes from a bucket that keeps.
                true if bucket.used_bytes <= quota + bucket.segment_limit() => None,
                _ => self.first_to_evict(segments, bucket),
            })
        })
    }

    fn room_victim<'a>(&'a self, space: &'a DriveSpace, now_ms: u64) -> Choice<'a> {
        if !self.may_evict || !self.is_short_of_room(space) {
            return None;
        }
        let is_refused = |id: BucketId| {
            let bucket = &self.buckets[&id];
            bucket.when_full == WhenFull::Keep && bucket.wanted.is_some()
        };
        let segments = space.segments().filter(|segment| space.may_free(segment));
        if let Some(found) = wasteful(segments, space.drive.layout.capacity_bytes, is_refused, now_ms) {
            return Some(found);
        }
        let ranked = self.by_excess();
        let margin = (2 * SEGMENT_UNITS * space.drive.unit_bytes()) as i64;
        let waiters = ranked.iter().filter_map(|&(excess, _, bucket)| match bucket.wanted? {
            (bytes, Lack::Room) => Some((excess + bytes as i64, bucket.when_full)),
            _ => None,
        });
        for &(excess, id, bucket) in &ranked {
            let Some(log) = space.logs.get(&id) else { continue };
            if bucket.when_full == WhenFull::Keep {
                let owes_a_waiter = excess > 0 && waiters.clone().any(|(theirs, _)| excess > theirs + margin);
                let evictor_waits = waiters.clone().any(|(_, when_full)| when_full == WhenFull::Evict);
                match (owes_a_waiter, excess > margin && !evictor_waits) {
                    (true, _) => {}
                    // The room would only go to a bucket that has more than its share already.
                    (false, true) => return None,
                    (false, false) => continue,
                }
            }
            if let Some(found) = self.first_to_evict(log.segments.iter().filter(|it| space.may_free(it)), bucket) {
                return Some(found);
            }
        }
        None
    }

    /// The oldest segment; but a bucket that keeps gives up its newest, so that the rest of it stays as it is.
    fn first_to_evict<'a>(&self, segments: impl Iterator<Item = &'a Arc<Segment>>, bucket: &BucketSpace) -> Choice<'a> {
        let segments = segments.filter(|it| 100 * it.contents.pinned_bytes() < SKIP_PINNED_PERCENT * it.len().max(1));
        let age = |segment: &&Arc<Segment>| {
            (self.last_sequence - segment.sequence) * if segment.stream == Stream::Hot { 1 } else { HOT_LIFETIMES }
        };
        let chosen = match bucket.when_full {
            WhenFull::Evict => segments.max_by_key(age),
            WhenFull::Keep => segments.max_by_key(|segment| segment.sequence),
        };
        chosen.map(|segment| (segment, Plan::Evict))
    }

    /// The buckets that use or want space, with how far each is over its share, furthest first.
    fn by_excess(&self) -> Vec<(i64, BucketId, &BucketSpace)> {
        let active = self.buckets.iter().filter(|(_, bucket)| bucket.used_bytes > 0 || bucket.wanted.is_some());
        let buckets = active.clone().map(|(_, bucket)| bucket);
        // The drives are full, so what is used is what there is to share.
        let total: f64 = buckets.clone().map(|bucket| bucket.used_bytes as f64).sum();
        let quota = |bucket: &BucketSpace| bucket.quota_bytes.map(|quota| (quota as f64).min(total));
        let quotas: f64 = buckets.clone().filter_map(quota).sum();
        let others = buckets.clone().filter(|bucket| bucket.quota_bytes.is_none()).count() as f64;
        // If the quotas leave nothing, the others ask for an equal part, and all shares shrink to fit.
        let part = if quotas < total { (total - quotas) / others.max(1.0) } else { total / buckets.count() as f64 };
        let scale = (total / (quotas + part * others).max(1.0)).min(1.0);
        let excess = |bucket: &BucketSpace| bucket.used_bytes as i64 - (quota(bucket).unwrap_or(part) * scale) as i64;
        let mut ranked: Vec<_> = active.map(|(id, bucket)| (excess(bucket), *id, bucket)).collect();
        ranked.sort_unstable_by_key(|&(excess, ..)| Reverse(excess));
        ranked
    }
}

impl BucketSpace {
    fn is_short_of_quota(&self) -> bool {
        let Some(quota) = self.quota_bytes else { return false };
        let needed = match self.wanted {
            Some((bytes, Lack::Quota)) => (bytes + PAGE_BYTES) as u64,
            // Freeing ahead of the writers would take too large a part of a small quota.
            _ if self.when_full == WhenFull::Evict && self.segment_limit() > MAX_FOOTPRINT_BYTES as u64 => {
                self.segment_limit()
            }
            _ => 0,
        };
        self.used_bytes + needed > quota
    }
}

impl DriveSpace {
    fn may_free(&self, segment: &Segment) -> bool {
        !self.stuck.contains(&segment.id())
    }
}

/// The segment with the least live data, if compacting it is better than evicting.
fn wasteful<'a>(
    segments: impl Iterator<Item = &'a Arc<Segment>> + Clone,
    capacity_bytes: u64,
    is_refused: impl Fn(BucketId) -> bool,
    now_ms: u64,
) -> Choice<'a> {
    let live_bytes: u64 = segments.clone().map(|segment| segment.contents.live_bytes(now_ms) as u64).sum();
    let is_roomy = live_bytes < capacity_bytes / 100 * ROOMY_PERCENT;
    let limit = |segment: &Segment| match is_roomy || is_refused(segment.bucket) {
        true => DEAR_LIVE_PERCENT,
        false => CHEAP_LIVE_PERCENT,
    };
    // What is still being written is not counted as live yet.
    (segments.filter(|segment| segment.writers.is_empty()))
        .map(|segment| (100 * segment.contents.live_bytes(now_ms) / segment.len().max(1), segment))
        .filter(|(percent, segment)| *percent <= limit(segment))
        .min_by_key(|(percent, segment)| (*percent, segment.sequence))
        .map(|(_, segment)| (segment, Plan::Compact))
}
