//! A drive's first page, as it is and with its checksum made right.

use headrace_proto::{ClusterId, DriveId, NodeId};
use headrace_store::Identity;
use headrace_store::formats::superblock::{Layout, MIN_CAPACITY_BYTES, Superblock};
use xxhash_rust::xxh3::xxh3_64;

const SUMMED_BYTES: usize = 80;
const STORED_BYTES: usize = SUMMED_BYTES + 8;

pub fn samples() -> Vec<Vec<u8>> {
    let sample = |capacity_bytes| {
        let (owner, layout) =
            (Identity { cluster: ClusterId(1), node: NodeId(2) }, Layout::for_capacity(capacity_bytes));
        let mut page = vec![0; STORED_BYTES];
        Superblock { owner, id: DriveId(3), claim: 4, layout }.encode(&mut page);
        page
    };
    [MIN_CAPACITY_BYTES, 1 << 44].map(sample).into()
}

pub fn check(input: &[u8]) -> bool {
    let Some(summed) = input.get(..SUMMED_BYTES) else { return check_page(input) };
    check_page(input) | check_page(&[summed, &xxh3_64(summed).to_le_bytes()].concat())
}

fn check_page(page: &[u8]) -> bool {
    let Ok(superblock) = Superblock::decode(page) else { return false };
    let mut again = [0; STORED_BYTES];
    superblock.encode(&mut again);
    assert_eq!(again, page[..STORED_BYTES], "two pages mean {superblock:?}");

    let layout = superblock.layout;
    let (units, unit_bytes) = (layout.units(), u64::from(layout.unit_bytes));
    assert!(units.start > 0 && !units.is_empty(), "{layout:?}");
    assert_eq!(u64::from(units.end), layout.capacity_bytes / unit_bytes, "{layout:?}");
    assert!(layout.can_become(layout.capacity_bytes), "{layout:?} cannot stay as it is");
    true
}
