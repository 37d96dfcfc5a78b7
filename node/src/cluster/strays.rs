//! Hands what this node holds of other nodes' partitions over to them.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use futures::future::try_join_all;
use headrace_proto::{Error, Result, grpc::peer_client::PeerClient, locator::HandOver, placement::Map};
use headrace_store::Store;
use tokio::time::timeout;

use super::{
    disk::among,
    holdings::{Cursor, Holdings, pause_after, report},
    links::parcel,
    membership::Membership,
};
use crate::node::blocking;

/// Clients get this long to learn a new map before data moves, which spares them a retry.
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
                Err(error) => pause_after(&error),
            };
            let _ = timeout(pause, maps.changed()).await;
        }
    }

    /// Returns whether nothing had to be left.
    async fn hand_over_all(&self, map: &Map) -> Result<bool> {
        let (mut leaving, mut is_all, me) = (Vec::new(), true, map.index_of(self.id));
        for partition in blocking(&self.store, Store::partitions_in_use).await? {
            match map.hand_over(partition, me) {
                HandOver::Keep => {}
                HandOver::Wait => is_all = false,
                HandOver::To(_) => leaving.push(partition),
            }
        }
        // Most changes of the map leave most nodes nothing to hand over, and those do not read their index.
        let mut next = (!leaving.is_empty()).then_some(Cursor::START);
        let is_leaving = among(leaving);
        while let Some(cursor) = next {
            let mut page;
            (page, next) = self.holdings(is_leaving.clone(), cursor).await?;
            self.offer(map, &page).await?;
            let current = self.map();
            let me = current.index_of(self.id);
            page.retain(|partition| current.hand_over(partition, me) != HandOver::Keep);
            // Only what was offered, since clients may be leaving more here all the while.
            try_join_all(page.chunks.iter().map(|chunk| self.store.remove_chunk(chunk.id.id()))).await?;
            let heads = page.heads.iter().map(|(_, at, head)| self.store.detach_head(at.bucket, &at.key, head.version));
            try_join_all(heads).await?;
        }
        if is_all {
            self.mark_if_drained(map).await?;
        }
        Ok(is_all)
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
