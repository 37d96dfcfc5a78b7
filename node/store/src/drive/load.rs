//! What a drive has under way, so that one which is slow or hangs takes neither all the writes nor all the memory.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::{Either, select};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

use super::Setting;
use crate::Io;

/// No healthy drive takes this long for a write.
pub const SLOW_WRITE: Duration = Duration::from_secs(1);
/// After a slow write, others go elsewhere for this long.
const SHUNNED_FOR: Duration = Duration::from_secs(10);
/// With more writes under way than this, or with a quarter of the transfer pool, a drive is busy.
const BUSY_WRITES: usize = 32;
/// How much a drive is given at a time, each way and for each worker. A drive works on all that it has at once, so
/// with more every transfer would end late, and the network would idle until then.
const WINDOW_BYTES: usize = 8 << 20;
/// Smaller transfers go past the window.
const WINDOWED_FROM_BYTES: usize = 128 << 10;

/// Part of the transfer pool that a drive's reads may hold, which is half of it.
pub type ReadShare = OwnedSemaphorePermit;

pub struct Load {
    writes: Mutex<Writes>,
    busy_bytes: usize,
    read_bytes: Arc<Semaphore>,
    windows: [Semaphore; 2],
}

struct Writes {
    count: usize,
    bytes: usize,
    /// When one last ended, or the drive stopped being idle.
    progress: Instant,
    shunned_until: Instant,
}

/// Of two drives, the one with less gets the next write.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Pressure {
    is_slow: bool,
    /// Zero unless the drive is busy.
    backlog_bytes: usize,
}

/// Counts one write while it lives.
pub struct Writing<'a> {
    load: &'a Load,
    bytes: usize,
    started: Instant,
}

impl Load {
    pub fn new(&Setting { transfer_pool_bytes, workers, .. }: &Setting) -> Self {
        let now = Instant::now();
        Self {
            writes: Writes { count: 0, bytes: 0, progress: now, shunned_until: now }.into(),
            busy_bytes: transfer_pool_bytes / 4,
            read_bytes: Semaphore::new(transfer_pool_bytes / 2).into(),
            windows: [(); 2].map(|()| Semaphore::new(workers.max(1) * WINDOW_BYTES)),
        }
    }

    pub fn pressure(&self) -> Pressure {
        let (Writes { count, bytes, progress, shunned_until }, now) = (&*self.writes.lock(), Instant::now());
        Pressure {
            is_slow: now < *shunned_until || *count > 0 && now - *progress > SLOW_WRITE,
            backlog_bytes: if *count > BUSY_WRITES || *bytes > self.busy_bytes { *bytes } else { 0 },
        }
    }

    pub fn start_write(&self, bytes: usize) -> Writing<'_> {
        let (mut writes, started) = (self.writes.lock(), Instant::now());
        if writes.count == 0 {
            writes.progress = started;
        }
        writes.count += 1;
        writes.bytes += bytes;
        Writing { load: self, bytes, started }
    }

    /// Waits until the drive may be given a transfer, which then holds the permit.
    pub async fn turn(&self, io: Io, bytes: usize) -> Option<SemaphorePermit<'_>> {
        if bytes < WINDOWED_FROM_BYTES {
            return None;
        }
        // Boxed, so that small transfers do not carry this state around.
        Box::pin(self.windows[io as usize].acquire_many(bytes.min(WINDOW_BYTES) as u32)).await.ok()
    }

    pub fn try_read_share(&self, bytes: usize) -> Option<ReadShare> {
        self.read_bytes.clone().try_acquire_many_owned(bytes as u32).ok()
    }

    /// Waits, on a worker, for earlier reads to end. `None` if they take too long.
    pub async fn read_share(&self, bytes: usize, limit: Duration) -> Option<ReadShare> {
        let share = pin!(self.read_bytes.clone().acquire_many_owned(bytes as u32));
        match select(share, pin!(headrace_ring::sleep(limit))).await {
            Either::Left((share, _)) => share.ok(),
            Either::Right(_) => None,
        }
    }
}

impl Drop for Writing<'_> {
    fn drop(&mut self) {
        let (mut writes, now) = (self.load.writes.lock(), Instant::now());
        writes.count -= 1;
        writes.bytes -= self.bytes;
        writes.progress = now;
        if now - self.started > SLOW_WRITE {
            writes.shunned_until = now + SHUNNED_FOR;
        }
    }
}
