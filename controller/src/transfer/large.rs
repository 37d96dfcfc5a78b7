//! Fetching a large file: from registered memory straight to the disk, many pieces at once.
//!
//! Filling the page cache costs more CPU than the whole transfer, and pushes out what other programs keep there. It
//! only pays in front of a slow disk.

use std::{
    cell::Cell,
    fs::File,
    io,
    os::unix::fs::FileExt,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::future::try_join_all;
use headrace::{Buffer, CHUNK_BYTES, Client, Object};
use indicatif::ProgressBar;
use tokio::sync::Semaphore;

use super::blocking;
use crate::output::unwritable;

/// Below this, setting up the buffers takes longer than they save.
pub const FROM_BYTES: u64 = 128 << 20;
const PIECES_IN_FLIGHT: usize = 16;
const WRITES_IN_FLIGHT: u32 = 4;
/// With all writes in flight, this is 1 GiB/s.
const SLOW_WRITE: Duration = Duration::from_millis(16);
/// After this many slow writes in a row, the rest goes to the page cache.
const MAX_SLOW_WRITES: u32 = 16;
const DIRECT_ALIGNMENT: usize = 4096;

pub struct LargeFile {
    buffered: Arc<File>,
    /// The same file with `O_DIRECT`, if its file system has that.
    direct: Option<Arc<File>>,
    slow_writes: Cell<u32>,
    writes: Semaphore,
}

impl LargeFile {
    pub fn new(buffered: File, direct: Option<File>) -> Self {
        let writes = Semaphore::new(WRITES_IN_FLIGHT as usize);
        Self { buffered: buffered.into(), direct: direct.map(Arc::new), slow_writes: Cell::new(0), writes }
    }

    /// Writes the `len` bytes of `object` from `start` on. `what` names the file in errors.
    pub async fn fill(
        &self,
        client: &Client,
        (object, start, len): (&Object, u64, u64),
        what: &str,
        bar: &ProgressBar,
    ) -> Result<u64> {
        // Writes that make a file longer cannot run side by side.
        self.buffered.set_len(len).map_err(|error| unwritable(what, error))?;
        let next = Cell::new(0);
        let lane = async |mut buffer: Buffer| {
            while next.get() < len {
                let offset = next.replace(next.get() + CHUNK_BYTES as u64);
                buffer.truncate((len - offset).min(CHUNK_BYTES as u64) as usize);
                let (filled, read) = object.read_into(start + offset, buffer).await;
                read?;
                buffer = self.write_at(filled, offset).await.map_err(|error| unwritable(what, error))?;
                bar.inc(buffer.len() as u64);
            }
            anyhow::Ok(())
        };
        let mut memory = client.allocate(PIECES_IN_FLIGHT * CHUNK_BYTES)?;
        try_join_all((0..PIECES_IN_FLIGHT).map(|_| lane(memory.split_to(CHUNK_BYTES)))).await?;
        Ok(len)
    }

    async fn write_at(&self, mut buffer: Buffer, offset: u64) -> io::Result<Buffer> {
        let pays = self.slow_writes.get() < MAX_SLOW_WRITES && buffer.len().is_multiple_of(DIRECT_ALIGNMENT);
        if let Some(direct) = self.direct.as_ref().filter(|_| pays) {
            let _turn = self.writes.acquire().await;
            let written;
            (buffer, written) = timed_write(direct, buffer, offset).await;
            match written {
                Ok(took) => {
                    self.slow_writes
                        .update(|slow| if took > SLOW_WRITE || slow >= MAX_SLOW_WRITES { slow + 1 } else { 0 });
                    return Ok(buffer);
                }
                // Some file systems accept the flag and refuse the write.
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => self.slow_writes.set(MAX_SLOW_WRITES),
                Err(error) => return Err(error),
            }
        }
        // Writes to the page cache only fight over the file's lock, so each runs alone.
        let _turn = self.writes.acquire_many(WRITES_IN_FLIGHT).await;
        let (buffer, written) = timed_write(&self.buffered, buffer, offset).await;
        written.map(|_| buffer)
    }
}

async fn timed_write(file: &Arc<File>, buffer: Buffer, offset: u64) -> (Buffer, io::Result<Duration>) {
    let file = file.clone();
    blocking(move || {
        let started = Instant::now();
        let written = file.write_all_at(&buffer, offset).map(|()| started.elapsed());
        (buffer, written)
    })
    .await
}
