//! The store on real files, through the real ring.

mod drives;
mod eviction;
mod faults;
mod heads;
mod model;
mod reads;
mod rig;

use std::time::{Duration, Instant};

/// Waits for the store's own threads.
fn eventually(what: &str, mut is_true: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_true() {
        assert!(start.elapsed() < Duration::from_secs(120), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
