//! The drives' space: writers ask it for a place, and reclaimers for a segment to free. `state` and `victim` decide;
//! this file does the locking and waiting.

mod allowance;
mod quota;
mod removal;
mod state;
mod victim;

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use futures::future::select;
use hashbrown::HashMap;
use headrace_proto::{BucketId, DriveId, Error, Kind, Result, unix_ms};
use parking_lot::{Condvar, Mutex, RwLock};
use tokio::sync::Notify;

pub use self::allowance::Allowance;
use self::quota::BucketSpace;
use self::state::{DriveSpace, HEADROOM_UNITS, Lack, SEGMENT_UNITS, State};
pub use self::state::{Placement, Request, Source};
pub use self::victim::Plan;
use crate::contents::Contents;
use crate::drive::Drive;
use crate::segment::{Segment, SegmentId};
use crate::{BucketPolicy, DriveStats, Io, Limit, QuotaUsage, WhenFull, error};

/// Pins may take this much of a quota, and together this much of the drives. The rest keeps writes moving.
pub const PINNED_PERCENT: u64 = 80;
/// While a writer waits, idle reclaimers look again this often: the reserve may have grown, or another drive may hang.
const LOOK_AGAIN: Duration = Duration::from_millis(100);
/// How many segments it can take to make a drive's headroom.
const HEADROOM_SEGMENTS: usize = HEADROOM_UNITS / SEGMENT_UNITS + 1;
/// Writers hold memory that reads need too, so they do not wait for a drive that has taken this long over one segment.
const REFUSED_AFTER: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Space {
    state: Mutex<State>,
    /// Apart from `state`, so that readers never wait for a decision.
    segments: RwLock<HashMap<SegmentId, Arc<Segment>>>,
    /// Wakes threads: the reclaimers, and those who wait for them.
    changed: Condvar,
    /// Wakes writers.
    room: Notify,
    pub limit_wanted: Notify,
}

pub struct Limits {
    /// Of the drives that take writes.
    pub capacity_bytes: u64,
    /// The whole cluster's quota, and what this node may use of it. The capacity, for a bucket without one.
    pub quota_bytes: u64,
    pub room_bytes: u64,
    pub when_full: WhenFull,
}

pub struct Victim {
    pub segment: Arc<Segment>,
    pub plan: Plan,
    pub allowance: Allowance,
}

/// Withdraws a writer's demand, also if it is cancelled.
struct Demand<'a>(&'a Space, Request);

impl Drop for Demand<'_> {
    fn drop(&mut self) {
        self.0.withdraw(&mut self.0.state.lock(), &self.1);
    }
}

impl Space {
    pub fn segment(&self, id: SegmentId) -> Option<Arc<Segment>> {
        self.segments.read().get(&id).cloned()
    }

    /// `segments` are those that the index has on the drive, oldest first.
    pub fn add_drive(&self, drive: Arc<Drive>, segments: Vec<Arc<Segment>>) {
        let mut space = DriveSpace::new(drive);
        let state = &mut *self.state.lock();
        for segment in segments {
            segment.units.read().iter().for_each(|unit| _ = space.free.remove(unit));
            space.reserve_for(segment.unit_count());
            state.last_sequence = state.last_sequence.max(segment.sequence);
            state.buckets.entry(segment.bucket).or_default().used_bytes += segment.len() as u64;
            self.segments.write().insert(segment.id(), segment.clone());
            space.logs.entry(segment.bucket).or_default().segments.push_back(segment);
        }
        state.drives.push(space);
        self.wake_all();
    }

    pub fn set_policies(&self, policies: &[BucketPolicy]) {
        let state = &mut *self.state.lock();
        state.may_evict = true;
        let policies: HashMap<_, _> = policies.iter().map(|policy| (policy.id, policy)).collect();
        for &id in policies.keys() {
            state.buckets.entry(id).or_default();
        }
        for (id, bucket) in &mut state.buckets {
            bucket.set_policy(policies.get(id).copied());
        }
        state.forget_idle_buckets();
        self.wake_all();
    }

