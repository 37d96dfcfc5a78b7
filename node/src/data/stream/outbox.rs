//! The replies of a byte stream, from when they are ready until they have left.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};
use headrace_proto::frame::{self, Frame};
use headrace_ring::Piece;

use crate::data::session::Permit;

#[derive(Default)]
pub struct Outbox {
    /// The frames of `replies`, end to end.
    frames: Vec<u8>,
    replies: Vec<Queued>,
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
