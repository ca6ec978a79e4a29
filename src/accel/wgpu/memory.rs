//! Device buffers, and the computing thread's transfers to and from them.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use wgpu::{BufferUsages, MapMode};

use super::batch::Batch;
use super::driver::{Driver, count};
use super::loan::Shuttles;
use super::logbook::LOGBOOK_BYTES;
use super::mapped::Mapped;
pub(super) use crate::accel::pool::lock;
use crate::accel::pool::{Pool, size_class};
use crate::error::ensure;
use crate::{Error, Result};

/// Copies move whole words of this many bytes.
pub(super) const WORD: usize = 4;
/// The most that one wait reads back.
const INBOX_BYTES: usize = 4 << 20;

/// What a device's buffers share with it, and with the threads that move them between ranks.
pub(super) struct Memory {
    pub driver: Driver,
    pub batch: Mutex<Batch>,
    pub pool: Mutex<Pool<wgpu::Buffer>>,
    pub shuttles: Mutex<Shuttles>,
    inbox: Mutex<Mapped>,
    largest_buffer: usize,
}

/// Memory of a [`Wgpu`](super::Wgpu) device. A ring moves it through the host.
#[derive(Clone)]
pub struct WgpuBuffer(Arc<Block>);

struct Block {
    memory: Arc<Memory>,
    raw: wgpu::Buffer,
    len: usize,
}

impl Drop for Block {
    fn drop(&mut self) {
        lock(&self.memory.pool).release(self.raw.size() as usize, self.raw.clone());
    }
}

impl Memory {
    pub fn new(driver: Driver, limit: usize) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            batch: Mutex::new(Batch::new(&driver)?),
            pool: Mutex::new(Pool::new(limit)),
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
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let take = || lock(&self.pool).take(size, || self.driver.create_buffer(size, usage));
        let mut raw = take();
        if raw.is_none() {
            // A dropped buffer's memory comes back only when the work that used it has ended.
            lock(&self.pool).drop_free();
            self.synchronize()?;
            raw = take();
        }
        let raw = raw.ok_or_else(|| exhausted(self.driver.name.clone()))?;
        Ok(WgpuBuffer(Arc::new(Block { memory: Arc::clone(self), raw, len })))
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
        &self.0.raw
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
            let ends = [(self.raw(), words.start), (inbox.raw(), LOGBOOK_BYTES)];
            let mut open = lock(batch);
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
