//! Flipped bytes, a lost index or drive, and a full file system.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
};

use headrace::{Bucket, CHUNK_BYTES, Kind, ListOptions};
use headrace_integration_tests::{
    Content, KIB, MIB, Node, Output, assert_fails, assert_mentions, command, create_bucket, eventually, runtime,
    seeded, with_own_mounts,
};
use tempfile::{NamedTempFile, TempDir};

use crate::{KEPT, expect_stock, stock};

/// Content with a seed that `grep` can find on the drive.
pub fn findable(number: usize, len: usize) -> (String, Content) {
    let name = format!("object{number:02}");
    let seed = u64::from_le_bytes(name.as_bytes().try_into().unwrap());
    // The key is stored beside the bytes, and must not be found in their place.
    (number.to_string(), Content::new(seed, len))
}

/// Where each page of the content starts on the drive.
pub fn pages(drive: &Path, content: Content) -> Vec<u64> {
    let name = String::from_utf8(content.seed.to_le_bytes().into()).unwrap();
    let found = Output::of(command(["grep", "-obUaF", &name]).arg(drive).env("LC_ALL", "C")).exited(0).text();
    found.lines().map(|line| line.split_once(':').unwrap().0.parse().unwrap()).collect()
}

fn blank_drive() -> NamedTempFile {
    let drive = NamedTempFile::new().unwrap();
    drive.as_file().set_len(64 * MIB as u64).unwrap();
    drive
}

pub fn flip(drive: &Path, offset: u64) {
    let (file, mut byte) = (File::options().read(true).write(true).open(drive).unwrap(), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 0x10], offset).unwrap();
    file.sync_data().unwrap();
}

#[tokio::test]
async fn a_flipped_bit_turns_its_object_alone_into_a_miss() {
    let mut node = Node::spec().flag("--capacity", "64MiB").start();
    let (bucket, mut random) = (create_bucket(&node.client(), "damage").await, seeded());
    let drive = node.data_dir().join("drive");
    let lens = [100, 20 * KIB + 100, 300 * KIB + 100, CHUNK_BYTES + 100];
    let objects: Vec<_> = lens.repeat(3).into_iter().enumerate().map(|(number, len)| findable(number, len)).collect();
    for (key, content) in &objects {
        content.put(&bucket, key).await;
    }
    // This empties the memory tier. The damage then happens under a running node.
    node.restart();
    let (damaged, undamaged) = objects.split_at(2 * lens.len());
    for (number, (_, content)) in damaged.iter().enumerate() {
        let pages = pages(&drive, *content);
        // A page's 101st byte is payload, except in the last page, where it is the first of the checksums.
        let (payload, sums) = (pages[random.usize(..pages.len())] + 99, pages[pages.len() - 1] + 100);
        flip(&drive, if number < lens.len() { payload } else { sums });
    }

    for (key, content) in damaged {
        assert_eq!(bucket.get(key).await.unwrap().map(|bytes| bytes.len()), None, "{content:?}");
        assert_eq!(bucket.exists(key).await, Ok(false), "{content:?}");
    }
    assert_eq!(node.status().await.checksum_failures, damaged.len() as u64);
    for (key, content) in undamaged {
        content.expect_at(&bucket, key).await;
    }
    for (key, content) in damaged {
        assert_eq!(bucket.put_if_absent(key, content.bytes()).await, Ok(true));
        content.expect_at(&bucket, key).await;
    }
}

#[tokio::test]
async fn bytes_that_trade_places_on_the_drive_are_never_served() {
    let mut node = Node::spec().flag("--capacity", "64MiB").start();
    let bucket = create_bucket(&node.client(), "damage").await;
    let objects = [findable(0, MIB), findable(1, MIB)];
    for (key, content) in &objects {
        content.put(&bucket, key).await;
    }
    node.kill();
    // Each record moves whole, with its checksums, as after a write to the wrong place.
    let drive = node.data_dir().join("drive");
    let file = File::options().read(true).write(true).open(&drive).unwrap();
    let [from, to] = [0, 1].map(|number| pages(&drive, objects[number].1)[0]);
    let mut record = vec![0; MIB + 4 * KIB];
    file.read_exact_at(&mut record, from).and_then(|()| file.write_all_at(&record, to)).unwrap();
    node.restart();
    assert_eq!(bucket.get_range("1", 10..20).await, Ok(None));
    objects[0].1.expect_at(&bucket, "0").await;
}

#[tokio::test]
async fn a_node_that_lost_its_drive_says_so_and_refills() {
    let mut node = Node::start();
    let bucket = stock(&node).await;
    node.kill();
    fs::remove_file(node.data_dir().join("drive")).unwrap();
    node.restart();
    assert_mentions(node.log(), &["WARN", "drive"]);
    expect_empty_and_refill(&bucket).await;
}

