//! Ctrl-C for commands that have something to clean up. The others leave signals alone.

use anyhow::Result;
use futures::future::select_all;
use tokio::signal::unix::{SignalKind, signal};

#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted(SignalKind);

impl Interrupted {
    /// Dies of the signal, which is how a shell knows to stop its loop or script too.
    pub fn end_process(&self) {
        let signal = self.0.as_raw_value();
        // A container's first process cannot die of its own signal, and signal-hook would then abort.
        if std::process::id() == 1 {
            std::process::exit(128 + signal);
        }
        let _ = signal_hook::low_level::emulate_default_handler(signal);
    }
}

/// Runs `work` until it ends or a signal asks the process to. Then `work` is dropped, and its guards clean up.
pub async fn interruptible<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut kinds = vec![SignalKind::interrupt(), SignalKind::terminate()];
    kinds.extend(Some(SignalKind::hangup()).filter(|&hangup| !is_ignored(hangup)));
    let mut signals = kinds.iter().map(|&kind| signal(kind)).collect::<Result<Vec<_>, _>>()?;
    // Caught, this signal lets a write past `ulimit -f` fail like any other.
    let _file_too_large = signal(SignalKind::from_raw(signal_hook::consts::SIGXFSZ))?;
    tokio::select! {
        biased;
        (_, index, _) = select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv()))) => {
            Err(Interrupted(kinds[index]).into())
        }
        result = work => result,
    }
}

/// Whether the parent, such as `nohup`, wants this process to outlive the signal.
fn is_ignored(kind: SignalKind) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (kind.as_raw_value() - 1) & 1 == 1)
}
