//! `headrace-node`: holds objects on this machine's drives and serves them.
//!
//! `data` serves frames on the workers and `control` serves gRPC on Tokio. Both reach objects through `objects`.

mod access;
mod catalog;
mod cluster;
mod control;
mod data;
mod diagnosis;
mod lobby;
mod node;
mod objects;
mod origin;
mod retention;
mod settings;
mod startup;
mod status;
mod sweeper;
mod telemetry;
mod tls;
mod topology;

use std::{process::ExitCode, time::Duration};

use clap::Parser;
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::settings::Settings;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The workers carry clients' payload, so Tokio needs few threads. Origin fills and copies between nodes do use them.
const CONTROL_THREADS: usize = 4;
/// A thread that is stuck in an origin's dead mount must not keep the node from ending.
const BLOCKED_THREADS_PATIENCE: Duration = Duration::from_secs(5);

fn main() -> ExitCode {
    // The allocator has switched them off for the whole process, and the memory for transfers needs them.
    let _ = rustix::thread::disable_transparent_huge_pages(false);
    enable_memory_locking();
    let settings = Settings::parse();
    let log_format = settings.log_format;
    log_format.start(&settings.log);
    // A node without one of its threads would hang its clients. A restart is warm, so that is the better way to fail.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));

    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(CONTROL_THREADS);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build();
    let ended = runtime.map_err(Into::into).and_then(|runtime| {
        let ended = runtime.block_on(startup::run(settings));
        runtime.shutdown_timeout(BLOCKED_THREADS_PATIENCE);
        ended
    });
    match ended {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log_format.fail(&error);
            ExitCode::from(2)
        }
    }
}

/// After `setcap cap_ipc_lock=p`, which unlike `=ep` still runs where the capability is withheld, the process must
/// turn it on itself. Only threads that start later inherit it.
fn enable_memory_locking() {
    if let Ok(mut sets) = capabilities(None) {
        sets.effective |= sets.permitted & CapabilitySet::IPC_LOCK;
        // Without it the node warns of the locked-memory limit.
        let _ = set_capabilities(None, sets);
    }
}
