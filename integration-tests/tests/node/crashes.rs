//! `kill -9` and restarts. `HEADRACE_TEST_ROUNDS` makes the run longer.

use std::{thread::sleep, time::Duration};

use headrace::{Client, Kind};
use headrace_integration_tests::{
    Node, Output, Ports, Violation, Workload, assert_fails, command, expect_last_puts_after_tight_loops, seeded,
    setting,
};

use crate::{KEPT, stock};

#[test]
fn nothing_is_wrong_stale_or_lost_after_kills_at_random_points() {
    let (mut node, mut random) = (Node::spec().flag("--capacity", "1GiB").start(), seeded());
    let workload = Workload::start(&node.config(), &mut random);
    for round in 0..setting("HEADRACE_TEST_ROUNDS", 8) {
        workload.wait_for_writes(random.u64(1..60));
        sleep(Duration::from_micros(random.u64(..10_000)));
        if round % 4 == 3 {
            assert!(node.terminate().success(), "SIGTERM is a clean stop");
        }
        if round % 2 == 1 {
            // This one is killed while it recovers.
            node.respawn();
            sleep(Duration::from_millis(random.u64(..150)));
        }
        node.restart();
        workload.read_every_key();
    }
    workload.finish().check();
}

/// The promises exclude a restored backup, so it shows that the workload and its checker notice real staleness.
#[test]
fn the_checker_catches_a_node_that_was_restored_from_a_backup() {
    let mut node = Node::spec().flag("--capacity", "64MiB").start();
    let workload = Workload::start(&node.config(), &mut seeded());
    let backup = node.home().join("backup");
    workload.wait_for_writes(100);
    node.kill();
    Output::of(command(["cp", "-r"]).arg(node.data_dir()).arg(&backup)).exited(0);
    node.restart();
    workload.wait_for_writes(100);
    node.spec = node.spec.clone().flag("--data-dir", backup.display());
    node.restart();
    let violations = workload.finish().violations();
    assert!(violations.iter().any(|violation| matches!(violation, Violation::Stale { .. })), "{violations:?}");
}

#[tokio::test]
async fn the_last_put_of_a_tight_put_and_delete_loop_survives() {
    expect_last_puts_after_tight_loops(&mut Node::start(), 30).await;
}

#[tokio::test]
async fn a_client_outlasts_its_node_and_finds_it_at_another_of_its_endpoints() {
    let mut node = Node::start();
    stock(&node).await;
    let spare = Ports::reserve();
    let elsewhere = format!("127.0.0.1:{}", spare.first);
    let mut config = node.config();
    config.endpoint = format!("{},{elsewhere}", node.endpoint());
    let bucket = Client::new(config).unwrap().bucket("stock");
    KEPT.expect_at(&bucket, "kept").await;

    node.kill();
    let hurried = bucket.with_timeout(Duration::from_millis(300));
    let (buffer, result) = hurried.get_into("kept", bucket.client().allocate(KEPT.len).unwrap()).await;
    assert!(matches!(result.unwrap_err().kind(), Kind::Unavailable | Kind::TimedOut));
    assert_fails(node.client().list_buckets().await, Kind::Unavailable, &[node.endpoint(), "HEADRACE_ENDPOINT"]);

    node.spec = node.spec.clone().flag("--listen", elsewhere);
    node.restart();
    let (buffer, result) = bucket.get_into("kept", buffer).await;
    KEPT.check(&buffer[..result.unwrap().unwrap()]);
}
