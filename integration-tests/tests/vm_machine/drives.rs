//! Drives that fail, hang or crawl, made with the device mapper.

use std::time::Duration;

use futures::future::join_all;
use headrace::{BLOCK_BYTES, Bucket, CHUNK_BYTES, Client, Kind, Transport};
use headrace_integration_tests::{
    Content, KIB, Node, PATIENCE, assert_fails, assert_mentions, create_bucket, eventually,
    expect_last_puts_after_tight_loops,
    vm::{Afterwards, DRIVES, shell},
};
use headrace_proto::connection::WINDOW;

use crate::{patient_bucket, spec};

const MAPPED: [&str; 2] = ["/dev/mapper/first", "/dev/mapper/second"];
/// Without udev, `dmsetup` must make the devices' nodes itself.
const DMSETUP: &str = "DM_DISABLE_UDEV=1 dmsetup";
/// The first 128 MiB of a drive.
const SECTORS: &str = "0 262144";

/// Blank [`MAPPED`] devices, which pass everything on to the VM's drives.
fn map_drives() -> Afterwards {
    for (name, drive) in ["first", "second"].into_iter().zip(DRIVES) {
        shell(&format!("blkdiscard --force --zeroout --length 128MiB {drive}"));
        shell(&format!("{DMSETUP} create {name} --table '{SECTORS} linear {drive} 0'"));
    }
    // A killed process's rings let go of their files a moment after it has ended.
    Afterwards("until DM_DISABLE_UDEV=1 dmsetup remove_all && dmsetup ls | grep -q 'No devices'; do sleep 0.1; done")
}

fn change_first(target: &str) {
    shell(&format!("{DMSETUP} reload first --table '{SECTORS} {target}'; {DMSETUP} resume first"));
}

async fn states(node: &Node) -> Vec<String> {
    let mut drives = node.status().await.drives;
    drives.sort_by(|one, other| one.path.cmp(&other.path));
    drives.into_iter().map(|drive| drive.state).collect()
}

fn object(number: u64) -> (String, Content) {
    (number.to_string(), Content::new(number, [3 * KIB, 100 * KIB][number as usize / 2 % 2]))
}

/// Puts objects until each drive has `count`, and returns those of the first and of the second.
async fn spread(node: &Node, bucket: &Bucket, count: usize) -> [Vec<(String, Content)>; 2] {
    let (mut on, mut writes) = ([Vec::new(), Vec::new()], 0);
    while on.iter().any(|objects| objects.len() < count) {
        let (key, content) = object((on[0].len() + on[1].len()) as u64);
        content.put(bucket, &key).await;
        let first = node.status().await.drives.into_iter().find(|drive| drive.path == MAPPED[0]).unwrap();
        on[usize::from(std::mem::replace(&mut writes, first.writes) == first.writes)].push((key, content));
    }
    on
}

async fn expect_all(bucket: &Bucket, objects: &[(String, Content)]) {
    for (key, content) in objects {
        content.expect_at(bucket, key).await;
    }
}

#[tokio::test]
async fn a_drive_that_gives_only_errors_is_taken_out_and_the_other_serves_across_a_restart() {
    let _mapped = map_drives();
    let mut node = spec().drive(MAPPED[0]).drive(MAPPED[1]).start();
    let bucket = patient_bucket(&node).await;
    let [lost, mut left] = spread(&node, &bucket, 8).await;

    change_first("error");
    for (key, content) in lost {
        assert_eq!(bucket.get(&key).await, Ok(None));
        content.put(&bucket, &key).await;
        left.push((key, content));
    }
    expect_all(&bucket, &left).await;
    assert_eq!(states(&node).await, ["failed", "serving"]);
    assert_mentions(node.log(), &["took a failed drive out", MAPPED[0]]);

    node.terminate();
    node.restart();
    assert_mentions(node.log(), &["left a failed drive out", MAPPED[0], "Input/output error"]);
    expect_all(&bucket, &left).await;
}

