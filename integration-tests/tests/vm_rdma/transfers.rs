//! Which work requests carry the bytes, as counted by both sides and by the NIC.

use futures::future::join_all;
use headrace::{Bucket, BucketInfo, Buffer, Client, NicStatus, PutOptions, Right, Transport};
use headrace_integration_tests::{
    Content, KIB, MIB, Node, assert_mentions, create_bucket, create_bucket_with, eventually, runtime,
};

use crate::{Afterwards, DRIVES, client_over, route, shell, spec_on, start_node};

/// The most payload in a RoCE packet.
const PACKET_BYTES: usize = 4096;

/// Payload in completed work requests.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Moved {
    node_wrote: usize,
    node_read: usize,
    client_wrote: usize,
    client_read: usize,
}

struct Meter<'a> {
    node: &'a Node,
    client: &'a Client,
    moved: Moved,
    packets: usize,
}

impl<'a> Meter<'a> {
    fn new(node: &'a Node, client: &'a Client) -> Self {
        Self { node, client, moved: Moved::default(), packets: nic_packets("rxe0") }
    }

    /// Checks that exactly `more` has moved since the last check, and that the NIC has seen packets enough for it.
    async fn expect(&mut self, more: Moved) {
        self.moved.node_wrote += more.node_wrote;
        self.moved.node_read += more.node_read;
        self.moved.client_read += more.client_read;
        // A client can have its reply before the node has seen the completion.
        eventually("the node has counted", async || self.read().await.node_wrote >= self.moved.node_wrote).await;
        assert_eq!(self.read().await, self.moved);

        let packets = nic_packets("rxe0") - std::mem::replace(&mut self.packets, nic_packets("rxe0"));
        let needed = (more.node_wrote + more.node_read + more.client_read) / PACKET_BYTES;
        assert!(packets >= needed, "the NIC received {packets} packets for {more:?}");
    }

    async fn read(&self) -> Moved {
        let (node, client) = (self.node.status().await.nics, self.client.nics());
        let sum = |nics: &[NicStatus], count: fn(&NicStatus) -> u64| nics.iter().map(count).sum::<u64>() as usize;
        Moved {
            node_wrote: sum(&node, |nic| nic.written_bytes),
            node_read: sum(&node, |nic| nic.read_bytes),
            client_wrote: sum(&client, |nic| nic.written_bytes),
            client_read: sum(&client, |nic| nic.read_bytes),
        }
    }
}

pub fn nic_packets(device: &str) -> usize {
    let counter = std::fs::read_to_string(format!("/sys/class/infiniband/{device}/ports/1/hw_counters/rcvd_pkts"));
    counter.unwrap().trim().parse().unwrap()
}

/// A gRPC `Lookup`, and then a read of the version that it found.
async fn look_up_and_read(bucket: &Bucket, content: Content) {
    let object = bucket.open("key").await.unwrap().unwrap();
    let (buffer, read) = object.read_into(0, bucket.client().allocate(content.len).unwrap()).await;
    content.check(&buffer[..read.unwrap()]);
}

#[tokio::test]
async fn a_put_is_a_node_read_and_a_get_is_a_node_write() {
    let node = start_node();
    let admin = node.client();
    create_bucket(&admin, "pushed").await;
    // This token cannot read the memory tier by itself.
    let mut config = client_over(&node, Transport::Rdma).config().clone();
    config.token = Some(admin.create_token("tenant", &[("pushed", Right::Write)]).await.unwrap());
    let client = Client::new(config).unwrap();
    let (bucket, content) = (client.bucket("pushed"), Content::new(1, MIB));
    let mut meter = Meter::new(&node, &client);

    let mut buffer = client.allocate(MIB).unwrap();
    buffer.copy_from_slice(&content.bytes());
    bucket.put_from("key", buffer, PutOptions::default()).await.1.unwrap();
    meter.expect(Moved { node_read: MIB, ..Moved::default() }).await;

    for _ in 0..3 {
        look_up_and_read(&bucket, content).await;
        meter.expect(Moved { node_wrote: MIB, ..Moved::default() }).await;
    }
    let nic = &node.status().await.nics[0];
    assert_eq!((nic.reads, nic.writes), (1, 3));
    assert!(nic.sent_bytes < 16 * KIB as u64, "payload went through frames: {nic:?}");
}

