//! The blocking calls on objects and buckets, once each. They drive the async code, which the other checks cover in depth.

use std::{
    io::{Read, Write},
    thread,
    time::Instant,
};

use headrace::{
    BucketInfo, CHUNK_BYTES, Config, Kind, ListOptions, PutOptions,
    blocking::{Bucket, Client},
};

use super::{Scene, content_for};
use crate::{KIB, PATIENCE, assert_fails};

pub async fn blocking_calls_do_the_same(scene: &Scene) {
    let (config, settings) = (scene.target.config.clone(), scene.sibling());
    tokio::task::spawn_blocking(|| run(config, settings)).await.unwrap();
}

fn run(config: Config, settings: BucketInfo) {
    let client = Client::new(config).unwrap();
    let made = client.create_bucket(settings).unwrap();
    assert!(client.list_buckets().unwrap().contains(&made));
    let node = client.status().unwrap().remove(0);
    assert!(node.status.is_ok());
    assert_eq!(client.find_node(&node.member.id.to_string()).unwrap().id, node.member.id);
    let bucket = client.bucket(&made.name).with_timeout(PATIENCE).with_deadline(Instant::now() + 10 * PATIENCE);
    assert_eq!(bucket.info().as_ref(), Ok(&made));

    batches(&client, &bucket);
    streams(&client, &bucket);
    thread::scope(|scope| {
        for number in 0..4 {
            let (client, bucket) = (&client, &bucket);
            scope.spawn(move || one_key(client, bucket, &format!("thread-{number}")));
        }
    });

    client.remove_bucket(&made.name).unwrap();
    assert_fails(bucket.get("streamed"), Kind::NoSuchBucket, &[]);
}

fn one_key(client: &Client, bucket: &Bucket, key: &str) {
    let (content, options) = (content_for(key, 100 * KIB), PutOptions::default());
    assert_eq!(bucket.put(key, content.bytes()), Ok(true));
    assert_eq!(bucket.put_if_absent(key, "other"), Ok(false));
    assert_eq!(bucket.put_with(key, "other", options.if_absent(true)), Ok(false));
    assert_eq!(bucket.stat(key).unwrap().unwrap().size, content.len as u64);
    content.check_range(5..9000, &bucket.get_range(key, 5..9000).unwrap().unwrap());

    let (part, found) = bucket.get_range_into(key, 7, client.register(vec![0; 50]));
    content.check_range(7..57, &part[..found.unwrap().unwrap()]);
    let (whole, found) = bucket.get_into(key, client.allocate(content.len).unwrap());
    assert_eq!(found, Ok(Some(content.len)));

    assert_eq!((bucket.delete(key), bucket.exists(key)), (Ok(true), Ok(false)));
    assert_eq!(bucket.put_from(key, whole, options).1, Ok(true));
    content.check(&bucket.get(key).unwrap().unwrap());
}

fn batches(client: &Client, bucket: &Bucket) {
    let options = PutOptions::default();
    assert_eq!(bucket.put_many(vec![("a", "1"), ("b/b", "22")], options), [Ok(true), Ok(true)]);
    assert_eq!(bucket.put_many_from(vec![("c", client.register(b"333".to_vec()))], options)[0].1, Ok(true));
    assert_eq!(bucket.get_many(&["c", "absent"]), [Ok(Some("333".into())), Ok(None)]);
    let (buffer, found) = bucket.get_many_into(vec![("b/b", client.allocate(2).unwrap())]).remove(0);
    assert_eq!((&buffer[..], found), (&b"22"[..], Ok(Some(2))));
    assert_eq!(bucket.stat_many(&["c"]).remove(0).unwrap().unwrap().size, 3);

    let folders = ListOptions::default().delimiter("/").page_size(2);
    assert_eq!(bucket.list_page(&folders).unwrap().next.as_deref(), Some("b/"));
    assert_eq!(bucket.list(folders).map(|entry| entry.unwrap().name).collect::<Vec<_>>(), ["a", "b/", "c"]);

    assert_eq!(bucket.delete_many(&["a", "absent"]), [Ok(true), Ok(false)]);
    assert_eq!(bucket.exists_many(&["a", "c"]), [Ok(false), Ok(true)]);
}

fn streams(client: &Client, bucket: &Bucket) {
    let content = content_for("streamed", CHUNK_BYTES + 100 * KIB);
    let mut writer = bucket.writer("streamed", PutOptions::default()).unwrap();
    content.bytes().chunks(999_983).for_each(|piece| writer.write_all(piece).unwrap());
    assert_eq!(writer.finish(), Ok(true));

    let object = bucket.open("streamed").unwrap().unwrap();
    assert_eq!([object.size(), object.head().size], [content.len as u64; 2]);
    let mut bytes = Vec::new();
    object.reader(3..).unwrap().read_to_end(&mut bytes).unwrap();
    content.check_range(3..content.len, &bytes);
    content.check_range(0..10, &object.read(..10).unwrap());
    let (buffer, read) = object.read_into(10, client.allocate(10).unwrap());
    content.check_range(10..20, &buffer[..read.unwrap()]);
}
