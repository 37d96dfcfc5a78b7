//! Readers that race overwrites and eviction.

use std::cell::{Cell, RefCell};

use futures::{StreamExt, future::join_all};
use headrace::{Bucket, BucketInfo, CHUNK_BYTES, Kind, PutOptions};
use headrace_integration_tests::{
    Content, KIB, MIB, Node, assert_fails, create_bucket, create_bucket_with, eventually, runtime, seeded,
};

use crate::{expect_stock, stock};

#[tokio::test]
async fn five_times_the_capacity_leaves_it_mostly_readable_and_never_wrong() {
    const CAPACITY: usize = 256 * MIB;
    const WRITERS: usize = 4;
    let (mut node, mut random) = (Node::spec().flag("--capacity", CAPACITY).start(), seeded());
    let bucket = &create_bucket(&node.client(), "churn").await;
    // Each key has one writer. These are its puts so far.
    let puts: &RefCell<Vec<Vec<Content>>> = &RefCell::default();
    let (written, seeds, hits) = (&Cell::new(0), &Cell::new(0), &Cell::new(0));
    let acknowledged: &RefCell<Vec<usize>> = &RefCell::default();

    let read = async |key: usize| {
        let oldest = acknowledged.borrow()[key].saturating_sub(1);
        let bytes = bucket.get(&key.to_string()).await.unwrap()?;
        let content = Content::identify(&bytes).expect("the bytes of one put");
        assert!(puts.borrow()[key][oldest..].contains(&content), "{content:?} is stale or foreign under {key}");
        hits.update(|hits| hits + 1);
        Some(bytes.len())
    };
    let write = async |mut random: fastrand::Rng| {
        let mut own = Vec::new();
        while written.get() < 5 * CAPACITY {
            let key = if own.is_empty() || random.u8(..8) > 0 {
                puts.borrow_mut().push(Vec::new());
                acknowledged.borrow_mut().push(0);
                own.push(puts.borrow().len() - 1);
                own[own.len() - 1]
            } else {
                own[own.len().saturating_sub(random.usize(1..20))]
            };
            let longest = [60 * KIB, 60 * KIB, MIB, MIB, MIB, 3 * CHUNK_BYTES / 2][random.usize(..6)];
            seeds.update(|seed| seed + 1);
            let content = Content::new(seeds.get(), random.usize(Content::MIN_IDENTIFIABLE_BYTES..longest));
            puts.borrow_mut()[key].push(content);
            content.put(bucket, &key.to_string()).await;
            acknowledged.borrow_mut()[key] += 1;
            written.update(|written| written + content.len);
        }
    };
    let race = async |mut random: fastrand::Rng| {
        while written.get() < 5 * CAPACITY {
            // Either keys that are being overwritten, or those around the age at which they are evicted.
            let age = if random.bool() { random.usize(1..80) } else { random.usize(200..500) };
            let (key, early) = (puts.borrow().len().saturating_sub(age), written.get() < CAPACITY / 4);
            let stored = acknowledged.borrow()[key] > 0;
            let found = read(key).await.is_some();
            assert!(found || !stored || !early || written.get() > CAPACITY / 2, "{key} missed well below capacity");
        }
    };
    let writers = join_all((0..WRITERS).map(|_| write(random.fork())));
    let readers = join_all((0..2).map(|_| race(random.fork())));
    tokio::join!(biased; writers, readers);
    assert!(hits.get() > 0);

    let keys = puts.borrow().len();
    node.expect_memory_within_bound(keys);
    node.restart();
    let mut readable = 0;
    for key in 0..keys {
        readable += read(key).await.unwrap_or(0);
    }
    println!("{}% of the capacity is readable", 100 * readable / CAPACITY);
    assert!((CAPACITY * 8 / 10..=CAPACITY).contains(&readable), "{readable} of {CAPACITY} bytes are readable");
}

#[tokio::test]
async fn an_object_that_cannot_fit_is_never_called_stored() {
    let node = Node::spec().flag("--capacity", "64MiB").start();
    let whole = stock(&node).await;
    let limited = BucketInfo { name: "limited".into(), quota_bytes: Some(16 * MIB as u64), ..Default::default() };
    let limited = create_bucket_with(whole.client(), limited).await;
    for (bucket, len) in [(&whole, 65 * MIB), (&limited, 17 * MIB)] {
        assert_fails(bucket.put("kept", vec![0; len]).await, Kind::Full, &["larger", "quota", "capacity"]);
    }
    expect_stock(&node).await;

    // A stream's size is not known beforehand, and the second of these is only just too large.
    for len in [100 * MIB, 63 * MIB] {
        let mut writer = whole.writer("streamed", PutOptions::default()).await.unwrap();
        let _ = writer.write(vec![0; len]).await;
        assert_fails(writer.finish().await, Kind::Full, &["capacity"]);
        assert_eq!(whole.exists("streamed").await, Ok(false));
    }
}

#[test]
fn a_client_that_stops_in_a_stream_while_the_cache_turns_over_gets_right_bytes_or_an_error() {
    let node = Node::spec().flag("--capacity", "128MiB").start();
    // Between calls of `block_on` this client reads nothing from its sockets, as if its process were stopped.
    let (stopped, content) = (runtime(), Content::new(1, 12 * CHUNK_BYTES));
    let (mut pieces, first) = stopped.block_on(async {
        let bucket = create_bucket(&node.client(), "turnover").await;
        content.put(&bucket, "large").await;
        let mut pieces = bucket.open("large").await.unwrap().unwrap().stream(..);
        let first = pieces.next().await.unwrap().unwrap();
        (pieces, first)
    });
    runtime().block_on(async {
        let bucket = node.client().bucket("turnover");
        bucket.delete("large").await.unwrap();
        fill(&bucket, 256).await;
    });

    let mut bytes = first.to_vec();
    let outcome = stopped.block_on(async {
        while let Some(piece) = pieces.next().await {
            bytes.extend_from_slice(&piece?);
        }
        Ok::<_, headrace::Error>(())
    });
    match outcome.map_err(|error| error.kind()) {
        Ok(()) => content.check(&bytes),
        Err(Kind::Gone | Kind::TimedOut | Kind::Unavailable) => content.check_range(0..bytes.len(), &bytes),
        Err(kind) => panic!("the stream failed as {kind:?}"),
    }
}

async fn fill(bucket: &Bucket, mebibytes: usize) {
    let bytes = Content::new(0, MIB).bytes();
    for number in 0..mebibytes {
        assert_eq!(bucket.put(&format!("filler-{number}"), bytes.clone()).await, Ok(true));
    }
}

#[tokio::test]
async fn empty_objects_count_against_a_quota() {
    let node = Node::start();
    for keep_when_full in [false, true] {
        let (name, quota_bytes) = (format!("keep-{keep_when_full}"), Some(16 * 4096));
        let settings = BucketInfo { name, quota_bytes, keep_when_full, ..Default::default() };
        let bucket = create_bucket_with(&node.client(), settings).await;
        for number in 0..40 {
            let put = bucket.put(&number.to_string(), "").await.map_err(|error| error.kind());
            assert_eq!(put, if keep_when_full && number >= 16 { Err(Kind::Full) } else { Ok(true) });
        }
        let is_trimmed = async || bucket.list_page(&Default::default()).await.unwrap().entries.len() <= 16;
        eventually("at most 16 are left", is_trimmed).await;
        assert_eq!(bucket.exists("0").await, Ok(keep_when_full));
    }
}
