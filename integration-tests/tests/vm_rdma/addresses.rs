//! GID tables as real hosts have them. Soft-RoCE has no RoCE v1 entries, so those are in `fabric`'s unit tests.

use headrace::{Client, Kind, Transport};
use headrace_integration_tests::{Content, KIB, assert_fails, assert_mentions, create_bucket, eventually, wait_until};

use crate::{Afterwards, DRIVES, client_over, route, shell, spec_on};

const RESTORE: Afterwards = Afterwards("ip address flush dev eth0 scope global; ip address add 192.0.2.1/24 dev eth0");

/// Changes addresses, and waits until the kernel has made the global entries of the GID table `expected`.
fn readdress(script: &str, expected: &[(usize, &str)]) {
    shell(script);
    let entry = |index| {
        let text = std::fs::read_to_string(format!("/sys/class/infiniband/rxe0/ports/1/gids/{index}")).ok()?;
        let gid = text.trim().parse::<std::net::Ipv6Addr>().ok()?;
        (!gid.is_unspecified() && !gid.is_unicast_link_local()).then(|| (index, gid.to_canonical().to_string()))
    };
    let expected: Vec<_> = expected.iter().map(|&(index, address)| (index, address.to_owned())).collect();
    wait_until("the GID table follows", || (0..8).filter_map(entry).eq(expected.clone()).then_some(()));
}

async fn expect_path(client: &Client, content: Content, address: &str) {
    content.expect_at(&client.bucket("addresses"), "key").await;
    assert_mentions(route(client).await.unwrap().reason, &[&format!("rxe0:1 ({address}) to {address}")]);
}

#[tokio::test]
async fn a_gid_table_with_gaps_works_and_a_link_follows_its_address_to_another_index() {
    let _restore = RESTORE;
    let (other, own) = ("203.0.113.1", "198.51.100.1");
    readdress(
        "ip address add 203.0.113.1/24 dev eth0; ip address add 198.51.100.1/24 dev eth0",
        &[(1, "192.0.2.1"), (2, other), (3, own)],
    );
    readdress("ip address delete 203.0.113.1/24 dev eth0", &[(1, "192.0.2.1"), (3, own)]);
    let node = spec_on(&DRIVES).trusted_ip(own).start();
    let client = client_over(&node, Transport::Rdma);
    let content = Content::new(1, 100 * KIB).put(&create_bucket(&client, "addresses").await, "key").await;
    expect_path(&client, content, own).await;

    let mut config = client.config().clone();
    config.rdma_gid_index = Some(2);
    let in_the_gap = Client::new(config.clone()).unwrap().bucket("addresses");
    let words = &["GID", "rxe0"];
    assert_fails(in_the_gap.with_timeout(std::time::Duration::from_secs(5)).get("key").await, Kind::Unavailable, words);
    config.transport = Transport::Auto;
    let fallback = route(&Client::new(config).unwrap()).await.unwrap();
    assert_eq!(fallback.transport, Transport::Tcp);
    assert_mentions(fallback.reason, words);

    readdress("ip address delete 198.51.100.1/24 dev eth0", &[(1, "192.0.2.1")]);
    readdress("ip address add 198.51.100.1/24 dev eth0", &[(1, "192.0.2.1"), (2, own)]);
    expect_path(&client, content, own).await;
    content.expect_at(&in_the_gap, "key").await;
}

#[tokio::test]
async fn ipv6_alone_is_enough() {
    let _restore = RESTORE;
    readdress("ip address delete 192.0.2.1/24 dev eth0", &[]);
    readdress("ip address add 2001:db8::1/64 dev eth0 nodad", &[(1, "2001:db8::1")]);
    let mut node = spec_on(&DRIVES).trusted_ip("[2001:db8::1]").start();
    let client = client_over(&node, Transport::Rdma);
    let content = Content::new(1, 100 * KIB).put(&create_bucket(&client, "addresses").await, "key").await;
    expect_path(&client, content, "2001:db8::1").await;
    content.expect_at(&node.client().bucket("addresses"), "key").await;

    // The control plane on IPv4, and then the NIC with nothing but its link-local address.
    node.spec = node.spec.clone().trusted_ip("127.0.0.1");
    node.restart();
    let client = client_over(&node, Transport::Auto);
    expect_path(&client, content, "2001:db8::1").await;
    readdress("ip address delete 2001:db8::1/64 dev eth0", &[]);
    eventually("the client has another path", async || {
        content.expect_at(&client.bucket("addresses"), "key").await;
        route(&client).await.unwrap().reason.starts_with("rxe0:1 (fe80:")
    })
    .await;
}
