//! The index in memory: under 80 bytes an entry at every size, and no keys.
//!
//! A shard keeps its 64-byte entries dense, in pages, so growing never copies them. Its hash table holds only their
//! positions, at 5 bytes a slot, and is kept at least a third full.

use hashbrown::HashTable;
use parking_lot::Mutex;

use super::entry::{ChunkTags, Entry, PackedEntry, SHARDS, Tag};

const PAGE_ENTRIES: usize = 64;
/// A chunk that is no longer read loses one degree each time that it is carried forward.
const MAX_HEAT: u8 = 7;

pub struct Table {
    shards: Box<[PaddedShard]>,
}

#[derive(Default)]
#[repr(align(128))]
struct PaddedShard(Mutex<Shard>);

#[derive(Default)]
struct Shard {
    positions: HashTable<u32>,
    entries: Pages,
}

#[derive(Default)]
struct Pages(Vec<Vec<PackedEntry>>);

impl Pages {
    fn len(&self) -> usize {
        self.0.last().map_or(0, |last| (self.0.len() - 1) * PAGE_ENTRIES + last.len())
    }

    fn at(&self, position: u32) -> &PackedEntry {
        &self.0[position as usize / PAGE_ENTRIES][position as usize % PAGE_ENTRIES]
    }

    fn at_mut(&mut self, position: u32) -> &mut PackedEntry {
        &mut self.0[position as usize / PAGE_ENTRIES][position as usize % PAGE_ENTRIES]
    }

    fn push(&mut self, entry: PackedEntry) {
        if self.0.last().is_none_or(|page| page.len() == PAGE_ENTRIES) {
            self.0.push(Vec::with_capacity(PAGE_ENTRIES));
        }
        self.0.last_mut().expect("just made sure of a page").push(entry);
    }

    fn pop(&mut self) -> Option<PackedEntry> {
        let entry = self.0.last_mut()?.pop();
        self.0.pop_if(|page| page.is_empty());
        entry
    }
}

fn hash(tag: &[u32; 3]) -> u64 {
    u64::from(tag[0]) << 32 | u64::from(tag[1])
}

impl Shard {
    fn find(&mut self, tag: Tag) -> Option<&mut PackedEntry> {
        let position = *self.positions.find(hash(&tag.bits), |&at| self.entries.at(at).tag == tag.bits)?;
        Some(self.entries.at_mut(position))
    }

    fn insert(&mut self, entry: PackedEntry) {
        if self.positions.len() == self.positions.capacity() {
            self.rebuild();
        }
        self.entries.push(entry);
        self.index(self.positions.len() as u32);
    }

    fn index(&mut self, position: u32) {
        let hash_at = |&at: &u32| hash(&self.entries.at(at).tag);
        self.positions.insert_unique(hash_at(&position), position, hash_at);
    }

    /// Left to itself, a table full of tombstones doubles, and ends up less than a quarter full.
    fn rebuild(&mut self) {
        let len = self.entries.len();
        self.positions = HashTable::with_capacity(len + len / 8 + 1);
        (0..len as u32).for_each(|position| self.index(position));
        self.entries.0.shrink_to_fit();
    }

    fn remove(&mut self, tag: Tag) {
        let found = self.positions.find_entry(hash(&tag.bits), |&at| self.entries.at(at).tag == tag.bits);
        let Ok(found) = found else { return };
        let (hole, _) = found.remove();
        let last = self.entries.pop().expect("the entry was just found");
        let last_position = self.positions.len() as u32;
        if let Some(position) = self.positions.find_mut(hash(&last.tag), |&at| at == last_position) {
            *position = hole;
            *self.entries.at_mut(hole) = last;
        }
        if self.positions.allocation_size() > 14 * self.positions.len() + 256 {
            self.rebuild();
        }
    }
}

impl Table {
    pub fn new() -> Self {
        Self { shards: (0..SHARDS).map(|_| PaddedShard::default()).collect() }
    }

