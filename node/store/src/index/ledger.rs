//! What the committer keeps beside the entries: their totals, and a little history.

use hashbrown::{HashMap, HashSet};
use headrace_proto::{BucketId, ChunkId, Partition};

use super::entry::{ChunkState, Entry};
use super::ghosts::Ghosts;
use crate::empties::EMPTY_OBJECT_BYTES;
use crate::segment::Segment;
use crate::{BucketUsage, record};

#[derive(Default)]
pub struct Ledger {
    /// Without `drive_bytes` and `live_bytes`, which the space knows.
    pub usage: HashMap<BucketId, BucketUsage>,
    pub chunks: u64,
    /// How many heads and living chunks each partition has.
    pub by_partition: HashMap<Partition, u64>,
    /// The drive space of the living chunks that each bucket has in each partition, where it has any.
    pub partition_bytes: HashMap<BucketId, HashMap<Partition, u64>>,
    /// How many unpinned ones each bucket has, if it has any.
    pub empty_objects: HashMap<BucketId, u64>,
    pub ghosts: Ghosts,
    pub removed_buckets: HashSet<BucketId>,
    /// Whether a head was removed or replaced since the last sync. A power cut could bring it back.
    pub has_unsynced_removal: bool,
}

impl Ledger {
    /// Counts an entry in (`sign` 1) or out (-1). `segment` is where its chunk lies.
    pub fn count(&mut self, sign: i64, id: ChunkId, is_head: bool, entry: &Entry, segment: Option<&Segment>) {
        let (bucket, key_bytes, partition) = (id.bucket, id.key.len(), id.partition());
        let usage = self.usage.entry(bucket).or_default();
        let add = |total: &mut u64, amount: usize| *total = total.wrapping_add_signed(sign * amount as i64);
        add(&mut usage.objects, is_head.into());
        if is_head || entry.state != ChunkState::Dead {
            add(self.by_partition.entry(partition).or_default(), 1);
        }
        if entry.head.size == 0 && entry.state == ChunkState::Pinned {
            add(&mut usage.pinned_bytes, EMPTY_OBJECT_BYTES as usize);
        } else if entry.head.size == 0 {
            let count = self.empty_objects.entry(bucket).or_default();
            add(count, 1);
            if *count == 0 {
                self.empty_objects.remove(&bucket);
            }
        }
        if let Some(segment) = segment {
            add(&mut self.chunks, 1);
            let footprint = record::footprint(entry.chunk_len(), key_bytes);
            segment.contents.count(sign, footprint, entry.state, entry.head.expires_ms);
            if entry.state != ChunkState::Dead {
                add(&mut usage.bytes, entry.chunk_len());
                let partitions = self.partition_bytes.entry(bucket).or_default();
                let bytes = partitions.entry(partition).or_default();
                add(bytes, footprint);
                if *bytes == 0 {
                    partitions.remove(&partition);
                }
                if partitions.is_empty() {
                    self.partition_bytes.remove(&bucket);
                }
            }
            if entry.state == ChunkState::Pinned {
                add(&mut usage.pinned_bytes, footprint);
            }
        }
        if *usage == BucketUsage::default() {
            self.usage.remove(&bucket);
        }
    }

    /// Takes in the totals of other entries.
    pub fn merge(&mut self, other: Self) {
        self.chunks += other.chunks;
        for (partition, count) in other.by_partition {
            *self.by_partition.entry(partition).or_default() += count;
        }
        for (bucket, partitions) in other.partition_bytes {
            let own = self.partition_bytes.entry(bucket).or_default();
            partitions.into_iter().for_each(|(partition, bytes)| *own.entry(partition).or_default() += bytes);
        }
        for (bucket, count) in other.empty_objects {
            *self.empty_objects.entry(bucket).or_default() += count;
        }
        for (bucket, BucketUsage { objects, bytes, pinned_bytes, .. }) in other.usage {
            let usage = self.usage.entry(bucket).or_default();
            usage.objects += objects;
            usage.bytes += bytes;
            usage.pinned_bytes += pinned_bytes;
        }
    }
}
