//! One mapping or allocation, and what kind of pages it really got.
#![allow(unsafe_code)]

use std::{
    any::Any,
    fmt, io,
    ops::Range,
    ptr::{self, NonNull},
    sync::Arc,
};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::{
    device::Pinning,
    shared::{self, SharedFile},
};

pub const HUGE_PAGE_BYTES: usize = 2 << 20;
const GIANT_PAGE_BYTES: usize = 1 << 30;
pub(crate) const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Memory at a fixed address. Its bytes are reached only through the [`Buffer`](crate::Buffer)s cut from it.
pub struct Region {
    start: NonNull<u8>,
    len: usize,
    registered: bool,
    backing: Backing,
    pub(crate) pinning: Option<Pinning>,
    #[cfg(feature = "rdma")]
    pub(crate) registrations: crate::verbs::Registrations,
}

enum Backing {
    Mapping { mapped: Range<usize>, hugetlb_page_bytes: Option<usize>, file: Option<Arc<SharedFile>> },
    Owner { _keeps_memory_alive: Box<dyn Any + Send + Sync> },
}

// SAFETY: a region never touches its bytes, and its backing may be dropped on any thread.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

/// The pages behind a region, as the kernel reports them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pages {
    Hugetlb { page_bytes: usize },
    Transparent { percent: u8 },
    Small,
}

impl fmt::Display for Pages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hugetlb { page_bytes: GIANT_PAGE_BYTES } => f.write_str("1 GiB huge pages"),
            Self::Hugetlb { .. } => f.write_str("2 MiB huge pages"),
            Self::Transparent { percent } => write!(f, "{percent}% transparent huge pages"),
            Self::Small => f.write_str("small pages"),
        }
    }
}

impl Region {
    /// A node's arena: the largest pages to be had, spread over `numa_nodes` (anywhere if empty) and touched now.
    pub fn arena(len: usize, numa_nodes: &[u32]) -> io::Result<Self> {
        let prepare = |region: Self| {
            region.interleave(numa_nodes);
            region.populate().map(|()| region)
        };
        [(GIANT_PAGE_BYTES, MapFlags::HUGE_1GB), (HUGE_PAGE_BYTES, MapFlags::HUGE_2MB)]
            .into_iter()
            .filter(|(page_bytes, _)| *page_bytes == HUGE_PAGE_BYTES || len.is_multiple_of(*page_bytes))
            .find_map(|(page_bytes, size)| Self::hugetlb(len, page_bytes, size).and_then(prepare).ok())
            .map_or_else(|| Self::anonymous(len).and_then(prepare), Ok)
    }

