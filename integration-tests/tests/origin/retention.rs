//! Warming, pins, eviction and bucket settings, as the CLI offers them.

use std::fs;

use headrace::Kind;
use headrace_integration_tests::{
    Content, KIB, MIB, Node, assert_fails, assert_mentions, create_bucket, create_bucket_with,
    origins::{Fault, node_spec},
};
use serde_json::json;
use tempfile::TempDir;

use crate::{Site, files};

#[tokio::test]
async fn warming_fetches_only_what_is_missing_and_evicting_undoes_it() {
    let root = TempDir::new().unwrap();
    fs::create_dir(root.path().join("small")).unwrap();
    // More than one page of a listing, and of an eviction.
    (0..4200).for_each(|number| fs::write(root.path().join(format!("small/{number}")), "text").unwrap());
    fs::write(root.path().join("large"), Content::new(1, 20 * MIB).bytes()).unwrap();
    let node = node_spec().flag("--origin-root", root.path().display()).start();
    let bucket = create_bucket_with(&node.client(), files::settings(root.path())).await;
    let run = |words: &[&str], fields: [&str; 2]| {
        let summary = node.cli().ok(&[words, &["--json"]].concat()).json();
        json!(fields.map(|field| &summary[field]))
    };
    bucket.get_range("large", ..1).await.unwrap();
    assert_eq!(run(&["warm", "files"], ["objects", "bytes"]), json!([4201, 16 * MIB + 4200 * 4]));
    assert_eq!(run(&["warm", "files/small/41"], ["kept", "bytes"]), json!([111, 0]));
    assert_eq!(node.status().await.origin_fetches, 4205);

    assert_eq!(run(&["evict", "files/small/"], ["objects", "bytes"]), json!([4200, 4200 * 4]));
    assert_eq!(node.status().await.buckets[0].used_bytes, 20 << 20);
    assert_eq!(run(&["evict", "files"], ["objects", "bytes"]), json!([1, 20 * MIB]));
    assert_eq!(run(&["warm", "files/large"], ["objects", "bytes"]), json!([1, 20 * MIB]));
    assert_mentions(node.cli().run(&["warm", "files/typo"]).exited(1).stderr, &["no key starts with"]);
    node.cli().ok(&["bucket", "rm", "files"]);
    assert!(root.path().join("large").exists());
}

#[tokio::test]
async fn a_manifest_lists_what_is_missing_or_fails_and_loads_the_rest() {
    let site = Site::start().await;
    ["a", "ab", "b c", "refused"].iter().for_each(|key| _ = site.publish(key, 1, KIB));
    let run = |words: &[&str], manifest: &str| site.node.cli().run_with_input(words, manifest.as_bytes());
    let output = run(&["warm", "web", "--manifest", "-"], "\u{feff}a\r\n\r\nabsent\r\nab\r\nb c\r\n").exited(1);
    assert_mentions(output.stderr, &["no object \"web/absent\"", "warmed 3 objects", "1 missed"]);
    site.web.misbehave(|request| request.target.ends_with("refused").then_some(Fault::Status(403)));
    assert_eq!(run(&["evict", "--manifest", "-", "--json"], "web/a\n").exited(0).json()["objects"], 1);
    let output = run(&["warm", "--manifest", "-"], "web/refused\nweb/a\nweb/ab").exited(2);
    assert_mentions(output.stderr, &["403", "warmed 1 object", "1 already there", "1 failed"]);
    assert_eq!(site.web.take_gets(), 4);
    assert_mentions(run(&["warm", "--manifest", "-"], "a\n").exited(2).stderr, &["BUCKET/KEY"]);
}

#[tokio::test]
async fn a_pin_reports_what_it_holds_apart_from_what_it_fetched() {
    let site = Site::start().await;
    site.publish("cached", 1, 3 * KIB);
    site.publish("fresh", 1, KIB);
    site.node.cli().ok(&["warm", "web/cached"]);
    let pin = |flags: &[&str]| {
        site.node
            .cli()
            .run_with_input(&[&["pin", "web", "--manifest", "-"], flags].concat(), b"cached\nfresh")
            .exited(0)
    };
    assert_mentions(pin(&[]).stderr, &["pinned 2 objects, 4.0 KiB; fetched 1.0 KiB"]);
    let again = pin(&["--json"]).json();
    assert_eq!(json!([again["pinned_bytes"], again["bytes"]]), json!([4 * KIB, 0]));
}

