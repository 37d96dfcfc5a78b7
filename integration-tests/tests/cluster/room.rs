//! Quotas, pins and expiry while the cluster grows, shrinks and changes its replicas.

use std::time::Duration;

use futures::{StreamExt, future::join_all, stream};
use headrace::{Bucket, BucketInfo, CHUNK_BYTES, Kind, PutOptions};
use headrace_integration_tests::{
    Cluster, Content, Etcd, KIB, MIB, PATIENCE, assert_fails, assert_mentions, create_bucket, create_bucket_with,
    eventually,
};

use crate::stock::{id_of, quick_cluster, quick_node, wait_until_caught_up};

async fn with_quota(cluster: &Cluster, name: &str, quota_bytes: usize, keep_when_full: bool) -> Bucket {
    let settings =
        BucketInfo { name: name.into(), quota_bytes: Some(quota_bytes as u64), keep_when_full, ..Default::default() };
    create_bucket_with(&cluster.client(), settings).await.with_timeout(PATIENCE)
}

/// Objects of one size, whose keys are their seeds.
struct Objects {
    bucket: Bucket,
    contents: Vec<Content>,
}

impl Objects {
    async fn put(bucket: &Bucket, seeds: std::ops::Range<u64>, len: usize) -> Self {
        let objects = Self { bucket: bucket.clone(), contents: seeds.map(|seed| Content::new(seed, len)).collect() };
        objects.count(async |key, content| content.put(bucket, &key).await == content).await;
        objects
    }

    async fn pin(self) -> Self {
        assert_eq!(self.count(async |key, _| self.bucket.pin(&key).await.unwrap().is_none()).await, 0);
        self
    }

    async fn missing(&self) -> usize {
        self.count(async |key, content| self.bucket.get(&key).await.unwrap().inspect(|it| content.check(it)).is_none())
            .await
    }

    async fn unpinned(&self) -> usize {
        self.count(async |key, _| !self.bucket.stat(&key).await.unwrap().is_some_and(|head| head.pinned)).await
    }

    async fn count(&self, test: impl AsyncFn(String, Content) -> bool) -> usize {
        let tests = stream::iter(&self.contents).map(|content| test(content.seed.to_string(), *content));
        tests.buffer_unordered(8).fold(0, async |count, holds| count + usize::from(holds)).await
    }
}

/// The bytes that all nodes hold of a bucket, and those of them that are pinned.
async fn usage(cluster: &Cluster, bucket: &Bucket) -> (usize, usize) {
    let statuses = join_all(cluster.nodes.iter().map(|node| node.status())).await;
    let parts = statuses.iter().flat_map(|status| &status.buckets).filter(|usage| usage.name == bucket.name());
    parts.fold((0, 0), |sum, usage| (sum.0 + usage.used_bytes as usize, sum.1 + usage.pinned_bytes as usize))
}

/// Waits until the nodes have also let go of what they have handed over.
async fn settle(cluster: &Cluster, bucket: &Bucket, most_bytes: usize) {
    wait_until_caught_up(cluster).await;
    eventually("no node has more than its own", async || usage(cluster, bucket).await.0 <= most_bytes).await;
}

