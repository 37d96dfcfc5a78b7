use futures::executor::block_on;
use futures::future::try_join_all;
use headrace_proto::{BucketId, CHUNK_BYTES, Head, Kind, unix_ms};
use headrace_store::{BucketPolicy, Change, ChunkState, WhenFull};

use crate::rig::*;

const CAPACITY: usize = 64 * MIB;
const OTHER: BucketId = BucketId(8);

fn limit(client: &Client, quota_bytes: Option<usize>, when_full: WhenFull) {
    let quota_bytes = quota_bytes.map(|bytes| bytes as u64);
    client.0.set_buckets(&[BucketPolicy { id: BUCKET, share: None, quota_bytes, when_full }]);
}

/// Puts until the first refusal, and returns what was stored.
async fn put_until_full(client: &Client, prefix: &str, size: usize, pinned: bool) -> Vec<Object> {
    let mut stored = Vec::new();
    loop {
        let object = Object::new(BUCKET, format!("{prefix}{}", stored.len()), size);
        let put = async {
            client.put(&object).await?;
            client.0.write_head(object.change(Change::Update(Head { pinned, ..object.head }))).await.map(drop)
        };
        match put.await {
            Ok(()) => stored.push(object),
            Err(error) if error.kind() == Kind::Full => return stored,
            Err(error) => panic!("{error}"),
        }
        assert!(stored.len() * size <= CAPACITY, "nothing was refused");
    }
}

#[test]
fn after_an_overfill_readable_objects_fill_the_drive() {
    for (size, buckets) in [(4 * KIB, 1), (68 * KIB, 40), (2 * MIB + 1, 3), (CHUNK_BYTES, 1)] {
        Rig::started(&[CAPACITY]).run(async move |client| {
            let (mut objects, count) = (Vec::new(), (256 * KIB / size).max(1));
            for round in 0..CAPACITY * 3 / 2 / (count * size) {
                objects
                    .extend(client.put_many(BucketId(round as u64 % buckets), &format!("{round}/"), count, size).await);
            }
            let percent = 100 * client.count_hits(&objects).await * size / CAPACITY;
            println!("{size} bytes in {buckets} buckets: {percent}%");
            assert!(percent >= 85, "objects of {size} bytes fill {percent}%");
            assert!(client.hits(&objects[objects.len() - 1]).await && !client.hits(&objects[0]).await);
            assert_eq!(client.0.stats().carried_bytes, 0);
        });
    }
}

#[test]
fn large_chunks_fit_into_the_gaps_that_small_objects_leave() {
    Rig::started(&[32 * MIB]).run(async |client| {
        let mut quiet = Vec::new();
        for round in 0..300 {
            client.put_many(OTHER, &format!("{round}/"), 1, 60 * KIB).await;
            quiet.extend(client.put_many(BUCKET, &format!("{round}/"), 1, 30 * KIB).await);
        }
        let large = client.put_many(OTHER, "large", 12, CHUNK_BYTES).await;
        assert_eq!(client.count_hits(&large[10..]).await, 2);
        assert_eq!(client.count_hits(&quiet).await, 300, "a bucket within its share lost objects");
    });
}

#[test]
fn a_scan_spares_what_is_read_or_pinned_and_costs_few_extra_writes() {
    let mut rig = Rig::started(&[CAPACITY]);
    let pinned = rig.run(async |client| {
        let mut pinned = client.put_many(BUCKET, "small", 50, 5 * KIB).await;
        pinned.extend(client.put_many(BUCKET, "large", 1, CHUNK_BYTES + 9).await);
        for object in &pinned {
            client.0.write_head(object.change(Change::Update(Head { pinned: true, ..object.head }))).await.unwrap();
        }
        let hot = client.put_many(BUCKET, "hot", 200, 30 * KIB).await;
        client.count_hits(&hot).await;
        for round in 0..12 {
            assert_eq!(client.count_hits(&hot).await, 200, "round {round}");
            let scanned = client.put_many(BUCKET, &format!("scan{round}/"), 64, 256 * KIB).await;
            client.count_hits(&scanned).await;
        }
        let stats = client.0.stats();
        assert!(stats.carried_bytes * 100 <= 30 * (stats.drives[0].writes.bytes - stats.carried_bytes), "{stats:?}");
        pinned
    });
    rig.restart().unwrap();
    assert_eq!(rig.run(async move |client| client.count_hits(&pinned).await), 51);
}

