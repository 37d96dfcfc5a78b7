//! One-time tickets, which carry a caller from the control plane over to the data plane.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use headrace_proto::{Error, Result, Ticket};
use parking_lot::Mutex;

use crate::access::Caller;

const VALID_FOR: Duration = Duration::from_secs(10);
const MAX_UNUSED: usize = 16_384;

#[derive(Default)]
pub struct Tickets(Mutex<HashMap<Ticket, (Caller, Instant)>>);

impl Tickets {
    pub fn issue(&self, caller: Caller) -> Result<Ticket> {
        let mut unused = self.0.lock();
        if unused.len() >= MAX_UNUSED {
            unused.retain(|_, (_, issued)| issued.elapsed() < VALID_FOR);
        }
        if unused.len() >= MAX_UNUSED {
            return Err(Error::unavailable("too many sessions are being opened"));
        }
        let ticket = Ticket::random();
        unused.insert(ticket, (caller, Instant::now()));
        Ok(ticket)
    }

    pub fn redeem(&self, ticket: Ticket) -> Result<Caller> {
        let valid = self.0.lock().remove(&ticket).filter(|(_, issued)| issued.elapsed() < VALID_FOR);
        // Not "unauthenticated": a client that was slow, or met a restart, just needs another ticket.
        valid
            .map(|(caller, _)| caller)
            .ok_or_else(|| Error::unavailable("the ticket is unknown, used or expired; open a new session"))
    }
}
