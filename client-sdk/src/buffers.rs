//! The memory that calls read from and write to.

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
use headrace_fabric::{Buffer, Pool, Region, Scatter};
use headrace_proto::{Error, Kind, Result};

/// Memory that moves into a call and comes back: a [`Buffer`], or a `Vec<Buffer>` that is used as one run of bytes.
pub trait Buffers: Send + Sized {
    #[doc(hidden)]
    fn into_scatter(self) -> Scatter;
    #[doc(hidden)]
    fn from_scatter(scatter: Scatter) -> Self;
}

impl Buffers for Buffer {
    fn into_scatter(self) -> Scatter {
        self.into()
    }

    fn from_scatter(scatter: Scatter) -> Self {
        scatter.into_buffers().next().expect("the buffer that went in")
    }
}

impl Buffers for Vec<Buffer> {
    fn into_scatter(self) -> Scatter {
        self.into_iter().collect()
    }

    fn from_scatter(scatter: Scatter) -> Self {
        scatter.into_buffers().collect()
    }
}

/// The bytes of a put, taken without a copy from a `Bytes`, `Vec<u8>`, `String`, static slice or [`Buffers`].
#[derive(Clone)]
pub struct Source {
    memory: Memory,
    range: Range<usize>,
}

#[derive(Clone)]
enum Memory {
    Bytes(Bytes),
    Buffers(Arc<Scatter>),
}

impl Source {
    pub fn len(&self) -> usize {
        self.range.len()
    }

    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    pub(crate) fn shared(buffers: Arc<Scatter>) -> Self {
        Self { range: 0..buffers.len(), memory: Memory::Buffers(buffers) }
    }

    pub(crate) fn is_lent(&self) -> bool {
        matches!(&self.memory, Memory::Buffers(buffers) if buffers.is_lent())
    }

    /// Takes up to `len` bytes from the front.
    pub(crate) fn split_to(&mut self, len: usize) -> Self {
        let start = self.range.start;
        self.range.start += len.min(self.len());
        Self { memory: self.memory.clone(), range: start..self.range.start }
    }

    pub(crate) fn slices(&self) -> impl Iterator<Item = &[u8]> {
        let (bytes, buffers) = match &self.memory {
            Memory::Bytes(bytes) => (Some(&bytes[..self.range.end]), None),
            Memory::Buffers(buffers) => (None, Some(buffers.slices(self.range.end))),
        };
        let mut skip = self.range.start;
        bytes.into_iter().chain(buffers.into_iter().flatten()).filter_map(move |slice| {
            let skipped = skip.min(slice.len());
            skip -= skipped;
            Some(&slice[skipped..]).filter(|rest| !rest.is_empty())
        })
    }
}

macro_rules! source_from_bytes {
    ($($bytes:ty),*) => {$(
        impl From<$bytes> for Source {
            fn from(bytes: $bytes) -> Self {
                let bytes = Bytes::from(bytes);
                Self { range: 0..bytes.len(), memory: Memory::Bytes(bytes) }
            }
        }
    )*};
}
source_from_bytes!(Bytes, Vec<u8>, String, &'static [u8], &'static str);

impl<B: Buffers> From<B> for Source {
    fn from(buffers: B) -> Self {
        Self::shared(Arc::new(buffers.into_scatter()))
    }
}

/// Memory for results that the caller brought no buffer for.
///
/// Touching new pages costs as much as receiving into them, so large results are leased from a pool while it
/// has room. Its pages are only touched on use, or when RDMA first writes to it.
#[derive(Clone, Default)]
pub(crate) struct FreshMemory(Arc<OnceLock<Option<Pool>>>);

impl FreshMemory {
    const POOL_BYTES: usize = 96 << 20;
    const UNIT_BYTES: usize = 16 << 10;

    /// The contents are arbitrary.
    pub fn take(&self, len: usize) -> Result<Buffer> {
        let make = || {
            Region::anonymous(Self::POOL_BYTES)
                .ok()
                .map(|region| Pool::new(region.registered().into(), Self::UNIT_BYTES))
        };
        let pool =
            if (4 * Self::UNIT_BYTES..Self::POOL_BYTES).contains(&len) { self.0.get_or_init(make) } else { &None };
        pool.as_ref().and_then(|pool| pool.try_lease(len)).map_or_else(|| Buffer::zeroed(len), Ok).map_err(|error| {
            Error::new(
                Kind::Io,
                format!("cannot allocate {len} bytes ({error}); stream the object or read a range of it"),
            )
        })
    }
}
