//! The client of Headrace, a cache on a cluster's NVMe drives.
//!
//! ```no_run
//! # async fn example() -> headrace::Result<()> {
//! let client = headrace::Client::from_env()?;
//! let bucket = client.bucket("kv");
//! bucket.put("greeting", "hello").await?;
//! assert_eq!(bucket.get("greeting").await?.as_deref(), Some(&b"hello"[..]));
//!
//! // The fastest way: registered memory that moves into the call and comes back.
//! let (buffer, found) = bucket.get_into("greeting", client.allocate(1 << 20)?).await;
//! if let Some(len) = found? {
//!     assert_eq!(&buffer[..len], b"hello");
//! }
//! # Ok(()) }
//! ```
//!
//! A miss is `Ok(None)`, and every failure is an [`Error`] with a [`Kind`]. Calls run on the caller's Tokio
//! runtime; [`blocking`] needs none.
//!
//! # GPU memory
//! Every call that takes [`Buffers`] takes a [`DeviceBuffer`] too. It starts once the buffer's stream has done its
//! earlier work, and is complete when it returns.
//!
//! ```no_run
//! # async fn example(bucket: headrace::Bucket) -> headrace::Result<()> {
//! let (weights, found) = bucket.get_into("weights", headrace::Gpu::open(0)?.allocate(1 << 30)?).await;
//! println!("{:?} bytes at {:#x}", found?, weights.address());
//! # Ok(()) }
//! ```
//!
//! # Deadlines and cancellation
//! Each step of a call, such as one lookup or one chunk, must end within [`Config::timeout`], so a call
//! of any size ends soon after it stops making progress. [`Bucket::with_deadline`] bounds whole calls.
//!
//! Once a call returns a buffer, with any result, nothing touches it any more. Dropping a call's future
//! cancels it, and its buffers are freed when no transfer can reach them. A write that failed or was
//! cancelled may still take effect, whole.

mod admin;
mod batch;
pub mod blocking;
mod bucket;
mod buffers;
mod client;
mod config;
mod control;
mod diagnosis;
mod dial;
mod drives;
mod duration;
mod leftovers;
mod link;
mod list;
mod lookup;
mod membership;
mod node;
mod object;
mod pace;
#[doc(hidden)]
pub mod peer;
mod pinned;
mod place;
mod ranges;
mod read;
mod renewal;
mod retention;
mod route;
mod source;
mod staged;
#[cfg(feature = "object-store")]
pub mod store;
#[cfg(feature = "opentelemetry")]
pub mod telemetry;
#[cfg(not(feature = "opentelemetry"))]
#[path = "telemetry/absent.rs"]
mod telemetry;
mod tls;
mod view;
mod volley;
mod workers;
mod write;
mod writer;

pub use admin::NodeReport;
pub use bucket::Bucket;
pub use buffers::{Buffers, Memory};
pub use bytes::Bytes;
pub use client::Client;
pub use config::{Config, DEFAULT_ENDPOINT, Transport, saved_token_path};
pub use duration::parse_duration;
pub use headrace_fabric::{
    Buffer, Pool, Region,
    device::{After, AnyBuffer, DeviceBuffer, Event, Gpu, RawStream},
};
pub use headrace_proto::{
    BLOCK_BYTES, CHUNK_BYTES, DriveId, Error, Head, Kind, MAX_KEY_BYTES, MAX_OBJECT_BYTES, NodeId, Result, Version,
    grpc::{
        BucketChange, BucketInfo, BucketUsage, DriveStatus, Finding, MemberStatus, NicStatus, NodeStatus, Right,
        S3Credentials, TokenInfo,
    },
    parse_size,
    placement::{Member, MemberState},
};
pub use list::{Entry, ListOptions, Page};
pub use membership::{DrainProgress, Share};
pub use node::Route;
pub use object::Object;
pub use place::Place;
pub use retention::{Released, Selection, Warmed};
pub use source::Source;
pub use write::PutOptions;
pub use writer::Writer;
