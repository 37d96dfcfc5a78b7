//! Clients that break the data plane's protocol, or stall in it.

use std::ops::Range;

use headrace::{BLOCK_BYTES, CHUNK_BYTES, Error, Kind, MAX_KEY_BYTES, Version};
use headrace_integration_tests::{Content, MIB, Node, PATIENCE, allow_many_files, assert_fails, eventually, seeded};
use headrace_proto::{
    BucketId, PROTOCOL_VERSION, Ticket, checksum,
    connection::WINDOW,
    frame::{self, Decoder, Frame, Operation, Payload, Remote, Reply, Request},
    grpc::{OpenSessionRequest, cache_client::CacheClient},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
    time::timeout,
};
use tonic::transport::Channel;

use crate::{expect_stock, stock};

#[tokio::test]
async fn a_malformed_stream_is_told_why_and_closed() {
    let node = Node::start();
    let (raw, mut random) = (Raw::new(&node).await, seeded());
    let get = raw.request(0, "kept", Operation::Get { range: 0..1, whole: false }, 0);
    let mut noise = vec![0; 1000];
    random.fill(&mut noise);
    let broken = [
        b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n".to_vec(),
        noise,
        vec![0xff; 8],
        [&3u64.to_le_bytes()[..], &[0xff; 3]].concat(),
        encode(&Frame::Reply { id: 0, result: Ok(Reply::Miss) }, 0),
    ];
    for bytes in broken {
        for opening in [Vec::new(), raw.hello().await] {
            assert_fails(
                raw.exchange(&[opening, bytes.clone()].concat()).await,
                Kind::Invalid,
                &["malformed", "gRPC port"],
            );
        }
    }
    assert_fails(raw.exchange(&get).await, Kind::Invalid, &["malformed"]);

    let hello = raw.hello().await;
    let opened = [&hello[..], &get].concat();
    assert!(matches!(raw.exchange(&opened).await, Ok(Reply::Found { .. })));
    let invented = encode(&Frame::Hello { version: PROTOCOL_VERSION, ticket: Ticket::random() }, 0);
    for used_or_invented in [opened, [invented, get].concat()] {
        assert!(raw.exchange(&used_or_invented).await.unwrap_err().message().contains("ticket"));
    }
    let newer = encode(&Frame::Hello { version: PROTOCOL_VERSION + 1, ticket: raw.ticket().await }, 0);
    assert_fails(raw.exchange(&newer).await, Kind::Invalid, &["version"]);
    expect_stock(&node).await;
}

#[tokio::test]
async fn impossible_requests_are_refused() {
    let node = Node::start();
    let raw = Raw::new(&node).await;
    let version = node.client().bucket("stock").stat("kept").await.unwrap().unwrap().version;
    let put = |size| Operation::Put { version: Version::random(), size, checksum: 0, ttl_ms: None, if_absent: false };
    let write = |index| Operation::Write { version: Version::random(), index };
    let read = |blocks| Operation::Read { version, index: 0, blocks };
    let remote = Payload::Remote { pieces: [Remote { region: 1, offset: 0, len: 100 }].into(), may_pull: true };
    let with_payload = |operation, len| [raw.request(0, "kept", operation, len), vec![0; len]].concat();
    let mut without_sums = Vec::new();
    frame::encode(&mut without_sums, &raw.frame(0, "kept", put(100), Payload::Inline), &[], 100);
    let requests = [
        ("an empty key", raw.request(0, "", put(0), 0)),
        ("a long key", raw.request(0, &"k".repeat(MAX_KEY_BYTES + 1), put(0), 0)),
        ("an object over 1 TiB", with_payload(put(u64::MAX), 0)),
        ("more payload than the size", with_payload(put(10), 100)),
        ("less payload than the size", with_payload(put(1000), 100)),
        ("payload without sums", [without_sums, vec![0; 100]].concat()),
        ("an empty chunk", with_payload(write(0), 0)),
        ("a chunk past 1 TiB", with_payload(write(u32::MAX), 100)),
        ("a delete with payload", with_payload(Operation::Delete, 100)),
        ("blocks in reverse", with_payload(read(Range { start: 5, end: 2 }), 0)),
        ("blocks past any chunk", with_payload(read(u32::MAX - 1..u32::MAX), 0)),
        ("remote memory over TCP", encode(&raw.frame(0, "kept", put(100), remote), 0)),
    ];
    for (what, request) in requests {
        let result = raw.exchange(&[raw.hello().await, request].concat()).await;
        assert!(
            result.as_ref().is_err_and(|error| matches!(error.kind(), Kind::Invalid | Kind::OutOfRange)),
            "{what}: {result:?}"
        );
    }
    // These may be clipped or refused.
    for range in [Range { start: 9, end: 5 }, u64::MAX - 1..u64::MAX, 1..u64::MAX] {
        let request = raw.request(0, "kept", Operation::Get { range, whole: false }, 0);
        let result = raw.exchange(&[raw.hello().await, request].concat()).await;
        assert!(matches!(result.map_err(|error| error.kind()), Ok(Reply::Found { .. }) | Err(Kind::Invalid)));
    }
    expect_stock(&node).await;
}

