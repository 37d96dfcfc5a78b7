//! The index: a table in memory for gets, and RocksDB for restarts and listing.
//!
//! Every change is a job for the one committer (`commit`), which applies the `rules` to a `batch`, writes that to
//! RocksDB, and only then shows it in the `table`.

mod batch;
mod commit;
pub mod db;
pub mod entry;
mod ghosts;
mod ledger;
mod load;
mod rules;
mod table;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;

use hashbrown::HashMap;
use headrace_proto::{BucketId, Error, Head, Result};
use parking_lot::{Mutex, RwLock};
use rocksdb::DB;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

pub use self::batch::Batch;
use self::commit::Queue;
use self::db::{Row, Step};
use self::entry::Tagger;
pub use self::entry::{ChunkState, ChunkTags, Entry, HOT_HEAT, Place, Tag};
use self::ledger::Ledger;
pub use self::rules::Loss;
use self::table::Table;
use crate::segment::Unindexed;
use crate::space::Space;
use crate::stats::Counters;
use crate::tier::Tier;
use crate::{Config, Faults, OwnedChunkId, error};

/// Past this many, a chunk is written to RocksDB without waiting for its head.
const MAX_STAGED: usize = 16_384;
/// Losses that the node has not picked up yet. Further ones are left for readers to find.
const MAX_LOST: usize = 16_384;

#[derive(Clone, Debug)]
pub struct HeadWrite {
    pub bucket: BucketId,
    pub key: String,
    pub change: Change,
    /// False where a head cannot go stale: in immutable and read-through buckets.
    pub sync: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Change {
    /// Its pin is kept whatever the limits, since it was checked where it was made.
    Put(Head),
    PutIfAbsent(Head),
    Delete,
    DeleteVersion(headrace_proto::Version),
    /// Takes the pin and the times, if the present head has this version. A pin that does not fit changes nothing.
    Update(Head),
}

/// What a chunk keeps of its object when it moves to another node.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Retention {
    pub is_pinned: bool,
    /// 0 for never, or if it is not known.
    pub expires_ms: u64,
}

/// A chunk that is on its drive, and not in the index yet.
pub struct Written {
    pub id: OwnedChunkId,
    pub entry: Entry,
    pub _counted: Unindexed,
}

pub struct Index {
    pub tagger: Tagger,
    pub table: Table,
    pub ledger: Mutex<Ledger>,
    pub lost: Mutex<Option<mpsc::Receiver<OwnedChunkId>>>,
    pub trimmer: OnceLock<Thread>,
    /// First chunks that are on the drive and wait for their head, so that both become one entry in one write.
    staged: Mutex<HashMap<Tag, Written>>,
    /// `None` while it is being opened again, and after closing.
    db: RwLock<Option<DB>>,
    path: PathBuf,
    queue: Queue,
    is_down: AtomicBool,
    why_down: Mutex<Option<Error>>,
    report_lost: mpsc::Sender<OwnedChunkId>,
    pub replicas: AtomicU8,
    faults: Option<Arc<dyn Faults>>,
    space: Arc<Space>,
    tier: Arc<Tier>,
    counters: Arc<Counters>,
}

impl Index {
    pub fn new(db: DB, config: &Config, space: Arc<Space>, tier: Arc<Tier>, counters: Arc<Counters>) -> Self {
        let (report_lost, lost) = mpsc::channel(MAX_LOST);
        Self {
            tagger: Tagger::random(),
            table: Table::new(),
            ledger: Mutex::default(),
            lost: Mutex::new(Some(lost)),
            trimmer: OnceLock::new(),
            staged: Mutex::default(),
            path: db.path().into(),
            db: RwLock::new(Some(db)),
            queue: Queue::default(),
            is_down: false.into(),
            why_down: Mutex::default(),
            report_lost,
            replicas: config.replicas.into(),
            faults: config.faults.clone(),
            space,
            tier,
            counters,
        }
    }

    /// Fails, with the reason, while the index cannot be written or after it is closed.
    pub fn check(&self) -> Result<()> {
        if self.is_down.load(Ordering::Acquire) { self.why_down.lock().clone().map_or(Ok(()), Err) } else { Ok(()) }
    }

    fn set_down(&self, why: Option<Error>) {
        let mut why_down = self.why_down.lock();
        self.is_down.store(why.is_some(), Ordering::Release);
        *why_down = why;
    }

    /// Finds a chunk, staged or not. `is_read` decides whether this adds to its heat.
    pub fn chunk(&self, tags: ChunkTags, is_read: impl FnOnce(&Entry) -> bool) -> Option<Entry> {
        self.table.chunk(tags, is_read).or_else(|| {
            let staged = tags.head.and_then(|_| self.staged.lock().get(&tags.own).map(|chunk| chunk.entry));
            // It may have moved to the table between the two looks.
            staged.or_else(|| self.table.chunk(tags, |_| false))
        })
    }

    /// Enters a chunk and then answers its writer. With `head_follows` a first chunk is staged if it can be.
    pub fn add(&self, chunk: Written, head_follows: bool, reply: oneshot::Sender<Result<()>>) {
        match if head_follows { self.stage(chunk) } else { Some(chunk) } {
            None => drop(reply.send(Ok(()))),
            Some(chunk) => self.commit_to(reply, move |batch| batch.add_chunk(chunk)),
        }
    }

    /// Gives the chunk back if it should be committed now.
    fn stage(&self, chunk: Written) -> Option<Written> {
        let tags = self.tagger.tags(chunk.id.id());
        let has_head = |(key, version)| self.table.get(key).is_some_and(|present| present.head.version == version);
        if tags.head.is_none_or(has_head) {
            return Some(chunk);
        }
        let mut staged = self.staged.lock();
        if staged.len() >= MAX_STAGED || staged.contains_key(&tags.own) {
            return Some(chunk);
        }
        staged.insert(tags.own, chunk);
        // Only the chunk that takes the last place does this, since it goes through them all.
        if staged.len() == MAX_STAGED {
            drop(staged);
            drop(self.apply(|batch| batch.adopt_staged(|_| true)));
        }
        None
    }

    pub fn wake_trimmer(&self) {
        self.trimmer.get().inspect(|trimmer| trimmer.unpark());
    }

    pub fn with_db<T>(&self, read: impl FnOnce(&DB) -> Result<T>) -> Result<T> {
        self.check()?;
        read(self.db.read().as_ref().ok_or_else(|| self.check().err().unwrap_or_else(error::closed))?)
    }

    /// `visit` must not wait for the committer, which may need RocksDB to itself.
    pub fn scan(&self, prefix: &[u8], from: &[u8], visit: impl FnMut(&[u8], &[u8]) -> Result<Step>) -> Result<()> {
        self.with_db(|db| db::scan(db, prefix, from, visit))
    }

    /// [`Self::scan`] of heads or chunks.
    pub fn scan_rows(&self, prefix: &[u8], from: &[u8], mut visit: impl FnMut(&[u8], Row) -> Step) -> Result<()> {
        self.scan(prefix, from, |key, value| Ok(visit(key, Row::decode(key, value)?)))
    }
}
