//! Buckets, status, and calls that are refused.

use std::{future::poll_fn, pin::pin, task::Poll, time::Duration};

use headrace::{BucketInfo, CHUNK_BYTES, Client, Kind, ListOptions, MAX_KEY_BYTES, PutOptions, Transport};

use super::Scene;
use crate::{Content, GIB, assert_fails, create_bucket_with, eventually};

pub async fn buckets_are_separate_and_listed(scene: &Scene) {
    let client = &scene.client;
    let settings = BucketInfo { quota_bytes: Some(GIB as u64), ttl_ms: Some(3_600_000), ..scene.sibling() };
    let made = client.create_bucket(settings.clone()).await.unwrap();
    assert_eq!(made, BucketInfo { id: made.id, ..settings.clone() });
    assert_fails(client.create_bucket(settings).await, Kind::AlreadyExists, &[&made.name]);
    assert!(client.list_buckets().await.unwrap().contains(&made));
    let sibling = scene.other_client().bucket(&made.name);
    assert_eq!(sibling.info().await.as_ref(), Ok(&made));

    let content = scene.put("key", 100).await;
    assert_eq!(sibling.get("key").await, Ok(None));
    assert_eq!(sibling.put("key", "other").await, Ok(true));
    client.remove_bucket(&made.name).await.unwrap();
    eventually("the bucket is unlisted", async || !client.list_buckets().await.unwrap().contains(&made)).await;
    content.expect_at(&scene.bucket, "key").await;

    let (reports, asked) = (client.status().await.unwrap(), client.config().transport);
    assert_eq!(reports.len(), scene.target.nodes.len());
    let mut objects = 0;
    for report in reports {
        assert!(asked == report.route.unwrap().transport || asked == Transport::Auto);
        let usage = report.status.unwrap().buckets.into_iter().find(|usage| usage.name == scene.bucket.name());
        objects += usage.map_or(0, |usage| usage.objects as usize);
    }
    assert!((1..=scene.target.nodes.len()).contains(&objects), "one object is counted {objects} times");
}

pub async fn a_bucket_made_again_starts_empty(scene: &Scene) {
    let (bucket, admin) = (create_bucket_with(&scene.client, scene.sibling()).await, scene.other_client());
    // Each kind of call in turn is the first to find out, while the handle still knows the old bucket.
    for first_call in ["get", "exists", "list", "delete", "put"] {
        bucket.put("key", "old").await.unwrap();
        admin.remove_bucket(bucket.name()).await.unwrap();
        let remade = create_bucket_with(&admin, scene.sibling()).await;
        match first_call {
            "get" => assert_eq!(bucket.get("key").await, Ok(None)),
            "exists" => assert_eq!(bucket.exists_many(&["key"]).await, [Ok(false)]),
            "list" => assert_eq!(bucket.list_page(&ListOptions::default()).await.unwrap().entries, []),
            "delete" => assert_eq!(bucket.delete("key").await, Ok(false)),
            _ => {
                assert_eq!(bucket.put("key", "new").await, Ok(true));
                assert_eq!(remade.get("key").await, Ok(Some("new".into())));
            }
        }
    }
    admin.remove_bucket(bucket.name()).await.unwrap();
    assert_fails(bucket.get("key").await, Kind::NoSuchBucket, &[]);
}

pub async fn a_get_that_races_its_buckets_replacement_has_the_new_size(scene: &Scene) {
    let (bucket, admin) = (create_bucket_with(&scene.client, scene.sibling()).await, scene.other_client());
    let mut stored = Content::new(0, CHUNK_BYTES + 10).put(&bucket, "key").await;
    for len in [CHUNK_BYTES + 20, 10] {
        // Polled once and woken, the get has a head that it has yet to look at.
        let (mut get, mut asked) = (pin!(bucket.get("key")), false);
        let head_arrives = poll_fn(|context| match std::mem::replace(&mut asked, true) {
            false => get.as_mut().poll(context).map(|_| panic!("the get did not wait for its node")),
            true => Poll::Ready(()),
        });
        head_arrives.await;
        admin.remove_bucket(bucket.name()).await.unwrap();
        let remade = create_bucket_with(&admin, scene.sibling()).await;
        stored = Content::new(stored.seed + 1, len).put(&remade, "key").await;
        stored.check(&get.await.unwrap().expect("the new bucket has the key"));
    }
    admin.remove_bucket(bucket.name()).await.unwrap();
}

pub async fn bad_calls_name_their_fix(scene: &Scene) {
    let (client, bucket) = (&scene.client, &scene.bucket);
    let kept = scene.put("kept", 100).await;

    let (unknown, words) = (client.bucket("unknown"), &["unknown", "bucket create"]);
    assert_fails(unknown.get("key").await, Kind::NoSuchBucket, words);
    assert_fails(unknown.put("key", "bytes").await, Kind::NoSuchBucket, words);
    assert_fails(unknown.get_many(&["key"]).await.remove(0), Kind::NoSuchBucket, words);
    assert_fails(unknown.list_page(&ListOptions::default()).await, Kind::NoSuchBucket, words);
    assert_fails(client.remove_bucket("unknown").await, Kind::NoSuchBucket, &["unknown"]);
    let misnamed = BucketInfo { name: "Not/Plain".into(), ..Default::default() };
    assert_fails(client.create_bucket(misnamed).await, Kind::Invalid, &["lower-case"]);

    for key in [String::new(), "k".repeat(MAX_KEY_BYTES + 1), "é".repeat(100_000)] {
        assert_fails(bucket.get(&key).await, Kind::Invalid, &["1,024"]);
        assert_fails(bucket.put(&key, "bytes").await, Kind::Invalid, &["1,024"]);
        assert_fails(bucket.stat(&key).await, Kind::Invalid, &["1,024"]);
        assert_fails(bucket.delete(&key).await, Kind::Invalid, &["1,024"]);
    }
    let (start, end) = (9, 5);
    assert_fails(bucket.get_range("kept", start..end).await, Kind::Invalid, &["ends before"]);
    let no_life = PutOptions::default().ttl(Duration::ZERO);
    assert_fails(bucket.put_with("kept", "bytes", no_life).await, Kind::Invalid, &["time to live"]);

    let mut config = client.config().clone();
    config.token = Some("wrong".into());
    let stranger = Client::new(config).unwrap();
    assert_fails(stranger.bucket(bucket.name()).delete("kept").await, Kind::Unauthenticated, &["HEADRACE_TOKEN"]);
    assert_fails(stranger.remove_bucket(bucket.name()).await, Kind::Unauthenticated, &["HEADRACE_TOKEN"]);

    kept.expect_at(bucket, "kept").await;
}