    pub fn limits(&self, bucket: BucketId) -> Limits {
        let state = self.state.lock();
        let capacity_bytes = state.serving_drives().map(|space| space.drive.layout.capacity_bytes).sum();
        let (quota, room, when_full) =
            state.buckets.get(&bucket).map(|it| (it.quota_bytes, it.room_bytes(), it.when_full)).unwrap_or_default();
        let [quota_bytes, room_bytes] = [quota, room].map(|bytes| bytes.unwrap_or(capacity_bytes));
        Limits { capacity_bytes, quota_bytes, room_bytes, when_full }
    }

    pub fn contents(&self, bucket: BucketId) -> Arc<Contents> {
        self.state.lock().buckets.entry(bucket).or_default().contents.clone()
    }

    /// The pinned bytes of each bucket that have expired and are still in the index.
    pub fn expired_pins(&self, now_ms: u64) -> Vec<(BucketId, u64)> {
        let state = self.state.lock();
        let all = state.buckets.iter().map(|(id, bucket)| (*id, bucket.contents.expired_pinned_bytes(now_ms)));
        all.filter(|(_, bytes)| *bytes > 0).collect()
    }

    /// With every partition counted once.
    pub fn quota_usage(&self, now_ms: u64) -> Vec<QuotaUsage> {
        let usage = |(&bucket, space): (_, &BucketSpace)| QuotaUsage {
            bucket,
            counted_bytes: space.contents.live_bytes(now_ms),
            level_bytes: space.level_bytes(now_ms),
            wanted_bytes: if let Some((bytes, Lack::Quota)) = space.wanted { bytes as u64 } else { 0 },
        };
        self.state.lock().buckets.iter().filter(|(_, bucket)| bucket.quota_bytes.is_some()).map(usage).collect()
    }

    pub fn set_limits(&self, limits: impl IntoIterator<Item = (BucketId, Limit)>) {
        let mut state = self.state.lock();
        for (id, limit) in limits {
            if let Some(bucket) = state.buckets.get_mut(&id) {
                bucket.set_limit(limit);
            }
        }
        self.wake_all();
    }

    /// If `segment` is among the next to be evicted, waits until its drive has the free space that it aims for. That
    /// space is made behind the writers, so it could cost an object its first chunks just after its put.
    pub async fn wait_for_headroom(&self, segment: &Segment) {
        let mut freed_before = None;
        loop {
            let room = self.room.notified();
            {
                let state = self.state.lock();
                let Some(space) = state.drives.iter().find(|space| space.drive.id == segment.drive.id) else { return };
                let oldest = space.logs.get(&segment.bucket).into_iter().flat_map(|log| &log.segments);
                let is_next = oldest.take(HEADROOM_SEGMENTS).any(|other| other.id() == segment.id());
                // Whatever is evicted after that makes room for later writes.
                let has_made_room = space.freed - *freed_before.get_or_insert(space.freed) > HEADROOM_SEGMENTS as u64;
                let is_idle = || space.reclaiming.is_none() && state.victim(space, unix_ms()).is_none();
                if !is_next || has_made_room || state.closed || is_idle() {
                    return;
                }
                self.changed.notify_all();
            }
            room.await;
        }
    }

    /// Gives a record its place, and waits for room while `is_healthy` allows. A bucket's waiters go in order.
    /// A writer calls this on a worker.
    pub async fn place(&self, request: Request, is_healthy: impl Fn() -> Result<()>) -> Result<Placement> {
        let line = {
            let state = &mut *self.state.lock();
            let bucket = state.buckets.entry(request.bucket).or_default();
            let (line, has_waiters) = (bucket.line.clone(), bucket.wanted.is_some());
            if !has_waiters && let Ok(placement) = self.append(state, &request, state.wanted_room())? {
                return Ok(placement);
            }
            line
        };
        // The first in line may be waiting for the very segment that is being drained.
        let _turn = if matches!(request.source, Source::Drained(_)) { None } else { Some(line.lock().await) };
        let _demand = Demand(self, request);
        loop {
            let room = self.room.notified();
            is_healthy()?;
            if let Some(placement) = self.place_or_demand(&request)? {
                return Ok(placement);
            }
            match request.source {
                // If every reclaimer is held up, nothing else wakes it to give up.
                Source::Writer { .. } => _ = select(pin!(room), pin!(headrace_ring::sleep(REFUSED_AFTER / 8))).await,
                Source::Carried(_) | Source::Drained(_) => room.await,
            }
        }
    }

