//! Reads any number of ranges of one version into host or GPU memory, from all nodes at once.
//!
//! The ranges are cut at chunk boundaries, and near parts are merged into windows. A window that is exactly its parts'
//! host memory is read in place. Any other is read into the SDK's memory, verified there, and copied out.

use std::{ops::Range, sync::Arc};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use headrace_fabric::{
    Divisible, Scatter,
    device::{self, AnyBuffer},
};
use headrace_proto::{CHUNK_BYTES, Head, Result, Span, connection::WINDOW};

use crate::{
    Object,
    pinned::Lease,
    place::{self, Place},
    read::{Reader, Wanted, clip},
};

/// Chunks in flight for one call: enough for each node's drives and link, up to a limit.
const CHUNKS_PER_NODE: usize = 8;
const MAX_CHUNKS_IN_FLIGHT: usize = 128;
/// A window from this size on is worth another thread's time.
const HAND_OVER_BYTES: usize = 256 << 10;
/// Parts that are smaller than this on average are copied out faster than they are received one by one.
const IN_PLACE_BYTES: usize = 32 << 10;

/// A caller's memory, and where its bytes lie.
pub(crate) struct Target {
    pub place: Place,
    pub buffers: Scatter<AnyBuffer>,
}

/// The piece of a target that one window fills.
struct Part {
    /// Its target's position in the call.
    target: usize,
    place: Place,
    /// Where it starts in its target's buffers.
    at: usize,
    extent: Range<u64>,
    buffers: Scatter<AnyBuffer>,
}

struct Window {
    span: Span,
    extent: Range<u64>,
    parts: Vec<Part>,
}

impl Target {
    /// How many bytes it gets of this version.
    pub fn len_in(&self, head: &Head) -> Result<usize> {
        clip(&Wanted::at(self.place.offset(), 0), head)?;
        Ok(self.buffers.len().min(self.place.len_before(head.size)))
    }
}

impl Reader<'_> {
    /// Fills the front of each target, as far as the object goes. Returns the index of a chunk that is gone, if any.
    pub async fn read_ranges(self, head: &Head, targets: &mut [Target]) -> Result<Option<u32>> {
        let lens = targets.iter().map(|target| target.len_in(head)).collect::<Result<Vec<_>>>()?;
        let nodes = self.bucket.step().await?.view.nodes.len();
        let mut parts = Vec::new();
        for (position, (target, len)) in targets.iter_mut().zip(lens).enumerate() {
            for (bytes, extent) in target.place.cut(len) {
                let buffers = target.buffers.split_to(bytes.len());
                parts.push(Part { target: position, place: target.place, at: bytes.start, extent, buffers });
            }
        }
        let windows = place::windows(parts, |part| part.extent.clone()).into_iter().map(|(extent, parts)| Window {
            span: Span::only(extent.clone()).expect("a window lies in one chunk"),
            extent,
            parts,
        });
        let chunks = (nodes * CHUNKS_PER_NODE).min(MAX_CHUNKS_IN_FLIGHT);
        let (mut parts, outcome) = self.read_windows(head, windows.collect(), chunks * CHUNK_BYTES).await;

        parts.sort_unstable_by_key(|part| (part.target, part.at));
        let mut parts = parts.into_iter().peekable();
        for (position, target) in targets.iter_mut().enumerate() {
            let rest = std::mem::take(&mut target.buffers);
            while let Some(part) = parts.next_if(|part| part.target == position) {
                target.buffers.append(part.buffers);
            }
            target.buffers.append(rest);
        }
        outcome
    }

    /// Gives every part back, in any order.
    async fn read_windows(
        self,
        head: &Head,
        windows: Vec<Window>,
        most_bytes: usize,
    ) -> (Vec<Part>, Result<Option<u32>>) {
        let is_alone = windows.len() == 1;
        let object = Arc::new(Object::new(self.bucket, Arc::new(self.info.clone()), self.key, *head));
        let start = |mut window: Window| {
            let (object, stays_here) = (object.clone(), is_alone || window.span.bytes.len() < HAND_OVER_BYTES);
            let read = async move {
                let found = window.read(object.reader(), &object.head).await;
                (window, found)
            };
            match stays_here {
                true => read.left_future(),
                false => self.bucket.client().shared().workers.run(read).right_future(),
            }
        };
        let (mut waiting, mut running) = (windows.into_iter(), FuturesUnordered::new());
        let (mut parts, mut bytes_in_flight, mut outcome) = (Vec::new(), 0, Ok(None));
        loop {
            while outcome == Ok(None)
                && bytes_in_flight < most_bytes
                && running.len() < WINDOW
                && let Some(window) = waiting.next()
            {
                bytes_in_flight += window.span.bytes.len();
                running.push(start(window));
            }
            // Every read is awaited, even after a failure, because each holds a part of the caller's memory.
            let Some((window, found)) = running.next().await else { break };
            bytes_in_flight -= window.span.bytes.len();
            parts.extend(window.parts);
            if outcome == Ok(None) && found != Ok(true) {
                outcome = found.map(|_| Some(window.span.index));
            }
        }
        parts.extend(waiting.flat_map(|window| window.parts));
        (parts, outcome)
    }
}

