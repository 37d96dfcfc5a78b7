//! Calls on one key.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, future::join_all};
use headrace::{BLOCK_BYTES, BucketInfo, CHUNK_BYTES, Kind, ListOptions, PutOptions};

use super::{STRIPE_BYTES, Scene, around, content_for, crc};
use crate::{Content, KIB, MIB, assert_fails, create_bucket_with, eventually};

pub async fn sizes_around_every_boundary_come_back_whole(scene: &Scene) {
    // Besides the format's units: a page, and the sizes at which the SDK and the store change their ways.
    let small = [1, 4 * KIB, BLOCK_BYTES, 2 * BLOCK_BYTES, 32 * KIB, 64 * KIB, 128 * KIB, 256 * KIB, MIB, CHUNK_BYTES];
    let large = [CHUNK_BYTES + BLOCK_BYTES, 2 * CHUNK_BYTES, STRIPE_BYTES].into_iter().flat_map(around);
    let large = scene.full_or_modest(large.chain([2 * STRIPE_BYTES + 1]).collect(), vec![STRIPE_BYTES + 1]);
    let mut buffer = scene.client.allocate(large[large.len() - 1]).unwrap();
    for len in small.into_iter().flat_map(around).chain(large) {
        let key = format!("size-{len}");
        let content = scene.put(&key, len).await;
        content.expect_at(&scene.bucket, &key).await;

        let found;
        (buffer, found) = scene.bucket.get_into(&key, buffer).await;
        content.check(&buffer[..found.unwrap().unwrap()]);

        let head = scene.bucket.stat(&key).await.unwrap().unwrap();
        assert_eq!((head.size, head.checksum, head.expires_ms), (len as u64, crc(&buffer[..len]), 0));
    }
}

pub async fn ranges_around_every_boundary_are_exact(scene: &Scene) {
    let bucket = &scene.bucket;
    let mut buffer = scene.client.allocate(2 * BLOCK_BYTES + 3).unwrap();
    let lens = vec![0, 1, 3 * BLOCK_BYTES + 5, 100 * KIB, STRIPE_BYTES + BLOCK_BYTES + 5];
    for len in scene.full_or_modest(lens, vec![0, 1, CHUNK_BYTES + BLOCK_BYTES + 5]) {
        let key = &format!("size-{len}");
        let content = scene.put(key, len).await;
        let object = bucket.open(key).await.unwrap().unwrap();
        let edges = [1, BLOCK_BYTES, CHUNK_BYTES, STRIPE_BYTES, len.max(1)].into_iter().flat_map(around);
        for start in edges.filter(|start| *start <= len) {
            for wanted in [0, 1, 2, BLOCK_BYTES - 1, BLOCK_BYTES, BLOCK_BYTES + 2] {
                let (range, asked) = (start..start + wanted, start as u64..(start + wanted) as u64);
                content.check_range(range.clone(), &bucket.get_range(key, asked.clone()).await.unwrap().unwrap());
                content.check_range(range, &object.read(asked).await.unwrap());
            }
            let (range, found, read);
            range = start..start + buffer.len();
            (buffer, found) = bucket.get_range_into(key, start as u64, buffer).await;
            content.check_range(range.clone(), &buffer[..found.unwrap().unwrap()]);
            buffer.fill(0);
            (buffer, read) = object.read_into(start as u64, buffer).await;
            content.check_range(range, &buffer[..read.unwrap()]);
        }
        let third = len / 3;
        content.check_range(third..len, &bucket.get_range(key, third as u64..).await.unwrap().unwrap());
        content.check_range(0..third + 1, &bucket.get_range(key, ..=third as u64).await.unwrap().unwrap());

        for past in [len as u64 + 1, u64::MAX] {
            assert_fails(bucket.get_range(key, past..).await, Kind::OutOfRange, &["past the end", &len.to_string()]);
            assert_fails(object.read(past..).await, Kind::OutOfRange, &["past the end"]);
        }
    }
    assert_eq!(bucket.get_range("absent", 5..9).await, Ok(None));
}

pub async fn puts_and_deletes_say_what_they_changed(scene: &Scene) {
    let (bucket, elsewhere) = (&scene.bucket, &scene.other_client().bucket(scene.bucket.name()));
    for (len, next_len) in [(0, 9), (100, 0), (200 * KIB, CHUNK_BYTES + 1), (CHUNK_BYTES + 1, 100)] {
        let key = &format!("size-{len}");
        assert_eq!((bucket.get(key).await, bucket.stat(key).await), (Ok(None), Ok(None)));
        assert!(bucket.open(key).await.unwrap().is_none());
        assert_eq!(bucket.delete(key).await, Ok(false));

        let (first, second) = (Content::new(1, len), Content::new(2, next_len));
        assert_eq!(bucket.put_if_absent(key, first.bytes()).await, Ok(true));
        let head = elsewhere.stat(key).await.unwrap().unwrap();
        assert_eq!(elsewhere.put_if_absent(key, second.bytes()).await, Ok(false));
        first.expect_at(elsewhere, key).await;

        assert_eq!(elsewhere.put(key, second.bytes()).await, Ok(!scene.immutable));
        if scene.immutable { first } else { second }.expect_at(bucket, key).await;
        assert_eq!(bucket.stat(key).await.unwrap().unwrap().version == head.version, scene.immutable);

        assert_eq!((bucket.exists(key).await, bucket.delete(key).await), (Ok(true), Ok(true)));
        assert_eq!((elsewhere.exists(key).await, elsewhere.get(key).await), (Ok(false), Ok(None)));
        assert_eq!(elsewhere.delete(key).await, Ok(false));
        first.put(bucket, key).await.expect_at(elsewhere, key).await;
    }
}

