//! What a cluster keeps in etcd, and the form of the small values that nodes store or send.

use std::{collections::BTreeMap, time::Duration};

use headrace_cluster::{Mark, View};
use headrace_proto::{
    ClusterId, Error, NodeId, Result,
    placement::{Map, Member},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::catalog::Catalog;

const FORMAT_VERSION: u8 = 1;

// Keys, after the cluster's prefix.
pub const CHARTER: &str = "cluster";
pub const MAP: &str = "map";
pub const CATALOG: &str = "catalog";
/// These two repeat a number from the large values, in decimal, so that nodes can check it cheaply.
pub const EPOCH: &str = "epoch";
pub const CATALOG_REVISION: &str = "catalog-revision";
/// These two are followed by a node's id.
pub const NODES: &str = "nodes/";
pub const MARKS: &str = "marks/";

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, vec![FORMAT_VERSION]).expect("plain data always encodes")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let value = bytes.strip_prefix(&[FORMAT_VERSION]).and_then(|body| postcard::from_bytes(body).ok());
    value.ok_or_else(|| {
        Error::invalid("a cluster record is damaged or in an unknown format; run one release on all nodes")
    })
}

pub fn decode_map(bytes: &[u8]) -> Result<Map> {
    Map::decode(bytes).map_err(|error| Error::invalid(error.to_string()))
}

/// What all nodes of a cluster must agree on for good.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Charter {
    pub cluster: ClusterId,
    pub replicas: u8,
    pub fence: Duration,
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

/// A cluster's keys at one revision of etcd.
#[derive(Default)]
pub struct Contents {
    pub charter: Option<Charter>,
    /// These two are for the reader to take.
    pub map: Option<Map>,
    pub catalog: Option<Catalog>,
    pub summary: Summary,
    registrations: BTreeMap<NodeId, Registration>,
    marks: BTreeMap<NodeId, Mark>,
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
            _ if let Some(id) = key.strip_prefix(NODES) => {
                self.summary.registrations = put(&mut self.registrations, id, value)?
            }
            _ if let Some(id) = key.strip_prefix(MARKS) => self.summary.marks = put(&mut self.marks, id, value)?,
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
        }
    }
}

/// Returns how many nodes `table` has afterwards.
fn put<T: DeserializeOwned>(table: &mut BTreeMap<NodeId, T>, id: &str, value: Option<&[u8]>) -> Result<usize> {
    match value {
        Some(bytes) => table.insert(id.parse()?, decode(bytes)?),
        None => table.remove(&id.parse()?),
    };
    Ok(table.len())
}

fn number(value: Option<&[u8]>) -> u64 {
    value.and_then(|bytes| str::from_utf8(bytes).ok()?.parse().ok()).unwrap_or(0)
}
