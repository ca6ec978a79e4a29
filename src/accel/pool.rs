//! Keeps freed device buffers by size, so that a steady training step creates none.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::MemoryStats;
pub(super) use super::size_class;

/// Freed buffers are kept up to this, or up to twice the most that was ever in use if that is more.
const LEAST_KEPT_BYTES: usize = 64 << 20;

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) struct Pool<B> {
    free: BTreeMap<usize, Vec<B>>,
    free_bytes: usize,
    most_in_use: usize,
    pub stats: MemoryStats,
    limit: usize,
}

impl<B> Pool<B> {
    /// A pool that holds at most `limit` bytes.
    pub fn new(limit: usize) -> Self {
        let (free, stats) = (BTreeMap::new(), MemoryStats::default());
        Self { free, free_bytes: 0, most_in_use: 0, stats, limit }
    }

    /// A buffer of a [`size_class`], or `None` if there is no room. Queued work may still use it,
    /// which is safe because all work runs in order.
    pub fn take(&mut self, size: usize, create: impl FnOnce() -> Option<B>) -> Option<B> {
        let buffer = match self.free.get_mut(&size).and_then(Vec::pop) {
            Some(buffer) => {
                self.free_bytes -= size;
                buffer
            }
            None => self.create(size, create)?,
        };
        self.stats.current_bytes += size;
        self.stats.peak_bytes = self.stats.peak_bytes.max(self.stats.current_bytes);
        self.most_in_use = self.most_in_use.max(self.stats.current_bytes);
        Some(buffer)
    }

    fn create(&mut self, size: usize, create: impl FnOnce() -> Option<B>) -> Option<B> {
        let room = self.limit.checked_sub(self.stats.current_bytes.checked_add(size)?)?;
        if self.free_bytes > room.min((2 * self.most_in_use).max(LEAST_KEPT_BYTES)) {
            self.drop_free();
        }
        create()
    }

    pub fn release(&mut self, size: usize, buffer: B) {
        self.stats.current_bytes -= size;
        self.free_bytes += size;
        self.free.entry(size).or_default().push(buffer);
    }

    /// The most that it hands out, if that is known.
    pub fn limit(&self) -> Option<usize> {
        Some(self.limit).filter(|&limit| limit < usize::MAX)
    }

    pub fn drop_free(&mut self) {
        self.free.clear();
        self.free_bytes = 0;
    }
}
