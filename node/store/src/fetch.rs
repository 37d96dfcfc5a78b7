//! Getting blocks off a drive, while the chunk may be moved or evicted at any moment.

use std::ops::Range;
use std::time::Duration;

use bytes::Buf;
use futures::future::join;
use headrace_fabric::Buffer;
use headrace_proto::{Error, Result};
use smallvec::SmallVec;

use crate::drive::load::ReadShare;
use crate::drive::{Drive, Via, is_drive_fault};
use crate::index::{ChunkTags, Place};
use crate::record::{self, PAGE_BYTES};
use crate::segment::Segment;
use crate::store::Shared;
use crate::{BlockSums, Blocks, Io, error};

/// Readers that outlive their callers would otherwise pile up behind a drive that hangs.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// How long a reader may keep memory from other drives while it waits for its own.
const LONGEST_HOLD: Duration = Duration::from_secs(1);

/// Where the bytes go.
pub enum Memory<'a> {
    Transfer,
    /// The memory tier if it has room, else as for `Transfer`.
    Tier {
        may_evict: bool,
    },
    /// The whole pages of an unpacked chunk's payload go into this buffer, and only the rest is returned.
    Direct(&'a mut Option<Buffer>),
}

pub enum Fetched {
    Blocks(Place, Blocks),
    Absent,
    Unreadable(Place),
}

/// The aligned spans of a segment that hold some blocks, and where those end up in the buffer.
struct Plan {
    direct: Range<usize>,
    spans: SmallVec<Range<usize>, 2>,
    payload: Range<usize>,
    sums: Range<usize>,
}

impl Plan {
    fn new(segment: &Segment, place: Place, len: usize, blocks: &Range<usize>, is_direct: bool) -> Self {
        let alignment = segment.drive.read_alignment();
        let moved = |range: &Range<usize>, from: usize, to: usize| range.start + to - from..range.end + to - from;
        let (payload, sums) = record::locate(len, blocks);
        let (payload, sums) = (moved(&payload, 0, place.offset as usize), moved(&sums, 0, place.offset as usize));
        let direct = payload.start..if is_direct { payload.end - payload.len() % PAGE_BYTES } else { payload.start };
        let payload = direct.end..payload.end;
        let (front, back) = (record::aligned(&payload, alignment), record::aligned(&sums, alignment));
        let payload = moved(&payload, front.start, 0);
        if back.start <= front.end + PAGE_BYTES {
            Self {
                direct,
                payload,
                sums: moved(&sums, front.start, 0),
                spans: std::iter::once(front.start..back.end).collect(),
            }
        } else {
            Self { direct, payload, sums: moved(&sums, back.start, front.len()), spans: [front, back].into() }
        }
    }
}

impl Shared {
    /// Reads `blocks` of a chunk of `len` bytes.
    pub async fn fetch(
        &self,
        tags: ChunkTags,
        len: usize,
        blocks: &Range<usize>,
        memory: Memory<'_>,
    ) -> Result<Fetched> {
        let (mut leased, mut stale): (Option<(Buffer, Option<ReadShare>)>, _) = (None, None);
        loop {
            let entry = self.index.chunk(tags, |_| false).filter(|entry| entry.chunk_len() == len);
            let Some(place) = entry.and_then(|entry| entry.place) else { return Ok(Fetched::Absent) };
            let Some((reading, segment)) =
                self.space.segment(place.segment).and_then(|it| Some((it.readers.enter()?, it)))
            else {
                // The chunk has just been carried forward or evicted, unless the store is closing.
                if stale.replace(place) == Some(place) {
                    return Err(error::closed());
                }
                continue;
            };
            let plan = Plan::new(&segment, place, len, blocks, matches!(memory, Memory::Direct(_)));
            let needed = plan.spans.iter().map(Range::len).sum();
            leased.take_if(|(buffer, _)| buffer.len() < needed);
            let in_tier = match memory {
                Memory::Tier { may_evict } if leased.is_none() => self.tier.make_room(needed, may_evict),
                _ => None,
            };
            let resident = in_tier.is_some();
            let lease_now = || {
                let share = segment.drive.load.try_read_share(needed)?;
                Some((self.transfers.try_lease(needed)?, Some(share)))
            };
            let Some((buffer, _share)) = in_tier.map(|buffer| (buffer, None)).or(leased).or_else(lease_now) else {
                // Writers who hold the memory may be waiting for this very segment to be freed.
                drop(reading);
                let (buffer, share) = Box::pin(self.wait_for_memory(&segment.drive, needed)).await?;
                leased = Some((buffer, Some(share)));
                continue;
            };
            let rest = segment.transfer(Via::Ring, Io::Read, buffer, &plan.spans);
            let (buffer, result) = match memory {
                Memory::Direct(slot) => {
                    let target = slot.take().expect("the caller gave one");
                    let direct = segment.transfer(Via::Ring, Io::Read, target, std::slice::from_ref(&plan.direct));
                    let ((target, first), (buffer, second)) = join(direct, rest).await;
                    *slot = Some(target);
                    (buffer, first.and(second))
                }
                _ => rest.await,
            };
            return match result {
                Ok(()) => {
                    let mut data = buffer.freeze();
                    let sums = BlockSums::within(&data, plan.sums);
                    data.truncate(plan.payload.end);
                    data.advance(plan.payload.start);
                    Ok(Fetched::Blocks(place, Blocks { data, sums, resident, ..Blocks::default() }))
                }
                Err(cause) if is_drive_fault(&cause) => {
                    self.space.wake_if_failed(&segment.drive);
                    Ok(Fetched::Unreadable(place))
                }
                Err(cause) => Err(Error::unavailable(format!("cannot read {:?} now: {cause}", segment.drive.path))),
            };
        }
    }

    /// Never waits for the pool while it has a share. The drive's other readers would then queue, in order, behind
    /// every stalled client, and not in the pool, which also serves its newest waiters.
    async fn wait_for_memory(&self, drive: &Drive, bytes: usize) -> Result<(Buffer, ReadShare)> {
        loop {
            let share = drive.load.read_share(bytes, LONGEST_WAIT).await.ok_or_else(|| drive.too_slow())?;
            if let Some(buffer) = self.transfers.try_lease(bytes) {
                return Ok((buffer, share));
            }
            drop(share);
            let buffer = self.transfers.lease(bytes).await;
            if let Some(share) = drive.load.read_share(bytes, LONGEST_HOLD).await {
                return Ok((buffer, share));
            }
        }
    }
}