    /// `None` if it is worth waiting.
    fn place_or_demand(&self, request: &Request) -> Result<Option<Placement>> {
        let state = &mut *self.state.lock();
        // Its own reclaimer is the one that would have to make room.
        if matches!(request.source, Source::Drained(from) if state.drive(from).is_some_and(|it| it.is_serving())) {
            return Err(Error::unavailable("the drive is no longer being removed"));
        }
        // Small writes would otherwise take each unit as it is freed, and a large one would never fit.
        let larger_bytes = Some(state.wanted_room()).filter(|&wanted| wanted > request.bytes);
        let lack = match self.append(state, request, larger_bytes.unwrap_or(0))? {
            Ok(placement) => {
                // Under this lock, or a reclaimer would evict for a demand that has been met.
                self.withdraw(state, request);
                return Ok(Some(placement));
            }
            Err(lack) => lack,
        };
        if state.set_wanted(request, Some(lack)) {
            self.changed.notify_all();
        }
        let bucket = &state.buckets[&request.bucket];
        let quota = bucket.quota_bytes.unwrap_or(u64::MAX);
        let can_wait = match lack {
            Lack::Quota if request.bytes as u64 > quota => false,
            Lack::Quota if !bucket.is_limit_final() => {
                self.limit_wanted.notify_one();
                true
            }
            Lack::Room if larger_bytes.is_some() => true,
            _ => {
                let mut helpers = state.making_room(request.bucket, lack, unix_ms()).peekable();
                match helpers.peek().copied() {
                    Some(first) if helpers.all(|space| space.is_held_up_for(REFUSED_AFTER)) => {
                        return Err(first.drive.too_slow());
                    }
                    Some(_) => true,
                    // Live bytes fall without this lock, so the quota may have room by now.
                    None if lack == Lack::Quota && state.can_have_quota(request, unix_ms()) => {
                        self.room.notify_waiters();
                        true
                    }
                    None => false,
                }
            }
        };
        if can_wait {
            return Ok(None);
        }
        // What stood in the way, such as a pin, may be gone by the next write.
        state.drives.iter_mut().filter(|space| space.is_serving()).for_each(|space| space.stuck.clear());
        Err(no_room(lack, quota))
    }

    fn withdraw(&self, state: &mut State, request: &Request) {
        if state.set_wanted(request, None) {
            self.room.notify_waiters();
        }
    }

    /// For a reclaimer, which must not wait for itself.
    pub fn place_now(&self, request: Request) -> Result<Placement> {
        self.append(&mut self.state.lock(), &request, 0)?.map_err(|_| no_room(Lack::Room, 0))
    }

    fn append(&self, state: &mut State, request: &Request, leave_bytes: usize) -> Result<Result<Placement, Lack>> {
        if state.closed {
            return Err(error::closed());
        }
        if state.removed.contains(&request.bucket) {
            return Err(error::bucket_removed());
        }
        let mut opened = false;
        let placed = state.append(request, leave_bytes, |sequence, drive, contents| {
            let mut segments = self.segments.write();
            *sequence += 1;
            while *sequence as u32 == 0 || segments.contains_key(&SegmentId(*sequence as u32)) {
                *sequence += 1;
            }
            let segment =
                Segment::new(*sequence, (request.bucket, contents), request.stream, drive.clone(), Vec::new());
            segments.insert(segment.id(), segment.clone());
            opened = true;
            segment
        });
        // Once a segment is often enough: the headroom is two.
        if opened {
            self.changed.notify_all();
        }
        Ok(placed)
    }

