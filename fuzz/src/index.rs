//! The index's rows for heads, chunks and drives. The input is the length of the key, the key, then the value.

use headrace_proto::{BucketId, ChunkId, DriveId, Head, MAX_CHUNKS, Version};
use headrace_store::formats::db::{self, DriveRecord, Row};
use headrace_store::formats::superblock::Layout;
use headrace_store::formats::{Entry, PackedEntry, Place, SegmentId, Tag};

pub fn samples() -> Vec<Vec<u8>> {
    let id = ChunkId { bucket: BucketId(1), key: "key", version: Version(2), index: 3 };
    let head = Entry::of_head(Head { version: id.version, size: 1 << 30, expires_ms: 1 << 41, ..Head::default() });
    let chunk = Entry::of_chunk(id.version, 100, Place { segment: SegmentId(4), offset: 5 }, 1 << 40);
    let layout = Layout::for_capacity(1 << 40);
    let drive = DriveRecord { id: DriveId(1), claim: 2, layout, path: "/dev/nvme0n1".into(), added: true };
    let rows = [
        (db::head_key(id.bucket, id.key), encode(&head)),
        (db::chunk_key(id), encode(&chunk)),
        (db::drive_key(drive.id), db::encode(&drive)),
    ];
    rows.map(|(key, value)| [vec![key.len() as u8], key, value].concat()).into()
}

pub fn check(input: &[u8]) -> bool {
    let row = input.split_first().and_then(|(&key_bytes, row)| row.split_at_checked(key_bytes.into()));
    match row {
        Some((key @ [db::HEAD | db::CHUNK, ..], value)) => check_entry(key, value),
        Some(([db::DRIVE, ..], value)) => check_drive(value),
        _ => false,
    }
}

fn check_entry(key: &[u8], value: &[u8]) -> bool {
    let Ok(Row { id, is_head, entry }) = Row::decode(key, value) else { return false };
    // Or else nothing could ever remove the row.
    assert_eq!(key, if is_head { db::head_key(id.bucket, id.key) } else { db::chunk_key(id) });
    assert_eq!(Row::decode(key, &encode(&entry)).unwrap().entry, entry);
    assert_eq!(PackedEntry::new(Tag { shard: 0, bits: [0; 3] }, &entry).unpack(), entry, "memory and disk differ");
    assert!(entry.head.chunk_count() <= MAX_CHUNKS, "a change to {entry:?} would visit each of its chunks");
    true
}

fn check_drive(value: &[u8]) -> bool {
    let Ok(drive) = db::decode::<DriveRecord>(value) else { return false };
    let fields = |drive: DriveRecord| (drive.id, drive.claim, drive.layout, drive.path, drive.added);
    assert_eq!(fields(db::decode(&db::encode(&drive)).unwrap()), fields(drive));
    true
}

fn encode(entry: &Entry) -> Vec<u8> {
    db::encode_entry(entry, &mut [0; _]).to_vec()
}
