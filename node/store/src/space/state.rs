//! Which units are free, which segments are open, and where the next record goes. No I/O, no waiting.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use hashbrown::{HashMap, HashSet};
use headrace_proto::{BucketId, DriveId, unix_ms};

use super::quota::BucketSpace;
use crate::contents::{Contents, InFlight};
use crate::drive::Drive;
use crate::record::PAGE_BYTES;
use crate::segment::{Pass, Segment, SegmentId, Stream};
use crate::{DriveState, WhenFull};

/// A segment with this many units takes no record that would need another.
pub const SEGMENT_UNITS: usize = 16;
/// Reclaiming keeps this much free beyond the reserve, so that writers seldom wait for it.
pub const HEADROOM_UNITS: usize = 2 * SEGMENT_UNITS;
/// Where many buckets share a drive, segments are smaller, so that each bucket's equal part has this many.
const SEGMENTS_PER_BUCKET: usize = 4;
/// Copies may leave the last units of a few segments partly empty.
const RESERVE_SLACK_UNITS: usize = 3;

#[derive(Default)]
pub struct State {
    pub drives: Vec<DriveSpace>,
    pub buckets: HashMap<BucketId, BucketSpace>,
    /// Apart from `buckets`, which every write looks through.
    pub removed: HashSet<BucketId>,
    pub last_sequence: u64,
    /// False from the start until the policies or a writer come. Before that a bucket that keeps looks like any other.
    pub may_evict: bool,
    pub closed: bool,
}

pub struct DriveSpace {
    pub drive: Arc<Drive>,
    pub free: BTreeSet<u32>,
    pub logs: HashMap<BucketId, Log>,
    /// Free units that only copies may take: enough for the largest segment, so that any can be emptied.
    pub reserve_units: usize,
    /// Bytes written per byte of capacity. The drive that lags gets the next write.
    pub turns: f64,
    /// The segment that its reclaimer is emptying, and since when.
    pub reclaiming: Option<(Arc<Segment>, Instant)>,
    /// What its reclaimer waits for on the other drives, while draining it.
    pub wanted: Option<(usize, Lack)>,
    /// Segments that could not be emptied, and are left alone until something changes.
    pub stuck: HashSet<SegmentId>,
    /// How many segments have been freed.
    pub freed: u64,
}

/// One bucket's segments on one drive.
#[derive(Default)]
pub struct Log {
    /// Oldest first, open ones included.
    pub segments: VecDeque<Arc<Segment>>,
    /// One for each stream.
    pub open: [Option<Open>; 3],
}

pub struct Open {
    pub segment: Arc<Segment>,
    /// The last, partly filled page, once it is on the drive. The next pack writes it again, fuller.
    pub tail: Vec<u8>,
}

#[derive(Clone, Copy)]
pub struct Request {
    pub bucket: BucketId,
    pub bytes: usize,
    pub packed: bool,
    pub stream: Stream,
    pub source: Source,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    /// A new chunk. After a failed write it avoids that drive if it can. One that `is_moving` from another node is
    /// counted against the quota there.
    Writer { avoid: Option<DriveId>, is_moving: bool },
    /// Copied within a drive. It may use the reserve, and is already counted against the quota.
    Carried(DriveId),
    /// Copied off a drive that is being removed.
    Drained(DriveId),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Lack {
    Quota,
    Room,
    Drive,
}

pub struct Placement {
    pub segment: Arc<Segment>,
    pub offset: usize,
    /// What lies between the start of the page and `offset`, and must be written again.
    pub tail: Vec<u8>,
    _writing: Pass,
    _counted: Option<InFlight>,
}

/// Where a request would go on one drive.
struct Fit {
    /// `None` if it needs a new segment.
    offset: Option<usize>,
    new_units: usize,
    total_units: usize,
}

impl DriveSpace {
    pub fn new(drive: Arc<Drive>) -> Self {
        let (free, reserve_units) = (drive.layout.units().collect(), SEGMENT_UNITS + RESERVE_SLACK_UNITS);
        let (logs, stuck) = Default::default();
        Self { drive, free, logs, reserve_units, turns: 0.0, reclaiming: None, wanted: None, stuck, freed: 0 }
    }

