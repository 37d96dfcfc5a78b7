//! Fetches what the partitions that this node has gained hold, and answers other nodes that do so.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, stream::FuturesUnordered};
use headrace_proto::{NodeId, Partition, Result, grpc::peer_client::PeerClient};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::{
    disk::among,
    driver::Event,
    holdings::{self, Cursor, Holdings, RETRY_PAUSE, pause_after, report},
    links::{parcel, read_body},
    membership::Membership,
};
use crate::node::Node;

/// Asks for one page of `ListHoldings`.
#[derive(Serialize, Deserialize)]
pub struct Listing {
    epoch: u64,
    partitions: Vec<Partition>,
    cursor: Cursor,
}

/// Makes one pass at a time over each first owner's index.
pub async fn fetch_gained(node: &Node, membership: &Membership) {
    let mut changes = membership.chunks_wanted.subscribe();
    let (mut passes, mut busy) = (FuturesUnordered::new(), BTreeSet::new());
    loop {
        let mut by_source = BTreeMap::<_, Vec<_>>::new();
        changes.mark_unchanged();
        membership.chunks_wanted.send_if_modified(|wanted| {
            let map = membership.map();
            let me = membership.index_in(&map);
            wanted.retain(|&partition, &mut since| {
                let source = map.first_owner(partition).id;
                let is_needed = map.placement(partition).owner(me).is_some_and(|it| it.since == since && !it.complete);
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
            sleep(pause_after(&error)).await;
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
        let (mut page, next): (Holdings, Option<Cursor>) = read_body(&reply.body)?;
        // A drain may have been cancelled meanwhile.
        let map = membership.map();
        let me = membership.index_in(&map);
        page.retain(|partition| map.placement(partition).owner(me).is_some());
        holdings::take(node, source, page).await?;
        let Some(cursor) = next else { return Ok(()) };
        listing.cursor = cursor;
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
        let is_held = |at: &Partition| map.placement(*at).owner(me).is_some_and(|owner| owner.complete);
        if map.epoch < epoch || !partitions.iter().all(is_held) {
            return Err(super::map_has_changed());
        }
        self.holdings(among(partitions), cursor).await
    }
}
