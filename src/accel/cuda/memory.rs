//! Device buffers. All work on them is ordered by one stream, so a freed one is reused at once.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use gradmesh_comms::nvidia::CudaMemory;

use super::driver::Stream;
use super::libraries::driver::{self as sys, CUresult};
use super::loan::Ferry;
use super::pinned::Staging;
use crate::accel::MemoryStats;
use crate::accel::pool::{Pool, lock, size_class};
use crate::error::ensure;
use crate::{Error, Result};

/// What a device's buffers share with it, and with the threads that move them between ranks.
pub(super) struct Memory {
    pub stream: Arc<Stream>,
    pool: Mutex<Pool<Allocation>>,
    pub ferry: Ferry,
    staging: Mutex<Staging>,
}

pub(super) struct Allocation {
    stream: Arc<Stream>,
    address: u64,
}

impl Allocation {
    /// `None` if there is no room, or if the device has failed.
    fn new(stream: &Arc<Stream>, size: usize) -> Option<Self> {
        let mut address = 0;
        // SAFETY: it writes one address.
        let allocate = || unsafe { sys::cuMemAlloc_v2(&mut address, size) };
        let made =
            stream.context.attempt("cuMemAlloc", CUresult::CUDA_ERROR_OUT_OF_MEMORY, allocate);
        made.ok()?.then(|| Self { stream: Arc::clone(stream), address })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.stream.drain();
        // SAFETY: the stream has waited for every use of it, and is now empty.
        self.stream.context.release(|| unsafe { sys::cuMemFree_v2(self.address) });
    }
}

/// Memory of a [`Cuda`](super::Cuda) device. NCCL moves it directly, and a ring through the host.
#[derive(Clone)]
pub struct CudaBuffer(Arc<Block>);

struct Block {
    memory: Arc<Memory>,
    /// Taken only by `drop`.
    allocation: Option<Allocation>,
    address: u64,
    size: usize,
    len: usize,
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(allocation) = self.allocation.take() {
            lock(&self.memory.pool).release(self.size, allocation);
        }
    }
}

impl Memory {
    pub fn new(stream: &Arc<Stream>) -> Result<Arc<Self>> {
        // The context, NCCL, cuBLAS and kernels take their memory later, and not from the pool.
        let bytes = stream.context.card.bytes;
        let for_libraries = (bytes / 8).min(3 << 29);
        Ok(Arc::new(Self {
            stream: Arc::clone(stream),
            pool: Mutex::new(Pool::new(bytes - for_libraries)),
            ferry: Ferry::new(&stream.context)?,
            staging: Mutex::default(),
        }))
    }

    pub fn capacity(&self) -> Option<usize> {
        lock(&self.pool).limit()
    }

    pub fn stats(&self) -> MemoryStats {
        lock(&self.pool).stats
    }

    pub fn reset_peak(&self) {
        let stats = &mut lock(&self.pool).stats;
        stats.peak_bytes = stats.current_bytes;
    }

    pub fn allocate(self: &Arc<Self>, len: usize) -> Result<CudaBuffer> {
        let context = &self.stream.context;
        context.enter()?;
        let mut pool = lock(&self.pool);
        let in_use = pool.stats.current_bytes;
        let exhausted =
            || Error::OutOfMemory { device: context.card.to_string(), requested: len, in_use };
        let size =
            size_class(len).filter(|&size| size <= context.card.bytes).ok_or_else(exhausted)?;
        let create = || Allocation::new(&self.stream, size);
        let allocation = pool.take(size, create).or_else(|| {
            pool.drop_free();
            pool.take(size, create)
        });
        let Some(Allocation { address, .. }) = allocation else {
            return context.enter().and(Err(exhausted()));
        };
        Ok(CudaBuffer(Arc::new(Block { memory: Arc::clone(self), allocation, address, size, len })))
    }
}

impl CudaBuffer {
    pub(super) fn memory(&self) -> &Arc<Memory> {
        &self.0.memory
    }

    /// The device's address of its first byte: a multiple of 256.
    pub(super) fn address(&self) -> u64 {
        self.0.address
    }

    /// The address of byte `offset`, if `len` bytes lie there.
    pub(super) fn locate(&self, offset: usize, len: usize) -> Result<u64> {
        let within = offset.checked_add(len).is_some_and(|end| end <= self.0.len);
        ensure!(within, "cuda", "{len} bytes from byte {offset} on are outside {self:?}");
        Ok(self.address() + offset as u64)
    }

    pub(super) fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let (Memory { stream, staging, .. }, len) = (&**self.memory(), bytes.len());
        stream.context.enter()?;
        // SAFETY: `locate` checks the bytes, and they are not freed before the stream is empty.
        unsafe { lock(staging).write(stream, self.locate(offset, len)?, bytes) }
    }

    pub(super) fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (Memory { stream, staging, .. }, len) = (&**self.memory(), bytes.len());
        let address = self.locate(offset, len)?;
        if len == 0 {
            return stream.synchronize();
        }
        // SAFETY: `locate` has checked the bytes.
        unsafe { lock(staging).read(stream, address, bytes) }
    }
}

// SAFETY: the addresses stay this buffer's own until its last clone is dropped.
unsafe impl CudaMemory for CudaBuffer {
    fn addresses(&self) -> Range<u64> {
        self.address()..self.address() + self.0.len as u64
    }
}

impl fmt::Debug for CudaBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a buffer of {} bytes", self.0.len)
    }
}
