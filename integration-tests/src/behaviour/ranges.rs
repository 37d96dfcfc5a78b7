//! Many ranges of one version in one call.

use headrace::{AnyBuffer, BLOCK_BYTES, Buffer, CHUNK_BYTES, Head, Kind, Place, Version};

use super::{Scene, buffers::MARKER};
use crate::{
    KIB, assert_fails,
    gpu::{holding, read_any},
    seeded,
};

pub async fn random_ranges_are_exact_on_the_host_and_on_gpus(scene: &Scene) {
    let content = scene.put("ranges", scene.full_or_modest(2, 1) * CHUNK_BYTES + 300 * KIB + 7).await;
    let (object, bytes) = (scene.bucket.open("ranges").await.unwrap().unwrap(), content.bytes());
    let mut random = seeded();
    for round in 0..scene.full_or_modest(24, 4) {
        let (mut ranges, mut expected, mut end) = (Vec::new(), Vec::new(), 0);
        for _ in 0..random.usize(..16) {
            let near_an_edge = random.choice([CHUNK_BYTES, bytes.len()]).unwrap() - random.usize(..2 * BLOCK_BYTES);
            // Ranges that start where the last one ended are read in place together.
            let offsets = [end, end, near_an_edge, random.usize(..=bytes.len())];
            let offset = random.choice(offsets).unwrap();
            let lens: Vec<_> =
                (0..random.usize(1..4)).map(|_| random.choice([0, 1, 700, 40 * KIB, 150 * KIB]).unwrap()).collect();
            let len = lens.iter().sum::<usize>();
            let width = random.choice([3, 1000, 20 * KIB]).unwrap();
            let stride = width + random.choice([0, 0, 0, 5, 9 * KIB, 200 * KIB]).unwrap();
            let rows = bytes[offset..].chunks(stride).map(|row| &row[..width.min(row.len())]);
            let mut wanted = rows.take(len.div_ceil(width)).collect::<Vec<_>>().concat();
            wanted.truncate(len);
            end = offset + wanted.len();

            let piece = |&len: &usize| match random.usize(..round % 3 + 1) {
                0 => AnyBuffer::from(Buffer::from(vec![MARKER; len])),
                number => holding(number, &vec![MARKER; len]).into(),
            };
            let place = Place::strided(offset as u64, width as u64, stride as u64).unwrap();
            ranges.push((place, lens.iter().map(piece).collect::<Vec<_>>()));
            expected.push((lens, wanted));
        }
        let (buffers, found) = object.read_ranges_into(ranges).await;
        assert_eq!(found, Ok(expected.iter().map(|(_, wanted)| wanted.len()).collect()));
        for (pieces, (lens, mut wanted)) in buffers.iter().zip(expected) {
            let pieces: Vec<_> = pieces.iter().map(read_any).collect();
            assert_eq!(pieces.iter().map(Vec::len).collect::<Vec<_>>(), lens);
            wanted.resize(lens.iter().sum(), MARKER);
            assert!(pieces.concat() == wanted, "in round {round}");
        }
    }
}

pub async fn ranges_fail_together_and_give_their_buffers_back(scene: &Scene) {
    let content = scene.put("ranges", 300 * KIB).await;
    let object = scene.bucket.open("ranges").await.unwrap().unwrap();
    let ranges = |last: usize| [0, 200 * KIB, last].map(|offset| (offset as u64, Buffer::from(vec![MARKER; 9]))).into();
    let untouched = |buffers: Vec<Buffer>| buffers.len() == 3 && buffers.iter().all(|it| **it == [MARKER; 9]);

    let (buffers, found) = object.read_ranges_into(ranges(content.len + 1)).await;
    assert_fails(found, Kind::OutOfRange, &["past the end"]);
    assert!(untouched(buffers));
    assert_fails(Place::strided(0, 5, 4), Kind::Invalid, &["at most the stride"]);

    let vanished = Head { version: Version::random(), ..*object.head() };
    let (buffers, found) =
        scene.bucket.open_version("ranges", vanished).await.unwrap().read_ranges_into(ranges(7)).await;
    assert_fails(found, Kind::Gone, &["open it again"]);
    assert!(untouched(buffers));
}
