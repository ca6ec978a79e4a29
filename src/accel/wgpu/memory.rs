//! Device buffers, and the computing thread's transfers to and from them.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use wgpu::{BufferUsages, MapMode};

use super::batch::Batch;
use super::driver::{Driver, count};
use super::loan::Shuttles;
use super::logbook::LOGBOOK_BYTES;
use super::mapped::Mapped;
pub(super) use crate::accel::pool::lock;
use crate::accel::pool::{BufferPool, Lease, size_class};
use crate::error::ensure;
use crate::{Error, Result};

/// Copies move whole words of this many bytes.
pub(super) const WORD: usize = 4;
/// The most that one wait reads back.
const INBOX_BYTES: usize = 4 << 20;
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
    inbox: Mutex<Mapped>,
    largest_buffer: usize,
}

/// Memory of a [`Wgpu`](super::Wgpu) device. A ring moves it through the host.
#[derive(Clone)]
pub struct WgpuBuffer(Arc<Block>);

struct Block {
    memory: Arc<Memory>,
    lease: Lease<wgpu::Buffer>,
    /// Replaces an oversized buffer when memory runs out. It is set under the batch's lock, so a
    /// command that picks its buffer under that lock is ordered with the move.
    shrunk: OnceLock<wgpu::Buffer>,
    len: usize,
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
    pub fn new(driver: Driver, limit: usize) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            batch: Mutex::new(Batch::new(&driver)?),
            pool: Mutex::new(BufferPool::new(limit)),
            oversized: Mutex::default(),
            shuttles: Mutex::default(),
            inbox: Mutex::new(Mapped::new(&driver, MapMode::Read, INBOX_BYTES)?),
            largest_buffer: driver.device.limits().max_buffer_size.try_into().unwrap_or(usize::MAX),
            driver,
        }))
    }

    /// The size of the buffer for `len` bytes, if the adapter allows one so large.
    pub fn size_for(&self, len: usize) -> Option<usize> {
        Some(size_class(len)?.min(self.largest_buffer / 16 * 16)).filter(|&size| size >= len)
    }

    pub fn allocate(self: &Arc<Self>, len: usize) -> Result<WgpuBuffer> {
        self.driver.check()?;
        let exhausted = |device: String| {
            let in_use = lock(&self.pool).stats.current_bytes;
            Error::OutOfMemory { device, requested: len, in_use }
        };
        let size = self.size_for(len).ok_or_else(|| {
            let (name, most) = (&self.driver.name, self.largest_buffer >> 20);
            exhausted(format!("{name}, whose largest tensor is {most} MiB,"))
        })?;
        let take = || lock(&self.pool).take(size, |size| self.create_buffer(size));
        let mut lease = take();
        if lease.is_none() {
            self.reclaim()?;
            lease = take();
        }
        let lease = lease.ok_or_else(|| exhausted(self.driver.name.clone()))?;
        let (memory, shrunk) = (Arc::clone(self), OnceLock::new());
        let block = Arc::new(Block { memory, lease, shrunk, len });
        if block.lease.size > size {
            lock(&self.oversized).insert(Arc::as_ptr(&block).addr(), Arc::downgrade(&block));
        }
        Ok(WgpuBuffer(block))
    }

    /// `None` if there is no room, or if the adapter allows none so large.
    fn create_buffer(&self, size: usize) -> Option<wgpu::Buffer> {
        (size <= self.largest_buffer).then(|| self.driver.create_buffer(size, TENSOR_USAGE))?
    }

    /// Gives back all memory that no tensor needs, so that whatever fits the device fits the pool.
    fn reclaim(&self) -> Result<()> {
        lock(&self.pool).tighten();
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

/// The whole words that hold `bytes`.
pub(super) fn covering_words(bytes: &Range<usize>) -> Range<usize> {
    bytes.start / WORD * WORD..bytes.end.next_multiple_of(WORD)
}

impl WgpuBuffer {
    pub(super) fn memory(&self) -> &Arc<Memory> {
        &self.0.memory
    }

    pub(super) fn raw(&self) -> &wgpu::Buffer {
        self.0.shrunk.get().unwrap_or(&self.0.lease.buffer)
    }

    pub(super) fn len(&self) -> usize {
        self.0.len
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(super) fn range(&self, offset: usize, len: usize) -> Result<Range<usize>> {
        let (bytes, whole) = (offset..offset.saturating_add(len), self.len());
        ensure!(bytes.end <= whole, "wgpu", "bytes {bytes:?} are outside a buffer of {whole}");
        Ok(bytes)
    }

    pub(super) fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.range(offset, bytes.len())?;
        let Memory { driver, batch, inbox, .. } = &**self.memory();
        let mut inbox = lock(inbox);
        const PIECE: usize = INBOX_BYTES - LOGBOOK_BYTES - WORD;
        for (start, piece) in (offset..).step_by(PIECE).zip(bytes.chunks_mut(PIECE)) {
            let (words, request) = (covering_words(&(start..start + piece.len())), inbox.lend());
            let mut open = lock(batch);
            let ends = [(self.raw(), words.start), (inbox.raw(), LOGBOOK_BYTES)];
            let number = open.number();
            open.copy_logbook_to(inbox.raw());
            open.copy(driver, ends, words.len(), Some(request))?;
            drop(open);
            self.memory().synchronize()?;
            count(&driver.counters.readbacks);
            inbox.read(driver, |held| {
                piece.copy_from_slice(&held[LOGBOOK_BYTES + start - words.start..][..piece.len()]);
                lock(batch).logbook.check(driver, held, number)
            })??;
        }
        driver.check()
    }

    pub(super) fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let end = self.range(offset, bytes.len())?.end;
        let Memory { driver, batch, .. } = &**self.memory();
        let head = (offset.next_multiple_of(WORD).min(end)) - offset;
        let (head, rest) = bytes.split_at(head);
        let (whole, tail) = rest.split_at(rest.len() / WORD * WORD);
        self.write_part_of_word(offset, head)?;
        lock(batch).upload(driver, (self.raw(), offset + head.len()), whole)?;
        self.write_part_of_word(end - tail.len(), tail)
    }

    /// Waits for the word's other bytes, unless they are only the padding after the buffer.
    fn write_part_of_word(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let (mut word, start) = ([0; WORD], offset / WORD * WORD);
        let used = WORD.min(self.len() - start);
        if bytes.len() < used {
            self.read(start, &mut word[..used])?;
        }
        word[offset - start..][..bytes.len()].copy_from_slice(bytes);
        let Memory { driver, batch, .. } = &**self.memory();
        lock(batch).upload(driver, (self.raw(), start), &word)
    }
}

impl fmt::Debug for WgpuBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WgpuBuffer({} bytes)", self.len())
    }
}
