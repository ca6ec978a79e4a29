//! Device buffers, which are blocks of the pool's slabs.
//!
//! A freed block is reused at once, because the computing stream orders all work on it. Whatever
//! uses a buffer on another stream, as NCCL and loans do, starts after the computing stream's work
//! so far, and holds the buffer until its use has ended or the computing stream waits for it.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use gradmesh_comms::nvidia::CudaMemory;

use super::Cuda;
use super::driver::Stream;
use super::libraries::driver::{self as sys, CUresult};
use super::loan::HostStaging;
use super::pinned::Staging;
use crate::accel::MemoryStats;
use crate::accel::pool::{Extent, SlabPool, lock};
use crate::error::ensure;
use crate::units;
use crate::{Error, Result};

/// What a device's buffers share with it, and with the threads that move them between ranks.
pub(super) struct Memory {
    pub stream: Arc<Stream>,
    pool: Mutex<SlabPool<Allocation>>,
    /// The ranks that share the card, this one included.
    ranks: AtomicUsize,
    pub host_staging: HostStaging,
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
    extent: Extent,
    address: u64,
    len: usize,
}

impl Drop for Block {
    fn drop(&mut self) {
        lock(&self.memory.pool).release(self.extent);
    }
}

impl Memory {
    pub fn new(stream: &Arc<Stream>) -> Result<Arc<Self>> {
        let memory = Self {
            stream: Arc::clone(stream),
            pool: Mutex::new(SlabPool::new(0)),
            ranks: AtomicUsize::new(1),
            host_staging: HostStaging::new(&stream.context)?,
            staging: Mutex::default(),
        };
        memory.claim_share(1)?;
        Ok(Arc::new(memory))
    }

    /// What cuBLAS and kernels take later, and not from the pool.
    fn reserve(&self) -> usize {
        (self.stream.context.card.bytes / 16).min(1 << 30)
    }

    /// Limits the pool to its share of what the card has free now, for one of `ranks`.
    fn claim_share(&self, ranks: usize) -> Result<()> {
        let share = self.stream.context.free_bytes()? / ranks;
        let mut pool = lock(&self.pool);
        pool.limit = (share + pool.held_bytes()).saturating_sub(self.reserve());
        self.ranks.store(ranks, Ordering::Relaxed);
        Ok(())
    }

    /// The card's name as the subject of a sentence, with whoever else takes its memory.
    fn name_with_other_users(&self) -> Result<String> {
        let (context, ranks) = (&self.stream.context, self.ranks.load(Ordering::Relaxed));
        let (card, pool_bytes) = (&context.card, lock(&self.pool).held_bytes());
        // The driver does not say who holds the rest, and a little is always this process's context.
        let others = card.bytes.saturating_sub(context.free_bytes()? + pool_bytes);
        let mut clauses = Vec::from_iter((ranks > 1).then(|| format!("which {ranks} ranks share")));
        if others > self.reserve() {
            let [others, all] = [others, card.bytes].map(|bytes| units::bytes(bytes as u64));
            clauses.push(format!(
                "where other processes and NVIDIA's libraries hold {others} of {all} (see nvidia-smi)"
            ));
        }
        if clauses.is_empty() {
            return Ok(card.to_string());
        }
        Ok(format!("{card}, {},", clauses.join(" and ")))
    }

    pub fn capacity(&self) -> Option<usize> {
        Some(lock(&self.pool).limit)
    }

    pub fn stats(&self) -> MemoryStats {
        lock(&self.pool).stats()
    }

    pub fn reset_peak(&self) {
        lock(&self.pool).reset_peak();
    }

    pub fn allocate(self: &Arc<Self>, len: usize) -> Result<CudaBuffer> {
        self.stream.context.enter()?;
        let mut pool = lock(&self.pool);
        let Some(extent) = pool.take(len, |size| Allocation::new(&self.stream, size)) else {
            let in_use = pool.stats().current_bytes;
            drop(pool);
            // If the device has failed, this gives that error.
            let device = self.name_with_other_users()?;
            return Err(Error::OutOfMemory { device, requested: len, in_use });
        };
        let (slab, offset) = pool.locate(extent);
        let address = slab.address + offset as u64;
        Ok(CudaBuffer(Arc::new(Block { memory: Arc::clone(self), extent, address, len })))
    }
}

impl Cuda {
    /// Gives each later buffer a new allocation of its own, in which a memory checker sees overruns
    /// and reads of unwritten bytes. That is slow.
    #[doc(hidden)]
    #[must_use]
    pub fn with_separate_allocations(self) -> Self {
        lock(&self.runtime.memory.pool).separates_blocks = true;
        self
    }

    /// Leaves equal shares of the card's free memory to the `ranks` that have opened it.
    pub(crate) fn share_card_among(&self, ranks: usize) -> Result<()> {
        self.runtime.memory.claim_share(ranks)
    }

    /// Takes from the capacity what NCCL's `communicators` will allocate as they connect. NCCL cannot
    /// recover if the pool has taken that first.
    pub(crate) fn leave_room_for_nccl(&self, communicators: usize) {
        // Its users report 544 to 688 MB for one communicator of eight A100s.
        let each = (self.runtime.context.card.bytes / 32).min(768 << 20);
        let mut pool = lock(&self.runtime.memory.pool);
        pool.limit = pool.limit.saturating_sub(communicators * each);
    }

    pub(crate) fn card_uuid(&self) -> [u8; 16] {
        self.runtime.context.card.uuid
    }

    pub(crate) fn card_summary(&self) -> Result<crate::accel::CardSummary> {
        Ok(crate::accel::CardSummary {
            name_with_other_users: self.runtime.memory.name_with_other_users()?,
            capability: self.runtime.context.card.capability,
        })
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
        let (Memory { stream, staging, pool, .. }, len) = (&**self.memory(), bytes.len());
        let address = self.locate(offset, len)?;
        if len == 0 {
            return stream.synchronize();
        }
        // SAFETY: `locate` has checked the bytes.
        unsafe { lock(staging).read(stream, address, bytes) }?;
        // Freeing a slab waits for the whole card. A step ends with a read, so that costs least here.
        lock(pool).merge_idle(|size| Allocation::new(stream, size));
        Ok(())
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
