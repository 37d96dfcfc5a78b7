//! Memory that drives, NICs and GPUs move bytes into: regions, the buffers that own parts of them, and pools.

mod buffer;
pub mod device;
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
pub use scatter::{Divisible, Scatter};
