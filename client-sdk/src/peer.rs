//! What nodes, the `headrace` command and the Python package need from the SDK.
//! It is no part of the SDK's interface.

use std::sync::Arc;

use bytes::Bytes;
use headrace_proto::{
    BLOCKS_PER_CHUNK, ChunkId, Error, Head, Kind, NodeId, Policy, Result, Version, checksum,
    frame::{Operation, PEER_EPOCH, Reply, Request},
    grpc::BucketInfo,
    locator::Locator,
    placement::Map,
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
    leftovers::drive_writer,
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
    /// Makes calls go by the node's own map. The client then watches no other.
    pub fn follow(&self, map: &Arc<Map>) {
        if let Err(error) = self.0.views().set(map.clone(), self.0.shared_handle()) {
            tracing::error!(%error, "cannot reach the nodes of this map");
        }
    }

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

    /// Whether no node has a chunk. An error if that cannot be known now.
    pub async fn is_lost(&self, policy: Policy, chunk: ChunkId<'_>) -> Result<bool> {
        let deadline = self.0.step_deadline();
        let view = self.0.view(deadline).await?;
        let mut locator: Locator = Locator::chunk(&view.map, policy, chunk.partition());
        while let Some(member) = locator.next(&view.map) {
            match probe(&view, view.node(member), chunk, false, deadline).await {
                Ok(true) => return Ok(false),
                Ok(false) => locator.missed(),
                Err(error) => locator.failed(error),
            }
        }
        locator.verdict(&view.map).into_result().map(|()| true)
    }

    /// The heads of `keys`. Unlike a reader's miss in an immutable bucket, a miss here is never a stand-in's word alone.
    pub async fn heads(&self, bucket: &BucketInfo, keys: &[&str]) -> Vec<Result<Option<Head>>> {
        let handle = &self.0.bucket(&bucket.name);
        let mut heads = lookup(handle, &BucketInfo { immutable: false, ..bucket.clone() }, keys).await;
        if !bucket.policy().is_ordered() && heads.contains(&Ok(None)) {
            let anywhere = lookup(handle, bucket, keys).await;
            heads
                .iter_mut()
                .zip(anywhere)
                .filter(|(head, _)| **head == Ok(None))
                .for_each(|(head, found)| *head = found);
        }
        heads
    }

    /// Tells the owners of a chunk what has become of its head. Those that miss it find out by themselves.
    pub async fn tell_owners(&self, chunk: ChunkId<'_>, news: Operation) {
        self.0.tell_owners(chunk, news, self.0.step_deadline()).await;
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