#[test]
fn dead_and_expired_segments_go_before_older_live_ones() {
    Rig::started(&[CAPACITY]).run(async |client| {
        let oldest = client.put_many(BUCKET, "old", 40, MIB).await;
        for object in client.put_many(BUCKET, "dead", 6, MIB).await {
            assert!(client.0.set_chunk_state(object.chunk(0), ChunkState::Dead).await.unwrap());
            assert_eq!(client.read_chunk(&object, 0).await, Some(true));
        }
        for object in client.put_many(BUCKET, "expired", 6, MIB).await {
            let head = Head { expires_ms: unix_ms() - 1, ..object.head };
            client.0.write_head(object.change(Change::Update(head))).await.unwrap();
        }
        client.put_many(BUCKET, "new", 18, MIB).await;
        assert_eq!(client.count_hits(&oldest).await, 40);
    });
}

#[test]
fn a_quota_is_a_ceiling_that_can_be_lowered() {
    let rig = Rig::started(&[CAPACITY, CAPACITY]);
    rig.run(async |client| {
        limit(&client, Some(10 * MIB), WhenFull::Evict);
        let mut objects = Vec::new();
        for round in 0..30 {
            objects.extend(client.put_many(BUCKET, &format!("{round}/"), 50, 20 * KIB).await);
            assert!(client.0.usage()[&BUCKET].live_bytes <= 10 * MIB as u64);
        }
        assert!(client.count_hits(&objects).await * 20 * KIB > 8 * MIB);
        limit(&client, Some(2 * MIB), WhenFull::Evict);
        assert_eq!(client.put(&Object::new(BUCKET, "huge", 3 * MIB)).await.unwrap_err().kind(), Kind::Full);
    });
    eventually("the bucket shrinks", || rig.store().usage()[&BUCKET].live_bytes <= 2 * MIB as u64);
}

#[test]
fn overwrites_in_a_nearly_full_quota_lose_nothing_and_their_garbage_is_compacted() {
    let rig = Rig::started(&[CAPACITY]);
    rig.run(async |client| {
        limit(&client, Some(10 * MIB), WhenFull::Evict);
        let (mut objects, mut random) = (client.put_many(BUCKET, "", 450, 20 * KIB).await, fastrand::Rng::with_seed(1));
        for _ in 0..1500 {
            let number = random.usize(..objects.len());
            objects[number] = Object::new(BUCKET, number, 20 * KIB);
            client.put(&objects[number]).await.unwrap();
        }
        assert_eq!(client.count_hits(&objects).await, 450);
    });
    eventually("it takes at most a quarter more", || rig.store().usage()[&BUCKET].drive_bytes <= 25 * MIB as u64 / 2);
}

#[test]
fn a_bucket_that_keeps_refuses_writes_until_there_is_room() {
    for (quota, least) in [(Some(8 * MIB), 7 * MIB), (None, 56 * MIB)] {
        Rig::started(&[CAPACITY]).run(async move |client| {
            limit(&client, quota, WhenFull::Keep);
            let stored = put_until_full(&client, "", 100 * KIB, false).await;
            assert!(stored.len() * 100 * KIB > least);
            assert_eq!(client.count_hits(&stored).await, stored.len());
            let (removed, kept): (Vec<_>, Vec<_>) =
                stored.into_iter().partition(|it| it.key.ends_with(['0', '2', '4']));
            for object in &removed {
                client.0.write_head(object.change(Change::Delete)).await.unwrap();
            }
            assert!(put_until_full(&client, "more", 100 * KIB, false).await.len() > removed.len() / 3);
            assert_eq!(client.count_hits(&kept).await, kept.len());
        });
    }
}

#[test]
fn a_full_bucket_that_keeps_loses_nothing_to_a_restart() {
    let mut rig = Rig::started(&[32 * MIB]);
    let kept = rig.run(async |client| {
        limit(&client, None, WhenFull::Keep);
        put_until_full(&client, "", 256 * KIB, false).await
    });
    rig.restart().unwrap();
    // The node reads its buckets' settings from the store, and may have to ask etcd for them.
    std::thread::sleep(std::time::Duration::from_millis(500));
    rig.run(async move |client| {
        limit(&client, None, WhenFull::Keep);
        assert_eq!(client.count_hits(&kept).await, kept.len());
    });
}

