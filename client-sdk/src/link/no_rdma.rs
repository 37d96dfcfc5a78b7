//! Stands in for the `rdma` module in a build without that feature.

use std::sync::Arc;

use headrace_fabric::{Region, Scatter};
use headrace_proto::{
    Error, NodeId, Result,
    frame::{Payload, Request},
    grpc::NicStatus,
};
use tokio::time::Instant;

use super::{Answer, Body, Link};
use crate::{Config, client::Shared, control::Channel};

#[derive(Default)]
pub(crate) struct Adapters {}

impl Adapters {
    pub fn is_ruled_out(&self) -> bool {
        true
    }

    pub fn register(&self, _: &Config, _: &Region) {}

    pub fn status(&self) -> Vec<NicStatus> {
        Vec::new()
    }
}

#[derive(Default)]
pub(crate) struct Rails {}

impl Rails {
    pub fn count(&self) -> usize {
        0
    }

    pub async fn connect(&self, _: &Arc<Shared>, _: Channel, _: NodeId, _: bool) -> Result<Result<(Link, String)>> {
        Ok(Err(Error::invalid("this build has no RDMA; build it with the `rdma` feature")))
    }
}

pub(super) enum Staging {}

impl Staging {
    pub fn name_in_place(&self, _: &mut Request, _: &mut Body) -> Result<Option<usize>> {
        match *self {}
    }

    pub fn name_target(&self, _: &Scatter) -> Option<Payload> {
        match *self {}
    }

    pub async fn call_bounced(&self, _: &Link, _: Request, _: &mut Body, _: usize, _: Instant) -> Result<Answer> {
        match *self {}
    }
}