pub async fn one_of_racing_conditional_puts_wins(scene: &Scene) {
    let buckets = [scene.bucket.clone(), scene.other_client().bucket(scene.bucket.name())];
    for (round, len) in [100, 100 * KIB].repeat(4).into_iter().enumerate() {
        let key = &format!("race-{round}");
        // In an immutable bucket, a key must mean the same bytes to everyone.
        let content = |racer: usize| Content::new(if scene.immutable { 0 } else { racer as u64 }, len);
        let puts = join_all((0..8).map(|racer| buckets[racer % 2].put_if_absent(key, content(racer).bytes()))).await;
        let winners: Vec<_> = (0..puts.len()).filter(|&racer| puts[racer].clone().unwrap()).collect();
        assert_eq!(winners.len(), 1, "{puts:?}");
        content(winners[0]).expect_at(&scene.bucket, key).await;
    }
}

pub async fn streams_write_atomically_and_read_in_order(scene: &Scene) {
    let bucket = &scene.bucket;
    let longest = scene.full_or_modest(STRIPE_BYTES, CHUNK_BYTES) + CHUNK_BYTES + 7;
    for (len, piece) in [(0, 1), (1000, 7), (CHUNK_BYTES, CHUNK_BYTES), (CHUNK_BYTES + 1, 999_983), (longest, 5 * MIB)]
    {
        let key = &format!("size-{len}");
        let content = content_for(key, len);
        let filled = async || {
            let mut writer = bucket.writer(key, PutOptions::default()).await.unwrap();
            for start in (0..len).step_by(piece) {
                writer.write(content.range(start..start + piece)).await.unwrap();
            }
            writer
        };
        drop(filled().await);
        let writer = filled().await;
        assert_eq!(bucket.get(key).await, Ok(None), "visible before it was finished");
        assert_eq!(writer.finish().await, Ok(true));

        let object = bucket.open(key).await.unwrap().unwrap();
        assert_eq!((object.key(), object.size(), object.head().checksum), (&**key, len as u64, crc(&content.bytes())));
        for range in [0..len + 1, len / 3..len - len / 5] {
            let pieces: Vec<_> = object.stream(range.start as u64..range.end as u64).try_collect().await.unwrap();
            content.check_range(range, &pieces.concat());
        }
        assert_fails(object.stream(len as u64 + 1..).next().await.unwrap(), Kind::OutOfRange, &[]);
        assert_eq!(filled().await.finish().await, Ok(!scene.immutable));
    }
}

pub async fn an_open_object_keeps_its_version(scene: &Scene) {
    for len in [100, CHUNK_BYTES + 100] {
        let key = &format!("size-{len}");
        let opened = scene.put(key, len).await;
        let object = scene.bucket.open(key).await.unwrap().unwrap();
        let check = async || match object.read(..).await {
            Ok(bytes) => opened.check(&bytes),
            failed => assert_fails(failed, Kind::Gone, &["open it again"]),
        };
        scene.bucket.delete(key).await.unwrap();
        check().await;
        let current = Content::new(opened.seed + u64::from(!scene.immutable), len).put(&scene.bucket, key).await;
        check().await;
        // Reporting the old version as lost must leave the new one alone.
        current.expect_at(&scene.bucket, key).await;
    }
}

pub async fn objects_expire(scene: &Scene) {
    const BRIEF_MS: u64 = 200;
    let ttl = |ms| PutOptions::default().ttl(Duration::from_millis(ms));
    let brief = create_bucket_with(&scene.client, BucketInfo { ttl_ms: Some(BRIEF_MS), ..scene.sibling() }).await;
    for (bucket, short, long) in
        [(&scene.bucket, ttl(BRIEF_MS), PutOptions::default()), (&brief, Default::default(), ttl(3_600_000))]
    {
        assert_eq!(bucket.put_with("long", "stays", long).await, Ok(true));
        assert_eq!(bucket.put_with("longest", "stays", ttl(u64::MAX)).await, Ok(true));
        for key in ["put-again", "delete", "short"] {
            assert_eq!(bucket.put_with(key, "goes", short).await, Ok(true));
        }
        tokio::time::sleep(Duration::from_millis(BRIEF_MS)).await;
        eventually("the object expires", async || bucket.get("short").await.unwrap().is_none()).await;
        assert_eq!(bucket.exists_many(&["short", "long", "longest"]).await, [Ok(false), Ok(true), Ok(true)]);
        let listed: Vec<_> =
            bucket.list(ListOptions::default()).map_ok(|entry| entry.name).try_collect().await.unwrap();
        assert_eq!(listed, ["long", "longest"]);
        assert_eq!(bucket.delete("delete").await, Ok(false));
        assert_eq!(bucket.put_with("put-again", "goes", long.if_absent(true)).await, Ok(true));
        assert_eq!(bucket.get("put-again").await.unwrap().unwrap(), "goes");
    }
    let head = brief.stat("long").await.unwrap().unwrap();
    assert_eq!(head.expires_ms - head.written_ms, 3_600_000);
    scene.client.remove_bucket(brief.name()).await.unwrap();
}
