//! Heads and chunks that lie on different nodes stay in step.

use std::time::Duration;

use headrace::{Bucket, BucketInfo, CHUNK_BYTES, MemberState, PutOptions, Version, peer::Peers};
use headrace_integration_tests::{Cluster, Content, Etcd, MIB, Node, NodeSpec, create_bucket, eventually, wait_until};
use headrace_proto::{BucketId, CHUNKS_PER_STRIPE, ChunkId, Partition, placement::Map};

use crate::stock::{quick_cluster, quick_node};

const STRIPE_BYTES: usize = CHUNKS_PER_STRIPE as usize * CHUNK_BYTES;
const TWO_STRIPES: Content = Content { seed: 1, len: STRIPE_BYTES + MIB };
const NEAR: usize = 0;
const FAR: usize = 1;
const THIRD: usize = 2;

#[tokio::test]
async fn a_head_goes_when_another_node_evicts_one_of_its_chunks() {
    let split = Split::start(Node::spec().flag("--capacity", "128MiB")).await;
    let (bucket, key) = (&split.bucket, &split.keys(NEAR, FAR).next().unwrap());
    let neighbour = &split.keys(NEAR, NEAR).next().unwrap();
    let untouched = Content::new(2, MIB).put(bucket, neighbour).await;
    TWO_STRIPES.put(bucket, key).await;

    for filler in split.keys(FAR, FAR).take(64) {
        Content::new(3, CHUNK_BYTES).put(bucket, &filler).await;
    }
    // No get has run into the gap.
    eventually("the head is dropped", async || !bucket.exists(key).await.unwrap()).await;
    assert_eq!(bucket.get(key).await, Ok(None));
    untouched.expect_at(bucket, neighbour).await;
}

#[tokio::test]
async fn an_object_outlives_the_absence_of_the_stand_in_that_has_its_chunk() {
    let mut split = Split::start(quick_node()).await;
    let has_third_stand_in = |key: &String| {
        let first = split.map.stand_ins(Partition::of_chunk(split.id, key, CHUNKS_PER_STRIPE)).next().unwrap();
        split.map.member(first).address == split.cluster.nodes[THIRD].endpoint()
    };
    let (bucket, key) = (&split.bucket.clone(), &split.keys(NEAR, FAR).find(has_third_stand_in).unwrap());
    split.cluster.nodes[FAR].kill();
    TWO_STRIPES.put(bucket, key).await;
    let version = bucket.stat(key).await.unwrap().unwrap().version;
    split.cluster.nodes[THIRD].kill();
    split.cluster.nodes[FAR].restart();
    split.wait_until_only_absent(THIRD);
    let (neighbour, info) = (split.keys(FAR, FAR).next().unwrap(), bucket.info().await.unwrap());
    assert_eq!(bucket.get(&neighbour).await, Ok(None));

    let chunk = ChunkId { bucket: split.id, key, version, index: CHUNKS_PER_STRIPE };
    Peers(split.cluster.client()).report_lost(&info, chunk).await;
    assert_eq!(bucket.exists(key).await, Ok(true));
    let got = bucket.with_timeout(Duration::from_secs(2)).get(key).await;
    assert!(got.is_err(), "a chunk that is only away is no miss");

    split.cluster.nodes[THIRD].restart();
    TWO_STRIPES.expect_at(bucket, key).await;
}

#[tokio::test]
async fn with_two_replicas_one_absent_node_puts_no_evicted_chunk_in_doubt() {
    let mut cluster = quick_cluster(3, 2);
    let (map, third) = (cluster.nodes[NEAR].map().unwrap(), cluster.nodes[THIRD].endpoint().to_owned());
    let bucket = create_bucket(&cluster.client(), "evicted").await.info().await.unwrap().bucket_id();
    let is_on_the_others = |key: &String| {
        map.owners(Partition::of_key(bucket, key)).iter().all(|owner| map.member(owner.member).address != third)
    };
    let key = &(0..).map(|number| number.to_string()).find(is_on_the_others).unwrap();
    cluster.nodes[THIRD].kill();
    let chunk = ChunkId { bucket, key, version: Version::random(), index: 1 };
    assert_eq!(Peers(cluster.client()).is_lost(BucketInfo::default().policy(), chunk).await, Ok(true));
}

