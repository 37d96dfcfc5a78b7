//! Origins that throttle, break off, stall and refuse.

use std::time::Duration;

use futures::future::join_all;
use headrace::Kind;
use headrace_integration_tests::{
    Content, KIB, MIB, assert_fails, create_bucket_with, eventually,
    origins::{Fault, Web, node_spec},
};

use crate::Site;

#[tokio::test]
async fn passing_faults_are_retried() {
    let site = Site::on(node_spec().flag("--origin-stall", "500ms").start(), |_| ()).await;
    let faults: [fn() -> Fault; 5] =
        [|| Fault::Status(503), || Fault::Status(429), || Fault::Truncate, || Fault::Stall, || Fault::StallMidway];
    for (seed, fault) in (1..).zip(faults) {
        for len in [100 * KIB, 5 * MIB] {
            let (content, mut is_first) = (site.publish("a", seed, len), [true; 2]);
            // The first HEAD and the first GET.
            site.web.misbehave(move |request| std::mem::take(&mut is_first[usize::from(request.is_get)]).then(fault));
            content.expect_at(&site.bucket, "a").await;
            assert!(site.web.take_gets() > len.div_ceil(headrace::CHUNK_BYTES));
        }
    }
}

#[tokio::test]
async fn lasting_faults_are_errors_and_never_misses() {
    let site = Site::on(node_spec().flag("--origin-stall", "500ms").start(), |_| ()).await;
    let hurried = site.bucket.with_timeout(Duration::from_millis(700));
    let faults: [fn() -> Fault; 4] = [|| Fault::Status(503), || Fault::Truncate, || Fault::Stall, || Fault::ShortRange];
    for (seed, fault) in (1..).zip(faults) {
        let (content, key) = (site.publish(&seed.to_string(), seed, 5 * MIB), seed.to_string());
        site.web.misbehave(move |request| request.is_get.then(fault));
        let error = hurried.get(&key).await.unwrap_err();
        // On a busy machine the client's deadline may pass before the node's answer arrives.
        assert!(matches!(error.kind(), Kind::Origin | Kind::TimedOut), "{error}");
        assert!(site.web.take_requests().len() < 50, "it did not back off");
        site.web.behave();
        content.expect_at(&site.bucket, &key).await;
    }
    for status in [401, 403, 405] {
        site.web.misbehave(move |_| Some(Fault::Status(status)));
        assert_fails(site.bucket.get("1").await, Kind::Origin, &[&status.to_string()]);
        assert_fails(site.bucket.stat("absent").await, Kind::Origin, &[&status.to_string()]);
    }
}

#[tokio::test]
async fn a_server_without_ranges_serves_only_objects_of_one_chunk() {
    let site = Site::start().await;
    site.web.misbehave(|_| Some(Fault::IgnoreRange));
    site.publish("small", 1, MIB).expect_at(&site.bucket, "small").await;
    site.publish("large", 2, 5 * MIB);
    assert_fails(site.bucket.get("large").await, Kind::Origin, &["ranged GET"]);
}

#[tokio::test]
async fn a_stalled_origin_gets_few_requests_and_holds_up_no_hit() {
    let node = node_spec().flag("--origin-requests", 3).flag("--origin-stall", "1h").start();
    let site = Site::on(node, |_| ()).await;
    let cached = site.publish("cached", 1, 4 * MIB);
    cached.expect_at(&site.bucket, "cached").await;
    let keys: Vec<_> = (0..40).map(|number| number.to_string()).collect();
    keys.iter().for_each(|key| _ = site.publish(key, 2, 200 * KIB));
    site.web.take_requests();
    site.web.misbehave(|request| request.is_get.then_some(Fault::Stall));
    let meanwhile = async {
        let mut gets = 0;
        eventually("the origin has its fill of requests", async || {
            gets += site.web.take_gets();
            gets >= 3
        })
        .await;
        cached.expect_at(&site.bucket, "cached").await;
        assert_eq!(gets + site.web.take_gets(), 3);
    };
    let patient = site.bucket.with_timeout(Duration::from_secs(3600));
    tokio::select! {
        _ = join_all(keys.iter().map(|key| patient.get(key))) => panic!("the origin answered"),
        () = meanwhile => {}
    }
}

#[tokio::test]
async fn an_origin_that_stalls_midway_holds_up_no_other() {
    let site = Site::on(node_spec().flag("--origin-stall", "1h").start(), |_| ()).await;
    let (healthy, content) = (Web::start(), Content::new(1, MIB));
    healthy.put("cold", content.bytes());
    let other = create_bucket_with(&site.node.client(), healthy.settings("other")).await;
    let keys: Vec<_> = (0..8).map(|number| number.to_string()).collect();
    keys.iter().for_each(|key| _ = site.publish(key, 2, 4 * MIB));
    site.web.misbehave(|request| request.is_get.then_some(Fault::StallMidway));
    let meanwhile = async {
        let mut gets = 0;
        eventually("every fetch has started", async || {
            gets += site.web.take_gets();
            gets >= keys.len()
        })
        .await;
        content.expect_at(&other, "cold").await;
    };
    let patient = site.bucket.with_timeout(Duration::from_secs(3600));
    tokio::select! {
        _ = join_all(keys.iter().map(|key| patient.get_range(key, ..1))) => panic!("the origin answered"),
        () = meanwhile => {}
    }
}
