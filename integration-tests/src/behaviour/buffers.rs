//! Memory that moves into a call and comes back.

use headrace::{BLOCK_BYTES, Buffer, CHUNK_BYTES, Kind, PutOptions};
use headrace_proto::frame::MAX_PIECES;

use super::{Scene, content_for};
use crate::{KIB, assert_fails};

pub(crate) const MARKER: u8 = 0xa5;

pub(crate) fn mark(bytes: &mut [u8]) {
    bytes.copy_from_slice(&vec![MARKER; bytes.len()]);
}

pub(crate) fn is_marked(bytes: &[u8]) -> bool {
    bytes == vec![MARKER; bytes.len()]
}

pub async fn every_kind_of_memory_is_filled_and_returned(scene: &Scene) {
    let (client, bucket) = (&scene.client, &scene.bucket);
    for len in [0, 100, BLOCK_BYTES + 1, 300 * KIB, CHUNK_BYTES + 100] {
        let room = len + 2 * BLOCK_BYTES;
        let kinds = [client.allocate(room).unwrap(), client.register(vec![0; room]), Buffer::from(vec![0; room])];
        for (kind, mut after) in kinds.into_iter().enumerate() {
            let key = &format!("{kind}-{len}");
            let content = content_for(key, len);
            mark(&mut after);
            let (before, mut exact) = (after.split_to(3), after.split_to(len));
            let place = (exact.address(), len);

            exact.copy_from_slice(&content.bytes());
            let (mut exact, stored) = bucket.put_from(key, exact, PutOptions::default()).await;
            assert_eq!(stored, Ok(true));
            content.check(&exact);

            mark(&mut exact);
            let (exact, found) = bucket.get_into(key, exact).await;
            assert_eq!(found, Ok(Some(len)));
            content.check(&exact);

            let (mut exact, missed) = bucket.get_into("absent", exact).await;
            assert_eq!((missed, (exact.address(), exact.len())), (Ok(None), place));

            if len > 0 {
                let (short, refused) = bucket.get_into(key, exact.split_to(len - 1)).await;
                assert_fails(refused, Kind::BufferTooSmall, &[&len.to_string(), "larger"]);
                let (short, found) = bucket.get_range_into(key, 1, short).await;
                assert_eq!(found, Ok(Some(len - 1)));
                content.check_range(1..len, &short);
            }
            let (empty, found) = bucket.get_range_into(key, len as u64 / 2, exact.split_to(0)).await;
            assert_eq!((empty.len(), found), (0, Ok(Some(0))));
            assert!(is_marked(&before) && is_marked(&after), "memory next to the buffer was written");
        }
    }
}

pub async fn scattered_memory_is_one_run_of_bytes(scene: &Scene) {
    let layouts = [
        vec![],
        vec![0, 1, 0, BLOCK_BYTES, 5, 0],
        vec![100 * KIB; 3],
        vec![37; 3 * MAX_PIECES],
        vec![CHUNK_BYTES - 1, 2, 70 * KIB],
    ];
    for (number, lens) in layouts.into_iter().enumerate() {
        let key = &format!("layout-{number}");
        let content = content_for(key, lens.iter().sum());
        // The pieces lie backwards in memory with gaps between them, and one lies outside it.
        let mut memory = scene.client.allocate(content.len + 3 * lens.len() + 1).unwrap();
        mark(&mut memory);
        let (gaps, mut pieces): (Vec<_>, Vec<_>) =
            lens.iter().rev().map(|&len| (memory.split_to(3), memory.split_to(len))).unzip();
        pieces.reverse();
        pieces.iter_mut().skip(1).take(1).for_each(|piece| *piece = vec![0; piece.len()].into());
        let places = |pieces: &[Buffer]| pieces.iter().map(|piece| (piece.address(), piece.len())).collect::<Vec<_>>();
        let joined = |pieces: &[Buffer]| pieces.iter().map(|piece| &piece[..]).collect::<Vec<_>>().concat();
        let given = places(&pieces);

        let mut rest = content.bytes();
        pieces.iter_mut().for_each(|piece| {
            let bytes = rest.split_to(piece.len());
            piece.copy_from_slice(&bytes);
        });
        let (mut pieces, stored) = scene.bucket.put_from(key, pieces, PutOptions::default()).await;
        assert_eq!(stored, Ok(true));
        content.expect_at(&scene.bucket, key).await;

        pieces.iter_mut().for_each(|piece| mark(piece));
        let (pieces, found) = scene.bucket.get_into(key, pieces).await;
        assert_eq!(found, Ok(Some(content.len)));
        content.check(&joined(&pieces));

        let offset = content.len.min(11);
        let (pieces, found) = scene.bucket.get_range_into(key, offset as u64, pieces).await;
        content.check_range(offset..content.len, &joined(&pieces)[..found.unwrap().unwrap()]);
        assert_eq!(places(&pieces), given);
        assert!(gaps.iter().all(|gap| is_marked(gap)), "memory between the pieces was written");
    }
}
