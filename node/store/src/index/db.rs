//! The index on disk: RocksDB's settings, and the keys and values in it. The data folder's format version covers them.

use std::ops::Range;
use std::path::{Path, PathBuf};

use headrace_proto::{BucketId, ChunkId, DriveId, Head, Result, Version};
use rocksdb::{
    BlockBasedIndexType, BlockBasedOptions, Cache, DB, DBCompressionType, DBRawIterator, Options, ReadOptions,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::entry::{ChunkState, Entry, Place};
use crate::drive::superblock::Layout;
use crate::error;

/// The first byte of a key says what it is.
pub const CHUNK: u8 = b'c';
pub const DRIVE: u8 = b'd';
pub const HEAD: u8 = b'h';
const MANIFEST: u8 = b'm';
const RECORD: u8 = b'r';
pub const SEGMENT: u8 = b's';

/// RocksDB's memory is at most three write buffers and the cache.
const WRITE_BUFFER_BYTES: usize = 24 << 20;
const CACHE_BYTES: usize = 24 << 20;
const READ_AHEAD_BYTES: usize = 256 << 10;

pub fn open(path: &Path) -> Result<DB, rocksdb::Error> {
    let mut table = BlockBasedOptions::default();
    table.set_block_cache(&Cache::new_lru_cache(CACHE_BYTES));
    table.set_block_size(16 << 10);
    table.set_cache_index_and_filter_blocks(true);
    table.set_index_type(BlockBasedIndexType::TwoLevelIndexSearch);
    let mut options = Options::default();
    options.create_if_missing(true);
    options.set_block_based_table_factory(&table);
    options.set_write_buffer_size(WRITE_BUFFER_BYTES);
    options.set_max_write_buffer_number(3);
    options.set_compression_type(DBCompressionType::None);
    options.set_max_background_jobs(4);
    options.set_max_open_files(256);
    options.set_max_manifest_file_size(16 << 20);
    // Eviction deletes as much as it writes, and listing must not wade through that.
    options.add_compact_on_deletion_collector_factory(10_000, 9_000, 0.6);
    options.set_stats_dump_period_sec(0);
    options.set_stats_persist_period_sec(0);
    options.set_keep_log_file_num(2);
    options.set_max_log_file_size(4 << 20);
    DB::open(&options, path)
}

/// RocksDB otherwise counts each comparison of keys that this thread makes, and nobody reads the counts.
pub fn stop_counting() {
    rocksdb::perf::set_perf_stats(rocksdb::PerfStatsLevel::Disable);
}

pub fn bucket_prefix(kind: u8, bucket: BucketId) -> Vec<u8> {
    [&[kind][..], &bucket.0.to_be_bytes()].concat()
}

pub fn head_key(bucket: BucketId, key: &str) -> Vec<u8> {
    [&[HEAD][..], &bucket.0.to_be_bytes(), key.as_bytes()].concat()
}

/// The version is in the value too, but here it keeps two versions of one chunk apart.
pub fn chunk_key(id: ChunkId) -> Vec<u8> {
    let (bucket, version, index) = (id.bucket.0.to_be_bytes(), id.version.0.to_be_bytes(), id.index.to_be_bytes());
    [&[CHUNK][..], &bucket, id.key.as_bytes(), &version, &index].concat()
}

pub fn drive_key(id: DriveId) -> Vec<u8> {
    [&[DRIVE][..], &id.0.to_be_bytes()].concat()
}

pub fn segment_key(sequence: u64) -> Vec<u8> {
    [&[SEGMENT][..], &sequence.to_be_bytes()].concat()
}

pub fn manifest_prefix(sequence: u64) -> Vec<u8> {
    [&[MANIFEST][..], &sequence.to_be_bytes()].concat()
}

pub fn manifest_key(sequence: u64, first_offset: u32) -> Vec<u8> {
    [&manifest_prefix(sequence)[..], &first_offset.to_be_bytes()].concat()
}

pub fn record_key(name: &str) -> Vec<u8> {
    [&[RECORD], name.as_bytes()].concat()
}

/// A head or a chunk, as read from the disk.
pub struct Row<'a> {
    /// For a head, its first chunk.
    pub id: ChunkId<'a>,
    pub is_head: bool,
    pub entry: Entry,
}

impl<'a> Row<'a> {
    pub fn decode(key: &'a [u8], value: &[u8]) -> Result<Self> {
        let entry = decode::<StoredEntry>(value)?.into_entry();
        let parse = || {
            let (&kind, rest) = key.split_first()?;
            let (bucket, rest) = rest.split_first_chunk()?;
            let (key, index) = match kind {
                HEAD => (rest, 0),
                _ => {
                    let (rest, index) = rest.split_last_chunk()?;
                    (rest.strip_suffix(&entry.head.version.0.to_be_bytes())?, u32::from_be_bytes(*index))
                }
            };
            let (bucket, key) = (BucketId(u64::from_be_bytes(*bucket)), str::from_utf8(key).ok()?);
            Some(Self { id: ChunkId { bucket, key, version: entry.head.version, index }, is_head: kind == HEAD, entry })
        };
        parse().filter(|_| entry.is_sound()).ok_or_else(|| error::index("a row is malformed"))
    }
}

/// Spelled out, so that a change to [`Head`] does not silently change the format.
#[derive(Serialize, Deserialize)]
struct StoredEntry {
    version: Version,
    size: u64,
    #[serde(with = "postcard::fixint::le")]
    checksum: u64,
    written_ms: u64,
    expires_ms: u64,
    pinned: bool,
    place: Option<Place>,
    state: ChunkState,
}

impl StoredEntry {
    fn into_entry(self) -> Entry {
        let Self { version, size, checksum, written_ms, expires_ms, pinned, place, state } = self;
        Entry { head: Head { version, size, checksum, written_ms, expires_ms, pinned }, place, state, heat: 0 }
    }
}

