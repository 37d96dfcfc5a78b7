//! The store alone, with no network: small puts, memory-tier hits, and a restart with many objects.
//!
//! `cargo bench -p headrace-store --bench speed -- [OBJECTS]`

#[expect(dead_code, reason = "shared with the tests")]
#[path = "../tests/store/rig.rs"]
mod rig;

use std::time::Instant;

use futures::future::join_all;
use rig::*;

/// Puts the keys below `count`, scattered, `depth` at a time. Returns how many a second.
fn put(rig: &Rig, prefix: &'static str, count: usize, size: usize, depth: usize) -> f64 {
    rig.run(async move |client| {
        let start = Instant::now();
        for first in (0..count).step_by(depth) {
            let put = |number: usize| {
                let key = format!("{prefix}/{:016x}", number.wrapping_mul(0x9e37_79b9_7f4a_7c15));
                let (client, object) = (client.clone(), Object::new(BUCKET, key, size));
                headrace_ring::spawn(async move { client.put(&object).await.unwrap() })
            };
            join_all((first..count.min(first + depth)).map(put)).await;
        }
        count as f64 / start.elapsed().as_secs_f64()
    })
}

fn status_mib(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() / KIB
}

fn main() {
    let objects: usize = std::env::args().find_map(|word| word.parse().ok()).unwrap_or(1_000_000);
    let mut rig = Rig::started(&[1024 * MIB + 128 * objects]);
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

    println!("{objects} objects of 16 bytes, x512: {:.0} puts/s", put(&rig, "tiny", objects, 16, 512));
    let stats = rig.store().stats();
    println!("index: {:.1} bytes an entry", stats.index_bytes as f64 / stats.index_entries as f64);
    let beyond = status_mib("VmHWM:").saturating_sub((rig.memory_bytes + stats.index_bytes as usize) / MIB);
    println!("peak memory beyond the arena and the index: {beyond} MiB");
    rig.stop();
    let start = Instant::now();
    rig.restart().unwrap();
    println!("restart with {} entries: {:.1?}", rig.store().stats().index_entries, start.elapsed());
}