    fn shard(&self, tag: Tag) -> &Mutex<Shard> {
        &self.shards[usize::from(tag.shard)].0
    }

    pub fn get(&self, tag: Tag) -> Option<Entry> {
        self.shard(tag).lock().find(tag).map(|entry| entry.unpack())
    }

    /// Finds a chunk and, if `is_read` says so of it, adds to its heat.
    pub fn chunk(&self, tags: ChunkTags, is_read: impl FnOnce(&Entry) -> bool) -> Option<Entry> {
        let mut shard = self.shard(tags.own).lock();
        let with_head = tags.head.and_then(|(tag, version)| shard.find(tag).filter(|it| it.unpack().holds(version)));
        let packed = match with_head {
            Some(packed) => packed,
            None => shard.find(tags.own)?,
        };
        let entry = packed.unpack();
        if entry.heat < MAX_HEAT && is_read(&entry) {
            packed.heat += 1;
        }
        Some(entry)
    }

    pub fn set(&self, tag: Tag, entry: Option<&Entry>) {
        let mut shard = self.shard(tag).lock();
        let Some(entry) = entry else { return shard.remove(tag) };
        let packed = PackedEntry::new(tag, entry);
        match shard.find(tag) {
            Some(present) => *present = packed,
            None => shard.insert(packed),
        }
    }

    /// Adds an entry that is not here yet. It is not found until its shard has been through [`Self::index_loaded`].
    pub fn load(&self, tag: Tag, entry: &Entry) {
        self.shard(tag).lock().entries.push(PackedEntry::new(tag, entry));
    }

    pub fn index_loaded(&self, shard: usize) {
        self.shards[shard].0.lock().rebuild();
    }

    /// The number of entries, and the heap that they take.
    pub fn size(&self) -> (usize, usize) {
        self.shards.iter().fold((0, 0), |(entries, bytes), shard| {
            let Shard { positions, entries: Pages(pages) } = &*shard.0.lock();
            let page_bytes = pages.len() * PAGE_ENTRIES * size_of::<PackedEntry>();
            let list_bytes = pages.capacity() * size_of::<Vec<PackedEntry>>();
            (entries + positions.len(), bytes + positions.allocation_size() + page_bytes + list_bytes)
        })
    }
}

#[cfg(test)]
mod tests {
    use headrace_proto::Version;

    use super::*;
    use crate::index::Place;
    use crate::segment::SegmentId;

    #[test]
    fn an_entry_takes_under_80_bytes_while_the_table_grows_churns_and_shrinks() {
        let mut table = Table::new();
        table.shards = Box::new([PaddedShard::default()]);
        let tag = |n: u32| {
            let mut rng = fastrand::Rng::with_seed(n.into());
            Tag { shard: 0, bits: [rng.u32(..), rng.u32(..), n] }
        };
        let entry = |n: u32| Entry::of_chunk(Version(n.into()), 1, Place { segment: SegmentId(1), offset: n }, 7);
        let (mut oldest, mut next) = (0, 0);
        // 16,000 entries fill just over half of what their table holds, where churn would make it double.
        for (steps, adds, removes) in [(16_000, 1, 0), (200_000, 1, 1), (44_000, 1, 0), (60_000, 0, 1)] {
            for _ in 0..steps {
                for _ in 0..adds {
                    table.set(tag(next), Some(&entry(next)));
                    next += 1;
                }
                for _ in 0..removes {
                    assert_eq!(table.get(tag(oldest)), Some(entry(oldest)));
                    table.set(tag(oldest), None);
                    assert_eq!(table.get(tag(oldest)), None);
                    oldest += 1;
                }
                let (entries, bytes) = table.size();
                assert_eq!(entries as u32, next - oldest);
                // One byte an entry is left for the allocator's own headers, and one page may be partly empty.
                assert!(bytes <= 79 * entries + 4608, "{bytes} bytes for {entries} entries");
            }
        }
    }
}
