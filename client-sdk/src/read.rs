//! A get: the head, with the bytes if they lie in one chunk, and otherwise every chunk from its owners at once.

use std::{ops::Range, sync::Arc};

use futures::future::join_all;
use headrace_fabric::{Buffer, Scatter, device::AnyBuffer};
use headrace_proto::{
    BLOCK_BYTES, ChunkId, Error, Head, Kind, MAX_OBJECT_BYTES, Partition, Result, Span, checksum,
    frame::{Delivery, Operation, Reply, Request, malformed},
    grpc::BucketInfo,
    locator::Verdict,
};
use tokio::time::Instant;

use crate::{
    Bucket,
    link::{Answer, Body},
    lookup::lookup,
    node::Node,
    ranges::Target,
    route::{Failure, Locator, Step, is_passing},
    view::View,
};

/// How often one node may send a chunk that fails its checksum although its own copy is good.
const MAX_MISMATCHES: usize = 3;

/// The part of an object that a get asks for.
pub(crate) struct Wanted {
    pub range: Range<u64>,
    /// The caller wants all of the object, so `range` is only what its buffer holds.
    pub whole: bool,
}

/// Where a get puts its bytes.
pub(crate) enum Landing<'a> {
    /// The caller's host memory, or new memory if this is `None`.
    Host(&'a mut Option<Scatter>),
    /// The caller's buffers, of which some are on a GPU.
    Device(&'a mut Scatter<AnyBuffer>),
}

/// One key of one bucket, being read.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    pub bucket: &'a Bucket,
    pub info: &'a BucketInfo,
    pub key: &'a str,
}