#[tokio::test]
async fn a_get_from_the_memory_tier_is_a_client_read() {
    let node = start_node();
    let over_tcp = create_bucket(&node.client(), "pulled").await;
    let content = Content::new(1, MIB).put(&over_tcp, "key").await;
    eventually("the chunk is in the memory tier", async || {
        content.expect_at(&over_tcp, "key").await;
        node.status().await.memory_hits > 0
    })
    .await;

    let client = client_over(&node, Transport::Rdma);
    let mut meter = Meter::new(&node, &client);
    look_up_and_read(&client.bucket("pulled"), content).await;
    meter.expect(Moved { client_read: MIB, ..Moved::default() }).await;
    assert_eq!(client.nics()[0].reads, 1);
}

#[tokio::test]
async fn a_pull_that_fails_its_checksum_falls_back_to_the_node() {
    let node = start_node();
    let client = client_over(&node, Transport::Rdma);
    let bucket = create_bucket(&client, "reused").await;
    let content = Content::new(2, MIB).put(&bucket, "key").await;
    eventually("the chunk is pulled", async || {
        content.expect_at(&bucket, "key").await;
        client.nics()[0].reads > 0
    })
    .await;

    // A slot that is reused between the node's answer and the READ holds other bytes, as this one now does.
    let slot = crate::access::resident_chunk(&node, &bucket, "key").await;
    let memory = std::fs::OpenOptions::new().write(true).open(format!("/proc/{}/mem", node.pid())).unwrap();
    let overwrite = |bytes: &[u8]| std::os::unix::fs::FileExt::write_all_at(&memory, bytes, slot.address).unwrap();
    overwrite(&Content::new(3, MIB).bytes());

    let (pulls, pushes) = (client.nics()[0].reads, node.status().await.nics[0].writes);
    let found = bucket.get("key").await.unwrap();
    content.check(&found.expect("the copy on the drive is good"));
    assert!(client.nics()[0].reads > pulls);
    eventually("the node has pushed it", async || node.status().await.nics[0].writes > pushes).await;
}

#[tokio::test]
async fn more_unregistered_memory_than_the_bounce_pool_holds_moves_at_once() {
    let node = start_node();
    let bucket = &create_bucket(&client_over(&node, Transport::Rdma), "bounced").await;
    let content = Content::new(4, 100 * KIB).put(bucket, "key").await;
    let gets = (0..340).map(|_| bucket.get_into("key", Buffer::from(vec![0; content.len])));
    for (buffer, found) in join_all(gets).await {
        content.check(&buffer[..found.unwrap().unwrap()]);
    }
}

#[tokio::test]
async fn a_chunk_fresh_from_an_origin_is_a_node_write() {
    let (folder, content) = (tempfile::tempdir().unwrap(), Content::new(6, 100 * KIB));
    std::fs::write(folder.path().join("key"), content.bytes()).unwrap();
    let node = spec_on(&DRIVES).flag("--origin-root", folder.path().display()).start();
    let client = client_over(&node, Transport::Rdma);
    let origin = Some(format!("file://{}", folder.path().display()));
    let bucket = create_bucket_with(&client, BucketInfo { name: "files".into(), origin, ..Default::default() }).await;
    let mut meter = Meter::new(&node, &client);
    content.expect_at(&bucket, "key").await;
    meter.expect(Moved { node_wrote: content.len, ..Moved::default() }).await;
}

#[test]
fn a_busy_client_uses_every_nic_and_a_device_list_narrows_them() {
    shell(
        "ip link add eth1 mtu 9000 up type dummy; ip address add 198.51.100.1/24 dev eth1
         rdma link add rxe1 type rxe netdev eth1",
    );
    let _remove = Afterwards("rdma link delete rxe1; ip link delete eth1");
    // Soft-RoCE cannot be removed while it is open, so the clients' runtime must end first.
    runtime().block_on(use_two_nics());
}

async fn use_two_nics() {
    let node = start_node();
    let client = client_over(&node, Transport::Auto);
    let bucket = create_bucket(&client, "rails").await;
    let content = Content::new(5, 200 * KIB).put(&bucket, "key").await;
    eventually("both NICs have carried gets", async || {
        join_all((0..16).map(|_| content.expect_at(&bucket, "key"))).await;
        node.status().await.nics.iter().filter(|nic| nic.writes > 0).count() == 2
    })
    .await;
    assert!(nic_packets("rxe1") >= content.len / PACKET_BYTES);

    let mut config = client.config().clone();
    config.rdma_devices = " rxe1 ".into();
    let narrowed = Client::new(config).unwrap();
    content.expect_at(&narrowed.bucket("rails"), "key").await;
    assert_mentions(route(&narrowed).await.unwrap().reason, &["rxe1:1 (198.51.100.1) to 198.51.100.1"]);
}
