//! Keeps whole buffers, and lends one to any request that fills enough of it. WGPU cannot use
//! slabs: it tracks hazards by buffer, and lets no dispatch bind one as both read-only and writable.

use std::collections::BTreeMap;

use super::size_class;
use crate::accel::MemoryStats;

/// A buffer serves requests down to this fraction of its size.
const MOST_OVERSIZE: usize = 3;
/// Idle buffers are kept while all together take at most this, or twice the most that was in use.
const LEAST_KEPT_BYTES: usize = 64 << 20;

/// A buffer that is in use.
#[derive(Clone, Debug)]
pub(in crate::accel) struct Lease<B> {
    pub buffer: B,
    /// The buffer's size.
    pub size: usize,
    /// The size that was asked for, which is what counts as in use.
    pub needed: usize,
}

pub(in crate::accel) struct BufferPool<B> {
    /// By size, and then by the count of releases before its own.
    idle: BTreeMap<(usize, u64), B>,
    releases: u64,
    held_bytes: usize,
    most_in_use: usize,
    pub stats: MemoryStats,
    limit: usize,
    /// Memory has run out before, so no buffer is larger than its request.
    is_tight: bool,
}

impl<B> BufferPool<B> {
    /// A pool that holds at most `limit` bytes.
    pub fn new(limit: usize) -> Self {
        let (idle, stats) = Default::default();
        Self { idle, releases: 0, held_bytes: 0, most_in_use: 0, stats, limit, is_tight: false }
    }

    pub fn stats(&self) -> MemoryStats {
        MemoryStats { held_bytes: Some(self.held_bytes), ..self.stats }
    }

    /// The most that it hands out, if that is known.
    pub fn limit(&self) -> Option<usize> {
        Some(self.limit).filter(|&limit| limit < usize::MAX)
    }

    /// A buffer of at least `needed` bytes, or `None` if there is no room. Queued work may still use
    /// it, which is safe because all work runs in order.
    pub fn take(
        &mut self,
        needed: usize,
        mut create: impl FnMut(usize) -> Option<B>,
    ) -> Option<Lease<B>> {
        let most_in_use = self.most_in_use.max(self.stats.current_bytes.checked_add(needed)?);
        let (size, buffer) = self.take_idle(needed).or_else(|| {
            let kept = most_in_use.saturating_mul(2).max(LEAST_KEPT_BYTES);
            let mut sizes = self.size_with_headroom(needed).into_iter().chain([needed]);
            sizes.find_map(|size| Some((size, self.create(size, kept, &mut create)?)))
        })?;
        self.most_in_use = most_in_use;
        self.stats.current_bytes += needed;
        self.stats.peak_bytes = self.stats.peak_bytes.max(self.stats.current_bytes);
        Some(Lease { buffer, size, needed })
    }

    pub fn release(&mut self, Lease { buffer, size, needed }: Lease<B>) {
        self.stats.current_bytes -= needed;
        self.idle.insert((size, self.releases), buffer);
        self.releases += 1;
    }

    /// Drops the idle buffers, and from now on lends only buffers that fit exactly.
    pub fn tighten(&mut self) {
        self.is_tight = true;
        self.held_bytes -= self.idle.keys().map(|(size, _)| size).sum::<usize>();
        self.idle.clear();
    }

    /// Notes that the buffer of `lease` has been replaced by one of the size that it needs.
    pub fn note_shrunk(&mut self, lease: &Lease<B>) {
        self.held_bytes -= lease.size - lease.needed;
    }

    fn take_idle(&mut self, needed: usize) -> Option<(usize, B)> {
        let largest = if self.is_tight { needed } else { needed.saturating_mul(MOST_OVERSIZE) };
        let (&key, _) = self.idle.range((needed, 0)..=(largest, u64::MAX)).next()?;
        Some((key.0, self.idle.remove(&key)?))
    }

    /// An idle buffer that is a little too small suggests that lengths vary, and will grow again.
    fn size_with_headroom(&self, needed: usize) -> Option<usize> {
        let mut outgrown = self.idle.range((needed / 2, u64::MAX)..=(needed, u64::MAX));
        outgrown.next().filter(|_| !self.is_tight)?;
        size_class(needed.checked_add(needed / 4)?)
    }

    /// First drops idle buffers, the longest idle first, until all would take at most `kept` bytes.
    fn create(
        &mut self,
        size: usize,
        kept: usize,
        create: impl FnOnce(usize) -> Option<B>,
    ) -> Option<B> {
        let room_for_others = self.limit.checked_sub(size)?;
        while self.held_bytes > room_for_others.min(kept.saturating_sub(size)) {
            let Some(&oldest) = self.idle.keys().min_by_key(|(_, released)| released) else {
                break;
            };
            self.idle.remove(&oldest);
            self.held_bytes -= oldest.0;
        }
        let buffer = (self.held_bytes <= room_for_others).then(|| create(size))??;
        self.held_bytes += size;
        Some(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::accel::pool::tests::{Card, MIB, Memory, ragged_step};
    use crate::random::Stream;

    type Pool<'a> = BufferPool<Memory<'a>>;

    fn take<'a>(pool: &mut Pool<'a>, card: &'a Card, bytes: usize) -> Option<Lease<Memory<'a>>> {
        let lease = pool.take(size_class(bytes)?, |size| card.create(size));
        assert_eq!(pool.held_bytes, card.held.get());
        lease.inspect(|lease| assert!(lease.size == lease.buffer.len && lease.size >= bytes))
    }

    #[test]
    fn steps_of_varying_lengths_seldom_create_a_buffer_and_hold_at_most_twice_their_peak() {
        for seed in 0..4 {
            let card = Card::new(usize::MAX);
            let mut pool = Pool::new(usize::MAX);
            let mut steps = |numbers: std::ops::Range<u64>| {
                for step in numbers {
                    let take = |pool: &mut _, bytes| take(pool, &card, bytes).unwrap();
                    ragged_step(&mut pool, Stream::new(seed, step), take, Pool::release);
                }
                card.made.get()
            };
            // A step has about 150 buffers at its peak.
            let (early, late) = (steps(0..20), steps(20..100));
            assert!(late - early <= 2 * 80, "{early} buffers, and then {late}");
            assert!(card.most_held.get() <= 2 * pool.stats.peak_bytes);
        }
    }

    #[test]
    fn the_longest_idle_buffers_make_room_under_the_limit() {
        let card = Card::new(usize::MAX);
        let mut pool = Pool::new(12 * MIB);
        let leases = [2, 1, 1].map(|count| take(&mut pool, &card, count * MIB).unwrap());
        leases.into_iter().for_each(|lease| pool.release(lease));
        let _held = take(&mut pool, &card, 10 * MIB).unwrap();
        assert_eq!(card.held.get(), 12 * MIB);
        assert!(take(&mut pool, &card, 3 * MIB).is_none());
    }

    #[test]
    fn once_memory_has_run_out_buffers_fit_exactly() {
        let card = Card::new(usize::MAX);
        let mut pool = Pool::new(usize::MAX);
        let sizes = |pool: &mut _| {
            [8, 4, 12].map(|count| {
                let lease = take(pool, &card, count * MIB).unwrap();
                let size = lease.size / MIB;
                Pool::release(pool, lease);
                size
            })
        };
        assert_eq!(sizes(&mut pool), [8, 8, 15]);
        pool.tighten();
        assert_eq!(sizes(&mut pool), [8, 4, 12]);
    }
}