#[tokio::test]
async fn with_two_replicas_a_put_leaves_no_chunk_on_one_stand_in_alone() {
    let mut cluster = quick_cluster(3, 2);
    let bucket = create_bucket(&cluster.client(), "copies").await;
    let id = bucket.info().await.unwrap().bucket_id();
    cluster.nodes[THIRD].kill();
    let is_absent = |map: &Map| map.members.iter().any(|member| member.state == MemberState::Absent);
    let map = wait_until("the map has it absent", || cluster.nodes[NEAR].map().filter(is_absent));
    let near = cluster.nodes[NEAR].endpoint().to_owned();
    let is_only_on = |key: &str, index, is_near: bool| {
        let owners = map.owners(Partition::of_chunk(id, key, index));
        owners.len() == 1 && (map.member(owners[0].member).address == near) == is_near
    };
    let mut keys = (0..1000).map(|number| number.to_string());
    let key = keys.find(|key| is_only_on(key, 0, true) && is_only_on(key, CHUNKS_PER_STRIPE, false)).unwrap();
    bucket.put(&key, "small").await.unwrap();
    cluster.nodes[FAR].kill();
    assert!(bucket.with_timeout(Duration::from_secs(5)).put(&key, TWO_STRIPES.bytes()).await.is_err());
}

#[tokio::test]
async fn a_head_whose_chunk_was_evicted_during_an_absence_goes_when_that_ends() {
    let mut split = Split::start(quick_node().flag("--capacity", "128MiB")).await;
    let (bucket, key) = (&split.bucket.clone(), &split.keys(NEAR, FAR).next().unwrap());
    TWO_STRIPES.put(bucket, key).await;
    split.cluster.nodes[THIRD].kill();
    for filler in split.keys(FAR, FAR).take(64) {
        Content::new(3, CHUNK_BYTES).put(bucket, &filler).await;
    }
    split.cluster.nodes[THIRD].restart();
    eventually("the head is dropped", async || !bucket.exists(key).await.unwrap()).await;
}

#[tokio::test]
async fn replaced_and_deleted_versions_give_up_their_space_on_every_node() {
    let split = Split::start(Node::spec()).await;
    let (bucket, key) = (&split.bucket, &split.keys(NEAR, FAR).next().unwrap());
    TWO_STRIPES.put(bucket, key).await;
    split.expect_live_bytes([STRIPE_BYTES, MIB]).await;
    Content::new(2, STRIPE_BYTES + 5).put(bucket, key).await;
    split.expect_live_bytes([STRIPE_BYTES, 5]).await;
    bucket.delete(key).await.unwrap();
    split.expect_live_bytes([0, 0]).await;
}

#[tokio::test]
async fn the_chunks_of_a_writer_that_died_give_up_their_space_even_after_an_outage() {
    let mut split = Split::start(Node::spec().flag("--abandon-after", "1s")).await;
    let (bucket, keys) = (&split.bucket, Vec::from_iter(split.keys(NEAR, FAR).take(2)));
    TWO_STRIPES.put(bucket, &keys[0]).await;
    // The far node's sweep waits for this one.
    split.cluster.nodes[NEAR].kill();
    tokio::time::sleep(Duration::from_secs(2)).await;
    split.cluster.nodes[NEAR].restart();
    TWO_STRIPES.expect_at(bucket, &keys[0]).await;
    let written = async |node: usize| split.cluster.nodes[node].status().await.drives[0].written_bytes as usize;
    let before = [written(NEAR).await, written(FAR).await];

    let mut writer = bucket.writer(&keys[1], PutOptions::default()).await.unwrap();
    // A writer holds its last chunk back.
    writer.write(Content::new(2, STRIPE_BYTES + CHUNK_BYTES + 1).bytes()).await.unwrap();
    eventually("its chunks are stored", async || {
        written(NEAR).await > before[NEAR] + STRIPE_BYTES && written(FAR).await > before[FAR] + CHUNK_BYTES
    })
    .await;
    drop(writer);

    split.expect_live_bytes([STRIPE_BYTES, MIB]).await;
    TWO_STRIPES.expect_at(bucket, &keys[0]).await;
}

