//! When RDMA breaks or cannot be had: `auto` falls back, says why and returns; `rdma` never falls back.

use std::time::Duration;

use headrace::{Client, Kind, Transport};
use headrace_integration_tests::{
    Certificate, Content, KIB, MIB, Node, Workload, assert_fails, assert_mentions, block_on, create_bucket, eventually,
    http_get, in_own_process, seeded, wait_until,
};
use rustix::{
    process::{Resource, Rlimit, setrlimit},
    thread::{CapabilitySet, capabilities, set_capabilities},
};

use crate::{Afterwards, DRIVES, client_over, route, shell, spec_on, start_node};

async fn transport(client: &Client) -> Option<Transport> {
    Some(route(client).await.ok()?.transport)
}

/// `auto` works over TCP and `rdma` fails, both with a reason that holds `words`.
async fn expect_fallback(node: &Node, words: &[&str]) {
    let auto = client_over(node, Transport::Auto);
    let bucket = create_bucket(&auto, "fallback").await;
    Content::new(1, 100 * KIB).put(&bucket, "key").await.expect_at(&bucket, "key").await;
    let route = route(&auto).await.unwrap();
    assert_eq!(route.transport, Transport::Tcp);
    assert_mentions(route.reason, words);
    assert_fails(client_over(node, Transport::Rdma).bucket("fallback").get("key").await, Kind::Invalid, words);
}

#[tokio::test]
async fn a_link_goes_down_and_up() {
    let node = start_node();
    let (auto, explicit) = (client_over(&node, Transport::Auto), client_over(&node, Transport::Rdma));
    let (flexible, strict) = (create_bucket(&auto, "link").await, explicit.bucket("link"));
    let content = Content::new(1, 100 * KIB).put(&flexible, "key").await;
    content.expect_at(&strict, "key").await;
    assert_eq!(transport(&auto).await, Some(Transport::Rdma));

    shell("ip link set eth0 down");
    let restore = Afterwards("ip link set eth0 up");
    content.expect_at(&flexible, "key").await;
    let fallback = route(&auto).await.unwrap();
    assert_eq!(fallback.transport, Transport::Tcp);
    assert_mentions(fallback.reason, &["rxe0", "down"]);
    let (_, metrics) = http_get(&node.address(2), "/metrics").await;
    // Each further attempt at RDMA counts too.
    let fallbacks = metrics.lines().find_map(|line| line.strip_prefix("headrace_transport_fallbacks_total "));
    assert_ne!(fallbacks.expect("the node has the metric"), "0");
    eventually("the explicit client names the link", async || {
        let error = strict.with_timeout(Duration::from_secs(1)).get("key").await.unwrap_err();
        error.kind() == Kind::Unavailable && error.message().contains("rxe0:1 is down")
    })
    .await;

    drop(restore);
    eventually("the explicit client reconnects", async || strict.get("key").await.is_ok()).await;
    content.expect_at(&strict, "key").await;
    eventually("auto is back on RDMA", async || transport(&auto).await == Some(Transport::Rdma)).await;
    let received = auto.nics()[0].receives;
    content.expect_at(&flexible, "key").await;
    assert!(auto.nics()[0].receives > received);
}

#[test]
fn a_link_that_fails_under_load_causes_no_wrong_or_stale_byte() {
    let node = start_node();
    let workload = Workload::start(client_over(&node, Transport::Auto).config(), &mut seeded());
    let on_rdma = || {
        let received = || block_on(node.status()).nics[0].receives;
        let before = received();
        wait_until("RDMA carries requests", || (received() > before + 30).then_some(()));
    };
    on_rdma();
    shell("ip link set eth0 down");
    let restore = Afterwards("ip link set eth0 up");
    workload.wait_for_writes(10);
    drop(restore);
    on_rdma();
    workload.finish().check();
}

