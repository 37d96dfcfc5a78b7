//! How a cluster's map changes, its heads stay fresh and its quotas are shared.
//! Nothing here does I/O or reads a clock.
//!
//! A node's driver feeds an [`Engine`] with events and the time, and carries out the [`Action`]s that it returns.
//! The simulation in this crate's tests is a second such driver. `docs/cluster.md` explains the rules.

mod client_maps;
mod doubts;
mod engine;
mod fence;
mod heads;
mod message;
pub mod placement;
mod planner;
mod quotas;
mod reach;
mod rules;
#[cfg(test)]
mod simulation;
mod stream;
mod timing;

pub use client_maps::{FENCED, check_client_map, check_route, oldest_route};
pub use engine::{Access, Action, DiskWrite, Engine, Identity, Saved};
pub use heads::{Condition, HeadKey, Heads, Outcome, Page, Update, Write};
pub use message::Message;
pub use planner::{Mark, View};
pub use quotas::{Limit, Usage, Usages, quota_weight, shares};
pub use timing::Timing;
