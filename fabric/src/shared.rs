//! Memory that a client shares with the nodes on its host, which write straight into it.
//!
//! Another process's write cannot be called off. So pages that a node may still write to are *retired*: the
//! client maps private ones in their place. A forked child stops sharing in the same way.
#![allow(unsafe_code)]

use std::{
    cell::RefCell,
    io,
    ops::Range,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr::{self, NonNull},
    sync::{
        Arc, Mutex, MutexGuard, Once, Weak,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
};

use rustix::{
    fs::{self, MemfdFlags, SealFlags},
    mm::{self, MapFlags},
    param::page_size,
};

use crate::{
    Buffer, Region,
    region::{HUGE_PAGE_BYTES, READ_WRITE},
};

/// Each shared region takes a file descriptor, and a mapping in every node that it is shown to.
pub const MAX_REGIONS: usize = 128;

static FILES: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
static ANY_RETIRED: AtomicBool = AtomicBool::new(false);

struct Entry {
    file: Weak<SharedFile>,
    addresses: Range<usize>,
    retired: Vec<Range<usize>>,
}

/// The memfd behind a shared region. It lives as long as the region does.
pub struct SharedFile {
    /// Unique in this process.
    pub id: u32,
    file: OwnedFd,
    start: usize,
    forked: AtomicBool,
}

impl AsFd for SharedFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Whole pages of a buffer that a node can write to.
pub struct SharedPages<'a> {
    pub file: &'a Arc<SharedFile>,
    pub file_offset: u64,
    /// Counted from the start of the buffer.
    pub bytes: Range<usize>,
}

