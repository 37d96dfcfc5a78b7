//! Payload that a client on this host reads straight out of the arena, and that must stay as it is until then.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use headrace_proto::{CHUNK_BYTES, connection::WINDOW};
use headrace_store::{Blocks, Tier};
use tokio::sync::Semaphore;

use crate::data::session::Permit;

/// Below this, a copy costs less.
const LEND_FROM_BYTES: usize = 64 << 10;

/// How much of the transfer pool may be on loan. A receipt can wait in a stream behind a put that waits for memory,
/// so half of the pool must come back without one.
pub struct LoanLimit(Arc<Semaphore>);

impl LoanLimit {
    pub fn of_pool(pool_bytes: usize) -> Self {
        Self(Arc::new(Semaphore::new((pool_bytes / 2).saturating_sub(CHUNK_BYTES))))
    }
}

/// One session's loans, oldest first.
#[derive(Default)]
pub struct Loans {
    open: VecDeque<Loan>,
    /// Those that ended before their receipt came.
    expired: usize,
}

struct Loan {
    since: Instant,
    _payload: Bytes,
    _counted: Option<Permit>,
}

impl Loans {
    /// Keeps the payload of the next reply in place. Returns whether it does.
    pub fn open(&mut self, Blocks { data, resident, tier, .. }: &Blocks, limit: &LoanLimit) -> bool {
        // Blocks that have just come from an origin hold the memory of their whole chunk.
        if data.len() < LEND_FROM_BYTES || *tier == Tier::Origin || self.open.len() >= 2 * WINDOW {
            return false;
        }
        let counted = (!resident).then(|| limit.0.clone().try_acquire_many_owned(data.len() as u32)).transpose();
        let loan = |_counted| Loan { since: Instant::now(), _payload: data.clone(), _counted };
        counted.map(|counted| self.open.push_back(loan(counted))).is_ok()
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn take_receipt(&mut self, count: usize) {
        let late = count.min(self.expired);
        self.expired -= late;
        self.open.drain(..self.open.len().min(count - late));
    }

    /// Most such loans were read long ago by a client that has had nothing to send since. Any other client finds that
    /// the checksums fail, and asks again for a copy.
    pub fn expire(&mut self, age: Duration) {
        while self.open.pop_front_if(|loan| loan.since.elapsed() > age).is_some() {
            self.expired += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_receipt_does_not_end_a_newer_loan() {
        let (mut loans, limit) = (Loans::default(), LoanLimit::of_pool(2 * (CHUNK_BYTES + LEND_FROM_BYTES)));
        let blocks = Blocks { data: vec![0; LEND_FROM_BYTES].into(), ..Blocks::default() };
        assert!(!loans.open(&Blocks { tier: Tier::Origin, ..blocks.clone() }, &limit));
        assert!(loans.open(&blocks, &limit));
        assert!(!loans.open(&blocks, &limit), "the limit has room for one");
        loans.open[0].since -= Duration::from_secs(2);
        loans.expire(Duration::from_secs(1));
        assert!(loans.open(&blocks, &limit));
        loans.take_receipt(1);
        assert!(!loans.is_empty());
        loans.take_receipt(1);
        assert!(loans.is_empty());
    }
}
