//! The bytes of a put.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use headrace_fabric::{
    Scatter,
    device::{self, AnyBuffer, DeviceBuffer},
};
use headrace_proto::{Partition, Result};
use tokio::sync::OwnedSemaphorePermit;

use crate::{Bucket, Buffers, buffers::Memory, pinned::Lease};

/// The bytes of a put, taken without a copy from a `Bytes`, `Vec<u8>`, `String`, static slice or [`Buffers`].
#[derive(Clone)]
pub struct Source(Place);

#[derive(Clone)]
enum Place {
    Host(HostBytes),
    Device(Arc<Scatter<AnyBuffer>>, Range<usize>),
}

/// Bytes that the CPU can read, and so sum and send.
#[derive(Clone)]
pub(crate) struct HostBytes {
    memory: HostMemory,
    range: Range<usize>,
}

#[derive(Clone)]
enum HostMemory {
    Bytes(Bytes),
    Buffers(Arc<Scatter>),
}

impl Source {
    pub fn len(&self) -> usize {
        match &self.0 {
            Place::Host(bytes) => bytes.len(),
            Place::Device(_, range) => range.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(crate) fn is_on_host(&self) -> bool {
        matches!(self.0, Place::Host(_))
    }

    pub(crate) fn device_buffers(&self) -> impl Iterator<Item = &DeviceBuffer> {
        let buffers = match &self.0 {
            Place::Host(_) => None,
            Place::Device(buffers, _) => Some(buffers.device_buffers()),
        };
        buffers.into_iter().flatten()
    }

    /// Takes up to `len` bytes from the front.
    pub(crate) fn split_to(&mut self, len: usize) -> Self {
        Self(match &mut self.0 {
            Place::Host(bytes) => Place::Host(bytes.split_to(len)),
            Place::Device(buffers, range) => Place::Device(buffers.clone(), split_range(range, len)),
        })
    }

    /// The bytes, at most a chunk of them, where the CPU can read them. Those of a GPU are copied to pinned memory,
    /// whose share must be kept until they have been sent.
    pub(crate) async fn on_host(
        self,
        bucket: &Bucket,
        partition: impl FnOnce() -> Partition,
    ) -> Result<(HostBytes, Option<OwnedSemaphorePermit>)> {
        let (buffers, range) = match self.0 {
            Place::Host(bytes) => return Ok((bytes, None)),
            Place::Device(buffers, range) => (buffers, range),
        };
        Box::pin(async {
            let gpu = buffers.device_buffers().next().expect("or they would count as host bytes").gpu();
            let Lease { buffer, share } = bucket.lease_pinned(gpu, partition(), range.len()).await?;
            let copy = device::transfer((buffers, buffer), |(from, to), queue| queue.gather(from, range.start, to));
            let ((_, buffer), copied) = copy.await;
            copied?;
            Ok((Scatter::from(buffer).into(), Some(share)))
        })
        .await
    }

    /// The buffers that this was made from.
    ///
    /// # Panics
    /// Unless it was made from a `B`, and every clone and part of it has been dropped.
    pub(crate) fn into_buffers<B: Buffers>(self) -> B {
        let memory = match self.0 {
            Place::Host(HostBytes { memory: HostMemory::Buffers(buffers), .. }) => {
                Arc::into_inner(buffers).map(Memory::Host)
            }
            Place::Host(_) => None,
            Place::Device(buffers, _) => Arc::into_inner(buffers).map(Memory::Device),
        };
        B::from_memory(memory.expect("every transfer has ended"))
    }
}

impl HostBytes {
    pub fn len(&self) -> usize {
        self.range.len()
    }

    pub fn is_lent(&self) -> bool {
        matches!(&self.memory, HostMemory::Buffers(buffers) if buffers.is_lent())
    }

    /// Takes up to `len` bytes from the front.
    pub fn split_to(&mut self, len: usize) -> Self {
        Self { memory: self.memory.clone(), range: split_range(&mut self.range, len) }
    }

    pub fn slices(&self) -> impl Iterator<Item = &[u8]> {
        let (bytes, buffers) = match &self.memory {
            HostMemory::Bytes(bytes) => (Some(&bytes[..self.range.end]), None),
            HostMemory::Buffers(buffers) => (None, Some(buffers.slices(self.range.end))),
        };
        let mut skip = self.range.start;
        bytes.into_iter().chain(buffers.into_iter().flatten()).filter_map(move |slice| {
            let skipped = skip.min(slice.len());
            skip -= skipped;
            Some(&slice[skipped..]).filter(|rest| !rest.is_empty())
        })
    }
}

fn split_range(range: &mut Range<usize>, len: usize) -> Range<usize> {
    let start = range.start;
    range.start += len.min(range.len());
    start..range.start
}

impl From<Bytes> for HostBytes {
    fn from(bytes: Bytes) -> Self {
        Self { range: 0..bytes.len(), memory: HostMemory::Bytes(bytes) }
    }
}

impl From<Scatter> for HostBytes {
    fn from(buffers: Scatter) -> Self {
        Self { range: 0..buffers.len(), memory: HostMemory::Buffers(Arc::new(buffers)) }
    }
}

macro_rules! source_from_bytes {
    ($($bytes:ty),*) => {$(
        impl From<$bytes> for Source {
            fn from(bytes: $bytes) -> Self {
                Self(Place::Host(Bytes::from(bytes).into()))
            }
        }
    )*};
}
source_from_bytes!(Bytes, Vec<u8>, String, &'static [u8], &'static str);

impl<B: Buffers> From<B> for Source {
    fn from(buffers: B) -> Self {
        Self(match buffers.into_memory() {
            Memory::Host(buffers) => Place::Host(buffers.into()),
            Memory::Device(buffers) => {
                let all = 0..buffers.len();
                Place::Device(Arc::new(buffers), all)
            }
        })
    }
}
