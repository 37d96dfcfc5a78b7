//! The heads of read-through buckets: when the origin is asked, and what becomes of a version that it has replaced.

use std::time::Duration;

use futures::future::try_join_all;
use headrace::telemetry::Span;
use headrace_proto::{ChunkId, Head, Result, Version, grpc::BucketInfo, unix_ms};
use headrace_store::{Change, ChunkState, Holding};

use crate::{node::Node, sweeper::Scans};

const SWEEP_PAGE_ROWS: usize = 4096;

/// When a copy that is cached at `now_ms` expires.
pub fn expiry(bucket: &BucketInfo, now_ms: u64) -> u64 {
    bucket.ttl_ms.map_or(0, |ttl_ms| now_ms.saturating_add(ttl_ms))
}

impl Node {
    /// The head of a key, as fresh as the bucket asks.
    pub async fn head_from_origin(&self, bucket: &BucketInfo, key: &str) -> Result<Option<Head>> {
        let age_ms = |head: &Head| unix_ms().checked_sub(head.written_ms).unwrap_or(u64::MAX);
        let is_fresh = |head: &Head| bucket.policy().trusts_head(age_ms(head));
        let head = match self.store.head(bucket.bucket_id(), key)?.filter(is_fresh) {
            Some(head) => Some(head),
            None => self.check_head(bucket, key).await?,
        };
        Ok(head.inspect(|head| self.origins.sizes.note(head.version, head.size)))
    }

    /// Checks a key again after a reader found that the origin no longer sends `version`. Returns whether it is gone.
    pub async fn doubt_head(&self, bucket: &BucketInfo, key: &str, version: Version) -> Result<bool> {
        let is_doubted = |head: Head| head.version == version;
        Ok(self.store.head(bucket.bucket_id(), key)?.is_some_and(is_doubted)
            && !self.check_head(bucket, key).await?.is_some_and(is_doubted))
    }

    /// Asks the origin. Checks are never shared, since one that began before a get did may miss a change.
    pub async fn check_head(&self, bucket: &BucketInfo, key: &str) -> Result<Option<Head>> {
        let (source, owned_key, asked_ms) = (self.source(bucket).await?, key.to_owned(), unix_ms());
        let describe = self.on_tokio(async move { source.describe(&owned_key).await });
        let described = Span::step("origin check").run(describe).await?;
        described.iter().try_for_each(|description| description.check(bucket.policy()))?;
        let modified_ms = described.as_ref().map(|description| description.modified_ms);
        // Where every get checks, the time of this check would make an unchanged object look new each time.
        let is_always_checked = !bucket.policy().trusts_head(0);
        let shown = |head: Head| Head {
            written_ms: modified_ms.filter(|_| is_always_checked).unwrap_or(head.written_ms),
            ..head
        };
        let found = described.map(|description| Head {
            version: description.version(key),
            size: description.size,
            written_ms: asked_ms,
            expires_ms: expiry(bucket, asked_ms),
            ..Head::default()
        });

        let _turn = self.origins.head_turn(bucket, key).await;
        let stored = self.store.head(bucket.bucket_id(), key)?;
        let (change, current) = match (stored, found) {
            (None, None) => return Ok(None),
            (Some(old), Some(new)) if old.version == new.version => {
                let head = Head { written_ms: asked_ms, ..old };
                if !bucket.policy().times_checks() || old.written_ms == asked_ms {
                    return Ok(Some(shown(head)));
                }
                (Change::Update(head), Some(head))
            }
            // A check that began later has answered first.
            (Some(old), _) if (asked_ms + 1..=unix_ms()).contains(&old.written_ms) => return Ok(found.map(shown)),
            (_, Some(new)) => (Change::Put(new), found),
            (Some(_), None) => (Change::Delete, None),
        };
        self.write_head(bucket, key.into(), change).await?;
        if let Some(old) = stored.filter(|old| old.pinned && current.is_none_or(|new| new.version != old.version)) {
            let (peers, bucket, key) = (self.peers.clone(), bucket.clone(), key.to_owned());
            self.runtime.spawn(async move { peers.evict_version(&bucket, &key, old.version).await });
        }
        Ok(current.map(shown))
    }

    /// Drops heads that have had no chunk here for `patience`, which eviction would never meet, and lets chunks
    /// whose head is elsewhere expire.
    pub async fn sweep_read_through(&self, patience: Duration, scans: &mut Scans) -> Result<()> {
        let buckets: Vec<_> =
            self.cluster.catalog().buckets().filter(|bucket| bucket.policy().has_origin()).cloned().collect();
        for bucket in &buckets {
            let (id, mut after) = (bucket.bucket_id(), None);
            loop {
                let page;
                (page, after) = scans
                    .run(&self.store, move |store| store.holdings(id, "", after.as_ref(), SWEEP_PAGE_ROWS))
                    .await?;
                try_join_all(page.iter().map(|holding| self.sweep_one(bucket, holding, patience))).await?;
                if after.is_none() {
                    break;
                }
            }
        }
        Ok(())
    }

    async fn sweep_one(&self, bucket: &BucketInfo, holding: &Holding, patience: Duration) -> Result<bool> {
        let (chunk, age_ms) = (holding.id.id(), unix_ms().saturating_sub(holding.written_ms));
        let stored = || {
            Ok::<_, headrace_proto::Error>(
                self.store.head(chunk.bucket, chunk.key)?.filter(|head| head.version == chunk.version),
            )
        };
        if holding.head.is_none() {
            let is_due = holding.state == ChunkState::Live && bucket.ttl_ms.is_some_and(|ttl_ms| age_ms > ttl_ms);
            return Ok(is_due && stored()?.is_none() && self.store.remove_chunk(chunk).await?);
        }
        if holding.len > 0 || age_ms <= patience.as_millis() as u64 {
            return Ok(false);
        }
        let _turn = self.origins.head_turn(bucket, chunk.key).await;
        let is_bare = |head: &Head| {
            !head.pinned && !(0..head.chunk_count()).any(|index| self.store.has_chunk(ChunkId { index, ..chunk }))
        };
        if stored()?.filter(is_bare).is_none() {
            return Ok(false);
        }
        // Not through `write_head`, which would retire the chunks on other nodes.
        let change = Change::DeleteVersion(chunk.version);
        self.store
            .write_head(headrace_store::HeadWrite { bucket: chunk.bucket, key: chunk.key.into(), change, sync: false })
            .await
    }
}
