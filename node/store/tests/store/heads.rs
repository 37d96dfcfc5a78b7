use futures::executor::block_on;
use headrace_proto::{BucketId, CHUNK_BYTES, Head, Kind, Partition, Version};
use headrace_store::{Change, ChunkState, Listed, LocalChunk, Store};

use crate::rig::*;

fn all_chunks(store: &Store) -> Vec<LocalChunk> {
    let (mut chunks, mut after) = (Vec::new(), None);
    loop {
        let page = store.chunks(|_| true, after.as_ref(), 3).unwrap();
        chunks.extend(page.chunks);
        let Some(next) = page.next else { return chunks };
        after = Some(next);
    }
}

#[test]
fn head_writes_are_ordered_by_call_and_outlive_their_futures() {
    let mut rig = Rig::started(&[32 * MIB]);
    let versions: Vec<_> = (0..200).map(|_| Object::new(BUCKET, "key", 0)).collect();
    let mut writes = Vec::new();
    for object in &versions {
        drop(rig.store().write_head(object.change(Change::Delete)));
        writes.push(rig.store().write_head(object.change(Change::PutIfAbsent(object.head))));
    }
    assert!(writes.into_iter().rev().all(|write| block_on(write).unwrap()));
    block_on(rig.store().put_record("map", vec![9; 600 * KIB])).unwrap();
    let old = rig.store().clone();
    rig.restart().unwrap();
    assert_eq!(rig.store().head(BUCKET, "key").unwrap(), Some(versions[199].head));
    assert_eq!(rig.store().get_record("map").unwrap(), Some(vec![9; 600 * KIB]));
    assert_eq!(rig.store().get_record("ma").unwrap(), None);
    assert_eq!(old.head(BUCKET, "key").unwrap_err().kind(), Kind::Unavailable);
}

#[test]
fn a_replaced_large_object_stays_readable_but_dead_and_a_small_one_goes() {
    Rig::started(&[32 * MIB]).run(async |client| {
        let (large, small) = (Object::new(BUCKET, "a", CHUNK_BYTES + 1), Object::new(BUCKET, "a", 1));
        client.put(&large).await.unwrap();
        assert_eq!(client.0.stats().index_entries, 2);
        client.put(&small).await.unwrap();
        assert_eq!([client.read_chunk(&large, 0).await, client.read_chunk(&large, 1).await], [Some(true); 2]);
        client.put(&Object::new(BUCKET, "a", 0)).await.unwrap();
        assert!(!client.0.has_chunk(small.chunk(0)));
        let states: Vec<_> = all_chunks(&client.0).into_iter().map(|it| (it.id.index, it.state, it.has_head)).collect();
        assert_eq!(states, [(0, ChunkState::Dead, false), (1, ChunkState::Dead, false)]);

        client.put(&large).await.unwrap();
        assert!(client.hits(&large).await);
        assert!(all_chunks(&client.0).iter().all(|chunk| chunk.state == ChunkState::Live && chunk.has_head));
    });
}

#[test]
fn an_expired_head_is_absent() {
    let rig = Rig::started(&[32 * MIB]);
    rig.run(async |client| {
        let [mut first, mut second, fresh] = ["a", "b", "a"].map(|key| Object::new(BUCKET, key, 10));
        for object in [&mut first, &mut second] {
            object.head = Head { expires_ms: 1, pinned: true, ..object.head };
            client.put(object).await.unwrap();
            assert!(!client.hits(object).await);
        }
        assert_eq!(client.0.list(BUCKET, "", "", "", 9, |_| true).unwrap(), []);
        let never = Head { expires_ms: u64::MAX, ..fresh.head };
        assert!(client.0.write_head(fresh.change(Change::PutIfAbsent(never))).await.unwrap());
    });
    rig.store().drop_expired_heads().unwrap();
    let usage = rig.store().usage()[&BUCKET];
    assert_eq!((usage.objects, usage.pinned_bytes), (1, 0));
    assert!(rig.store().head(BUCKET, "a").unwrap().is_some());
}

#[test]
fn listing_folds_prefixes_and_pages() {
    let rig = Rig::started(&[32 * MIB]);
    for (bucket, key) in [(BucketId(6), "z"), (BucketId(8), "a")]
        .into_iter()
        .chain(["a", "a/", "a/b/1", "a/b/\u{10ffff}", "a/c", "a0", "é--x--y", "é--z"].map(|key| (BUCKET, key)))
    {
        let object = Object::new(bucket, key, 0);
        block_on(rig.store().write_head(object.change(Change::Put(object.head)))).unwrap();
    }
    let name = |listed| match listed {
        Listed::Object { key, .. } => key,
        Listed::Prefix(prefix) => format!("{prefix}*"),
    };
    let list = |prefix, after, delimiter, limit| {
        let listed = rig.store().list(BUCKET, prefix, after, delimiter, limit, |_| true).unwrap();
        listed.into_iter().map(name).collect::<Vec<_>>()
    };
    assert_eq!(list("", "", "/", 9), ["a", "a/*", "a0", "é--x--y", "é--z"]);
    assert_eq!(list("a/", "", "/", 9), ["a/", "a/b/*", "a/c"]);
    assert_eq!(list("a/", "a/b/", "/", 9), ["a/c"]);
    assert_eq!(list("", "a", "", 2), ["a/", "a/b/1"]);
    assert_eq!(list("é--", "a", "--", 9), ["é--x--*", "é--z"]);
    assert!(list("a", "b", "", 9).is_empty() && list("", "", "", 0).is_empty());
    let only = rig.store().list(BUCKET, "", "", "/", 9, |it| it == Partition::of_key(BUCKET, "a/c")).unwrap();
    assert_eq!(only, [Listed::Prefix("a/".into())]);
}

