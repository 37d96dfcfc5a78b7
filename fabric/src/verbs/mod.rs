//! RDMA verbs behind safe types: [`Nic`]s, registered memory, and reliable connections ([`QueuePair`]).
//!
//! Nothing here blocks on the network after [`QueuePair::connect`] or starts a thread. A driver waits for a queue
//! pair's [`Events`] descriptor, on a ring or through [`Events::in_tokio`], and then polls.

#![allow(unsafe_code)]

mod device_queue;
mod error;
mod fork;
mod gid;
mod memory;
mod messages;
mod nic;
mod queue_pair;

pub use device_queue::{Endpoint, Events, PeerAccess};
pub use error::Error;
pub use gid::{Gid, pair_up, share_subnet};
pub(crate) use memory::Registrations;
pub use nic::{Counters, Nic, Options, Path};
pub use queue_pair::QueuePair;

/// A range of one side's registered memory, as the other side names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The key of the registration that holds the range.
    pub key: u32,
    pub address: u64,
    pub len: u32,
}
