//! Ids, credit and deadlines of one data-plane connection, for every transport. It is told the time.
//!
//! A node grants a window of requests. An id is a slot of that window, and its reply returns the credit.

use std::{collections::VecDeque, time::Instant};

use slab::Slab;

use crate::{Result, frame::malformed};

/// How many requests a node lets one connection have in flight. It stops reading from a client that sends more.
pub const WINDOW: usize = 256;
/// How often a node that owes replies shows that it is alive.
pub const HEARTBEAT: std::time::Duration = std::time::Duration::from_millis(500);

/// The client's side: calls of type `T` that wait for credit or for their reply.
pub struct Connection<T> {
    window: usize,
    waiting: VecDeque<(Instant, T)>,
    /// `None` is a call that was given up. It keeps its id until the node answers.
    in_flight: Slab<Option<(Instant, T)>>,
    /// No later than the earliest deadline, so that finishing a call costs nothing.
    next_deadline: Option<Instant>,
}

impl<T> Connection<T> {
    pub fn new(window: usize) -> Self {
        Self { window, waiting: VecDeque::new(), in_flight: Slab::new(), next_deadline: None }
    }

    pub fn submit(&mut self, deadline: Instant, call: T) {
        self.next_deadline = Some(self.next_deadline.map_or(deadline, |next| next.min(deadline)));
        self.waiting.push_back((deadline, call));
    }

    /// Gives the oldest waiting call an id, if there is credit. The caller sends it.
    pub fn start_next(&mut self) -> Option<(u32, &mut T)> {
        if self.in_flight.len() >= self.window {
            return None;
        }
        let call = self.waiting.pop_front()?;
        let id = self.in_flight.insert(Some(call)) as u32;
        Some((id, self.get_mut(id)?))
    }

    /// The call in flight under `id`, unless it was given up.
    pub fn get_mut(&mut self, id: u32) -> Option<&mut T> {
        self.in_flight.get_mut(id as usize)?.as_mut().map(|(_, call)| call)
    }

    /// Ends the call that a reply names and frees its credit. `None` if it was given up.
    pub fn finish(&mut self, id: u32) -> Result<Option<T>> {
        let call = self.in_flight.try_remove(id as usize).ok_or_else(|| malformed("it answers no request"))?;
        Ok(call.map(|(_, call)| call))
    }

    /// Whether the node owes any reply.
    pub fn expects_reply(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// When to call [`Self::give_up`] next.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.next_deadline
    }

    /// Takes out the calls that are overdue or `unwanted`, each with its id if it was started.
    pub fn give_up(&mut self, now: Instant, unwanted: impl Fn(&T) -> bool) -> Vec<(Option<u32>, T)> {
        let over = |(deadline, call): &(Instant, T)| *deadline <= now || unwanted(call);
        let mut ended = Vec::new();
        for (id, slot) in &mut self.in_flight {
            ended.extend(slot.take_if(|entry| over(entry)).map(|(_, call)| (Some(id as u32), call)));
        }
        for entry in std::mem::take(&mut self.waiting) {
            if over(&entry) { ended.push((None, entry.1)) } else { self.waiting.push_back(entry) }
        }
        let started = self.in_flight.iter().filter_map(|(_, slot)| slot.as_ref());
        self.next_deadline = started.chain(&self.waiting).map(|(deadline, _)| *deadline).min();
        ended
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_call_that_was_given_up_holds_its_credit_until_the_reply() {
        let now = Instant::now();
        let later = now + Duration::from_secs(1);
        let mut connection = Connection::new(1);
        connection.submit(now, "overdue");
        connection.submit(later, "second");
        connection.submit(later, "dropped");
        assert_eq!(connection.start_next(), Some((0, &mut "overdue")));
        assert_eq!(connection.give_up(now, |call| *call == "dropped"), [(Some(0), "overdue"), (None, "dropped")]);
        assert_eq!(connection.next_deadline(), Some(later));
        assert_eq!(connection.start_next(), None);

        assert_eq!(connection.finish(0), Ok(None));
        assert_eq!(connection.start_next(), Some((0, &mut "second")));
        assert_eq!(connection.finish(0), Ok(Some("second")));
        assert!(connection.finish(0).is_err());
    }
}
