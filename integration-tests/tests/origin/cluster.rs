//! Three nodes in front of MinIO.

use futures::{TryStreamExt, future::join_all};
use headrace::{Bucket, CHUNK_BYTES, Kind, Selection};
use headrace_integration_tests::{
    Cluster, Content, Etcd, MIB, Node, PATIENCE, assert_fails, create_bucket, create_bucket_with, eventually,
    origins::{ACCESS_KEY, Minio, Relay, SECRET_KEY, Web, node_spec},
    seeded,
};
use headrace_proto::{
    PROTOCOL_VERSION,
    frame::{self, Frame, Operation, Payload, Request},
    grpc::{OpenSessionRequest, cache_client::CacheClient},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

fn start(replicas: u8) -> (Cluster, Minio, Relay) {
    let minio = Minio::start();
    let relay = Relay::start(&minio.address);
    (Cluster::start_with(Etcd::start(), replicas, vec![node_spec(); 3]), minio, relay)
}

fn restart(cluster: &mut Cluster) {
    cluster.nodes.iter_mut().for_each(|node| node.kill());
    cluster.nodes.iter_mut().for_each(|node| node.respawn());
    cluster.nodes.iter_mut().for_each(|node| node.wait_until_serving());
    cluster.wait_until_at_rest();
}

async fn pinned_bytes(cluster: &Cluster) -> usize {
    let statuses = join_all(cluster.nodes.iter().map(|node| node.status())).await;
    statuses.iter().flat_map(|status| &status.buckets).map(|bucket| bucket.pinned_bytes as usize).sum()
}

/// Each of 64 readers reads all of the object: some as a stream, and some in shuffled ranges without a lookup.
async fn read_together(cluster: &Cluster, content: Content) {
    let (expected, mut rng) = (&content.bytes(), seeded());
    let clients: Vec<_> = (0..8).map(|_| cluster.client()).collect();
    let read = async |number: usize, bucket: Bucket, mut rng: fastrand::Rng| {
        if number.is_multiple_of(2) {
            let (mut pieces, mut at) = (bucket.open("a").await.unwrap().unwrap().stream(..), 0);
            while let Some(piece) = pieces.try_next().await.unwrap() {
                assert!(piece == expected[at..at + piece.len()]);
                at += piece.len();
            }
            return assert_eq!(at, content.len);
        }
        let mut starts: Vec<_> = (0..content.len).step_by(CHUNK_BYTES).collect();
        rng.shuffle(&mut starts);
        for start in starts {
            let range = start..content.len.min(start + CHUNK_BYTES);
            let bytes = bucket.get_range("a", range.start as u64..range.end as u64).await.unwrap().unwrap();
            assert!(bytes == expected[range]);
        }
    };
    let bucket = |number: usize| clients[number % 8].bucket("s3").with_timeout(PATIENCE);
    join_all((0..64).map(|number| read(number, bucket(number), rng.fork()))).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn many_readers_of_a_cold_object_cost_the_origin_one_copy_and_later_none() {
    let (mut cluster, minio, relay) = start(1);
    let content = Content::new(1, 34 * MIB);
    minio.put([("a", content.bytes())]).await;
    create_bucket_with(&cluster.client(), Minio::settings("s3", &relay.url(), "")).await;
    relay.take_counts();

    read_together(&cluster, content).await;
    let (gets, bytes) = relay.take_counts();
    println!("the origin sent {:.4} times the object, with all headers", bytes as f64 / content.len as f64);
    assert_eq!(gets, content.len.div_ceil(CHUNK_BYTES));
    assert!(bytes <= content.len + content.len / 100);

    content.expect_at(&cluster.client().bucket("s3"), "a").await;
    restart(&mut cluster);
    content.expect_at(&cluster.client().bucket("s3"), "a").await;
    assert_eq!(relay.take_counts().0, 0);

    let mut texts =
        vec![cluster.etcd.ctl(&["get", "--prefix", ""]).text(), cluster.cli().ok(&["status", "--json"]).text()];
    texts.extend(cluster.nodes.iter().map(|node| node.log()));
    assert!(texts[0].contains("s3://data"));
    assert!(!texts.iter().any(|text| text.contains(SECRET_KEY) || text.contains(ACCESS_KEY)));
}

/// As happens when a client has an old map, or has lost its own link to the owner.
#[tokio::test(flavor = "multi_thread")]
async fn a_chunk_that_is_asked_of_every_node_is_fetched_once() {
    let (cluster, web) = (Cluster::start_with(Etcd::start(), 1, vec![node_spec(); 3]), Web::start());
    web.put("a", "text".into());
    let bucket = create_bucket_with(&cluster.client(), web.settings("web")).await;
    let (version, id) = (bucket.stat("a").await.unwrap().unwrap().version, bucket.info().await.unwrap().bucket_id());
    let read = async |node: &Node| {
        let open = node.request(OpenSessionRequest { protocol_version: PROTOCOL_VERSION, ..Default::default() });
        let ticket =
            CacheClient::new(node.channel()).open_session(open).await.unwrap().into_inner().ticket.parse().unwrap();
        let (operation, payload) = (Operation::Read { version, index: 0, blocks: 0..1 }, Payload::Inline);
        let request =
            Request { epoch: 1, timeout_ms: 100_000, trace: None, bucket: id, key: "a".into(), operation, payload };
        let mut bytes = Vec::new();
        for frame in [Frame::Hello { version: PROTOCOL_VERSION, ticket }, Frame::Request { id: 0, request }] {
            frame::encode(&mut bytes, &frame, &[], 0);
        }
        let mut stream = TcpStream::connect(node.address(1)).await.unwrap();
        stream.write_all(&bytes).await.unwrap();
        while !bytes.windows(4).any(|window| window == b"text") {
            bytes.push(stream.read_u8().await.unwrap());
        }
    };
    timeout(PATIENCE, join_all(cluster.nodes.iter().map(read))).await.expect("every node sends the bytes");
    assert_eq!(web.take_gets(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_object_replaced_in_the_middle_of_reads_is_never_mixed() {
    let (cluster, minio, _) = start(2);
    let bucket = create_bucket_with(&cluster.client(), Minio::settings("s3", &minio.url(), "")).await;
    let version = |seed| Content::new(seed, 21 * MIB);
    minio.put([("a", version(0).bytes())]).await;
    let object = bucket.open("a").await.unwrap().unwrap();
    object.read(..100).await.unwrap();
    for seed in 1..=4 {
        let replace = async {
            minio.put([("a", version(seed).bytes())]).await;
            version(seed).expect_at(&bucket, "a").await;
        };
        let read = async {
            loop {
                let bytes = bucket.get("a").await.unwrap().unwrap();
                Content::identify(&bytes).expect("the start of a version").check(&bytes);
            }
        };
        tokio::select! { () = replace => {} () = read => {} }
        if seed == 1 {
            // The reader may have cached all of the old version by now.
            match object.read(..).await {
                Ok(bytes) => version(0).check(&bytes),
                gone => assert_fails(gone, Kind::Gone, &[]),
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn pins_cover_every_replica_and_survive_restarts() {
    let (mut cluster, minio, relay) = start(2);
    let content = Content::new(1, 36 * MIB);
    minio.put([("a", content.bytes())]).await;
    create_bucket_with(&cluster.client(), Minio::settings("s3", &relay.url(), "")).await;
    content.put(&create_bucket(&cluster.client(), "plain").await, "a").await;
    relay.take_counts();
    for name in ["s3", "plain"] {
        cluster.client().bucket(name).pin("a").await.unwrap().unwrap();
    }
    assert_eq!(relay.take_counts().0, 9);
    let all = pinned_bytes(&cluster).await;
    assert_eq!(all / MIB, 4 * 36);

    restart(&mut cluster);
    eventually("every replica is pinned", async || pinned_bytes(&cluster).await == all).await;
    let [s3, plain] = ["s3", "plain"].map(|name| cluster.client().bucket(name));
    assert!(plain.stat("a").await.unwrap().unwrap().pinned);
    assert_eq!(plain.unpin(&Selection::Keys(vec!["a".into()])).await.unwrap().objects, 1);
    assert_eq!(pinned_bytes(&cluster).await, all / 2);

    cluster.nodes[2].kill();
    content.expect_at(&s3, "a").await;
    assert_eq!(relay.take_counts().0, 0);
    cluster.nodes[2].restart();
    cluster.wait_until_at_rest();
    minio.put([("a", "new".into())]).await;
    assert_eq!(cluster.client().bucket("s3").get("a").await, Ok(Some("new".into())));
    eventually("the old version's pins are gone", async || pinned_bytes(&cluster).await == 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replica_that_was_away_gets_the_pins_that_it_missed() {
    let mut cluster = Cluster::start_with(Etcd::start(), 2, vec![node_spec(); 3]);
    let bucket = create_bucket(&cluster.client(), "plain").await.with_timeout(PATIENCE);
    // Enough stripes that the absent node has some, and not their head.
    let (content, keys) = (Content::new(1, 17 * MIB), ["a", "b", "c", "d", "e", "f"]);
    for key in keys {
        content.put(&bucket, key).await;
    }
    cluster.nodes[2].kill();
    for key in keys {
        bucket.pin(key).await.unwrap().unwrap();
    }
    cluster.nodes[2].restart();
    cluster.wait_until_at_rest();
    eventually("every replica is pinned", async || pinned_bytes(&cluster).await / MIB == 2 * 6 * 17).await;
}
