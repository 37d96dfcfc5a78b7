//! Names a call's memory to the node: the caller's own where all of it is registered, or else a copy in the bounce pool.

use std::sync::Arc;

use headrace_fabric::{Buffer, Scatter, verbs::Nic};
use headrace_proto::{
    BLOCK_BYTES, CHUNK_BYTES, Error, Kind, Result,
    frame::{MAX_PIECES, Operation, Payload, Remote, Request},
};
use smallvec::SmallVec;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout_at},
};

use super::{adapters::Opened, framed::to_wire};
use crate::{
    buffers::FreshMemory,
    link::{Answer, Body, Link},
};

/// How much of the bounce pool the calls to one node may hold, so that a stalled node leaves some for the others.
pub(super) const BOUNCE_BYTES_PER_NODE: usize = 16 << 20;
/// The room offered to a get that brings no buffer. A larger object takes a second round trip.
const UNKNOWN_SIZE_BYTES: usize = 128 << 10;

pub(in crate::link) struct Staging {
    pub(super) nic: Arc<Nic>,
    pub(super) opened: Arc<Opened>,
    pub(super) bounce_share: Arc<Semaphore>,
    pub(super) fresh: FreshMemory,
    /// Whether the node lets this link read its memory tier.
    pub(super) may_pull: bool,
}

impl Staging {
    /// Names the memory of `body` in `request`, if the NIC can reach all of it. Otherwise returns how much must bounce.
    pub fn name_in_place(&self, request: &mut Request, body: &mut Body) -> Result<Option<usize>> {
        let (len, pieces) = match body {
            Body::None => (0, Some(SmallVec::new())),
            Body::Source { bytes, .. } => (bytes.len(), self.pieces(bytes.slices())),
            Body::Target { buffers, .. } => {
                let most = most_delivered(&request.operation);
                if buffers.is_none() && matches!(request.operation, Operation::Read { .. }) {
                    *buffers = Some(self.fresh.take(most)?.into());
                }
                match buffers {
                    Some(buffers) => (most.min(buffers.len()), self.target_pieces(buffers, most)),
                    None => (most.min(UNKNOWN_SIZE_BYTES), (most == 0).then(SmallVec::new)),
                }
            }
        };
        let Some(pieces) = pieces else { return Ok(Some(len)) };
        request.payload = self.payload(pieces, body);
        Ok(None)
    }

    /// The name of a get's whole target, if the NIC can reach all of it.
    pub fn name_target(&self, target: &Scatter) -> Option<Payload> {
        Some(Payload::Remote { pieces: self.target_pieces(target, target.len())?, may_pull: self.may_pull })
    }

    /// The caller's memory stays here, so this may end at any moment: the driver keeps the copy for as long as needed.
    pub async fn call_bounced(
        &self,
        link: &Link,
        request: Request,
        body: &mut Body,
        len: usize,
        deadline: Instant,
    ) -> Result<Answer> {
        let bounced = timeout_at(deadline, self.bounce(link, request, body, len, deadline)).await;
        bounced.unwrap_or_else(|_| Err(Error::new(Kind::TimedOut, "the deadline passed")))
    }

    async fn bounce(
        &self,
        link: &Link,
        mut request: Request,
        body: &mut Body,
        len: usize,
        deadline: Instant,
    ) -> Result<Answer> {
        let _share = self.bounce_share.acquire_many(len as u32).await;
        let mut copy = Scatter::from(self.opened.bounce.lease(len).await);
        let pieces = self.pieces(copy.slices(len)).expect("the bounce pool is registered with every NIC");
        request.payload = self.payload(pieces, body);
        let mut stand_in = match body {
            Body::Source { bytes, sums } => {
                bytes.slices().fold(0, |offset, slice| {
                    copy.write(offset, slice);
                    offset + slice.len()
                });
                Body::Source { bytes: copy.into(), sums: sums.clone() }
            }
            _ => Body::Target { buffers: Some(copy), may_borrow: false },
        };
        let answer = link.send(request, &mut stand_in, deadline).await?;
        if let (Body::Target { buffers, .. }, Body::Target { buffers: Some(copy), .. }) = (body, stand_in)
            && let Some(delivered) = copy.slices(answer.len).find(|slice| !slice.is_empty())
        {
            match buffers {
                Some(buffers) => buffers,
                None => buffers.insert(self.fresh.take(answer.len)?.into()),
            }
            .write(0, delivered);
        }
        Ok(answer)
    }

    fn payload(&self, pieces: SmallVec<Remote, 1>, body: &Body) -> Payload {
        Payload::Remote { pieces, may_pull: self.may_pull && matches!(body, Body::Target { may_borrow: true, .. }) }
    }

    /// Memory that is meant to be registered may not be yet: it can come from another client, or from before a fork.
    fn target_pieces(&self, buffers: &Scatter, len: usize) -> Option<SmallVec<Remote, 1>> {
        self.pieces(buffers.slices(len)).or_else(|| {
            let mut regions = buffers.buffers().map(Buffer::region).filter(|region| region.is_registered()).peekable();
            regions.peek()?;
            regions.for_each(|region| self.opened.register(&self.nic, region));
            self.pieces(buffers.slices(len))
        })
    }

    fn pieces<'a>(&self, slices: impl Iterator<Item = &'a [u8]>) -> Option<SmallVec<Remote, 1>> {
        let named = slices.filter(|slice| !slice.is_empty()).map(|slice| self.nic.remote(slice).map(to_wire));
        named.take(MAX_PIECES + 1).collect::<Option<SmallVec<_, _>>>().filter(|pieces| pieces.len() <= MAX_PIECES)
    }
}

/// The most payload that the reply can bring.
fn most_delivered(operation: &Operation) -> usize {
    let block = BLOCK_BYTES as u64;
    let blocks = match operation {
        Operation::Get { range, .. } if !range.is_empty() => range.end.div_ceil(block) - range.start / block,
        Operation::Read { blocks, .. } => blocks.len() as u64,
        _ => 0,
    };
    blocks.saturating_mul(block).min(CHUNK_BYTES as u64) as usize
}
