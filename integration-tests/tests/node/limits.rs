//! The most buckets and sessions that a node takes.

use std::time::Duration;

use futures::future::join_all;
use headrace::{BucketInfo, Kind};
use headrace_integration_tests::{KIB, MIB, Node, allow_many_files, assert_fails, create_bucket, eventually};
use headrace_proto::frame::Operation;
use tokio::io::AsyncReadExt;

use crate::{KEPT, expect_stock, frames::Raw};

mod long {
    use super::*;

    #[tokio::test]
    async fn bucket_1001_is_refused_until_one_is_removed() {
        let mut node = Node::start();
        let client = node.client();
        for number in 0..1000 {
            create_bucket(&client, &format!("bucket-{number}")).await;
        }
        let one_more = BucketInfo { name: "one-more".into(), ..Default::default() };
        assert_fails(client.create_bucket(one_more).await, Kind::Full, &["1,000 buckets", "remove"]);
        node.restart();
        assert_eq!(client.list_buckets().await.unwrap().len(), 1000);
        client.remove_bucket("bucket-0").await.unwrap();
        let bucket = create_bucket(&client, "one-more").await;
        KEPT.put(&bucket, "key").await.expect_at(&bucket, "key").await;
    }

    #[tokio::test]
    async fn session_16_385_is_refused_until_one_ends() {
        const MAX_SESSIONS: u64 = 16_384;
        allow_many_files();
        let node = Node::start();
        let (raw, connected) = (Raw::new(&node).await, node.client().bucket("stock"));
        KEPT.expect_at(&connected, "kept").await;
        let sessions = async || node.status().await.connections;
        eventually("one session is left", async || sessions().await == 1).await;

        // Each waits for a reply, or they would pile up in the kernel's queue until their tickets expire.
        let (mut open, get) = (Vec::new(), raw.request(0, "absent", Operation::Get { range: 0..1, whole: false }, 0));
        while let missing @ 1.. = MAX_SESSIONS.saturating_sub(sessions().await) {
            let some = (0..missing.min(100)).map(async |_| {
                let mut stream = raw.send(&[raw.hello().await, get.clone()].concat()).await;
                stream.read_u8().await.map(|_| stream)
            });
            open.extend(join_all(some).await.into_iter().flatten());
        }
        let refused = node.client().bucket("stock").with_timeout(Duration::from_secs(5)).get("kept").await;
        assert_fails(refused, Kind::Unavailable, &["16,384 sessions", "HEADRACE_FLOWS"]);
        KEPT.expect_at(&connected, "kept").await;
        assert!(node.peak_rss_bytes() < (64 + 256) * MIB + MAX_SESSIONS as usize * 16 * KIB);

        open.pop();
        expect_stock(&node).await;
    }
}
