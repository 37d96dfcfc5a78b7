//! A node that dies under its clients' calls.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::future::join_all;
use headrace::{Bucket, Buffer, CHUNK_BYTES};

use super::{LATENESS, Rig, expect_passing, put_numbered};
use crate::{
    Cluster, Content, Etcd, KIB, Process,
    behaviour::buffers::{is_marked, mark},
    create_bucket, eventually, runtime,
};

const CALLERS: usize = 8;
const TIME_LIMIT: Duration = Duration::from_secs(2);

pub fn a_node_killed_under_load_ends_calls_in_time_frees_their_memory_and_is_found_elsewhere(rig: &Rig) {
    let spec = rig.spec.clone().flag("--workers", 1);
    let mut cluster = Cluster::start_with(Etcd::start(), 1, [spec.clone(), spec]);
    let (runtime, calls) = (runtime(), &Calls::default());
    let files_before = Process::own_open_files();
    let client = rig.client(cluster.config());
    let len = |seed| if seed % 16 == 0 { CHUNK_BYTES + 1 } else { 100 * KIB };
    let contents: Vec<_> = (0..32).map(|seed| Content::new(seed, len(seed))).collect();

    runtime.block_on(async {
        let bucket = create_bucket(&client, "moving").await;
        let keys = put_numbered(&bucket, &contents).await;
        let faults = async {
            eventually("calls succeed", async || calls.succeeded.load(SeqCst) > 2 * CALLERS).await;
            // Stopped first, so that it dies with calls under way.
            cluster.nodes[0].pause();
            tokio::time::sleep(Duration::from_millis(300)).await;
            cluster.nodes[0].kill();
            eventually("calls fail", async || calls.failed.load(SeqCst) >= 2 * CALLERS).await;
            let restarted = tokio::task::spawn_blocking(|| {
                cluster.nodes[0].restart_elsewhere();
                cluster
            });
            let cluster = restarted.await.unwrap();
            for (key, content) in keys.iter().zip(&contents) {
                eventually("the node is found", async || bucket.exists(key).await.is_ok()).await;
                content.expect_at(&bucket, key).await;
            }
            calls.stop.store(true, SeqCst);
            cluster
        };
        let callers = join_all((0..CALLERS).map(|first| calls.make(&bucket, &contents, first)));
        let (_cluster, returned) = tokio::join!(faults, callers);
        assert!(returned.iter().flatten().all(|buffer| is_marked(buffer)), "a buffer was written after its call");
        assert_eq!(Arc::strong_count(&calls.sources), 1, "the client holds on to the bytes of a put");

        drop((returned, bucket, client));
        eventually("the client's files are closed", async || Process::own_open_files() <= files_before).await;
    });
}

#[derive(Default)]
struct Calls {
    succeeded: AtomicUsize,
    failed: AtomicUsize,
    stop: AtomicBool,
    /// Has a clone for each put whose bytes are still held.
    sources: Arc<()>,
}

struct Counted {
    bytes: Bytes,
    _count: Arc<()>,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Calls {
    /// Gets and puts until told to stop. Returns the buffers of the gets that failed, marked.
    async fn make(&self, bucket: &Bucket, contents: &[Content], first: usize) -> Vec<Buffer> {
        let mut returned = Vec::new();
        for content in contents.iter().cycle().skip(first).step_by(3).take_while(|_| !self.stop.load(SeqCst)) {
            let mut buffer = match first % 2 {
                0 => bucket.client().allocate(content.len).unwrap(),
                _ => vec![0; content.len].into(),
            };
            let (key, place, deadline) = (&content.seed.to_string(), buffer.address(), Instant::now() + TIME_LIMIT);
            let hurried = bucket.with_deadline(deadline);
            let result = if first % 4 == 3 {
                let bytes = Bytes::from_owner(Counted { bytes: content.bytes(), _count: self.sources.clone() });
                hurried.put(key, bytes).await.map(drop)
            } else {
                let found;
                (buffer, found) = hurried.get_into(key, buffer).await;
                assert_eq!((buffer.address(), buffer.len()), (place, content.len));
                found.map(|len| content.check(&buffer[..len.expect("an absent node's key is no miss")]))
            };
            assert!(deadline.elapsed() < LATENESS, "a call ended {:?} after its deadline", deadline.elapsed());
            if let Err(error) = &result {
                expect_passing(error);
                mark(&mut buffer);
                returned.push(buffer);
            }
            if result.is_ok() { &self.succeeded } else { &self.failed }.fetch_add(1, SeqCst);
        }
        returned
    }
}
