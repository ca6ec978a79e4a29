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
    /// What the device is thought to have. Idle buffers and oversize stay under it, but a request may
    /// pass it, since other programs may have given memory back.
    ceiling: usize,
    /// The bytes by which buffers in use exceed their requests.
    oversize: usize,
    /// What was held when memory ran out, until the request is made again.
    ran_out_at: Option<usize>,
}

impl<B> BufferPool<B> {
    /// A pool that holds at most `limit` bytes.
    pub fn new(limit: usize) -> Self {
        Self {
            idle: BTreeMap::new(),
            releases: 0,
            held_bytes: 0,
            most_in_use: 0,
            stats: MemoryStats::default(),
            limit,
            ceiling: limit,
            oversize: 0,
            ran_out_at: None,
        }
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
        // A request that fails twice may just be too large, which tells nothing of the device.
        let ceiling = self.ran_out_at.take().unwrap_or(self.ceiling);
        let most_in_use = self.most_in_use.max(self.stats.current_bytes.checked_add(needed)?);
        let spare = ceiling.saturating_sub(most_in_use).saturating_sub(self.oversize);
        let largest = needed.saturating_mul(MOST_OVERSIZE).min(needed + spare);
        let (size, buffer) = self.take_idle(needed, largest).or_else(|| {
            let kept = most_in_use.saturating_mul(2).max(LEAST_KEPT_BYTES).min(ceiling);
            let with_headroom = self.size_with_headroom(needed).filter(|&size| size <= largest);
            let mut sizes = with_headroom.into_iter().chain([needed]);
            sizes.find_map(|size| Some((size, self.create(size, kept, &mut create)?)))
        })?;
        (self.most_in_use, self.ceiling) = (most_in_use, ceiling.max(self.held_bytes));
        self.oversize += size - needed;
        self.stats.current_bytes += needed;
        self.stats.peak_bytes = self.stats.peak_bytes.max(self.stats.current_bytes);
        Some(Lease { buffer, size, needed })
    }

    pub fn release(&mut self, Lease { buffer, size, needed }: Lease<B>) {
        self.stats.current_bytes -= needed;
        self.oversize -= size - needed;
        self.idle.insert((size, self.releases), buffer);
        self.releases += 1;
    }

    /// Drops the idle buffers. If the next request then succeeds, what was held is the new ceiling.
    pub fn tighten(&mut self) {
        self.ran_out_at = Some(self.held_bytes);
        self.held_bytes -= self.idle.keys().map(|(size, _)| size).sum::<usize>();
        self.idle.clear();
    }

    /// Notes that the buffer of `lease` has been replaced by one of the size that it needs.
    pub fn note_shrunk(&mut self, lease: &Lease<B>) {
        self.held_bytes -= lease.size - lease.needed;
        self.oversize -= lease.size - lease.needed;
    }

    fn take_idle(&mut self, needed: usize, largest: usize) -> Option<(usize, B)> {
        let (&key, _) = self.idle.range((needed, 0)..=(largest, u64::MAX)).next()?;
        Some((key.0, self.idle.remove(&key)?))
    }

    /// An idle buffer that is a little too small suggests that lengths vary, and will grow again.
    fn size_with_headroom(&self, needed: usize) -> Option<usize> {
        let mut outgrown = self.idle.range((needed / 2, u64::MAX)..=(needed, u64::MAX));
        outgrown.next()?;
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
    use std::cell::Cell;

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
    fn on_a_card_of_unknown_size_memory_runs_out_a_few_times_and_the_pool_then_holds_still() {
        // The longest of these steps needs 4.1 GiB, and twice that would be kept.
        let card = Card::new(6 << 30);
        let (mut pool, ran_out) = (Pool::new(usize::MAX), Cell::new(0));
        let mut steps = |numbers: std::ops::Range<u64>| {
            for step in numbers {
                let take = |pool: &mut _, bytes| {
                    take(pool, &card, bytes).unwrap_or_else(|| {
                        ran_out.update(|count| count + 1);
                        Pool::tighten(pool);
                        take(pool, &card, bytes).unwrap()
                    })
                };
                ragged_step(&mut pool, Stream::new(0, step), take, Pool::release);
            }
            card.made.get()
        };
        let (early, late) = (steps(0..20), steps(20..100));
        assert!((1..=3).contains(&ran_out.get()), "{ran_out:?}");
        assert!(late - early <= 2 * 80, "{early} buffers, and then {late} {:?}", pool.stats());
    }

    #[test]
    fn a_request_that_can_never_fit_leaves_the_ceiling_where_it_was() {
        let card = Card::new(64 * MIB);
        let mut pool = Pool::new(usize::MAX);
        pool.tighten();
        assert!(take(&mut pool, &card, 128 * MIB).is_none());
        let sizes = [8, 4, 12].map(|count| {
            let lease = take(&mut pool, &card, count * MIB).unwrap();
            let size = lease.size / MIB;
            pool.release(lease);
            size
        });
        assert_eq!(sizes, [8, 8, 15]);
    }
}
