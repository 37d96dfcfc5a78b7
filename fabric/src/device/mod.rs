//! GPU memory, through the CUDA driver. The driver is loaded on first use, so a program that has no GPU buffer never
//! touches it.
//!
//! Errors of the kind [`InvalidInput`](std::io::ErrorKind::InvalidInput) mean that the call can never work in this
//! process. Any other is a failure that the driver reported.

mod buffer;
mod copy;
mod gpu;
mod mixed;
mod order;

pub use buffer::DeviceBuffer;
pub use copy::{Queue, Rows, transfer};
pub use gpu::Gpu;
pub(crate) use gpu::Pinning;
pub use mixed::AnyBuffer;
pub use order::{After, Event, RawStream, Stream, earlier_work};