#[tokio::test]
async fn a_writer_that_was_taken_for_dead_makes_its_chunks_live_again_before_it_commits() {
    let mut split = Split::start(Node::spec().flag("--abandon-after", "1s")).await;
    let (key, content) = (&split.keys(NEAR, FAR).next().unwrap(), Content::new(2, STRIPE_BYTES + CHUNK_BYTES + 1));
    let mut writer = split.bucket.writer(key, PutOptions::default()).await.unwrap();
    writer.write(content.bytes()).await.unwrap();
    let far = &split.cluster.nodes[FAR];
    eventually("a chunk is stored", async || far.status().await.drives[0].written_bytes > CHUNK_BYTES as u64).await;
    tokio::time::sleep(Duration::from_secs(2)).await;
    split.expect_live_bytes([0, 0]).await;

    // From now on no sweep comes to put things right.
    let far = &mut split.cluster.nodes[FAR];
    far.spec = far.spec.clone().flag("--abandon-after", "1day");
    far.restart();
    writer.finish().await.unwrap();
    // The last byte may have gone to a stand-in.
    assert!(split.live_bytes(FAR).await >= CHUNK_BYTES);
    content.expect_at(&split.bucket, key).await;
}

#[tokio::test]
async fn an_immutable_object_keeps_its_chunks_while_its_head_is_away() {
    let mut split = Split::start(Node::spec().flag("--abandon-after", "1s")).await;
    let client = split.cluster.client();
    let settings = BucketInfo { name: "frozen".into(), immutable: true, ..Default::default() };
    (split.id, split.bucket) = (client.create_bucket(settings).await.unwrap().bucket_id(), client.bucket("frozen"));
    TWO_STRIPES.put(&split.bucket, &split.keys(NEAR, FAR).next().unwrap()).await;

    split.cluster.nodes[NEAR].kill();
    tokio::time::sleep(Duration::from_secs(3)).await;
    assert_eq!(split.live_bytes(FAR).await, MIB);
}

/// Three nodes with one replica, and a bucket whose keys can be chosen by where they lie.
struct Split {
    cluster: Cluster,
    map: Map,
    bucket: Bucket,
    id: BucketId,
}

impl Split {
    async fn start(spec: NodeSpec) -> Self {
        let cluster = Cluster::start_with(Etcd::start(), 1, vec![spec; 3]);
        let bucket = create_bucket(&cluster.client(), "split").await;
        Self { map: cluster.wait_until_at_rest(), id: bucket.info().await.unwrap().bucket_id(), bucket, cluster }
    }

    /// The keys whose head and first stripe lie on one node, and whose second stripe on the other.
    fn keys(&self, first: usize, second: usize) -> impl Iterator<Item = String> {
        let lies_on = |key: &str, index, node: usize| {
            let owner = self.map.first_owner(Partition::of_chunk(self.id, key, index));
            owner.address == self.cluster.nodes[node].endpoint()
        };
        let keys = (0..).map(|number: u32| number.to_string());
        keys.filter(move |key| lies_on(key, 0, first) && lies_on(key, CHUNKS_PER_STRIPE, second))
    }

    fn wait_until_only_absent(&self, node: usize) {
        let is_so = |map: &Map| {
            let endpoint = self.cluster.nodes[node].endpoint();
            map.members.iter().all(|member| (member.state == MemberState::Absent) == (member.address == endpoint))
        };
        wait_until("the map has it absent", || self.cluster.nodes[NEAR].map().filter(is_so));
    }

    /// What a node holds that is not dead.
    async fn live_bytes(&self, node: usize) -> usize {
        self.cluster.nodes[node].status().await.buckets.iter().map(|usage| usage.used_bytes as usize).sum()
    }

    async fn expect_live_bytes(&self, expected: [usize; 2]) {
        for (node, expected) in [NEAR, FAR].into_iter().zip(expected) {
            let is_reached = async || self.live_bytes(node).await == expected;
            eventually(&format!("a node has {expected} live bytes"), is_reached).await;
        }
    }
}
