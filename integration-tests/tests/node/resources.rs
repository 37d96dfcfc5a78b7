//! The CPU, memory and drive reads that a node and a client take.

use std::time::{Duration, Instant};

use futures::TryStreamExt;
use headrace::{CHUNK_BYTES, PutOptions};
use headrace_integration_tests::{
    Content, GIB, KIB, MIB, Node, PATIENCE, Process, create_bucket, in_own_process, runtime,
};

use crate::{KEPT, stock};

#[tokio::test]
async fn an_idle_node_takes_under_one_percent_of_a_core() {
    let node = Node::start();
    let connected = stock(&node).await;
    KEPT.expect_at(&connected, "kept").await;
    let (cpu_before, started) = (node.cpu_time(), Instant::now());
    tokio::time::sleep(Duration::from_secs(3)).await;
    let (cpu, elapsed) = (node.cpu_time() - cpu_before, started.elapsed());
    println!("{cpu:?} of CPU in {elapsed:?}");
    assert!(cpu < elapsed / 100 && !cpu_before.is_zero());
}

#[tokio::test]
async fn a_4_kib_range_of_a_large_object_reads_at_most_32_kib() {
    let node = Node::start();
    let bucket = create_bucket(&node.client(), "ranges").await;
    let content = Content::new(1, 2 * CHUNK_BYTES + 40_000).put(&bucket, "large").await;
    let read_bytes = async || node.status().await.drives[0].read_bytes as usize;
    // Within a block, across two, across two chunks, and into the last chunk, which is packed.
    for start in [0, MIB + 4097, CHUNK_BYTES - 1, 2 * CHUNK_BYTES - 1, 2 * CHUNK_BYTES + 8191, content.len - 4 * KIB] {
        let before = read_bytes().await;
        let bytes = bucket.get_range("large", start as u64..(start + 4 * KIB) as u64).await.unwrap().unwrap();
        content.check_range(start..start + 4 * KIB, &bytes);
        let read = read_bytes().await - before;
        assert!((4 * KIB..=32 * KIB).contains(&read), "{read} bytes for the range at {start}");
    }
}

#[test]
fn a_client_streams_10_gib_in_under_256_mib() {
    in_own_process(|| {
        let node = Node::spec().flag("--capacity", "11GiB").start();
        let content = Content::new(1, 10 * GIB + 1);
        runtime().block_on(async {
            let bucket = create_bucket(&node.client(), "large").await.with_timeout(PATIENCE);
            let mut writer = bucket.writer("model", PutOptions::default()).await.unwrap();
            for start in (0..content.len).step_by(CHUNK_BYTES) {
                writer.write(content.range(start..start + CHUNK_BYTES)).await.unwrap();
            }
            assert_eq!(writer.finish().await, Ok(true));

            let (mut pieces, mut read) = (bucket.open("model").await.unwrap().unwrap().stream(..), 0);
            while let Some(piece) = pieces.try_next().await.unwrap() {
                content.check_range(read..read + piece.len(), &piece);
                read += piece.len();
            }
            assert_eq!(read, content.len);

            for edge in [2 * GIB, 4 * GIB, content.len] {
                let bytes = bucket.get_range("model", edge as u64 - 5..edge as u64 + 5).await.unwrap().unwrap();
                content.check_range(edge - 5..edge + 5, &bytes);
            }
        });
        let peak = Process::own_peak_rss_bytes();
        println!("the client's memory peaked at {} MiB", peak / MIB);
        assert!(peak < 256 * MIB);
        node.expect_memory_within_bound(content.len.div_ceil(CHUNK_BYTES));
    });
}