    /// Zeroed memory on transparent huge pages, which unlike hugetlb are safe to `fork` with.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        let padded = len.checked_add(HUGE_PAGE_BYTES).ok_or(io::ErrorKind::OutOfMemory)?;
        // SAFETY: the kernel picks the address, so no memory in use is replaced.
        let base = unsafe { mm::mmap_anonymous(ptr::null_mut(), padded, READ_WRITE, MapFlags::PRIVATE) }?;
        let start = base.map_addr(|address| address.next_multiple_of(HUGE_PAGE_BYTES));
        // SAFETY: the range lies in the new mapping, and the advice changes no contents.
        // A kernel without huge pages refuses it, which `pages` then reports.
        let _ = unsafe { mm::madvise(start, len, Advice::LinuxHugepage) };
        Ok(Self::mapped(start, len, base.addr()..base.addr() + padded, None))
    }

    /// Memory that something else allocated, such as a tensor.
    ///
    /// # Safety
    /// The range must stay valid until `owner` is dropped. Nothing else may write to a part of it while a
    /// buffer over that part is read, or touch it at all while that buffer is written.
    pub unsafe fn foreign(start: NonNull<u8>, len: usize, owner: impl Any + Send + Sync) -> Self {
        Self::new(start, len, Backing::Owner { _keeps_memory_alive: Box::new(owner) })
    }

    /// Marks the region as long-lived, so that NICs register it and move bytes straight into it.
    #[must_use]
    pub fn registered(mut self) -> Self {
        self.registered = true;
        self
    }

    pub fn is_registered(&self) -> bool {
        self.registered
    }

    pub fn addresses(&self) -> Range<usize> {
        self.start.addr().get()..self.start.addr().get() + self.len
    }

    pub(crate) fn shared_file(&self) -> Option<&Arc<SharedFile>> {
        match &self.backing {
            Backing::Mapping { file, .. } => file.as_ref(),
            Backing::Owner { .. } => None,
        }
    }

    /// Records that the mapping is now of `file`, and that only its first `len` bytes were asked for.
    pub(crate) fn share(&mut self, shared: Arc<SharedFile>, len: usize) {
        if let Backing::Mapping { file, .. } = &mut self.backing {
            (*file, self.len) = (Some(shared), len.min(self.len));
        }
    }

    pub fn pages(&self) -> Pages {
        if let Backing::Mapping { hugetlb_page_bytes: Some(page_bytes), .. } = self.backing {
            return Pages::Hugetlb { page_bytes };
        }
        let smaps = std::fs::read_to_string("/proc/self/smaps").unwrap_or_default();
        match transparent_bytes(&smaps, self.addresses()) * 100 / self.len.max(1) {
            0 => Pages::Small,
            percent => Pages::Transparent { percent: percent.min(100) as u8 },
        }
    }

    /// Touches every page now. A cgroup that forbids huge pages makes this fail, where a plain write would
    /// end the process with a bus error.
    pub fn populate(&self) -> io::Result<()> {
        // SAFETY: the range is this region's own, and populating changes no contents.
        Ok(unsafe { mm::madvise(self.start.as_ptr().cast(), self.len, Advice::LinuxPopulateWrite) }?)
    }

    pub(crate) fn start(&self) -> NonNull<u8> {
        self.start
    }

    fn hugetlb(len: usize, page_bytes: usize, size: MapFlags) -> io::Result<Self> {
        let padded = len.next_multiple_of(page_bytes);
        let flags = MapFlags::PRIVATE | MapFlags::HUGETLB | size;
        // SAFETY: the kernel picks the address, so no memory in use is replaced.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), padded, READ_WRITE, flags) }?;
        Ok(Self::mapped(start, len, start.addr()..start.addr() + padded, Some(page_bytes)))
    }

    fn mapped(start: *mut libc::c_void, len: usize, mapped: Range<usize>, hugetlb_page_bytes: Option<usize>) -> Self {
        let start = NonNull::new(start.cast()).expect("mmap never picks address 0");
        Self::new(start, len, Backing::Mapping { mapped, hugetlb_page_bytes, file: None })
    }

    fn new(start: NonNull<u8>, len: usize, backing: Backing) -> Self {
        Self {
            start,
            len,
            registered: false,
            backing,
            pinning: None,
            #[cfg(feature = "rdma")]
            registrations: Default::default(),
        }
    }

    /// Best effort: container profiles may deny `mbind`, and the memory is still usable.
    fn interleave(&self, numa_nodes: &[u32]) {
        let mask = numa_nodes.iter().filter_map(|&node| 1u64.checked_shl(node)).fold(0, |mask, bit| mask | bit);
        if mask != 0 {
            let mask_bits = u64::BITS as usize + 1;
            // SAFETY: the range is this region's own, and `mask` outlives the call.
            unsafe { libc::syscall(libc::SYS_mbind, self.start, self.len, libc::MPOL_INTERLEAVE, &mask, mask_bits, 0) };
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // GPUs and NICs let go of the memory before it is freed.
        self.pinning = None;
        #[cfg(feature = "rdma")]
        self.registrations.clear();
        if let Backing::Mapping { mapped, file, .. } = &self.backing {
            file.as_deref().inspect(|file| shared::forget(file));
            // SAFETY: every buffer holds its region, so none is left to reach the mapping.
            let _ = unsafe { mm::munmap(self.start.as_ptr().with_addr(mapped.start).cast(), mapped.len()) };
        }
    }
}

/// Sums the huge pages over the mappings in `smaps` that overlap `addresses`.
fn transparent_bytes(smaps: &str, addresses: Range<usize>) -> usize {
    let address = |hex| usize::from_str_radix(hex, 16).ok();
    let (mut overlaps, mut total) = (false, 0);
    for line in smaps.lines() {
        let mut words = line.split_whitespace();
        let first = words.next().unwrap_or_default();
        if let Some((Some(start), Some(end))) = first.split_once('-').map(|(a, b)| (address(a), address(b))) {
            overlaps = start < addresses.end && addresses.start < end;
        } else if overlaps && matches!(first, "AnonHugePages:" | "ShmemPmdMapped:") {
            total += words.next().and_then(|kib| kib.parse::<usize>().ok()).unwrap_or(0) << 10;
        }
    }
    total
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_overlapping_mappings_count_as_huge() {
        let smaps = "1000-2000 rw-p\nAnonHugePages: 4 kB\n2000-6000 rw-p\nRss: 16 kB\nAnonHugePages: 8 kB\n";
        assert_eq!(transparent_bytes(smaps, 0x2000..0x6000), 8 << 10);
    }
}
