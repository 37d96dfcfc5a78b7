//! Which segment to free next.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use headrace_proto::BucketId;

use super::quota::BucketSpace;
use super::state::{DriveSpace, HEADROOM_UNITS, Lack, Log, Request, SEGMENT_UNITS, State};
use crate::segment::{Segment, Stream};
use crate::{DriveState, WhenFull};

/// A segment that is at most this live is always compacted: that costs no more than carrying does.
const CHEAP_LIVE_PERCENT: u64 = 20;
/// Up to this it is compacted where the alternative is worse: refusing a write, evicting though there is room, or
/// evicting while expired chunks stay.
const DEAR_LIVE_PERCENT: u64 = 85;
/// There is room while live chunks take less than this much of a drive.
const ROOMY_PERCENT: u64 = 75;
/// Evicting a segment that is this pinned frees too little.
const SKIP_PINNED_PERCENT: u64 = 90;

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

/// A bucket, after how many bytes it is over its share.
type Ranked<'a> = (i64, BucketId, &'a BucketSpace);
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

    /// Whether the request fits its quota, or its bucket has something to evict for it.
    pub fn can_have_quota(&self, request: &Request, now_ms: u64) -> bool {
        let bucket = &self.buckets[&request.bucket];
        let logs = self.serving_drives().filter_map(|space| Some((space, space.logs.get(&request.bucket)?)));
        let segments = logs.flat_map(|(space, log)| log.segments.iter().filter(|segment| space.may_free(segment)));
        let evicts = bucket.when_full == WhenFull::Evict && bucket.wanted.is_some();
        bucket.has_quota_for(request.bytes, now_ms)
            || (evicts && self.first_to_evict(segments, bucket, now_ms).is_some())
    }

    fn is_short_of_room(&self, space: &DriveSpace) -> bool {
        space.free.len() < space.reserve_units + HEADROOM_UNITS.max(space.units_for(self.wanted_room()))
    }

    fn quota_victim(&self, id: BucketId, now_ms: u64) -> Choice<'_> {
        let bucket = &self.buckets[&id];
        let keeps = bucket.when_full == WhenFull::Keep;
        let is_prompt = |space: &DriveSpace| space.is_serving() && !space.is_held_up_for(PASSED_OVER_AFTER);
        // One segment at a time may be enough. A slow drive or a drain takes too long for writers to wait for it.
        let is_under_way = |space: &DriveSpace| space.is_reclaiming(id) && (keeps || is_prompt(space));
        let must_evict = bucket.must_evict_for_quota(now_ms);
        if !(must_evict || bucket.has_too_much_garbage(now_ms)) || self.drives.iter().any(is_under_way) {
            return None;
        }
        [is_prompt, DriveSpace::is_serving].into_iter().find_map(|is_eligible: fn(&DriveSpace) -> bool| {
            let logs = self.drives.iter().filter_map(|space| Some((space, space.logs.get(&id)?)));
            let segments = (logs.filter(|(space, _)| is_eligible(space)))
                .flat_map(|(space, log)| log.segments.iter().filter(|segment| space.may_free(segment)));
            match must_evict {
                true => self.first_to_evict(segments, bucket, now_ms),
                false => least_live(segments, |_| DEAR_LIVE_PERCENT, now_ms),
            }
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
        let live_bytes: u64 = segments.clone().map(|segment| segment.contents.live_bytes(now_ms)).sum();
        let is_roomy = live_bytes < space.drive.layout.capacity_bytes / 100 * ROOMY_PERCENT;
        let most_live = |segment: &Segment| {
            let has_expired = percent_of(segment, segment.contents.expired_bytes(now_ms)) >= 100 - DEAR_LIVE_PERCENT;
            if is_roomy || has_expired || is_refused(segment.bucket) { DEAR_LIVE_PERCENT } else { CHEAP_LIVE_PERCENT }
        };
        least_live(segments, most_live, now_ms).or_else(|| {
            // What was written last goes only if no bucket that is over its share has anything older.
            let ranked = self.by_excess(now_ms);
            [2, 1, 0].into_iter().find_map(|spared| self.fair_victim(space, &ranked, spared, now_ms))
        })
    }

    /// A segment of the bucket that is furthest over its share, other than the `spared` that it has written last.
    fn fair_victim<'a>(&self, space: &'a DriveSpace, ranked: &[Ranked], spared: usize, now_ms: u64) -> Choice<'a> {
        let margin = (2 * SEGMENT_UNITS * space.drive.unit_bytes()) as i64;
        let waiters = ranked.iter().filter_map(|&(excess, _, bucket)| match bucket.wanted? {
            (bytes, Lack::Room) => Some((excess + bytes as i64, bucket.when_full)),
            _ => None,
        });
        for &(excess, id, bucket) in ranked.iter().take_while(|(excess, ..)| spared == 0 || *excess >= 0) {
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
            let segments = log.all_but_newest(if bucket.when_full == WhenFull::Keep { 0 } else { spared });
            if let Some(found) = self.first_to_evict(segments.filter(|it| space.may_free(it)), bucket, now_ms) {
                return Some(found);
            }
        }
        None
    }

    /// The oldest segment; but a bucket that keeps gives up its newest, so that the rest of it stays as it is.
    fn first_to_evict<'a>(
        &self,
        segments: impl Iterator<Item = &'a Arc<Segment>>,
        bucket: &BucketSpace,
        now_ms: u64,
    ) -> Choice<'a> {
        let segments = segments.filter(|it| percent_of(it, it.contents.pinned_bytes(now_ms)) < SKIP_PINNED_PERCENT);
        let age = |segment: &&Arc<Segment>| {
            (self.last_sequence - segment.sequence) * if segment.stream == Stream::Hot { 1 } else { HOT_LIFETIMES }
        };
        let chosen = match bucket.when_full {
            WhenFull::Evict => segments.max_by_key(age),
            WhenFull::Keep => segments.max_by_key(|segment| segment.sequence),
        };
        chosen.map(|segment| (segment, Plan::Evict))
    }

    /// The buckets that use or want space, furthest over its share first. They share what pins leave.
    fn by_excess(&self, now_ms: u64) -> Vec<Ranked<'_>> {
        let unpinned = |bucket: &BucketSpace, bytes: u64| bytes.saturating_sub(bucket.contents.pinned_bytes(now_ms));
        let active = self.buckets.iter().filter(|(_, bucket)| bucket.used_bytes > 0 || bucket.wanted.is_some());
        let buckets = active.clone().map(|(_, bucket)| bucket);
        // The drives are full, so what is used is what there is to share.
        let total: f64 = buckets.clone().map(|bucket| unpinned(bucket, bucket.used_bytes) as f64).sum();
        let quota = |bucket: &BucketSpace| Some((unpinned(bucket, bucket.share_bytes()?) as f64).min(total));
        let quotas: f64 = buckets.clone().filter_map(quota).sum();
        let others = buckets.clone().filter(|bucket| bucket.quota_bytes.is_none()).count() as f64;
        // If the quotas leave nothing, the others ask for an equal part, and all shares shrink to fit.
        let part = if quotas < total { (total - quotas) / others.max(1.0) } else { total / buckets.count() as f64 };
        let scale = (total / (quotas + part * others).max(1.0)).min(1.0);
        let excess = |bucket: &BucketSpace| {
            unpinned(bucket, bucket.used_bytes) as i64 - (quota(bucket).unwrap_or(part) * scale) as i64
        };
        let mut ranked: Vec<_> = active.map(|(id, bucket)| (excess(bucket), *id, bucket)).collect();
        ranked.sort_unstable_by_key(|&(excess, ..)| Reverse(excess));
        ranked
    }
}

