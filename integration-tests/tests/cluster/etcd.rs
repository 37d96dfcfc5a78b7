//! A cluster whose etcd stops, is emptied, is shared, or asks for credentials.

use std::{path::Path, time::Duration};

use futures::future::join_all;
use headrace::Kind;
use headrace_integration_tests::{
    Etcd, Node, Output, assert_fails, assert_mentions, command, create_bucket, eventually, origins::Relay, wait_until,
};
use headrace_proto::Partition;

use crate::stock::{LEASE_SECONDS, Stock, Traffic, id_of, members, quick_cluster, quick_node, wait_until_caught_up};

fn wait_for_registrations(etcd: &Etcd, count: usize) {
    let registered =
        || etcd.ctl(&["get", "--prefix", "--keys-only", "/headrace/v1/nodes/"]).text().matches("nodes/").count();
    wait_until("the nodes are registered", || (registered() == count).then_some(()));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_call_fails_while_etcd_is_stopped_for_five_leases() {
    let mut cluster = quick_cluster(3, 2);
    let client = cluster.client();
    let stock = Stock::put(&client).await;
    let traffic = Traffic::start(&stock.mutable);
    // First it hangs, then it refuses connections.
    cluster.etcd.pause();
    tokio::time::sleep(Duration::from_secs(3 * LEASE_SECONDS)).await;
    traffic.flows().await;
    cluster.etcd.kill();
    tokio::time::sleep(Duration::from_secs(2 * LEASE_SECONDS)).await;
    traffic.flows().await;
    stock.check().await;
    assert!(members(&client).await.iter().all(|member| member.etcd_problem.is_some()));

    cluster.etcd.restart();
    // etcd has renewed the old leases by itself. With those gone, only the nodes can put the keys back.
    cluster.etcd.ctl(&["del", "--prefix", "/headrace/v1/nodes/"]);
    wait_for_registrations(&cluster.etcd, 3);
    traffic.finish().await;
    create_bucket(&client, "afterwards").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn writes_that_wait_for_a_dead_follower_do_not_hold_up_a_clients_other_keys() {
    let mut cluster = quick_cluster(3, 2);
    let bucket = create_bucket(&cluster.client(), "stuck").await;
    let (map, id) = (cluster.wait_until_at_rest(), bucket.info().await.unwrap().bucket_id());
    let keys_on = |nodes: [usize; 2], count| -> Vec<String> {
        let lies_there = |key: &String| {
            let owners = map.owners(Partition::of_key(id, key)).iter().map(|owner| &map.member(owner.member).address);
            owners.eq(nodes.map(|node| cluster.nodes[node].endpoint()))
        };
        (0..).map(|number: u32| number.to_string()).filter(lies_there).take(count).collect()
    };
    // Several times what a connection's window holds.
    let (stuck, healthy) = (keys_on([0, 2], 2000), keys_on([0, 1], 1).remove(0));
    bucket.put(&healthy, "before").await.unwrap();
    cluster.etcd.kill();
    cluster.nodes[2].kill();

    let hurried = bucket.with_timeout(Duration::from_secs(1));
    assert!(join_all(stuck.iter().map(|key| hurried.delete(key))).await.iter().all(Result::is_err));
    assert_eq!(bucket.get(&healthy).await, Ok(Some("before".into())));
    assert_eq!(bucket.put(&healthy, "after").await, Ok(true));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_etcd_that_is_slower_to_connect_to_than_a_call_may_take_is_reached() {
    let etcd = Etcd::start();
    let relay = Relay::slow_to_connect(etcd.url().trim_start_matches("http://"), Duration::from_millis(2500));
    let node = Node::spec().flag("--etcd", relay.url()).start();
    create_bucket(&node.client(), "slow").await.put("key", "value").await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn nodes_catch_up_with_changes_that_etcd_has_compacted() {
    let mut cluster = quick_cluster(2, 2);
    cluster.nodes[1].pause();
    cluster.etcd.restart();
    create_bucket(&cluster.nodes[0].client(), "new").await;
    let status = cluster.etcd.ctl(&["get", "/", "--write-out", "json"]).json();
    cluster.etcd.ctl(&["compact", &status["header"]["revision"].to_string()]);
    cluster.nodes[1].resume();
    cluster.join(quick_node());
    wait_until_caught_up(&cluster).await;
    assert!(
        cluster.client().status().await.unwrap().into_iter().all(|report| report.status.unwrap().buckets.len() == 1)
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_emptied_etcd_is_refilled_from_the_nodes() {
    let mut cluster = quick_cluster(3, 2);
    let client = cluster.client();
    let stock = Stock::put(&client).await;
    assert_fails(client.refill_etcd(&[]).await, Kind::AlreadyExists, &["nothing to refill"]);
    cluster.etcd.restart_empty();
    cluster.nodes[0].restart();
    stock.check().await;
    let names_the_fix = |problem: &String| problem.contains("refill");
    eventually("the nodes say what to do", async || {
        members(&client).await.iter().filter_map(|member| member.etcd_problem.clone()).filter(names_the_fix).count()
            == 3
    })
    .await;
    assert_fails(client.remove_bucket("mutable").await, Kind::Invalid, &["refill"]);

    client.refill_etcd(&[]).await.unwrap();
    cluster.join(quick_node());
    wait_until_caught_up(&cluster).await;
    stock.check().await;

    let dead = id_of(&client, &cluster.nodes[3]).await;
    cluster.etcd.restart_empty();
    cluster.nodes.pop();
    assert_fails(client.refill_etcd(&[]).await, Kind::Invalid, &[&dead.to_string(), "forget"]);
    client.refill_etcd(&[dead]).await.unwrap();
    wait_until_caught_up(&cluster).await;
    assert!(stock.missing().await < stock.objects().count() / 2);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn clusters_share_an_etcd_by_prefix_and_user() {
    let etcd = Etcd::start();
    for words in [
        "user add root:secret",
        "user grant-role root root",
        "role add cache",
        "role grant-permission cache --prefix readwrite /cache/",
        "user add cache:hidden",
        "user grant-role cache cache",
        "auth enable",
    ] {
        etcd.ctl(&words.split(' ').collect::<Vec<_>>());
    }
    let node = |prefix, password| {
        quick_node()
            .etcd(&etcd)
            .flag("--etcd-prefix", prefix)
            .flag("--etcd-user", "cache")
            .flag("--etcd-password", password)
    };
    assert_mentions(node("/cache", "guess").refused(), &["refuses", "--etcd-password"]);
    assert_mentions(node("/other", "hidden").refused(), &["permission denied", "--etcd-prefix"]);
    assert_mentions(quick_node().etcd(&etcd).refused(), &["--etcd-user"]);
    for node in [node("/cache/", "hidden").start(), node("/cache/inner", "hidden").start()] {
        create_bucket(&node.client(), "same-name").await.put("key", "value").await.unwrap();
        assert_eq!(node.map().unwrap().members.len(), 1);
        assert!(!node.log().contains("hidden"));
    }
}

/// Makes `NAME.key` and `NAME.pem`, an authority's if there is no `issuer`.
fn certificate(folder: &Path, name: &str, issuer: Option<&str>) {
    let mut words = format!(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -keyout {name}.key -out {name}.pem"
    );
    if let Some(issuer) = issuer {
        words += &format!(
            " -CA {issuer}.pem -CAkey {issuer}.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1"
        );
    }
    Output::of(command(words.split(' ')).current_dir(folder)).exited(0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn etcd_is_reached_over_tls_through_whichever_member_answers() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str| folder.path().join(name).display().to_string();
    for (name, issuer) in [("ca", None), ("other-ca", None), ("etcd", Some("ca")), ("node", Some("ca"))] {
        certificate(folder.path(), name, issuer);
    }
    let (etcd, url) = Etcd::start_with_tls(&file("ca.pem"), &file("etcd.pem"), &file("etcd.key"));
    let unused = headrace_integration_tests::Ports::reserve();
    let node = |authority| {
        let spec = quick_node().flag("--etcd-cert", file("node.pem")).flag("--etcd-key", file("node.key"));
        spec.flag("--etcd-ca", file(authority)).flag("--etcd", &url)
    };
    assert_mentions(node("other-ca.pem").refused(), &["certificate"]);
    assert_mentions(node("missing.pem").refused(), &["missing.pem"]);
    let started = node("ca.pem").flag("--etcd", format!("https://127.0.0.1:{},{url}", unused.first)).start();
    create_bucket(&started.client(), "secure").await.put("key", "value").await.unwrap();
    wait_for_registrations(&etcd, 1);
}
