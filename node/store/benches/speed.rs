//! The store alone, with no network: small puts, and how memory, restarts, gets and listing fare with many objects
//! beside a tenth as many. The last line repeats the table as JSON.
//!
//! `cargo bench -p headrace-store --bench speed -- [OBJECTS]`

#[expect(dead_code, reason = "shared with the tests")]
#[path = "../tests/store/rig.rs"]
mod rig;

use std::fs::{self, File};
use std::time::{Duration, Instant};

use futures::future::join_all;
use rig::*;
use rustix::fs::{Advice, fadvise};

const ROUNDS: usize = 5;
const ROUND: Duration = Duration::from_millis(400);
const PAGE_KEYS: usize = 1000;

/// Scattered, so that keys do not arrive in the index's order.
fn key(prefix: &str, number: usize) -> String {
    format!("{prefix}/{:016x}", number.wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

/// Puts the keys below `count`, `depth` at a time. Returns how many a second.
fn put(rig: &Rig, prefix: &'static str, count: usize, size: usize, depth: usize) -> f64 {
    rig.run(async move |client| {
        let start = Instant::now();
        for first in (0..count).step_by(depth) {
            let put = |number: usize| {
                let (client, object) = (client.clone(), Object::new(BUCKET, key(prefix, number), size));
                headrace_ring::spawn(async move { client.put(&object).await.unwrap() })
            };
            join_all((first..count.min(first + depth)).map(put)).await;
        }
        count as f64 / start.elapsed().as_secs_f64()
    })
}

fn small_objects() {
    let rig = Rig::started(&[1024 * MIB]);
    println!("4 KiB x1, new keys: {:.0} puts/s", put(&rig, "one", 5000, 4 * KIB, 1));
    println!("4 KiB x1, overwrites: {:.0} puts/s", put(&rig, "one", 5000, 4 * KIB, 1));
    println!("4 KiB x64, new keys: {:.0} puts/s", put(&rig, "many", 100_000, 4 * KIB, 64));
    println!("4 KiB x64, overwrites: {:.0} puts/s", put(&rig, "many", 100_000, 4 * KIB, 64));
    let hit_ns = rig.run(async |client| {
        let hot = client.put_many(BUCKET, "hot", 1000, 4 * KIB).await;
        client.count_hits(&hot).await;
        let (misses, start) = (client.0.stats().tier_misses, Instant::now());
        for object in hot.iter().cycle().take(2_000_000) {
            std::hint::black_box(client.0.read(object.chunk(0), 0..1).await.unwrap());
        }
        assert_eq!(client.0.stats().tier_misses, misses);
        start.elapsed().as_nanos() / 2_000_000
    });
    println!("memory-tier hit: {hit_ns} ns");
}

/// A store that holds so many objects of 16 bytes, and what was measured on it.
struct Filled {
    rig: Rig,
    objects: usize,
    figures: Vec<(&'static str, f64)>,
}

impl Filled {
    fn new(objects: usize) -> Self {
        let rig = Rig::started(&[64 * MIB + 128 * objects]);
        let puts = put(&rig, "tiny", objects, 16, 1024);
        let stats = rig.store().stats();
        assert_eq!(stats.index_entries, objects as u64);
        Self {
            rig,
            objects,
            figures: vec![("puts/s", puts), ("bytes each", stats.index_bytes as f64 / objects as f64)],
        }
    }

    /// Closing leaves RocksDB's log to be replayed, as `kill -9` does.
    fn restart(&mut self, name: &'static str, is_cold: bool) {
        self.rig.stop();
        for file in fs::read_dir(self.rig.config.data_dir.join("index")).unwrap().filter(|_| is_cold) {
            fadvise(File::open(file.unwrap().path()).unwrap(), 0, None, Advice::DontNeed).unwrap();
        }
        let start = Instant::now();
        self.rig.restart().unwrap();
        self.figures.push((name, start.elapsed().as_secs_f64()));
        assert_eq!(self.rig.store().stats().index_entries, self.objects as u64);
    }

    /// Verified gets of random keys, 64 at a time. Nearly all come from the drive.
    fn gets(&self) -> f64 {
        let objects = self.objects;
        self.rig.run(async move |client| {
            let get = async |_| {
                let mut object = Object::new(BUCKET, key("tiny", fastrand::usize(..objects)), 16);
                object.head = client.0.head(BUCKET, &object.key).unwrap().unwrap();
                assert_eq!(client.read_chunk(&object, 0).await, Some(true));
            };
            64.0 * rate(async || drop(join_all((0..64).map(&get)).await)).await
        })
    }

    /// Pages that start at random keys.
    fn pages(&self) -> f64 {
        let list = async || {
            let after = key("tiny", fastrand::usize(..self.objects));
            std::hint::black_box(self.rig.store().list(BUCKET, "", &after, "", PAGE_KEYS, |_| true).unwrap());
        };
        futures::executor::block_on(rate(list))
    }
}

async fn rate(mut step: impl AsyncFnMut()) -> f64 {
    let (start, mut steps) = (Instant::now(), 0.0);
    while start.elapsed() < ROUND {
        step().await;
        steps += 1.0;
    }
    steps / start.elapsed().as_secs_f64()
}

/// Measures the stores in turns, and keeps the mean of each one's middle rounds.
fn compare(stores: &mut [Filled; 2], name: &'static str, measure: fn(&Filled) -> f64) {
    let rounds = [(); ROUNDS].map(|()| stores.each_ref().map(measure));
    for (side, store) in stores.iter_mut().enumerate() {
        let mut rates = rounds.map(|round| round[side]);
        rates.sort_by(f64::total_cmp);
        store.figures.push((name, rates[1..ROUNDS - 1].iter().sum::<f64>() / (ROUNDS - 2) as f64));
    }
}

fn peak_memory_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() * KIB
}

fn main() {
    let objects: usize = std::env::args().find_map(|word| word.parse().ok()).unwrap_or(1_000_000);
    small_objects();
    let many = Filled::new(objects);
    let counted = many.rig.memory_bytes + many.rig.store().stats().index_bytes as usize;
    let beyond_mib = peak_memory_bytes().saturating_sub(counted) / MIB;
    println!("peak memory with {objects} objects, beyond the arena and their bytes each: {beyond_mib} MiB");

    let mut stores = [Filled::new(objects / 10), many];
    for store in &mut stores {
        store.restart("restart s", true);
        store.restart("restart s, index in the page cache", false);
    }
    compare(&mut stores, "gets/s", Filled::gets);
    compare(&mut stores, "listing pages/s", Filled::pages);

    let [few, many] = &stores;
    println!("\n| objects | {} | {} | ratio |\n| --- | --- | --- | --- |", few.objects, many.objects);
    for ((name, few), (_, many)) in few.figures.iter().zip(&many.figures) {
        println!("| {name} | {few:.1} | {many:.1} | {:.2} |", many / few);
    }
    let json = stores.each_ref().map(|Filled { objects, figures, .. }| {
        let figures: Vec<_> = figures.iter().map(|(name, value)| format!("{name:?}: {value:.2}")).collect();
        format!("\"{objects}\": {{{}}}", figures.join(", "))
    });
    println!("\n{{{}}}", json.join(", "));
}