async fn grow_with_quotas_at_90_percent(nodes: usize, replicas: u8) {
    const LEN: usize = 128 * KIB;
    let mut cluster = quick_cluster(nodes, replicas);
    let stored_bytes = 180 * LEN * usize::from(replicas);
    let mut all = Vec::new();
    for (name, keeps) in [("evicts", false), ("keeps", true)] {
        all.push(Objects::put(&with_quota(&cluster, name, stored_bytes * 10 / 9, keeps).await, 0..180, LEN).await);
    }
    (0..nodes).for_each(|_| cluster.join(quick_node()));
    for objects in &all {
        // Overwrites during the move need room too, although the bucket holds no more for them.
        Objects::put(&objects.bucket, 0..60, LEN).await;
    }
    for objects in &all {
        settle(&cluster, &objects.bucket, stored_bytes).await;
        Objects::put(&objects.bucket, 60..120, LEN).await;
        assert_eq!(objects.missing().await, 0, "in {}", objects.bucket.name());
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_second_node_costs_a_nearly_full_quota_nothing() {
    grow_with_quotas_at_90_percent(1, 1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn three_more_nodes_with_two_replicas_cost_a_nearly_full_quota_nothing() {
    grow_with_quotas_at_90_percent(3, 2).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_quota_still_limits_the_whole_cluster() {
    const QUOTA: usize = 24 * MIB;
    const LEN: usize = 128 * KIB;
    let cluster = quick_cluster(3, 1);
    let (evicts, keeps) =
        (with_quota(&cluster, "evicts", QUOTA, false).await, with_quota(&cluster, "keeps", QUOTA, true).await);
    Objects::put(&evicts, 0..(3 * QUOTA / LEN) as u64, LEN).await;
    eventually("the bucket is within its quota", async || usage(&cluster, &evicts).await.0 <= QUOTA).await;
    assert!(usage(&cluster, &evicts).await.0 > QUOTA * 3 / 4);

    let mut count = 0;
    let refused = loop {
        match keeps.put(&count.to_string(), Content::new(count, LEN).bytes()).await {
            Ok(_) => count += 1,
            refused => break refused,
        }
        assert!(count as usize * LEN <= QUOTA, "the bucket has passed its quota");
    };
    assert_fails(refused, Kind::Full, &["quota"]);
    assert!(count as usize * LEN > QUOTA * 9 / 10, "only {count} objects fit");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_object_that_fits_the_quota_is_stored_however_its_stripes_fall() {
    let cluster = quick_cluster(4, 1);
    // One stripe is more than a node's part of this quota.
    let (bucket, content) = (with_quota(&cluster, "large", 60 * MIB, false).await, Content::new(1, 8 * CHUNK_BYTES));
    for key in ["a", "b", "c"] {
        content.put(&bucket, key).await.expect_at(&bucket, key).await;
        bucket.delete(key).await.unwrap();
        eventually("its chunks are dead", async || usage(&cluster, &bucket).await.0 == 0).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn pins_of_three_quarters_of_a_quota_survive_three_joins() {
    const LEN: usize = 100 * KIB;
    let mut cluster = quick_cluster(1, 1);
    let bucket = with_quota(&cluster, "pinned", 400 * LEN, false).await;
    let pinned = Objects::put(&bucket, 0..300, LEN).await.pin().await;
    let (_, pinned_bytes) = usage(&cluster, &bucket).await;
    for _ in 0..3 {
        cluster.join(quick_node());
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
    settle(&cluster, &bucket, 300 * LEN).await;
    assert_eq!(usage(&cluster, &bucket).await.1, pinned_bytes);
    Objects::put(&bucket, 1000..1400, LEN).await;
    assert_eq!((pinned.missing().await, pinned.unpinned().await), (0, 0));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_drain_that_the_pins_would_not_fit_is_refused_and_a_forced_one_keeps_them() {
    let cluster = Cluster::start_with(Etcd::start(), 1, vec![quick_node().flag("--capacity", "64MiB"); 3]);
    let client = cluster.client();
    let bucket = create_bucket(&client, "pinned").await;
    // 56% of three nodes is 84% of two.
    let pinned = Objects::put(&bucket, 0..1100, 100 * KIB).await.pin().await;
    let leaver = id_of(&client, &cluster.nodes[2]).await;
    assert_fails(client.drain_node(leaver, false, |_| ()).await, Kind::Full, &["room", "add capacity"]);

    client.drain_node(leaver, true, |_| ()).await.unwrap();
    Objects::put(&bucket, 2000..2400, 100 * KIB).await;
    assert_eq!((pinned.missing().await, pinned.unpinned().await), (0, 0));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_pins_of_a_large_object_end_on_every_node_when_it_expires() {
    let mut cluster = quick_cluster(2, 1);
    let bucket = create_bucket(&cluster.client(), "expiring").await;
    let options = PutOptions::default().ttl(Duration::from_secs(15));
    bucket.put_with("large", Content::new(1, 24 * CHUNK_BYTES).bytes(), options).await.unwrap();
    bucket.pin("large").await.unwrap();
    cluster.join(quick_node());
    // The sweep that would find them otherwise waits for longer than this does.
    eventually("no pin is left", async || usage(&cluster, &bucket).await.1 == 0).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn replicas_are_raised_and_lowered_while_the_cluster_serves() {
    const LEN: usize = 100 * KIB;
    let mut cluster = quick_cluster(3, 1);
    let (cli, bucket) = (cluster.cli(), with_quota(&cluster, "data", 250 * LEN, false).await);
    let pinned = Objects::put(&bucket, 0..50, LEN).await.pin().await;
    let others = Objects::put(&bucket, 50..100, LEN).await;
    let set = |replicas| cli.run(&["cluster", "set", "--replicas", replicas]);
    assert_mentions(set("3").exited(2).stderr, &["quota", "\"data\""]);
    assert_mentions(set("4").exited(2).stderr, &["1", "3"]);

    set("2").exited(0);
    cluster.replicas = 2;
    wait_until_caught_up(&cluster).await;
    assert_eq!(usage(&cluster, &bucket).await.0, 200 * LEN);
    // Its flag still says 1.
    assert!(cluster.nodes[0].terminate().success());
    assert_eq!((pinned.missing().await, others.missing().await), (0, 0));
    cluster.nodes[0].restart();
    wait_until_caught_up(&cluster).await;

    set("1").exited(0);
    cluster.replicas = 1;
    settle(&cluster, &bucket, 100 * LEN).await;
    assert_eq!((pinned.missing().await, pinned.unpinned().await, others.missing().await), (0, 0, 0));
}
