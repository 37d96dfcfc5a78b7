//! `headrace bench`. Its figures are checked against each other, never against a speed.

use std::os::unix::process::ExitStatusExt;

use headrace::{Bucket, Client};
use headrace_integration_tests::{Cli, Node, Process, assert_mentions, eventually, gpu};
use rustix::process::Signal;
use serde_json::{Value, json};

fn rows(cli: &Cli, flags: &str) -> Vec<Value> {
    let arguments: Vec<_> = "bench --json --duration 200ms".split(' ').chain(flags.split(' ')).collect();
    cli.ok(&arguments).json()["rows"].as_array().unwrap().clone()
}

/// A benchmark of one object that runs until it is stopped, and its bucket once it holds that object.
async fn endless(cli: &Cli, client: &Client) -> (Process, Bucket) {
    let arguments = ["bench", "--size", "64k", "--working-set", "64k", "--depth", "1", "--duration", "1h"];
    let bench = Process::spawn("bench", cli.command(&arguments));
    eventually("the bucket is made", async || !client.list_buckets().await.unwrap().is_empty()).await;
    let bucket = client.bucket(&client.list_buckets().await.unwrap()[0].name);
    eventually("the object is put", async || bucket.exists("0").await.unwrap()).await;
    (bench, bucket)
}

#[test]
fn each_depth_gets_a_row_that_adds_up() {
    let node = Node::start();
    let rows = rows(&node.cli(), "--size 100001 --working-set 2M --writes 50% --depth 4,64 --threads 2");
    assert_eq!(rows.iter().map(|row| &row["depth"]).collect::<Vec<_>>(), [4, 64]);
    for row in &rows {
        let figure = |name: &str| row[name].as_f64().unwrap();
        let gib = (figure("hits") + figure("puts")) * 100_001.0 / f64::from(1 << 30);
        assert!((figure("gib_per_s") * figure("seconds") / gib - 1.0).abs() < 1e-6, "{row}");
        assert!([1.0, figure("p50_us"), figure("p90_us"), figure("p99_us"), figure("p999_us")].is_sorted(), "{row}");
        assert!(figure("node_cpu_ms_per_gib") > 0.0 && figure("client_cpu_ms_per_gib") > 0.0, "{row}");
    }
    assert!(rows[1]["hits"] != 0 && rows[1]["puts"] != 0);
    assert_eq!(node.cli().ok(&["ls", "--json"]).json(), json!([]));
}

#[test]
fn a_rate_limits_the_calls_and_counts_their_wait() {
    let node = Node::start();
    let row = |rate| rows(&node.cli(), &format!("--size 4k --working-set 64k --depth 1 --rate {rate}")).remove(0);
    let slow = row(20);
    assert!(slow["hits"].as_u64().unwrap() <= 4 && slow["seconds"].as_f64().unwrap() >= 0.2, "{slow}");
    // No machine keeps up with this, so the last call was due at the start.
    let late = row(4_000_000_000u32);
    assert!(late["p999_us"].as_f64().unwrap() > 150_000.0, "{late}");
}

#[tokio::test]
async fn a_kept_bucket_is_filled_again_only_for_other_objects() {
    let node = Node::start();
    let bucket = node.client().bucket("bench-mine");
    let head_after = async |flags| {
        rows(&node.cli(), &format!("--keep mine --working-set 1M --depth 2 {flags}"));
        bucket.stat("1").await.unwrap().unwrap()
    };
    let first = head_after("--size 300,70001").await;
    assert_eq!(first.size, 70_001);
    assert_eq!(head_after("--size 300,70001 --writes 50 --new-keys").await.version, first.version);
    assert_eq!(head_after("--size 5000").await.size, 5000);
}

#[tokio::test]
async fn it_opens_as_many_connections_as_asked() {
    let node = Node::start();
    let arguments = "bench --size 4k --working-set 4k --depth 40 --connections 40 --rate 100 --duration 1h";
    let _bench = Process::spawn("bench", node.cli().command(&Vec::from_iter(arguments.split(' '))));
    let client = node.client();
    let connections = async || client.status().await.unwrap().remove(0).status.unwrap().connections;
    eventually("all are open", async || connections().await >= 40).await;
}

#[test]
fn it_tells_memory_from_drive() {
    let node = Node::start();
    let memory_share = |working_set| {
        rows(&node.cli(), &format!("--depth 16,16 --working-set {working_set}"))[1]["memory_share"].as_f64().unwrap()
    };
    assert!(memory_share("1M") > 0.9);
    assert!(memory_share("160M") < 0.5);
}

#[tokio::test]
async fn wrong_bytes_fail_it() {
    let node = Node::start();
    let client = node.client();
    let (mut bench, bucket) = endless(&node.cli(), &client).await;
    let mut bytes = bucket.get("0").await.unwrap().unwrap().to_vec();
    bytes[12_345] ^= 1;
    bucket.put("0", bytes).await.unwrap();
    assert_eq!(bench.wait().code(), Some(2));
    assert_mentions(bench.log(), &["other bytes"]);
    assert_eq!(client.list_buckets().await.unwrap(), []);
}

#[tokio::test]
async fn ctrl_c_removes_its_bucket() {
    let node = Node::start();
    let client = node.client();
    let (mut bench, _) = endless(&node.cli(), &client).await;
    bench.signal(Signal::INT);
    assert_eq!(bench.wait().signal(), Some(Signal::INT.as_raw()));
    assert_eq!(client.list_buckets().await.unwrap(), []);
}

#[test]
fn gpu_memory_is_put_from_and_compared_after_each_get() {
    let node = Node::start();
    let cli = node.cli().env("LD_PRELOAD", gpu::stand_in().unwrap().to_str().unwrap());
    let rows = rows(&cli, "--gpu 0,1 --size 100,5M --working-set 11M --writes 50% --depth 64 --compare-every 1");
    assert!(rows[0]["hits"] != 0 && rows[0]["puts"] != 0);
    assert_mentions(cli.run(&["bench", "--gpu", "2"]).exited(2).stderr, &["no GPU 2", "sees 2"]);
}
