//! A client's first call, when its endpoint is not there yet or is crowded.

use std::time::Duration;

use futures::future::join_all;
use headrace::Kind;
use headrace_integration_tests::{Node, PATIENCE, allow_many_files, assert_fails, assert_mentions};
use headrace_proto::grpc::{WatchMapRequest, cache_client::CacheClient};

use crate::{KEPT, stock};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_new_client_waits_for_an_endpoint_that_restarts_up_to_its_timeout() {
    let mut node = Node::start();
    stock(&node).await;
    node.kill();
    let hurried = node.client().bucket("stock").with_timeout(Duration::from_millis(300));
    assert_fails(hurried.get("kept").await, Kind::Unavailable, &["refused", "HEADRACE_ENDPOINT"]);
    assert_mentions(node.cli().run(&["ls", "--timeout", "1h"]).exited(2).stderr, &["refused"]);

    let bucket = node.client().bucket("stock");
    let get = tokio::spawn(async move { KEPT.expect_at(&bucket, "kept").await });
    tokio::time::sleep(Duration::from_secs(1)).await;
    node.restart();
    get.await.unwrap();
}

#[tokio::test]
async fn a_thousand_clients_start_at_once() {
    allow_many_files();
    let node = Node::start();
    stock(&node).await;
    let buckets: Vec<_> = (0..1000).map(|_| node.client().bucket("stock").with_timeout(PATIENCE)).collect();
    let found = join_all(buckets.iter().map(|bucket| bucket.exists("kept"))).await;
    let failed: Vec<_> = found.into_iter().filter(|exists| *exists != Ok(true)).collect();
    assert!(failed.is_empty(), "{} failed, as with {:?}", failed.len(), failed[0]);
}

#[tokio::test]
async fn a_client_of_release_0_1_0_is_told_both_protocols() {
    let node = Node::start();
    let refusal = CacheClient::new(node.channel()).watch_map(node.request(WatchMapRequest::default())).await;
    assert_fails(refusal.map_err(Into::into), Kind::Invalid, &["protocol 1", "this node 2", "upgrade"]);
}
