//! A store on real files with real workers, and a client that writes and verifies objects as the node would.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::executor::block_on;
use futures::future::try_join_all;
use headrace_fabric::{Buffer, Region};
use headrace_proto::{BLOCKS_PER_CHUNK, BucketId, ChunkId, ClusterId, Head, NodeId, Result, Version, checksum};
use headrace_ring::Workers;
use headrace_store::{Change, Config, Drives, HeadWrite, Identity, Store};
use tempfile::TempDir;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const IDENTITY: Identity = Identity { cluster: ClusterId(1), node: NodeId(2) };
pub const BUCKET: BucketId = BucketId(7);

pub struct Rig {
    pub config: Config,
    pub memory_bytes: usize,
    // Dropped in this order: the store, its workers, its files.
    running: Option<(Store, Workers)>,
    pub dir: TempDir,
}

impl Rig {
    /// Not started yet. Its folder is in `TMPDIR`, or else under `target`, since `/tmp` often lacks direct I/O.
    pub fn with_drives(sizes: &[usize]) -> Self {
        let dir = TempDir::new_in(std::env::var_os("TMPDIR").unwrap_or(env!("CARGO_TARGET_TMPDIR").into())).unwrap();
        let blank = |(number, &size)| blank_drive(&dir.path().join(format!("drive-{number}")), size).unwrap();
        let config = Config::new(
            dir.path().join("data"),
            Drives::Paths(sizes.iter().enumerate().map(blank).collect()),
            IDENTITY,
        );
        Self { config, memory_bytes: 32 * MIB, running: None, dir }
    }

    pub fn started(sizes: &[usize]) -> Self {
        let mut rig = Self::with_drives(sizes);
        rig.restart().unwrap();
        rig
    }

    pub fn stop(&mut self) {
        if let Some((store, _workers)) = self.running.take() {
            store.close();
        }
    }

    pub fn restart(&mut self) -> Result<()> {
        self.stop();
        let arena = Region::anonymous(self.memory_bytes)?;
        let addresses = arena.addresses();
        let store = Store::open(self.config.clone(), Buffer::from(arena))?;
        self.running = Some((store, Workers::start(&[None, None], addresses).unwrap()));
        Ok(())
    }

    pub fn store(&self) -> &Store {
        &self.running.as_ref().expect("the store is started").0
    }

    pub fn drive(&self, number: usize) -> PathBuf {
        self.dir.path().join(format!("drive-{number}"))
    }

    /// Runs a task on the next worker.
    pub fn task<F>(&self, task: impl FnOnce(Client) -> F + Send + 'static) -> impl Future<Output = F::Output>
    where
        F: Future<Output: Send> + 'static,
    {
        let (store, workers) = self.running.as_ref().expect("the store is started");
        let client = Client(store.clone());
        workers.run(move || task(client))
    }

    pub fn run<T: Send + 'static>(&self, task: impl AsyncFnOnce(Client) -> T + Send + 'static) -> T {
        block_on(self.task(|client| async move { task(client).await }))
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Waits for the store's own threads.
pub fn eventually(what: &str, mut is_true: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_true() {
        assert!(start.elapsed() < Duration::from_secs(120), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn blank_drive(path: &Path, size: usize) -> io::Result<PathBuf> {
    File::create(path)?.set_len(size as u64).map(|()| path.into())
}

/// An object whose bytes follow from its version.
#[derive(Clone, Debug, PartialEq)]
pub struct Object {
    pub bucket: BucketId,
    pub key: Arc<str>,
    pub head: Head,
}

impl Object {
    pub fn new(bucket: BucketId, key: impl ToString, size: usize) -> Self {
        let head =
            Head { version: Version::random(), size: size as u64, checksum: 5, written_ms: 6, ..Head::default() };
        Self { bucket, key: key.to_string().into(), head }
    }

    pub fn chunk(&self, index: u32) -> ChunkId<'_> {
        ChunkId { bucket: self.bucket, key: &self.key, version: self.head.version, index }
    }

    pub fn fill(&self, index: u32, bytes: &mut [u8]) {
        // Repeating a tile of a prime length is quick, and still shows any shift by blocks or pages.
        let mut tile = [0; 1021];
        fastrand::Rng::with_seed(self.head.version.0 as u64 ^ u64::from(index)).fill(&mut tile);
        bytes.chunks_mut(tile.len()).for_each(|part| part.copy_from_slice(&tile[..part.len()]));
    }

    pub fn change(&self, change: Change) -> HeadWrite {
        HeadWrite { bucket: self.bucket, key: self.key.to_string(), change, sync: true }
    }
}

#[derive(Clone)]
pub struct Client(pub Store);

impl Client {
    pub async fn write_chunk(&self, object: &Object, index: u32, head_follows: bool) -> Result<()> {
        let id = object.chunk(index);
        let mut incoming = self.0.reserve(id, object.head.chunk_len(index)).await?;
        let payload = &mut incoming.buffer[incoming.payload.clone()];
        object.fill(index, payload);
        let sums = checksum::sums(id, [&*payload]);
        self.0.write(id, &sums, incoming, head_follows).await
    }

    pub async fn put(&self, object: &Object) -> Result<()> {
        try_join_all((0..object.head.chunk_count()).map(|index| self.write_chunk(object, index, true))).await?;
        self.0.write_head(object.change(Change::Put(object.head))).await.map(drop)
    }

    /// Puts `count` objects named `{prefix}{number}`, a few MiB at a time.
    pub async fn put_many(&self, bucket: BucketId, prefix: &str, count: usize, size: usize) -> Vec<Object> {
        let objects: Vec<_> = (0..count).map(|number| Object::new(bucket, format!("{prefix}{number}"), size)).collect();
        for batch in objects.chunks((4 * MIB / size.max(1)).clamp(1, 64)) {
            try_join_all(batch.iter().map(|object| self.put(object))).await.unwrap();
        }
        objects
    }

    /// `None` if the chunk is not there, else whether it passes its checksums.
    pub async fn read_chunk(&self, object: &Object, index: u32) -> Option<bool> {
        let blocks = self.0.read(object.chunk(index), 0..BLOCKS_PER_CHUNK).await.unwrap()?;
        let is_whole = blocks.data.len() == object.head.chunk_len(index);
        Some(is_whole && checksum::verify(object.chunk(index), 0, [&blocks.data[..]], &blocks.sums))
    }

    /// Whether this version is current and all there. Panics on a wrong byte.
    pub async fn hits(&self, object: &Object) -> bool {
        let head = self.0.head(object.bucket, &object.key).unwrap();
        let mut is_there = head.is_some_and(|head| head.version == object.head.version);
        for index in 0..if is_there { object.head.chunk_count() } else { 0 } {
            let intact = self.read_chunk(object, index).await;
            assert_ne!(intact, Some(false), "wrong bytes in chunk {index} of {object:?}");
            is_there &= intact.is_some();
        }
        is_there
    }

    pub async fn count_hits(&self, objects: &[Object]) -> usize {
        let mut hits = 0;
        for batch in objects.chunks(32) {
            let found = futures::future::join_all(batch.iter().map(|object| self.hits(object))).await;
            hits += found.into_iter().filter(|&hit| hit).count();
        }
        hits
    }
}
