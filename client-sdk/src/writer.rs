//! A put of an object that arrives piece by piece.

use std::sync::Arc;

use headrace_fabric::{Buffer, Scatter};
use headrace_proto::{CHUNK_BYTES, Error, Result, Version};
use tokio::{task::JoinSet, time::timeout_at};

use crate::{
    Source,
    buffers::FreshMemory,
    leftovers,
    source::HostBytes,
    telemetry::Span,
    write::{CHUNKS_IN_FLIGHT, Contents, Put},
};

/// Writes one object of any size in about 64 MiB of memory. Nothing is visible until [`Self::finish`], and
/// dropping the writer abandons the put. After an error, or a cancelled `write`, every later call fails.
pub struct Writer {
    put: Arc<Put>,
    fresh: FreshMemory,
    contents: Contents,
    /// The last chunk is held back until more follows, so that a small object travels with its head.
    held: Held,
    writes: JoinSet<Result<()>>,
    /// The key is taken, so the bytes are dropped.
    needless: bool,
    failure: Option<Error>,
}

#[derive(Default)]
enum Held {
    #[default]
    Nothing,
    Whole(HostBytes),
    Filling(Buffer, usize),
}

impl Writer {
    pub(crate) fn new(put: Put, fresh: FreshMemory) -> Self {
        let (contents, held, writes) = Default::default();
        Self { put: Arc::new(put), fresh, contents, held, writes, needless: false, failure: None }
    }

    /// The version that the object will have.
    pub fn version(&self) -> Version {
        self.put.version
    }

    /// Appends bytes. Pieces of host memory that are multiples of [`CHUNK_BYTES`] are sent without a copy.
    pub async fn write(&mut self, bytes: impl Into<Source>) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        // Stays in place if this future is dropped with only some of the bytes taken.
        self.failure = Some(Error::invalid("an earlier write was cancelled; start the put again"));
        let result = self.append(bytes.into()).await;
        self.failure = result.clone().err();
        if leftovers::is_refusal(&result.clone().map(|()| true)) {
            self.give_up().await;
        }
        result
    }

    /// Abandons the put, as dropping the writer does, and waits a moment for the nodes to free what it has sent.
    pub async fn discard(mut self) {
        self.give_up().await;
    }

    /// Makes the object visible. Returns whether it was stored, as [`Bucket::put_with`](crate::Bucket::put_with) does.
    pub async fn finish(mut self) -> Result<bool> {
        let stored = self.commit().await;
        if leftovers::is_refusal(&stored) {
            self.give_up().await;
        }
        stored
    }

    async fn give_up(&mut self) {
        // A chunk that arrived after the nodes were told would stay.
        let writes_end = async { while self.writes.join_next().await.is_some() {} };
        if timeout_at(self.put.giving_up_deadline(), writes_end).await.is_ok() {
            self.put.give_up().await;
        }
    }

    async fn commit(&mut self) -> Result<bool> {
        self.failure.take().map_or(Ok(()), Err)?;
        if self.contents.size == 0 && !self.needless {
            let only = self.take_held().map(|bytes| self.put.sum(&mut self.contents, bytes));
            return self.put.commit(&self.contents, only).await;
        }
        self.send_held().await?;
        self.wait_until_at_most(0).await?;
        if self.needless { Ok(false) } else { self.put.commit(&self.contents, None).await }
    }

    async fn append(&mut self, mut bytes: Source) -> Result<()> {
        let earlier_work = self.put.bucket.after_earlier_work(bytes.device_buffers());
        earlier_work.await?;
        while !bytes.is_empty() {
            let index = (self.contents.size / CHUNK_BYTES as u64) as u32;
            match &mut self.held {
                // Pinned memory is never held back, because an idle writer would keep it from other calls.
                Held::Nothing if bytes.len() >= CHUNK_BYTES && bytes.is_on_host() => {
                    self.held = Held::Whole(self.put.on_host(bytes.split_to(CHUNK_BYTES), index).await?.0);
                }
                Held::Nothing => self.held = Held::Filling(self.fresh.take(CHUNK_BYTES)?, 0),
                Held::Filling(buffer, filled) if *filled < CHUNK_BYTES => {
                    let (piece, _share) = self.put.on_host(bytes.split_to(CHUNK_BYTES - *filled), index).await?;
                    for slice in piece.slices() {
                        buffer[*filled..][..slice.len()].copy_from_slice(slice);
                        *filled += slice.len();
                    }
                }
                _ => self.send_held().await?,
            }
        }
        Ok(())
    }

    fn take_held(&mut self) -> Option<HostBytes> {
        match std::mem::take(&mut self.held) {
            Held::Nothing => None,
            Held::Whole(bytes) => Some(bytes),
            Held::Filling(buffer, filled) => Some(HostBytes::from(Scatter::from(buffer)).split_to(filled)),
        }
    }

    async fn send_held(&mut self) -> Result<()> {
        let Some(bytes) = self.take_held() else { return Ok(()) };
        self.needless = self.needless || (self.contents.size == 0 && self.put.is_needless().await?);
        if !self.needless {
            self.put.check_room(self.contents.size + bytes.len() as u64).await?;
            self.wait_until_at_most(CHUNKS_IN_FLIGHT - 1).await?;
            let (put, chunk) = (self.put.clone(), self.put.sum(&mut self.contents, bytes));
            self.writes.spawn(Span::carry(async move { put.write_chunk(chunk).await }));
        }
        Ok(())
    }

    async fn wait_until_at_most(&mut self, in_flight: usize) -> Result<()> {
        while self.writes.len() > in_flight {
            let joined = self.writes.join_next().await.expect("the set is not empty");
            joined.map_err(|error| Error::internal(format!("a chunk write did not finish: {error}")))??;
        }
        Ok(())
    }
}
