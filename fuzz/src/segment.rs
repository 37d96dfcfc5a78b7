//! A segment's row, its manifest, and a chunk's record in it. The input's first byte says which.

use headrace_proto::{BLOCK_BYTES, BucketId, ChunkId, DriveId, Version, checksum};
use headrace_store::formats::db::{self, ManifestItem, SegmentRecord};
use headrace_store::formats::record::{block_count, finish, footprint, locate};

/// Enough for records that are packed and records that are not.
const MAX_PAYLOAD_BYTES: usize = 10 * BLOCK_BYTES;

pub fn samples() -> Vec<Vec<u8>> {
    let row = SegmentRecord { sequence: 1, bucket: BucketId(2), drive: DriveId(3), units: vec![4, 500] };
    let item = db::encode(&ManifestItem { offset: 1, key: "key", version: Version(2), index: 3 });
    vec![
        [&[0][..], &db::encode(&row)].concat(),
        [&[1][..], &item, &item].concat(),
        [&[2][..], &[1, 64, 0, 1, 3, 0, 50, 0, 0], b"key"].concat(),
    ]
}

pub fn check(input: &[u8]) -> bool {
    match input {
        [0, value @ ..] => check_row(value),
        [1, page @ ..] => check_manifest(page),
        [2, plan @ ..] => check_record(plan).unwrap_or(false),
        _ => false,
    }
}

fn check_row(value: &[u8]) -> bool {
    let Ok(row) = db::decode::<SegmentRecord>(value) else { return false };
    assert!(row.units.len() <= value.len());
    let fields = |row: SegmentRecord| (row.sequence, row.bucket, row.drive, row.units);
    assert_eq!(fields(db::decode(&db::encode(&row)).unwrap()), fields(row));
    true
}

fn check_manifest(page: &[u8]) -> bool {
    let items: Vec<_> = db::manifest_items(page).take(page.len() + 1).collect();
    assert!(items.len() <= page.len() && items.iter().rev().skip(1).all(Result::is_ok), "it goes on after the end");
    let Ok(items) = items.into_iter().collect::<Result<Vec<_>, _>>() else { return false };
    let again: Vec<_> = items.iter().flat_map(db::encode).collect();
    let fields = |item: ManifestItem| (item.offset, item.key.to_owned(), item.version, item.index);
    assert!(db::manifest_items(&again).map(|item| fields(item.unwrap())).eq(items.into_iter().map(fields)));
    true
}

/// Writes a record with right checksums, damages one byte of it or none, and reads some blocks as a client would.
fn check_record(plan: &[u8]) -> Option<bool> {
    let (&[l0, l1, l2, first, count, d0, d1, d2, flip], key) = plan.split_first_chunk()?;
    let len = u32::from_le_bytes([l0, l1, l2, 0]) as usize % MAX_PAYLOAD_BYTES + 1;
    let id = ChunkId { bucket: BucketId(1), key: str::from_utf8(key).ok()?, version: Version(2), index: 3 };
    let mut record = vec![count; footprint(len, key.len())];
    let sums = checksum::sums(id, [&record[..len]]);
    finish(&mut record, len, &sums, id);
    let damaged = u32::from_le_bytes([d0, d1, d2, 0]) as usize % record.len();
    record[damaged] ^= flip;

    let first = usize::from(first) % block_count(len);
    let (payload, sums) = locate(len, &(first..block_count(len).min(first + 1 + usize::from(count))));
    let is_intact = flip == 0 || !(payload.contains(&damaged) || sums.contains(&damaged));
    let pieces = record[payload].chunks(256 * usize::from(count) + 255);
    let passes = |id, first| checksum::verify(id, first as u32, pieces.clone(), &record[sums.clone()]);
    assert_eq!(passes(id, first), is_intact);
    assert!(!passes(id, first + 1) && !passes(ChunkId { version: Version(4), ..id }, first), "a wrong place passes");
    Some(is_intact)
}