#[test]
fn the_oldest_empty_objects_are_evicted_unless_pinned_or_kept() {
    const LIMIT: u64 = (32 * MIB / 4096) as u64;
    let mut rig = Rig::started(&[32 * MIB]);
    // Keys do not sort by age.
    let put = |rig: &Rig, ages: std::ops::Range<u64>, pinned| {
        let write = |age| {
            let object = Object::new(BUCKET, age, 0);
            rig.store().write_head(object.change(Change::Put(Head { written_ms: age, pinned, ..object.head })))
        };
        block_on(try_join_all(ages.map(write).collect::<Vec<_>>()))
    };
    let count = |rig: &Rig| rig.store().usage()[&BUCKET].objects;
    let has = |rig: &Rig, age: u64| rig.store().head(BUCKET, &age.to_string()).unwrap().is_some();
    put(&rig, 0..1, true).unwrap();
    put(&rig, 1..LIMIT + 1, false).unwrap();
    rig.restart().unwrap();
    assert_eq!(count(&rig), LIMIT + 1);
    put(&rig, LIMIT + 1..3 * LIMIT / 2, false).unwrap();
    eventually("the oldest are evicted", || count(&rig) <= LIMIT + 1 && !has(&rig, 1));
    assert!(has(&rig, 0) && (LIMIT..3 * LIMIT / 2).all(|age| has(&rig, age)));

    rig.store().set_buckets(&[BucketPolicy {
        id: BUCKET,
        share: None,
        quota_bytes: Some(MIB as u64),
        when_full: WhenFull::Evict,
    }]);
    eventually("a lowered quota takes more", || count(&rig) <= 257);
    rig.store().check_room_for_empty_object(BUCKET).unwrap();
    rig.restart().unwrap();
    rig.store().set_buckets(&[BucketPolicy {
        id: BUCKET,
        share: None,
        quota_bytes: Some(MIB as u64),
        when_full: WhenFull::Keep,
    }]);
    put(&rig, 1..100, false).unwrap();
    assert_eq!(rig.store().check_room_for_empty_object(BUCKET).unwrap_err().kind(), Kind::Full);
    let may_pin = || block_on(rig.store().check_room_for_empty_pin(BUCKET)).is_ok();
    assert!(may_pin());
    put(&rig, 100..400, true).unwrap();
    assert!(!may_pin(), "pins are limited too");
    assert!((0..100).all(|age| has(&rig, age)));
}

#[test]
fn a_bucket_that_keeps_yields_only_what_is_over_its_share() {
    Rig::started(&[CAPACITY]).run(async |client| {
        limit(&client, None, WhenFull::Keep);
        let kept = put_until_full(&client, "", 256 * KIB, false).await;
        let busy = client.put_many(OTHER, "", 400, 256 * KIB).await;
        assert_eq!(client.count_hits(&kept[..110]).await, 110);
        assert!(client.count_hits(&busy).await >= 105);
    });
}

#[test]
fn pins_that_cannot_fit_are_refused_and_writes_go_on() {
    Rig::started(&[CAPACITY]).run(async |client| {
        let pinned = put_until_full(&client, "", 300 * KIB, true).await;
        assert!(pinned.len() * 300 * KIB > CAPACITY * 3 / 4);
        let unpinned = client.0.head(BUCKET, &pinned.len().to_string()).unwrap().unwrap();
        assert!(!unpinned.pinned);
        let last = client.put_many(BUCKET, "flow", 40, MIB).await.pop().unwrap();
        let pin = last.change(Change::Update(Head { pinned: true, ..last.head }));
        assert_eq!(client.0.write_head(pin).await.unwrap_err().kind(), Kind::Full);
        assert_eq!(client.0.set_chunk_state(last.chunk(0), ChunkState::Pinned).await.unwrap_err().kind(), Kind::Full);
        assert_eq!(client.0.head(BUCKET, &last.key).unwrap(), Some(last.head));
        assert_eq!(client.count_hits(&pinned).await, pinned.len());
    });
}

#[test]
fn an_evicted_chunk_of_a_large_object_is_reported_and_takes_an_only_head_along() {
    for replicas in [1, 2] {
        let mut rig = Rig::with_drives(&[32 * MIB]);
        rig.config.replicas = replicas;
        rig.restart().unwrap();
        let mut lost = rig.store().lost_chunks().unwrap();
        rig.run(async move |client| {
            let large = client.put_many(BUCKET, "large", 1, CHUNK_BYTES + 1).await.remove(0);
            let small = client.put_many(BUCKET, "small", 64, MIB).await;
            assert_eq!(client.0.head(BUCKET, &large.key).unwrap().is_some(), replicas > 1);
            assert_eq!(client.0.head(BUCKET, &small[0].key).unwrap(), None);
            let reported: Vec<_> = std::iter::from_fn(|| lost.try_recv().ok()).collect();
            assert!(reported.len() >= usize::from(replicas) && reported.iter().all(|id| *id.key == *large.key));
        });
    }
}

#[test]
fn a_drive_whose_kept_objects_fit_nowhere_else_stays_and_writes_still_end() {
    let rig = Rig::started(&[CAPACITY / 2; 2]);
    let kept = rig.run(async |client| {
        limit(&client, None, WhenFull::Keep);
        put_until_full(&client, "", 256 * KIB, false).await
    });
    for drive in [0, 1, 0, 1] {
        let refused = rig.store().remove_drive(rig.store().stats().drives[drive].id);
        assert_eq!(refused.unwrap_err().kind(), Kind::Full);
        rig.run(async move |client| put_until_full(&client, &format!("after {drive}/"), MIB, false).await);
    }
    assert_eq!(rig.run(async move |client| kept.len() - client.count_hits(&kept).await), 0);
}
