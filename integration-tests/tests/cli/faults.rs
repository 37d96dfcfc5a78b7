//! Commands that are stopped, slowed down, or lose their node.

use std::fs;

use headrace::{CHUNK_BYTES, PutOptions};
use headrace_integration_tests::{
    Cli, Content, MIB, Network, Node, Process, assert_mentions, block_on, create_bucket, quick_or_full,
    strain::{SMALL_CAPACITY, turn_over},
    wait_until,
};

use crate::{names, put, stop_halfway};

const GET: &[&str] = &["get", "b/a", "-o", "a"];

#[test]
fn a_get_that_is_stopped_while_the_cache_turns_over_writes_right_bytes_or_nothing() {
    let node = Node::spec().flag("--capacity", SMALL_CAPACITY).start();
    node.cli().ok(&["bucket", "create", "b"]);
    for transport in ["tcp", "local"] {
        let cli = Cli::default().with_config(&node.config()).env("HEADRACE_TRANSPORT", transport);
        let content = put(&cli, "b/a", Content::new(1, 10 * CHUNK_BYTES));
        let mut get = stop_halfway(&cli, GET);
        cli.ok(&["rm", "b/a"]);
        block_on(turn_over(&node, "b"));
        get.resume();
        let (code, written) = (get.wait().code(), fs::read(cli.home().join("a")).unwrap());
        match code {
            Some(0) => content.check(&written),
            _ => assert_eq!((code, &written[..]), (Some(1), &b"old"[..]), "{}", get.log()),
        }
        assert_eq!(names(cli.home()), ["a"]);
    }
}

#[test]
fn a_get_fails_in_time_without_its_node_and_finishes_once_the_node_is_back_elsewhere() {
    let mut node = Node::start();
    let elsewhere = node.endpoint().replace("127.0.0.1", "127.0.0.2");
    let cli = Cli::default().with_config(&node.config());
    let cli = cli.env("HEADRACE_ENDPOINT", &format!("{},{elsewhere}", node.endpoint()));
    cli.ok(&["bucket", "create", "b"]);
    // More than a get reads ahead.
    let content = put(&cli, "b/a", Content::new(1, 120 * MIB));

    let mut hurried = stop_halfway(&cli.clone().env("HEADRACE_TIMEOUT", "2s"), GET);
    node.kill();
    hurried.resume();
    match hurried.wait().code() {
        Some(0) => content.check(&fs::read(cli.home().join("a")).unwrap()),
        code => {
            assert_eq!((code, fs::read(cli.home().join("a")).unwrap()), (Some(2), b"old".into()));
            assert_mentions(hurried.log(), &[node.endpoint()]);
        }
    }
    assert_eq!(names(cli.home()), ["a"]);

    node.restart();
    let mut patient = stop_halfway(&cli.clone().env("HEADRACE_TIMEOUT", "5m"), GET);
    node.spec = node.spec.clone().flag("--listen", elsewhere);
    node.restart();
    patient.resume();
    assert!(patient.wait().success());
    content.check(&fs::read(cli.home().join("a")).unwrap());
}

#[test]
fn a_large_folder_on_a_slow_link_is_fetched_during_eviction() {
    Network::isolated(|network| {
        network.slow_down_loopback();
        let node = Node::spec().flag("--capacity", SMALL_CAPACITY).start();
        let content = |number: usize| Content::new(number as u64, 500);
        let count = quick_or_full(3000, 50_000);
        block_on(async {
            let items = (0..count).map(|number| (format!("dir/{number}"), content(number).bytes())).collect();
            let stored = create_bucket(&node.client(), "b").await.put_many(items, PutOptions::default()).await;
            assert!(stored.iter().all(Result::is_ok));
        });
        let cli = Cli::default().with_config(&node.config()).env("HEADRACE_TRANSPORT", "tcp");
        let (mut get, out) = (
            Process::spawn("get", cli.command(&["get", "-r", "b/dir", "-o", "out", "--json"])),
            cli.home().join("out"),
        );
        wait_until("the first files arrive", || out.exists().then_some(()));
        block_on(turn_over(&node, "b"));

        // Keys that were listed and then evicted are misses.
        assert!(matches!(get.wait().code(), Some(0 | 1)), "{}", get.log());
        for name in names(&out) {
            content(name.parse().unwrap()).check(&fs::read(out.join(name)).unwrap());
        }
        let summary: serde_json::Value = serde_json::from_str(&get.stdout()).unwrap();
        assert_eq!(summary["objects"], names(&out).len(), "{summary}");
    });
}
