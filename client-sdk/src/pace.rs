//! Keeps a batch from outrunning a slow link. There a full window takes longer than the timeout, so each call would
//! time out in the queue, only for the next to take its place.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use futures::{StreamExt, future::poll_immediate, stream, stream::FuturesUnordered};
use headrace_proto::{Kind, connection::WINDOW};

use crate::{Bucket, volley::Got};

/// Calls at a time on the slowest link.
const NARROWEST: usize = 4;
/// After starting calls for this long, the links get to send them, so that the nodes work while the rest are summed.
const GATHER_FOR: Duration = Duration::from_micros(30);

/// Runs up to a window of `calls` at a time, and fewer while they take more than a quarter of `timeout`.
pub(crate) async fn run_all<F: Future>(mut calls: impl Iterator<Item = F>, timeout: Duration) -> Vec<F::Output> {
    let (mut running, mut outputs, mut window) = (FuturesUnordered::new(), Vec::new(), WINDOW);
    let mut last_pause = Instant::now();
    loop {
        let ended = if running.len() < window
            && let Some(call) = calls.next()
        {
            if last_pause.elapsed() > GATHER_FOR {
                tokio::task::yield_now().await;
                last_pause = Instant::now();
            }
            running.push(async move { (Instant::now(), call.await) });
            let Some(ended) = poll_immediate(running.next()).await else { continue };
            ended
        } else {
            let ended = running.next().await;
            last_pause = Instant::now();
            ended
        };
        let Some((started, output)) = ended else { return outputs };
        outputs.push(output);
        window = match started.elapsed() {
            took if took < timeout / 4 => WINDOW.min(window + 1),
            took if took < timeout => NARROWEST.max(window - 1),
            // The node may be sick, and fewer calls at a time would only take longer to fail.
            _ => window,
        };
    }
}

/// If some gets were answered, those that timed out may only have queued behind them. This tries them again a few at a
/// time, until one fails again.
pub(crate) async fn retry_crowded_out(bucket: &Bucket, keys: &[&str], results: &mut [Got]) {
    let timed_out = |(_, len): &Got| len.as_ref().is_err_and(|error| error.kind() == Kind::TimedOut);
    if !results.iter().any(timed_out) || !results.iter().any(|(_, len)| len.is_ok()) {
        return;
    }
    let (failed, mut retries) = (&AtomicBool::new(false), Vec::new());
    for (key, got) in keys.iter().zip(results).filter(|(_, got)| timed_out(got)) {
        retries.push(async move {
            if !failed.load(Relaxed) {
                *got = Box::pin(bucket.get_whole(key, got.0.take())).await;
                failed.fetch_or(timed_out(got), Relaxed);
            }
        });
    }
    stream::iter(retries).for_each_concurrent(NARROWEST, std::convert::identity).await;
}
