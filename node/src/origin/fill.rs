//! Fetching a chunk from its origin, once however many wait for it.
//!
//! A flight is listed until its chunk is in the store, and a new one looks in the store first, so no order of reads
//! fetches a chunk twice.

use std::{
    collections::{HashMap, hash_map::Entry},
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use headrace_proto::{BLOCK_BYTES, CHUNK_BYTES, ChunkId, Error, Head, Kind, Result, checksum, grpc::BucketInfo};
use headrace_store::{BlockSums, Blocks, Incoming, OwnedChunkId};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use super::{
    source::{Body, Source},
    within,
};
use crate::node::{Node, stopping};

/// How long a fetch may take once it has started. It outlasts its readers, so that their next try finds the chunk.
const FETCH_LIMIT: Duration = Duration::from_secs(120);
/// How often a chunk may vanish between its fill and the read.
const READ_TRIES: usize = 4;

#[derive(Default)]
pub struct Flights(Mutex<HashMap<OwnedChunkId, watch::Sender<Option<Result<Landed>>>>>);

#[derive(Clone)]
enum Landed {
    /// With what the store made of it.
    Fetched(Blocks, Result<()>),
    InStore,
    /// The origin no longer has this version.
    Replaced,
}

impl Flights {
    pub fn has(&self, chunk: ChunkId) -> bool {
        self.0.lock().contains_key(&chunk.into())
    }
}

impl Node {
    /// Blocks of a chunk that was not here. `None` if the origin has replaced its version. Runs on a worker.
    pub async fn read_through(
        self: &Arc<Self>,
        bucket: &BucketInfo,
        chunk: ChunkId<'_>,
        blocks: Range<u32>,
    ) -> Result<Option<Blocks>> {
        for _ in 0..READ_TRIES {
            match self.fill(bucket, chunk).await? {
                Landed::Replaced => return Ok(None),
                Landed::Fetched(whole, _) => {
                    let end = whole.data.len().div_ceil(BLOCK_BYTES).min(blocks.end as usize);
                    return Ok(Some(whole.slice(&(end.min(blocks.start as usize)..end))));
                }
                Landed::InStore => {
                    if let Some(found) = self.store.read(chunk, blocks.clone()).await? {
                        return Ok(Some(found));
                    }
                }
            }
        }
        Err(Error::unavailable("it loses chunks as soon as it has fetched them"))
    }

    /// Returns whether the origin still has the chunk's version. Fails if the store refuses it.
    pub async fn store_from_origin(self: &Arc<Self>, bucket: &BucketInfo, chunk: ChunkId<'_>) -> Result<bool> {
        match self.fill(bucket, chunk).await? {
            Landed::Fetched(_, stored) => stored.map(|()| true),
            Landed::InStore => Ok(true),
            Landed::Replaced => Ok(false),
        }
    }

    /// Starts a fetch that nobody waits for yet.
    pub(super) fn prefetch(self: &Arc<Self>, source: Arc<Source>, chunk: ChunkId<'_>, slot: OwnedSemaphorePermit) {
        self.join_flight(source, chunk, Some(slot));
    }

    async fn fill(self: &Arc<Self>, bucket: &BucketInfo, chunk: ChunkId<'_>) -> Result<Landed> {
        let mut flight = self.join_flight(self.source(bucket).await?, chunk, None);
        let landed = flight.wait_for(Option::is_some).await.ok().and_then(|landed| landed.clone());
        landed.unwrap_or_else(|| Err(stopping()))
    }

    fn join_flight(
        self: &Arc<Self>,
        source: Arc<Source>,
        chunk: ChunkId<'_>,
        slot: Option<OwnedSemaphorePermit>,
    ) -> watch::Receiver<Option<Result<Landed>>> {
        match self.origins.flights.0.lock().entry(chunk.into()) {
            Entry::Occupied(flight) => flight.get().subscribe(),
            Entry::Vacant(free) => {
                let (node, id, (sender, receiver)) = (self.clone(), free.key().clone(), watch::channel(None));
                free.insert(sender.clone());
                self.runtime.spawn(async move {
                    let Some(_slot) = (match slot {
                        Some(slot) => Some(slot),
                        None => node.wait_for_slot(&source, &id, &sender).await,
                    }) else {
                        return;
                    };
                    let landed = node.fly(&source, &id).await;
                    node.origins.flights.0.lock().remove(&id);
                    sender.send_replace(Some(landed));
                });
                receiver
            }
        }
    }

    /// Ends the flight, and returns `None`, if all its readers give up first.
    async fn wait_for_slot(
        &self,
        source: &Source,
        id: &OwnedChunkId,
        flight: &watch::Sender<Option<Result<Landed>>>,
    ) -> Option<OwnedSemaphorePermit> {
        let mut slot = std::pin::pin!(source.fetches.clone().acquire_owned());
        loop {
            tokio::select! {
                slot = &mut slot => return Some(slot.expect("the semaphore is never closed")),
                () = flight.closed() => {}
            }
            let mut flights = self.origins.flights.0.lock();
            if flight.is_closed() {
                flights.remove(id);
                return None;
            }
        }
    }

    async fn fly(&self, source: &Source, id: &OwnedChunkId) -> Result<Landed> {
        let chunk = id.id();
        if self.store.has_chunk(chunk) {
            return Ok(Landed::InStore);
        }
        let Some((len, body)) = within(FETCH_LIMIT, self.request(source, chunk)).await? else {
            return Ok(Landed::Replaced);
        };
        // Only now, so that an origin that does not answer holds no memory.
        let take = |memory: &Arc<Semaphore>| memory.clone().acquire_many_owned(len as u32);
        let memory = Arc::new((take(&source.memory).await, take(&self.origins.memory).await));
        let incoming = self.store.reserve(chunk, len).await?;
        let incoming = match within(FETCH_LIMIT, receive(body, incoming, memory.clone())).await {
            Ok(Some(incoming)) => incoming,
            Ok(None) => return Ok(Landed::Replaced),
            Err(error) => return unless_replaced(source, chunk, error).await.map(|()| Landed::Replaced),
        };
        self.origins.fetches.fetch_add(1, Relaxed);
        self.origins.fetched_bytes.fetch_add(len as u64, Relaxed);

        let (store, id) = (self.store.clone(), id.clone());
        let write = move || async move {
            let sums = checksum::sums(id.id(), [&incoming.buffer[..len]]);
            let (buffer, stored) = store.write_and_return(id.id(), &sums, incoming).await;
            let blocks = buffer.map(|buffer| Blocks {
                data: buffer.freeze().slice(..len),
                sums: BlockSums::Beside(sums.into()),
                ..Blocks::default()
            });
            (blocks, stored)
        };
        let (blocks, stored) = self.workers.run(write).await;
        source.is_refused.store(stored.is_err(), Relaxed);
        match blocks {
            Some(blocks) => Ok(Landed::Fetched(blocks, stored)),
            None => stored.map(|()| Landed::InStore),
        }
    }

    /// The length of a chunk and the reply that brings it, if the origin's object has the chunk's version.
    async fn request(&self, source: &Source, chunk: ChunkId<'_>) -> Result<Option<(usize, Body)>> {
        let start = u64::from(chunk.index) * CHUNK_BYTES as u64;
        let head = self.store.head(chunk.bucket, chunk.key)?.filter(|head| head.version == chunk.version);
        // Even a server that knows no ranges can send a small object.
        let is_whole = chunk.index == 0 && head.is_some_and(|head| head.chunk_count() == 1);
        let started = match source.start(chunk.key, (!is_whole).then_some(start..start + CHUNK_BYTES as u64)).await {
            Ok(started) => started,
            Err(error) => return unless_replaced(source, chunk, error).await.map(|()| None),
        };
        let Some((description, body)) = started.filter(|(it, _)| it.version(chunk.key) == chunk.version) else {
            return Ok(None);
        };
        self.origins.sizes.note(chunk.version, description.size);
        let len = Head { size: description.size, ..Head::default() }.chunk_len(chunk.index);
        Ok((len > 0).then_some((len, body)))
    }
}

/// `None` if the object changed meanwhile. A thread that hangs in a dead mount keeps `counted` along with the memory.
async fn receive(body: Body, mut incoming: Incoming, counted: impl Send + 'static) -> Result<Option<Incoming>> {
    let payload = incoming.payload.clone();
    match body {
        Body::Cloud(download) => download.read(&mut incoming.buffer[payload]).await.map(|()| Some(incoming)),
        Body::File(file) => {
            let origin = file.origin.clone();
            let read = move |_| {
                let _held = counted;
                Ok(file.read(&mut incoming.buffer[payload])?.then_some(incoming))
            };
            origin.blocking(read).await
        }
    }
}

/// A fetch also fails when its object has become too short for the range, or is replaced before a reply is resumed.
async fn unless_replaced(source: &Source, chunk: ChunkId<'_>, error: Error) -> Result<()> {
    const QUICK: Duration = Duration::from_secs(3);
    if error.kind() == Kind::Origin
        && let Ok(now) = within(QUICK, source.describe(chunk.key)).await
        && now.is_none_or(|description| description.version(chunk.key) != chunk.version)
    {
        return Ok(());
    }
    tracing::debug!(%error, key = ?chunk.key, "a fetch failed");
    Err(error)
}
