//! Calls that end while their transfers are under way. Once a call returns a buffer, nothing touches it.

use std::time::{Duration, Instant};

use headrace::{Buffer, CHUNK_BYTES, Client, Kind, PutOptions, Result};
use tokio::time::{sleep, timeout};

use super::{
    Scene,
    buffers::{is_marked, mark},
    content_for,
};
use crate::{Content, KIB, MIB, assert_fails, block_on};

/// How many points in a transfer are tried.
const CUTS: u32 = 6;

pub async fn a_busy_runtime_still_gets_its_answers(scene: &Scene) {
    let stored = scene.put("busy", 4 * KIB).await;
    let (config, name) = (scene.client.config().clone(), scene.bucket.name());
    block_on(async {
        let bucket = Client::new(config).unwrap().bucket(name);
        stored.expect_at(&bucket, "busy").await;
        tokio::spawn(async {
            loop {
                std::thread::sleep(Duration::from_millis(15));
                tokio::task::yield_now().await;
            }
        });
        for _ in 0..3 {
            stored.expect_at(&bucket, "busy").await;
        }
    });
}

pub async fn a_buffer_is_left_alone_after_its_call_timed_out(scene: &Scene) {
    let hurried = scene.bucket.with_timeout(Duration::from_millis(50));
    for len in [4 * KIB, MIB, CHUNK_BYTES + 1] {
        let (read_key, write_key) = (&format!("read-{len}"), &format!("write-{len}"));
        let stored = scene.put(read_key, len).await;
        let (sent, source) = prepare_write(scene, write_key, len).await;
        let target = scene.client.allocate(len).unwrap();
        // The nodes find both requests when they wake up.
        let calls = async {
            let ((mut target, found), (mut source, put)) = tokio::join!(
                hurried.get_into(read_key, target),
                hurried.put_from(write_key, source, PutOptions::default())
            );
            mark(&mut target);
            mark(&mut source);
            (target, found, source, put)
        };
        let (target, found, source, put) = scene.target.paused(calls).await;
        assert_fails(found, Kind::TimedOut, &["timeout"]);
        assert_fails(put, Kind::TimedOut, &["timeout"]);

        let_transfers_end(scene, read_key, stored).await;
        assert!(is_marked(&target) && is_marked(&source), "a buffer was written after its call returned");
        expect_whole_or_untouched(scene, write_key, sent).await;
    }
}

pub async fn deadlines_cut_transfers_cleanly(scene: &Scene) {
    let (stored, cuts) = time_a_transfer(scene).await;
    let (mut returned, mut written) = (Vec::new(), Vec::new());
    for (number, cut) in cuts.enumerate() {
        let hurried = || scene.bucket.with_deadline(Instant::now() + cut);
        let target = scene.client.allocate(stored.len).unwrap();
        let (mut target, found) = hurried().get_into("stored", target).await;
        if ended_in_time(found) {
            stored.check(&target);
        }
        mark(&mut target);

        let key = format!("write-{number}");
        let (sent, source) = prepare_write(scene, &key, [CHUNK_BYTES, CHUNK_BYTES + 1][number % 2]).await;
        let (mut source, put) = hurried().put_from(&key, source, PutOptions::default()).await;
        mark(&mut source);
        if ended_in_time(put) {
            sent.expect_at(&scene.bucket, &key).await;
        }
        returned.extend([target, source]);
        written.push((key, sent));
    }
    let_transfers_end(scene, "stored", stored).await;
    assert!(returned.iter().all(|buffer| is_marked(buffer)), "a buffer was written after its call returned");
    for (key, sent) in written {
        expect_whole_or_untouched(scene, &key, sent).await;
    }
}

pub async fn cancelled_calls_harm_nothing(scene: &Scene) {
    let (stored, cuts) = time_a_transfer(scene).await;
    let other = scene.put("other", MIB).await;
    let mut results = Vec::new();
    for (number, cut) in cuts.enumerate() {
        let key = &format!("write-{number}");
        let (sent, source) = prepare_write(scene, key, [CHUNK_BYTES, CHUNK_BYTES + 1][number % 2]).await;
        let _ = timeout(cut, async { tokio::join!(scene.bucket.get("stored"), scene.bucket.put(key, source)) }).await;
        // This result may well lie in the memory that the cancelled get had.
        results.push(scene.bucket.get("other").await.unwrap().unwrap());
        expect_whole_or_untouched(scene, key, sent).await;
    }
    // More cancelled calls than a connection has credit for.
    let keys = vec!["absent"; 1000];
    scene.target.paused(timeout(Duration::from_millis(50), scene.bucket.get_many(&keys))).await.unwrap_err();

    let_transfers_end(scene, "stored", stored).await;
    results.iter().for_each(|bytes| other.check(bytes));
}

/// Stores an object, and returns times that are spread over a get of it.
pub(super) async fn time_a_transfer(scene: &Scene) -> (Content, impl Iterator<Item = Duration>) {
    let stored = scene.put("stored", scene.full_or_modest(3, 1) * CHUNK_BYTES + 1).await;
    let started = Instant::now();
    scene.bucket.get("stored").await.unwrap();
    let whole = started.elapsed();
    (stored, (0..CUTS).map(move |cut| whole * cut / CUTS))
}

pub(super) fn ended_in_time<T>(result: Result<T>) -> bool {
    result.inspect_err(|error| assert!(matches!(error.kind(), Kind::TimedOut | Kind::Unavailable), "{error}")).is_ok()
}

/// A mutable key gets an earlier value, so that a put which stored wrong bytes cannot hide as a miss.
async fn prepare_write(scene: &Scene, key: &str, len: usize) -> (Content, Buffer) {
    if !scene.immutable {
        scene.bucket.put(key, "earlier").await.unwrap();
    }
    let (content, mut buffer) = (content_for(key, len), scene.client.allocate(len).unwrap());
    buffer.copy_from_slice(&content.bytes());
    (content, buffer)
}

async fn expect_whole_or_untouched(scene: &Scene, key: &str, sent: Content) {
    match scene.bucket.get(key).await.unwrap() {
        None => assert!(scene.immutable, "an interrupted put destroyed {key:?}"),
        Some(bytes) if bytes == "earlier" => {}
        Some(bytes) => sent.check(&bytes),
    }
}

/// Later transfers on the same connections follow the earlier ones.
pub(super) async fn let_transfers_end(scene: &Scene, key: &str, stored: Content) {
    for _ in 0..2 {
        sleep(Duration::from_millis(20)).await;
        stored.expect_at(&scene.bucket, key).await;
    }
}
