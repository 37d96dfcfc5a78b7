//! Whether a request may be answered, given the map that its client went by.
//!
//! The fence covers ordered heads. These rules cover chunks and all other heads, which any node may hold.

use headrace_proto::{Error, Kind, Partition, Result, placement::Map};

use crate::rules::Rule;

pub const FENCED: &str = "it is fenced: neither etcd nor most other nodes confirm that its map is current";

/// Lets a node answer with a miss, a listing or a removal. Under a newer map than its client's, it may have handed over
/// what is sought.
pub fn check_client_map(client_epoch: u64, own_epoch: u64, is_own_confirmed: bool) -> Result<()> {
    check(client_epoch >= own_epoch || !Rule::MissUnderNewestMap.holds(), is_own_confirmed)
}

/// The oldest map by which a client may write to a partition on member `me`. An older one lacks one of the owners,
/// or takes `me` for a stand-in although it may be leaving.
pub fn oldest_route(map: &Map, me: Option<u16>, partition: Partition) -> u64 {
    let placement = map.placement(partition);
    match placement.owner(me) {
        Some(_) => placement.owners.iter().map(|owner| owner.since).max().unwrap_or(0),
        None => map.epoch,
    }
}

/// Lets a node acknowledge a write or a pin. What it has stored before this passes, any later newcomer finds.
pub fn check_route(client_epoch: u64, oldest_route: u64, is_own_confirmed: bool) -> Result<()> {
    check(client_epoch >= oldest_route || !Rule::WriteToEveryOwner.holds(), is_own_confirmed)
}

fn check(is_recent: bool, is_own_confirmed: bool) -> Result<()> {
    if !is_recent {
        return Err(Error::new(Kind::Moved, "the map has changed"));
    }
    // The cluster may have left this node behind.
    if is_own_confirmed { Ok(()) } else { Err(Error::unavailable(FENCED)) }
}
