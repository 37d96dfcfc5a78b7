//! The map: which nodes own each partition. The `headrace-cluster` crate decides how it changes.

mod encoding;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

pub use self::encoding::InvalidMap;
use crate::{ClusterId, NodeId, Partition};

/// The most replicas that a cluster keeps.
pub const MAX_REPLICAS: u8 = 3;

/// One version of a cluster's membership and placement.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Map {
    /// Grows with each change.
    pub epoch: u64,
    pub cluster: ClusterId,
    pub replicas: u8,
    /// Placements name members by their index here, which holds for this epoch only.
    pub members: Vec<Member>,
    /// The nodes that could vouch for the previous map. This one is settled once half of them have it on disk.
    pub previous_voters: Vec<NodeId>,
    /// One per partition. A shorter table, whose length is a power of two, repeats.
    pub placements: Vec<Placement>,
}

/// A node, as the map knows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub id: NodeId,
    /// Drawn anew with each data folder, so that a node which lost its heads is not taken to have them.
    pub incarnation: u64,
    pub name: String,
    /// The control plane's `host:port`.
    pub address: String,
    pub zone: String,
    pub capacity_bytes: u64,
    pub state: MemberState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MemberState {
    Up,
    /// Serves what it owns while that moves to the others.
    Draining,
    /// Stopping, or without a lease. It may still answer for partitions that nobody could take over.
    Absent,
}

/// Where one partition is and where it belongs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    /// The nodes that take its writes. The first is complete and orders them.
    pub owners: SmallVec<Owner, 3>,
    /// The members that will own it once all moves end and all absent nodes return.
    pub homes: SmallVec<u16, 3>,
    /// The epoch at which the first owner became first.
    pub term: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    /// An index into [`Map::members`].
    pub member: u16,
    /// The epoch at which it gained the partition.
    pub since: u64,
    /// False for a newcomer that is still copying.
    pub complete: bool,
}

impl Placement {
    /// A member's entry among the owners. `None` stands for a node that the map does not list.
    pub fn owner(&self, member: Option<u16>) -> Option<&Owner> {
        self.owners.iter().find(|owner| Some(owner.member) == member)
    }
}

impl Map {
    /// The map of a node that runs without etcd.
    pub fn lone(cluster: ClusterId, member: Member) -> Self {
        let owner = Owner { member: 0, since: 1, complete: true };
        let placement = Placement { owners: [owner].into(), homes: [0].into(), term: 1 };
        let (members, placements) = (vec![member], vec![placement]);
        Self { epoch: 1, cluster, replicas: 1, members, previous_voters: Vec::new(), placements }
    }

    #[inline]
    pub fn placement(&self, partition: Partition) -> &Placement {
        &self.placements[partition.index() & (self.placements.len() - 1)]
    }

    /// The nodes that take a partition's writes, newcomers included. Never empty; the first serves its heads.
    #[inline]
    pub fn owners(&self, partition: Partition) -> &[Owner] {
        &self.placement(partition).owners
    }

    /// The node that orders a partition's writes and serves its heads.
    #[inline]
    pub fn first_owner(&self, partition: Partition) -> &Member {
        self.member(self.owners(partition)[0].member)
    }

    pub fn owns_nothing(&self, node: NodeId) -> bool {
        self.placements.iter().flat_map(|row| &row.owners).all(|owner| self.member(owner.member).id != node)
    }

    #[inline]
    pub fn member(&self, index: u16) -> &Member {
        &self.members[usize::from(index)]
    }

    #[inline]
    pub fn index_of(&self, node: NodeId) -> Option<u16> {
        self.members.iter().position(|member| member.id == node).map(|index| index as u16)
    }

    /// Where a node is listed with this data folder.
    pub fn index_of_incarnation(&self, node: NodeId, incarnation: u64) -> Option<u16> {
        self.index_of(node).filter(|&index| self.member(index).incarnation == incarnation)
    }
}

/// A fixed pseudo-random score for a node and a partition: SplitMix64's finalizer.
#[inline]
pub fn affinity(partition: Partition, node: NodeId) -> u64 {
    let mut bits = node.0 as u64 ^ u64::from(partition.0).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}
