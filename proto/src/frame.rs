//! The data plane's frames, the same on every transport.
//!
//! A frame is three little-endian lengths (message: u16, sums: u16, inline payload: u32) followed by those
//! three parts. The message is a [`Frame`] in postcard's encoding.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{BucketId, CHUNK_BYTES, Error, Head, Result, Ticket, Version, checksum};

const PREFIX_BYTES: usize = 8;
const MAX_MESSAGE_BYTES: usize = 8 << 10;
const MAX_SUMS_BYTES: usize = checksum::sums_len(CHUNK_BYTES);
/// The most remote pieces that one request may name.
pub const MAX_PIECES: usize = 256;
/// The epoch of one node's read from another. No node passes such a read on, so maps that differ cause no loop.
pub const PEER_EPOCH: u64 = u64::MAX;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Frame {
    /// A client's first frame on a byte stream. Requests may follow at once.
    Hello {
        version: u32,
        ticket: Ticket,
    },
    Request {
        id: u32,
        request: Request,
    },
    Reply {
        id: u32,
        result: Result<Reply>,
    },
    /// The node is still working on the client's requests.
    Alive,
    /// The node's last frame. It has not started, and never will start, any request that it has not answered.
    Goodbye(Error),
    /// On a Unix socket: names the next memfd that the client has passed.
    Attach {
        region: u32,
    },
    Detach {
        region: u32,
    },
    /// The client has read this many more payloads that were lent.
    Receipt {
        count: u32,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// The epoch of the map that the client routed by.
    pub epoch: u64,
    /// How long the client will wait.
    pub timeout_ms: u32,
    pub trace: Option<TraceContext>,
    pub bucket: BucketId,
    pub key: String,
    pub operation: Operation,
    /// Where a write's payload comes from, or where a read's goes.
    pub payload: Payload,
}

/// A sampled W3C trace context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TraceContext {
    pub trace_id: [u8; 16],
    pub span_id: [u8; 8],
}

impl TraceContext {
    /// Carries it in gRPC calls.
    pub const HEADER: &str = "traceparent";

    pub fn to_header(self) -> String {
        format!("00-{:032x}-{:016x}-01", u128::from_be_bytes(self.trace_id), u64::from_be_bytes(self.span_id))
    }

