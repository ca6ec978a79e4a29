//! A circle of bytes in memory that two processes share. One only writes it, and one only reads.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use memmap2::MmapRaw;

/// Small enough to stay in the last-level cache.
pub(super) const CAPACITY: usize = 2 << 20;
const HEAD_BYTES: usize = 4096;
pub(super) const BYTES: usize = HEAD_BYTES + CAPACITY;

/// What one side tells the other, on cache lines of its own.
#[repr(C, align(128))]
pub(super) struct Side {
    /// The bytes that it has written or read so far. It wraps around.
    pub count: AtomicUsize,
    /// Set while it sleeps, or is about to.
    pub waits: AtomicBool,
}

pub(super) struct Region(MmapRaw);

impl Region {
    pub fn map(memory: &File) -> io::Result<Self> {
        let mapping = MmapRaw::map_raw(memory)?;
        let is_whole = mapping.len() >= BYTES;
        if is_whole { Ok(Self(mapping)) } else { Err(io::ErrorKind::InvalidData.into()) }
    }

    /// The writer's and the reader's.
    pub fn sides(&self) -> &[Side; 2] {
        // SAFETY: the mapping starts on a page and outlives the result. It starts as zeros, and
        // both processes reach these bytes only through the atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }

    /// The start and the length of up to `most` bytes from `count` on, as far as the circle's end.
    pub fn stretch(&self, count: usize, most: usize) -> (*mut u8, usize) {
        let start = count % CAPACITY;
        (self.0.as_mut_ptr().wrapping_add(HEAD_BYTES + start), most.min(CAPACITY - start))
    }
}
