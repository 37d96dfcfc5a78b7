//! GPU memory in every call that takes buffers.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use headrace::{AnyBuffer, BLOCK_BYTES, Buffer, CHUNK_BYTES, DeviceBuffer, Kind, PutOptions};
use tokio::time::timeout;

use super::{
    Scene,
    buffers::{MARKER, is_marked},
    content_for,
    interrupted::{ended_in_time, let_transfers_end, time_a_transfer},
};
use crate::{
    KIB, MIB, assert_fails,
    gpu::{BusyStream, gpu, holding, read, read_any, write},
};

fn marked(number: usize, len: usize) -> DeviceBuffer {
    holding(number, &vec![MARKER; len])
}

fn mark(buffer: &mut DeviceBuffer) {
    write(buffer, &vec![MARKER; buffer.len()]);
}

pub async fn gpu_memory_is_filled_when_the_call_returns(scene: &Scene) {
    let bucket = &scene.bucket;
    // The last is more than one node's share of the pinned memory.
    let largest = scene.full_or_modest(17, 1) * CHUNK_BYTES + 100;
    for (number, len) in [0, 100, BLOCK_BYTES + 1, 300 * KIB, CHUNK_BYTES, largest].into_iter().enumerate() {
        let key = &format!("gpu-{len}");
        let content = scene.put(key, len).await;
        let mut after = marked(number, 3 + len + BLOCK_BYTES);
        let (before, exact) = (after.split_to(3), after.split_to(len));
        let place = (exact.address(), len);

        let (exact, found) = bucket.get_into(key, exact).await;
        assert_eq!(found, Ok(Some(len)));
        assert!(read(&exact) == content.bytes(), "the get returned before its bytes were on the GPU");

        let copy = &format!("copy-{len}");
        let (mut exact, stored) = bucket.put_from(copy, exact, PutOptions::default()).await;
        assert_eq!(stored, Ok(true));
        mark(&mut exact);
        content.expect_at(bucket, copy).await;

        let (mut exact, missed) = bucket.get_into("absent", exact).await;
        assert_eq!((missed, (exact.address(), exact.len())), (Ok(None), place));
        assert!(is_marked(&read(&exact)), "a miss left other bytes on the GPU");

        if len > 0 {
            let (short, refused) = bucket.get_into(key, exact.split_to(len - 1)).await;
            assert_fails(refused, Kind::BufferTooSmall, &[&len.to_string(), "larger"]);
            assert!(is_marked(&read(&short)), "a refused get moved bytes");
            let offset = len.min(BLOCK_BYTES + 5);
            let (short, found) = bucket.get_range_into(key, offset as u64, short).await;
            assert_eq!(found, Ok(Some(len - offset)));
            let bytes = read(&short);
            content.check_range(offset..len, &bytes[..len - offset]);
            assert!(is_marked(&bytes[len - offset..]), "bytes past the end of the object were written");
        }
        assert!(is_marked(&read(&before)) && is_marked(&read(&after)), "memory next to the buffer was written");
    }
}

pub async fn memory_on_several_gpus_and_the_host_is_one_run_of_bytes(scene: &Scene) {
    let layouts = [vec![0], vec![0, 1, 0, BLOCK_BYTES, 5, 0], vec![37; 200], vec![CHUNK_BYTES - 1, 2, 9, 70 * KIB]];
    for (number, lens) in layouts.into_iter().enumerate() {
        let key = &format!("layout-{number}");
        let content = content_for(key, lens.iter().sum());
        let pieces = |bytes: &[u8]| -> Vec<AnyBuffer> {
            let mut rest = bytes;
            let piece = |(position, &len): (usize, &usize)| match (position % 3, rest.split_off(..len).unwrap()) {
                (2, bytes) => Buffer::from(bytes.to_vec()).into(),
                (number, bytes) => holding(number, bytes).into(),
            };
            lens.iter().enumerate().map(piece).collect()
        };
        let (_, stored) = scene.bucket.put_from(key, pieces(&content.bytes()), PutOptions::default()).await;
        assert_eq!(stored, Ok(true));
        content.expect_at(&scene.bucket, key).await;

        let (filled, found) = scene.bucket.get_into(key, pieces(&vec![MARKER; content.len])).await;
        assert_eq!(found, Ok(Some(content.len)));
        let filled: Vec<_> = filled.iter().map(read_any).collect();
        assert_eq!(filled.iter().map(Vec::len).collect::<Vec<_>>(), lens);
        content.check(&filled.concat());

        let streamed = &format!("streamed-{number}");
        let mut writer = scene.bucket.writer(streamed, PutOptions::default()).await.unwrap();
        for piece in pieces(&content.bytes()) {
            writer.write(piece).await.unwrap();
        }
        assert_eq!(writer.finish().await, Ok(true));
        content.expect_at(&scene.bucket, streamed).await;
    }
}

