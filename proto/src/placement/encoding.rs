//! The map's form in etcd, on disk and on the wire.

use std::collections::HashSet;

use super::{MAX_REPLICAS, Map, Placement};
use crate::{
    Partition,
    versioned::{self, Unreadable},
};

const FORMAT_VERSION: u8 = 1;

/// Why bytes are not a usable map.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidMap {
    #[error("the cluster map has format version {0}, but this program reads {FORMAT_VERSION}; upgrade it")]
    Version(u8),
    #[error("the cluster map is damaged: {0}")]
    Damaged(&'static str),
}

impl Map {
    pub fn encode(&self) -> Vec<u8> {
        versioned::encode(FORMAT_VERSION, self)
    }

    /// Reads a map and checks it, so that none of its indices is out of range.
    pub fn decode(bytes: &[u8]) -> Result<Self, InvalidMap> {
        let map: Self = versioned::decode(FORMAT_VERSION, bytes).map_err(|error| match error {
            Unreadable::Version(version) => InvalidMap::Version(version),
            Unreadable::Damaged => InvalidMap::Damaged("it does not parse"),
        })?;
        map.validate()?;
        Ok(map)
    }

    /// Checks what every user of a map relies on.
    pub fn validate(&self) -> Result<(), InvalidMap> {
        require((1..=MAX_REPLICAS).contains(&self.replicas), "its number of replicas is out of range")?;
        require(self.members.len() < usize::from(u16::MAX), "it has too many members")?;
        let ids: HashSet<_> = self.members.iter().map(|member| member.id.0).collect();
        require(ids.len() == self.members.len(), "it lists a member twice")?;
        let rows = self.placements.len();
        require(rows.is_power_of_two() && rows <= Partition::COUNT, "it has a wrong number of partitions")?;
        self.placements.iter().try_for_each(|placement| self.validate_placement(placement))
    }

    fn validate_placement(&self, placement: &Placement) -> Result<(), InvalidMap> {
        let Placement { owners, homes, term } = placement;
        // The owners may still be those from before the replicas were lowered.
        let fits = owners.len() <= 2 * usize::from(MAX_REPLICAS) && homes.len() <= self.replicas.into();
        require(fits, "a partition has too many owners")?;
        require(owners.first().is_some_and(|first| first.complete), "a partition has no complete first owner")?;
        require(
            self.are_distinct_members(owners.iter().map(|owner| owner.member))
                && self.are_distinct_members(homes.iter().copied()),
            "a partition names an unknown member, or one twice",
        )?;
        require(
            (owners[0].since..=self.epoch).contains(term) && owners.iter().all(|owner| owner.since <= self.epoch),
            "a partition's epochs are out of order",
        )
    }

    fn are_distinct_members(&self, indices: impl Iterator<Item = u16> + Clone) -> bool {
        indices.clone().enumerate().all(|(position, index)| {
            usize::from(index) < self.members.len() && indices.clone().take(position).all(|other| other != index)
        })
    }
}

fn require(holds: bool, fault: &'static str) -> Result<(), InvalidMap> {
    if holds { Ok(()) } else { Err(InvalidMap::Damaged(fault)) }
}
