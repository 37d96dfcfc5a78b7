//! Flipped bytes, and a lost index or drive.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
};

use headrace::{Bucket, CHUNK_BYTES, ListOptions};
use headrace_integration_tests::{Content, KIB, MIB, Node, Output, assert_mentions, command, create_bucket, seeded};

use crate::{KEPT, stock};

/// Content with a seed that `grep` can find on the drive.
fn findable(number: usize, len: usize) -> (String, Content) {
    let name = format!("object{number:02}");
    let seed = u64::from_le_bytes(name.as_bytes().try_into().unwrap());
    // The key is stored beside the bytes, and must not be found in their place.
    (number.to_string(), Content::new(seed, len))
}

/// Where each page of the content starts on the drive.
fn pages(drive: &Path, content: Content) -> Vec<u64> {
    let name = String::from_utf8(content.seed.to_le_bytes().into()).unwrap();
    let found = Output::of(command(["grep", "-obUaF", &name]).arg(drive).env("LC_ALL", "C")).exited(0).text();
    found.lines().map(|line| line.split_once(':').unwrap().0.parse().unwrap()).collect()
}

fn flip(drive: &Path, offset: u64) {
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
async fn a_node_that_lost_its_index_says_so_and_refills() {
    for lost in ["index", ""] {
        let drive = tempfile::NamedTempFile::new().unwrap();
        drive.as_file().set_len(64 * MIB as u64).unwrap();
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
