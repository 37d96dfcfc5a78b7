//! Finds the chunks that were replaced while this node did not own their partition.
//!
//! Nobody told it of those, so they look live. Until they are marked dead, the partition's other owners count it
//! against the quotas alone, or these would seem fuller than they are.

use std::collections::BTreeMap;

use headrace_proto::{Partition, Result, placement::Map, unix_ms};
use headrace_store::Store;
use tokio::time::timeout;

use super::{holdings::RETRY_PAUSE, membership::Membership};
use crate::{
    node::{Node, blocking},
    sweeper,
};

/// Each partition that had data here when this node gained it, with a time from before then.
pub type Regained = BTreeMap<Partition, u64>;

pub async fn sweep_regained(node: &Node, membership: &Membership) {
    let (mut maps, mut seen_epoch) = (membership.map.subscribe(), membership.saved_epoch);
    loop {
        let map = maps.borrow_and_update().clone();
        match follow(node, membership, &map, seen_epoch).await {
            Ok(()) => {
                seen_epoch = map.epoch;
                let _ = maps.changed().await;
            }
            // The store says why it fails.
            Err(_) => drop(timeout(RETRY_PAUSE, maps.changed()).await),
        }
    }
}

async fn follow(node: &Node, membership: &Membership, map: &Map, seen_epoch: u64) -> Result<()> {
    let me = membership.index_in(map);
    let owner = |partition| map.placement(partition).owner(me);
    let is_gained = |partition: &Partition| owner(*partition).is_some_and(|owner| owner.since > seen_epoch);
    if Partition::all().any(|partition| is_gained(&partition)) {
        // A client may have had the map before this node, and may still be writing the rest of what it sent then.
        let before_ms = unix_ms() - membership.timing.fence.as_millis() as u64;
        for partition in blocking(&node.store, Store::partitions_in_use).await?.into_iter().filter(is_gained) {
            membership.regained.lock().entry(partition).or_insert(before_ms);
        }
    }
    membership.regained.lock().retain(|&partition, _| owner(partition).is_some());
    let regained = membership.regained.lock().clone();
    // One pass over the index serves them all, and needs their heads.
    if !regained.is_empty() && regained.keys().all(|&partition| owner(partition).is_some_and(|owner| owner.complete)) {
        sweeper::sweep_chunks_from_before(node, move |partition| regained.get(&partition).copied()).await?;
        membership.regained.lock().clear();
    }
    Ok(())
}
