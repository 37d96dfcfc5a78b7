//! What is particular to the same-host transport, and to TCP between hosts.

use headrace::{Buffer, CHUNK_BYTES, Client, Kind, Transport};
use headrace_integration_tests::{Content, KIB, MIB, Network, Node, assert_fails, create_bucket};

fn client_over(node: &Node, transport: Transport) -> Client {
    let mut config = node.config();
    config.transport = transport;
    Client::new(config).unwrap()
}

async fn chosen_by_auto(node: &Node) -> Transport {
    client_over(node, Transport::Auto).status().await.unwrap().remove(0).route.unwrap().transport
}

fn mapped_regions(node: &Node) -> usize {
    std::fs::read_to_string(format!("/proc/{}/maps", node.pid())).unwrap().matches("memfd:headrace").count()
}

#[tokio::test]
async fn the_drive_fills_shared_memory_and_leaves_the_rest_of_it_alone() {
    let node = Node::spec().flag("--capacity", "512MiB").start();
    let client = client_over(&node, Transport::Local);
    let bucket = create_bucket(&client, "shared").await;
    // With the memory tier full, chunks go straight from the drive.
    Content::new(0, 64 * MIB).put(&bucket, "filler").await.expect_at(&bucket, "filler").await;
    let mut memory = client.allocate(3 * CHUNK_BYTES).unwrap();
    for len in [100, 4 * KIB, 300 * KIB + 1, MIB, CHUNK_BYTES + 8 * KIB - 1] {
        let key = &len.to_string();
        let content = Content::new(1, len).put(&bucket, key).await;
        for (start, offset, spare) in [(0, 0, 0), (0, 0, 20 * KIB), (1, 0, 0), (4 * KIB, 99, 0), (0, 8 * KIB, 5)] {
            let offset = offset.min(len);
            memory.fill(0xee);
            let mut whole = memory.split_to(start);
            let target = memory.split_to(len - offset + spare);
            let (target, found) = bucket.get_range_into(key, offset as u64, target).await;
            assert_eq!(found, Ok(Some(len - offset)));
            content.check_range(offset..len, &target[..len - offset]);
            let untouched = |bytes: &[u8]| bytes.iter().take(32 * KIB).all(|&byte| byte == 0xee);
            assert!(untouched(&whole) && untouched(&target[len - offset..]) && untouched(&memory));
            [target, memory].into_iter().for_each(|part: Buffer| whole.join(part).unwrap());
            memory = whole;
        }
    }
    assert_eq!(mapped_regions(&node), 1);

    drop(memory);
    let (_kept, found) = bucket.get_into("4096", client.allocate(MIB).unwrap()).await;
    assert_eq!((found, mapped_regions(&node)), (Ok(Some(4 * KIB)), 1), "freed memory must be unmapped");
}

#[tokio::test]
async fn auto_takes_the_local_transport_unless_the_node_has_none() {
    assert_eq!(chosen_by_auto(&Node::spec().switch("--no-rdma").start()).await, Transport::Local);
    let node = Node::spec().switch("--no-rdma").switch("--no-local").start();
    assert_eq!(chosen_by_auto(&node).await, Transport::Tcp);
    create_bucket(&node.client(), "any").await;
    assert_fails(client_over(&node, Transport::Local).bucket("any").get("key").await, Kind::Invalid, &["--no-local"]);
}

/// Here the node starts with zero-copy sends, and goes back to plain ones when the kernel says that it copied.
#[test]
fn another_host_gets_tcp_and_the_right_bytes() {
    Network::isolated(|network| {
        let node = Node::spec().switch("--no-rdma").on(&network.add_host()).start();
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            assert_eq!(chosen_by_auto(&node).await, Transport::Tcp);
            let bucket = create_bucket(&node.client(), "far").await;
            let content = Content::new(1, 9 * MIB + 1).put(&bucket, "key").await;
            for _ in 0..3 {
                content.expect_at(&node.client().bucket("far"), "key").await;
            }
            assert_fails(
                client_over(&node, Transport::Local).bucket("far").get("key").await,
                Kind::Invalid,
                &["another host"],
            );
        });
    });
}
