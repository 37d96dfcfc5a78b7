//! Which addresses a ring has registered as fixed buffers.
#![allow(unsafe_code)]

use std::{collections::BTreeMap, io, ops::Range};

use io_uring::IoUring;

/// The kernel's limit on one fixed buffer.
const FIXED_BUFFER_BYTES: usize = 1 << 30;
/// Empty places after the arena, for the memory of clients on this host.
const SPARE_SLOTS: usize = 1024;
const EMPTY: libc::iovec = libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 };

#[derive(Default)]
pub(crate) struct FixedBuffers {
    /// The end and the slot of each, by its start.
    by_start: BTreeMap<usize, (usize, u16)>,
    free: Vec<u16>,
}

fn slices(addresses: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
    addresses.clone().step_by(FIXED_BUFFER_BYTES).map(|start| start..addresses.end.min(start + FIXED_BUFFER_BYTES))
}

fn vector(slice: Range<usize>) -> libc::iovec {
    libc::iovec { iov_base: std::ptr::without_provenance_mut(slice.start), iov_len: slice.len() }
}

/// Gives `ring` a table with the arena in its first slots.
pub(crate) fn register_arena(ring: &IoUring, arena: &Range<usize>) -> io::Result<()> {
    let table: Vec<_> = slices(arena).map(vector).chain([EMPTY; SPARE_SLOTS]).collect();
    // SAFETY: registering only pins pages. Each fixed operation owns the part that it names.
    unsafe { ring.submitter().register_buffers(&table) }
}

impl FixedBuffers {
    /// The table that [`register_arena`] makes.
    pub fn of_arena(arena: &Range<usize>) -> Self {
        let by_start: BTreeMap<_, _> =
            slices(arena).zip(0..).map(|(slice, slot)| (slice.start, (slice.end, slot))).collect();
        Self { free: (by_start.len() as u16..).take(SPARE_SLOTS).collect(), by_start }
    }

    /// The slot that holds all of `bytes`.
    pub fn find(&self, bytes: &[u8]) -> Option<u16> {
        let start = bytes.as_ptr().addr();
        let (_, &(end, slot)) = self.by_start.range(..=start).next_back()?;
        (start + bytes.len() <= end).then_some(slot)
    }

    /// Registers as much as the free slots and the memlock limit allow.
    pub fn add(&mut self, ring: &IoUring, addresses: &Range<usize>) {
        for slice in slices(addresses) {
            if let Some(slot) = self.free.pop_if(|&mut slot| set(ring, slot, vector(slice.clone())).is_ok()) {
                self.by_start.insert(slice.start, (slice.end, slot));
            }
        }
    }

    pub fn remove(&mut self, ring: &IoUring, addresses: &Range<usize>) {
        for (_, (_, slot)) in self.by_start.extract_if(addresses.clone(), |_, _| true) {
            self.free.extend(set(ring, slot, EMPTY).map(|()| slot));
        }
    }
}

fn set(ring: &IoUring, slot: u16, vector: libc::iovec) -> io::Result<()> {
    // SAFETY: as in `register_arena`. Operations in flight keep the pages that the slot had.
    unsafe { ring.submitter().register_buffers_update(slot.into(), &[vector], None) }
}
