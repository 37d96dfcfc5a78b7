//! Buckets that are kept at 90% of their quotas, with pinned and expiring objects, and that may lose nothing.

use std::{ops::RangeInclusive, time::Duration};

use futures::{TryStreamExt, future::join_all};
use headrace::{Bucket, BucketInfo, CHUNK_BYTES, ListOptions, PutOptions};
use headrace_integration_tests::{Cluster, Content, KIB, PATIENCE, create_bucket_with, eventually};
use headrace_proto::unix_ms;

const SMALL_OBJECTS: u64 = 120;
const SMALL_BYTES: usize = 64 * KIB;
/// How many objects each turn replaces.
const TURNOVER: usize = 6;
const LONG_LIFE: Duration = Duration::from_secs(7 * 24 * 3600);
const SHORT_LIFE: Duration = Duration::from_secs(1);

struct Object {
    content: Content,
    is_pinned: bool,
    /// Each replica of an immutable object starts its time when the put reaches it.
    expires_ms: RangeInclusive<u64>,
}

pub struct Reserve {
    writer: Bucket,
    /// Its client makes no call between two checks.
    sleeper: Bucket,
    /// The small ones first, oldest first.
    objects: Vec<Object>,
    next_seed: u64,
}

impl Reserve {
    /// One that evicts when it is full, and an immutable one that refuses.
    pub async fn of_each_kind(cluster: &Cluster) -> [Self; 2] {
        [Self::fill(cluster, "reserve", false).await, Self::fill(cluster, "frozen-reserve", true).await]
    }

    async fn fill(cluster: &Cluster, name: &str, immutable: bool) -> Self {
        let lens = std::iter::repeat_n(SMALL_BYTES, SMALL_OBJECTS as usize).chain([CHUNK_BYTES + KIB]);
        let quota_bytes = Some(lens.clone().sum::<usize>() as u64 * u64::from(cluster.replicas) * 10 / 9);
        let settings =
            BucketInfo { name: name.into(), quota_bytes, immutable, keep_when_full: immutable, ..Default::default() };
        let writer = create_bucket_with(&cluster.client(), settings).await.with_timeout(PATIENCE);
        let sleeper = cluster.client().bucket(name).with_timeout(PATIENCE);
        let mut reserve = Self { writer, sleeper, objects: Vec::new(), next_seed: 0 };
        for len in lens {
            let object = reserve.put(len).await;
            reserve.objects.push(object);
        }
        reserve
    }

    /// Every fourth object is pinned, as is the large one, and every third has a time to live.
    async fn put(&mut self, len: usize) -> Object {
        let content = Content::new(self.next_seed, len);
        self.next_seed += 1;
        let (key, is_pinned) = (content.seed.to_string(), content.seed.is_multiple_of(4));
        let ttl = content.seed.is_multiple_of(3).then_some(LONG_LIFE);
        let expiry = || ttl.map_or(0, |ttl| unix_ms() + ttl.as_millis() as u64);
        let (earliest, options) = (expiry(), ttl.map_or(PutOptions::default(), |ttl| PutOptions::default().ttl(ttl)));
        assert_eq!(self.writer.put_with(&key, content.bytes(), options).await, Ok(true));
        let expires_ms = earliest..=expiry();
        if is_pinned {
            self.writer.pin(&key).await.unwrap().expect("it was just put");
        }
        Object { content, is_pinned, expires_ms }
    }

    /// Replaces the oldest objects, and lets a pinned one expire.
    pub async fn turn_over(&mut self) {
        for _ in 0..TURNOVER {
            let old = self.objects.remove(0);
            assert_eq!(self.writer.delete(&old.content.seed.to_string()).await, Ok(true));
            let object = self.put(SMALL_BYTES).await;
            self.objects.insert(SMALL_OBJECTS as usize - 1, object);
        }
        let (brief, options) = (Content::new(0, SMALL_BYTES), PutOptions::default().ttl(SHORT_LIFE));
        self.writer.put_with("brief", brief.bytes(), options).await.unwrap();
        self.writer.pin("brief").await.unwrap();
        eventually("it expires", async || self.writer.stat("brief").await.unwrap().is_none()).await;
    }

    /// The bucket has just its objects, each with its bytes, pin and expiry.
    pub async fn check(&self) {
        let name = self.sleeper.name();
        let checks = self.objects.iter().map(async |object| {
            let key = object.content.seed.to_string();
            let (bytes, head) = futures::join!(self.sleeper.get(&key), self.sleeper.stat(&key));
            object.content.check(&bytes.unwrap().unwrap_or_else(|| panic!("{name}/{key} is lost")));
            let head = head.unwrap().unwrap_or_else(|| panic!("{name}/{key} has no head"));
            assert!(
                head.pinned == object.is_pinned && object.expires_ms.contains(&head.expires_ms),
                "{name}/{key}: {head:?}"
            );
        });
        let (_, listed) =
            futures::join!(join_all(checks), self.sleeper.list(ListOptions::default()).try_collect::<Vec<_>>());
        assert_eq!(listed.unwrap().len(), self.objects.len(), "in the listing of {name}");
    }
}
