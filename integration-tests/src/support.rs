//! Small helpers that most tests share.

use std::{
    fmt::Display,
    time::{Duration, Instant},
};

use headrace::{Bucket, BucketInfo, Client, Kind};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

/// How long anything may take before it counts as a hang. It allows for a heavily loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(300);
const POLL_EVERY: Duration = Duration::from_millis(20);

/// Blocks until `probe` finds something.
#[track_caller]
pub fn wait_until<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(POLL_EVERY);
    }
}

/// Waits until `holds`.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let poll = async {
        while !holds().await {
            tokio::time::sleep(POLL_EVERY).await;
        }
    };
    tokio::time::timeout(PATIENCE, poll).await.unwrap_or_else(|_| panic!("gave up waiting until {what}"));
}

/// Runs `work` on a runtime and thread of its own, so that it can be called from anywhere. Its connections end with it.
pub fn block_on<T: Send>(work: impl Future<Output = T> + Send) -> T {
    let outcome = std::thread::scope(|scope| scope.spawn(|| runtime().block_on(work)).join());
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// A runtime that runs only within its `block_on`.
pub fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime")
}

/// The status and body, or status 0 if nothing answers.
pub async fn http_get(address: &str, path: &str) -> (u16, String) {
    let exchange = async {
        let (mut stream, mut reply) = (TcpStream::connect(address).await.ok()?, String::new());
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.ok()?;
        stream.read_to_string(&mut reply).await.ok()?;
        Some((reply.split(' ').nth(1)?.parse().ok()?, reply.split_once("\r\n\r\n")?.1.into()))
    };
    exchange.await.unwrap_or_default()
}

/// A number from the environment, for runs that are longer or other than CI's.
pub fn setting(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |text| text.trim().parse().expect("the setting is a whole number"))
}

/// A size for CI, or with `HEADRACE_TEST_FULL_SIZE=1` the one for the long tests.
pub fn quick_or_full<T>(quick: T, full: T) -> T {
    if setting("HEADRACE_TEST_FULL_SIZE", 0) == 0 { quick } else { full }
}

/// Random numbers from `HEADRACE_TEST_SEED`.
pub fn seeded() -> fastrand::Rng {
    let seed = setting("HEADRACE_TEST_SEED", 1);
    println!("HEADRACE_TEST_SEED={seed}");
    fastrand::Rng::with_seed(seed)
}

/// Checks that a message holds each of `words`, in any case.
#[track_caller]
pub fn assert_mentions(message: impl Display, words: &[&str]) {
    let message = message.to_string();
    for word in words {
        assert!(message.to_lowercase().contains(&word.to_lowercase()), "{word:?} is missing from: {message}");
    }
}

/// Checks that a call failed with `kind`, and with a message that holds each of `words`.
#[track_caller]
pub fn assert_fails<T>(result: headrace::Result<T>, kind: Kind, words: &[&str]) {
    let Err(error) = result else { panic!("the call succeeded, but should fail as {kind:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    assert_mentions(error, words);
}

pub async fn create_bucket(client: &Client, name: &str) -> Bucket {
    create_bucket_with(client, BucketInfo { name: name.into(), ..Default::default() }).await
}

pub async fn create_bucket_with(client: &Client, settings: BucketInfo) -> Bucket {
    client.bucket(&client.create_bucket(settings).await.expect("create a bucket").name)
}
