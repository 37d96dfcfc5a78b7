//! The memory tier, and the reads from the drives that are under way.
//!
//! A chunk is read from the drive straight into its place here, so admitting one costs no copy. The index decides
//! whether a chunk exists; this only holds bytes.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use hashbrown::HashMap;
use headrace_fabric::{Buffer, Pool};
use headrace_proto::Result;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::oneshot;

use crate::Blocks;
use crate::index::Tag;
use crate::record::PAGE_BYTES;

const SHARDS: usize = 256;
/// Each takes about 300 bytes of heap, which `--memory` does not cover.
const MAX_RESIDENTS: usize = 1 << 18;
/// How many places one admission looks at, so that no read stalls on it.
const MAX_SWEEP: usize = 256;
const MAX_HITS: u8 = 3;

type Waiter = oneshot::Sender<Result<Option<Blocks>>>;

pub struct Tier {
    pool: Pool,
    shards: Box<[PaddedShard]>,
    /// The clock: residents in the order in which they are next looked at, by tag and admission number.
    clock: Mutex<VecDeque<(Tag, usize)>>,
    admissions: AtomicUsize,
}

#[derive(Default)]
#[repr(align(128))]
struct PaddedShard(Mutex<Shard>);

#[derive(Default)]
struct Shard {
    residents: HashMap<Tag, Resident>,
    loading: HashMap<(Tag, Range<usize>), SmallVec<Waiter, 1>>,
}

impl Shard {
    fn hit(&mut self, tag: Tag, len: usize, blocks: &Range<usize>) -> Option<Blocks> {
        let resident = self.residents.get_mut(&tag).filter(|resident| resident.blocks.data.len() == len)?;
        resident.hits = MAX_HITS.min(resident.hits + 1);
        Some(Blocks { tier: crate::Tier::Memory, ..resident.blocks.slice(blocks) })
    }
}

struct Resident {
    blocks: Blocks,
    admission: usize,
    hits: u8,
}

pub enum Lookup {
    Resident(Blocks),
    /// If `is_first`, the caller must load the blocks and call [`Tier::loaded`].
    Loading {
        answer: oneshot::Receiver<Result<Option<Blocks>>>,
        is_first: bool,
    },
}

impl Tier {
    pub fn new(memory: Buffer) -> Self {
        let shards = (0..SHARDS).map(|_| PaddedShard::default()).collect();
        Self { pool: Pool::new(memory, PAGE_BYTES), shards, clock: Mutex::default(), admissions: 0.into() }
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    fn shard(&self, tag: Tag) -> &Mutex<Shard> {
        &self.shards[usize::from(tag.shard) % SHARDS].0
    }

    /// Finds `blocks` of a chunk of `len` bytes, or joins those who wait for them.
    pub fn look_up(&self, tag: Tag, len: usize, blocks: &Range<usize>) -> Lookup {
        let mut shard = self.shard(tag).lock();
        if let Some(blocks) = shard.hit(tag, len, blocks) {
            return Lookup::Resident(blocks);
        }
        let (waiter, answer) = oneshot::channel();
        let waiters = shard.loading.entry((tag, blocks.clone())).or_default();
        let is_first = waiters.is_empty();
        // Behind a drive that hangs, those who gave up would pile up.
        if waiters.len() == waiters.capacity() {
            waiters.retain(|waiter| !waiter.is_closed());
        }
        waiters.push(waiter);
        Lookup::Loading { answer, is_first }
    }

    /// [`Self::look_up`] for a caller that will not wait.
    pub fn hit(&self, tag: Tag, len: usize, blocks: &Range<usize>) -> Option<Blocks> {
        self.shard(tag).lock().hit(tag, len, blocks)
    }

    pub fn holds(&self, tag: Tag) -> bool {
        self.shard(tag).lock().residents.contains_key(&tag)
    }

    /// Answers everyone who waits for these blocks, and keeps them if they are `resident`.
    pub fn loaded(&self, tag: Tag, blocks: Range<usize>, result: Result<Option<Blocks>>) {
        let resident = result.as_ref().ok().and_then(Option::as_ref).filter(|blocks| blocks.resident);
        let resident = resident.map(|it| Resident {
            blocks: it.clone(),
            admission: self.admissions.fetch_add(1, Relaxed),
            hits: 0,
        });
        let admission = resident.as_ref().map(|resident| resident.admission);
        let mut shard = self.shard(tag).lock();
        shard.residents.extend(resident.map(|resident| (tag, resident)));
        let mut waiters = shard.loading.remove(&(tag, blocks)).unwrap_or_default();
        drop(shard);
        if let Some(admission) = admission {
            self.clock.lock().push_back((tag, admission));
        }
        let last = waiters.pop();
        waiters.into_iter().for_each(|waiter| drop(waiter.send(result.clone())));
        drop(last.map(|waiter| waiter.send(result)));
    }

    /// Memory for a chunk that is to stay. Only a chunk that `is_hot` may push others out.
    pub fn make_room(&self, len: usize, is_hot: bool) -> Option<Buffer> {
        let mut evicted_bytes = 0;
        for _ in 0..MAX_SWEEP {
            // Removed chunks keep their place on the clock until the hand comes by.
            let has_place = self.clock.lock().len() < MAX_RESIDENTS;
            if has_place && let Some(buffer) = self.pool.try_lease(len) {
                return Some(buffer);
            }
            // Readers may still hold what was evicted, or the gaps may not be next to each other.
            if has_place && !is_hot || evicted_bytes > 4 * len {
                return None;
            }
            evicted_bytes += self.advance_hand(is_hot)?;
        }
        None
    }

    /// Looks at one place on the clock. Returns the bytes evicted, or `None` if there is no point in going on.
    fn advance_hand(&self, may_evict: bool) -> Option<usize> {
        let (tag, admission) = self.clock.lock().pop_front()?;
        let mut shard = self.shard(tag).lock();
        let Some(resident) = shard.residents.get_mut(&tag).filter(|it| it.admission == admission) else {
            return Some(0);
        };
        if resident.hits == 0 && may_evict {
            let evicted = shard.residents.remove(&tag);
            drop(shard);
            return evicted.map(|resident| resident.blocks.data.len().max(PAGE_BYTES));
        }
        resident.hits -= u8::from(may_evict);
        drop(shard);
        self.clock.lock().push_back((tag, admission));
        may_evict.then_some(0)
    }

    /// Whether a chunk would be admitted without pushing another out.
    pub fn has_room(&self, len: usize) -> bool {
        self.make_room(len + 2 * PAGE_BYTES, false).is_some()
    }

    pub fn peek(&self, tag: Tag) -> Option<Blocks> {
        self.shard(tag).lock().residents.get(&tag).map(|resident| resident.blocks.clone())
    }

    pub fn remove(&self, tag: Tag) {
        let removed = self.shard(tag).lock().residents.remove(&tag);
        drop(removed);
    }
}
