//! Hands what this node holds of other nodes' partitions over to them.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use futures::future::try_join_all;
use headrace_proto::{
    Error, Partition, Result,
    grpc::peer_client::PeerClient,
    placement::{Map, MemberState},
};
use headrace_store::Store;
use tokio::time::timeout;

use super::{
    disk::among,
    holdings::{Cursor, Holdings, RETRY_PAUSE, report},
    links::parcel,
    membership::Membership,
};
use crate::node::blocking;

/// Clients get this long to learn a new map, before data leaves the place where the old one has it.
const CLIENT_LAG: Duration = Duration::from_secs(1);
/// A client that cannot reach an owner leaves data on a stand-in without any change of the map.
const SHORTEST_REST: Duration = Duration::from_secs(10);
const LONGEST_REST: Duration = Duration::from_secs(600);
/// Between those two, a search takes one part in this many of the time. One that finds strays reads the whole index.
const REST_FACTOR: u32 = 50;

impl Membership {
    pub async fn hand_over_strays(&self) {
        let mut maps = self.map.subscribe();
        loop {
            let map = maps.borrow_and_update().clone();
            // By an outdated map, this node would send away what it now owns.
            if timeout(CLIENT_LAG, maps.changed()).await.is_ok() {
                continue;
            }
            let started = Instant::now();
            let pause = match self.hand_over_all(&map).await {
                Ok(is_all) => {
                    self.progress.send_modify(|progress| progress.strays_gone_in = if is_all { map.epoch } else { 0 });
                    (started.elapsed() * REST_FACTOR).clamp(SHORTEST_REST, LONGEST_REST)
                }
                Err(_) => RETRY_PAUSE,
            };
            let _ = timeout(pause, maps.changed()).await;
        }
    }

    /// Returns whether nothing had to be left. While a partition lacks an owner, a stray may be the copy that it lacks.
    async fn hand_over_all(&self, map: &Map) -> Result<bool> {
        let is_whole = |partition| {
            let placement = map.placement(partition);
            let is_at_home = |home: &u16| placement.owner(Some(*home)).is_some_and(|owner| owner.complete);
            placement.homes.iter().all(|home| is_at_home(home) && map.member(*home).state != MemberState::Absent)
        };
        let in_use = blocking(&self.store, Store::partitions_in_use).await?;
        let held = in_use.into_iter().filter(|&partition| self.is_stranger(map, partition));
        let (leaving, staying): (Vec<_>, Vec<_>) = held.partition(|&partition| is_whole(partition));
        // Most changes of the map leave most nodes nothing to hand over, and those do not read their index.
        let mut next = (!leaving.is_empty()).then_some(Cursor::START);
        let is_leaving = among(leaving);
        while let Some(cursor) = next {
            let mut page;
            (page, next) = self.holdings(is_leaving.clone(), cursor).await?;
            self.offer(map, &page).await?;
            let current = self.map();
            page.retain(|partition| self.is_stranger(&current, partition));
            // Only what was offered, since clients may be leaving more here all the while.
            try_join_all(page.chunks.iter().map(|chunk| self.store.remove_chunk(chunk.id.id()))).await?;
            let heads = page.heads.iter().map(|(_, at, head)| self.store.detach_head(at.bucket, &at.key, head.version));
            try_join_all(heads).await?;
        }
        if staying.is_empty() {
            self.mark_if_drained(map).await?;
        }
        Ok(staying.is_empty())
    }

    /// Whether this node neither owns the partition nor is to get it back.
    fn is_stranger(&self, map: &Map, partition: Partition) -> bool {
        let placement = map.placement(partition);
        let mut members = placement.owners.iter().map(|owner| owner.member).chain(placement.homes.iter().copied());
        members.all(|member| map.member(member).id != self.id)
    }

    /// Returns once the homes of everything on the page have it.
    async fn offer(&self, map: &Map, page: &Holdings) -> Result<()> {
        let homes: BTreeSet<_> =
            page.partitions().flat_map(|partition| map.placement(partition).homes.clone()).collect();
        let calls = homes.into_iter().map(|home| async move {
            let (node, mut theirs) = (map.member(home).id, page.clone());
            theirs.retain(|partition| map.placement(partition).homes.contains(&home));
            let taken = PeerClient::new(self.channel_to(node)?).take_holdings(parcel(node, &(self.id, theirs))).await;
            taken.map_err(Error::from).inspect_err(|error| report(error, "hand data to", node))
        });
        try_join_all(calls).await.map(drop)
    }
}
