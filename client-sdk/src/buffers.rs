//! The memory that calls read from and write to.

use std::sync::{Arc, OnceLock};

use headrace_fabric::{
    Buffer, Pool, Region, Scatter,
    device::{AnyBuffer, DeviceBuffer},
};
use headrace_proto::{Error, Kind, Result};

/// Memory that moves into a call and comes back: a [`Buffer`], a [`DeviceBuffer`], an [`AnyBuffer`], or a `Vec` of one
/// of these, which is used as one run of bytes.
pub trait Buffers: Send + Sized {
    #[doc(hidden)]
    fn into_memory(self) -> Memory;
    #[doc(hidden)]
    fn from_memory(memory: Memory) -> Self;
}

/// A caller's buffers, by the path that their bytes take.
#[doc(hidden)]
pub enum Memory {
    Host(Scatter),
    /// At least one of them is on a GPU.
    Device(Scatter<AnyBuffer>),
}

impl Memory {
    pub fn into_any(self) -> Scatter<AnyBuffer> {
        match self {
            Self::Host(buffers) => buffers.into_any(),
            Self::Device(buffers) => buffers,
        }
    }

    fn into_host(self) -> impl Iterator<Item = Buffer> {
        let Self::Host(buffers) = self else { unreachable!("host buffers went in") };
        buffers.into_buffers()
    }

    fn into_device(self) -> impl Iterator<Item = DeviceBuffer> {
        self.into_any().into_buffers().map(|buffer| match buffer {
            AnyBuffer::Device(buffer) => buffer,
            AnyBuffer::Host(_) => unreachable!("device buffers went in"),
        })
    }
}

impl From<Scatter<AnyBuffer>> for Memory {
    fn from(buffers: Scatter<AnyBuffer>) -> Self {
        buffers.into_host().map_or_else(Self::Device, Self::Host)
    }
}

/// Implements [`Buffers`] for a type of buffer and for a `Vec` of it.
macro_rules! buffers {
    ($buffer:ty, |$buffers:ident| $into_memory:expr, |$memory:ident| $from_memory:expr) => {
        impl Buffers for $buffer {
            fn into_memory(self) -> Memory {
                let $buffers = std::iter::once(self);
                $into_memory
            }

            fn from_memory($memory: Memory) -> Self {
                $from_memory.next().expect("the buffer that went in")
            }
        }

        impl Buffers for Vec<$buffer> {
            fn into_memory(self) -> Memory {
                let $buffers = self.into_iter();
                $into_memory
            }

            fn from_memory($memory: Memory) -> Self {
                $from_memory.collect()
            }
        }
    };
}
buffers!(Buffer, |buffers| Memory::Host(buffers.collect()), |memory| memory.into_host());
buffers!(AnyBuffer, |buffers| Scatter::from_iter(buffers).into(), |memory| memory.into_any().into_buffers());
buffers!(DeviceBuffer, |buffers| Scatter::from_iter(buffers.map(AnyBuffer::Device)).into(), |memory| memory
    .into_device());

impl Buffers for Memory {
    fn into_memory(self) -> Memory {
        self
    }

    fn from_memory(memory: Memory) -> Self {
        memory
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