impl Region {
    /// Zeroed, touched memory that nodes on this host can map but nobody can shrink. It is on huge pages where the
    /// kernel can collapse them.
    ///
    /// In a forked child, writes are private, but a page that the child has not written follows the parent's.
    pub fn shared(len: usize) -> io::Result<Self> {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        static WATCH_FORKS: Once = Once::new();
        // SAFETY: the handlers only take a lock, map memory and release the lock.
        WATCH_FORKS.call_once(|| _ = unsafe { libc::pthread_atfork(Some(lock), Some(unlock), Some(stop_sharing)) });
        if files().len() >= MAX_REGIONS {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        let padded = len.next_multiple_of(if len > HUGE_PAGE_BYTES / 2 { HUGE_PAGE_BYTES } else { page_size() });
        let file = fs::memfd_create("headrace", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        // Anonymous memory first: the kernel refuses an absurd size of that, but of no memfd.
        let mut region = Self::anonymous(padded)?;
        fs::ftruncate(&file, padded as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        map_over(&region, &file)?;
        region.populate()?;
        // SAFETY: collapsing changes no contents. It works whatever `shmem_enabled` says, from Linux 6.1 on.
        unsafe { libc::madvise(region.start().as_ptr().cast(), padded, libc::MADV_COLLAPSE) };

        let addresses = region.addresses();
        let file = Arc::new(SharedFile {
            id: NEXT_ID.fetch_add(1, Relaxed),
            file,
            start: addresses.start,
            forked: false.into(),
        });
        files().push(Entry { file: Arc::downgrade(&file), addresses, retired: Vec::new() });
        region.share(file, len);
        Ok(region)
    }
}

impl Buffer {
    /// The whole pages among the first `len` bytes, if they are shared and none of them is retired.
    pub fn shared_pages(&self, len: usize) -> Option<SharedPages<'_>> {
        let file = self.region().shared_file().filter(|file| !file.forked.load(Relaxed))?;
        let (start, end) = (self.address(), self.address() + len.min(self.len()));
        let pages = start.next_multiple_of(page_size())..end - end % page_size();
        let usable = !pages.is_empty() && !is_retired(&self[pages.start - start..pages.end - start]);
        usable.then(|| SharedPages {
            file,
            file_offset: (pages.start - file.start) as u64,
            bytes: pages.start - start..pages.end - start,
        })
    }
}

/// Puts zeroed private pages in the place of [`SharedPages`], so that no other process can change these bytes.
pub fn retire(pages: &mut [u8]) {
    let addresses = pages.as_ptr().addr()..pages.as_ptr().addr() + pages.len();
    let mut files = files();
    let entry =
        files.iter_mut().find(|entry| entry.addresses.contains(&addresses.start)).expect("the pages are shared");
    assert!(addresses.start.is_multiple_of(page_size()) && addresses.end.is_multiple_of(page_size()));
    // SAFETY: the caller borrows exactly these pages, and they stay mapped.
    let mapped = unsafe {
        mm::mmap_anonymous(pages.as_mut_ptr().cast(), pages.len(), READ_WRITE, MapFlags::PRIVATE | MapFlags::FIXED)
    };
    mapped.expect("cannot take memory out of a node's reach");
    entry.retired.push(addresses);
    ANY_RETIRED.store(true, Relaxed);
}

/// Whether any of these bytes has new pages, which no node sees, nor any NIC or GPU that registered the old ones.
pub fn is_retired(bytes: &[u8]) -> bool {
    let addresses = bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len();
    let overlaps = |retired: &Range<usize>| retired.start < addresses.end && addresses.start < retired.end;
    ANY_RETIRED.load(Relaxed) && files().iter().flat_map(|entry| &entry.retired).any(overlaps)
}

/// Called before a shared region is unmapped.
pub(crate) fn forget(file: &SharedFile) {
    files().retain(|entry| entry.addresses.start != file.start);
}

fn files() -> MutexGuard<'static, Vec<Entry>> {
    FILES.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

thread_local! {
    /// Held across a fork, so that the child finds the list whole.
    static FORKING: RefCell<Option<MutexGuard<'static, Vec<Entry>>>> = const { RefCell::new(None) };
}

extern "C" fn lock() {
    FORKING.set(Some(files()));
}

extern "C" fn unlock() {
    FORKING.take();
}

/// Keeps a child's reads into inherited memory from landing in its parent's and its siblings' too.
extern "C" fn stop_sharing() {
    for entry in FORKING.take().iter_mut().flat_map(|files| files.iter_mut()) {
        let Some(file) = entry.file.upgrade().filter(|file| !file.forked.swap(true, Relaxed)) else { continue };
        entry.retired.sort_unstable_by_key(|retired| retired.start);
        let mut start = entry.addresses.start;
        for retired in entry.retired.iter().chain([&(entry.addresses.end..entry.addresses.end)]) {
            if start < retired.start {
                let (flags, offset) = (MapFlags::PRIVATE | MapFlags::FIXED, (start - file.start) as u64);
                // SAFETY: the same bytes appear at the same addresses, in a process that has no other thread.
                let mapped = unsafe {
                    mm::mmap(
                        ptr::without_provenance_mut(start),
                        retired.start - start,
                        READ_WRITE,
                        flags,
                        &*file,
                        offset,
                    )
                };
                mapped.expect("cannot stop sharing memory with the parent process");
            }
            start = retired.end;
        }
    }
}

/// Maps `file` in the place of a new anonymous region, whose start suits huge pages.
fn map_over(region: &Region, file: &OwnedFd) -> io::Result<()> {
    let (start, len) = (region.start().as_ptr().cast(), region.addresses().len());
    // SAFETY: no buffer has been cut from the region, and the seals keep every page of the mapping backed.
    unsafe { mm::mmap(start, len, READ_WRITE, MapFlags::SHARED | MapFlags::FIXED, file, 0) }?;
    Ok(())
}

/// A client's shared region, as a node sees it. The client may change any byte at any time, so the node only writes.
#[derive(Clone)]
pub struct Attached(Arc<Region>);

impl Attached {
    /// Refuses a file that could shrink or run out of pages, since touching it would then end this process.
    pub fn new(file: OwnedFd) -> io::Result<Self> {
        let plain_memory = fs::fstatfs(&file)?.f_type == libc::TMPFS_MAGIC;
        if !plain_memory || !fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("it is not a sealed memfd"));
        }
        let region = Region::anonymous(fs::fstat(&file)?.st_size as usize)?;
        map_over(&region, &file).map(|()| Self(Arc::new(region)))
    }

    pub fn addresses(&self) -> Range<usize> {
        self.0.addresses()
    }

