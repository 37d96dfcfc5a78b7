//! Filling the table from RocksDB at start, on several cores.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use hashbrown::HashMap;
use headrace_proto::Result;

use super::Index;
use super::db::{self, Row, Step, Stretch};
use super::entry::SHARDS;
use super::ledger::Ledger;
use crate::segment::{Segment, SegmentId};
use crate::{error, record};

const MAX_THREADS: usize = 8;

type Segments = HashMap<SegmentId, Arc<Segment>>;

impl Index {
    /// Also works out how full each of `segments` is.
    pub fn load(&self, segments: &Segments) -> Result<()> {
        let stretches = self.with_db(|rows| db::stretches(rows, &[db::HEAD, db::CHUNK]))?;
        in_parallel(stretches.len(), |number| self.load_stretch(&stretches[number], segments))?;
        // One shard at a time fits the CPU's cache, where finding each entry's slot as it came would miss it.
        in_parallel(SHARDS, |shard| {
            self.table.index_loaded(shard);
            Ok(())
        })
    }

    fn load_stretch(&self, stretch: &Stretch, segments: &Segments) -> Result<()> {
        let mut ledger = Ledger::default();
        let load_row = |key: &[u8], value: &[u8]| {
            let Row { id, is_head, entry } = Row::decode(key, value)?;
            let mut segment = None;
            if let Some(place) = entry.place {
                let found = segments.get(&place.segment).ok_or_else(|| error::index("a segment is missing"))?;
                let end = place.offset as usize + record::footprint(entry.chunk_len(), id.key.len());
                if end > found.len() {
                    found.end.fetch_max(end, Relaxed);
                }
                segment = Some(&**found);
            }
            ledger.count(1, id, is_head, &entry, segment);
            let tag = self.tagger.key(id.bucket, id.key);
            self.table.load(if is_head { tag } else { self.tagger.chunk(tag, id.version, id.index) }, &entry);
            Ok(Step::Next)
        };
        self.with_db(|rows| db::scan_once(rows, stretch, load_row))?;
        self.ledger.lock().merge(ledger);
        Ok(())
    }
}

/// Does `work` for each number below `count`. This thread takes part, so it needs no other to start.
fn in_parallel(count: usize, work: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    let next = AtomicUsize::new(0);
    let take_part = || {
        std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&number| number < count).try_for_each(&work)
    };
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    thread::scope(|scope| {
        let helpers: Vec<_> =
            (1..threads).flat_map(|_| thread::Builder::new().spawn_scoped(scope, take_part)).collect();
        helpers.into_iter().fold(take_part(), |result, helper| result.and(helper.join().expect("loading panicked")))
    })
}
