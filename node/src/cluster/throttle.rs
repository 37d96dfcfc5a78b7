//! Limits what a node fetches, from all others together.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use headrace_proto::Result;
use parking_lot::Mutex;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep_until},
};

/// Fetched chunks pass through the heap.
const BYTES_IN_FLIGHT: usize = 32 << 20;
/// How much unused rate is saved up, so that small chunks need not each wait for a timer.
const BURST: Duration = Duration::from_millis(20);

pub struct Throttle {
    bytes_per_second: u64,
    free_at: Mutex<Instant>,
    in_flight: Semaphore,
    passed_bytes: AtomicU64,
}

impl Throttle {
    pub fn new(bytes_per_second: u64) -> Self {
        let (free_at, in_flight) = (Instant::now().into(), Semaphore::new(BYTES_IN_FLIGHT));
        Self { bytes_per_second, free_at, in_flight, passed_bytes: 0.into() }
    }

    pub fn passed_bytes(&self) -> u64 {
        self.passed_bytes.load(Relaxed)
    }

    pub async fn pass<T>(&self, len: u32, fetch: impl Future<Output = Result<T>>) -> Result<T> {
        let _room = self.in_flight.acquire_many(len.min(BYTES_IN_FLIGHT as u32)).await;
        let turn = {
            let mut free_at = self.free_at.lock();
            let turn = (*free_at).max(Instant::now() - BURST);
            *free_at = turn + Duration::from_secs_f64(f64::from(len) / self.bytes_per_second as f64);
            turn
        };
        sleep_until(turn).await;
        fetch.await.inspect(|_| _ = self.passed_bytes.fetch_add(len.into(), Relaxed))
    }
}
