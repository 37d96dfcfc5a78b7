//! Clients that sleep through a join, as a Python program does between two calls.

use futures::{TryStreamExt, future::join_all};
use headrace::{Bucket, BucketInfo, CHUNK_BYTES, ListOptions, Selection};
use headrace_integration_tests::{
    Cluster, Content, KIB, create_bucket, create_bucket_with, eventually, origins::Web, runtime,
};
use tokio::runtime::Runtime;

use crate::stock::{quick_cluster, quick_node, wait_until_caught_up};

const KEYS: u64 = 40;
const LARGE: Content = Content { seed: 99, len: 12 * CHUNK_BYTES };

/// A client that learns nothing while it is in no call.
struct Sleeper {
    bucket: Bucket,
    runtime: Runtime,
}

impl Sleeper {
    fn new(cluster: &Cluster, bucket: &str) -> Self {
        let sleeper = Self { bucket: cluster.client().bucket(bucket), runtime: runtime() };
        sleeper.call(async |bucket| bucket.get("0").await.unwrap());
        sleeper
    }

    fn call<T>(&self, call: impl AsyncFnOnce(&Bucket) -> T) -> T {
        self.runtime.block_on(call(&self.bucket))
    }
}

fn keys() -> Vec<String> {
    (0..KEYS).map(|number| number.to_string()).collect()
}

async fn held_bytes(cluster: &Cluster, bucket: Option<&str>) -> (u64, u64) {
    let statuses = join_all(cluster.nodes.iter().map(|node| node.status())).await;
    let parts = statuses.iter().flat_map(|status| &status.buckets).filter(|it| bucket.is_none_or(|one| it.name == one));
    parts.fold((0, 0), |sum, usage| (sum.0 + usage.used_bytes, sum.1 + usage.pinned_bytes))
}

#[test]
fn the_first_call_after_a_join_has_the_right_answer() {
    let (mut cluster, web, admin) = (quick_cluster(1, 1), Web::start(), runtime());
    let stored_bytes = admin.block_on(async {
        let client = cluster.client();
        let immutable = |name: &str| BucketInfo { name: name.into(), immutable: true, ..Default::default() };
        for name in ["immutable", "deleted"] {
            let bucket = create_bucket_with(&client, immutable(name)).await;
            join_all(keys().iter().map(|key| Content::new(1, KIB).put(&bucket, key))).await;
        }
        keys().iter().for_each(|key| web.put(key, Content::new(1, KIB).bytes()));
        for name in ["evicted", "unpinned", "pinned"] {
            let bucket = create_bucket_with(&client, BucketInfo { immutable: true, ..web.settings(name) }).await;
            assert!(join_all(keys().iter().map(|key| bucket.pin(key))).await.iter().all(Result::is_ok));
        }
        LARGE.put(&create_bucket(&client, "mutable").await, "large").await;
        held_bytes(&cluster, None).await.0
    });
    let [file, batch, lookup, listing, delete, evict, unpin, pinned] =
        ["mutable", "immutable", "immutable", "immutable", "deleted", "evicted", "unpinned", "pinned"]
            .map(|bucket| Sleeper::new(&cluster, bucket));
    let open = file.call(async |bucket| bucket.open("large").await.unwrap().unwrap());

    (0..2).for_each(|_| cluster.join(quick_node()));
    admin.block_on(wait_until_caught_up(&cluster));
    let has_let_go = async || held_bytes(&cluster, None).await.0 == stored_bytes;
    admin.block_on(eventually("the first node has let go", has_let_go));

    let everything = Selection::Prefix(String::new());
    let mut wrong = Vec::new();
    let mut expect = |call, is_right: bool| wrong.extend((!is_right).then_some(call));
    expect("read", file.call(async |_| open.read(..).await.is_ok_and(|bytes| bytes == LARGE.bytes())));
    let hit = Ok(Some(Content::new(1, KIB).bytes()));
    expect("get", batch.call(async |bucket| bucket.get_many(&keys()).await.iter().all(|found| *found == hit)));
    keys().iter().for_each(|key| web.put(key, Content::new(2, KIB).bytes()));
    expect("pinned", pinned.call(async |bucket| bucket.get_many(&keys()).await.iter().all(|found| *found == hit)));
    expect("exists", lookup.call(async |bucket| bucket.exists_many(&keys()).await.iter().all(|it| *it == Ok(true))));
    let listed: Vec<_> = listing.call(async |bucket| bucket.list(ListOptions::default()).try_collect().await.unwrap());
    expect("list", listed.len() as u64 == KEYS);
    let deleted = delete.call(async |bucket| bucket.delete_many(&keys()).await);
    expect("delete", deleted.iter().all(|existed| *existed == Ok(true)));
    expect("evict", evict.call(async |bucket| bucket.evict(&everything).await.unwrap().objects == KEYS));
    expect("unpin", unpin.call(async |bucket| bucket.unpin(&everything).await.unwrap().objects == KEYS));
    assert_eq!(wrong, [""; 0]);
    let left = ["deleted", "evicted", "unpinned"].map(|bucket| admin.block_on(held_bytes(&cluster, Some(bucket))));
    assert_eq!(left, [(0, 0), (0, 0), (KEYS * KIB as u64, 0)]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_replica_serves_what_was_warmed_without_the_origin() {
    let (mut cluster, web) = (quick_cluster(2, 2), Web::start());
    let (settings, content) = (BucketInfo { immutable: true, ..web.settings("warmed") }, Content::new(1, KIB));
    let bucket = create_bucket_with(&cluster.client(), settings).await;
    for key in keys() {
        web.put(&key, content.bytes());
        bucket.warm(&key).await.unwrap();
        web.put(&key, Content::new(2, KIB).bytes());
    }
    assert!(cluster.nodes[0].terminate().success());
    join_all(keys().iter().map(|key| content.expect_at(&bucket, key))).await;
}