impl Reader<'_> {
    /// Reads the current version into the front of `landing`. Returns the length.
    pub async fn get(self, wanted: &Wanted, landing: &mut Landing<'_>) -> Result<Option<usize>> {
        let (mut incomplete, mut deadline, mut tries) = (None, None, 0);
        loop {
            let current = match landing {
                Landing::Host(target) => self.get_current(wanted, target).await,
                Landing::Device(buffers) => Box::pin(self.get_current_staged(wanted, buffers)).await,
            };
            let Some((head, delivered)) = current? else { return Ok(None) };
            let range = clip(wanted, &head)?;
            let len = (range.end - range.start) as usize;
            if delivered.is_some() {
                return Ok(Some(len));
            }
            if let Some((_, index)) = incomplete.filter(|(version, _)| *version == head.version)
                && !self.info.policy().has_origin()
            {
                // It was not replaced, so it was evicted or damaged.
                Box::pin(self.report_lost(self.chunk(&head, index))).await;
                return Ok(None);
            }
            let Some(index) = Box::pin(self.read_range(&head, range, landing)).await? else { return Ok(Some(len)) };
            tries = if incomplete.is_some_and(|(version, _)| version == head.version) { tries + 1 } else { 1 };
            incomplete = Some((head.version, index));
            if self.info.policy().has_origin() {
                Box::pin(self.report_replaced(self.chunk(&head, index), tries)).await?;
            }
            if Instant::now() >= *deadline.get_or_insert_with(|| self.bucket.step_deadline()) {
                return Err(Error::new(Kind::TimedOut, "the object was replaced again and again while it was read"));
            }
        }
    }

    /// Reads a range of one version into the front of `landing`. Returns the index of a chunk that is gone, if any.
    async fn read_range(self, head: &Head, range: Range<u64>, landing: &mut Landing<'_>) -> Result<Option<u32>> {
        let is_new = matches!(landing, Landing::Host(None));
        let len = (range.end - range.start) as usize;
        let buffers = match landing {
            Landing::Host(target) => match target.take() {
                Some(given) => given.into_any(),
                None => AnyBuffer::Host(self.bucket.client().shared().fresh.take(len)?).into(),
            },
            Landing::Device(buffers) => std::mem::take(*buffers),
        };
        let mut targets = [Target { place: range.start.into(), buffers }];
        let gone = self.read_ranges(head, &mut targets).await;
        let [Target { buffers, .. }] = targets;
        match landing {
            // Memory that was made for this version must not serve another, here or in a caller that tries again.
            Landing::Host(_) if is_new && gone != Ok(None) => {}
            Landing::Host(target) => **target = Some(buffers.into_host().expect("host memory went in")),
            Landing::Device(given) => **given = buffers,
        }
        gone
    }

    /// Reads part of one chunk. Returns false if no node has it, or if its version is no longer current.
    pub async fn read_span(self, head: &Head, span: &Span, target: &mut Option<Scatter>) -> Result<bool> {
        let chunk = self.chunk(head, span.index);
        let mut step = self.bucket.step().await?;
        loop {
            let (view, zone) = (&*step.view, self.bucket.client().config().zone.as_deref());
            let mut locator = Locator::chunk(&view.map, self.info.policy(), chunk.partition()).preferring(|member| {
                let (node, is_near) = (view.node(member), Some(&*view.map.member(member).zone) == zone);
                (node.is_down(), !is_near, node.load())
            });
            while let Some(member) = locator.next(&view.map) {
                let node = view.node(member);
                match self.read_span_at(&step, node, head, span, target).await {
                    Ok(true) => return Ok(true),
                    Ok(false) => locator.missed(),
                    Err(error) => locator.failed(Failure::at(node, error)),
                }
            }
            match locator.verdict(&view.map) {
                Verdict::Unknown(failure) => step.again(failure).await?,
                Verdict::MayBeHidden(failure) if Box::pin(self.is_current(head)).await? => step.again(failure).await?,
                Verdict::MayBeHidden(_) | Verdict::Absent => return Ok(false),
            }
        }
    }

    async fn is_current(self, head: &Head) -> Result<bool> {
        let current = lookup(self.bucket, self.info, &[self.key]).await.remove(0)?;
        Ok(current.is_some_and(|current| current.version == head.version))
    }

    /// Lets the head's holders find out that it has lost a chunk. The read has its result either way. Returns false if
    /// a node that must be asked did not answer.
    pub async fn report_lost(self, chunk: ChunkId<'_>) -> bool {
        let Ok(Step { view, deadline, .. }) = self.bucket.step().await else { return false };
        let request =
            &view.request(chunk.bucket, chunk.key, Operation::Lost { version: chunk.version, index: chunk.index });
        let partition = Partition::of_key(chunk.bucket, chunk.key);
        let nodes: Vec<_> = view.map.head_takers(self.info.policy(), partition).map(|it| view.node(it)).collect();
        let calls =
            nodes.into_iter().map(|node| async move { node.call(request.clone(), &mut Body::None, deadline).await });
        let mut errors = join_all(calls).await.into_iter().filter_map(Result::err);
        !errors.any(|error| is_passing(&error) || matches!(error.kind(), Kind::TimedOut | Kind::Unconfirmed))
    }

    /// Has the head checked again, after the origin sent another version than it named `tries` times in a row.
    async fn report_replaced(self, chunk: ChunkId<'_>, tries: usize) -> Result<()> {
        if tries > MAX_MISMATCHES {
            let message = "the origin keeps describing one version of the object and sending another; \
                           check that all its servers give it the same ETag";
            return Err(Error::new(Kind::Origin, message));
        }
        self.report_lost(chunk).await;
        Ok(())
    }

    pub fn chunk(&self, head: &Head, index: u32) -> ChunkId<'_> {
        ChunkId { bucket: self.info.bucket_id(), key: self.key, version: head.version, index }
    }

    /// Asks for the current head. Also returns the wanted span, if its bytes came with it and passed their checksums.
    pub async fn get_current(
        self,
        wanted: &Wanted,
        target: &mut Option<Scatter>,
    ) -> Result<Option<(Head, Option<Span>)>> {
        let partition = Partition::of_key(self.info.bucket_id(), self.key);
        let mut step = self.bucket.step().await?;
        loop {
            let mut locator = Locator::head(&step.view.map, self.info.policy(), partition);
            while let Some(member) = locator.next(&step.view.map) {
                let node = step.view.node(member);
                let (request, mut body) = self.ask_current(&step.view, wanted, target);
                let answer = node.call(request, &mut body, step.deadline).await;
                match self.take_current(wanted, answer, body, target) {
                    Ok(Some(found)) => return Ok(Some(found)),
                    Ok(None) => locator.missed(),
                    Err(error) => locator.failed(Failure::at(node, error)),
                }
            }
            match locator.verdict(&step.view.map).into_result() {
                Ok(()) => return Ok(None),
                Err(failure) => step.again(failure).await?,
            }
        }
    }

    /// One request of [`Self::get_current`]. The memory of `target` goes with it.
    pub fn ask_current(self, view: &View, wanted: &Wanted, target: &mut Option<Scatter>) -> (Request, Body) {
        let operation = Operation::Get { range: wanted.range.clone(), whole: wanted.whole };
        (view.request(self.info.bucket_id(), self.key, operation), wanted.margins().around(target, true))
    }

    /// What the answer to that request says. The memory goes back to `target`.
    pub fn take_current(
        self,
        wanted: &Wanted,
        answer: Result<Answer>,
        body: Body,
        target: &mut Option<Scatter>,
    ) -> Result<Option<(Head, Option<Span>)>> {
        let found = answer.and_then(|answer| match answer.reply {
            Reply::Miss => Ok(None),
            Reply::Found { head: Some(head), .. } => {
                // A mismatch is left to the chunk read that follows, which reports it and tries the replicas.
                let span = clip(wanted, &head).ok().and_then(Span::only);
                Ok(Some((head, span.filter(|span| self.is_intact(&head, span, &answer, &body)))))
            }
            _ => Err(malformed("it does not answer a get")),
        });
        let delivered = found.as_ref().ok().and_then(|found| found.as_ref()?.1.as_ref());
        wanted.margins().strip(body, target, delivered);
        found
    }

    async fn read_span_at(
        self,
        Step { view, deadline, .. }: &Step<'_>,
        node: &Arc<Node>,
        head: &Head,
        span: &Span,
        target: &mut Option<Scatter>,
    ) -> Result<bool> {
        let chunk = self.chunk(head, span.index);
        let blocks = span.block_bytes(head);
        let margins = Margins { lead: span.bytes.start - blocks.start, tail: blocks.end - span.bytes.end };
        for attempt in 0..MAX_MISMATCHES {
            let operation = Operation::Read { version: chunk.version, index: chunk.index, blocks: span.blocks() };
            let mut body = margins.around(target, attempt == 0);
            let answer = node.call(view.request(chunk.bucket, chunk.key, operation), &mut body, *deadline).await;
            let intact = answer.as_ref().is_ok_and(|answer| self.is_intact(head, span, answer, &body));
            margins.strip(body, target, intact.then_some(span));
            match answer?.reply {
                _ if intact => return Ok(true),
                Reply::Miss => return Ok(false),
                // The node may have reused the memory, which is no damage.
                Reply::Found { delivery: Delivery::Resident(_) | Delivery::Lent, .. } => {}
                _ if Box::pin(probe(view, node, chunk, true, *deadline)).await? => {}
                // The node dropped its copy. With an origin, the next read fetches it again.
                _ if self.info.policy().has_origin() => {}
                _ => return Ok(false),
            }
        }
        let message = format!(
            "bytes from node {} keep failing their checksums although its copy is good; check the network and memory",
            node.address
        );
        Err(Error::new(Kind::Corrupt, message))
    }

    fn is_intact(self, head: &Head, span: &Span, answer: &Answer, body: &Body) -> bool {
        let Body::Target { buffers: Some(buffers), .. } = body else { return false };
        answer.len == span.block_bytes(head).len()
            && checksum::verify(
                self.chunk(head, span.index),
                span.blocks().start,
                buffers.slices(answer.len),
                &answer.sums,
            )
    }
}

