//! Sole ownership of a range of memory, so that it can move into a transfer and come back.
#![allow(unsafe_code)]

use std::{
    any::Any,
    fmt, io,
    ops::{Deref, DerefMut},
    ptr::NonNull,
    slice,
    sync::Arc,
};

use bytes::Bytes;

use crate::{Region, pool::Lease};

/// From this size on, fresh memory is mapped: huge pages make its first touch several times cheaper.
const MAP_FROM_BYTES: usize = 32 << 20;

/// Bytes at a fixed address that nothing else reads or writes. Its memory lives until every part cut from it is dropped.
///
/// ```compile_fail,E0382
/// fn transfer(_: headrace_fabric::Buffer) {}
/// let mut buffer = headrace_fabric::Buffer::from(vec![0; 8]);
/// transfer(buffer);
/// buffer[0] = 1; // The transfer owns it now.
/// ```
pub struct Buffer {
    start: NonNull<u8>,
    len: usize,
    owner: Arc<Owner>,
}

enum Owner {
    Region(Region),
    Lease(Lease),
    Lent(Region),
    LentPart { memory: Arc<Buffer>, _guard: Arc<dyn Any + Send + Sync> },
}

// SAFETY: a buffer is the only way to its bytes, like a `Box<[u8]>`, and its owner is `Send + Sync`.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// Plain zeroed memory.
    pub fn zeroed(len: usize) -> io::Result<Self> {
        if len < MAP_FROM_BYTES { Ok(vec![0; len].into()) } else { Region::anonymous(len).map(Self::from) }
    }

    pub fn region(&self) -> &Region {
        match &*self.owner {
            Owner::Region(region) | Owner::Lent(region) => region,
            Owner::Lease(lease) => lease.memory().region(),
            Owner::LentPart { memory, .. } => memory.region(),
        }
    }

    /// Takes the first `len` bytes as a buffer of their own.
    ///
    /// # Panics
    /// If the buffer is shorter.
    #[must_use]
    pub fn split_to(&mut self, len: usize) -> Self {
        assert!(len <= self.len, "cannot take {len} bytes of {}", self.len);
        let front = Self { start: self.start, len, owner: self.owner.clone() };
        // SAFETY: `len` is within the buffer.
        self.start = unsafe { self.start.add(len) };
        self.len -= len;
        front
    }

    /// Undoes a split. Gives `next` back unless it starts where this buffer ends, in the same memory.
    pub fn join(&mut self, next: Self) -> Result<(), Self> {
        if !Arc::ptr_eq(&self.owner, &next.owner) || self.address() + self.len != next.address() {
            return Err(next);
        }
        self.len += next.len;
        Ok(())
    }

    /// Keeps only the first `len` bytes.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Makes the bytes read-only and shareable, without a copy.
    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }

    pub fn address(&self) -> usize {
        self.start.addr().get()
    }

    /// Memory that another language lends to one call, and waits for if it cancels that call. `guard` is dropped with
    /// the last part of the buffer. If the range lies `within` registered memory, it shares that registration.
    ///
    /// # Safety
    /// As for [`Region::foreign`], with `guard` as the owner.
    pub unsafe fn lent(
        start: NonNull<u8>,
        len: usize,
        within: Option<Arc<Self>>,
        guard: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        let owner = match within {
            Some(memory) => Owner::LentPart { memory, _guard: guard },
            // SAFETY: the caller vouches for the range.
            None => Owner::Lent(unsafe { Region::foreign(start, len, guard) }),
        };
        Self { start, len, owner: Arc::new(owner) }
    }

    pub fn is_lent(&self) -> bool {
        matches!(*self.owner, Owner::Lent(_) | Owner::LentPart { .. })
    }

    /// # Safety
    /// No other buffer may cover these `len` bytes at `offset` of the pool's memory until `lease` is dropped.
    pub(crate) unsafe fn leased(lease: Lease, offset: usize, len: usize) -> Self {
        assert!(offset + len <= lease.memory().len);
        // SAFETY: the range was just checked.
        let start = unsafe { lease.memory().start.add(offset) };
        Self { start, len, owner: Arc::new(Owner::Lease(lease)) }
    }
}

impl From<Region> for Buffer {
    fn from(region: Region) -> Self {
        Self { start: region.start(), len: region.addresses().len(), owner: Arc::new(Owner::Region(region)) }
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(bytes: Vec<u8>) -> Self {
        Region::from(bytes).into()
    }
}

impl From<Vec<u8>> for Region {
    fn from(mut bytes: Vec<u8>) -> Self {
        let start = NonNull::new(bytes.as_mut_ptr()).expect("a vector's pointer is never null");
        // SAFETY: moving the vector leaves its bytes in place, and nothing else can reach it afterwards.
        unsafe { Self::foreign(start, bytes.len(), bytes) }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `owner` keeps the range alive, and no other buffer covers it.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_are_written_on_any_thread_and_keep_their_memory_alive() {
        let mut back = Buffer::from(vec![0; 6]);
        let (mut front, mut middle) = (back.split_to(2), back.split_to(2));
        std::thread::scope(|scope| {
            for (part, byte) in [(&mut front, 1), (&mut middle, 2), (&mut back, 3)] {
                scope.spawn(move || part.fill(byte));
            }
        });
        drop(front.join(back).expect_err("the middle lies between them"));
        front.join(middle).unwrap();
        let tail = front.freeze().slice(1..);
        assert_eq!(tail, [1, 2, 2][..]);
    }

    #[test]
    fn lent_memory_is_given_back_with_its_last_part() {
        let (mut memory, guard) = ([0u8; 4], Arc::new(()));
        // SAFETY: `memory` outlives both parts, and is not touched until they are gone.
        let mut back = unsafe { Buffer::lent(NonNull::from(&mut memory).cast(), 4, None, guard.clone()) };
        back.split_to(1).fill(1);
        assert_eq!(Arc::strong_count(&guard), 2);
        back.fill(2);
        drop(back);
        assert_eq!((Arc::strong_count(&guard), memory), (1, [1, 2, 2, 2]));
    }
}
