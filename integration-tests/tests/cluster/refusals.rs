//! Nodes that must not join, and the harm that they do not do.

use headrace_integration_tests::{Etcd, Node, Output, Ports, assert_mentions, command, create_bucket, wait_until};

use crate::stock::{Stock, quick_cluster, quick_node};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_member_refuses_other_settings_and_keeps_its_objects() {
    let mut cluster = quick_cluster(1, 2);
    let stock = Stock::put(&cluster.client()).await;
    let _stranger = quick_node().etcd(&cluster.etcd).flag("--etcd-prefix", "/other").flag("--replicas", 2).start();
    let (node, unused) = (&mut cluster.nodes[0], Ports::reserve());
    let right = node.spec.clone();
    let wrong = [
        (right.clone().flag("--etcd-prefix", "/other"), &["another cluster", "--etcd-prefix"][..]),
        (right.clone().flag("--fence", "2s"), &["--fence", "1s 500ms"]),
        (right.clone().flag("--etcd", format!("127.0.0.1:{}", unused.first)), &["etcd", "connection refused"]),
        (right.clone().without("--etcd").without("--replicas"), &["cannot run alone", "--etcd"]),
        (right.clone().without("--token"), &["token in common"]),
    ];
    for (spec, words) in wrong {
        node.spec = spec;
        node.respawn();
        assert_mentions(node.refusal(), words);
    }
    node.spec = right;
    node.restart();
    stock.check().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_copy_of_a_running_node_is_refused() {
    let mut cluster = quick_cluster(1, 1);
    let stock = Stock::put(&cluster.client()).await;
    let node = &mut cluster.nodes[0];
    assert!(node.terminate().success());
    let copy = node.home().join("copy");
    Output::of(command(["cp", "-r", "--sparse=always"]).arg(node.data_dir()).arg(&copy)).exited(0);
    node.restart();
    assert_mentions(
        node.spec.clone().flag("--data-dir", copy.display()).refused(),
        &["same identity", node.endpoint()],
    );
    stock.check().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_node_that_has_run_alone_is_not_taken_for_a_member() {
    let (etcd, mut node) = (Etcd::start(), Node::start());
    let bucket = create_bucket(&node.client(), "alone").await;
    bucket.put("key", "value").await.unwrap();
    let alone = node.spec.clone();
    node.spec = alone.clone().etcd(&etcd);
    node.respawn();
    assert_mentions(node.refusal(), &["holds no cluster", "run alone"]);
    node.spec = alone;
    node.restart();
    assert_eq!(bucket.get("key").await, Ok(Some("value".into())));
}

#[test]
fn a_blank_node_with_another_fence_is_refused_before_it_takes_an_identity() {
    let mut cluster = quick_cluster(1, 1);
    let right = quick_node().etcd(&cluster.etcd).flag("--replicas", 2);
    let mut blank = right.clone().flag("--fence", "2s").spawn();
    assert_mentions(blank.refusal(), &["pass --fence"]);
    assert!(!blank.data_dir().exists());
    blank.spec = right;
    blank.restart();
    assert_mentions(blank.log(), &["keeps 1 replica", "headrace cluster set"]);
    cluster.nodes.push(blank);
    cluster.wait_until_at_rest();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_node_that_the_others_cannot_talk_to_takes_no_partitions_and_says_why() {
    let (cluster, unused) = (quick_cluster(1, 2), Ports::reserve());
    let spec = quick_node().etcd(&cluster.etcd).flag("--replicas", 2);
    let misplaced = spec.clone().flag("--advertise", format!("127.0.0.1:{}", unused.first));
    for node in [spec.flag("--token", "another-token").start(), misplaced.start()] {
        wait_until("it says why", || node.log().contains("no other node answers it").then_some(()));
    }
    assert_eq!(cluster.nodes[0].map().unwrap().members.len(), 1);
}
