//! What a session's queue pair can do to the node's memory, tried with bare verbs.

use headrace::{
    Bucket, Buffer, Right, Transport,
    peer::framed::{Framed, decode_endpoint, encode_endpoint, from_wire},
};
use headrace_fabric::verbs::{Nic, Options, PeerAccess, QueuePair, Remote};
use headrace_integration_tests::{Content, MIB, Node, TOKEN, assert_fails, create_bucket, eventually};
use headrace_proto::{
    BLOCK_BYTES, Kind, PROTOCOL_VERSION, Result,
    frame::{self, Delivery, Frame, Operation, Payload, Reply, Request},
    grpc::{ConnectRdmaRequest, RdmaLink, cache_client::CacheClient},
};
use tonic::Streaming;

use crate::{NIC_ADDRESS, client_over, start_node};

/// A client that posts its own work requests.
struct Bare {
    framed: Framed,
    may_pull: bool,
    _lifeline: Streaming<RdmaLink>,
}

impl Bare {
    async fn connect(node: &Node, token: &str) -> Result<Self> {
        let nic = Nic::open_all(&Options::default(), PeerAccess::ReadWrite).unwrap().remove(0);
        let mut queue_pair = QueuePair::new(&nic, NIC_ADDRESS.parse().unwrap(), PeerAccess::ReadWrite).unwrap();
        let own = queue_pair.endpoint();
        let (gid, endpoint) = (own.gid.to_string(), encode_endpoint(&own));
        let mut request = tonic::Request::new(ConnectRdmaRequest { protocol_version: PROTOCOL_VERSION, gid, endpoint });
        request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
        let mut lifeline = CacheClient::new(node.channel()).connect_rdma(request).await?.into_inner();
        let accepted = lifeline.message().await?.unwrap();
        queue_pair.connect(&decode_endpoint(&accepted.endpoint)?).unwrap();
        Ok(Self { framed: Framed::new(queue_pair), may_pull: accepted.may_pull, _lifeline: lifeline })
    }

    fn memory(&self, len: usize) -> Buffer {
        let buffer = Buffer::from(vec![0; len]);
        self.framed.queue_pair.nic().register(buffer.region()).unwrap();
        buffer
    }

    async fn until<T>(&mut self, mut probe: impl FnMut(&mut Framed) -> Option<T>) -> Result<T> {
        let mut outcome = None;
        eventually("the queue pair has an outcome", async || {
            outcome = self.framed.flush(false).map(|_| probe(&mut self.framed)).transpose();
            outcome.is_some()
        })
        .await;
        outcome.unwrap()
    }

    async fn exchange(&mut self, frame: Frame) -> Result<Frame> {
        self.framed.push(&frame, &[]);
        self.until(|framed| framed.receive().unwrap().map(|received| received.frame)).await
    }

    /// Asks for the first chunk of `key`, and is willing to pull it.
    async fn ask(&mut self, bucket: &Bucket, key: &str) -> Delivery {
        let (target, version) = (self.memory(MIB), bucket.stat(key).await.unwrap().unwrap().version);
        let piece = headrace::peer::framed::to_wire(self.framed.queue_pair.nic().remote(&target).unwrap());
        let request = Request {
            epoch: 0,
            timeout_ms: u32::MAX,
            trace: None,
            bucket: bucket.info().await.unwrap().bucket_id(),
            key: key.into(),
            operation: Operation::Read { version, index: 0, blocks: 0..(MIB / BLOCK_BYTES) as u32 },
            payload: Payload::Remote { pieces: [piece].into(), may_pull: true },
        };
        self.framed.push(&Frame::Request { id: 0, request }, &[]);
        let delivery = |frame| match frame {
            Frame::Reply { result: Ok(Reply::Found { delivery, .. }), .. } => Some(delivery),
            Frame::Alive => None,
            other => panic!("the node sent {other:?}"),
        };
        self.until(|framed| delivery(framed.receive().unwrap()?.frame)).await.unwrap()
    }

    async fn read(&mut self, source: Remote) -> Result<Buffer> {
        let target = self.memory(source.len as usize);
        self.framed.queue_pair.read(0, target.into(), [source]).unwrap();
        self.until(|framed| framed.queue_pair.finished_read()?.1.into_buffers().next()).await
    }
}

