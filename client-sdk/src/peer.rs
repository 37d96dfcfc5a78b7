//! What nodes and the `headrace` command need from the SDK. It is no part of the SDK's interface.

use bytes::Bytes;
use futures::future::join_all;
use headrace_proto::{
    BLOCKS_PER_CHUNK, ChunkId, Error, Head, Kind, NodeId, Result, Version, checksum,
    frame::{Operation, PEER_EPOCH, Reply, Request},
    grpc::BucketInfo,
};

pub use headrace_fabric::{
    HUGE_PAGE_BYTES,
    socket::{tune_before_handshake, tune_tcp},
};

#[cfg(feature = "rdma")]
pub use crate::link::rdma::framed;
use crate::{
    Client,
    bucket::freeze,
    link::Body,
    lookup::lookup,
    read::{Reader, probe},
};
pub use crate::{
    config::{read_text, trimmed},
    control::Channel,
};

/// What a node needs to check its own certificate as its clients will.
pub mod tls {
    pub use crate::{
        renewal::follow,
        tls::{Authorities, provider, read_certificates, server_config, server_name},
    };
}

/// A node's calls to other nodes. Those that read, write or probe a chunk try once; `heads` retries as a lookup does.
#[derive(Clone)]
pub struct Peers(pub Client);

impl Peers {
    /// An authenticated gRPC channel to any address.
    pub fn channel(&self, address: &str) -> Result<Channel> {
        Ok(self.0.shared().channel(&address.parse()?))
    }

    /// A whole chunk and its sums, verified.
    pub async fn read_chunk(&self, node: NodeId, chunk: ChunkId<'_>) -> Result<Option<(Bytes, Bytes)>> {
        let deadline = self.0.step_deadline();
        let view = self.0.view(deadline).await?;
        let node = view.find(node)?;
        let operation = Operation::Read { version: chunk.version, index: chunk.index, blocks: 0..BLOCKS_PER_CHUNK };
        let mut body = Body::Target { buffers: None, may_borrow: false };
        let request = Request { epoch: PEER_EPOCH, ..view.request(chunk.bucket, chunk.key, operation) };
        let answer = node.call(request, &mut body, deadline).await?;
        let (Reply::Found { .. }, Body::Target { buffers, .. }) = (answer.reply, body) else { return Ok(None) };
        let mut bytes = freeze(buffers);
        bytes.truncate(answer.len);
        if !bytes.is_empty() && checksum::verify(chunk, 0, [&bytes[..]], &answer.sums) {
            return Ok(Some((bytes, Bytes::copy_from_slice(&answer.sums))));
        }
        match probe(&view, node, chunk, true, deadline).await? {
            true => Err(Error::new(Kind::Corrupt, format!("a chunk from node {} failed its checksums", node.address))),
            false => Ok(None),
        }
    }

    pub async fn write_chunk(&self, node: NodeId, chunk: ChunkId<'_>, bytes: Bytes, sums: Bytes) -> Result<()> {
        let deadline = self.0.step_deadline();
        let view = self.0.view(deadline).await?;
        let request =
            view.request(chunk.bucket, chunk.key, Operation::Write { version: chunk.version, index: chunk.index });
        view.find(node)?.call(request, &mut Body::Source { bytes: bytes.into(), sums }, deadline).await.map(drop)
    }

    /// Whether every owner of a chunk says that it lacks it, and no node that may have stood in for one has it. An
    /// error if too many do not answer.
    pub async fn is_lost(&self, chunk: ChunkId<'_>) -> Result<bool> {
        let deadline = self.0.step_deadline();
        let view = self.0.view(deadline).await?;
        let stand_ins = view.map.past_stand_ins(chunk.partition()).map(|member| view.node(member));
        // Stand-ins first: repair moves chunks from them to the owners, never the other way.
        let held = join_all(stand_ins.map(|node| probe(&view, node, chunk, false, deadline))).await;
        let owned =
            join_all(view.owners(chunk.partition()).map(|node| probe(&view, node, chunk, false, deadline))).await;
        if held.iter().chain(&owned).any(|found| *found == Ok(true)) {
            return Ok(false);
        }
        let is_in_doubt = view.map.may_hide_chunk(held.iter().filter(|found| found.is_err()).count());
        held.into_iter().filter(|_| is_in_doubt).chain(owned).try_fold(true, |lost, found| found.map(|_| lost))
    }

    /// The heads of `keys`. Unlike a reader's miss in an immutable bucket, a miss here is never a stand-in's word alone.
    pub async fn heads(&self, bucket: &BucketInfo, keys: &[&str]) -> Vec<Result<Option<Head>>> {
        let handle = &self.0.bucket(&bucket.name);
        let mut heads = lookup(handle, &BucketInfo { immutable: false, ..bucket.clone() }, keys).await;
        if bucket.immutable && heads.contains(&Ok(None)) {
            let anywhere = lookup(handle, bucket, keys).await;
            heads
                .iter_mut()
                .zip(anywhere)
                .filter(|(head, _)| **head == Ok(None))
                .for_each(|(head, found)| *head = found);
        }
        heads
    }

    /// Tells the owners of a chunk that its version has been replaced. Those that miss it find out by themselves.
    pub async fn retire(&self, chunk: ChunkId<'_>) {
        let deadline = self.0.step_deadline();
        let Ok(view) = self.0.view(deadline).await else { return };
        let request =
            &view.request(chunk.bucket, chunk.key, Operation::Retire { version: chunk.version, index: chunk.index });
        join_all(
            view.owners(chunk.partition())
                .map(async |node| node.call(request.clone(), &mut Body::None, deadline).await),
        )
        .await;
    }

    /// Frees every copy of a version that its origin has replaced. A node that is away keeps its own.
    pub async fn evict_version(&self, bucket: &BucketInfo, key: &str, version: Version) {
        let _ = self.0.bucket(&bucket.name).release_version(bucket, key, version, true).await;
    }

    /// Tells the holders of a chunk's head that the chunk may be lost. Returns false if it should be said again later.
    pub async fn report_lost(&self, bucket: &BucketInfo, chunk: ChunkId<'_>) -> bool {
        Reader { bucket: &self.0.bucket(&bucket.name), info: bucket, key: chunk.key }.report_lost(chunk).await
    }
}