pub async fn batches_on_gpus_have_a_result_per_key(scene: &Scene) {
    let mut lens = vec![0, CHUNK_BYTES + 1, MIB, 3 * MIB, 2 * MIB + 1];
    lens.extend((0..scene.full_or_modest(600, 20)).map(|number| 1 + number * 13));
    let keys: Vec<_> = (0..lens.len()).map(|number| format!("block-{number}")).collect();
    let contents: Vec<_> = keys.iter().zip(&lens).map(|(key, &len)| content_for(key, len)).collect();
    let somewhere = |number: usize, bytes: &[u8]| match number % 7 {
        6 => AnyBuffer::from(Buffer::from(bytes.to_vec())),
        _ => holding(number, bytes).into(),
    };
    let sources = contents.iter().enumerate().map(|(number, content)| somewhere(number, &content.bytes()));
    let stored = scene.bucket.put_many_from(keys.iter().zip(sources).collect(), PutOptions::default()).await;
    assert!(stored.iter().all(|(_, stored)| *stored == Ok(true)));
    contents[1].expect_at(&scene.bucket, &keys[1]).await;

    let mut items = vec![("absent", somewhere(0, &[MARKER; 50])), ("", somewhere(0, &[MARKER; 50]))];
    items.push((&keys[2], somewhere(1, &[MARKER; 50])));
    let roomy = |(number, len): (usize, &usize)| somewhere(number, &vec![MARKER; len + number % 2]);
    items.extend(keys.iter().map(String::as_str).zip(lens.iter().enumerate().map(roomy)));
    let mut results = scene.bucket.get_many_into(items).await;
    for ((buffer, found), content) in results.drain(3..).zip(&contents) {
        assert_eq!(found, Ok(Some(content.len)));
        let bytes = read_any(&buffer);
        content.check(&bytes[..content.len]);
        assert!(is_marked(&bytes[content.len..]));
    }
    assert!(results.iter().all(|(buffer, _)| is_marked(&read_any(buffer))), "a key without a hit got bytes");
    let outcomes: Vec<_> = results.into_iter().map(|(_, found)| found.map_err(|error| error.kind())).collect();
    assert_eq!(outcomes, [Ok(None), Err(Kind::Invalid), Err(Kind::BufferTooSmall)]);
}