/// Reads an object of 1 MiB until it is in the memory tier, and returns where.
pub async fn resident_chunk(node: &Node, bucket: &Bucket, key: &str) -> Remote {
    let mut admin = Bare::connect(node, TOKEN).await.unwrap();
    for _ in 0..10 {
        if let Delivery::Resident(remote) = admin.ask(bucket, key).await {
            return from_wire(&remote);
        }
    }
    panic!("the chunk never entered the memory tier");
}

#[tokio::test]
async fn only_readers_of_every_bucket_can_read_the_arena_and_nobody_can_write_it() {
    let node = start_node();
    let client = client_over(&node, Transport::Rdma);
    let bucket = create_bucket(&client, "own").await;
    let content = Content::new(1, MIB).put(&bucket, "key").await;
    let slot = resident_chunk(&node, &bucket, "key").await;
    let refused = &["refused access"];

    let everywhere = client.create_token("everywhere", &[("*", Right::Read)]).await.unwrap();
    let mut reader = Bare::connect(&node, &everywhere).await.unwrap();
    assert!(reader.may_pull);
    content.check(&reader.read(slot).await.unwrap());

    // Even with the true key and address, and although the bytes there are its own bucket's.
    let limited = client.create_token("limited", &[("own", Right::Admin)]).await.unwrap();
    let mut tenant = Bare::connect(&node, &limited).await.unwrap();
    assert!(!tenant.may_pull);
    assert_eq!(tenant.ask(&bucket, "key").await, Delivery::Pushed(MIB as u32));
    assert_fails(tenant.read(slot).await, Kind::Unavailable, refused);

    for token in [TOKEN, &everywhere, &limited] {
        let mut writer = Bare::connect(&node, token).await.unwrap();
        let zeros = writer.memory(MIB).freeze();
        writer.framed.queue_pair.write(zeros, [slot]).unwrap();
        assert_fails(writer.exchange(Frame::Alive).await, Kind::Unavailable, refused);
    }
    content.check(&reader.read(slot).await.unwrap());

    client.revoke_token("everywhere").await.unwrap();
    eventually("the revoked session has lost the arena", async || reader.read(slot).await.is_err()).await;
    assert_fails(Bare::connect(&node, &everywhere).await, Kind::Unauthenticated, &["revoked"]);
    content.expect_at(&bucket, "key").await;
}

#[tokio::test]
async fn a_malformed_frame_ends_only_its_own_link() {
    let node = start_node();
    let bucket = create_bucket(&client_over(&node, Transport::Rdma), "steady").await;
    let content = Content::new(2, 100).put(&bucket, "key").await;

    let mut with_payload = Vec::new();
    frame::encode(&mut with_payload, &Frame::Alive, &[], 10);
    for bytes in [&b"GET / HTTP/1.1\r\n\r\n"[..], &with_payload] {
        let mut bare = Bare::connect(&node, TOKEN).await.unwrap();
        assert_eq!(bare.exchange(Frame::Alive).await, Ok(Frame::Alive));
        assert_eq!(node.status().await.connections, 2);
        bare.framed.queue_pair.send(bytes);
        bare.framed.flush(false).unwrap();
        eventually("the node has ended the link", async || node.status().await.connections == 1).await;
    }
    content.expect_at(&bucket, "key").await;
}

mod long {
    use super::*;

    #[tokio::test]
    async fn a_thousand_links_that_stall_shut_nobody_out() {
        headrace_integration_tests::allow_many_files();
        let node = start_node();
        let bucket = create_bucket(&client_over(&node, Transport::Rdma), "steady").await;
        let content = Content::new(3, MIB).put(&bucket, "key").await;
        let files_before = node.open_files();
        let mut stalled = Vec::new();
        for _ in 0..1000 {
            let mut bare = Bare::connect(&node, TOKEN).await.unwrap();
            // The node answers each of these, and nobody reads the answers.
            (0..100).for_each(|_| bare.framed.push(&Frame::Alive, &[]));
            bare.framed.flush(false).unwrap();
            stalled.push(bare);
        }
        assert_eq!(node.status().await.connections, 1001);
        content.expect_at(&client_over(&node, Transport::Rdma).bucket("steady"), "key").await;
        node.expect_memory_within_bound_plus(1000 * (64 + 320) * 1024);

        drop(stalled);
        eventually("their links are closed", async || node.open_files() <= files_before).await;
    }
}
