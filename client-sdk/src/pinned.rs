//! The pinned host memory that bytes pass through on their way to or from a GPU, and the wait for the caller's stream.

use headrace_fabric::{
    Buffer, Pool, Region,
    device::{self, DeviceBuffer, Gpu},
    shared::is_retired,
};
use headrace_proto::{Error, Kind, Partition, Result};
use tokio::{
    sync::{Mutex, OwnedSemaphorePermit},
    task::spawn_blocking,
    time::timeout_at,
};

use crate::{Bucket, Client};

const RING_BYTES: usize = 128 << 20;
/// How much of the ring the chunks of one node may hold, so that a stalled node leaves some for the others.
pub(crate) const PINNED_BYTES_PER_NODE: usize = RING_BYTES / 2;
/// A drive reads straight into shared memory only from the start of a page.
pub(crate) const UNIT_BYTES: usize = 4096;

/// Made when a call first has GPU memory. One ring serves all GPUs.
#[derive(Default)]
pub(crate) struct PinnedRing(Mutex<Option<Pool>>);

/// Part of the ring, with arbitrary contents.
pub(crate) struct Lease {
    pub buffer: Buffer,
    /// Keep it for as long as the buffer is in use.
    pub share: OwnedSemaphorePermit,
}

impl PinnedRing {
    async fn lease(&self, client: &Client, gpu: Gpu, len: usize) -> Result<Buffer> {
        loop {
            let pool = self.pool(client, gpu).await?;
            let buffer = pool.lease(len).await;
            if !is_retired(&buffer) {
                return Ok(buffer);
            }
            // A call on the local transport gave up on these pages, and put others in their place that are not pinned.
            // The old ring is freed with its last lease.
            self.0.lock().await.take_if(|current| current.is(&pool));
        }
    }

    async fn pool(&self, client: &Client, gpu: Gpu) -> Result<Pool> {
        let mut current = self.0.lock().await;
        if let Some(pool) = &*current {
            return Ok(pool.clone());
        }
        let client = client.clone();
        let made = spawn_blocking(move || {
            let len = 2 * PINNED_BYTES_PER_NODE;
            // Shared on every transport, because `fork` copies private memory that is pinned.
            let mut region = Region::shared(len).or_else(|_| Region::anonymous(len))?;
            gpu.pin(&mut region)?;
            Ok::<_, Error>(Pool::new(client.register(region), UNIT_BYTES))
        });
        let pool = made.await.map_err(|error| Error::internal(format!("cannot pin memory: {error}")))??;
        Ok(current.insert(pool).clone())
    }
}

impl Bucket {
    /// Pinned memory for bytes of `partition`, at most two chunks of them. Its holder must not wait for a second lease.
    pub(crate) async fn lease_pinned(&self, gpu: Gpu, partition: Partition, len: usize) -> Result<Lease> {
        let step = self.step().await?;
        let node = step.view.owners(partition).next().unwrap_or_else(|| step.view.node(0));
        let lease = async {
            let share = node.pinned_share.clone().acquire_many_owned(len as u32).await.expect("it is never closed");
            let buffer = self.client().shared().pinned.lease(self.client(), gpu, len).await?;
            Ok(Lease { buffer, share })
        };
        timeout_at(step.deadline, lease).await.unwrap_or_else(|_| {
            let message = "this client's other GPU transfers held all its pinned memory until the timeout; \
                           make fewer calls at once, or raise the timeout";
            Err(Error::new(Kind::TimedOut, message))
        })
    }

    /// Waits until the GPU has done the work that was queued for these buffers before the call.
    ///
    /// The wait is on the host, before anything is leased or queued. A copy that waited on the GPU could not be called
    /// off at the deadline, and would hold up the copies of other calls.
    pub(crate) fn after_earlier_work<'a, I: IntoIterator<Item = &'a DeviceBuffer>>(
        &self,
        buffers: I,
    ) -> impl Future<Output = Result<()>> + use<I> {
        let (events, deadline) = (device::earlier_work(buffers), self.step_deadline());
        async move {
            for event in events? {
                let message = "the work that the CUDA stream had before this call did not end within the timeout; \
                               synchronise the stream first, or raise the timeout";
                timeout_at(deadline, event.wait()).await.map_err(|_| Error::new(Kind::TimedOut, message))??;
            }
            Ok(())
        }
    }
}