pub async fn a_call_comes_after_the_work_on_its_gpu_stream(scene: &Scene) {
    const FILLED: u8 = 7;
    let bucket = &scene.bucket;
    for len in [4 * KIB, CHUNK_BYTES + 1] {
        let key = &format!("stored-{len}");
        let stored = scene.put(key, len).await;
        let object = bucket.open(key).await.unwrap().unwrap();
        let (free, _) = bucket.get_into(key, marked(0, len)).await;
        let mut memory = marked(0, 7 * len);
        let puts = ["single", "batch", "stream"].map(|name| format!("{name}-{len}"));
        let mut writer = bucket.writer(&puts[2], PutOptions::default()).await.unwrap();

        let mut stream = BusyStream::new(gpu(0));
        let [a, b, c, d, e, f, hurried] = [(); 7].map(|()| stream.fill_later(memory.split_to(len), FILLED));
        let streamed = async move {
            writer.write(f).await?;
            writer.finish().await
        };
        let mut calls = pin!(async {
            tokio::join!(
                async { bucket.get_into(key, a).await.0 },
                async { bucket.get_many_into(vec![(key, b)]).await.remove(0).0 },
                async { object.read_ranges_into(vec![(0, c)]).await.0.remove(0) },
                bucket.put(&puts[0], d),
                bucket.put_many(vec![(&puts[1], e)], PutOptions::default()),
                streamed,
            )
        });
        let meanwhile = async {
            let (hurried, late) = bucket.with_timeout(Duration::from_millis(200)).get_into(key, hurried).await;
            assert!(late.is_err(), "a call did not wait for its stream");
            assert_fails(late, Kind::TimedOut, &["CUDA stream"]);
            // A busy stream holds up only its own calls.
            let (free, found) = bucket.get_into(key, free).await;
            assert_eq!(found, Ok(Some(len)));
            (hurried, free)
        };
        let (hurried, _free) = tokio::select! {
            _ = &mut calls => panic!("a call did not wait for its stream"),
            buffers = meanwhile => buffers,
        };
        stream.finish();
        let (a, b, c, ..) = calls.await;
        [a, b, c].iter().for_each(|buffer| stored.check(&read(buffer)));
        assert!(read(&hurried) == vec![FILLED; len], "a call wrote to the GPU after its timeout");
        for key in &puts {
            assert!(bucket.get(key).await.unwrap().unwrap() == vec![FILLED; len], "{key} was read too early");
        }
    }
}

pub async fn nothing_writes_to_a_gpu_after_a_timeout(scene: &Scene) {
    let (stored, cuts) = time_a_transfer(scene).await;
    let small = scene.put("small", MIB).await;
    let (mut large, _) = scene.bucket.get_into("stored", marked(0, stored.len)).await;
    let mut returned = Vec::new();
    // A get into a GPU takes longer than the one that was timed.
    for cut in cuts.flat_map(|cut| [cut, 3 * cut]) {
        let target = marked(1, stored.len);
        let (mut target, found) = scene.bucket.with_deadline(Instant::now() + cut).get_into("stored", target).await;
        if ended_in_time(found) {
            stored.check(&read(&target));
        }
        mark(&mut target);
        returned.push(target);
    }
    let hurried = scene.bucket.with_timeout(Duration::from_millis(50));
    let (target, found) = scene.target.paused(hurried.get_into("small", marked(0, small.len))).await;
    assert_fails(found, Kind::TimedOut, &["timeout"]);
    returned.push(target);

    // On the local transport, the pinned memory of those calls now has other pages than the driver knows.
    let (_, copied) = scene.bucket.put_from("copy", holding(0, &stored.bytes()), PutOptions::default()).await;
    assert_eq!(copied, Ok(true));
    mark(&mut large);
    let (large, found) = scene.bucket.get_into("copy", large).await;
    assert_eq!(found, Ok(Some(stored.len)));
    stored.check(&read(&large));
    let_transfers_end(scene, "stored", stored).await;
    assert!(returned.iter().all(|buffer| is_marked(&read(buffer))), "a buffer was written after its call returned");
}

/// The stand-in ends the process if memory is freed under a copy.
pub async fn cancelled_gpu_calls_harm_nothing(scene: &Scene) {
    let (stored, cuts) = time_a_transfer(scene).await;
    let mut kept = marked(0, stored.len);
    for (number, cut) in cuts.flat_map(|cut| [cut, 3 * cut]).enumerate() {
        let (target, source) = (marked(0, stored.len), holding(1, &stored.bytes()));
        let key = &format!("write-{number}");
        let _ = timeout(cut, async {
            tokio::join!(scene.bucket.get_into("stored", target), scene.bucket.put(key, source))
        })
        .await;
        mark(&mut kept);
        (kept, _) = scene.bucket.get_into("stored", kept).await;
        stored.check(&read(&kept));
        scene.bucket.get(key).await.unwrap().inspect(|bytes| stored.check(bytes));
        scene.bucket.delete(key).await.unwrap();
    }
}
