//! The commands that change a cluster.

use std::fs;

use headrace_integration_tests::{Cli, Cluster, Content, MIB, Node, Process, assert_mentions, wait_until};
use serde_json::Value;

use crate::{drives::blank_drive, refused, shell, start};

/// A cluster that holds the folder `in` of its user as the bucket `b`.
fn stocked(nodes: usize, replicas: u8) -> (Cluster, Cli) {
    let cluster = Cluster::start(nodes, replicas);
    let cli = cluster.cli();
    fs::create_dir(cli.home().join("in")).unwrap();
    for (number, len) in [1000; 50].into_iter().chain([20 * MIB]).enumerate() {
        fs::write(cli.home().join(format!("in/{number}")), Content::new(number as u64, len).bytes()).unwrap();
    }
    cli.ok(&["bucket", "create", "b"]);
    cli.ok(&["put", "-r", "b", "in"]);
    (cluster, cli)
}

#[track_caller]
fn assert_stock_is_whole(cli: &Cli) {
    shell(cli, "headrace get -r b -o out; diff -r in out; rm -r out").exited(0);
}

/// What `node ls` says about a node, or null.
fn listed(cli: &Cli, node: &Node) -> Value {
    let nodes = cli.ok(&["node", "ls", "--json"]).json();
    nodes.as_array().unwrap().iter().find(|listed| listed["address"] == node.endpoint()).cloned().unwrap_or_default()
}

#[test]
fn a_drain_shows_its_moves_and_ends_only_when_all_data_has_moved() {
    let (mut cluster, cli) = stocked(3, 1);
    let [leaving, taking, _] = &mut cluster.nodes[..] else { unreachable!() };
    // Without this node the drain cannot end.
    taking.terminate();
    let mut drain = Process::spawn("drain", cli.command(&["node", "drain", leaving.endpoint(), "--force"]));
    wait_until("the drain reports", || drain.log().contains(" left").then_some(()));
    let shows_absence = || Some(cli.ok(&["node", "ls"]).text()).filter(|listing| listing.contains("absent"));
    assert_mentions(wait_until("the map says that the node is absent", shows_absence), &["draining"]);
    assert_eq!(drain.exit_status(), None);
    assert_mentions(cli.run(&["status"]).exited(2).text(), &["draining", " leaving"]);
    taking.restart();
    assert!(drain.wait().success());
    assert_mentions(drain.log(), &["partition", "can be switched off"]);

    let drained = listed(&cli, leaving);
    assert_eq!((&drained["state"], &drained["partitions"]["held"]), (&"drained".into(), &0.into()));
    leaving.kill();
    assert_stock_is_whole(&cli);
}

#[test]
fn a_drain_is_refused_below_the_replicas_and_can_be_cancelled() {
    let (cluster, cli) = stocked(2, 2);
    let node = &cluster.nodes[0];
    refused(&cli, &["node", "drain", node.endpoint()], &["replicas", "force"]);
    refused(&cli, &["node", "drain", "nobody"], &["node ls"]);
    assert_eq!(listed(&cli, node)["state"], "up");

    let id = listed(&cli, node)["id"].as_str().unwrap().to_owned();
    assert_eq!(cli.ok(&["node", "drain", &id[..8], "--force", "--json"]).json()["drained"], id);
    cli.ok(&["node", "drain", &id, "--cancel"]);
    cluster.wait_until_at_rest();
    assert_eq!(listed(&cli, node)["partitions"]["held"], 16_384);
    assert_stock_is_whole(&cli);
}

#[test]
fn only_a_node_that_is_off_can_be_forgotten() {
    let (mut cluster, cli) = stocked(3, 2);
    let lost = &mut cluster.nodes[2];
    refused(&cli, &["node", "forget", lost.endpoint()], &["still running"]);
    lost.kill();
    assert_mentions(cli.run(&["status"]).exited(2).text(), &[": up", "error", lost.endpoint()]);

    cli.ok(&["node", "forget", lost.endpoint()]);
    wait_until("the node has left the map", || listed(&cli, lost).is_null().then_some(()));
    cli.ok(&["status"]);
    assert_stock_is_whole(&cli);
}

#[test]
fn an_emptied_etcd_is_refilled() {
    let (mut cluster, cli) = stocked(3, 2);
    refused(&cli, &["etcd", "refill"], &["nothing to refill"]);
    cluster.etcd.restart_empty();
    wait_until("status warns", || cli.run(&["status"]).text().contains("etcd refill").then_some(()));
    cli.ok(&["etcd", "refill"]);
    cli.ok(&["bucket", "create", "new"]);
    assert_stock_is_whole(&cli);

    cluster.etcd.restart_empty();
    let lost = &mut cluster.nodes[2];
    lost.kill();
    refused(&cli, &["etcd", "refill"], &[lost.endpoint(), "forget"]);
    cli.ok(&["etcd", "refill", "--forget", lost.endpoint()]);
    cli.ok(&["bucket", "rm", "new"]);
    wait_until("the node has left the map", || listed(&cli, lost).is_null().then_some(()));
}

#[test]
fn an_added_drive_draws_partitions_to_its_node() {
    let (cluster, cli) = stocked(2, 1);
    let node = &cluster.nodes[1];
    let path = blank_drive(node, "added");
    refused(&cli, &["drive", "add", &path], &["--node"]);
    cli.ok(&["drive", "add", &path, "--node", node.endpoint()]);
    assert_eq!(cli.ok(&["drive", "ls", "--json", "--node", node.endpoint()]).json()[1]["path"], path);
    let held = || listed(&cli, node)["partitions"]["held"].as_u64().unwrap();
    wait_until("it holds two thirds", || (held() > 10_000).then_some(()));
    assert_stock_is_whole(&cli);
}

#[test]
fn a_lone_node_says_that_it_has_no_cluster() {
    let (node, cli) = start();
    refused(&cli, &["node", "drain", node.endpoint()], &["--etcd"]);
    refused(&cli, &["etcd", "refill"], &["--etcd"]);
}
