//! The body of a GET. It holds memory while bytes move, and gives way to others while a node or an origin is silent.

use std::{ops::Range, sync::Arc, time::Duration};

use futures::{
    Stream, TryStreamExt,
    stream::{self, BoxStream},
};
use headrace::{Bucket, Bytes, CHUNK_BYTES, Object, Result};
use tokio::sync::OwnedSemaphorePermit;

use super::memory::{Memory, STALL_UNDER_PRESSURE};

/// S3 clients fetch many ranges at once, so each needs little.
const READ_AHEAD_BYTES: usize = 2 * CHUNK_BYTES;
const MOST_BYTES: usize = READ_AHEAD_BYTES + CHUNK_BYTES;

pub struct Download {
    pub object: Object,
    memory: Memory,
    /// What the object was opened with, unless that took too long.
    taken: Option<OwnedSemaphorePermit>,
    reading: Option<Reading>,
    /// Doubles whenever it runs out, so that a link which is merely slow does not lose its reads again and again.
    patience: Duration,
}

struct Reading {
    pieces: BoxStream<'static, Result<Bytes>>,
    taken: Arc<OwnedSemaphorePermit>,
}

/// A piece of a download. It outlives the body's stream if the client is slow, and counts until it has been sent.
struct Counted {
    bytes: Bytes,
    _memory: Arc<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Download {
    /// The bytes of `guess` may come with the head, so this takes memory first.
    pub async fn open(bucket: &Bucket, key: &str, guess: Range<u64>, memory: Memory) -> Result<Option<Self>> {
        let (mut taken, patience) = (Some(memory.take(MOST_BYTES).await), STALL_UNDER_PRESSURE);
        let object = match memory.unless_stalled(patience, bucket.open_for(key, guess)).await {
            Some(object) => object?,
            None => {
                taken = None;
                bucket.open(key).await?
            }
        };
        let object = object.map(|object| object.with_read_ahead(READ_AHEAD_BYTES));
        Ok(object.map(|object| Self { object, memory, taken, reading: None, patience }))
    }

    pub fn stream(self, range: Range<u64>) -> impl Stream<Item = Result<Bytes>> {
        stream::try_unfold((self, range), |(mut download, rest)| async move {
            let piece = if rest.is_empty() { None } else { download.first_piece_of(&rest).await? };
            Ok(piece.map(|piece| {
                let rest = rest.start + piece.len() as u64..rest.end;
                (piece, (download, rest))
            }))
        })
    }

    async fn first_piece_of(&mut self, rest: &Range<u64>) -> Result<Option<Bytes>> {
        loop {
            let mut reading = match self.reading.take() {
                Some(reading) => reading,
                None => self.start(rest).await?,
            };
            if let Some(piece) = self.memory.unless_stalled(self.patience, reading.pieces.try_next()).await {
                let _memory = self.reading.insert(reading).taken.clone();
                return Ok(piece?.map(|bytes| Bytes::from_owner(Counted { bytes, _memory })));
            }
            self.patience *= 2;
        }
    }

    async fn start(&mut self, rest: &Range<u64>) -> Result<Reading> {
        let mut taken = match self.taken.take() {
            Some(taken) => taken,
            None => {
                // One byte waits for the node or the origin as long as the whole chunk would, in no memory.
                self.object.read(rest.start..=rest.start).await?;
                self.memory.take(MOST_BYTES).await
            }
        };
        drop(taken.split(MOST_BYTES.saturating_sub((rest.end - rest.start) as usize)));
        Ok(Reading { pieces: self.object.stream(rest.clone()), taken: Arc::new(taken) })
    }
}
