//! What a node of a cluster reports of its buckets' quotas, and the limits that it is given in return.

use headrace_proto::{BucketId, Partition, unix_ms};

use crate::Store;

/// One bucket with a quota, on this node. All are drive bytes.
#[derive(Clone, Copy, Debug)]
pub struct QuotaUsage {
    pub bucket: BucketId,
    /// What is live, with each partition's bytes times its weight.
    pub counted_bytes: u64,
    /// Rises with each write and falls with each removal. A copy from another node leaves it as it is.
    pub level_bytes: i64,
    /// What a writer waits for.
    pub wanted_bytes: u64,
}

/// How far a bucket's [level](QuotaUsage::level_bytes) may rise.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub level_bytes: i64,
    /// Whether writers beyond it evict or fail. Otherwise they wait for the next limit.
    pub is_final: bool,
}

impl Store {
    pub fn quota_usage(&self, weight: impl Fn(Partition) -> f64) -> Vec<QuotaUsage> {
        // No batch is half applied while this is held.
        let ledger = self.shared().index.ledger.lock();
        let mut usage = self.shared().space.quota_usage(unix_ms());
        for usage in &mut usage {
            // The partitions' bytes include what has expired, so they give only the proportion.
            let Some(partitions) = ledger.partition_bytes.get(&usage.bucket) else { continue };
            let weighted: f64 = partitions.iter().map(|(&partition, &bytes)| bytes as f64 * weight(partition)).sum();
            let proportion = weighted / partitions.values().sum::<u64>() as f64;
            usage.counted_bytes = (usage.counted_bytes as f64 * proportion) as u64;
        }
        usage
    }

    pub fn set_limits(&self, limits: impl IntoIterator<Item = (BucketId, Limit)>) {
        self.shared().space.set_limits(limits);
    }

    /// Ends when a writer has begun to wait for a higher limit, even if that was before this call.
    pub async fn limit_wanted(&self) {
        self.shared().space.limit_wanted.notified().await;
    }
}
