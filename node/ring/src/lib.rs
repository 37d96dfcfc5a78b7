//! One io_uring and one small executor per worker thread, so that disk and socket work reads as plain `async fn`s.
//!
//! The free functions use the ring of the calling thread and panic off a worker. A buffer moves into an
//! operation and comes back with its result. If the future is dropped first, the ring keeps the buffer until
//! the kernel is done with it.

mod driver;
mod executor;
mod fixed;
mod lend;
mod ops;
mod workers;

pub use driver::Registered;
pub use executor::{Task, spawn, yield_now, yield_to_ring};
pub use lend::{Piece, can_lend, lend};
pub use ops::{ZeroCopy, read_at, readable, recv, recv_with_file, send, sleep, writable, write_at};
pub use workers::{StartError, Workers};
