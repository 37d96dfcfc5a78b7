//! Registration: a region keeps its registrations and drops them before its memory, and a NIC finds them by address.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock};
use rustix::process::{Resource, getrlimit};
use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::memory_region::{MemoryRegion, RegisterMemoryRegionErrorKind};

use super::fork::ProcessBound;
use super::{Error, Nic, Remote};
use crate::Region;

/// The ranges that are registered with one NIC.
#[derive(Default)]
pub(super) struct Table {
    /// Remote keys by (start, end, local key).
    ranges: RwLock<BTreeMap<(usize, usize, u32), u32>>,
    /// Held while registering, which can take seconds and must neither happen twice nor hold up look-ups.
    registering: Mutex<()>,
}

/// One region's registrations, at most one for each NIC.
#[derive(Default)]
pub(crate) struct Registrations(Mutex<Vec<ProcessBound<Registration>>>);

impl Registrations {
    pub(crate) fn clear(&mut self) {
        self.0.get_mut().clear();
    }
}

struct Registration {
    pinned: Arc<MemoryRegion>,
    table: Weak<Table>,
}

impl Registration {
    fn place(&self) -> (usize, usize, u32) {
        let start = self.pinned.get_ptr();
        (start, start + self.pinned.region_len(), self.pinned.lkey())
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(table) = self.table.upgrade() {
            table.ranges.write().remove(&self.place());
        }
    }
}

impl Nic {
    /// Pins all of `region` and opens it to this NIC's peers, as far as the NIC and each queue pair allow, until the
    /// region is dropped. Doing it again costs nothing.
    pub fn register(&self, region: &Region) -> Result<(), Error> {
        let is_ours = |known: &ProcessBound<Registration>| known.table.as_ptr() == Arc::as_ptr(&self.registered);
        let _one_at_a_time = self.registered.registering.lock();
        if region.addresses().is_empty() || region.registrations.0.lock().iter().any(is_ours) {
            return Ok(());
        }
        // Bytes may then land in any order, which is safe because only completions are trusted.
        let flags = self.access.flags() | AccessFlags::RelaxedOrdering;
        // SAFETY: the region drops its registrations before its memory.
        let pinned = unsafe { self.pin(region.addresses(), flags) }?;
        let registration = Registration { pinned, table: Arc::downgrade(&self.registered) };
        self.registered.ranges.write().insert(registration.place(), registration.pinned.rkey());

        let mut registrations = region.registrations.0.lock();
        registrations.retain(|known| known.table.strong_count() > 0);
        registrations.push(ProcessBound::new(registration));
        Ok(())
    }

    /// How a peer names `bytes`, if they lie in a region that is registered with this NIC.
    pub fn remote(&self, bytes: &[u8]) -> Option<Remote> {
        let (_, key) = self.keys(bytes)?;
        Some(Remote { key, address: bytes.as_ptr().addr() as u64, len: bytes.len().try_into().ok()? })
    }

    /// The local and the remote key.
    pub(super) fn keys(&self, bytes: &[u8]) -> Option<(u32, u32)> {
        let start = bytes.as_ptr().addr();
        if crate::shared::is_retired(bytes) {
            return None;
        }
        let ranges = self.registered.ranges.read();
        let (&(_, end, local), &remote) = ranges.range(..=(start, usize::MAX, u32::MAX)).next_back()?;
        (start + bytes.len() <= end).then_some((local, remote))
    }

    /// # Safety
    /// The memory stays valid until the result is dropped.
    pub(super) unsafe fn pin(&self, addresses: Range<usize>, flags: AccessFlags) -> Result<Arc<MemoryRegion>, Error> {
        // SAFETY: the caller vouches for the memory.
        unsafe { self.domain.reg_mr(addresses.start, addresses.len(), flags) }.map_err(|error| {
            // The kernel says "out of memory" above the limit, and "not permitted" when the limit is 0.
            let is_refused = matches!(&error.0, RegisterMemoryRegionErrorKind::Ibverbs(cause)
                if matches!(cause.kind(), io::ErrorKind::OutOfMemory | io::ErrorKind::PermissionDenied));
            match getrlimit(Resource::Memlock).current {
                Some(limit) if is_refused => {
                    Error::LockedMemory { wanted_kib: addresses.len().div_ceil(1024) as u64, limit_kib: limit / 1024 }
                }
                _ => Error::verbs(&format!("register {} bytes", addresses.len()), self.name())(error),
            }
        })
    }
}
