//! The replies of a byte stream, from when they are ready until the client has them.

use std::{collections::VecDeque, sync::Arc};

use bytes::{Buf, Bytes};
use headrace_proto::{
    CHUNK_BYTES,
    connection::WINDOW,
    frame::{self, Frame},
};
use headrace_ring::Piece;
use headrace_store::Blocks;
use tokio::sync::Semaphore;

use super::session::Permit;

/// Below this, a copy costs less than lending and the receipt for it.
const LEND_FROM_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Outbox {
    /// The frames of `replies`, end to end.
    frames: Vec<u8>,
    replies: Vec<Queued>,
    /// Payload that the client reads in place, oldest first.
    loans: VecDeque<(Bytes, Option<Permit>)>,
    closed: bool,
}

/// What goes with a frame.
#[derive(Default)]
pub struct Cargo {
    pub payload: [Bytes; 2],
    pub is_lent: bool,
    /// Held until the payload has left.
    pub permits: [Option<Permit>; 2],
}

struct Queued {
    frame_len: usize,
    cargo: Cargo,
}

/// How much of the transfer pool may be on loan. A receipt can wait in a stream behind a put that waits for memory,
/// so most of the pool must come back without one.
pub struct LoanLimit(Arc<Semaphore>);

impl LoanLimit {
    pub fn of_pool(pool_bytes: usize) -> Self {
        Self(Arc::new(Semaphore::new((pool_bytes / 4).saturating_sub(CHUNK_BYTES))))
    }
}

impl Outbox {
    /// One that holds no memory, and takes none.
    pub fn closed() -> Self {
        Self { closed: true, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.replies.is_empty()
    }

    pub fn push(&mut self, frame: &Frame, sums: &[u8], cargo: Cargo) {
        if !self.closed {
            let start = self.frames.len();
            frame::encode(&mut self.frames, frame, sums, cargo.payload.iter().map(Bytes::len).sum());
            self.replies.push(Queued { frame_len: self.frames.len() - start, cargo });
        }
    }

    /// Keeps the payload of the next reply in place until its receipt. Returns whether it does.
    pub fn lend(&mut self, Blocks { data, resident, .. }: &Blocks, limit: &LoanLimit) -> bool {
        if self.closed || data.len() < LEND_FROM_BYTES || self.loans.len() >= WINDOW {
            return false;
        }
        let counted = (!resident).then(|| limit.0.clone().try_acquire_many_owned(data.len() as u32)).transpose();
        counted.map(|permit| self.loans.push_back((data.clone(), permit))).is_ok()
    }

    pub fn has_loans(&self) -> bool {
        !self.loans.is_empty()
    }

    pub fn end_oldest_loan(&mut self) {
        self.loans.pop_front();
    }
}

/// The bytes that the writer has taken from the outbox and not yet sent.
#[derive(Default)]
pub struct Unsent {
    pub pieces: Vec<Bytes>,
    /// Each reply by where in the stream it ends, and whether its last piece is lent.
    replies: VecDeque<(usize, bool, [Option<Permit>; 2])>,
    queued: usize,
    sent: usize,
}

impl Unsent {
    pub fn take_from(&mut self, outbox: &mut Outbox) {
        let capacity = outbox.frames.len();
        let mut frames = Bytes::from(std::mem::replace(&mut outbox.frames, Vec::with_capacity(capacity)));
        let mut run = 0;
        for Queued { frame_len, cargo: Cargo { payload, is_lent, permits } } in outbox.replies.drain(..) {
            self.queued += frame_len + payload.iter().map(Bytes::len).sum::<usize>();
            self.replies.push_back((self.queued, is_lent, permits));
            run += frame_len;
            for part in payload.into_iter().filter(|part| !part.is_empty()) {
                self.pieces.extend((run > 0).then(|| frames.split_to(std::mem::take(&mut run))));
                self.pieces.push(part);
            }
        }
        self.pieces.extend(Some(frames).filter(|rest| !rest.is_empty()));
    }

    /// The pieces, if any of them is lent.
    pub fn with_loans(&self) -> Option<impl Iterator<Item = Piece<'_>>> {
        let mut loan_ends = self.replies.iter().filter(|(_, is_lent, _)| *is_lent).map(|(end, ..)| *end).peekable();
        loan_ends.peek()?;
        let mut end = self.sent;
        Some(self.pieces.iter().map(move |piece| {
            end += piece.len();
            if loan_ends.next_if_eq(&end).is_some() { Piece::Lent(piece) } else { Piece::Copied(piece) }
        }))
    }

    /// Frees each reply's memory as soon as it has left.
    pub fn advance(&mut self, mut count: usize) {
        self.sent += count;
        self.pieces.retain_mut(|piece| {
            let taken = count.min(piece.len());
            piece.advance(taken);
            count -= taken;
            !piece.is_empty()
        });
        while self.replies.pop_front_if(|(end, ..)| *end <= self.sent).is_some() {}
    }
}
