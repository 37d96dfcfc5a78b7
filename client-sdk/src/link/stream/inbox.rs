//! Routes the bytes that arrive on a stream to the calls that they answer.

use std::ops::Range;

use headrace_proto::{
    Kind, Result,
    frame::{Decoder, Delivery, Frame, Received, Reply, malformed},
};

use super::outbox::Outbox;
use crate::{
    buffers::FreshMemory,
    link::{
        Answer, Body,
        calls::{Calls, Ending},
    },
};

/// Payload from this size on is read in place.
const DIRECT_BYTES: usize = 32 << 10;
/// How much is read for a frame when large payload probably follows it.
pub const FRAME_READ_BYTES: usize = 8 << 10;

pub(super) struct Inbox {
    decoder: Decoder,
    arriving: Option<Arriving>,
    pub expects_large: bool,
    /// The count and the bytes of the lent payloads that have had no receipt.
    borrowed: (u32, usize),
    fresh: FreshMemory,
    /// All that it has taken from `fresh`.
    pub allocated_bytes: usize,
}

/// A reply whose payload is still coming.
struct Arriving {
    id: u32,
    result: Result<Answer>,
    received: usize,
    len: usize,
    /// The part of the target that the node has written itself, and that the stream leaves out.
    pushed: Range<usize>,
    is_lent: bool,
}

impl Arriving {
    /// Where in the target the next bytes go, as far as they go in a row.
    fn next(&self) -> Range<usize> {
        match self.received < self.pushed.start {
            true => self.received..self.pushed.start,
            false => self.received + self.pushed.len()..self.len + self.pushed.len(),
        }
    }
}

impl Inbox {
    pub fn new(fresh: FreshMemory) -> Self {
        Self {
            decoder: Decoder::default(),
            arriving: None,
            expects_large: false,
            borrowed: (0, 0),
            fresh,
            allocated_bytes: 0,
        }
    }

    /// Queues a receipt if at least `from_bytes` are on loan.
    pub fn give_receipt(&mut self, from_bytes: usize, outbox: &mut Outbox) {
        if self.borrowed.1 >= from_bytes {
            outbox.announce(Frame::Receipt { count: std::mem::take(&mut self.borrowed).0 });
        }
    }

    /// Where the next bytes belong, if they are worth a read of their own.
    pub fn direct_space<'a>(&self, calls: &'a mut Calls) -> Option<&'a mut [u8]> {
        let arriving =
            self.arriving.as_ref().filter(|arriving| arriving.len >= DIRECT_BYTES && arriving.result.is_ok())?;
        let Body::Target { buffers: Some(buffers), .. } = &mut calls.connection.get_mut(arriving.id)?.body else {
            return None;
        };
        let space = buffers.slices_mut(arriving.next().start).next()?;
        let len = space.len().min(arriving.next().len());
        Some(&mut space[..len]).filter(|space| space.len() >= FRAME_READ_BYTES)
    }

    pub fn take_in(&mut self, mut bytes: &[u8], calls: &mut Calls, outbox: &mut Outbox) -> Result<(), Ending> {
        loop {
            let Some(arriving) = &self.arriving else {
                let Some(received) = self.decoder.next(&mut bytes)? else { return Ok(()) };
                self.begin(received, calls)?;
                continue;
            };
            let (payload, rest) = bytes.split_at(bytes.len().min(arriving.next().len()));
            // The payload of a call that was given up goes nowhere.
            if let Some(Body::Target { buffers: Some(buffers), .. }) =
                calls.connection.get_mut(arriving.id).map(|call| &mut call.body)
            {
                buffers.write(arriving.next().start, payload);
            }
            bytes = rest;
            self.advance(payload.len(), calls, outbox)?;
            if bytes.is_empty() {
                return Ok(());
            }
        }
    }

    fn begin(&mut self, Received { frame, sums, payload_len: len }: Received, calls: &mut Calls) -> Result<(), Ending> {
        let (id, result) = match frame {
            Frame::Reply { id, result } => (id, result),
            Frame::Alive if len == 0 => return Ok(()),
            Frame::Goodbye(error) => return Err(Ending::Goodbye(error)),
            _ => return Err(malformed("a node may not send it").into()),
        };
        // A node that gives up on a read cannot call its drive off.
        let has_ended = !result.as_ref().is_err_and(|error| error.kind() == Kind::TimedOut);
        let exposed = calls.connection.get_mut(id).map(|call| call.exposed.take_if(|_| has_ended).unwrap_or_default());
        let pushed = match (&result, exposed) {
            (Ok(Reply::Found { delivery: Delivery::Pushed(pushed), .. }), Some(exposed)) => {
                if *pushed as usize > exposed.len() || len < exposed.start {
                    return Err(malformed("its payload does not fit the pages that were offered").into());
                }
                exposed.start..exposed.start + *pushed as usize
            }
            _ => 0..0,
        };
        let is_lent = matches!(result, Ok(Reply::Found { delivery: Delivery::Lent, .. }));
        let mut result = result.map(|reply| Answer { reply, sums, len: len + pushed.len() });
        if len > 0 {
            self.expects_large = len >= DIRECT_BYTES;
            match calls.connection.get_mut(id).map(|call| &mut call.body) {
                Some(Body::Target { buffers: buffers @ None, .. }) => {
                    match self.fresh.take(len).inspect(|_| self.allocated_bytes += len) {
                        Ok(buffer) => *buffers = Some(buffer.into()),
                        Err(error) => result = Err(error),
                    }
                }
                Some(Body::Target { buffers: Some(buffers), .. }) if buffers.len() >= len + pushed.len() => {}
                Some(_) => return Err(malformed("its payload was not asked for").into()),
                None => {}
            }
        }
        self.arriving = Some(Arriving { id, result, received: 0, len, pushed, is_lent });
        Ok(())
    }

    /// Counts `len` more bytes of payload, and ends the call with the last.
    pub fn advance(&mut self, len: usize, calls: &mut Calls, outbox: &mut Outbox) -> Result<()> {
        let complete = |arriving: &mut Arriving| {
            arriving.received += len;
            arriving.received == arriving.len
        };
        let Some(Arriving { id, result, len, is_lent, .. }) = self.arriving.take_if(complete) else { return Ok(()) };
        if is_lent {
            self.borrowed = (self.borrowed.0 + 1, self.borrowed.1 + len);
        }
        if let Some(call) = calls.connection.finish(id)? {
            if let Body::Source { .. } = call.body {
                outbox.detach(id);
            }
            call.end(result);
        }
        Ok(())
    }
}
