//! What clients see while nodes die and restart.

use std::time::{Duration, Instant};

use futures::future::join_all;
use headrace::{Kind, MemberState};
use headrace_integration_tests::{Cluster, Content, Etcd, KIB, create_bucket, eventually, wait_until};

use crate::stock::{Stock, Traffic, quick_cluster, quick_node, wait_until_caught_up};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn with_two_replicas_a_killed_node_loses_nothing_and_returns_without_old_heads() {
    let mut cluster = Cluster::start(3, 2);
    let stock = Stock::put(&cluster.client()).await;
    let keys: Vec<_> = (0..60).map(|number| format!("changing/{number}")).collect();
    let put_all = async |value: &'static str| {
        let results = stock.mutable.put_many(keys.iter().map(|key| (key, value)).collect(), Default::default()).await;
        assert!(results.iter().all(Result::is_ok), "{results:?}");
    };
    put_all("old").await;

    cluster.nodes[0].kill();
    let killed_at = Instant::now();
    stock.check().await;
    println!("with default times, every key was served again {:.1?} after the kill", killed_at.elapsed());
    put_all("new").await;
    assert!(stock.mutable.delete_many(&keys[..30]).await.iter().all(|deleted| *deleted == Ok(true)));

    cluster.nodes[0].restart_elsewhere();
    wait_until_caught_up(&cluster).await;
    let found = stock.mutable.get_many(&keys).await;
    assert_eq!(found, [vec![Ok(None); 30], vec![Ok(Some("new".into())); 30]].concat());
    stock.check().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_rolling_restart_under_load_fails_no_call() {
    let mut cluster = Cluster::start(3, 2);
    let stock = Stock::put(&cluster.client()).await;
    let traffic = Traffic::start(&stock.mutable);
    for at in 0..3 {
        traffic.flows().await;
        let began = Instant::now();
        assert!(cluster.nodes[at].terminate().success());
        println!("a node handed over and stopped in {:.1?}", began.elapsed());
        stock.check().await;
        cluster.nodes[at].restart();
        wait_until_caught_up(&cluster).await;
    }
    traffic.finish().await;
    stock.check().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn with_one_replica_an_absent_nodes_keys_are_unavailable_until_it_returns_with_all_of_them() {
    let mut cluster = quick_cluster(3, 1);
    let stock = Stock::put(&cluster.client()).await;
    cluster.nodes[0].kill();
    let is_absent = |map: headrace_proto::placement::Map| map.members.iter().any(|it| it.state == MemberState::Absent);
    wait_until("the map has it absent", || cluster.nodes[1].map().is_some_and(is_absent).then_some(()));

    let (impatient, keys) = (stock.mutable.with_timeout(Duration::from_secs(2)), (0..60).map(|at| at.to_string()));
    let results = impatient.stat_many(&keys.collect::<Vec<_>>()).await;
    assert!(results.iter().all(|result| *result != Ok(None)), "an absent node's key is no miss");
    assert!(results.iter().any(|result| result.as_ref().is_err_and(|error| error.kind() == Kind::Unavailable)));
    assert!(results.iter().any(Result::is_ok));
    let added: Vec<_> = (1000..1060).map(|seed| (seed.to_string(), Content::new(seed, KIB))).collect();
    for (key, content) in &added {
        assert_eq!(stock.immutable.put(key, content.bytes()).await, Ok(true));
    }

    cluster.nodes[0].restart();
    wait_until_caught_up(&cluster).await;
    stock.check().await;
    assert!(cluster.nodes[1].terminate().success());
    cluster.nodes[1].restart_elsewhere();
    stock.check().await;
    for (key, content) in &added {
        content.check(&stock.immutable.get(key).await.unwrap().expect("what a stand-in took is kept"));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn after_the_grace_period_lost_replicas_are_rebuilt() {
    let mut cluster = Cluster::start_with(Etcd::start(), 2, vec![quick_node().flag("--grace", "1s"); 3]);
    let stock = Stock::put(&cluster.client()).await;
    cluster.nodes.pop();
    wait_until_caught_up(&cluster).await;
    cluster.nodes.pop();
    stock.check().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_node_that_lost_its_index_copies_everything_again() {
    let mut cluster = quick_cluster(2, 2);
    let stock = Stock::put(&cluster.client()).await;
    cluster.nodes[0].kill();
    std::fs::remove_dir_all(cluster.nodes[0].data_dir().join("index")).unwrap();
    cluster.nodes[0].restart();
    stock.check().await;
    wait_until_caught_up(&cluster).await;
    cluster.nodes.pop();
    stock.check().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn one_of_many_puts_if_absent_wins_on_three_replicas() {
    let cluster = quick_cluster(3, 3);
    let bucket = create_bucket(&cluster.client(), "race").await;
    for key in (0..20).map(|number| number.to_string()) {
        let stored = join_all((0..16).map(|racer: u8| bucket.put_if_absent(&key, vec![racer]))).await;
        let winners: Vec<_> = (0..16u8).filter(|&racer| stored[usize::from(racer)].clone().unwrap()).collect();
        assert_eq!(bucket.get(&key).await.unwrap().unwrap(), winners);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_node_that_slept_through_a_buckets_removal_does_not_serve_it() {
    let cluster = quick_cluster(3, 1);
    let client = cluster.client();
    let stock = Stock::put(&client).await;
    let keys: Vec<_> = (0..60).map(|number| number.to_string()).collect();
    cluster.nodes[0].pause();
    cluster.nodes[1].client().remove_bucket("mutable").await.unwrap();
    cluster.nodes[0].resume();
    for result in stock.mutable.get_many(&keys).await {
        assert_eq!(result.map_err(|error| error.kind()), Err(Kind::NoSuchBucket));
    }
    eventually("every node has let go of it", async || {
        let reports = client.status().await.unwrap();
        let statuses: Vec<_> = reports.into_iter().filter_map(|report| report.status.ok()).collect();
        statuses.len() == 3 && statuses.iter().all(|status| status.buckets.len() == 1)
    })
    .await;
}
