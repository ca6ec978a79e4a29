//! The adapter's buffers, their pool, and what is done when memory runs out.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use wgpu::{BufferUsages, MapMode};

use super::batch::Batch;
use super::driver::Driver;
use super::loan::Shuttles;
use super::mapped::Mapped;
pub(super) use crate::accel::pool::lock;
use crate::accel::pool::{BufferPool, Lease, size_class};
use crate::{Error, Result};

/// The most that one wait reads back.
pub(super) const INBOX_BYTES: usize = 4 << 20;
const TENSOR_USAGE: BufferUsages =
    BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);

/// What a device's buffers share with it, and with the threads that move them between ranks.
pub(super) struct Memory {
    pub driver: Driver,
    pub batch: Mutex<Batch>,
    pub pool: Mutex<BufferPool<wgpu::Buffer>>,
    /// The blocks whose buffers are larger than they need, by their addresses.
    oversized: Mutex<HashMap<usize, Weak<Block>>>,
    pub shuttles: Mutex<Shuttles>,
    pub inbox: Mutex<Mapped>,
    /// A multiple of 16.
    pub largest_buffer: usize,
}

/// One of the adapter's buffers, in use.
pub(super) struct Block {
    memory: Arc<Memory>,
    lease: Lease<wgpu::Buffer>,
    /// Replaces an oversized buffer when memory runs out. It is set under the batch's lock, so a
    /// command that picks its buffer under that lock is ordered with the move.
    shrunk: OnceLock<wgpu::Buffer>,
}

impl Drop for Block {
    fn drop(&mut self) {
        let Lease { size, needed, .. } = self.lease;
        if size > needed {
            lock(&self.memory.oversized).remove(&std::ptr::from_ref(self).addr());
        }
        let shrunk = self.shrunk.take().map(|buffer| Lease { buffer, size: needed, needed });
        lock(&self.memory.pool).release(shrunk.unwrap_or_else(|| self.lease.clone()));
    }
}

impl Memory {
    pub fn new(driver: Driver, limit: usize, largest_buffer: usize) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            batch: Mutex::new(Batch::new(&driver)?),
            pool: Mutex::new(BufferPool::new(limit)),
            oversized: Mutex::default(),
            shuttles: Mutex::default(),
            inbox: Mutex::new(Mapped::new(&driver, MapMode::Read, INBOX_BYTES)?),
            largest_buffer: largest_buffer / 16 * 16,
            driver,
        }))
    }

    /// The size of the buffer for `len` bytes, if the adapter allows one so large.
    pub fn size_for(&self, len: usize) -> Option<usize> {
        Some(size_class(len)?.min(self.largest_buffer)).filter(|&size| size >= len)
    }

    /// The size of each part of what no one buffer holds. As a power of two, it suits any alignment.
    pub fn segment_bytes(&self) -> usize {
        1 << self.largest_buffer.ilog2()
    }

    pub fn exhausted(&self, requested: usize) -> Error {
        let in_use = lock(&self.pool).stats.current_bytes;
        Error::OutOfMemory { device: self.driver.name.clone(), requested, in_use }
    }

    /// `None` if there is no room, or if the adapter allows no buffer so large.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Result<Option<Arc<Block>>> {
        self.driver.check()?;
        let Some(size) = self.size_for(len) else { return Ok(None) };
        let take = || lock(&self.pool).take(size, |size| self.create_buffer(size));
        let mut lease = take();
        if lease.is_none() {
            self.reclaim()?;
            lease = take();
        }
        let Some(lease) = lease else { return Ok(None) };
        let (memory, shrunk) = (Arc::clone(self), OnceLock::new());
        let block = Arc::new(Block { memory, lease, shrunk });
        if block.lease.size > size {
            lock(&self.oversized).insert(Arc::as_ptr(&block).addr(), Arc::downgrade(&block));
        }
        Ok(Some(block))
    }

    /// `None` if there is no room, or if the adapter allows none so large.
    fn create_buffer(&self, size: usize) -> Option<wgpu::Buffer> {
        (size <= self.largest_buffer).then(|| self.driver.create_buffer(size, TENSOR_USAGE))?
    }

    /// Gives back all memory that no tensor needs, so that whatever fits the device fits the pool.
    fn reclaim(&self) -> Result<()> {
        lock(&self.pool).tighten();
        // On an integrated GPU, idle staging buffers hold memory that a tensor could have.
        lock(&self.shuttles).clear();
        // A dropped buffer's memory comes back only when the work that used it has ended.
        self.synchronize()?;
        let mut blocks = Vec::from_iter(lock(&self.oversized).values().filter_map(Weak::upgrade));
        blocks.retain(|block| block.shrunk.get().is_none());
        // The smallest needs the least room to move, and then leaves more for the next.
        blocks.sort_by_key(|block| block.lease.needed);
        for block in blocks {
            let Lease { buffer: old, needed, .. } = &block.lease;
            let Some(new) = self.create_buffer(*needed) else { break };
            let mut batch = lock(&self.batch);
            batch.copy(&self.driver, [(old, 0), (&new, 0)], *needed, None)?;
            block.shrunk.get_or_init(|| new);
            drop(batch);
            lock(&self.pool).note_shrunk(&block.lease);
            self.synchronize()?;
            old.destroy();
        }
        Ok(())
    }

    pub fn synchronize(&self) -> Result<()> {
        lock(&self.batch).submit(&self.driver)?;
        self.driver.poll(true)
    }
}

impl Block {
    pub fn raw(&self) -> &wgpu::Buffer {
        self.shrunk.get().unwrap_or(&self.lease.buffer)
    }
}
