//! Runs of bytes that lie partly or wholly in GPU memory.

use super::DeviceBuffer;
use crate::{Buffer, Divisible, Scatter};

/// Host or GPU memory.
#[derive(Debug)]
pub enum AnyBuffer {
    Host(Buffer),
    Device(DeviceBuffer),
}

impl From<Buffer> for AnyBuffer {
    fn from(buffer: Buffer) -> Self {
        Self::Host(buffer)
    }
}

impl From<DeviceBuffer> for AnyBuffer {
    fn from(buffer: DeviceBuffer) -> Self {
        Self::Device(buffer)
    }
}

impl Divisible for AnyBuffer {
    fn size(&self) -> usize {
        match self {
            Self::Host(buffer) => buffer.len(),
            Self::Device(buffer) => buffer.len(),
        }
    }

    fn split_to(&mut self, len: usize) -> Self {
        match self {
            Self::Host(buffer) => buffer.split_to(len).into(),
            Self::Device(buffer) => buffer.split_to(len).into(),
        }
    }

    fn join(&mut self, next: Self) -> Result<(), Self> {
        match (self, next) {
            (Self::Host(buffer), Self::Host(next)) => buffer.join(next).map_err(Self::Host),
            (Self::Device(buffer), Self::Device(next)) => buffer.join(next).map_err(Self::Device),
            (_, next) => Err(next),
        }
    }
}

impl Scatter<AnyBuffer> {
    pub fn device_buffers(&self) -> impl Iterator<Item = &DeviceBuffer> {
        self.buffers().filter_map(|buffer| match buffer {
            AnyBuffer::Host(_) => None,
            AnyBuffer::Device(buffer) => Some(buffer),
        })
    }

    /// Gives the buffers back unless all of them are in host memory.
    pub fn into_host(self) -> Result<Scatter, Self> {
        if self.device_buffers().next().is_some() {
            return Err(self);
        }
        Ok(self.convert(|buffer| match buffer {
            AnyBuffer::Host(buffer) => buffer,
            AnyBuffer::Device(_) => unreachable!("there is none"),
        }))
    }
}

impl Scatter {
    pub fn into_any(self) -> Scatter<AnyBuffer> {
        self.convert(AnyBuffer::Host)
    }
}
