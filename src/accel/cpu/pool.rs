//! The CPU's memory pool.
//!
//! Blocks are cut from large mappings, lowest address first, and merge again when freed. Memory
//! that held activations can so hold gradients of any other size, and a steady training step
//! touches no new page.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use memmap2::{MmapMut, MmapRaw};

use crate::accel::MemoryStats;
use crate::{Error, Result, address_space};

/// A cache line, and the widest vector.
const ALIGNMENT: usize = 64;
/// Pages that are never touched cost nothing, and few large segments fragment least.
const SEGMENT_BYTES: usize = 1 << 30;
/// No segment reserves more than this part of a limit on address space, unless one block needs it.
const SEGMENTS_PER_LIMIT: usize = 128;
/// Smaller blocks have segments of their own, since one that stays would split a large hole.
const LARGE_BYTES: usize = 64 << 10;

/// Bytes that the pool has handed out.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    segment: usize,
    offset: usize,
    len: usize,
}

struct Segment {
    mapping: MmapRaw,
    is_for_small: bool,
    /// Offset to length. No two entries touch.
    free: BTreeMap<usize, usize>,
}

#[derive(Default)]
struct State {
    segments: Vec<Segment>,
    stats: MemoryStats,
    limit: usize,
}

pub(super) struct Pool {
    state: Mutex<State>,
}

impl Pool {
    /// A pool that refuses to have more than `limit` bytes in use.
    pub fn new(limit: usize) -> Self {
        Self { state: Mutex::new(State { limit, ..State::default() }) }
    }

    pub fn set_limit(&self, limit: usize) {
        self.state().limit = limit;
    }

    pub fn limit(&self) -> usize {
        self.state().limit
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// At least `bytes` initialised bytes, which stay valid until they are released or the pool
    /// is dropped.
    pub fn take(&self, bytes: usize) -> Result<(Extent, *mut u8)> {
        let mut state = self.state();
        let in_use = state.stats.current_bytes;
        let exhausted =
            || Error::OutOfMemory { device: "the CPU".into(), requested: bytes, in_use };
        let len = bytes.max(1).checked_next_multiple_of(ALIGNMENT).ok_or_else(exhausted)?;
        if len > state.limit.saturating_sub(in_use) {
            return Err(exhausted());
        }
        let extent = match state.cut(len) {
            Some(extent) => extent,
            None => state.grow(len).and_then(|()| state.cut(len)).ok_or_else(exhausted)?,
        };
        state.stats.current_bytes += len;
        state.stats.peak_bytes = state.stats.peak_bytes.max(state.stats.current_bytes);
        let base = state.segments[extent.segment].mapping.as_mut_ptr();
        Ok((extent, base.wrapping_add(extent.offset)))
    }

    pub fn release(&self, Extent { segment, mut offset, mut len }: Extent) {
        let mut state = self.state();
        state.stats.current_bytes -= len;
        let free = &mut state.segments[segment].free;
        len += free.remove(&(offset + len)).unwrap_or(0);
        if let Some((&before, &before_len)) = free.range(..offset).next_back()
            && before + before_len == offset
        {
            (offset, len) = (before, before_len + len);
        }
        free.insert(offset, len);
    }

    pub fn stats(&self) -> MemoryStats {
        self.state().stats
    }

    pub fn reset_peak(&self) {
        let stats = &mut self.state().stats;
        stats.peak_bytes = stats.current_bytes;
    }
}

impl State {
    fn cut(&mut self, len: usize) -> Option<Extent> {
        let segments = self.segments.iter_mut().enumerate();
        let mut suited =
            segments.filter(|(_, segment)| segment.is_for_small == (len < LARGE_BYTES));
        suited.find_map(|(segment, Segment { free, .. })| {
            let (&offset, &room) = free.iter().find(|&(_, &room)| room >= len)?;
            free.remove(&offset);
            if room > len {
                free.insert(offset + len, room - len);
            }
            Some(Extent { segment, offset, len })
        })
    }

    fn grow(&mut self, len: usize) -> Option<()> {
        // Under a limit on address space, untouched pages are missed by threads and the heap.
        let spare = address_space::limit().map_or(usize::MAX, |limit| limit / SEGMENTS_PER_LIMIT);
        let roomy = len.saturating_mul(4).max(SEGMENT_BYTES).min(spare).max(len);
        // The system may refuse the roomy size and allow the exact one.
        let mapping = [roomy, len].into_iter().find_map(|size| MmapMut::map_anon(size).ok())?;
        // Only advice: without huge pages the memory works the same, with more TLB misses.
        #[cfg(target_os = "linux")]
        mapping.advise(memmap2::Advice::HugePage).ok();
        let free = BTreeMap::from([(0, mapping.len())]);
        self.segments.push(Segment {
            mapping: mapping.into(),
            is_for_small: len < LARGE_BYTES,
            free,
        });
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_neighbours_merge_to_serve_a_larger_block() {
        let pool = Pool::new(usize::MAX);
        let blocks: Vec<_> = (0..4).map(|_| pool.take(1000).unwrap()).collect();
        for index in [0, 2, 1] {
            pool.release(blocks[index].0);
        }
        assert_eq!(pool.take(3000).unwrap().1, blocks[0].1);
        let MemoryStats { current_bytes, peak_bytes, .. } = pool.stats();
        assert_eq!((current_bytes, peak_bytes), (1024 + 3008, 4096));
    }

    #[test]
    fn a_small_block_does_not_split_the_room_of_large_ones() {
        let pool = Pool::new(usize::MAX);
        let [first, _small, second] =
            [LARGE_BYTES, 4, LARGE_BYTES].map(|len| pool.take(len).unwrap());
        pool.release(first.0);
        pool.release(second.0);
        assert_eq!(pool.take(2 * LARGE_BYTES).unwrap().1, first.1);
    }

    #[test]
    fn a_request_past_the_limit_is_an_error_with_the_sizes() {
        let pool = Pool::new(4096);
        pool.take(4000).unwrap();
        for bytes in [100, usize::MAX] {
            let error = pool.take(bytes).unwrap_err();
            assert!(
                matches!(error, Error::OutOfMemory { requested, in_use: 4032, .. } if requested == bytes)
            );
        }
    }
}