    /// `None` if the range is not within the region.
    pub fn buffer(&self, offset: u64, len: usize) -> Option<Buffer> {
        let offset = usize::try_from(offset)
            .ok()
            .filter(|offset| offset.checked_add(len).is_some_and(|end| end <= self.addresses().len()))?;
        // SAFETY: the range was just checked, and the clone keeps it mapped. Buffers may overlap if the client asks
        // for that, which garbles only its own bytes, because the node never reads them.
        Some(unsafe { Region::foreign(NonNull::add(self.0.start(), offset), len, self.0.clone()) }.into())
    }
}

/// Copies into memory that another core has read, and reads next. The C library's ordinary stores first fetch each line
/// from that core's cache, which between the dies of a server CPU halves the rate. The string instruction does not.
pub fn copy_for_another_core(target: &mut [u8], source: &[u8]) {
    assert_eq!(target.len(), source.len());
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: it copies forwards between two slices of this length, which cannot overlap.
    unsafe {
        std::arch::asm!(
            "rep movsb",
            inout("rdi") target.as_mut_ptr() => _,
            inout("rsi") source.as_ptr() => _,
            inout("rcx") source.len() => _,
            options(nostack, preserves_flags),
        );
    }
    #[cfg(not(all(target_arch = "x86_64", not(miri))))]
    target.copy_from_slice(source);
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: usize = 4096;

    fn attach(buffer: &Buffer) -> Attached {
        Attached::new(buffer.shared_pages(usize::MAX).unwrap().file.as_fd().try_clone_to_owned().unwrap()).unwrap()
    }

    #[test]
    fn a_node_writes_to_shared_pages_until_they_are_retired() {
        let mut buffer = Buffer::from(Region::shared(4 * PAGE).unwrap());
        let node = attach(&buffer);
        drop(buffer.split_to(1));
        let SharedPages { file_offset, bytes, .. } = buffer.shared_pages(3 * PAGE).unwrap();
        assert_eq!((file_offset, bytes.clone()), (PAGE as u64, PAGE - 1..3 * PAGE - 1));
        assert!(node.buffer(PAGE as u64, 3 * PAGE + 1).is_none());

        node.buffer(0, 4 * PAGE).unwrap().fill(1);
        assert!(buffer.iter().all(|&byte| byte == 1));
        retire(&mut buffer[bytes.clone()]);
        node.buffer(0, 4 * PAGE).unwrap().fill(2);
        assert!(buffer.iter().enumerate().all(|(at, &byte)| byte == if bytes.contains(&at) { 0 } else { 2 }));
        assert!(buffer.shared_pages(usize::MAX).is_none());
    }

    #[test]
    fn a_copy_for_another_core_is_exact_at_any_alignment() {
        let source: Vec<u8> = (1..=100).collect();
        for (start, len) in (0..17).flat_map(|start| [0, 1, 15, 16, 17, 83].map(|len| (start, len))) {
            let (mut target, mut expected) = ([0; 120], [0; 120]);
            copy_for_another_core(&mut target[start..][..len], &source[3..][..len]);
            expected[start..][..len].copy_from_slice(&source[3..][..len]);
            assert_eq!(target, expected);
        }
    }

    #[test]
    fn a_file_that_can_shrink_is_refused() {
        let file = fs::memfd_create("unsealed", MemfdFlags::ALLOW_SEALING).unwrap();
        fs::ftruncate(&file, PAGE as u64).unwrap();
        assert!(Attached::new(file).is_err());
    }

    #[test]
    fn a_forked_child_keeps_the_bytes_and_writes_in_private() {
        let mut buffer = Buffer::from(Region::shared(3 * PAGE).unwrap());
        retire(&mut buffer[PAGE..2 * PAGE]);
        buffer.fill(7);
        // SAFETY: the child only touches the buffer, and exits without unwinding.
        let status = unsafe {
            let child = libc::fork();
            if child == 0 {
                let inherited = buffer.iter().all(|&byte| byte == 7) && buffer.shared_pages(PAGE).is_none();
                buffer.fill(9);
                libc::_exit(i32::from(!inherited));
            }
            let mut status = -1;
            libc::waitpid(child, &mut status, 0);
            status
        };
        assert_eq!(status, 0);
        assert!(buffer.iter().all(|&byte| byte == 7));
    }
}