/// Whether `node` holds a chunk. With `damaged`, it checks its copy first.
pub(crate) async fn probe(
    view: &View,
    node: &Arc<Node>,
    chunk: ChunkId<'_>,
    damaged: bool,
    deadline: Instant,
) -> Result<bool> {
    let operation = Operation::Probe { version: chunk.version, index: chunk.index, damaged };
    let answer = node.call(view.request(chunk.bucket, chunk.key, operation), &mut Body::None, deadline).await?;
    Ok(answer.reply != Reply::Miss)
}

impl Wanted {
    /// At most `len` bytes from `offset` on.
    pub fn at(offset: u64, len: u64) -> Self {
        // Anything past the largest object is past the end, and this keeps the arithmetic from overflowing.
        let limit = 2 * MAX_OBJECT_BYTES;
        Self { range: offset.min(limit)..offset.saturating_add(len).min(limit), whole: false }
    }

    /// The whole object, which must fit `target` if there is one.
    pub fn all_into(target: Option<&Scatter>) -> Self {
        Self::all_of(target.map_or(usize::MAX, Scatter::len))
    }

    /// The whole object, which must have at most `len` bytes.
    pub fn all_of(len: usize) -> Self {
        Self { whole: true, ..Self::at(0, len as u64) }
    }

    fn margins(&self) -> Margins {
        let (Range { start, end }, block) = (&self.range, BLOCK_BYTES as u64);
        let tail = if self.whole { 0 } else { end.next_multiple_of(block) - end };
        Margins { lead: (start % block) as usize, tail: tail as usize }
    }
}

/// The bytes of the object that are wanted.
pub(crate) fn clip(Wanted { range, whole }: &Wanted, head: &Head) -> Result<Range<u64>> {
    let size = head.size;
    if range.start > size {
        let message =
            format!("offset {} is past the end of the object; use one of at most its size, {size}", range.start);
        return Err(Error::new(Kind::OutOfRange, message));
    }
    if *whole && range.end < size {
        let message = format!(
            "the object has {size} bytes but the buffer holds {}; use a larger one, or read a range",
            range.end
        );
        return Err(Error::new(Kind::BufferTooSmall, message));
    }
    Ok(range.start..range.end.min(size))
}

/// The bytes before and after a range that complete its first and last block. They are read only to be verified.
struct Margins {
    lead: usize,
    tail: usize,
}

impl Margins {
    fn around(&self, target: &mut Option<Scatter>, may_borrow: bool) -> Body {
        let scratch = |len| if len == 0 { Scatter::default() } else { Buffer::from(vec![0; len]).into() };
        let buffers = target.as_mut().map(|given| {
            let mut buffers = scratch(self.lead);
            buffers.append(std::mem::take(given));
            buffers.append(scratch(self.tail));
            buffers
        });
        Body::Target { buffers, may_borrow }
    }

    /// Gives the caller's memory back. Memory that the link provided is kept only if it holds `delivered`.
    fn strip(&self, body: Body, target: &mut Option<Scatter>, delivered: Option<&Span>) {
        let Body::Target { buffers: Some(mut buffers), .. } = body else { return };
        if target.is_some() {
            buffers.drop_ends(self.lead > 0, self.tail > 0);
            *target = Some(buffers);
        } else if let Some(span) = delivered {
            drop(buffers.split_to(self.lead));
            *target = Some(buffers.split_to(span.bytes.len()));
        }
    }
}
