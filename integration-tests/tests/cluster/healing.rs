//! Nodes that return blank or are cut off, and an etcd that is full or has been emptied.

use std::time::Duration;

use headrace::{Client, Kind, Right};
use headrace_integration_tests::{
    Network, assert_fails, assert_mentions, command, create_bucket, eventually, http_get, runtime, wait_until,
};

use crate::{
    site::{Fault, Site},
    stock::{Stock, members, quick_cluster, quick_node, wait_until_caught_up},
};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_blank_node_at_an_absent_members_address_takes_its_place_at_once() {
    let mut cluster = quick_cluster(3, 2);
    let stock = Stock::put(&cluster.client()).await;
    let node = &mut cluster.nodes[0];
    node.kill();
    std::fs::remove_dir_all(node.data_dir()).unwrap();
    node.restart();
    eventually("it is ready", async || http_get(&node.address(2), "/readyz").await.0 == 200).await;
    assert_eq!(node.map().unwrap().members.len(), 3);
    assert!(node.status().await.member.unwrap().copied_bytes > 0, "it was ready before it was refilled");

    wait_until_caught_up(&cluster).await;
    assert!(cluster.nodes[1].terminate().success());
    stock.check().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_blank_node_on_an_emptied_etcd_waits_for_the_refill() {
    let mut cluster = quick_cluster(2, 2);
    let client = cluster.client();
    let stock = Stock::put(&client).await;
    cluster.etcd.restart_empty();
    let keys = || cluster.etcd.ctl(&["get", "--prefix", "--keys-only", "/headrace/"]).text();
    wait_until("the members are registered again", || keys().contains("nodes/").then_some(()));
    let mut blank = quick_node().etcd(&cluster.etcd).flag("--replicas", 2).spawn();
    let is_settled = || blank.log().contains("headrace etcd refill") || blank.stdout().contains("listening");
    wait_until("it waits or serves", || is_settled().then_some(()));

    client.refill_etcd(&[]).await.unwrap();
    blank.wait_until_serving();
    cluster.nodes.push(blank);
    wait_until_caught_up(&cluster).await;
    stock.check().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_refill_replaces_a_cluster_that_a_blank_node_has_made_meanwhile() {
    let mut cluster = quick_cluster(2, 2);
    let client = cluster.client();
    let stock = Stock::put(&client).await;
    cluster.nodes.iter().for_each(|node| node.pause());
    cluster.etcd.restart_empty();
    let mut founder = quick_node().etcd(&cluster.etcd).start();
    cluster.nodes.iter().for_each(|node| node.resume());

    client.refill_etcd(&[]).await.unwrap();
    wait_until_caught_up(&cluster).await;
    stock.check().await;
    create_bucket(&client, "afterwards").await;
    assert!(!founder.wait().success());
    assert_mentions(founder.log(), &["another cluster", "erase"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_full_etcd_shows_in_status_doctor_and_metrics_and_can_be_cured() {
    let mut cluster = quick_cluster(3, 2);
    let (client, cli) = (cluster.client(), cluster.cli());
    let stock = Stock::put(&client).await;
    cluster.etcd.restart_with("--quota-backend-bytes=8000000");
    let (url, filler) = (cluster.etcd.url(), "x".repeat(100_000));
    while command(["etcdctl", "--endpoints", &url, "put", "/filler", &filler]).output().unwrap().status.success() {}
    cluster.nodes[2].kill();

    let shows = async |line: &str| http_get(&cluster.nodes[0].address(2), "/metrics").await.1.contains(line);
    tokio::time::timeout(Duration::from_secs(120), async {
        eventually("etcd counts as down", async || shows("headrace_etcd_up 0\n").await).await;
        let is_whole = async || shows("headrace_partitions{state=\"degraded\"} 0\n").await;
        eventually("partitions count as degraded", async || !is_whole().await).await;
    })
    .await
    .expect("the metrics show nothing");
    let says_so = async || members(&client).await.iter().all(|member| member.etcd_problem.is_some());
    eventually("every node says so", says_so).await;
    assert_mentions(cli.run(&["doctor", "--timeout", "3s"]).exited(2).text(), &["is full", "alarm disarm"]);

    // The manual's cure.
    let revision = cluster.etcd.ctl(&["get", "/", "--write-out", "json"]).json()["header"]["revision"].to_string();
    for words in [&["compact", "--physical", &revision][..], &["defrag"], &["alarm", "disarm"]] {
        cluster.etcd.ctl(words);
    }
    stock.check().await;
    eventually("etcd counts as up", async || shows("headrace_etcd_up 1\n").await).await;
}

#[test]
fn a_node_that_is_cut_off_stops_honouring_tokens_and_one_that_only_lacks_etcd_does_not() {
    Network::isolated(|network| {
        let hosts = (0..3).map(|_| network.add_host()).collect();
        // Tokens are honoured for twenty fence periods.
        let mut site = Site::start(network, hosts, 3, quick_node().flag("--fence", "1s"));
        runtime().block_on(async {
            let admin = site.cluster.client();
            Stock::put(&admin).await;
            let mut config = site.cluster.config();
            config.token = Some(admin.create_token("job", &[("immutable", Right::Read)]).await.unwrap());
            let (job, nodes) = (Client::new(config).unwrap(), admin.status().await.unwrap());
            let ip = site.hosts[0].ip().to_owned();
            let answers = async |is_cut_off: bool| {
                let reports = job.status().await.unwrap().into_iter();
                reports.filter(|it| (it.member.name == ip) == is_cut_off).map(|it| it.status).collect::<Vec<_>>()
            };
            assert!(nodes.len() == 3 && answers(true).await[0].is_ok());

            site.cluster.etcd.kill();
            site.inflict(Fault::CutOff, 0);
            let refuses = eventually("it refuses the token", async || answers(true).await[0].is_err());
            tokio::time::timeout(Duration::from_secs(120), refuses).await.expect("it honours the token for ever");
            tokio::time::sleep(Duration::from_secs(2)).await;
            assert_fails(answers(true).await.remove(0), Kind::Unavailable, &["revoked"]);
            assert!(answers(false).await.iter().all(Result::is_ok));
            assert!(job.bucket("immutable").get("7").await.unwrap().is_some());
            assert!(admin.status().await.unwrap().iter().all(|report| report.status.is_ok()));

            site.heal_all();
            eventually("it honours the token again", async || answers(true).await[0].is_ok()).await;
        });
    });
}
