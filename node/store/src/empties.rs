//! The limit on empty objects. They lie in no segment, so no reclaimer meets them, yet each takes an index entry.

use headrace_proto::{BucketId, Error, Kind, Result};

use crate::drive::superblock::MIN_CAPACITY_BYTES;
use crate::index::db::{self, Row, Step};
use crate::store::Shared;
use crate::{ChunkState, Store, WhenFull};

/// What an empty object counts as, so that they take no more index than a drive full of small objects does.
pub const EMPTY_OBJECT_BYTES: u64 = 4096;
/// Trimming reads all of a bucket's heads, so it makes room for one part in this many of the limit.
const TRIMMED_PARTS: u64 = 8;
/// How far writers may get ahead of the trimmer, beyond twice the limit.
const MAX_LEAD: u64 = 1 << 16;
/// The age that divides the oldest from the rest is estimated from so many.
const SAMPLES: u64 = 4096;

/// A bucket's unpinned empty objects on this node.
struct Tally {
    count: u64,
    limit: u64,
    when_full: WhenFull,
}

impl Store {
    /// Whether a client may pin an empty object. Any other's pin is checked with its chunks.
    pub fn check_room_for_empty_pin(&self, bucket: BucketId) -> impl Future<Output = Result<()>> + Send + use<> {
        self.shared().index.commit(move |batch| batch.check_pin_room(bucket, EMPTY_OBJECT_BYTES))
    }

    /// Whether a client may add an empty object. [`write_head`](Self::write_head) does not ask, because a replica must
    /// take every head.
    pub fn check_room_for_empty_object(&self, bucket: BucketId) -> Result<()> {
        let Tally { count, limit, when_full } = self.shared().tally(bucket);
        match when_full {
            WhenFull::Keep if count >= limit => Err(Error::new(
                Kind::Full,
                format!(
                    "the bucket keeps {count} empty objects on this node, and each counts as 4 KiB; \
                     remove some, raise the quota, or add capacity"
                ),
            )),
            _ if count >= 2 * limit + MAX_LEAD => {
                // No stored object can wake it now, and its last try may have failed.
                self.shared().index.wake_trimmer();
                Err(Error::unavailable("empty objects are being evicted"))
            }
            _ => Ok(()),
        }
    }
}

impl Shared {
    /// The trimmer's thread. After a failure it waits to be woken, as it does when there is nothing to do.
    pub fn trim_empty_objects(&self) {
        while self.space.check_open().is_ok() {
            std::thread::park();
            while let Some((bucket, tally)) = self.bucket_to_trim()
                && self.trim(bucket, &tally).is_ok()
            {}
        }
    }

    /// The buckets that have empty objects share the capacity equally.
    fn tally(&self, bucket: BucketId) -> Tally {
        let ledger = self.index.ledger.lock();
        let count = ledger.empty_objects.get(&bucket).copied().unwrap_or(0);
        let sharers = ledger.empty_objects.len() as u64 + u64::from(count == 0);
        let limits = self.space.limits(bucket);
        let bytes = limits.quota_bytes.min(limits.capacity_bytes.max(MIN_CAPACITY_BYTES) / sharers);
        Tally { count, limit: (bytes / EMPTY_OBJECT_BYTES).max(1), when_full: limits.when_full }
    }

    fn bucket_to_trim(&self) -> Option<(BucketId, Tally)> {
        let buckets: Vec<_> = self.index.ledger.lock().empty_objects.keys().copied().collect();
        let tallies = buckets.into_iter().map(|bucket| (bucket, self.tally(bucket)));
        let over = tallies.filter(|(_, tally)| tally.when_full == WhenFull::Evict && tally.count > tally.limit);
        over.max_by_key(|(_, tally)| tally.count - tally.limit)
    }

    /// Evicts the oldest.
    fn trim(&self, bucket: BucketId, &Tally { count, limit, .. }: &Tally) -> Result<()> {
        let heads = db::bucket_prefix(db::HEAD, bucket);
        let may_go = |row: &Row| row.entry.head.size == 0 && row.entry.state != ChunkState::Pinned;
        let mut times = Vec::new();
        self.index.scan_rows(&heads, &[], |_, row| {
            times.extend((may_go(&row) && fastrand::u64(..count) < SAMPLES).then_some(row.entry.head.written_ms));
            Step::Next
        })?;
        times.sort_unstable();
        let mut excess = count - limit + limit / TRIMMED_PARTS;
        let newest_ms = times.get((times.len() as u64 * excess / count) as usize).copied().unwrap_or(u64::MAX);
        let picks = |row: &Row| {
            let goes = excess > 0 && may_go(row) && row.entry.head.written_ms <= newest_ms;
            excess -= u64::from(goes);
            goes
        };
        self.change_rows(&heads, picks, |batch, id| {
            batch.remove_head_if(id.bucket, &id.key, |head| head.version == id.version && !head.pinned);
        })
    }
}
