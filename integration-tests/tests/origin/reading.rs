//! What a read costs the origin.

use futures::future::join_all;
use headrace::{CHUNK_BYTES, Client, Kind, PutOptions, Transport};
use headrace_integration_tests::{KIB, MIB, assert_fails, eventually};

use crate::Site;

#[tokio::test]
async fn objects_of_every_shape_are_fetched_once_and_survive_a_crash() {
    let mut site = Site::start().await;
    let sizes = [0, 1, 8 * KIB + 1, 64 * KIB + 1, CHUNK_BYTES, CHUNK_BYTES + 1, 21 * MIB];
    let objects =
        sizes.map(|len| (format!("a b/é?#%2e&{len}"), len)).map(|(key, len)| (site.publish(&key, 1, len), key));
    join_all(objects.iter().cycle().take(4 * sizes.len()).map(|(it, key)| it.expect_at(&site.bucket, key))).await;
    assert_eq!(site.web.take_gets(), sizes.iter().map(|len| len.div_ceil(CHUNK_BYTES)).sum::<usize>());

    site.node.restart();
    let bucket = site.node.client().bucket("web");
    join_all(objects.iter().map(|(content, key)| content.expect_at(&bucket, key))).await;
    assert_eq!(bucket.get("absent").await, Ok(None));
    assert_eq!(site.web.take_gets(), 0);
}

#[tokio::test]
async fn cold_and_warm_reads_reach_a_client_on_the_same_host() {
    let site = Site::start().await;
    let mut config = site.node.config();
    config.transport = Transport::Local;
    let (bucket, content) = (Client::new(config).unwrap().bucket("web"), site.publish("a", 1, 9 * MIB + 1));
    for gets in [3, 0] {
        content.expect_at(&bucket, "a").await;
        assert_eq!(site.web.take_gets(), gets);
    }
}

#[tokio::test]
async fn a_small_range_costs_one_check_and_its_own_chunk() {
    let site = Site::start().await;
    let content = site.publish("large", 1, 64 * MIB);
    for index in [9, 0, 15, 4] {
        let range = index * CHUNK_BYTES..index * CHUNK_BYTES + 100;
        let bytes = site.bucket.get_range("large", range.start as u64..range.end as u64).await.unwrap().unwrap();
        content.check_range(range.clone(), &bytes);
        let ranges: Vec<_> = site.web.take_requests().iter().map(|request| request.range).collect();
        assert_eq!(ranges, [None, Some((range.start, range.start + CHUNK_BYTES - 1))]);
    }
}

#[tokio::test]
async fn a_sequential_reader_is_read_ahead_of_and_nothing_is_fetched_twice() {
    let site = Site::start().await;
    let content = site.publish("large", 1, 12 * CHUNK_BYTES - 5);
    let object = site.bucket.open("large").await.unwrap().unwrap();
    for step in 0..12 * 4 {
        let range = step * MIB..content.len.min((step + 1) * MIB);
        content.check_range(range.clone(), &object.read(range.start as u64..range.end as u64).await.unwrap());
        if step == 3 * 4 {
            eventually("chunks are fetched ahead", async || site.node.status().await.origin_fetches > 5).await;
        }
    }
    assert_eq!(site.web.take_gets(), 12);
}

#[tokio::test]
async fn an_object_larger_than_the_cache_passes_through_in_bounded_memory() {
    let site = Site::with(|bucket| bucket.quota_bytes = Some(32 << 20)).await;
    site.publish("large", 1, 200 * MIB).expect_at(&site.bucket, "large").await;
    assert_eq!(site.web.take_gets(), 50);
    assert!(site.node.peak_rss_bytes() < (64 + 128) * MIB, "{}", site.node.peak_rss_bytes());
}

#[tokio::test]
async fn writes_and_keys_outside_the_prefix_never_reach_the_origin() {
    let site = Site::start().await;
    assert_fails(site.bucket.put("a", "new").await, Kind::Invalid, &["origin"]);
    assert_fails(site.bucket.writer("a", PutOptions::default()).await, Kind::Invalid, &["origin"]);
    assert_fails(site.bucket.delete("a").await, Kind::Invalid, &["headrace evict"]);
    let bucket = site.bucket.info().await.unwrap().bucket_id();
    let chunk = headrace_proto::ChunkId { bucket, key: "a", version: headrace::Version(1), index: 0 };
    let (peers, node) = (headrace::peer::Peers(site.node.client()), site.node.map().unwrap().members[0].id);
    assert_fails(peers.write_chunk(node, chunk, "x".into(), vec![0; 8].into()).await, Kind::Invalid, &["origin"]);
    for key in ["../a", "a/../../b", "/a", "a//b", "a\nb"] {
        assert_fails(site.bucket.get(key).await, Kind::Invalid, &["prefix"]);
    }
    assert_eq!(site.web.take_requests().len(), 0);

    for key in ["%2e%2e/a", "..\\a", "..%2fa"] {
        assert_eq!(site.bucket.get(key).await, Ok(None));
    }
    let targets: Vec<_> = site.web.take_requests().into_iter().map(|request| request.target).collect();
    assert_eq!(targets, ["/data/%252e%252e/a", "/data/..%5Ca", "/data/..%252fa"]);
}
