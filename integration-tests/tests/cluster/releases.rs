//! Clusters as earlier releases left them, recorded by `fixtures/make-cluster`.

use std::{fs::File, path::Path};

use futures::TryStreamExt;
use headrace::{Client, Kind, ListOptions};
use headrace_integration_tests::{Cluster, Etcd, MIB, Node, NodeSpec, Output, assert_fails, assert_mentions, command};
use tempfile::TempDir;

const OBJECTS: [(&str, usize); 5] =
    [("chunk", 100_000), ("empty", 0), ("large", 17 * MIB), ("packed", 1000), ("pinned", 70_000)];

/// Returns the nodes' folders, and an etcd with the cluster's keys.
fn unpack(release: &str) -> (TempDir, Etcd) {
    let (folder, etcd) = (TempDir::new().unwrap(), Etcd::start());
    let archive = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("fixtures/cluster-{release}.tar.gz"));
    Output::of(command(["tar", "xf"]).arg(archive).current_dir(&folder)).exited(0);
    let keys = folder.path().join("etcd");
    for key in Output::of(command(["find", ".", "-type", "f", "-printf", "%P\\n"]).current_dir(&keys)).text().lines() {
        let mut put = command(["etcdctl", "--endpoints", &etcd.url(), "put", &format!("/{key}")]);
        Output::of(put.stdin(File::open(keys.join(key)).unwrap())).exited(0);
    }
    (folder, etcd)
}

fn node(folder: &TempDir, name: &str) -> NodeSpec {
    let data = folder.path().join(name);
    Node::spec().flag("--data-dir", data.display()).flag("--capacity", "128MiB").flag("--name", name)
}

fn content(key: &str, len: usize) -> Vec<u8> {
    key.bytes().chain(*b"\n").cycle().take(len).collect()
}

/// The origins are gone, so whatever their buckets serve was cached.
async fn check_objects(client: &Client, buckets: &[&str]) {
    for bucket in buckets.iter().map(|name| client.bucket(name)) {
        for (key, len) in OBJECTS {
            let place = format!("{}/{key}", bucket.name());
            assert!(bucket.get(key).await.expect(&place).expect(&place) == content(key, len), "{place}");
            assert_eq!(bucket.stat(key).await.unwrap().unwrap().pinned, key == "pinned", "{place}");
        }
    }
    for bucket in ["mutable", "immutable"].map(|name| client.bucket(name)) {
        assert_eq!(bucket.get_many(&["deleted", "expired"]).await, [Ok(None), Ok(None)]);
        let listed: Vec<_> = bucket.list(ListOptions::default()).map_ok(|it| it.name).try_collect().await.unwrap();
        assert_eq!(listed, OBJECTS.map(|(key, _)| key));
    }
    let expiring = client.bucket("expiring");
    let (head, ttl_ms) = (expiring.stat("packed").await.unwrap().unwrap(), expiring.info().await.unwrap().ttl_ms);
    assert_eq!(Some(head.expires_ms - head.written_ms), ttl_ms);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_cluster_of_release_0_1_0_opens_whole() {
    let (folder, etcd) = unpack("0.1.0");
    let mut cluster = Cluster::start_with(etcd, 2, ["node0", "node1"].map(|name| node(&folder, name)));
    let client = cluster.client();
    check_objects(&client, &["mutable", "immutable", "origin", "revalidated"]).await;
    assert_eq!(client.bucket("mutable").info().await.unwrap().quota_bytes, Some(100 * MIB as u64));
    assert!(client.bucket("immutable").info().await.unwrap().keep_when_full);

    let mut config = cluster.config();
    config.token = Some(std::fs::read_to_string(folder.path().join("token")).unwrap().trim().into());
    let job = Client::new(config).unwrap();
    assert_eq!(job.bucket("mutable").put("new", "value").await, Ok(true));
    assert_eq!(job.bucket("mutable").delete("new").await, Ok(true));
    assert_fails(job.bucket("immutable").put("new", "value").await, Kind::Denied, &["write"]);

    // Each node has a whole replica, but for the heads that it would get from an origin.
    for away in 0..2 {
        assert!(cluster.nodes[away].terminate().success());
        check_objects(&cluster.client(), &["mutable", "immutable"]).await;
        cluster.nodes[away].restart();
        cluster.wait_until_at_rest();
    }
}

#[test]
fn a_node_refuses_to_start_beside_one_of_release_0_1_0() {
    let (folder, etcd) = unpack("0.1.0");
    let registration = "\x01the-cluster's-idone-node's-ident\x05\x01n\x03h:1\x01z\x06\x02\x07\x01x";
    etcd.ctl(&["put", &format!("/headrace/v1/nodes/{}", "7".repeat(32)), registration]);
    let state = || Output::of(command(["find", "node0", "-printf", "%p %s %T@\\n"]).current_dir(&folder)).text();
    let before = state();
    let refusal = node(&folder, "node0").etcd(&etcd).flag("--lease", "2s").flag("--replicas", 2).refused();
    assert_mentions(refusal, &["0.1.0", "stop all nodes"]);
    assert_eq!(state(), before);
}
