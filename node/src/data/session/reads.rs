//! A session's gets and chunk reads: from the memory tier, the drive or the origin.

use std::{cell::Cell, ops::Range, pin::pin};

use futures::FutureExt;
use headrace::telemetry;
use headrace_proto::{
    BLOCK_BYTES, BLOCKS_PER_CHUNK, CHUNKS_PER_STRIPE, ChunkId, Error, Head, Kind, Result, Span,
    frame::{Delivery, Operation, PEER_EPOCH, Reply, Request},
    grpc::BucketInfo,
};
use headrace_store::{Blocks, Tier};

use super::{Job, Permit, Served, Session, take_share};
use crate::telemetry::counts;

impl Session {
    /// [`Self::serve`] for a get that the memory tier can answer at once, where a task would cost more than the rest.
    pub fn serve_from_memory(&self, job: &Job, room: usize) -> Option<Served> {
        let Request { operation: Operation::Get { range, whole }, trace: None, key, .. } = &job.request else {
            return None;
        };
        if !self.was_from_memory.take() || telemetry::Span::is_wanted() {
            return None;
        }
        let bucket = self.allow(job).now_or_never()?.ok().filter(|bucket| !bucket.policy().has_origin())?;
        let head = self.node.head(&bucket, key).now_or_never()?.ok()??;
        let span = span_with_head(&head, range, *whole, room)?;
        let share = self.share.clone().try_acquire_many_owned(span.block_bytes(&head).len() as u32).ok()?;
        let blocks = self.node.store.read_resident(job.chunk(head.version, span.index), span.blocks())?;
        self.was_from_memory.set(true);
        let served = Served::Blocks { head: Some(head), blocks, share };
        counts::request(&self.counted(job, 0), Ok(served.found()));
        Some(served)
    }

    pub(super) async fn get(
        &self,
        job: &Job,
        bucket: &BucketInfo,
        range: Range<u64>,
        whole: bool,
        room: usize,
    ) -> Result<Served> {
        let mut previous = None;
        loop {
            let head = self.node.head_for_client(bucket, &job.request.key, job.request.epoch);
            let head = if bucket.policy().has_origin() {
                Box::pin(job.within_deadline(bucket, head)).await
            } else {
                head.await
            };
            let Some(head) = head? else {
                return Ok(Served::Reply(Reply::Miss));
            };
            // Without its chunk, a head is worth a second look only if it was replaced a moment ago.
            let fresh = previous.replace(head.version) != Some(head.version);
            let Some(span) = span_with_head(&head, &range, whole, room).filter(|_| fresh) else {
                return Ok(Served::Reply(Reply::Found { head: Some(head), delivery: Delivery::None }));
            };
            let chunk = job.chunk(head.version, span.index);
            // The origin must send a chunk to its owner alone, and has been asked for the head just now.
            let only_head =
                bucket.policy().has_origin().then_some(Reply::Found { head: Some(head), delivery: Delivery::None });
            let is_elsewhere =
                only_head.is_some() && span.index >= CHUNKS_PER_STRIPE && !self.node.is_first_owner(chunk.partition());
            let served =
                if is_elsewhere { None } else { self.read(job, bucket, Some(head), chunk, span.blocks()).await? };
            if let Some(served) = served.or(only_head.map(Served::Reply)) {
                return Ok(served);
            }
        }
    }

    pub(super) async fn read(
        &self,
        job: &Job,
        bucket: &BucketInfo,
        head: Option<Head>,
        chunk: ChunkId<'_>,
        blocks: Range<u32>,
    ) -> Result<Option<Served>> {
        if blocks.is_empty() || blocks.end > BLOCKS_PER_CHUNK {
            return Err(Error::invalid("the blocks are not within a chunk"));
        }
        let (node, len) = (&self.node, blocks.len() * BLOCK_BYTES);
        if bucket.policy().has_origin() && blocks.start == 0 {
            node.read_ahead(bucket, chunk);
        }
        if !bucket.policy().has_origin() || node.store.has_chunk(chunk) {
            let (found, share) = self.read_stored(job, chunk, &blocks).await?;
            self.was_from_memory.set(found.as_ref().is_some_and(|blocks| blocks.tier == Tier::Memory));
            if found.is_some() || !bucket.policy().has_origin() {
                return Ok(found.map(|blocks| Served::Blocks { head, blocks, share }));
            }
        }
        let miss = async {
            let share = take_share(&self.miss_share, job, len).await?;
            // A client may come here although the chunk's owner is up, which then still has to be the one to fetch it.
            if job.request.epoch != PEER_EPOCH
                && let Err(error) = node.copy_from_peers(bucket, chunk).await
                && error.kind() == Kind::Origin
            {
                return Err(error);
            }
            let found = telemetry::Span::step("origin fetch").run(node.read_through(bucket, chunk, blocks)).await?;
            Ok(found.map(|blocks| Served::Blocks { head, blocks: Blocks { tier: Tier::Origin, ..blocks }, share }))
        };
        Box::pin(job.within_deadline(bucket, miss)).await
    }

    /// A read that a drive holds up gives its share to the session's other requests. It does not wait to get it back,
    /// since those may by then be waiting for its memory.
    async fn read_stored(
        &self,
        job: &Job,
        chunk: ChunkId<'_>,
        blocks: &Range<u32>,
    ) -> Result<(Option<Blocks>, Permit)> {
        let (store, len) = (&self.node.store, blocks.len() * BLOCK_BYTES);
        let mut share = self.take_share(job, len).await?;
        let read = pin!(async {
            match job.target.take() {
                Some(target) => Box::pin(store.read_into(chunk, blocks.clone(), target)).await.1,
                None => store.read(chunk, blocks.clone()).await,
            }
        });
        let (mut read, ticks) = (pin!(telemetry::Span::step("store read").run(read)), Cell::new(0));
        // While memory is short, that may be all that it waits for.
        let is_held_up = |_| ticks.replace(ticks.get() + 1) > 0 && !store.transfer_pool().has_waiters();
        tokio::select! {
            biased;
            found = &mut read => return Ok((found?, share)),
            () = self.clock.until(is_held_up) => drop(share.split(len)),
        }
        Ok((read.await?, share))
    }
}

/// The bytes of a get that may come with its head.
fn span_with_head(head: &Head, range: &Range<u64>, whole: bool, room: usize) -> Option<Span> {
    let fits = |span: &Span| span.block_bytes(head).len() <= room && (!whole || head.size <= range.end);
    Span::only(range.start..range.end.min(head.size)).filter(fits)
}