#[tokio::test]
async fn a_client_outlives_its_node_and_a_node_forgets_its_client() {
    let mut node = start_node();
    let client = client_over(&node, Transport::Rdma);
    let bucket = create_bucket(&client, "restart").await;
    let before_crash = Content::new(1, MIB).put(&bucket, "crash").await;
    node.restart();
    // A put on the dead queue pair could only end as unconfirmed.
    let before_stop = Content::new(2, MIB).put(&bucket, "stop").await;
    assert!(node.terminate().success());
    node.restart();
    before_crash.expect_at(&bucket, "crash").await;
    before_stop.expect_at(&bucket, "stop").await;

    let (cpu, started) = (node.cpu_time(), std::time::Instant::now());
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert!(node.cpu_time() - cpu < started.elapsed() / 2, "the node spins on an idle link");

    assert!(node.status().await.connections > 0);
    drop((bucket, client));
    eventually("the node has closed the link", async || node.status().await.connections == 0).await;
}

#[tokio::test]
async fn a_node_without_rdma_says_why() {
    let unprivileged = ["setpriv", "--bounding-set=-ipc_lock", "prlimit", "--memlock=8388608"];
    let limited = spec_on(&DRIVES).wrapper(unprivileged);
    let words = ["locked-memory limit of 8192 KiB", "ulimit -l"];
    assert_mentions(limited.clone().flag("--rdma-devices", "rxe0").refused(), &words);
    let node = limited.start();
    assert_mentions(node.status().await.warnings.join("\n"), &words);
    expect_fallback(&node, &words).await;
    drop(node);

    assert_mentions(spec_on(&DRIVES).flag("--rdma-devices", "mlx5_0").refused(), &["mlx5_0", "choose from rxe0"]);
    expect_fallback(&spec_on(&DRIVES).switch("--no-rdma").start(), &["--no-rdma"]).await;
}

#[tokio::test]
async fn under_tls_rdma_needs_a_trusted_network() {
    let certificate = Certificate::self_signed("cache.test");
    expect_fallback(&spec_on(&DRIVES).tls(&certificate).start(), &["not encrypted", "--trusted-network"]).await;

    let node = spec_on(&DRIVES).tls(&certificate).switch("--trusted-network").start();
    let bucket = create_bucket(&client_over(&node, Transport::Rdma), "trusted").await;
    Content::new(1, KIB).put(&bucket, "key").await.expect_at(&bucket, "key").await;
    let (_, metrics) = http_get(&node.address(2), "/metrics").await;
    assert_mentions(metrics, &[r#"{transport="rdma",direction="sent"} 1024"#]);
}

#[test]
fn a_client_with_little_locked_memory_bounces_and_with_less_falls_back() {
    in_own_process(|| {
        let node = start_node();
        // Threads that start later inherit this.
        let mut sets = capabilities(None).unwrap();
        sets.effective.remove(CapabilitySet::IPC_LOCK);
        set_capabilities(None, sets).unwrap();
        let limit = |bytes| setrlimit(Resource::Memlock, Rlimit { current: Some(bytes), maximum: None }).unwrap();

        limit(64 * KIB as u64);
        block_on(expect_fallback(&node, &["locked-memory limit of 64 KiB", "ulimit -l"]));

        limit(8 * MIB as u64);
        block_on(async {
            let client = client_over(&node, Transport::Rdma);
            let bucket = create_bucket(&client, "usual").await;
            let content = Content::new(2, 9 * MIB).put(&bucket, "key").await;
            let (buffer, found) = bucket.get_into("key", client.allocate(content.len).unwrap()).await;
            content.check(&buffer[..found.unwrap().unwrap()]);

            // The reads of a stream that is left alone must give the bounce pool back.
            let mut paused = bucket.open("key").await.unwrap().unwrap().stream(..);
            assert!(futures::StreamExt::next(&mut paused).await.unwrap().is_ok());
            content.expect_at(&bucket, "key").await;
        });
    });
}
