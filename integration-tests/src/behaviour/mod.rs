//! What the SDK does, checked alike on every transport and number of nodes. See [`behaviour_suite`](crate::behaviour_suite).

pub mod batches;
pub mod blocking;
pub mod buckets;
pub mod buffers;
pub mod gpu;
pub mod interrupted;
pub mod listing;
pub mod objects;
pub mod ranges;

use std::sync::{Arc, Weak};

use headrace::{Bucket, BucketInfo, CHUNK_BYTES, Client, Config, Transport};
use headrace_proto::CHUNKS_PER_STRIPE;
use parking_lot::Mutex;

use crate::{Cluster, Content, Etcd, Node, PATIENCE, Process, create_bucket_with, runtime};

const STRIPE_BYTES: usize = CHUNKS_PER_STRIPE as usize * CHUNK_BYTES;

static KEPT: Mutex<Option<Arc<Target>>> = Mutex::new(None);

/// Declares a test for each check. The expression starts a [`Target`], which tests that overlap in time share.
#[macro_export]
macro_rules! behaviour_suite {
    ($target:expr) => {
        fn target() -> $crate::Target {
            $target
        }
        static SHARED: $crate::behaviour::Shared = $crate::behaviour::Shared::new(target);

        $crate::behaviour_suite! { @tests
            objects::sizes_around_every_boundary_come_back_whole
            objects::ranges_around_every_boundary_are_exact
            objects::puts_and_deletes_say_what_they_changed
            objects::one_of_racing_conditional_puts_wins
            objects::streams_write_atomically_and_read_in_order
            objects::an_open_object_keeps_its_version
            objects::objects_expire
            buffers::every_kind_of_memory_is_filled_and_returned
            buffers::scattered_memory_is_one_run_of_bytes
            ranges::random_ranges_are_exact_on_the_host_and_on_gpus
            ranges::ranges_fail_together_and_give_their_buffers_back
            gpu::gpu_memory_is_filled_when_the_call_returns
            gpu::memory_on_several_gpus_and_the_host_is_one_run_of_bytes
            gpu::batches_on_gpus_have_a_result_per_key
            gpu::a_call_comes_after_the_work_on_its_gpu_stream
            gpu::nothing_writes_to_a_gpu_after_a_timeout
            gpu::cancelled_gpu_calls_harm_nothing
            batches::batches_have_a_result_per_key
            batches::batches_move_the_callers_buffers
            listing::pages_hold_every_entry_once_in_order
            listing::odd_keys_stay_text
            buckets::buckets_are_separate_and_listed
            buckets::a_bucket_made_again_starts_empty
            buckets::a_get_that_races_its_buckets_replacement_has_the_new_size
            buckets::bad_calls_name_their_fix
            interrupted::a_buffer_is_left_alone_after_its_call_timed_out
            interrupted::deadlines_cut_transfers_cleanly
            interrupted::cancelled_calls_harm_nothing
            interrupted::a_busy_runtime_still_gets_its_answers
            blocking::blocking_calls_do_the_same
        }
    };
    (@tests $($module:ident::$check:ident)*) => {$(
        #[test]
        fn $check() {
            SHARED.run($crate::behaviour::$module::$check);
        }
    )*};
}

/// The nodes under test. Each needs 1 GiB of capacity, or 256 MiB if the target is [modest](Self::modest).
pub struct Target {
    pub config: Config,
    nodes: Vec<Node>,
    _etcd: Option<Etcd>,
    modest: bool,
    pausing: tokio::sync::Mutex<()>,
}

impl Target {
    pub fn over(mut self, transport: Transport) -> Self {
        self.config.transport = transport;
        self
    }

    /// Does less, for an emulated machine: it moves fewer bytes, uses only a mutable bucket, and keeps its nodes from
    /// one test to the next, until [`Self::release`].
    pub fn modest(self) -> Self {
        Self { modest: true, ..self }
    }

    /// Stops the nodes of a modest target whose tests have ended.
    pub fn release() {
        KEPT.lock().take();
    }

    fn new(mut config: Config, nodes: Vec<Node>, etcd: Option<Etcd>) -> Self {
        config.timeout = PATIENCE;
        Self { config, nodes, _etcd: etcd, modest: false, pausing: Default::default() }
    }

    /// Runs `work` while every node is stopped.
    async fn paused<T>(&self, work: impl Future<Output = T>) -> T {
        let _alone = self.pausing.lock().await;
        self.nodes.iter().map(|node| &**node).for_each(Process::pause);
        let outcome = work.await;
        self.nodes.iter().map(|node| &**node).for_each(Process::resume);
        outcome
    }
}

impl From<Node> for Target {
    fn from(node: Node) -> Self {
        Self::new(node.config(), vec![node], None)
    }
}

impl From<Cluster> for Target {
    fn from(cluster: Cluster) -> Self {
        Self::new(cluster.config(), cluster.nodes, Some(cluster.etcd))
    }
}

/// A target that lives while any test uses it.
pub struct Shared {
    start: fn() -> Target,
    running: Mutex<Weak<Target>>,
}

impl Shared {
    pub const fn new(start: fn() -> Target) -> Self {
        Self { start, running: Mutex::new(Weak::new()) }
    }

    /// Runs a check in a new mutable bucket, and then in an immutable one.
    pub fn run(&self, check: impl AsyncFn(&Scene)) {
        let target = self.target();
        runtime().block_on(async {
            let client = Client::new(target.config.clone()).expect("valid settings");
            for immutable in [false, true].into_iter().take(if target.modest { 1 } else { 2 }) {
                let name = format!("immutable-{immutable}-{:x}", fastrand::u64(..));
                println!("in bucket {name}");
                let bucket = create_bucket_with(&client, BucketInfo { name, immutable, ..Default::default() }).await;
                let scene = Scene { target: target.clone(), client: client.clone(), bucket, immutable };
                check(&scene).await;
                client.remove_bucket(scene.bucket.name()).await.expect("remove the bucket");
            }
        });
    }

    fn target(&self) -> Arc<Target> {
        let mut running = self.running.lock();
        let target = running.upgrade().unwrap_or_else(|| Arc::new((self.start)()));
        *running = Arc::downgrade(&target);
        if target.modest {
            *KEPT.lock() = Some(target.clone());
        }
        target
    }
}

/// What one check works with.
pub struct Scene {
    target: Arc<Target>,
    client: Client,
    bucket: Bucket,
    immutable: bool,
}

impl Scene {
    /// Stores `len` bytes that differ from key to key.
    async fn put(&self, key: &str, len: usize) -> Content {
        content_for(key, len).put(&self.bucket, key).await
    }

    /// A client that shares no connection and no memory of buckets with the scene's own.
    fn other_client(&self) -> Client {
        Client::new(self.target.config.clone()).expect("valid settings")
    }

    fn full_or_modest<T>(&self, full: T, modest: T) -> T {
        if self.target.modest { modest } else { full }
    }

    /// The settings of a second bucket of the same kind.
    fn sibling(&self) -> BucketInfo {
        BucketInfo { name: format!("{}.2", self.bucket.name()), immutable: self.immutable, ..Default::default() }
    }
}

fn content_for(key: &str, len: usize) -> Content {
    Content::new(crc(key.as_bytes()), len)
}

fn crc(bytes: &[u8]) -> u64 {
    crc_fast::checksum(crc_fast::CrcAlgorithm::Crc64Nvme, bytes)
}

fn around(boundary: usize) -> [usize; 3] {
    [boundary - 1, boundary, boundary + 1]
}