impl Window {
    /// Returns false if its chunk is gone.
    async fn read(&mut self, reader: Reader<'_>, head: &Head) -> Result<bool> {
        if self.can_be_read_in_place() {
            self.read_in_place(reader, head).await
        } else {
            self.read_staged(reader, head).await
        }
    }

    fn can_be_read_in_place(&self) -> bool {
        let mut end = self.extent.start;
        for part in &self.parts {
            // An empty buffer at the edge of a part could come back with its neighbour.
            let is_plain = part.buffers.buffers().all(|it| matches!(it, AnyBuffer::Host(_)) && it.size() > 0);
            if !is_plain || part.extent != (end..end + part.buffers.len() as u64) {
                return false;
            }
            end = part.extent.end;
        }
        self.parts.len() == 1 || self.span.bytes.len() / self.parts.len() >= IN_PLACE_BYTES
    }

    async fn read_in_place(&mut self, reader: Reader<'_>, head: &Head) -> Result<bool> {
        let mut joined = Scatter::default();
        self.parts.iter_mut().for_each(|part| joined.append(std::mem::take(&mut part.buffers)));
        let mut target = Some(joined.into_host().expect("every part is host memory"));
        let found = reader.read_span(head, &self.span, &mut target).await;
        let mut joined = target.expect("a read returns its memory").into_any();
        for part in &mut self.parts {
            part.buffers = joined.split_to((part.extent.end - part.extent.start) as usize);
        }
        found
    }

    async fn read_staged(&mut self, reader: Reader<'_>, head: &Head) -> Result<bool> {
        // Whole blocks, which need no margins.
        let span = Span { index: self.span.index, bytes: self.span.block_bytes(head) };
        let base = self.extent.start - (self.span.bytes.start - span.bytes.start) as u64;
        let gpu = self.parts.iter().find_map(|part| Some(part.buffers.device_buffers().next()?.gpu()));
        let (staging, _share) = match gpu {
            Some(gpu) => {
                let partition = reader.chunk(head, span.index).partition();
                let Lease { buffer, share } = reader.bucket.lease_pinned(gpu, partition, span.bytes.len()).await?;
                (buffer, Some(share))
            }
            None => (reader.bucket.client().shared().fresh.take(span.bytes.len())?, None),
        };
        let mut staging = Some(staging.into());
        if !reader.read_span(head, &span, &mut staging).await? {
            return Ok(false);
        }
        let staging = staging.and_then(|staging| staging.into_buffers().next()).expect("a read returns its memory");
        let copies = device::transfer((staging, std::mem::take(&mut self.parts)), |(staging, parts), queue| {
            parts.iter_mut().try_for_each(|Part { place, at, buffers, .. }| {
                let rows = |bytes: Range<usize>| place.rows(*at + bytes.start..*at + bytes.end, base);
                let len = buffers.len();
                queue.scatter(staging, buffers, len, rows)
            })
        });
        let copied;
        ((_, self.parts), copied) = copies.await;
        Ok(copied.map(|()| true)?)
    }
}