#[tokio::test]
async fn a_drive_that_hangs_is_kept_and_the_other_serves_meanwhile() {
    let _mapped = map_drives();
    let node = spec().drive(MAPPED[0]).drive(MAPPED[1]).start();
    let bucket = patient_bucket(&node).await;
    let [held_up, mut others] = spread(&node, &bucket, 4).await;

    shell(&format!("{DMSETUP} suspend first"));
    let resume = Afterwards("DM_DISABLE_UDEV=1 dmsetup resume first");
    let waiting = bucket.clone();
    let waiting = tokio::spawn(async move { expect_all(&waiting, &held_up).await });
    // A put or two hang, and then the drive gets no more.
    let (hurried, mut number, mut in_a_row) = (bucket.with_timeout(Duration::from_secs(3)), 1000, 0);
    eventually("eight puts in a row succeed", async || {
        let (key, content) = object(number);
        let is_stored = hurried.put(&key, content.bytes()).await.is_ok();
        others.extend(is_stored.then_some((key, content)));
        (number, in_a_row) = (number + 1, if is_stored { in_a_row + 1 } else { 0 });
        in_a_row == 8
    })
    .await;
    expect_all(&bucket, &others).await;
    assert!(!waiting.is_finished());

    drop(resume);
    waiting.await.unwrap();
    assert_eq!(states(&node).await, ["serving"; 2]);
}

#[tokio::test]
async fn reads_that_hang_leave_their_client_the_other_drive_and_never_reach_a_returned_buffer() {
    for transport in [Transport::Tcp, Transport::Local] {
        let _mapped = map_drives();
        let node = spec().drive(MAPPED[0]).drive(MAPPED[1]).start();
        let [held_up, others] = spread(&node, &patient_bucket(&node).await, 4).await;
        let (key, content) = held_up.into_iter().max_by_key(|(_, content)| content.len).unwrap();
        let mut config = node.config();
        (config.transport, config.flows) = (transport, 1);
        let bucket = Client::new(config).unwrap().bucket("machine").with_timeout(PATIENCE);
        expect_all(&bucket, &others).await;

        shell(&format!("{DMSETUP} suspend first"));
        let resume = Afterwards("DM_DISABLE_UDEV=1 dmsetup resume first");
        // A whole window of reads, and more than a session's share. Parts bypass the memory tier.
        let hurried = bucket.with_timeout(Duration::from_secs(3));
        let mut memory = bucket.client().allocate(WINDOW * 96 * KIB).unwrap();
        let reads = (0..WINDOW).map(|_| hurried.get_range_into(&key, BLOCK_BYTES as u64, memory.split_to(96 * KIB)));
        // The client stands still, so that it hears of the deadline from the node first.
        let pause = async {
            tokio::time::sleep(Duration::from_secs(2)).await;
            std::thread::sleep(Duration::from_secs(3));
        };
        let (mut buffers, results): (Vec<_>, Vec<_>) = tokio::join!(join_all(reads), pause).0.into_iter().unzip();
        results.into_iter().for_each(|result| assert_fails(result, Kind::TimedOut, &[]));
        buffers.iter_mut().for_each(|buffer| buffer.fill(7));
        expect_all(&bucket, &others).await;

        drop(resume);
        content.expect_at(&bucket, &key).await;
        assert!(buffers.iter().all(|buffer| **buffer == [7; 96 * KIB]));
    }
}

#[tokio::test]
async fn reads_that_together_exceed_the_nodes_memory_all_end_after_a_stall() {
    let _mapped = map_drives();
    let node = spec().drive(MAPPED[0]).start();
    let (mut config, content) = (node.config(), Content::new(1, CHUNK_BYTES));
    (config.transport, config.flows) = (Transport::Tcp, 1);
    let bucket = create_bucket(&Client::new(config).unwrap(), "stall").await.with_timeout(Duration::from_secs(60));
    content.put(&bucket, "large").await;

    shell(&format!("{DMSETUP} suspend first"));
    let resume = Afterwards("DM_DISABLE_UDEV=1 dmsetup resume first");
    // Different parts, so that they share no read.
    let read = async |block: usize| {
        let bytes = bucket.get_range("large", (block * BLOCK_BYTES) as u64..).await.unwrap().unwrap();
        content.check_range(block * BLOCK_BYTES..CHUNK_BYTES, &bytes);
    };
    tokio::join!(join_all((1..=12).map(read)), async {
        tokio::time::sleep(Duration::from_secs(10)).await;
        drop(resume);
    });
}

#[tokio::test]
async fn the_last_put_of_a_tight_loop_survives_slow_writes() {
    let _mapped = map_drives();
    shell(&format!("mkfs.ext4 -q {0}; mkdir -p /run/slow; mount {0} /run/slow", MAPPED[0]));
    let _mounted = Afterwards("umount --lazy /run/slow");
    let mut node = spec().flag("--capacity", "32MiB").flag("--data-dir", "/run/slow").start();
    // Each write, to the drive or to the index, takes 20 ms.
    change_first(&format!("delay {0} 0 0 {0} 0 20", DRIVES[0]));
    expect_last_puts_after_tight_loops(&mut node, 4).await;
}
