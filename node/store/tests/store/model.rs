//! Random operations against a plain map, and readers racing writers.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use fastrand::Rng;
use futures::executor::block_on;
use futures::future::{join, join_all};
use headrace_proto::{BLOCK_BYTES, BucketId, CHUNK_BYTES, Head};
use headrace_store::{Change, Listed};
use parking_lot::Mutex;

use crate::rig::*;

type Model = BTreeMap<(BucketId, Arc<str>), Object>;

const BUCKETS: [BucketId; 3] = [BucketId(1), BucketId(2), BucketId(u64::MAX)];

fn random_size(rng: &mut Rng) -> usize {
    let edge = match rng.u8(..40) {
        0 => CHUNK_BYTES,
        1..6 => 64 * KIB,
        6..12 => BLOCK_BYTES,
        12..14 => 1,
        14..20 => rng.usize(1..600 * KIB),
        _ => rng.usize(1..20 * KIB),
    };
    edge + 1 - rng.usize(..3)
}

async fn step(client: &Client, model: &mut Model, rng: &mut Rng) {
    let mut new = Object::new(BUCKETS[rng.usize(..3)], format!("k{}", rng.u8(..16)), random_size(rng));
    new.head.pinned = rng.u8(..10) == 0;
    let name = (new.bucket, new.key.clone());
    let write = async |change| client.0.write_head(new.change(change)).await.unwrap();
    let write_chunks = async |head_follows| {
        for index in 0..new.head.chunk_count() {
            client.write_chunk(&new, index, head_follows).await.unwrap();
        }
    };
    match (rng.u8(..12), model.get_mut(&name)) {
        (0, old) => {
            assert_eq!(write(Change::Delete).await, old.is_some());
            model.remove(&name);
        }
        (1, Some(old)) => {
            assert!(!write(Change::DeleteVersion(new.head.version)).await);
            assert!(!write(Change::Update(new.head)).await);
            old.head = Head { pinned: !old.head.pinned, expires_ms: 1 << 47, ..old.head };
            assert!(write(Change::Update(old.head)).await);
        }
        (2, Some(old)) => {
            assert!(write(Change::DeleteVersion(old.head.version)).await);
            model.remove(&name);
        }
        (3, Some(old)) => client.put(old).await.unwrap(),
        (4, old) => {
            write_chunks(true).await;
            assert_eq!(write(Change::PutIfAbsent(new.head)).await, old.is_none());
            model.entry(name).or_insert(new);
        }
        (order, _) => {
            match order {
                5 => _ = (write(Change::Put(new.head)).await, write_chunks(rng.bool()).await),
                6 => _ = (write_chunks(false).await, write(Change::Put(new.head)).await),
                7 => _ = join(write_chunks(false), write(Change::Put(new.head))).await,
                _ => client.put(&new).await.unwrap(),
            }
            model.insert(name, new);
        }
    }
}

async fn compare(client: &Client, model: &Model) {
    for bucket in BUCKETS {
        let objects: Vec<_> = model.values().filter(|object| object.bucket == bucket).cloned().collect();
        assert_eq!(client.count_hits(&objects).await, objects.len());
        let listed: Vec<_> =
            objects.iter().map(|it| Listed::Object { key: it.key.to_string(), head: it.head }).collect();
        assert_eq!(client.0.list(bucket, "", "", "", 100, |_| true).unwrap(), listed);
        assert!(objects.iter().all(|it| client.0.head(bucket, &it.key).unwrap() == Some(it.head)));
        let usage = client.0.usage().remove(&bucket).unwrap_or_default();
        let bytes = objects.iter().map(|object| object.head.size).sum();
        assert_eq!((usage.objects, usage.bytes), (objects.len() as u64, bytes));
        assert_eq!(usage.pinned_bytes > 0, objects.iter().any(|it| it.head.pinned));
    }
}

/// Overwrites fill the drives several times over, but what is live stays far below their capacity.
#[test]
fn random_operations_and_restarts_lose_nothing() {
    for (seed, drives) in [(1, &[64 * MIB][..]), (2, &[32 * MIB, 48 * MIB])] {
        println!("seed {seed}");
        let (mut rig, mut state) = (Rig::started(drives), (Model::new(), Rng::with_seed(seed)));
        for _ in 0..4 {
            state = rig.run(async move |client| {
                compare(&client, &state.0).await;
                for _ in 0..500 {
                    step(&client, &mut state.0, &mut state.1).await;
                }
                compare(&client, &state.0).await;
                state
            });
            rig.restart().unwrap();
        }
    }
}

fn copy(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-a").args([from, to]).status().unwrap().success());
}

/// The files of an idle store are what `kill -9` would leave.
#[test]
fn acknowledged_writes_are_in_the_files_without_a_close() {
    let rig = Rig::started(&[32 * MIB]);
    let model = rig.run(async |client| {
        let (mut model, mut rng) = (Model::new(), Rng::with_seed(3));
        for _ in 0..100 {
            step(&client, &mut model, &mut rng).await;
        }
        model
    });
    assert!(rig.store().stats().drives[0].used_bytes < 24 * MIB as u64, "a reclaimer may be at work");
    let mut survivor = Rig::with_drives(&[32 * MIB]);
    copy(&rig.drive(0), &survivor.drive(0));
    copy(&rig.config.data_dir, &survivor.config.data_dir);
    survivor.restart().unwrap();
    survivor.run(async move |client| compare(&client, &model).await);
}

#[test]
fn readers_racing_overwrite_and_eviction_get_right_and_current_bytes() {
    const KEYS: usize = 600;
    let rig = Rig::started(&[32 * MIB, 32 * MIB]);
    // Every version of each key, and how many of them have been acknowledged.
    let history = Arc::new(Mutex::new(vec![(Vec::<Object>::new(), 0); KEYS]));
    let done = Arc::new(AtomicBool::new(false));
    let writers = (0..6).map(|writer| {
        let history = history.clone();
        rig.task(move |client| async move {
            let (mut rng, mut written) = (Rng::with_seed(writer as u64), 0);
            while written < 5 * 64 * MIB / 6 {
                let key = rng.usize(..KEYS / 6) * 6 + writer;
                let object = Object::new(BUCKETS[key % 3], key, random_size(&mut rng));
                history.lock()[key].0.push(object.clone());
                client.put(&object).await.unwrap();
                history.lock()[key].1 += 1;
                written += object.head.size as usize;
            }
        })
    });
    let readers = (0..4).map(|reader| {
        let (history, done) = (history.clone(), done.clone());
        rig.task(move |client| async move {
            let (mut rng, mut hits) = (Rng::with_seed(100 + reader), 0);
            while !done.load(SeqCst) {
                headrace_ring::sleep(std::time::Duration::from_micros(200)).await;
                let key = rng.usize(..KEYS).min(rng.usize(..KEYS));
                let acknowledged = history.lock()[key].1;
                let Some(head) = client.0.head(BUCKETS[key % 3], &key.to_string()).unwrap() else { continue };
                let fresh = history.lock()[key].0[acknowledged.max(1) - 1..].iter().find(|it| it.head == head).cloned();
                hits += usize::from(client.hits(&fresh.expect("a replaced version came back")).await);
            }
            hits
        })
    });
    let writers = async {
        join_all(writers).await;
        done.store(true, SeqCst);
    };
    let (hits, ()) = block_on(join(join_all(readers), writers));
    let stats = rig.store().stats();
    assert!(hits.iter().sum::<usize>() > 0 && stats.evicted_bytes > 0 && stats.carried_bytes > 0, "{hits:?} {stats:?}");
}
