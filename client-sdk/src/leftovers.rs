//! Frees the chunks of a put that has stored no head. They would otherwise take room until a node's sweep finds them.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::{StreamExt, future::join_all, stream};
use headrace_proto::{BucketId, ChunkId, Kind, Result, Version, frame::Operation};
use tokio::{
    runtime::Handle,
    sync::oneshot,
    time::{Instant, sleep},
};

use crate::{
    Client,
    control::after,
    link::Body,
    node::Node,
    write::{CHUNKS_IN_FLIGHT, Put},
};

/// The longest that a caller waits for this, and how long cancelled writes get to end before it is done without one.
const WAIT: Duration = Duration::from_secs(1);

/// For a wrapper whose runtime runs only while it is driven: ends when `stopped` gets a message, or once a writer that
/// was dropped with its sender has had the time to free its chunks.
pub async fn drive_writer(stopped: oneshot::Receiver<()>) {
    if stopped.await.is_err() {
        sleep(3 * WAIT).await;
    }
}

#[derive(Default)]
pub(crate) struct Leftovers {
    /// No chunk from this index on has been sent.
    chunks: AtomicU32,
    /// How often a head was sent that may have been stored.
    heads: AtomicU32,
    runtime: OnceLock<Handle>,
}

/// Whether a put has ended with the nodes' answer. After any other failure they may be slow, so its caller does not wait.
pub(crate) fn is_refusal(stored: &Result<bool>) -> bool {
    stored.as_ref().map_or_else(|error| error.kind() == Kind::Full, |stored| !stored)
}

impl Leftovers {
    pub fn note_chunk(&self, index: u32) {
        self.runtime.get_or_init(Handle::current);
        self.chunks.fetch_max(index + 1, Relaxed);
    }

    pub fn note_head(&self) {
        self.heads.fetch_add(1, Relaxed);
    }

    pub fn note_refused_head(&self) {
        self.heads.fetch_sub(1, Relaxed);
    }

    fn count(&self) -> u32 {
        if self.heads.load(Relaxed) == 0 { self.chunks.load(Relaxed) } else { 0 }
    }
}

impl Put {
    pub fn giving_up_deadline(&self) -> Instant {
        self.bucket.step_deadline().min(after(WAIT))
    }

    /// Call once no write is under way. What it has no time for is done when the put is dropped.
    pub async fn give_up(&self) {
        let (client, count) = (self.bucket.client(), self.leftovers.count());
        let retired = retire(client, self.info.bucket_id(), &self.key, self.version, count);
        if tokio::time::timeout_at(self.giving_up_deadline(), retired).await.is_ok() {
            self.leftovers.chunks.store(0, Relaxed);
        }
    }
}

impl Drop for Put {
    fn drop(&mut self) {
        let (count @ 1.., Some(runtime)) = (self.leftovers.count(), self.leftovers.runtime.get()) else { return };
        let (client, key) = (self.bucket.client().clone(), std::mem::take(&mut self.key));
        let (bucket, version) = (self.info.bucket_id(), self.version);
        runtime.spawn(async move {
            sleep(WAIT).await;
            retire(&client, bucket, &key, version, count).await;
        });
    }
}

async fn retire(client: &Client, bucket: BucketId, key: &str, version: Version, count: u32) {
    let deadline = client.step_deadline();
    let retire = |index| {
        client.tell_owners(ChunkId { bucket, key, version, index }, Operation::Retire { version, index }, deadline)
    };
    stream::iter(0..count).for_each_concurrent(CHUNKS_IN_FLIGHT, retire).await;
}

impl Client {
    /// Tries each owner of a chunk once.
    pub(crate) async fn tell_owners(&self, chunk: ChunkId<'_>, news: Operation, deadline: Instant) {
        let Ok(view) = self.view(deadline).await else { return };
        let request = &view.request(chunk.bucket, chunk.key, news);
        let owners: Vec<_> = view.owners(chunk.partition()).cloned().collect();
        let tell = |node: Arc<Node>| async move { node.call(request.clone(), &mut Body::None, deadline).await };
        join_all(owners.into_iter().map(tell)).await;
    }
}
