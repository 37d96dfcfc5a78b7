//! Joining, draining and forgetting nodes.

use std::time::{Duration, Instant};

use headrace::{Client, Kind};
use headrace_integration_tests::{Cluster, Content, Etcd, MIB, assert_fails, create_bucket, eventually, wait_until};

use crate::stock::{Stock, Traffic, id_of, members, quick_cluster, quick_node, wait_until_caught_up};

/// What each member holds.
async fn used_bytes(client: &Client) -> Vec<u64> {
    let statuses = client.status().await.unwrap().into_iter().filter_map(|report| report.status.ok());
    statuses.map(|status| status.buckets.iter().map(|bucket| bucket.used_bytes).sum()).collect()
}

async fn replace_every_node_under_load(replicas: u8) {
    let mut cluster = Cluster::start(replicas.into(), replicas);
    let client = cluster.client();
    let stock = Stock::put(&client).await;
    let traffic = Traffic::start(&stock.mutable);
    for _ in 0..replicas {
        cluster.join(headrace_integration_tests::Node::spec());
        wait_until_caught_up(&cluster).await;
        stock.check().await;
        let (leaver, mut reports) = (cluster.nodes.remove(0), Vec::new());
        client.drain_node(id_of(&client, &leaver).await, false, |left| reports.push(left)).await.unwrap();
        assert!(reports.first().is_some_and(|left| left.bytes_left > 0), "{reports:?}");
        assert!(used_bytes(&client).await.contains(&0));
        drop(leaver);
        stock.check().await;
    }
    traffic.finish().await;
    let is_left = |map: &headrace_proto::placement::Map| map.members.len() == cluster.nodes.len();
    wait_until("the drained nodes leave the map without a grace period", || cluster.nodes[0].map().filter(is_left));
    assert!(used_bytes(&client).await.iter().all(|used| *used >= stock.bytes()));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn joins_and_drains_keep_every_object_with_one_replica() {
    replace_every_node_under_load(1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn joins_and_drains_keep_every_object_with_two_replicas() {
    replace_every_node_under_load(2).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_newcomer_copies_many_pages_no_faster_than_its_repair_rate() {
    let mut cluster = quick_cluster(1, 2);
    let client = cluster.client();
    let bucket = create_bucket(&client, "many").await;
    let objects: Vec<_> = (0..5000).map(|seed| (seed.to_string(), Content::new(seed, 2000).bytes())).collect();
    assert!(bucket.put_many(objects.clone(), Default::default()).await.iter().all(Result::is_ok));

    let began = Instant::now();
    cluster.join(quick_node().flag("--repair-rate", "4MB/s"));
    wait_until_caught_up(&cluster).await;
    assert!(began.elapsed() > Duration::from_millis(2400), "10 MB moved in {:?}", began.elapsed());
    assert_eq!(members(&client).await.iter().map(|member| member.copied_bytes).sum::<u64>(), 10_000_000);
    assert!(cluster.nodes[0].terminate().success());
    let (keys, values): (Vec<_>, Vec<_>) = objects.into_iter().map(|(key, bytes)| (key, Ok(Some(bytes)))).unzip();
    assert!(bucket.get_many(&keys).await == values);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_drain_without_room_elsewhere_is_refused_and_a_drain_can_be_cancelled() {
    let specs = [quick_node().flag("--capacity", "1GiB"), quick_node().flag("--capacity", "128MiB")];
    let cluster = Cluster::start_with(Etcd::start(), 1, specs);
    let client = cluster.client();
    let (large, small) = (id_of(&client, &cluster.nodes[0]).await, id_of(&client, &cluster.nodes[1]).await);
    let (bucket, content) = (create_bucket(&client, "large").await, Content::new(1, MIB));
    let keys: Vec<_> = (0..140).map(|number| number.to_string()).collect();
    for key in &keys {
        bucket.put(key, content.bytes()).await.unwrap();
    }
    assert_fails(client.drain_node(large, false, |_| ()).await, Kind::Full, &["room", "128", "add capacity"]);

    client.drain_node(small, false, |_| ()).await.unwrap();
    assert_fails(client.drain_node(large, true, |_| ()).await, Kind::Full, &["no other node"]);
    client.cancel_drain(small).await.unwrap();
    wait_until_caught_up(&cluster).await;
    eventually("it holds data again", async || !used_bytes(&client).await.contains(&0)).await;
    for key in &keys {
        content.check(&bucket.get(key).await.unwrap().expect("nothing was lost"));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn forgetting_dead_nodes_lets_a_minority_go_on_and_they_return_as_new() {
    let mut cluster = quick_cluster(3, 1);
    let client = cluster.client();
    let stock = Stock::put(&client).await;
    let dead = [id_of(&client, &cluster.nodes[1]).await, id_of(&client, &cluster.nodes[2]).await];
    assert_fails(client.forget_node(dead[0]).await, Kind::Invalid, &["still running"]);
    cluster.nodes[1..].iter_mut().for_each(|node| node.kill());
    for node in dead {
        client.forget_node(node).await.unwrap();
    }
    wait_until("the map lets them go", || cluster.nodes[0].map().filter(|map| map.members.len() == 1));
    assert!((1..stock.objects().count()).contains(&stock.missing().await));

    let keys: Vec<_> = (0..100).map(|number| number.to_string()).collect();
    assert!(stock.mutable.delete_many(&keys).await.iter().all(Result::is_ok));
    cluster.nodes[1..].iter_mut().for_each(|node| node.restart());
    wait_until_caught_up(&cluster).await;
    assert_eq!(stock.mutable.get_many(&keys).await, vec![Ok(None); keys.len()]);
}
