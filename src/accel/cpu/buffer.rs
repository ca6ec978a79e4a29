//! CPU buffers, and the claims by which kernels and transfers reach their bytes.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;
use gradmesh_comms::{Access, HostBuffer, Staged};
use smallvec::SmallVec;

use super::pool::{Extent, Pool};
use crate::Result;
use crate::error::ensure;

/// Host memory from a [`Cpu`](super::Cpu)'s pool. A ring sends and receives it with no copy.
#[derive(Clone)]
pub struct CpuBuffer(Arc<Block>);

/// Byte ranges in use, each with whether it is being written.
type Claimed = SmallVec<[(Range<usize>, bool); 2]>;

struct Block {
    pool: Arc<Pool>,
    extent: Extent,
    start: *mut u8,
    len: usize,
    claimed: Mutex<Claimed>,
}

// SAFETY: the bytes are reached only through claims, which `claimed` keeps from conflicting.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    fn claimed(&self) -> MutexGuard<'_, Claimed> {
        self.claimed.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.pool.release(self.extent);
    }
}

impl CpuBuffer {
    pub(super) fn new(pool: &Arc<Pool>, len: usize) -> Result<Self> {
        let (extent, start) = pool.take(len)?;
        let pool = Arc::clone(pool);
        Ok(Self(Arc::new(Block { pool, extent, start, len, claimed: Mutex::default() })))
    }

    pub(super) fn len(&self) -> usize {
        self.0.len
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Borrows `bytes`, as a `RefCell` would: many readers or one writer.
    pub(super) fn claim(&self, bytes: Range<usize>, write: bool) -> Result<Claim> {
        let len = self.0.len;
        let within = bytes.start <= bytes.end && bytes.end <= len;
        ensure!(within, "cpu", "bytes {bytes:?} are outside a buffer of {len}");
        let mut claimed = self.0.claimed();
        let conflict = claimed.iter().any(|(other, written)| {
            (write || *written) && other.start.max(bytes.start) < other.end.min(bytes.end)
        });
        ensure!(!conflict, "cpu", "a buffer is in use by a collective or by another operand");
        claimed.push((bytes.clone(), write));
        Ok(Claim { block: Arc::clone(&self.0), bytes, write })
    }
}

impl fmt::Debug for CpuBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CpuBuffer({} bytes)", self.0.len)
    }
}

/// Access to a range of a buffer, until it is dropped.
pub(super) struct Claim {
    block: Arc<Block>,
    bytes: Range<usize>,
    write: bool,
}

impl Claim {
    pub fn as_ptr(&self) -> *mut u8 {
        self.block.start.wrapping_add(self.bytes.start)
    }

    /// The range must start and end on whole elements.
    pub fn elements<T: Pod>(&self) -> &[T] {
        // SAFETY: the range is inside the live, initialised block, and no other claim writes it.
        bytemuck::cast_slice(unsafe { std::slice::from_raw_parts(self.as_ptr(), self.bytes.len()) })
    }

    pub fn elements_mut<T: Pod>(&mut self) -> &mut [T] {
        assert!(self.write, "only a claim for writing gives mutable access");
        // SAFETY: the range is inside the live, initialised block, and no other claim overlaps it.
        let bytes = unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.bytes.len()) };
        bytemuck::cast_slice_mut(bytes)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut claimed = self.block.claimed();
        let is_this_claim =
            |(bytes, write): &(Range<usize>, bool)| *bytes == self.bytes && *write == self.write;
        if let Some(index) = claimed.iter().position(is_this_claim) {
            claimed.swap_remove(index);
        }
    }
}

impl HostBuffer for CpuBuffer {
    fn stage(
        &self,
        bytes: Range<usize>,
        access: Access,
    ) -> gradmesh_comms::Result<Box<dyn Staged>> {
        match self.claim(bytes, access != Access::Read) {
            Ok(claim) => Ok(Box::new(claim)),
            Err(error) => Err(error.into_staging()),
        }
    }
}

impl Staged for Claim {
    fn bytes(&self) -> &[u8] {
        self.elements()
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        self.elements_mut()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn claims_allow_many_readers_or_one_writer_of_each_byte() {
        let buffer = CpuBuffer::new(&Arc::new(Pool::new(usize::MAX)), 16).unwrap();
        let reader = buffer.claim(0..8, false).unwrap();
        assert!(buffer.claim(4..12, false).is_ok());
        assert!(buffer.claim(4..12, true).is_err());
        let _writer = buffer.claim(8..16, true).unwrap();
        assert!(buffer.claim(12..16, false).is_err());
        assert!(buffer.claim(16..20, false).is_err());
        drop(reader);
        assert!(buffer.claim(0..8, true).is_ok());
    }
}
