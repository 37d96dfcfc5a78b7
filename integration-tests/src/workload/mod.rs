//! Concurrent calls on one bucket in the background, recorded as a [`History`].

mod caller;
mod recorder;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use headrace::{Bucket, BucketInfo, CHUNK_BYTES, Client, Config};
use headrace_proto::grpc::{LookupRequest, cache_client::CacheClient};
use tokio::{runtime::Runtime, task::JoinHandle, time::timeout};

use self::{caller::Caller, recorder::Recorder};
use crate::{History, KIB, Node, PATIENCE, eventually, wait_until};

/// What a workload's bucket holds, and how hard it is used.
#[derive(Clone, Copy)]
pub struct Mix {
    pub bucket: &'static str,
    pub immutable: bool,
    /// Odd keys are never deleted, so a miss of one is always a loss.
    pub keys: usize,
    /// Draws the length of an object.
    pub len: fn(&mut fastrand::Rng) -> usize,
    pub callers: usize,
    /// Between two calls of one caller.
    pub longest_pause: Duration,
    /// Short, so that callers move on from a sick node's keys, and leave writes behind that may still take effect.
    pub step_timeout: Duration,
}

impl Mix {
    /// The keys hold at most about 256 MiB, and usually under 16 MiB.
    pub const BRISK: Self = Self {
        bucket: "workload",
        immutable: false,
        keys: 64,
        len: |random| match random.u8(..64) {
            0 => CHUNK_BYTES + random.usize(..100 * KIB),
            1 => 0,
            2..17 => random.usize(16 * KIB..200 * KIB),
            _ => random.usize(..16 * KIB),
        },
        callers: 12,
        longest_pause: Duration::from_millis(20),
        step_timeout: Duration::from_millis(700),
    };
}

/// For a test that is not async.
pub struct Workload {
    mix: Mix,
    recorder: Arc<Recorder>,
    stop: Arc<AtomicBool>,
    callers: Vec<JoinHandle<()>>,
    buckets: Vec<Bucket>,
    bucket_id: u64,
    runtime: Runtime,
}

impl Workload {
    /// Starts [`Mix::BRISK`] on four clients.
    pub fn start(config: &Config, random: &mut fastrand::Rng) -> Self {
        Self::start_with(Mix::BRISK, &[(); 4].map(|()| config.clone()), random)
    }

    /// Makes the bucket and starts the calls. Each client has a map of its own, so that some go on with an old one.
    pub fn start_with(mix: Mix, clients: &[Config], random: &mut fastrand::Rng) -> Self {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().expect("a runtime");
        let open = |config: &Config| Client::new(config.clone()).expect("valid settings").bucket(mix.bucket);
        let buckets: Vec<_> = clients.iter().map(open).collect();
        let settings = BucketInfo { name: mix.bucket.into(), immutable: mix.immutable, ..Default::default() };
        let bucket_id = runtime.block_on(buckets[0].client().create_bucket(settings)).expect("create a bucket").id;
        let (recorder, stop) = (Arc::new(Recorder::new(&mix)), Arc::<AtomicBool>::default());
        let callers = buckets.iter().cycle().take(mix.callers).map(|bucket| {
            let (bucket, random) = (bucket.with_timeout(mix.step_timeout), random.fork());
            runtime.spawn(Caller { mix, bucket, recorder: recorder.clone(), random }.call_until(stop.clone()))
        });
        Self { mix, callers: callers.collect(), recorder, stop, buckets, bucket_id, runtime }
    }

    /// Waits until so many more writes have been acknowledged.
    #[track_caller]
    pub fn wait_for_writes(&self, count: u64) {
        let goal = self.recorder.acknowledged() + count;
        wait_until("writes are acknowledged", || {
            assert!(!self.callers.iter().any(JoinHandle::is_finished), "a caller failed");
            (self.recorder.acknowledged() >= goal).then_some(())
        });
    }

    /// Waits until every key has been read, which shows that all are served.
    pub fn read_every_key(&self) {
        self.runtime.block_on(async {
            for (key, bucket) in (0..self.mix.keys).zip(self.buckets.iter().cycle()) {
                eventually("every key is served", async || {
                    let start = self.recorder.tick();
                    self.recorder.got(key, start, 0..usize::MAX, bucket.get(&key.to_string()).await)
                })
                .await;
            }
        });
    }

    /// Asks one node for every head, as a client with no newer map than that node's would. The SDK learns a new map
    /// too soon to catch a node that should be fenced.
    pub fn ask_directly(&self, node: &Node) {
        if node.map().is_none() {
            return;
        }
        let keys = (0..self.mix.keys).map(|key| key.to_string()).collect();
        let request = node.request(LookupRequest { epoch: 0, bucket: self.bucket_id, keys });
        let start = self.recorder.tick();
        let lookup = async { timeout(PATIENCE, CacheClient::new(node.channel()).lookup(request)).await };
        let Ok(reply) = self.runtime.block_on(lookup).expect("the node answers") else { return };
        for (key, result) in reply.into_inner().results.into_iter().enumerate() {
            if let head @ Ok(_) = result.into() {
                self.recorder.looked_up(key, start, head);
            }
        }
    }

    /// Runs calls that are not recorded on each client in turn, which it numbers.
    pub fn on_each_client(&self, calls: impl AsyncFn(usize, &Bucket)) {
        self.buckets.iter().enumerate().for_each(|(number, bucket)| self.runtime.block_on(calls(number, bucket)));
    }

    /// How much of this process's memory the record of the calls takes.
    pub fn recorded_bytes(&self) -> usize {
        self.recorder.bytes()
    }

    /// Stops the calls, and reads every key once more.
    pub fn finish(mut self) -> History {
        self.stop.store(true, SeqCst);
        self.callers.drain(..).for_each(|caller| self.runtime.block_on(caller).expect("a caller failed"));
        self.read_every_key();
        self.recorder.take_history()
    }
}
