//! Examining one node.

use headrace_proto::{
    ChunkId, Error, NodeId, Result, Version, checksum,
    grpc::{BucketInfo, Empty, Finding, admin_client::AdminClient},
};

use crate::{Bytes, Client, peer::Peers};

const TEST_BYTES: usize = 1 << 20;

impl Client {
    /// What a node finds about its machine.
    pub async fn diagnose(&self, node: NodeId) -> Result<Vec<Finding>> {
        let ask = |channel| async { AdminClient::new(channel).diagnose(Empty {}).await };
        Ok(self.node(node).await?.ask(self.step_deadline(), ask).await?.findings)
    }

    /// Writes random bytes to one node's drives over this client's transport, reads them back and compares them.
    /// Returns how many. They belong to no object, and take space in `bucket` until it is removed.
    pub async fn test_transfer(&self, node: NodeId, bucket: &BucketInfo) -> Result<usize> {
        let chunk = ChunkId { bucket: bucket.bucket_id(), key: "test", version: Version::random(), index: 0 };
        let mut bytes = vec![0; TEST_BYTES];
        fastrand::fill(&mut bytes);
        let (sums, bytes, peers) = (checksum::sums(chunk, [&bytes[..]]), Bytes::from(bytes), Peers(self.clone()));
        peers.write_chunk(node, chunk, bytes.clone(), sums.into()).await?;
        match peers.read_chunk(node, chunk).await? {
            Some((read, _)) if read == bytes => Ok(TEST_BYTES),
            _ => Err(Error::internal("the bytes that were written did not come back")),
        }
    }
}
