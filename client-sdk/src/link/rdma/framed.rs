//! Frames over a queue pair, and the wire forms of verbs types. Nodes use this too.

use std::{collections::VecDeque, sync::atomic::Ordering::Relaxed};

use headrace_fabric::verbs::{self, Endpoint, Nic, QueuePair};
use headrace_proto::{
    Error, Result,
    frame::{self, Decoder, Frame, Received, Remote, malformed},
    grpc::NicStatus,
};

pub struct Framed {
    pub queue_pair: QueuePair,
    decoder: Decoder,
    /// The rest of the frames of the last message.
    decoded: VecDeque<Received>,
    /// Frames for which the peer has had no room yet.
    unsent: Vec<u8>,
}

impl Framed {
    pub fn new(queue_pair: QueuePair) -> Self {
        Self { queue_pair, decoder: Decoder::default(), decoded: VecDeque::new(), unsent: Vec::new() }
    }

    /// Queues a frame behind every write that was queued before it.
    pub fn push(&mut self, frame: &Frame, sums: &[u8]) {
        frame::encode(&mut self.unsent, frame, sums, 0);
    }

    pub fn unsent_bytes(&self) -> usize {
        self.unsent.len()
    }

    /// The next frame that a poll has brought in.
    pub fn receive(&mut self) -> Result<Option<Received>> {
        while self.decoded.is_empty() {
            let decode = |mut bytes: &[u8]| {
                while let Some(received) = self.decoder.next(&mut bytes)? {
                    if received.payload_len > 0 {
                        return Err(malformed("on RDMA, payload cannot follow a frame"));
                    }
                    self.decoded.push_back(received);
                }
                Ok(())
            };
            let Some(decoded) = self.queue_pair.receive(decode) else { break };
            decoded?;
        }
        Ok(self.decoded.pop_front())
    }

    /// Puts the frames ahead of any write that is queued later, as far as the peer has room.
    pub fn queue_unsent(&mut self) {
        let taken = self.queue_pair.send(&self.unsent);
        self.unsent.drain(..taken);
    }

    /// Posts what is queued, and returns whether the caller may wait for the queue pair's events. Only after a `quiet`
    /// turn, one without completions, does it ask for an event, so a busy link takes no interrupts.
    pub fn flush(&mut self, quiet: bool) -> Result<bool> {
        self.queue_unsent();
        if quiet { self.queue_pair.may_wait() } else { self.queue_pair.poll().map(|_| false) }.map_err(unavailable)
    }
}

pub fn unavailable(error: verbs::Error) -> Error {
    Error::unavailable(error.to_string())
}

pub fn to_wire(verbs::Remote { key, address, len }: verbs::Remote) -> Remote {
    Remote { region: key, offset: address, len }
}

pub fn from_wire(&Remote { region, offset, len }: &Remote) -> verbs::Remote {
    verbs::Remote { key: region, address: offset, len }
}

pub fn encode_endpoint(endpoint: &Endpoint) -> Vec<u8> {
    postcard::to_vec(endpoint).expect("an endpoint always encodes")
}

pub fn decode_endpoint(bytes: &[u8]) -> Result<Endpoint> {
    postcard::from_bytes(bytes).map_err(|error| Error::invalid(format!("the RDMA endpoint is malformed: {error}")))
}

pub fn nic_status(nic: &Nic) -> NicStatus {
    let counters = nic.counters();
    NicStatus {
        name: nic.name().into(),
        sends: counters.sends.load(Relaxed),
        sent_bytes: counters.sent_bytes.load(Relaxed),
        receives: counters.receives.load(Relaxed),
        writes: counters.writes.load(Relaxed),
        written_bytes: counters.written_bytes.load(Relaxed),
        reads: counters.reads.load(Relaxed),
        read_bytes: counters.read_bytes.load(Relaxed),
        doorbells: counters.doorbells.load(Relaxed),
        posted: counters.posted.load(Relaxed),
        completions: counters.completions.load(Relaxed),
        wakeups: counters.wakeups.load(Relaxed),
    }
}
