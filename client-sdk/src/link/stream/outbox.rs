//! What is left to send on a stream.

use std::{collections::VecDeque, io::IoSlice};

use headrace_proto::frame::{self, Frame};

use crate::{link::Body, source::HostBytes};

/// Calls wait unsent beyond this, where they are cheap to cancel and safe to send elsewhere.
const OUTBOX_BYTES: usize = 1 << 20;
const MAX_VECTORS: usize = 512;

/// Frames, each run of them followed by the payload of its last.
#[derive(Default)]
pub(super) struct Outbox {
    runs: VecDeque<Run>,
    /// How much of the first run has been sent.
    sent: usize,
    len: usize,
}

#[derive(Default)]
struct Run {
    frames: Vec<u8>,
    payload: Option<(u32, HostBytes)>,
}

impl Run {
    fn len(&self) -> usize {
        self.frames.len() + self.payload.as_ref().map_or(0, |(_, bytes)| bytes.len())
    }

    fn slices(&self) -> impl Iterator<Item = &[u8]> {
        std::iter::once(&self.frames[..]).chain(self.payload.iter().flat_map(|(_, bytes)| bytes.slices()))
    }
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn has_room(&self) -> bool {
        self.len < OUTBOX_BYTES
    }

    /// Queues a frame that belongs to no call.
    pub fn announce(&mut self, frame: Frame) {
        self.push(&frame, 0, &Body::None);
    }

    pub fn push(&mut self, frame: &Frame, id: u32, body: &Body) {
        let mut run =
            self.runs.pop_back_if(|run| run.payload.is_none() && run.frames.len() < OUTBOX_BYTES).unwrap_or_default();
        let before = run.len();
        match body {
            Body::Source { bytes, sums } => {
                frame::encode(&mut run.frames, frame, sums, bytes.len());
                run.payload = Some((id, bytes.clone()));
            }
            _ => frame::encode(&mut run.frames, frame, &[], 0),
        }
        self.len += run.len() - before;
        self.runs.push_back(run);
    }

    /// Lets go of a call's memory. Its frame may be half sent, so the stream goes on with a copy.
    pub fn detach(&mut self, id: u32) {
        for run in &mut self.runs {
            if let Some((_, bytes)) = run.payload.take_if(|(owner, _)| *owner == id) {
                bytes.slices().for_each(|slice| run.frames.extend(slice));
            }
        }
    }

    pub fn vectors(&self) -> Vec<IoSlice<'_>> {
        let mut skip = self.sent;
        let unsent = self.runs.iter().flat_map(Run::slices).filter_map(|slice| {
            let skipped = skip.min(slice.len());
            skip -= skipped;
            (skipped < slice.len()).then(|| IoSlice::new(&slice[skipped..]))
        });
        unsent.take(MAX_VECTORS).collect()
    }

    pub fn advance(&mut self, sent: usize) {
        self.len -= sent;
        self.sent += sent;
        while let Some(run) = self.runs.pop_front_if(|run| run.len() <= self.sent) {
            self.sent -= run.len();
        }
    }
}
