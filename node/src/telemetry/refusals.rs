//! Counts and logs the peers that were turned away.

use std::{
    fmt::Display,
    net::SocketAddr,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use headrace_proto::unix_ms;

/// Strangers must not be able to fill the log.
const LOG_EVERY_MS: u64 = 10_000;

/// Why a peer was turned away.
#[derive(Clone, Copy)]
pub enum Refusal {
    Token,
    Tls,
    Crowded,
}

struct Tally {
    count: AtomicU64,
    logged_ms: AtomicU64,
}

static REFUSALS: [Tally; 3] = [const { Tally { count: AtomicU64::new(0), logged_ms: AtomicU64::new(0) } }; 3];

impl Refusal {
    pub const ALL: [Self; 3] = [Self::Token, Self::Tls, Self::Crowded];

    pub fn count(self) -> u64 {
        REFUSALS[self as usize].count.load(Relaxed)
    }

    pub fn name(self) -> &'static str {
        ["token", "tls", "crowded"][self as usize]
    }

    pub fn note(self, peer: SocketAddr, why: impl Display) {
        let (tally, now_ms) = (&REFUSALS[self as usize], unix_ms());
        let total = tally.count.fetch_add(1, Relaxed) + 1;
        let is_due = |logged_ms: u64| (logged_ms.abs_diff(now_ms) >= LOG_EVERY_MS).then_some(now_ms);
        if tally.logged_ms.try_update(Relaxed, Relaxed, is_due).is_ok() {
            tracing::warn!(%peer, reason = self.name(), total, "turned a peer away: {why}");
        }
    }
}
