//! Concurrent puts, gets and deletes in the background, recorded as a [`History`].

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use bytes::Bytes;
use headrace::{Bucket, CHUNK_BYTES, Client, Config, Error, Kind};
use parking_lot::Mutex;
use tokio::{runtime::Runtime, task::JoinHandle, time::timeout};

use crate::{
    Content, History, KIB, PATIENCE, create_bucket, eventually,
    history::{Action, Call, Outcome},
    wait_until,
};

/// Each has a map of its own, so that some go on with an old one.
const CLIENTS: usize = 4;
const CALLERS: usize = 12;
/// Odd keys are never deleted, so a miss of one is always a loss.
const KEYS: usize = 64;
/// Short, so that callers move on from a sick node's keys, and leave writes behind that may still take effect.
const STEP_TIMEOUT: Duration = Duration::from_millis(700);
const LONGEST_PAUSE_MS: u64 = 20;

/// For a test that is not async. The keys hold at most about 256 MiB, and usually under 16 MiB.
pub struct Workload {
    recorder: Arc<Recorder>,
    callers: Vec<JoinHandle<()>>,
    buckets: Vec<Bucket>,
    runtime: Runtime,
}

#[derive(Default)]
struct Recorder {
    clock: AtomicU64,
    history: Mutex<History>,
    acknowledged: AtomicU64,
    stop: AtomicBool,
}

impl Workload {
    /// Makes the bucket `workload`, and starts the calls.
    pub fn start(config: &Config, random: &mut fastrand::Rng) -> Self {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().expect("a runtime");
        let client = || Client::new(config.clone()).expect("valid settings");
        runtime.block_on(create_bucket(&client(), "workload"));
        let buckets: Vec<_> = (0..CLIENTS).map(|_| client().bucket("workload")).collect();
        let recorder = Arc::<Recorder>::default();
        let callers = buckets.iter().cycle().take(CALLERS).map(|bucket| {
            runtime.spawn(recorder.clone().call_until_stopped(bucket.with_timeout(STEP_TIMEOUT), random.fork()))
        });
        Self { callers: callers.collect(), recorder, buckets, runtime }
    }

    /// Waits until so many more writes have been acknowledged.
    #[track_caller]
    pub fn wait_for_writes(&self, count: u64) {
        let goal = self.recorder.acknowledged.load(SeqCst) + count;
        wait_until("writes are acknowledged", || {
            assert!(!self.callers.iter().any(JoinHandle::is_finished), "a caller failed");
            (self.recorder.acknowledged.load(SeqCst) >= goal).then_some(())
        });
    }

    /// Waits until every key has been read, which shows that all are served.
    pub fn read_every_key(&self) {
        self.runtime.block_on(async {
            for (key, bucket) in (0..KEYS).zip(self.buckets.iter().cycle()) {
                eventually("every key is served", async || self.recorder.get(bucket, key).await).await;
            }
        });
    }

    /// Stops the calls, and reads every key once more.
    pub fn finish(mut self) -> History {
        self.recorder.stop.store(true, SeqCst);
        self.callers.drain(..).for_each(|caller| self.runtime.block_on(caller).expect("a caller failed"));
        self.read_every_key();
        std::mem::take(&mut self.recorder.history.lock())
    }
}

impl Recorder {
    async fn call_until_stopped(self: Arc<Self>, bucket: Bucket, mut random: fastrand::Rng) {
        while !self.stop.load(SeqCst) {
            let key = random.usize(..KEYS);
            let len = match random.u8(..64) {
                0 => CHUNK_BYTES + random.usize(..100 * KIB),
                1..16 => random.usize(16 * KIB..200 * KIB),
                _ => random.usize(Content::MIN_IDENTIFIABLE_BYTES..16 * KIB),
            };
            let call = async {
                match random.u8(..10) {
                    0..2 if key.is_multiple_of(2) => self.write(&bucket, key, None).await,
                    0..4 => self.write(&bucket, key, Some(Content::new(self.tick(), len))).await,
                    _ => drop(self.get(&bucket, key).await),
                }
            };
            timeout(PATIENCE, call).await.expect("a call ends by its deadline");
            tokio::time::sleep(Duration::from_millis(random.u64(..LONGEST_PAUSE_MS))).await;
        }
    }

    async fn write(&self, bucket: &Bucket, key: usize, content: Option<Content>) {
        let (name, start) = (&key.to_string(), self.tick());
        let result = match content {
            Some(content) => bucket.put(name, content.bytes()).await,
            None => bucket.delete(name).await,
        };
        let outcome = result.map_or_else(outcome_of, |_| Outcome::Acknowledged);
        self.record(key, start, || Action::Write(content, outcome));
        self.acknowledged.fetch_add((outcome == Outcome::Acknowledged).into(), SeqCst);
    }

    /// Returns whether the get had an answer.
    async fn get(&self, bucket: &Bucket, key: usize) -> bool {
        let start = self.tick();
        let Ok(found) = bucket.get(&key.to_string()).await.map_err(outcome_of) else { return false };
        let hit =
            |bytes: Bytes| Content::identify(&bytes).map_or(Action::ReadGarbage, |content| Action::Read(Some(content)));
        self.record(key, start, || found.map_or(Action::Read(None), hit));
        true
    }

    fn record(&self, key: usize, start: u64, action: impl FnOnce() -> Action) {
        let call = Call { key, start, end: self.tick(), action: action() };
        self.history.lock().calls.push(call);
    }

    fn tick(&self) -> u64 {
        self.clock.fetch_add(1, SeqCst) + 1
    }
}

fn outcome_of(error: Error) -> Outcome {
    match error.kind() {
        Kind::Unavailable => Outcome::Refused,
        Kind::TimedOut | Kind::Unconfirmed => Outcome::Unknown,
        kind => panic!("no crash or partition explains {kind:?}: {error}"),
    }
}