    /// Lets the next pack go on from `end`, in the page whose first bytes are `tail`.
    pub fn keep_tail(&self, segment: &Segment, end: usize, tail: &[u8]) {
        let mut state = self.state.lock();
        let Some(log) = state.drive(segment.drive.id).and_then(|space| space.logs.get_mut(&segment.bucket)) else {
            return;
        };
        if let Some(open) = log.open.iter_mut().flatten().find(|open| open.segment.id() == segment.id())
            && segment.len() == end
        {
            open.tail = tail.to_vec();
        }
    }

    /// Blocks until the drive has a segment to free, and closes it. `None` once the drive or the store is gone.
    pub fn next_victim(&self, drive: DriveId) -> Option<Victim> {
        let mut state = self.state.lock();
        let (segment, plan) = loop {
            let space = state.drives.iter().find(|space| space.drive.id == drive).filter(|_| !state.closed)?;
            if let Some((segment, plan)) = state.victim(space, unix_ms()) {
                break (segment.clone(), plan);
            }
            // A writer may be waiting for a victim that has since been pinned.
            self.room.notify_waiters();
            if state.wanted().next().is_some() {
                self.changed.wait_for(&mut state, LOOK_AGAIN);
            } else {
                self.changed.wait(&mut state);
            }
        };
        let space = state.drive(drive)?;
        space.reclaiming = Some((segment.clone(), Instant::now()));
        for open in &mut space.logs.get_mut(&segment.bucket)?.open {
            open.take_if(|open| open.segment.id() == segment.id());
        }
        Some(Victim { allowance: state.buckets[&segment.bucket].allowance, segment, plan })
    }

    /// The index has let go of the segment for good, and its readers have finished.
    pub fn release(&self, segment: &Segment, carried_bytes: u64) {
        self.segments.write().remove(&segment.id());
        let state = &mut *self.state.lock();
        let bucket = state.buckets.entry(segment.bucket).or_default();
        bucket.used_bytes -= segment.len() as u64;
        bucket.allowance.spend(carried_bytes);
        if let Some(space) = state.drive(segment.drive.id) {
            space.free.extend(segment.units.read().iter());
            space.logs.entry(segment.bucket).or_default().segments.retain(|other| other.id() != segment.id());
            space.logs.retain(|_, log| !log.segments.is_empty());
            space.reclaiming = None;
            space.freed += 1;
            space.stuck.clear();
        }
        self.wake_all();
    }

    /// The segment could not be emptied. With a `pause` it is tried again after that, else once another was freed.
    pub fn give_up(&self, segment: &Segment, pause: Option<Duration>) {
        let mut state = self.state.lock();
        // The bucket's removal waits for this segment, and nothing else need ever be freed.
        let pause = pause.or(state.removed.contains(&segment.bucket).then_some(Duration::ZERO));
        if let Some(space) = state.drive(segment.drive.id) {
            space.reclaiming = None;
            space.stuck.extend(pause.is_none().then(|| segment.id()));
        }
        self.wake_all();
        if let Some(pause) = pause {
            self.changed.wait_while_for(&mut state, |state| !state.closed, pause);
        }
    }

    /// Call after a drive error: if the drive has failed, its reclaimer has work.
    pub fn wake_if_failed(&self, drive: &Drive) {
        if !drive.is_readable() {
            let _state = self.state.lock();
            self.wake_all();
        }
    }

    fn wake_all(&self) {
        self.changed.notify_all();
        self.room.notify_waiters();
    }

    pub fn drives(&self) -> Vec<Arc<Drive>> {
        self.state.lock().drives.iter().map(|space| space.drive.clone()).collect()
    }

    pub fn drive_stats(&self) -> Vec<DriveStats> {
        let stats = |DriveSpace { drive, free, .. }: &DriveSpace| DriveStats {
            id: drive.id,
            path: drive.path.clone(),
            state: drive.state(),
            capacity_bytes: drive.layout.capacity_bytes,
            used_bytes: ((drive.layout.units().len() - free.len()) * drive.unit_bytes()) as u64,
            reads: drive.counters(Io::Read).get(),
            writes: drive.counters(Io::Write).get(),
        };
        self.state.lock().drives.iter().map(stats).collect()
    }