    pub fn is_serving(&self) -> bool {
        self.drive.state() == DriveState::Serving
    }

    pub fn is_reclaiming(&self, bucket: BucketId) -> bool {
        self.reclaiming.as_ref().is_some_and(|(segment, _)| segment.bucket == bucket)
    }

    /// Whether its reclaimer has been at one segment for so long, as it is when the drive hangs.
    pub fn is_held_up_for(&self, limit: Duration) -> bool {
        self.reclaiming.as_ref().is_some_and(|(_, since)| since.elapsed() > limit)
    }

    pub fn units_for(&self, bytes: usize) -> usize {
        bytes.div_ceil(self.drive.unit_bytes())
    }

    pub fn segments(&self) -> impl Iterator<Item = &Arc<Segment>> + Clone {
        self.logs.values().flat_map(|log| &log.segments)
    }

    pub fn reserve_for(&mut self, segment_units: usize) {
        self.reserve_units = self.reserve_units.max(segment_units + RESERVE_SLACK_UNITS);
    }

    fn fit(&self, request: &Request, segment_limit: u64) -> Fit {
        let open = self.logs.get(&request.bucket).and_then(|log| log.open[request.stream as usize].as_ref());
        if let Some(Open { segment, tail }) = open.filter(|open| (open.segment.len() as u64) < segment_limit) {
            let continues = request.packed && !tail.is_empty();
            let offset = if continues { segment.len() } else { segment.len().next_multiple_of(PAGE_BYTES) };
            let (units, total_units) = (segment.unit_count(), self.units_for(offset + request.bytes));
            let part_units = self.drive.layout.units().len() / self.logs.len();
            // A small segment grows on, to at most twice its size, while it would end with much of its last unit empty.
            let is_ragged = 16 * (units * self.drive.unit_bytes()).saturating_sub(offset) > offset;
            let most_units = (part_units / SEGMENTS_PER_BUCKET).max(2) << usize::from(is_ragged);
            if total_units <= units || units < most_units.min(SEGMENT_UNITS) {
                return Fit { offset: Some(offset), new_units: total_units - units, total_units };
            }
        }
        let units = self.units_for(request.bytes);
        Fit { offset: None, new_units: units, total_units: units }
    }

    /// Units next to each other save a split transfer.
    fn grow(&mut self, segment: &Segment, count: usize) {
        let mut units = segment.units.write();
        for _ in 0..count {
            let next = units.last().and_then(|last| self.free.take(&(last + 1)));
            units.push(next.or_else(|| self.free.pop_first()).expect("the units were counted"));
        }
    }
}

impl State {
    pub fn drive(&mut self, id: DriveId) -> Option<&mut DriveSpace> {
        self.drives.iter_mut().find(|space| space.drive.id == id)
    }

    pub fn serving_drives(&self) -> impl Iterator<Item = &DriveSpace> {
        self.drives.iter().filter(|space| space.is_serving())
    }

    /// Notes what a request waits for. Returns whether that is news.
    pub fn set_wanted(&mut self, request: &Request, lack: Option<Lack>) -> bool {
        let wanted = lack.map(|lack| (request.bytes, lack));
        let slot = match request.source {
            Source::Drained(from) => self.drive(from).map(|space| &mut space.wanted),
            _ => self.buckets.get_mut(&request.bucket).map(|bucket| &mut bucket.wanted),
        };
        slot.is_some_and(|slot| std::mem::replace(slot, wanted) != wanted)
    }

    pub fn wanted(&self) -> impl Iterator<Item = (usize, Lack)> {
        self.buckets.values().map(|it| it.wanted).chain(self.drives.iter().map(|it| it.wanted)).flatten()
    }

    /// The most that a writer waits for on the drives.
    pub fn wanted_room(&self) -> usize {
        self.wanted().filter(|(_, lack)| *lack == Lack::Room).map(|(bytes, _)| bytes).max().unwrap_or(0)
    }

    /// Forgets the buckets that have no segment, no waiting writer and no setting.
    pub fn forget_idle_buckets(&mut self) {
        self.buckets.retain(|id, bucket| {
            let has_setting = bucket.quota_bytes.is_some() || bucket.when_full != WhenFull::Evict;
            let has_writer = Arc::strong_count(&bucket.line) > 1;
            has_setting || has_writer || self.drives.iter().any(|space| space.logs.contains_key(id))
        });
    }