#[tokio::test]
async fn a_thousand_stalled_clients_shut_nobody_out() {
    allow_many_files();
    let node = Node::start();
    let raw = Raw::new(&node).await;
    let bucket = node.client().bucket("stock");
    let large = Content::new(1, CHUNK_BYTES).put(&bucket, "large").await;
    let files_before = node.open_files();

    let get = |id| raw.request(id, "large", Operation::Get { range: BLOCK_BYTES as u64..u64::MAX, whole: false }, 0);
    let write = raw.request(0, "half", Operation::Write { version: Version::random(), index: 0 }, CHUNK_BYTES);
    let mut stalled = Vec::new();
    for number in 0..1000 {
        // The last two kinds take memory. To reset them all, one poolful after another, would outlast any deadline.
        let bytes = match number % 10 {
            0..2 => Vec::new(),
            2..4 => raw.hello().await,
            4..6 => [raw.hello().await, get(0)[..20].into()].concat(),
            6 => [raw.hello().await, (0..WINDOW as u32).flat_map(get).collect()].concat(),
            _ => [raw.hello().await, write.clone(), vec![0; 1000]].concat(),
        };
        stalled.push(raw.send(&bytes).await);
    }

    expect_stock(&node).await;
    large.expect_at(&bucket, "large").await;
    Content::new(2, MIB).put(&bucket, "new").await.expect_at(&bucket, "new").await;
    node.expect_memory_within_bound(5);

    drop(stalled);
    eventually("their sockets are closed", async || node.open_files() < files_before + 20).await;
}

/// Its reply fits the node's socket, so the node has nothing left to wait for.
#[tokio::test]
async fn a_client_that_never_takes_its_last_reply_is_reset() {
    let node = Node::start();
    let raw = Raw::new(&node).await;
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    let mut stream = socket.connect(node.address(1).parse().unwrap()).await.unwrap();
    let get = raw.request(0, "kept", Operation::Get { range: 0..u64::MAX, whole: false }, 0);
    stream.write_all(&[raw.hello().await, get].concat()).await.unwrap();
    stream.readable().await.unwrap();
    let files = node.open_files();
    eventually("its socket is closed", async || node.open_files() < files).await;
}

/// Speaks to the data port of a node without the SDK.
pub struct Raw<'a> {
    node: &'a Node,
    channel: Channel,
    bucket: BucketId,
    /// In place of the node's own.
    token: Option<String>,
}

impl<'a> Raw<'a> {
    pub async fn new(node: &'a Node) -> Self {
        Self { node, channel: node.channel(), bucket: stock(node).await.info().await.unwrap().bucket_id(), token: None }
    }

    pub fn with_token(self, token: String) -> Self {
        Self { token: Some(token), ..self }
    }

    async fn ticket(&self) -> Ticket {
        let mut request =
            self.node.request(OpenSessionRequest { protocol_version: PROTOCOL_VERSION, rdma_failed: false });
        if let Some(token) = &self.token {
            request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
        }
        CacheClient::new(self.channel.clone()).open_session(request).await.unwrap().get_ref().ticket.parse().unwrap()
    }

    pub async fn hello(&self) -> Vec<u8> {
        encode(&Frame::Hello { version: PROTOCOL_VERSION, ticket: self.ticket().await }, 0)
    }

    pub fn frame(&self, id: u32, key: &str, operation: Operation, payload: Payload) -> Frame {
        let (bucket, key) = (self.bucket, key.into());
        Frame::Request {
            id,
            request: Request { epoch: 1, timeout_ms: u32::MAX, trace: None, bucket, key, operation, payload },
        }
    }

    /// A request that announces `payload_len` bytes.
    pub fn request(&self, id: u32, key: &str, operation: Operation, payload_len: usize) -> Vec<u8> {
        encode(&self.frame(id, key, operation, Payload::Inline), payload_len)
    }

    pub async fn send(&self, bytes: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect(self.node.address(1)).await.unwrap();
        stream.write_all(bytes).await.unwrap();
        stream
    }

    /// Sends bytes on a new connection. Returns the first reply, or the goodbye once the node has closed it.
    pub async fn exchange(&self, bytes: &[u8]) -> Result<Reply, Error> {
        let (mut stream, mut decoder, mut space) = (self.send(bytes).await, Decoder::default(), [0; 4096]);
        let mut goodbye = None;
        loop {
            let len = timeout(PATIENCE, stream.read(&mut space)).await.expect("the node answers").unwrap_or(0);
            if len == 0 {
                return Err(goodbye.expect("the node closed the connection without saying why"));
            }
            let mut input = &space[..len];
            while let Some(received) = decoder.next(&mut input).unwrap() {
                match received.frame {
                    Frame::Reply { result, .. } => return result,
                    Frame::Goodbye(error) => goodbye = Some(error),
                    other => assert_eq!(other, Frame::Alive),
                }
            }
        }
    }
}

pub fn encode(frame: &Frame, payload_len: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame::encode(&mut bytes, frame, &vec![0; checksum::sums_len(payload_len)], payload_len);
    bytes
}
