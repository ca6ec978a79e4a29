//! Page-locked host memory, which a card copies to and from while the host goes on.

use std::collections::VecDeque;
use std::ops::Range;
use std::ptr::null_mut;
use std::slice;
use std::sync::Arc;

use super::driver::{Context, Event, Stream, call};
use super::libraries::driver::{self as sys, CUresult};
use crate::{Error, Result};

const SLAB_BYTES: usize = 4 << 20;
/// A host that is this many slabs ahead of the card, as when it loads a model, waits for it.
const MOST_SLABS: usize = 64;

pub(super) struct Pinned {
    context: Arc<Context>,
    start: *mut u8,
    len: usize,
    /// The end of the latest copy.
    pub moved: Event,
}

// SAFETY: it owns its bytes.
unsafe impl Send for Pinned {}

impl Pinned {
    pub fn new(context: &Arc<Context>, len: usize) -> Result<Self> {
        let (moved, mut start) = (Event::new(context)?, null_mut());
        // SAFETY: it writes one pointer.
        let allocate = || unsafe { sys::cuMemHostAlloc(&mut start, len, 0) };
        if !context.attempt("cuMemHostAlloc", CUresult::CUDA_ERROR_OUT_OF_MEMORY, allocate)? {
            let card = &context.card;
            return Err(Error::Device(format!(
                "the host has no {len} bytes to pin for {card}; free some of its memory"
            )));
        }
        // SAFETY: the allocation has `len` bytes. A slice of them must be initialised.
        unsafe { start.cast::<u8>().write_bytes(0, len) };
        Ok(Self { context: Arc::clone(context), start: start.cast(), len, moved })
    }

    fn pointer(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.len);
        self.start.wrapping_add(range.start)
    }

    /// # Safety
    /// No copy to `range` is in flight.
    pub unsafe fn bytes(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: the range is within the allocation, and the caller vouches for the rest.
        unsafe { slice::from_raw_parts(self.pointer(&range), range.len()) }
    }

    /// # Safety
    /// No copy to or from `range` is in flight.
    pub unsafe fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { slice::from_raw_parts_mut(self.pointer(&range), range.len()) }
    }

    /// Queues a copy of `range` to the device.
    ///
    /// # Safety
    /// The device has as many bytes at `address` until the copy ends.
    pub unsafe fn upload(&self, stream: &Stream, range: Range<usize>, address: u64) -> Result<()> {
        let (source, len) = (self.pointer(&range).cast(), range.len());
        // SAFETY: `drop` waits for the copy, and the caller vouches for its other end.
        unsafe { call!(self.context, cuMemcpyHtoDAsync_v2(address, source, len, stream.raw)) }?;
        stream.record(&self.moved)
    }

    /// Queues a copy from the device to the first `len` bytes.
    ///
    /// # Safety
    /// As for [`upload`](Self::upload).
    pub unsafe fn download(&mut self, stream: &Stream, len: usize, address: u64) -> Result<()> {
        let target = self.pointer(&(0..len)).cast();
        // SAFETY: as above.
        unsafe { call!(self.context, cuMemcpyDtoHAsync_v2(target, address, len, stream.raw)) }?;
        stream.record(&self.moved)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // On a failed device a copy may still be in flight, so the bytes are never given back.
        if self.moved.synchronize().is_ok() {
            // SAFETY: no copy is in flight, and no slice is left.
            self.context.release(|| unsafe { sys::cuMemFreeHost(self.start.cast()) });
        }
    }
}

/// Carries writes and reads, all on one stream.
#[derive(Default)]
pub(super) struct Staging {
    /// Writes fill the last from its start. The others are full, the oldest first.
    outbox: VecDeque<Pinned>,
    room: usize,
    inbox: Option<Pinned>,
}

impl Staging {
    /// # Safety
    /// The device has `bytes.len()` bytes at `address`, until `stream` has passed this call.
    pub unsafe fn write(&mut self, stream: &Stream, address: u64, bytes: &[u8]) -> Result<()> {
        for (address, part) in (address..).step_by(SLAB_BYTES).zip(bytes.chunks(SLAB_BYTES)) {
            let slab = match self.outbox.pop_back_if(|_| part.len() <= self.room) {
                Some(slab) => slab,
                None => self.empty_slab(stream)?,
            };
            let range = SLAB_BYTES - self.room..SLAB_BYTES - self.room + part.len();
            self.room -= part.len().next_multiple_of(256);
            let slab = self.outbox.push_back_mut(slab);
            // SAFETY: earlier copies use only the slab's bytes before `range`.
            unsafe {
                slab.bytes_mut(range.clone()).copy_from_slice(part);
                slab.upload(stream, range, address)?;
            }
        }
        Ok(())
    }

    fn empty_slab(&mut self, stream: &Stream) -> Result<Pinned> {
        let idle = self.outbox.front().map_or(Ok(false), |oldest| oldest.moved.is_done())?;
        let reuse = idle || self.outbox.len() == MOST_SLABS;
        let slab = match self.outbox.pop_front_if(|_| reuse) {
            Some(slab) if idle => slab,
            Some(slab) => slab.moved.synchronize().map(|()| slab)?,
            None => Pinned::new(&stream.context, SLAB_BYTES)?,
        };
        self.room = SLAB_BYTES;
        Ok(slab)
    }

    /// # Safety
    /// The device has `bytes.len()` bytes at `address`.
    pub unsafe fn read(&mut self, stream: &Stream, address: u64, bytes: &mut [u8]) -> Result<()> {
        let inbox = match &mut self.inbox {
            Some(inbox) => inbox,
            empty => empty.insert(Pinned::new(&stream.context, SLAB_BYTES)?),
        };
        for (address, part) in (address..).step_by(SLAB_BYTES).zip(bytes.chunks_mut(SLAB_BYTES)) {
            // SAFETY: the copy has ended before its bytes are read.
            unsafe {
                inbox.download(stream, part.len(), address)?;
                stream.synchronize()?;
                part.copy_from_slice(inbox.bytes(0..part.len()));
            }
        }
        Ok(())
    }
}
