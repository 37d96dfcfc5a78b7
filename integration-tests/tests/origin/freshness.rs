//! Objects that change at the origin.

use std::time::Duration;

use headrace::{BucketChange, CHUNK_BYTES, Kind};
use headrace_integration_tests::{
    Content, KIB, MIB, assert_fails, eventually,
    origins::{Fault, node_spec},
};

use crate::Site;

const HOUR_MS: u64 = 3_600_000;

#[tokio::test]
async fn by_default_the_next_get_sees_each_change() {
    let site = Site::start().await;
    for (seed, len) in [(1, KIB), (2, KIB), (3, 9 * MIB), (4, 9 * MIB), (5, 0), (6, KIB)] {
        site.publish("a", seed, len).expect_at(&site.bucket, "a").await;
    }
    site.web.delete("a");
    assert_eq!(site.bucket.get("a").await, Ok(None));
}

#[tokio::test]
async fn an_unchanged_object_keeps_its_time() {
    let site = Site::start().await;
    site.publish("a", 1, KIB);
    let first = site.bucket.stat("a").await.unwrap().unwrap();
    tokio::time::sleep(Duration::from_millis(5)).await;
    assert_eq!(site.bucket.stat("a").await, Ok(Some(first)));
}

#[tokio::test]
async fn an_object_replaced_within_a_reply_is_read_again_whole() {
    let site = Site::start().await;
    for new in [Content::new(2, 20 * MIB), Content::new(3, KIB)] {
        site.publish("a", 1, 20 * MIB);
        let mut bytes = Some(new.bytes());
        site.web.misbehave(move |request| {
            bytes.take_if(|_| request.range.is_some_and(|(first, _)| first == CHUNK_BYTES)).map(Fault::ReplaceMidway)
        });
        new.expect_at(&site.bucket, "a").await;
    }
}

#[tokio::test]
async fn an_open_object_gives_its_own_version_or_says_that_it_is_gone() {
    let site = Site::start().await;
    for new_len in [12 * MIB, 100] {
        let old = site.publish("a", 1, 12 * MIB);
        let object = site.bucket.open("a").await.unwrap().unwrap();
        old.check_range(0..MIB, &object.read(..MIB as u64).await.unwrap());
        let new = site.publish("a", 2, new_len);
        assert_fails(object.read(..).await, Kind::Gone, &["replaced"]);
        new.expect_at(&site.bucket, "a").await;
    }
}

#[tokio::test]
async fn a_trusted_head_is_served_until_a_fetch_shows_it_to_be_stale() {
    let settings = [(true, None), (false, Some(HOUR_MS))];
    for (immutable, revalidate_ms) in settings {
        let site = Site::with(|bucket| (bucket.immutable, bucket.revalidate_ms) = (immutable, revalidate_ms)).await;
        let old = site.publish("a", 1, 9 * MIB);
        site.bucket.get_range("a", ..100).await.unwrap();
        site.web.take_requests();
        let new = site.publish("a", 2, 9 * MIB);
        old.check_range(0..100, &site.bucket.get_range("a", ..100).await.unwrap().unwrap());
        assert_eq!(site.web.take_requests().len(), 0);
        new.expect_at(&site.bucket, "a").await;
    }
}

#[tokio::test]
async fn the_revalidation_period_can_be_changed_and_runs_out() {
    let site = Site::with(|bucket| bucket.revalidate_ms = Some(HOUR_MS)).await;
    site.publish("a", 1, KIB).expect_at(&site.bucket, "a").await;
    let change = BucketChange { name: "web".into(), revalidate_ms: Some(50), ..Default::default() };
    site.node.client().update_bucket(&change).await.unwrap();
    let new = site.publish("a", 2, KIB);
    tokio::time::sleep(Duration::from_millis(60)).await;
    new.expect_at(&site.bucket, "a").await;
}

#[tokio::test]
async fn an_origin_without_a_strong_etag_needs_an_immutable_bucket() {
    for tag in ["", "W/\"weak\""] {
        for immutable in [false, true] {
            let site = Site::with(|bucket| bucket.immutable = immutable).await;
            site.web.misbehave(move |_| Some(Fault::ETag(tag.into())));
            let content = site.publish("a", 1, 5 * MIB);
            match immutable {
                true => content.expect_at(&site.bucket, "a").await,
                false => assert_fails(site.bucket.get("a").await, Kind::Origin, &["ETag", "--immutable"]),
            }
        }
    }
}

#[tokio::test]
async fn servers_that_disagree_about_the_etag_are_an_error() {
    let site = Site::start().await;
    site.publish("a", 1, KIB);
    site.web.misbehave(|request| request.is_get.then(|| Fault::ETag("\"other\"".into())));
    assert_fails(site.bucket.get("a").await, Kind::Origin, &["same ETag"]);
}

#[tokio::test]
async fn expired_copies_and_heads_without_chunks_are_dropped_but_pins_stay() {
    let node = node_spec().flag("--abandon-after", "200ms").start();
    let site = Site::on(node, |_| ()).await;
    let objects = async || site.node.status().await.buckets[0].objects;
    let contents = ["kept", "seen", "expiring", "pinned"].map(|key| site.publish(key, 1, KIB));
    contents[0].expect_at(&site.bucket, "kept").await;
    assert!(site.bucket.exists("seen").await.unwrap());
    site.node.cli().ok(&["bucket", "set", "web", "--ttl", "3s"]);
    site.bucket.pin("pinned").await.unwrap().unwrap();
    contents[2].expect_at(&site.bucket, "expiring").await;
    eventually("only two are left", async || objects().await == 2).await;
    site.web.take_requests();
    contents[0].expect_at(&site.bucket, "kept").await;
    contents[3].expect_at(&site.bucket, "pinned").await;
    assert_eq!(site.web.take_gets(), 0);
}
