//! More keys, more calls and more bytes than usual.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use futures::future::join_all;
use headrace::{Bucket, Transport};
use tokio::{task::JoinSet, time::sleep_until};

use super::{LATENESS, Rig, SMALL_CAPACITY, expect_passing, numbered, put_numbered, turn_over};
use crate::{Content, KIB, MIB, Process, create_bucket, runtime};

/// The caller makes the link slow.
pub fn a_large_batch_on_a_slow_link_finishes_during_eviction(rig: &Rig) {
    let node = rig.spec.clone().flag("--capacity", SMALL_CAPACITY).start();
    runtime().block_on(async {
        let bucket = create_bucket(&rig.client(node.config()), "batch").await;
        let contents = numbered(rig.batch_keys, 500);
        put_numbered(&bucket, &contents.iter().copied().step_by(5).collect::<Vec<_>>()).await;
        let keys: Vec<_> = contents.iter().map(|content| content.seed.to_string()).collect();

        let (results, ()) = tokio::join!(bucket.get_many(&keys), turn_over(&node, "batch"));
        assert_eq!(results.len(), keys.len());
        let found = results.into_iter().zip(&contents).filter_map(|(found, content)| Some((found.unwrap()?, content)));
        let hits = found.inspect(|(bytes, content)| content.check(bytes)).count();
        println!("{hits} of the {} stored keys were read before they were evicted", keys.len() / 5);
        assert!(hits > 0);
    });
}

pub fn many_small_gets_leave_sockets_and_memory_flat(rig: &Rig) {
    /// Allocators' own ups and downs. In a million gets this is 5 bytes each.
    const NOISE_BYTES: usize = 4 * MIB;
    const PARTS: usize = 5;
    let node = rig.spec.clone().start();
    runtime().block_on(async {
        let bucket = create_bucket(&rig.client(node.config()), "small").await;
        let contents = numbered(200, KIB);
        let keys = put_numbered(&bucket, &contents).await;
        let expected: Vec<_> = contents.iter().map(|content| Ok(Some(content.bytes()))).collect();
        let get = async |count: usize| {
            for _ in 0..count / (keys.len() + 2) {
                assert_eq!(bucket.get_many(&keys).await, expected);
                assert_eq!(bucket.get(&keys[0]).await, expected[0]);
                assert_eq!(bucket.get("absent").await, Ok(None));
            }
            // The table also has the sockets that were closed within the last minute.
            let sockets = std::fs::read_to_string("/proc/self/net/tcp").unwrap().lines().count();
            ([sockets, node.open_files(), Process::own_open_files()], [node.rss_bytes(), Process::own_rss_bytes()])
        };
        let mut samples = vec![get(rig.small_gets / 10).await];
        for _ in 0..PARTS {
            samples.push(get(rig.small_gets / PARTS).await);
        }
        println!("sockets, files and memory of the node and the client: {samples:?}");
        assert!(samples[0].0.iter().zip(samples[PARTS].0).all(|(&before, after)| after <= before));
        for side in 0..2 {
            let mut growth: Vec<_> = samples.windows(2).map(|it| it[1].1[side].saturating_sub(it[0].1[side])).collect();
            growth.sort_unstable();
            // An allocator takes a huge page or two now and then, while a leak grows in every part.
            assert!(growth[PARTS / 2] < NOISE_BYTES / PARTS && growth.iter().sum::<usize>() < 2 * NOISE_BYTES);
        }
    });
}

pub fn ten_times_too_much_load_slows_calls_or_times_them_out_in_bounded_memory(rig: &Rig) {
    const CLIENTS: usize = 8;
    const KEYS: usize = 64;
    const SECONDS: usize = 3;
    const TIME_LIMIT: Duration = Duration::from_secs(1);
    /// The process, and the payload that its clients have on their links.
    const UNDER_WAY_BYTES: usize = 192 * MIB;
    /// The limit in docs/guarantees.md. A faster machine makes more calls, so only a bound for each is the same on all.
    const WAITING_CALL_BYTES: usize = 12 * KIB;
    let node = rig.spec.clone().start();
    runtime().block_on(async {
        let (patient, content) = (create_bucket(&rig.client(node.config()), "overload").await, Content::new(1, MIB));
        let bytes = content.bytes();
        let call = |bucket: Bucket, number: usize| {
            let (key, bytes) = ((number / 9 % KEYS).to_string(), bytes.clone());
            async move {
                // A put costs its client work even if the node never takes it, and the clients have one thread here.
                match number % 9 {
                    0 => bucket.put(&key, bytes).await.map(drop),
                    _ => bucket.get(&key).await.map(|found| assert!(found.is_none_or(|found| found == bytes))),
                }
            }
        };
        let buckets: Vec<_> = (0..CLIENTS).map(|_| rig.client(node.config()).bucket("overload")).collect();
        join_all((0..KEYS).map(async |key| content.put(&buckets[key % CLIENTS], &key.to_string()).await)).await;

        let (started, made) = (Instant::now(), &Cell::new(0));
        let flat_out = async |bucket: &Bucket| {
            while started.elapsed() < Duration::from_secs(1) {
                call(bucket.clone(), made.replace(made.get() + 1)).await.unwrap();
            }
        };
        join_all(buckets.iter().chain(&buckets).map(flat_out)).await;
        let per_second = 10 * (made.get() as f64 / started.elapsed().as_secs_f64()).ceil() as usize;

        // Calls start when they are due, whether or not earlier ones have ended.
        let (started, mut calls) = (Instant::now(), JoinSet::new());
        let (mut outcomes, mut most_waiting, before) = (Outcomes::default(), 0, Process::own_peak_rss_bytes());
        for number in 0..SECONDS * per_second {
            sleep_until((started + Duration::from_secs(number as u64) / per_second as u32).into()).await;
            let deadline = Instant::now() + TIME_LIMIT;
            let call = call(buckets[number % CLIENTS].with_deadline(deadline), number);
            calls.spawn(async move { (call.await, deadline.elapsed()) });
            // A task that has ended keeps its memory until it is joined.
            while let Some(ended) = calls.try_join_next() {
                outcomes.add(ended.unwrap());
            }
            most_waiting = most_waiting.max(calls.len());
        }
        calls.join_all().await.into_iter().for_each(|ended| outcomes.add(ended));
        let (Outcomes { failed, latest }, own_peak) = (outcomes, Process::own_peak_rss_bytes());
        println!(
            "at {per_second} calls a second, {failed} of {} failed, at most {latest:?} late; with up to \
             {most_waiting} waiting, the clients went from {} to {} MiB",
            SECONDS * per_second,
            before / MIB,
            own_peak / MIB
        );
        assert!(latest < LATENESS);
        // On RDMA each client pins its bounce pool and its memory for results, whatever the load.
        let pinned = if rig.transport == Transport::Rdma { (CLIENTS + 1) * (32 + 96) * MIB } else { 0 };
        assert!(own_peak < UNDER_WAY_BYTES + most_waiting * WAITING_CALL_BYTES + pinned);

        for bucket in buckets.iter().chain([&patient]) {
            content.put(bucket, "afterwards").await.expect_at(bucket, "afterwards").await;
        }
        node.expect_memory_within_bound(SECONDS * per_second);
    });
}

#[derive(Default)]
struct Outcomes {
    failed: usize,
    /// After its deadline.
    latest: Duration,
}

impl Outcomes {
    fn add(&mut self, (result, lateness): (headrace::Result<()>, Duration)) {
        self.failed += usize::from(result.inspect_err(expect_passing).is_err());
        self.latest = self.latest.max(lateness);
    }
}