impl Log {
    /// Leaves out the last `count` segments that writers have filled.
    fn all_but_newest(&self, count: usize) -> impl Iterator<Item = &Arc<Segment>> {
        let is_fresh = |segment: &&Arc<Segment>| segment.stream == Stream::Fresh;
        let newest = self.segments.iter().rev().filter(is_fresh).take(count);
        let first_left_out = newest.last().map_or(u64::MAX, |segment| segment.sequence);
        self.segments.iter().filter(move |segment| !is_fresh(segment) || segment.sequence < first_left_out)
    }
}

impl DriveSpace {
    fn may_free(&self, segment: &Segment) -> bool {
        !self.stuck.contains(&segment.id())
    }
}

fn percent_of(segment: &Segment, bytes: u64) -> u64 {
    100 * bytes / segment.len().max(1) as u64
}

/// The segment with the least live data, of those that are at most `most_percent` live.
fn least_live<'a>(
    segments: impl Iterator<Item = &'a Arc<Segment>>,
    most_percent: impl Fn(&Segment) -> u64,
    now_ms: u64,
) -> Choice<'a> {
    // What is still being written is not counted as live yet.
    (segments.filter(|segment| segment.writers.is_empty()))
        .map(|segment| (percent_of(segment, segment.contents.live_bytes(now_ms)), segment))
        .filter(|(percent, segment)| *percent <= most_percent(segment))
        .min_by_key(|(percent, segment)| (*percent, segment.sequence))
        .map(|(_, segment)| (segment, Plan::Compact))
}
