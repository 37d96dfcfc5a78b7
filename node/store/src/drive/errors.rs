//! Tells a drive that has failed from one with a bad sector.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use parking_lot::Mutex;

use super::Extent;
use crate::record::{PAGE_BYTES, aligned};

/// The transfers that have failed since one last worked.
#[derive(Default)]
pub struct Errors {
    count: AtomicU32,
    pages: Mutex<Vec<Range<usize>>>,
}

impl Errors {
    pub fn clear(&self) {
        if self.count.load(Relaxed) > 0 {
            let mut pages = self.pages.lock();
            pages.clear();
            self.count.store(0, Relaxed);
        }
    }

    /// Returns how many have failed on pages of their own. Many small chunks share a page, and so its error.
    pub fn add(&self, extents: &[Extent]) -> u32 {
        let failed = extents.iter().map(|it| aligned(&(it.offset as usize..it.offset as usize + it.len), PAGE_BYTES));
        let mut pages = self.pages.lock();
        if !failed.clone().any(|new| pages.iter().any(|old| old.start < new.end && new.start < old.end)) {
            pages.extend(failed);
            self.count.fetch_add(1, Relaxed);
        }
        self.count.load(Relaxed)
    }
}