#[test]
fn dropped_partitions_keep_their_chunks_for_heads_that_are_copied_back() {
    let mut rig = Rig::started(&[32 * MIB]);
    let (objects, kept) = rig.run(async |client| {
        (client.put_many(BUCKET, "", 2500, 10).await, client.put_many(BucketId(9), "", 20, 10).await)
    });
    let is_moved = |partition: Partition| partition.0.is_multiple_of(2);
    let mut heads = rig.store().partition_heads(is_moved, None, 700).unwrap();
    let last = heads[699].clone();
    heads.extend(rig.store().partition_heads(is_moved, Some((last.bucket, &last.key)), 9999).unwrap());
    heads.retain(|stored| stored.bucket == BUCKET);
    assert_eq!(heads.len(), objects.iter().filter(|object| is_moved(object.chunk(0).partition())).count());

    rig.store().drop_partition_heads(is_moved, |bucket| bucket != BUCKET).unwrap();
    rig.restart().unwrap();
    assert_eq!(all_chunks(rig.store()).iter().filter(|chunk| !chunk.has_head).count(), heads.len());
    rig.run(async move |client| {
        assert_eq!((client.count_hits(&objects).await, client.count_hits(&kept).await), (2500 - heads.len(), 20));
        let put = |stored: headrace_store::StoredHead| {
            client.0.write_head(Object::new(BUCKET, stored.key, 0).change(Change::Put(stored.head)))
        };
        futures::future::try_join_all(heads.into_iter().map(put)).await.unwrap();
        assert_eq!((client.count_hits(&objects).await, client.0.stats().index_entries), (2500, 2520));
    });
}

#[test]
fn a_removed_bucket_leaves_nothing() {
    let mut rig = Rig::started(&[32 * MIB]);
    let other = rig.run(async |client| {
        client.put_many(BUCKET, "small", 1500, KIB).await;
        client.put_many(BUCKET, "large", 1, 2 * CHUNK_BYTES).await;
        client.write_chunk(&Object::new(BUCKET, "headless", 9), 0, true).await.unwrap();
        client.put_many(BucketId(8), "", 1, 10).await
    });
    rig.store().remove_bucket(BUCKET).unwrap();
    for size in [0, 10] {
        let late = rig.run(async move |client| client.put(&Object::new(BUCKET, "late", size)).await);
        assert_eq!(late.unwrap_err().kind(), Kind::NoSuchBucket);
    }
    rig.restart().unwrap();
    assert_eq!(rig.store().usage().into_keys().collect::<Vec<_>>(), [BucketId(8)]);
    assert_eq!((rig.store().stats().index_entries, rig.store().stats().drives[0].used_bytes), (1, 32 << 10));
    assert_eq!(rig.run(async move |client| client.count_hits(&other).await), 1);
}

#[test]
fn a_partition_is_in_use_until_its_head_and_its_chunk_have_both_left() {
    let mut rig = Rig::started(&[64 * MIB]);
    let object = Object::new(BUCKET, "key", 100);
    let (put, in_use) = (object.clone(), [object.chunk(0).partition()]);
    rig.run(async move |client| client.put(&put).await.unwrap());
    rig.restart().unwrap();
    let store = rig.store();
    block_on(store.detach_head(BUCKET, "key", Version(1))).unwrap();
    assert_eq!(store.head(BUCKET, "key"), Ok(Some(object.head)));
    block_on(store.detach_head(BUCKET, "key", object.head.version)).unwrap();
    assert_eq!((store.head(BUCKET, "key"), store.partitions_in_use()), (Ok(None), Ok(in_use.into())));
    assert_eq!(block_on(store.remove_chunk(object.chunk(0))), Ok(true));
    assert_eq!(store.partitions_in_use(), Ok(vec![]));

    rig.run(async move |client| client.write_chunk(&object, 0, true).await.unwrap());
    assert_eq!(store.partitions_in_use(), Ok(in_use.into()), "a chunk whose head never came");
}

#[test]
fn a_stand_ins_read_through_head_leaves_pins_alone() {
    Rig::started(&[32 * MIB]).run(async |client| {
        let object = Object::new(BUCKET, "a", 2 * CHUNK_BYTES);
        for index in 0..2 {
            client.write_chunk(&object, index, false).await.unwrap();
            client.0.set_chunk_state(object.chunk(index), ChunkState::Pinned).await.unwrap();
        }
        let (head, states) =
            (Head { checksum: 0, ..object.head }, || all_chunks(&client.0).into_iter().map(|it| it.state));
        for change in [Change::Put(head), Change::Update(head), Change::Update(Head { pinned: true, ..head })] {
            client.0.write_head(object.change(change)).await.unwrap();
            assert!(states().eq([ChunkState::Pinned; 2]));
        }
        client.0.write_head(object.change(Change::Update(head))).await.unwrap();
        assert!(states().eq([ChunkState::Live; 2]));
    });
}
