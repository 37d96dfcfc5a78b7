//! `headrace put` and `get`, and how both work through a folder in bounded memory.

mod destination;
mod get;
mod large;
mod put;

use anyhow::Result;
use futures::{Stream, TryStreamExt, stream};
use headrace::CHUNK_BYTES;
use tokio::sync::Semaphore;

pub use self::{get::Get, put::Put};

/// Objects up to this size move whole, many at a time. Larger ones are streamed.
const SMALL_BYTES: u64 = CHUNK_BYTES as u64;
/// A batch shares one trip to a thread that may block, which costs more than a small file does.
const BATCH_OBJECTS: usize = 128;
const BATCHES_IN_FLIGHT: usize = 16;
/// How many objects of a folder are looked at in one go.
const PAGE_OBJECTS: usize = 1024;
/// What one stream holds at most: the SDK's chunks in flight, and those on their way to or from the file.
const STREAM_BYTES: usize = 18 * CHUNK_BYTES;
/// The most payload that a command holds.
const MEMORY_BYTES: usize = 2 * STREAM_BYTES;

/// Calls `transfer` on batches of the items in `pages`. An item that is not small has a batch to itself.
async fn in_batches<T>(
    pages: impl Stream<Item = Result<Vec<T>>>,
    size: fn(&T) -> u64,
    transfer: impl AsyncFn(Vec<T>) -> Result<()>,
) -> Result<()> {
    let (memory, transfer) = (&Semaphore::new(MEMORY_BYTES), &transfer);
    let batches = pages.map_ok(|page| stream::iter(batches(page, size).into_iter().map(Ok))).try_flatten();
    let within_memory = |(bytes, batch): (u64, _)| async move {
        let held = bytes.next_multiple_of(CHUNK_BYTES as u64).min(STREAM_BYTES as u64);
        let _permit = memory.acquire_many(held as u32).await?;
        transfer(batch).await
    };
    batches.try_for_each_concurrent(BATCHES_IN_FLIGHT, within_memory).await
}

/// Each batch, with its total size.
fn batches<T>(items: Vec<T>, size: fn(&T) -> u64) -> Vec<(u64, Vec<T>)> {
    let mut batches: Vec<(u64, Vec<T>)> = Vec::new();
    for item in items {
        match batches.last_mut() {
            Some((bytes, batch)) if *bytes + size(&item) <= SMALL_BYTES && batch.len() < BATCH_OBJECTS => {
                *bytes += size(&item);
                batch.push(item);
            }
            _ => batches.push((size(&item), vec![item])),
        }
    }
    batches
}

/// Runs file system calls where they do not hold up the connections.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_items_share_a_batch_and_large_ones_do_not() {
        let large = SMALL_BYTES + 1;
        let sizes = [vec![1, 2, large, 0, SMALL_BYTES], vec![1; BATCH_OBJECTS + 1]].concat();
        let shapes: Vec<_> =
            batches(sizes, |&size| size).into_iter().map(|(bytes, batch)| (bytes, batch.len())).collect();
        assert_eq!(shapes, [(3, 2), (large, 1), (SMALL_BYTES, 2), (BATCH_OBJECTS as u64, BATCH_OBJECTS), (1, 1)]);
    }
}
