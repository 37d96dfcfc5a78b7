//! What a cluster keeps in etcd, and the form of the small values that nodes store.

use std::{collections::BTreeMap, time::Duration};

use headrace_cluster::{Mark, View};
use headrace_proto::{
    ClusterId, Error, NodeId, Result,
    placement::{MAX_REPLICAS, Map, Member},
    versioned::{self, Unreadable},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::catalog::Catalog;

/// Of stored values, which later releases must still read.
const FORMAT_VERSION: u8 = 1;

/// Of registrations, which end with their node. Nodes that cannot work together have different ones.
const REGISTRATION_VERSION: u8 = 2;

// Keys, after the cluster's prefix.
pub const CHARTER: &str = "cluster";
pub const MAP: &str = "map";
pub const CATALOG: &str = "catalog";
/// These two repeat a number from the large values, in decimal, so that nodes can check it cheaply.
pub const EPOCH: &str = "epoch";
pub const CATALOG_REVISION: &str = "catalog-revision";
/// What an operator has set, in decimal.
pub const REPLICAS: &str = "replicas";
/// These two are followed by a node's id.
pub const NODES: &str = "nodes/";
pub const MARKS: &str = "marks/";

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    versioned::encode(FORMAT_VERSION, value)
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    versioned::decode(FORMAT_VERSION, bytes).map_err(|_| unreadable())
}

fn unreadable() -> Error {
    Error::invalid("a cluster record is damaged or in an unknown format; run one release on all nodes")
}

pub fn decode_map(bytes: &[u8]) -> Result<Map> {
    Map::decode(bytes).map_err(|error| Error::invalid(error.to_string()))
}

/// What all nodes of a cluster must agree on for good.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Charter {
    pub cluster: ClusterId,
    /// Of the first map only.
    pub replicas: u8,
    pub fence: Duration,
}

/// Written to a data folder when it first joins.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub charter: Charter,
    pub incarnation: u64,
}

/// What a running node keeps under its lease.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Registration {
    pub cluster: ClusterId,
    pub member: Member,
    /// Names the process.
    pub run: u64,
    /// Names the machine, until it reboots.
    pub boot: String,
}

impl Registration {
    /// Whether a process that listens at `address` on the machine `boot` can be sure that this one has ended.
    pub fn has_ended_for(&self, boot: &str, address: &str) -> bool {
        self.boot == boot && self.member.address == address
    }

    pub fn encode(&self) -> Vec<u8> {
        versioned::encode(REGISTRATION_VERSION, self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        versioned::decode(REGISTRATION_VERSION, bytes).map_err(|error| match error {
            Unreadable::Version(1) => Error::unavailable(
                "a node of release 0.1.0 is running, which this one cannot work with; stop all nodes, and then start \
                 them with this release",
            ),
            _ => unreadable(),
        })
    }
}

/// A cluster's keys at one revision of etcd.
#[derive(Default)]
pub struct Contents {
    pub charter: Option<Charter>,
    /// These two are for the reader to take.
    pub map: Option<Map>,
    pub catalog: Option<Catalog>,
    pub summary: Summary,
    pub registrations: BTreeMap<NodeId, Registration>,
    marks: BTreeMap<NodeId, Mark>,
    replicas: Option<u8>,
}

/// Enough to tell whether a copy of the contents has fallen behind.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Summary {
    pub cluster: Option<ClusterId>,
    pub epoch: u64,
    pub catalog_revision: u64,
    pub registrations: usize,
    pub marks: usize,
}

impl Contents {
    /// Takes in one key, without the prefix. No `value` means that it was deleted.
    pub fn set(&mut self, key: &str, value: Option<&[u8]>) -> Result<()> {
        match key {
            CHARTER => {
                self.charter = value.map(decode).transpose()?;
                self.summary.cluster = self.charter.map(|charter| charter.cluster);
            }
            MAP => self.map = value.map(decode_map).transpose()?,
            CATALOG => self.catalog = value.map(Catalog::decode).transpose()?,
            EPOCH => self.summary.epoch = number(value),
            CATALOG_REVISION => self.summary.catalog_revision = number(value),
            REPLICAS => self.replicas = u8::try_from(number(value)).ok().filter(|it| (1..=MAX_REPLICAS).contains(it)),
            _ if let Some(id) = key.strip_prefix(NODES) => {
                let registration = value.map(Registration::decode).transpose()?;
                self.summary.registrations = put(&mut self.registrations, id, registration)?;
            }
            _ if let Some(id) = key.strip_prefix(MARKS) => {
                self.summary.marks = put(&mut self.marks, id, value.map(decode).transpose()?)?;
            }
            _ => {}
        }
        Ok(())
    }

    /// An etcd that is empty, or holds another cluster, has no map as far as `cluster` is concerned.
    pub fn view(&self, cluster: ClusterId) -> View {
        let ours = self.registrations.iter().filter(|(_, registration)| registration.cluster == cluster);
        View {
            epoch: if self.summary.cluster == Some(cluster) { self.summary.epoch } else { 0 },
            registered: ours.map(|(id, registration)| (*id, registration.member.clone())).collect(),
            marks: self.marks.clone(),
            replicas: self.replicas,
        }
    }
}

/// Returns how many nodes `table` has afterwards.
fn put<T>(table: &mut BTreeMap<NodeId, T>, id: &str, value: Option<T>) -> Result<usize> {
    match value {
        Some(value) => table.insert(id.parse()?, value),
        None => table.remove(&id.parse()?),
    };
    Ok(table.len())
}

fn number(value: Option<&[u8]>) -> u64 {
    value.and_then(|bytes| str::from_utf8(bytes).ok()?.parse().ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_stored_as<T: Serialize + DeserializeOwned + PartialEq + std::fmt::Debug>(value: T, bytes: &[u8]) {
        assert_eq!(encode(&value), bytes);
        assert_eq!(decode(bytes), Ok(value));
    }

    /// Clusters hold these bytes, so every later release must read them.
    #[test]
    fn format_1_is_frozen() {
        let cluster = ClusterId(u128::from_le_bytes(*b"the-cluster's-id"));
        let charter = Charter { cluster, replicas: 2, fence: Duration::new(3, 4) };
        assert_stored_as(charter, b"\x01the-cluster's-id\x02\x03\x04");
        assert_stored_as(Record { charter, incarnation: 300 }, b"\x01the-cluster's-id\x02\x03\x04\xac\x02");
        assert_stored_as(Mark::Drain, b"\x01\x00");
        assert_stored_as(Mark::Forget, b"\x01\x01");
        assert_stored_as(Mark::Drained, b"\x01\x02");
        assert_stored_as(Mark::ForcedDrain, b"\x01\x03");
        // The epoch that a node has cleared.
        assert_stored_as(300u64, b"\x01\xac\x02");
    }
}