    /// `None` unless the header is well formed and sampled.
    pub fn from_header(header: &str) -> Option<Self> {
        let mut fields = header.trim().split('-').skip(1);
        let mut next = |digits| {
            let field = fields.next().filter(|field| field.len() == digits)?;
            u128::from_str_radix(field, 16).ok().filter(|&value| value != 0)
        };
        let (trace_id, span_id) = (next(32)?.to_be_bytes(), (next(16)? as u64).to_be_bytes());
        (next(2)? & 1 == 1).then_some(Self { trace_id, span_id })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Operation {
    /// The current head. The blocks of `range`, clipped to the object, come with it if they lie in one chunk
    /// that the node holds and fit the payload's pieces. With `whole`, they come only if they are all of the object.
    Get { range: Range<u64>, whole: bool },
    /// Blocks of one chunk.
    Read { version: Version, index: u32, blocks: Range<u32> },
    /// Stores one chunk.
    Write { version: Version, index: u32 },
    /// Writes the head, after storing the payload, if there is one, as chunk 0.
    Put { version: Version, size: u64, checksum: u64, ttl_ms: Option<u64>, if_absent: bool },
    /// Removes the head.
    Delete,
    /// Whether the node holds a chunk. With `damaged`, it first checks its copy and drops a bad one.
    Probe { version: Version, index: u32, damaged: bool },
    /// Tells a head's holder that a chunk was found nowhere. The node looks for itself before it drops the head.
    Lost { version: Version, index: u32 },
    /// Tells a chunk's owner that its version was replaced or never stored, so that it is evicted first.
    Retire { version: Version, index: u32 },
    /// Has an owner get a chunk that it lacks, from another node or the origin; that is the change that it reports.
    Hold { version: Version, index: u32, pin: bool },
    /// Pins the head, if it still has this version.
    Pin { version: Version },
    /// Tells a node that the put of a chunk is still alive. The change that it reports is that it holds the chunk.
    Keep { version: Version, index: u32 },
    /// Tells a chunk's owner when its object expires, which only the head's owners know.
    Expire { version: Version, index: u32, expires_ms: u64 },
}

impl Operation {
    /// Whether sending this twice could undo another client's write in between.
    pub fn writes_head(&self) -> bool {
        matches!(self, Self::Put { .. } | Self::Delete)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Payload {
    /// In the byte stream, after the frame.
    #[default]
    Inline,
    /// In the client's registered memory. With `may_pull`, the node may answer a read with [`Delivery::Resident`].
    Remote { pieces: SmallVec<Remote, 1>, may_pull: bool },
    /// A read's payload from byte `skip` on may go to these attached pages. What does not, goes inline.
    Shared { skip: u32, pages: Remote },
    /// Inline, and the node may answer with [`Delivery::Lent`].
    Borrowed,
}

/// A range of registered memory on the other side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remote {
    pub region: u32,
    pub offset: u64,
    pub len: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Miss,
    /// Answers `Get`, with a head, and `Read` and `Probe`, without.
    Found {
        head: Option<Head>,
        delivery: Delivery,
    },
    /// Answers a write. A delete of an absent key changes nothing, nor does a conditional put of a present one.
    Written {
        changed: bool,
    },
}

/// How the bytes of a read reach the client. The frame carries their sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Delivery {
    None,
    Inline,
    /// The node has written this many bytes to the request's pieces or pages.
    Pushed(u32),
    /// The client pulls them from the memory tier. The slot may be reused at any time, which fails the sums.
    Resident(Remote),
    /// Inline, but the socket refers to the node's memory, which stays as it is until the [`Frame::Receipt`], or for some
    /// seconds. Reading it later fails the sums.
    Lent,
}

/// Appends a frame to `out`. The caller sends `payload_len` bytes after it.
pub fn encode(out: &mut Vec<u8>, frame: &Frame, sums: &[u8], payload_len: usize) {
    let start = out.len();
    out.extend([0; PREFIX_BYTES]);
    postcard::to_extend(frame, out).expect("a frame always encodes");
    let message_len = out.len() - start - PREFIX_BYTES;
    assert!(message_len <= u16::MAX.into() && sums.len() <= MAX_SUMS_BYTES && payload_len <= CHUNK_BYTES);
    let prefix = message_len as u64 | (sums.len() as u64) << 16 | (payload_len as u64) << 32;
    out[start..][..PREFIX_BYTES].copy_from_slice(&prefix.to_le_bytes());
    out.extend(sums);
}

/// The sums of a frame. Those of a small object need no allocation.
pub type Sums = SmallVec<u8, 16>;

/// A frame as it arrived. `payload_len` bytes of the stream follow it.
#[derive(Debug, PartialEq)]
pub struct Received {
    pub frame: Frame,
    pub sums: Sums,
    pub payload_len: usize,
}

/// Finds frames in a byte stream, however it is cut. It leaves payload in the input, for the transport to place.
#[derive(Default)]
pub struct Decoder {
    partial: Vec<u8>,
}

impl Decoder {
    /// Takes one frame from the front of `input`, or else all of `input`, to be continued by the next call.
    pub fn next(&mut self, input: &mut &[u8]) -> Result<Option<Received>> {
        if self.partial.is_empty()
            && let Some(whole) = input.split_off(..Lengths::needed(input)?)
        {
            return parse(whole).map(Some);
        }
        loop {
            let missing = Lengths::needed(&self.partial)? - self.partial.len();
            if missing == 0 {
                let received = parse(&self.partial);
                self.partial.clear();
                return received.map(Some);
            }
            if input.is_empty() {
                return Ok(None);
            }
            let (front, rest) = input.split_at(missing.min(input.len()));
            self.partial.extend(front);
            *input = rest;
        }
    }
}

struct Lengths {
    message: usize,
    sums: usize,
    payload: usize,
}

impl Lengths {
    fn of(bytes: &[u8]) -> Option<Self> {
        let prefix = u64::from_le_bytes(*bytes.first_chunk()?);
        Some(Self {
            message: prefix as u16 as usize,
            sums: (prefix >> 16) as u16 as usize,
            payload: (prefix >> 32) as usize,
        })
    }

    /// How long the frame that starts `bytes` is known to be, without its payload.
    fn needed(bytes: &[u8]) -> Result<usize> {
        match Self::of(bytes) {
            None => Ok(PREFIX_BYTES),
            Some(Self {
                message: message @ 1..=MAX_MESSAGE_BYTES,
                sums: sums @ ..=MAX_SUMS_BYTES,
                payload: ..=CHUNK_BYTES,
            }) => Ok(PREFIX_BYTES + message + sums),
            Some(_) => Err(malformed("its lengths are out of bounds")),
        }
    }
}

fn parse(bytes: &[u8]) -> Result<Received> {
    let lengths = Lengths::of(bytes).expect("the caller has seen the prefix");
    let (message, sums) = bytes[PREFIX_BYTES..].split_at(lengths.message);
    match postcard::take_from_bytes(message) {
        Ok((frame, [])) => Ok(Received { frame, sums: sums.into(), payload_len: lengths.payload }),
        Ok(_) => Err(malformed("its message has bytes left over")),
        Err(error) => Err(malformed(error)),
    }
}

/// The error for a frame that breaks the protocol. The connection ends after it.
pub fn malformed(why: impl std::fmt::Display) -> Error {
    Error::invalid(format!(
        "malformed frame: {why}; the data port speaks only to a Headrace SDK, whose endpoint is the node's gRPC port"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MAX_KEY_BYTES;

    fn largest_request() -> Frame {
        let pieces = vec![Remote { region: u32::MAX, offset: u64::MAX, len: u32::MAX }; MAX_PIECES].into();
        let request = Request {
            epoch: u64::MAX,
            timeout_ms: u32::MAX,
            trace: Some(TraceContext { trace_id: [1; 16], span_id: [2; 8] }),
            bucket: BucketId(3),
            key: "k".repeat(MAX_KEY_BYTES),
            operation: Operation::Get { range: 0..u64::MAX, whole: true },
            payload: Payload::Remote { pieces, may_pull: true },
        };
        Frame::Request { id: u32::MAX, request }
    }

    #[test]
    fn frames_survive_any_cut() {
        let frames = [(largest_request(), vec![7; MAX_SUMS_BYTES]), (Frame::Alive, vec![])];
        let mut stream = Vec::new();
        frames.iter().for_each(|(frame, sums)| encode(&mut stream, frame, sums, 0));
        for cut in [1, 7, 8, 9, 1000, stream.len()] {
            let (mut decoder, mut found) = (Decoder::default(), Vec::new());
            for mut input in stream.chunks(cut) {
                while let Some(received) = decoder.next(&mut input).unwrap() {
                    found.push((received.frame, received.sums.to_vec()));
                }
            }
            assert_eq!(found, frames);
        }
    }

    #[test]
    fn only_a_sampled_trace_header_is_taken() {
        let header = "00-0af7651916cd43dd8448eb211c80319c-00f067aa0ba902b7-01";
        assert_eq!(TraceContext::from_header(header).unwrap().to_header(), header);
        for other in [&header.replace("-01", "-00"), &header.replace("-01", "-02"), &header[..40], "", "00-é-é-01"] {
            assert_eq!(TraceContext::from_header(other), None, "{other}");
        }
    }

    #[test]
    fn other_protocols_are_refused_at_once() {
        for mut input in [&b"GET / HTTP/1.1\r\n"[..], b"PRI * HTTP/2.0\r\n", &[0; 8]] {
            assert!(Decoder::default().next(&mut input).unwrap_err().message().contains("gRPC port"));
        }
    }
}