#[tokio::test]
async fn a_blank_drive_in_the_place_of_one_of_two_costs_only_its_objects() {
    let drives = [blank_drive(), blank_drive()];
    let mut node = Node::spec().drive(drives[0].path()).drive(drives[1].path()).start();
    let bucket = create_bucket(&node.client(), "two").await;
    let objects: Vec<_> = (0..8).map(|number| findable(number, MIB)).collect();
    for (key, content) in &objects {
        content.put(&bucket, key).await;
    }
    node.kill();
    let old = fs::read(&drives[0]).unwrap();
    let (lost, left): (Vec<_>, Vec<_>) =
        objects.iter().partition(|(_, content)| memchr::memmem::find(&old, &content.seed.to_le_bytes()).is_some());
    assert!(!lost.is_empty() && !left.is_empty());
    [0, old.len()].into_iter().for_each(|len| drives[0].as_file().set_len(len as u64).unwrap());

    node.restart();
    assert_mentions(node.log(), &["a drive is gone", &format!("lost={}.0 MiB", lost.len()), "adopted a blank drive"]);
    for (key, content) in lost {
        assert_eq!(bucket.get(key).await, Ok(None));
        assert_eq!(bucket.put_if_absent(key, content.bytes()).await, Ok(true));
    }
    for (key, content) in &objects {
        content.expect_at(&bucket, key).await;
    }
}

/// Runs `test` with a node whose index has a small file system of its own, and the path of a file to [`fill`] that with.
fn with_small_index(test: impl AsyncFnOnce(&mut Node, &Path)) {
    let (folder, drive) = (TempDir::new().unwrap(), blank_drive());
    Output::of(command(["mount", "-t", "tmpfs", "-o", "size=4M", "index"]).arg(folder.path())).exited(0);
    let mut node = Node::spec().drive(drive.path()).flag("--data-dir", folder.path().display()).start();
    runtime().block_on(test(&mut node, &folder.path().join("ballast")));
    drop(node);
    Output::of(command(["umount"]).arg(folder.path())).exited(0);
}

fn fill(ballast: &Path) {
    fs::write(ballast, vec![1; 4 * MIB]).unwrap_err();
}

#[test]
fn a_full_file_system_under_the_index_is_a_clear_error_until_there_is_room() {
    with_own_mounts(|| {
        with_small_index(async |node, ballast| {
            let bucket = stock(node).await;
            let mut seed = 0;
            for restarts in [false, true] {
                Content::new(seed, KIB).put(&bucket, "key").await;
                fill(ballast);
                // The last page of the index's log may still have room.
                let failure = loop {
                    seed += 1;
                    assert!(seed < 10_000, "no put failed");
                    let Err(failure) = bucket.put("key", Content::new(seed, KIB).bytes()).await else { continue };
                    break failure;
                };
                assert_eq!(failure.kind(), Kind::Unconfirmed, "{failure}");
                assert_mentions(failure, &["cannot write its index", "No space left"]);
                // A call that is refused is repeated until its deadline. On a loaded machine none may be answered by then.
                let hurried = bucket.with_timeout(std::time::Duration::from_secs(1));
                eventually("a get says why", async || {
                    hurried.get("key").await.unwrap_err().message().contains("No space left")
                })
                .await;
                if restarts {
                    node.respawn();
                    assert_mentions(node.refusal(), &["No space left", "free some space"]);
                }

                fs::remove_file(ballast).unwrap();
                if restarts {
                    node.restart();
                }
                eventually("it serves again", async || bucket.get("key").await.is_ok()).await;
                let found = Content::identify(&bucket.get("key").await.unwrap().unwrap()).unwrap();
                assert!([seed - 1, seed].contains(&found.seed), "{found:?} after put {seed} failed");
                expect_stock(node).await;
            }
        });
    });
}

#[test]
fn a_removal_that_the_index_could_not_confirm_is_the_same_before_and_after_a_restart() {
    with_own_mounts(|| {
        with_small_index(async |node, ballast| {
            let (client, bucket) = (node.client(), stock(node).await);
            // With these, the catalog does not fit what is left of the last page of the index's log.
            for number in 0..40 {
                create_bucket(&client, &number.to_string()).await;
            }
            fill(ballast);
            assert_fails(client.remove_bucket("0").await, Kind::Unconfirmed, &["No space left"]);

            fs::remove_file(ballast).unwrap();
            eventually("it serves again", async || bucket.get("key").await.is_ok()).await;
            let before = client.list_buckets().await.unwrap();
            node.restart();
            assert_eq!(client.list_buckets().await.unwrap(), before);
        });
    });
}

#[tokio::test]
async fn a_node_that_lost_its_index_says_so_and_refills() {
    for lost in ["index", ""] {
        let drive = blank_drive();
        let mut node = Node::spec().drive(drive.path()).start();
        let bucket = stock(&node).await;
        let id = node.map().unwrap().members[0].id;
        node.kill();
        fs::remove_dir_all(node.data_dir().join(lost)).unwrap();
        node.restart();
        assert_mentions(node.log(), &["WARN", "index"]);
        assert_eq!(node.map().unwrap().members[0].id, id);
        // A lone node keeps its buckets in its index.
        create_bucket(bucket.client(), bucket.name()).await;
        expect_empty_and_refill(&bucket).await;
    }
}

async fn expect_empty_and_refill(bucket: &Bucket) {
    assert_eq!(bucket.exists("kept").await, Ok(false));
    assert_eq!(bucket.list_page(&ListOptions::default()).await.unwrap().entries, []);
    assert_eq!(bucket.get("kept").await, Ok(None));
    KEPT.put(bucket, "kept").await.expect_at(bucket, "kept").await;
}
