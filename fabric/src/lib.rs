//! Memory that drives and NICs move bytes into: regions, the buffers that own parts of them, and pools.

mod buffer;
mod polling;
mod pool;
mod region;
mod scatter;
pub mod shared;
pub mod socket;
#[cfg(feature = "rdma")]
pub mod verbs;

pub use buffer::Buffer;
pub use polling::Polling;
pub use pool::Pool;
pub use region::{HUGE_PAGE_BYTES, Pages, Region};
pub use scatter::Scatter;