    /// Gives a record its place, unless that takes the `leave_bytes` that another writer waits for.
    /// `open_segment` makes a segment if one is needed.
    pub fn append(
        &mut self,
        request: &Request,
        leave_bytes: usize,
        open_segment: impl FnOnce(&mut u64, &Arc<Drive>, Arc<Contents>) -> Arc<Segment>,
    ) -> Result<Placement, Lack> {
        self.may_evict = true;
        let bucket = self.buckets.entry(request.bucket).or_default();
        let is_new = matches!(request.source, Source::Writer { .. });
        let is_moving = matches!(request.source, Source::Writer { is_moving: true, .. });
        if is_new && !is_moving && bucket.quota_bytes.is_some() && !bucket.has_quota_for(request.bytes, unix_ms()) {
            return Err(Lack::Quota);
        }
        let segment_limit = bucket.segment_limit();
        let (position, fit) = choose_drive(&mut self.drives, request, segment_limit, leave_bytes)?;
        let space = &mut self.drives[position];
        let log = space.logs.entry(request.bucket).or_default();
        let open = &mut log.open[request.stream as usize];
        if fit.offset.is_none() {
            let segment = open_segment(&mut self.last_sequence, &space.drive, bucket.contents.clone());
            log.segments.push_back(segment.clone());
            *open = Some(Open { segment, tail: Vec::new() });
        }
        let open = open.as_mut().expect("just made sure of one");
        let (segment, offset) = (open.segment.clone(), fit.offset.unwrap_or(0));
        let mut tail = std::mem::take(&mut open.tail);
        tail.truncate(offset % PAGE_BYTES);
        space.grow(&segment, fit.new_units);
        space.turns += request.bytes as f64 / space.drive.layout.capacity_bytes as f64;
        bucket.used_bytes += (offset + request.bytes - segment.end.swap(offset + request.bytes, Relaxed)) as u64;
        if is_new {
            bucket.allowance.earn(request.bytes, bucket.used_bytes);
        }
        if is_moving {
            bucket.copied_bytes += request.bytes as u64;
        }
        let counted = is_new.then(|| bucket.contents.count_in_flight(request.bytes));
        let writing = segment.writers.enter().expect("a segment is closed before its writers are drained");
        Ok(Placement { segment, offset, tail, _writing: writing, _counted: counted })
    }
}

fn choose_drive(
    drives: &mut [DriveSpace],
    request: &Request,
    segment_limit: u64,
    leave_bytes: usize,
) -> Result<(usize, Fit), Lack> {
    let avoided =
        |space: &DriveSpace| matches!(request.source, Source::Writer { avoid, .. } if avoid == Some(space.drive.id));
    let has_other = drives.iter().any(|space| space.is_serving() && !avoided(space));
    let (mut best, mut lack) = (None, Lack::Drive);
    for (position, space) in drives.iter_mut().enumerate() {
        if !space.is_serving() || has_other && avoided(space) {
            continue;
        }
        let fit = space.fit(request, segment_limit);
        let kept_units = match request.source {
            Source::Carried(drive) if drive != space.drive.id => continue,
            Source::Carried(_) => 0,
            Source::Writer { .. } | Source::Drained(_) => {
                space.reserve_for(fit.total_units);
                space.reserve_units + space.units_for(leave_bytes)
            }
        };
        lack = Lack::Room;
        if fit.new_units > 0 && space.free.len() < fit.new_units + kept_units {
            continue;
        }
        // Nothing need be evicted while another drive still has room.
        let is_full = space.free.len() < fit.new_units + kept_units + 2 * HEADROOM_UNITS;
        let rank = (space.drive.load.pressure(), is_full, space.turns);
        if best.as_ref().is_none_or(|(best, _)| rank < *best) {
            best = Some((rank, (position, fit)));
        }
    }
    let ((.., turns), chosen) = best.ok_or(lack)?;
    // A drive that was passed over does not make up for it later.
    drives.iter_mut().for_each(|space| space.turns = space.turns.max(turns));
    Ok(chosen)
}
