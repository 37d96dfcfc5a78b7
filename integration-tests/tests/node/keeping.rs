//! What a node must keep although it is short of room: whatever is new, pinned or merely beside garbage.

use std::time::Duration;

use futures::future::join_all;
use headrace::{Bucket, BucketInfo, CHUNK_BYTES, Kind, PutOptions};
use headrace_integration_tests::{Content, KIB, MIB, Node, create_bucket, create_bucket_with, eventually};

fn node(capacity_bytes: usize) -> Node {
    Node::spec().flag("--capacity", capacity_bytes).start()
}

async fn used_bytes(node: &Node) -> usize {
    node.status().await.buckets.iter().map(|bucket| bucket.used_bytes as usize).sum()
}

async fn put_each(bucket: &Bucket, prefix: &str, count: usize, len: usize) -> Vec<String> {
    let keys: Vec<_> = (0..count).map(|number| format!("{prefix}{number}")).collect();
    for key in &keys {
        Content::new(1, len).put(bucket, key).await;
    }
    keys
}

async fn missing(bucket: &Bucket, keys: &[String]) -> usize {
    bucket.get_many(keys).await.into_iter().filter(|found| found.as_ref().unwrap().is_none()).count()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_losers_of_a_race_to_put_take_no_room() {
    let (node, content) = (node(256 * MIB), Content::new(1, 5 * MIB));
    let immutable = BucketInfo { name: "immutable".into(), immutable: true, ..Default::default() };
    let buckets = [create_bucket_with(&node.client(), immutable).await, create_bucket(&node.client(), "mutable").await];
    let keys: Vec<_> = (0..10).map(|number| number.to_string()).collect();
    for bucket in &buckets {
        let racers: Vec<_> = (0..8).map(|_| node.client().bucket(bucket.name())).collect();
        for key in &keys {
            let stored = join_all(racers.iter().map(|racer| racer.put_if_absent(key, content.bytes()))).await;
            assert_eq!(stored.into_iter().filter(|stored| *stored == Ok(true)).count(), 1);
        }
    }
    assert_eq!((missing(&buckets[0], &keys).await, missing(&buckets[1], &keys).await), (0, 0));
    assert_eq!(used_bytes(&node).await, 20 * content.len);
}

#[tokio::test]
async fn a_put_that_is_dropped_or_refused_takes_no_room() {
    let node = node(256 * MIB);
    let settings = BucketInfo { name: "keeps".into(), keep_when_full: true, ..Default::default() };
    let bucket =
        create_bucket_with(&node.client(), BucketInfo { quota_bytes: Some(40 * MIB as u64), ..settings }).await;
    let kept = Content::new(1, 20 * MIB).put(&bucket, "kept").await;
    assert_eq!(bucket.put("refused", Content::new(2, 30 * MIB).bytes()).await.unwrap_err().kind(), Kind::Full);
    assert_eq!(used_bytes(&node).await, kept.len);

    let mut writer = bucket.writer("dropped", PutOptions::default()).await.unwrap();
    writer.write(Content::new(3, 3 * CHUNK_BYTES).bytes()).await.unwrap();
    eventually("its first chunks are stored", async || used_bytes(&node).await == kept.len + 2 * CHUNK_BYTES).await;
    drop(writer);
    // The sweep that would find them otherwise waits for longer than this does.
    eventually("they are given up", async || used_bytes(&node).await == kept.len).await;
}

#[tokio::test]
async fn an_object_of_nearly_the_whole_drive_is_kept_or_refused() {
    // The last chunk leaves less free than the node aims for, and opens no segment, which would start an eviction.
    let (mut node, chunks) = (node(1028 * MIB), 236);
    let (bucket, chunk) = (create_bucket(&node.client(), "huge").await, Content::new(1, CHUNK_BYTES).bytes());
    for chunks in [chunks, chunks - 4] {
        let put = async {
            let mut writer = bucket.writer("huge", PutOptions::default()).await?;
            for _ in 0..chunks {
                writer.write(chunk.clone()).await?;
            }
            writer.finish().await
        };
        match put.await {
            Err(error) if chunks == 236 => assert_eq!(error.kind(), Kind::Full, "{error}"),
            stored => {
                assert_eq!(stored, Ok(true));
                node.restart();
                Content::new(2, KIB).put(&bucket, "wakes the reclaimer").await;
                tokio::time::sleep(Duration::from_secs(1)).await;
                assert!(bucket.get_range("huge", ..CHUNK_BYTES as u64).await.unwrap() == Some(chunk.clone()));
            }
        }
    }
}

#[tokio::test]
async fn expired_objects_go_before_live_ones_and_their_pins_hold_no_room() {
    const LEN: usize = 128 * KIB;
    let node = node(128 * MIB);
    let (bucket, other) = (create_bucket(&node.client(), "mixed").await, create_bucket(&node.client(), "other").await);
    let (options, mut lasting) = (PutOptions::default().ttl(Duration::from_secs(10)), Vec::new());
    // Live objects take 80% of the drive in the end, so only the expired ones can make room.
    for number in 0..450 {
        lasting.extend(put_each(&bucket, &format!("lasting/{number}/"), 1, LEN).await);
        let key = format!("expiring/{number}");
        bucket.put_with(&key, Content::new(1, LEN).bytes(), options).await.unwrap();
        bucket.pin(&key).await.unwrap();
    }
    eventually("all have expired", async || !bucket.exists("expiring/449").await.unwrap()).await;
    tokio::time::sleep(Duration::from_secs(1)).await;

    let pinned = put_each(&other, "", 370, LEN).await;
    for key in &pinned {
        other.pin(key).await.unwrap().expect("it was just put");
    }
    assert_eq!(missing(&bucket, &lasting).await, 0);
}

#[tokio::test]
async fn in_a_full_cache_an_object_that_was_just_put_can_be_pinned() {
    const LEN: usize = 100 * KIB;
    let node = node(64 * MIB);
    let (filler, bucket) = (create_bucket(&node.client(), "filler").await, create_bucket(&node.client(), "pins").await);
    put_each(&filler, "", 700, LEN).await;
    for round in 0..56 {
        let keys = put_each(&bucket, &format!("{round}/"), 8, LEN).await;
        put_each(&filler, &format!("{round}/"), 2, LEN).await;
        for key in keys {
            assert!(bucket.pin(&key).await.unwrap().is_some(), "{key} was evicted");
        }
    }
}

#[tokio::test]
async fn each_of_many_buckets_in_a_full_cache_keeps_its_newest_object() {
    let node = node(128 * MIB);
    let client = node.client();
    let names: Vec<_> = (0..300).map(|number| format!("bucket-{number}")).collect();
    let buckets = join_all(names.iter().map(|name| create_bucket(&client, name))).await;
    for round in 0..12 {
        for bucket in &buckets {
            Content::new(round, 50 * KIB).put(bucket, &round.to_string()).await;
        }
    }
    let found = join_all(buckets.iter().map(|bucket| bucket.exists("11"))).await;
    assert_eq!(found.into_iter().filter(|exists| *exists != Ok(true)).count(), 0);
    assert!(used_bytes(&node).await < 12 * 300 * 50 * KIB, "the cache was not full");
}
