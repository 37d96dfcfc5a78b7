use futures::FutureExt;
use futures::future::join_all;
use headrace_fabric::{Buffer, Region};
use headrace_proto::{BLOCK_BYTES, CHUNK_BYTES, Kind, checksum};

use crate::rig::*;

#[test]
fn a_range_has_the_right_bytes_and_reads_little_more() {
    Rig::started(&[64 * MIB]).run(async |client| {
        let read_bytes = || client.0.stats().drives[0].reads.bytes as usize;
        for size in [1, 8191, 8193, 40 * KIB + 3, 64 * KIB, 64 * KIB + 1, MIB + 7, CHUNK_BYTES] {
            let object = Object::new(BUCKET, "é".repeat(size % 512 + 1), size);
            client.put(&object).await.unwrap();
            let mut bytes = vec![0; size];
            object.fill(0, &mut bytes);
            let count = size.div_ceil(BLOCK_BYTES) as u32;
            // From the drive, and after the whole has been read, from memory.
            for is_warm in [false, true] {
                for first in [0, count / 3, count / 2, count.saturating_sub(3), count - 1, count, count + 9] {
                    let before = read_bytes();
                    let blocks = client.0.read(object.chunk(0), first..first + 2).await.unwrap().unwrap();
                    let at = |block: u32| (block as usize * BLOCK_BYTES).min(size);
                    assert!(blocks.data == bytes[at(first)..at(first + 2)], "{size} bytes, block {first}");
                    assert!(checksum::verify(object.chunk(0), first, [&blocks.data[..]], &blocks.sums));
                    assert!(read_bytes() - before <= if is_warm { 0 } else { 32 * KIB }, "{size} bytes, block {first}");
                }
                assert!(client.hits(&object).await);
            }
        }
    });
}

#[test]
fn concurrent_readers_share_one_read_even_if_the_first_gives_up() {
    Rig::started(&[32 * MIB]).run(async |client| {
        let object = &client.put_many(BUCKET, "", 1, MIB).await[0];
        assert!(client.0.read(object.chunk(0), 0..4).now_or_never().is_none());
        let reads = join_all((0..20).map(|_| client.0.read(object.chunk(0), 0..4))).await;
        assert!(reads.into_iter().all(|blocks| blocks.unwrap().unwrap().data.len() == 4 * BLOCK_BYTES));
        assert!(client.0.stats().drives[0].reads.bytes < 5 * BLOCK_BYTES as u64);
    });
}

#[test]
fn the_tier_keeps_what_is_read_often_through_a_scan_and_frees_what_is_deleted() {
    Rig::started(&[64 * MIB]).run(async |client| {
        let is_resident = async |it: &Object| client.0.read(it.chunk(0), 0..512).await.unwrap().unwrap().resident;
        let scanned = client.put_many(BUCKET, "scan", 160, 200 * KIB).await;
        let hot = client.put_many(BUCKET, "hot", 10, 200 * KIB).await;
        client.count_hits(&scanned[..80]).await;
        assert!(!is_resident(&hot[0]).await, "one read may not push anything out");
        for _ in 0..6 {
            client.count_hits(&hot).await;
        }
        client.count_hits(&scanned[80..]).await;
        let misses = client.0.stats().tier_misses;
        assert_eq!(client.count_hits(&hot).await, 10);
        assert_eq!(client.0.stats().tier_misses, misses);

        for object in scanned.iter().chain(&hot) {
            drop(client.0.write_head(object.change(headrace_store::Change::Delete)));
        }
        client.0.put_record("barrier", Vec::new()).await.unwrap();
        assert_eq!((client.0.stats().tier_used_bytes, client.0.stats().index_entries), (0, 0));
    });
}

#[test]
fn small_puts_share_writes_and_pages() {
    Rig::started(&[32 * MIB]).run(async |client| {
        client.put_many(BUCKET, "batch", 64, 4 * KIB).await;
        assert!(client.0.stats().drives[0].writes.count <= 4);
        let before = client.0.usage()[&BUCKET].drive_bytes;
        for number in 0..100 {
            client.put(&Object::new(BUCKET, number, 100)).await.unwrap();
        }
        assert!(client.0.usage()[&BUCKET].drive_bytes - before < 100 * 150);
        assert_eq!(client.0.stats().index_entries, 164);
    });
}

#[test]
fn malformed_writes_are_refused() {
    Rig::started(&[32 * MIB]).run(async |client| {
        let object = Object::new(BUCKET, "a", 10);
        for (key, len) in [("", 1), (&*"k".repeat(1025), 1), ("a", 0), ("a", CHUNK_BYTES + 1)] {
            let refused = client.0.reserve(Object::new(BUCKET, key, 1).chunk(0), len).await;
            assert_eq!(refused.unwrap_err().kind(), Kind::Invalid);
        }
        let incoming = client.0.reserve(object.chunk(0), 10).await.unwrap();
        assert_eq!(client.0.write(object.chunk(0), &[0; 7], incoming, false).await.unwrap_err().kind(), Kind::Invalid);
        assert!(!client.0.has_chunk(object.chunk(0)));
    });
}

#[test]
fn a_read_into_the_callers_memory_writes_only_the_payload() {
    Rig::started(&[64 * MIB]).run(async |client| {
        // With the tier full, large chunks go straight from the drive.
        let filler = client.put_many(BUCKET, "filler", 200, 65 * KIB).await;
        client.count_hits(&filler).await;
        let mut memory = Buffer::from(Region::anonymous(2 * CHUNK_BYTES).unwrap());
        let mut direct_reads = 0;
        for size in [100, 64 * KIB, 72 * KIB + 1, MIB, CHUNK_BYTES - 1] {
            let object = &client.put_many(BUCKET, "", 1, size).await[0];
            let mut bytes = vec![0; size];
            object.fill(0, &mut bytes);
            for (blocks, skew) in [(0..512, 0), (1..3, 0), (9..512, 0), (1..512, 8)] {
                let at = |block: u32| (block as usize * BLOCK_BYTES).min(size);
                let expected = &bytes[at(blocks.start)..at(blocks.end)];
                memory.fill(0xee);
                let mut front = memory.split_to(skew);
                let (target, landed) = client.0.read_into(object.chunk(0), blocks.clone(), memory).await;
                let landed = landed.unwrap().unwrap();
                let (placed, rest) = expected.split_at(landed.placed);
                assert!(target[..placed.len()] == *placed && landed.data == rest);
                assert!(target[placed.len()..][..16 * KIB] == [0xee; 16 * KIB]);
                direct_reads += usize::from(!placed.is_empty());
                assert!(checksum::verify(object.chunk(0), blocks.start, [expected], &landed.sums));
                front.join(target).unwrap();
                memory = front;
            }
        }
        assert!(direct_reads >= 4);
    });
}
