//! The committer: takes whatever jobs have queued up, and gives them one write and at most one sync.

use std::collections::VecDeque;
use std::time::Duration;

use headrace_proto::{Error, Kind, Result};
use parking_lot::{Condvar, Mutex};
use rocksdb::{WriteBatch, WriteOptions};
use tokio::sync::oneshot;

use super::batch::Batch;
use super::{Index, db};
use crate::error;

/// Past this many, further jobs are refused.
const MAX_QUEUED: usize = 1 << 18;
const MAX_BATCH: usize = 2048;
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// Applies a change, and returns what answers its caller once the batch is written.
type Job = Box<dyn FnOnce(&mut Batch) -> Reply + Send>;
type Reply = Box<dyn FnOnce(Result<()>)>;

#[derive(Default)]
pub struct Queue {
    waiting: Mutex<Waiting>,
    filled: Condvar,
}

#[derive(Default)]
struct Waiting {
    jobs: VecDeque<Job>,
    closed: bool,
}

impl Index {
    /// Queues a job now, behind all earlier ones. It runs whether or not the future is polled.
    pub fn commit<T, F>(&self, change: F) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut Batch) -> Result<T> + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        self.commit_to(sender, change);
        async move { receiver.await.unwrap_or_else(|_| Err(Error::unavailable("the index cannot be written"))) }
    }

    /// [`Self::commit`] for a change that cannot be refused.
    pub fn apply<T, F>(&self, change: F) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut Batch) -> T + Send + 'static,
    {
        self.commit(move |batch| Ok(change(batch)))
    }

    pub(super) fn commit_to<T: Send + 'static>(
        &self,
        reply: oneshot::Sender<Result<T>>,
        change: impl FnOnce(&mut Batch) -> Result<T> + Send + 'static,
    ) {
        let mut waiting = self.queue.waiting.lock();
        let refusal = match self.check() {
            Err(error) => error,
            Ok(()) if waiting.closed => error::closed(),
            Ok(()) if waiting.jobs.len() >= MAX_QUEUED => Error::unavailable("too many index writes are waiting"),
            Ok(()) => {
                waiting.jobs.push_back(Box::new(move |batch| {
                    let result = change(batch);
                    Box::new(move |written| drop(reply.send(written.and(result))))
                }));
                drop(waiting);
                self.queue.filled.notify_one();
                return;
            }
        };
        drop(reply.send(Err(refusal)));
    }

    /// Lets the committer finish what is queued, sync and return.
    pub fn close(&self) {
        drop(self.apply(|batch| {
            batch.adopt_staged(|_| true);
            batch.require_sync();
        }));
        self.queue.waiting.lock().closed = true;
        self.queue.filled.notify_one();
    }

    /// The committer's thread.
    pub fn run(&self) {
        db::stop_counting();
        while let Some(jobs) = self.next_jobs() {
            let mut batch = Batch::new(self);
            let mut replies: Vec<_> = jobs.into_iter().map(|job| job(&mut batch)).collect();
            let outcome = batch.finish();
            let sequence = self.sequence();
            if let Err(cause) = self.write(&outcome.writes, outcome.sync) {
                let unknown = self.stop_serving(&cause);
                replies.drain(..).for_each(|reply| reply(Err(unknown.clone())));
                if !self.recover(&outcome.writes, sequence) {
                    break;
                }
            }
            outcome.publish(self);
            if self.check().is_err() {
                self.set_down(None);
                tracing::info!("the index can be written again; serving");
            }
            replies.into_iter().for_each(|reply| reply(Ok(())));
        }
        if self.check().is_ok() {
            self.set_down(Some(error::closed()));
        }
        *self.db.write() = None;
        self.staged.lock().clear();
    }

    fn next_jobs(&self) -> Option<Vec<Job>> {
        let mut waiting = self.queue.waiting.lock();
        self.queue.filled.wait_while(&mut waiting, |waiting| waiting.jobs.is_empty() && !waiting.closed);
        let count = waiting.jobs.len().min(MAX_BATCH);
        (count > 0).then(|| waiting.jobs.drain(..count).collect())
    }

    fn sequence(&self) -> u64 {
        self.db.read().as_ref().map_or(0, |db| db.latest_sequence_number())
    }

    fn write(&self, writes: &WriteBatch, sync: bool) -> Result<(), String> {
        if writes.is_empty() && !sync {
            return Ok(());
        }
        self.faults.as_ref().map_or(Ok(()), |faults| faults.index_write(sync)).map_err(|cause| cause.to_string())?;
        let mut options = WriteOptions::default();
        options.set_sync(sync);
        let db = self.db.read();
        // A copy, because a write that fails is repeated.
        Ok(db.as_ref().ok_or("it is closed")?.write_opt(WriteBatch::from_data(writes.data()), &options)?)
    }

    /// Returns the error for the writes whose fate is now unknown. Queued ones are refused.
    fn stop_serving(&self, cause: &str) -> Error {
        let message = format!(
            "the node has stopped serving because it cannot write its index in {:?} ({cause}); \
             it resumes by itself once that file system works and has room",
            self.path
        );
        tracing::error!("{message}");
        self.set_down(Some(Error::unavailable(&message)));
        drop(std::mem::take(&mut self.queue.waiting.lock().jobs));
        Error::new(Kind::Unconfirmed, message)
    }

    /// Opens RocksDB again and repeats the write until that works, so that memory and disk agree. `sequence` is
    /// RocksDB's count of the writes before it.
    fn recover(&self, writes: &WriteBatch, sequence: u64) -> bool {
        loop {
            *self.db.write() = None;
            let mut waiting = self.queue.waiting.lock();
            self.queue.filled.wait_while_for(&mut waiting, |waiting| !waiting.closed, RETRY_PAUSE);
            if waiting.closed {
                return false;
            }
            drop(waiting);
            let Ok(db) = db::open(&self.path) else { continue };
            if db.latest_sequence_number() < sequence {
                let message = "the file system lost index writes that it had accepted; check it, and restart the node";
                tracing::error!("{message}");
                self.set_down(Some(Error::unavailable(message)));
                return false;
            }
            *self.db.write() = Some(db);
            if self.write(writes, true).is_ok() {
                return true;
            }
        }
    }
}