pub fn encode_entry<'a>(entry: &Entry, scratch: &'a mut [u8; 96]) -> &'a [u8] {
    let Entry { head: Head { version, size, checksum, written_ms, expires_ms, pinned }, place, state, .. } = *entry;
    let stored = StoredEntry { version, size, checksum, written_ms, expires_ms, pinned, place, state };
    postcard::to_slice(&stored, scratch).expect("an entry is shorter")
}

#[derive(Clone, Serialize, Deserialize)]
pub struct DriveRecord {
    pub id: DriveId,
    pub claim: u64,
    pub layout: Layout,
    /// Bytes, because a path need not be text.
    pub path: std::ffi::OsString,
    /// Added while the node ran, so its flags may not name it.
    pub added: bool,
}

impl DriveRecord {
    pub fn path(&self) -> PathBuf {
        self.path.clone().into()
    }
}

#[derive(Serialize, Deserialize)]
pub struct SegmentRecord {
    pub sequence: u64,
    pub bucket: BucketId,
    pub drive: DriveId,
    pub units: Vec<u32>,
}

/// A segment's manifest names every chunk that was put there, so that freeing it reads nothing from the drive.
/// Each batch adds one page: these, end to end.
#[derive(Serialize, Deserialize)]
pub struct ManifestItem<'a> {
    pub offset: u32,
    pub key: &'a str,
    pub version: Version,
    pub index: u32,
}

pub fn manifest_items(mut page: &[u8]) -> impl Iterator<Item = Result<ManifestItem<'_>>> {
    std::iter::from_fn(move || {
        let taken = (!page.is_empty()).then(|| postcard::take_from_bytes(std::mem::take(&mut page)))?;
        Some(taken.map_err(error::index).map(|(item, rest)| {
            page = rest;
            item
        }))
    })
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_vec(value).expect("records always encode")
}

pub fn decode<T: DeserializeOwned>(value: &[u8]) -> Result<T> {
    postcard::from_bytes(value).map_err(error::index)
}

/// What a scan does after a row.
pub enum Step {
    Next,
    Seek(Vec<u8>),
    Stop,
}

/// The key that comes right after this one.
pub fn successor(key: &[u8]) -> Vec<u8> {
    [key, &[0]].concat()
}

/// Visits, in order, the rows under `prefix` from `from` on.
pub fn scan(db: &DB, prefix: &[u8], from: &[u8], visit: impl FnMut(&[u8], &[u8]) -> Result<Step>) -> Result<()> {
    let mut options = ReadOptions::default();
    options.set_iterate_range(rocksdb::PrefixRange(prefix));
    walk(db.raw_iterator_opt(options), from.max(prefix), visit)
}

pub type Stretch = Range<Vec<u8>>;

/// Cuts the rows of `kinds` where RocksDB's files begin, and so into stretches of at most about a file a level.
pub fn stretches(db: &DB, kinds: &[u8]) -> Result<Vec<Stretch>> {
    let starts = db.live_files().map_err(error::index)?.into_iter().filter_map(|file| file.start_key);
    let mut cuts: Vec<_> = starts.chain(kinds.iter().flat_map(|&kind| [vec![kind], vec![kind + 1]])).collect();
    cuts.sort_unstable();
    cuts.dedup();
    let wanted = cuts.windows(2).filter(|ends| ends[0].first().is_some_and(|kind| kinds.contains(kind)));
    Ok(wanted.map(|ends| ends[0].clone()..ends[1].clone()).collect())
}

/// [`scan`] for rows that nobody will read again soon.
pub fn scan_once(db: &DB, stretch: &Stretch, visit: impl FnMut(&[u8], &[u8]) -> Result<Step>) -> Result<()> {
    let mut options = ReadOptions::default();
    options.set_iterate_range(stretch.clone());
    options.fill_cache(false);
    options.set_readahead_size(READ_AHEAD_BYTES);
    walk(db.raw_iterator_opt(options), &stretch.start, visit)
}

fn walk(mut rows: DBRawIterator, from: &[u8], mut visit: impl FnMut(&[u8], &[u8]) -> Result<Step>) -> Result<()> {
    stop_counting();
    rows.seek(from);
    while let Some((key, value)) = rows.item() {
        match visit(key, value)? {
            Step::Next => rows.next(),
            Step::Seek(key) => rows.seek(key),
            Step::Stop => break,
        }
    }
    rows.status().map_err(error::index)
}

pub fn all<T: DeserializeOwned>(db: &DB, kind: u8) -> Result<Vec<T>> {
    let mut records = Vec::new();
    scan(db, &[kind], &[], |_, value| {
        records.push(decode(value)?);
        Ok(Step::Next)
    })?;
    Ok(records)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::segment::SegmentId;

    #[test]
    fn a_row_that_memory_cannot_hold_or_no_key_names_is_refused() {
        let id = ChunkId { bucket: BucketId(1), key: "key", version: Version(2), index: 3 };
        let decodes = |change: fn(&mut Entry)| {
            let mut entry = Entry::of_chunk(id.version, 100, Place { segment: SegmentId(4), offset: 5 }, 6);
            change(&mut entry);
            Row::decode(&chunk_key(id), encode_entry(&entry, &mut [0; _])).is_ok()
        };
        assert!(decodes(|_| ()));
        assert!(!decodes(|entry| entry.head.version = Version(9)));
        assert!(!decodes(|entry| entry.head.size = 1 << 41));
        assert!(!decodes(|entry| entry.head.expires_ms = 1 << 48));
        assert!(!decodes(|entry| entry.place = Some(Place { segment: SegmentId(0), offset: 5 })));
    }
}
