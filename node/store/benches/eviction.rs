//! Hit rates and extra writes of the real store, beside an ideal LRU that has the whole capacity for payload.
//!
//! `cargo bench -p headrace-store --bench eviction`

#[expect(dead_code, reason = "shared with the tests")]
#[path = "../tests/store/rig.rs"]
mod rig;

use std::collections::{BTreeMap, HashMap, HashSet};

use fastrand::Rng;
use futures::future::join_all;
use headrace_proto::{Kind, Version};
use headrace_store::{BucketPolicy, WhenFull};
use rig::*;

const CAPACITY: usize = 256 * MIB;
const DEPTH: usize = 16;

#[derive(Clone, Copy)]
struct Get {
    key: usize,
    /// False for warming up, and for a scan.
    counts: bool,
}

/// Zipf (0.99) over ten times the capacity. With `scan`, every other get is of a key that never comes again.
fn zipf(slots: usize, scan: bool) -> Vec<Get> {
    let weights = (1..=10 * slots).scan(0.0, |sum, rank| {
        *sum += (rank as f64).powf(-0.99);
        Some(*sum)
    });
    let (weights, mut rng, mut gets) = (weights.collect::<Vec<f64>>(), Rng::with_seed(1), Vec::new());
    let count = 30 * slots;
    for number in 0..count {
        let point = rng.f64() * weights[weights.len() - 1];
        gets.push(Get { key: weights.partition_point(|&sum| sum < point), counts: number > count / 2 });
        gets.extend(scan.then_some(Get { key: weights.len() + number, counts: false }));
    }
    gets
}

/// Shuffled epochs over one and a half times the capacity.
fn epochs(slots: usize) -> Vec<Get> {
    let (mut keys, mut rng) = ((0..slots * 3 / 2).collect::<Vec<_>>(), Rng::with_seed(2));
    let epoch = |number| {
        rng.shuffle(&mut keys);
        keys.iter().map(|&key| Get { key, counts: number > 0 }).collect::<Vec<_>>()
    };
    (0..4).flat_map(epoch).collect()
}

fn lru_hits(gets: &[Get], slots: usize) -> usize {
    let (mut last_use, mut by_age, mut hits) = (HashMap::new(), BTreeMap::new(), 0);
    for (now, get) in gets.iter().enumerate() {
        let before = last_use.insert(get.key, now).and_then(|then| by_age.remove(&then));
        hits += usize::from(get.counts && before.is_some());
        by_age.insert(now, get.key);
        if by_age.len() > slots {
            last_use.remove(&by_age.pop_first().unwrap().1);
        }
    }
    hits
}

/// A miss stores the object. With `reads_back` it is then read too, as a read-through bucket may do.
async fn get(client: &Client, key: usize, size: usize, reads_back: bool) -> bool {
    let mut object = Object::new(BUCKET, key, size);
    object.head.version = Version(key as u128);
    if client.hits(&object).await {
        return true;
    }
    match client.put(&object).await {
        Ok(()) => _ = reads_back && client.hits(&object).await,
        Err(error) => assert_eq!(error.kind(), Kind::Full),
    }
    false
}

fn measure(name: &str, gets: Vec<Get>, size: usize, when_full: WhenFull, reads_back: bool) {
    let counted = gets.iter().filter(|get| get.counts).count() as f64;
    let lru = lru_hits(&gets, CAPACITY / size);
    let rig = Rig::started(&[CAPACITY]);
    rig.store().set_buckets(&[BucketPolicy { id: BUCKET, share: None, quota_bytes: None, when_full }]);
    let hits = rig.run(async move |client| {
        let (mut hits, mut rest) = (0, &gets[..]);
        while !rest.is_empty() {
            // Gets of one key take turns, as they do in the LRU.
            let mut keys = HashSet::new();
            let batch =
                rest.split_off(..rest.iter().take(DEPTH).take_while(|get| keys.insert(get.key)).count()).unwrap();
            let found = join_all(batch.iter().map(|it| get(&client, it.key, size, reads_back))).await;
            hits += batch.iter().zip(found).filter(|(get, hit)| get.counts && *hit).count();
        }
        hits
    });
    let stats = rig.store().stats();
    let extra = stats.carried_bytes as f64 / (stats.drives[0].writes.bytes - stats.carried_bytes) as f64;
    let [hits, lru, extra] = [hits as f64 / counted, lru as f64 / counted, extra].map(|share| 100.0 * share);
    println!("| {name} | {} KiB | {hits:.1}% | {lru:.1}% | {extra:.1}% |", size / KIB);
}

fn main() {
    println!("| workload | objects | hits | LRU's hits | extra writes |\n| --- | --- | --- | --- | --- |");
    for size in [32 * KIB, 256 * KIB] {
        let slots = CAPACITY / size;
        measure("shuffled epochs, keep", epochs(slots), size, WhenFull::Keep, true);
        for (name, reads_back) in [("Zipf", false), ("Zipf, fills read back", true)] {
            measure(name, zipf(slots, false), size, WhenFull::Evict, reads_back);
            measure(&format!("{name}, beside a scan"), zipf(slots, true), size, WhenFull::Evict, reads_back);
        }
    }
}
