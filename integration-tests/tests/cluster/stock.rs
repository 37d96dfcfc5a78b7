//! Clusters that notice failures quickly, and objects of every shape to check them by.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
};

use futures::future::join_all;
use headrace::{Bucket, BucketInfo, CHUNK_BYTES, Client, MemberStatus, NodeId};
use headrace_integration_tests::{
    Cluster, Content, Etcd, KIB, Node, NodeSpec, PATIENCE, create_bucket, create_bucket_with, eventually,
};
use tokio::task::JoinHandle;

pub const LEASE_SECONDS: u64 = 2;
const SMALL_OBJECTS: u64 = 100;

pub fn quick_node() -> NodeSpec {
    Node::spec().flag("--lease", format!("{LEASE_SECONDS}s")).flag("--fence", "1500ms")
}

pub fn quick_cluster(nodes: usize, replicas: u8) -> Cluster {
    Cluster::start_with(Etcd::start(), replicas, vec![quick_node(); nodes])
}

pub async fn id_of(client: &Client, node: &Node) -> NodeId {
    client.find_node(node.endpoint()).await.unwrap().id
}

/// The status of each member that answers.
pub async fn members(client: &Client) -> Vec<MemberStatus> {
    client.status().await.unwrap().into_iter().filter_map(|report| report.status.ok()?.member).collect()
}

pub async fn wait_until_caught_up(cluster: &Cluster) {
    let (epoch, client) = (cluster.wait_until_at_rest().epoch, cluster.client());
    let is_ready = |member: &&MemberStatus| member.epoch >= epoch && member.caught_up && !member.fenced;
    eventually("all have caught up", async || {
        members(&client).await.iter().filter(is_ready).count() == cluster.nodes.len()
    })
    .await;
}

/// The same objects in a mutable and in an immutable bucket: empty, packed, of one chunk and of two stripes.
#[derive(Clone)]
pub struct Stock {
    pub mutable: Bucket,
    pub immutable: Bucket,
}

impl Stock {
    pub async fn put(client: &Client) -> Self {
        let frozen = BucketInfo { name: "immutable".into(), immutable: true, ..Default::default() };
        let stock = Self {
            mutable: create_bucket(client, "mutable").await.with_timeout(PATIENCE),
            immutable: create_bucket_with(client, frozen).await.with_timeout(PATIENCE),
        };
        join_all(
            stock
                .objects()
                .map(async |(bucket, key, content)| assert_eq!(bucket.put(&key, content.bytes()).await, Ok(true))),
        )
        .await;
        stock
    }

    pub fn objects(&self) -> impl Iterator<Item = (&Bucket, String, Content)> {
        let lens = (0..SMALL_OBJECTS as usize).map(|at| at * KIB).chain([4 * CHUNK_BYTES + 1]);
        let contents = (0..).zip(lens).map(|(seed, len)| Content::new(seed, len));
        contents.flat_map(|content| {
            [&self.mutable, &self.immutable].map(|bucket| (bucket, content.seed.to_string(), content))
        })
    }

    pub fn bytes(&self) -> u64 {
        self.objects().map(|(_, _, content)| content.len as u64).sum()
    }

    /// Every object is there, with its bytes.
    pub async fn check(&self) {
        assert_eq!(self.missing().await, 0, "objects were lost");
    }

    /// How many objects miss. The others have their bytes.
    pub async fn missing(&self) -> usize {
        let mut missing = 0;
        // Mutable gets wait until the client has found a returning node. Immutable ones ask a stand-in until then.
        for turn in [&self.mutable, &self.immutable] {
            let objects = self.objects().filter(|(bucket, ..)| bucket.name() == turn.name());
            let misses = objects.map(async |(bucket, key, content)| {
                bucket.get(&key).await.unwrap().inspect(|bytes| content.check(bytes)).is_none()
            });
            missing += join_all(misses).await.into_iter().filter(|missed| *missed).count();
        }
        missing
    }
}

/// Callers that each put a new value and read it back, over and over. No call may fail or miss.
pub struct Traffic {
    stop: Arc<AtomicBool>,
    rounds: Arc<AtomicU64>,
    callers: Vec<JoinHandle<()>>,
}

impl Traffic {
    pub fn start(bucket: &Bucket) -> Self {
        let (stop, rounds) = (Arc::<AtomicBool>::default(), Arc::<AtomicU64>::default());
        let call = |caller: u64| {
            let (bucket, stop, rounds) = (bucket.clone(), stop.clone(), rounds.clone());
            tokio::spawn(async move {
                let mut written = Vec::new();
                while !stop.load(SeqCst) {
                    let content = Content::new(rounds.fetch_add(1, SeqCst), KIB);
                    // Half of the keys are new, so that a put lost in a move is not covered by the next.
                    let key = format!(
                        "traffic/{caller}/{}",
                        if caller.is_multiple_of(2) { content.seed } else { content.seed % 8 }
                    );
                    bucket.put(&key, content.bytes()).await.expect("a put");
                    content.check(&bucket.get(&key).await.expect("a get").expect("a hit"));
                    written.retain(|(earlier, _)| *earlier != key);
                    written.push((key, content));
                    tokio::time::sleep(std::time::Duration::from_millis(10)).await;
                }
                for (key, content) in written {
                    content.check(&bucket.get(&key).await.expect("a get").expect("the last put"));
                }
            })
        };
        Self { callers: (0..4).map(call).collect(), stop, rounds }
    }

    /// Waits for some more calls.
    pub async fn flows(&self) {
        let goal = self.rounds.load(SeqCst) + 40;
        let has_failed = || self.callers.iter().any(JoinHandle::is_finished);
        eventually("calls are answered", async || self.rounds.load(SeqCst) >= goal || has_failed()).await;
    }

    pub async fn finish(self) {
        self.flows().await;
        self.stop.store(true, SeqCst);
        join_all(self.callers).await.into_iter().for_each(|ended| ended.expect("no call fails"));
    }
}