#[tokio::test]
async fn pins_outlast_a_flood_and_a_crash_and_are_refused_when_they_do_not_fit() {
    let mut site = Site::with(|bucket| bucket.quota_bytes = Some(48 << 20)).await;
    let (pinned, flood) = (site.publish("pinned", 1, 21 * MIB), site.publish("flood", 2, 100 * MIB));
    site.node.cli().ok(&["warm", "--pin", "web/pinned"]);
    let pinned_bytes = async |node: &Node| node.status().await.buckets[0].pinned_bytes;
    let before = pinned_bytes(&site.node).await;
    assert_mentions(site.node.cli().run(&["pin", "web/flood"]).exited(2).stderr, &["quota"]);
    site.node.restart();
    assert_eq!(pinned_bytes(&site.node).await, before);

    let bucket = site.node.client().bucket("web");
    let fetches_after_a_flood = async || {
        flood.expect_at(&bucket, "flood").await;
        site.web.take_requests();
        pinned.expect_at(&bucket, "pinned").await;
        site.web.take_gets()
    };
    assert_eq!(fetches_after_a_flood().await, 0);
    assert!(bucket.stat("pinned").await.unwrap().unwrap().pinned);
    assert_eq!(site.node.cli().ok(&["unpin", "web", "--json"]).json()["objects"], 1);
    assert_eq!(pinned_bytes(&site.node).await, 0);
    assert!(fetches_after_a_flood().await > 0);

    bucket.pin("pinned").await.unwrap();
    site.publish("pinned", 3, KIB).expect_at(&bucket, "pinned").await;
    assert_eq!(pinned_bytes(&site.node).await, 0);
}

#[tokio::test]
async fn a_bucket_that_keeps_serves_misses_without_storing_them() {
    let site = Site::start().await;
    site.node.cli().ok(&["bucket", "set", "web", "--quota", "24MiB", "--when-full", "Keep"]);
    let objects: Vec<_> = (0..40).map(|seed| (seed.to_string(), site.publish(&seed.to_string(), seed, MIB))).collect();
    let misses = async || {
        for (key, content) in &objects {
            content.expect_at(&site.bucket, key).await;
        }
        site.web.take_gets()
    };
    assert_eq!(misses().await, 40);
    assert!((16..=20).contains(&misses().await));
    site.publish("large", 1, 40 * MIB).expect_at(&site.bucket, "large").await;
    assert_eq!(site.web.take_gets(), 10);
    assert_fails(site.bucket.warm("large").await, Kind::Full, &[]);

    let settings = site.node.cli().ok(&["bucket", "set", "web", "--quota", "none", "--json"]).json();
    assert_eq!((&settings["quota_bytes"], &settings["keep_when_full"]), (&json!(null), &json!(true)));
    misses().await;
    assert_eq!(misses().await, 0);
}

#[tokio::test]
async fn a_busy_bucket_leaves_another_its_share() {
    let site = Site::on(node_spec().flag("--capacity", "128MiB").start(), |_| ()).await;
    let (quiet, content) = (create_bucket(&site.node.client(), "quiet").await, Content::new(1, 40 * MIB));
    content.put(&quiet, "a").await;
    site.publish("flood", 2, 200 * MIB);
    assert_mentions(site.node.cli().ok(&["warm", "web/flood"]).stderr, &["do not fit"]);
    content.expect_at(&quiet, "a").await;
    assert_mentions(site.node.cli().run(&["evict", "quiet"]).exited(2).stderr, &["headrace rm"]);
    assert_mentions(
        site.node.cli().run(&["bucket", "set", "quiet", "--revalidate", "1m"]).exited(2).stderr,
        &["origin"],
    );
}
