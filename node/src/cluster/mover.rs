//! Brings data to its owners: fetches the partitions that this node has gained, and hands over what it holds of others.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, future::try_join_all, stream::FuturesUnordered};
use headrace_proto::{
    Error, Kind, NodeId, Partition, Result,
    grpc::peer_client::PeerClient,
    placement::{Map, MemberState},
};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::{
    disk::among,
    driver::Event,
    holdings::{self, Cursor, Holdings},
    layout,
    links::parcel,
    membership::Membership,
};
use crate::node::{Node, blocking};

const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// Clients get this long to learn a new map, before data leaves the place where the old one has it.
const CLIENT_LAG: Duration = Duration::from_secs(1);
/// A client that cannot reach an owner leaves data on a stand-in without any change of the map.
const STRAY_SEARCH_PERIOD: Duration = Duration::from_secs(600);

/// Asks for one page of `ListHoldings`.
#[derive(Serialize, Deserialize)]
pub struct Listing {
    epoch: u64,
    partitions: Vec<Partition>,
    cursor: Cursor,
}

/// Runs for as long as the node does.
pub async fn move_data(node: Arc<Node>) {
    if let Ok(membership) = node.cluster.membership() {
        tokio::join!(fetch_gained(&node, membership), membership.hand_over_strays());
    }
}

/// Makes one pass at a time over each first owner's index.
async fn fetch_gained(node: &Node, membership: &Membership) {
    let mut changes = membership.chunks_wanted.subscribe();
    let (mut passes, mut busy) = (FuturesUnordered::new(), BTreeSet::new());
    loop {
        let mut by_source = BTreeMap::<_, Vec<_>>::new();
        changes.mark_unchanged();
        membership.chunks_wanted.send_if_modified(|wanted| {
            let map = membership.map();
            let me = membership.index_in(&map);
            wanted.retain(|&partition, &mut since| {
                let owners = map.owners(partition);
                let source = map.member(owners[0].member).id;
                let is_needed = owners.iter().any(|it| Some(it.member) == me && it.since == since && !it.complete);
                if is_needed && !busy.contains(&source) {
                    by_source.entry(source).or_default().push((partition, since));
                }
                is_needed && busy.contains(&source)
            });
            false
        });
        for (source, partitions) in by_source {
            busy.insert(source);
            passes.push(fetch_or_put_back(node, membership, source, partitions));
        }
        tokio::select! {
            _ = changes.changed() => {}
            Some(source) = passes.next() => { busy.remove(&source); }
        }
    }
}

async fn fetch_or_put_back(
    node: &Node,
    membership: &Membership,
    source: NodeId,
    partitions: Vec<(Partition, u64)>,
) -> NodeId {
    match fetch_all(node, membership, source, partitions.iter().map(|(partition, _)| *partition).collect()).await {
        Ok(()) => membership.tell(Event::ChunksCopied(partitions)).await,
        Err(error) => {
            report(&error, "copy from", source);
            sleep(RETRY_PAUSE).await;
            membership.chunks_wanted.send_modify(|wanted| {
                partitions.into_iter().for_each(|(partition, since)| _ = wanted.entry(partition).or_insert(since));
            });
        }
    }
    source
}

async fn fetch_all(node: &Node, membership: &Membership, source: NodeId, partitions: Vec<Partition>) -> Result<()> {
    let mut peer = PeerClient::new(membership.channel_to(source)?);
    let mut listing = Listing { epoch: membership.map().epoch, partitions, cursor: Cursor::START };
    loop {
        let reply = peer.list_holdings(parcel(source, &listing)).await?.into_inner();
        let (mut page, next): (Holdings, Option<Cursor>) = layout::decode(&reply.body)?;
        // A drain may have been cancelled meanwhile.
        let map = membership.map();
        page.retain(|partition| map.owners(partition).iter().any(|owner| map.member(owner.member).id == node.id));
        holdings::take(node, source, page).await?;
        let Some(cursor) = next else { return Ok(()) };
        listing.cursor = cursor;
    }
}

fn report(error: &Error, action: &str, node: NodeId) {
    match error.kind() {
        Kind::Moved | Kind::Unavailable => tracing::debug!(%node, %error, "cannot {action} another node yet"),
        _ => tracing::warn!(%node, %error, "cannot {action} another node; trying again"),
    }
}

impl Membership {
    /// Answers `ListHoldings`. From the newcomer's map on, clients that do not write to it are turned away here.
    pub async fn list_for_newcomer(&self, listing: Listing) -> Result<(Holdings, Option<Cursor>)> {
        let Listing { epoch, partitions, cursor } = listing;
        let mut maps = self.map.subscribe();
        let _ = timeout(RETRY_PAUSE, maps.wait_for(|map| map.epoch >= epoch)).await;
        let map = self.map();
        let me = self.index_in(&map);
        let is_held = |at: &Partition| map.owners(*at).iter().any(|owner| Some(owner.member) == me && owner.complete);
        if map.epoch < epoch || !partitions.iter().all(is_held) {
            return Err(super::map_has_changed());
        }
        self.holdings(among(partitions), cursor).await
    }

    async fn hand_over_strays(&self) {
        let mut maps = self.map.subscribe();
        loop {
            let map = maps.borrow_and_update().clone();
            // By an outdated map, this node would send away what it now owns.
            if timeout(CLIENT_LAG, maps.changed()).await.is_ok() {
                continue;
            }
            let pause = match self.hand_over_all(&map).await {
                Ok(is_all) => {
                    self.progress.send_modify(|progress| progress.strays_gone_in = if is_all { map.epoch } else { 0 });
                    STRAY_SEARCH_PERIOD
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
            let is_at_home = |home: &u16| placement.owners.iter().any(|owner| owner.member == *home && owner.complete);
            placement.homes.iter().all(|home| is_at_home(home) && map.member(*home).state != MemberState::Absent)
        };
        let strange: Vec<_> = Partition::all().filter(|&partition| self.is_stranger(map, partition)).collect();
        let is_strange = among(strange.iter().copied());
        let (mut next, mut had_heads, mut is_all) = ((!strange.is_empty()).then_some(Cursor::START), false, true);
        while let Some(cursor) = next {
            let mut page;
            (page, next) = self.holdings(is_strange.clone(), cursor).await?;
            is_all &= page.partitions().all(is_whole);
            page.retain(is_whole);
            had_heads |= !page.heads.is_empty();
            self.offer(map, &page).await?;
            let current = self.map();
            page.retain(|partition| self.is_stranger(&current, partition));
            try_join_all(page.chunks.iter().map(|chunk| self.store.remove_chunk(chunk.id.id()))).await?;
        }
        if had_heads {
            let (current, catalogs) = (self.map(), self.catalogs.clone());
            let is_dropped = among(strange.into_iter().filter(|&at| is_whole(at) && self.is_stranger(&current, at)));
            blocking(&self.store, move |store| store.drop_partition_heads(is_dropped, |id| !catalogs.is_unordered(id)))
                .await?;
        }
        Ok(is_all)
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
