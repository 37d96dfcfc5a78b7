//! GPU memory when the node fails, and proof that the behaviour suite would notice a missing wait.

use std::time::Duration;

use headrace::{CHUNK_BYTES, Client, Transport};
use headrace_integration_tests::{
    Content, MIB, Node, Output, assert_mentions, command, create_bucket,
    gpu::{holding, read},
};

use crate::damage::{findable, flip, pages};

#[tokio::test]
async fn no_damaged_byte_reaches_the_gpu() {
    let mut node = Node::spec().flag("--capacity", "64MiB").start();
    let bucket = create_bucket(&node.client(), "damage").await;
    let objects = [findable(0, 5000), findable(1, 5000), findable(2, 2 * CHUNK_BYTES)];
    for (key, content) in &objects {
        content.put(&bucket, key).await;
    }
    // This empties the memory tier.
    node.restart();
    let drive = node.data_dir().join("drive");
    for (_, content) in &objects {
        flip(&drive, pages(&drive, *content)[0] + 99);
    }

    let blank = |number: usize| holding(number, &vec![0; objects[number].1.len]);
    let mut results = bucket.get_many_into(vec![("0", blank(0))]).await;
    results.extend([bucket.get_into("1", blank(1)).await, bucket.get_into("2", blank(2)).await]);
    for ((buffer, found), (_, content)) in results.into_iter().zip(objects) {
        assert_eq!(found, Ok(None));
        let (found, right) = (read(&buffer), content.bytes());
        let mut chunks = found.chunks(CHUNK_BYTES).zip(right.chunks(CHUNK_BYTES));
        assert!(chunks.all(|(found, right)| found == right || found == vec![0; found.len()]));
    }
}

/// The first try leaves its pinned memory with new pages, which the second try fills and the driver does not know.
#[tokio::test(flavor = "multi_thread")]
async fn a_get_into_the_gpu_that_outlives_its_node_on_the_same_host_has_the_right_bytes() {
    let mut node = Node::start();
    let mut config = node.config();
    config.transport = Transport::Local;
    let bucket = create_bucket(&Client::new(config).unwrap(), "restart").await;
    let content = Content::new(1, MIB).put(&bucket, "key").await;
    Content::new(2, MIB).put(&bucket, "other").await;
    let (target, _) = bucket.get_into("other", holding(0, &vec![0; MIB])).await;

    node.pause();
    let get = tokio::spawn(async move { bucket.get_into("key", target).await });
    tokio::time::sleep(Duration::from_millis(200)).await;
    node.restart();
    let (target, found) = get.await.unwrap();
    assert_eq!(found, Ok(Some(MIB)));
    content.check(&read(&target));
}

mod stand_in {
    use super::*;

    fn output_without_waits(waits: &str, check: &str) -> String {
        let mut test = command([std::env::current_exe().unwrap()]);
        test.args([&format!("behaviour::{check}"), "--exact"]).env("HEADRACE_TEST_SKIP_WAITS", waits);
        Output::of(&mut test).exited(101).text()
    }

    #[test]
    fn the_suite_fails_without_the_wait_for_a_copy() {
        let output = output_without_waits("copies", "gpu_memory_is_filled_when_the_call_returns");
        assert_mentions(output, &["returned before its bytes were on the GPU"]);
    }

    #[test]
    fn the_suite_fails_without_the_wait_for_the_callers_stream() {
        let output = output_without_waits("callers", "a_call_comes_after_the_work_on_its_gpu_stream");
        assert_mentions(output, &["did not wait for its stream"]);
    }
}
