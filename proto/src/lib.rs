//! What nodes and clients agree on: names, limits, checksums, frames and placement. Nothing here does I/O.

pub mod checksum;
pub mod connection;
mod error;
pub mod frame;
pub mod grpc;
mod ids;
pub mod locator;
mod object;
pub mod placement;
mod policy;
mod size;
pub mod versioned;

pub use error::{Error, Kind, Result};
pub use ids::{BucketId, ClusterId, DriveId, NodeId, Partition, Ticket, Version};
pub use object::*;
pub use policy::{Backing, Consistency, Policy};
pub use size::parse_size;

/// The version of the gRPC services and of the frames. Both sides name it when a session opens.
pub const PROTOCOL_VERSION: u32 = 2;
