//! Starts real Headrace processes for tests. Build them first: `cargo build --workspace`.
//!
//! Everything here panics when it fails, prints the logs of its processes if the test fails, and ends those processes
//! when it is dropped or the test is killed. Calls that start or stop a process block, so a test with traffic in the
//! background needs a multi-threaded runtime.

pub mod behaviour;
mod certificates;
mod cli;
mod cluster;
mod content;
mod etcd;
pub mod gpu;
mod history;
mod loops;
mod network;
mod node;
pub mod origins;
mod ports;
mod process;
pub mod strain;
mod support;
pub mod vm;
mod workload;

pub use behaviour::Target;
pub use certificates::Certificate;
pub use cli::{Cli, Output};
pub use cluster::Cluster;
pub use content::Content;
pub use etcd::Etcd;
pub use history::{History, Violation};
pub use loops::expect_last_puts_after_tight_loops;
pub use network::{Host, Network};
pub use node::{Node, NodeSpec, TOKEN};
pub use ports::Ports;
pub use process::{Process, allow_many_files, binary, command, in_own_process, with_own_mounts};
pub use support::{
    GIB, KIB, MIB, PATIENCE, assert_fails, assert_mentions, block_on, create_bucket, create_bucket_with, eventually,
    http_get, quick_or_full, runtime, seeded, setting, wait_until,
};
pub use workload::{Mix, Workload};