    /// Each bucket's drive space, and how much of it is live.
    pub fn used_bytes(&self, now_ms: u64) -> Vec<(BucketId, u64, u64)> {
        let state = self.state.lock();
        state.buckets.iter().map(|(id, bucket)| (*id, bucket.used_bytes, bucket.contents.live_bytes(now_ms))).collect()
    }

    pub fn check_open(&self) -> Result<()> {
        if self.state.lock().closed { Err(error::closed()) } else { Ok(()) }
    }

    /// Ends all waiting. Nothing is written after this, so a reclaimer need not wait for readers or writers.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.closed = true;
        for (segment, _) in state.drives.iter().filter_map(|space| space.reclaiming.as_ref()) {
            segment.writers.abandon();
            segment.readers.abandon();
        }
        self.wake_all();
    }

    /// Lets go of the drives, which unlocks each once its last transfer has ended.
    pub fn clear(&self) {
        self.state.lock().drives.clear();
        self.segments.write().clear();
    }
}

fn no_room(lack: Lack, quota_bytes: u64) -> Error {
    let full = |problem: String| Error::new(Kind::Full, problem);
    match lack {
        Lack::Quota => full(format!(
            "this does not fit the bucket's quota of {}, and nothing in it may be evicted; \
             raise the quota, or remove or unpin objects",
            ByteSize(quota_bytes)
        )),
        Lack::Room => full("the drives are full of kept or pinned objects; remove some, or add capacity".into()),
        Lack::Drive => Error::unavailable("this node has no working drive; add one with `headrace drive add`"),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::DriveState;
    use crate::drive::Setting;
    use crate::drive::superblock::Layout;
    use crate::segment::Stream;

    const REQUEST: Request = Request {
        bucket: BucketId(1),
        bytes: 4 << 20,
        packed: false,
        stream: Stream::Fresh,
        source: Source::Writer { avoid: None, is_moving: false },
    };

    fn space_with_one_chunk() -> Arc<Space> {
        let setting = Setting { transfer_pool_bytes: 0, workers: 1, faults: None };
        let drive = Drive::new(DriveId(1), "drive".into(), Layout::for_capacity(128 << 20), None, &setting);
        drive.change_state(DriveState::Missing, DriveState::Serving);
        let space = Arc::new(Space::default());
        space.add_drive(drive, Vec::new());
        space.place_now(REQUEST).unwrap();
        space
    }

    fn use_up_room(space: &Space) {
        let drive = &mut space.state.lock().drives[0];
        drive.reserve_for(drive.free.len());
    }

    #[test]
    fn a_writer_that_waits_again_gets_help_from_a_reclaimer_that_thought_it_was_done() {
        let (space, (found, victim)) = (space_with_one_chunk(), mpsc::channel());
        space.state.lock().set_wanted(&REQUEST, Some(Lack::Room));
        let (reclaimer, has_looked) = (space.clone(), space.room.notified());
        std::thread::spawn(move || found.send(reclaimer.next_victim(DriveId(1)).is_some()));
        futures::executor::block_on(has_looked);

        use_up_room(&space);
        assert!(space.place_or_demand(&REQUEST).unwrap().is_none());
        assert_eq!(victim.recv_timeout(Duration::from_secs(60)), Ok(true));
    }

    #[test]
    fn buckets_that_came_and_went_are_forgotten() {
        let space = space_with_one_chunk();
        for id in (2..100).map(BucketId) {
            space.set_policies(&[BucketPolicy { id, quota_bytes: Some(1), share: None, when_full: WhenFull::Keep }]);
            space.remove_bucket(id, || Ok(())).unwrap();
        }
        space.set_policies(&[]);
        assert_eq!(space.used_bytes(0), [(REQUEST.bucket, REQUEST.bytes as u64, 0)]);
        assert!(space.place_now(Request { bucket: BucketId(2), ..REQUEST }).is_err());
    }
}
