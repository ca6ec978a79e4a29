//! Cuts blocks from large slabs, and merges them again when they are freed. The memory of a batch
//! of one length so serves a batch of any other.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::successors;

use crate::accel::MemoryStats;
use crate::accel::size_class::{CUDA_ALIGNMENT, cuda_block_size};

/// Smaller blocks have slabs of their own, since one that stays would split a large hole, and keep
/// a large slab from being given back.
const LARGE_BLOCK_BYTES: usize = 1 << 20;
const SMALL_SLAB_BYTES: usize = 8 << 20;
const LEAST_LARGE_SLAB_BYTES: usize = 32 << 20;
/// A new slab is this fraction of what is held, which bounds both the count of slabs and the room
/// that is never used.
const GROWTH_DIVISOR: usize = 16;
/// A block this many times smaller leaves an idle slab to the outsize block that it was made for.
const OUTSIZE_RATIO: usize = 8;
/// The driver maps memory in pages of this size.
const PAGE_BYTES: usize = 2 << 20;

/// A block or a hole. The order of the fields sorts holes by size, and then the oldest slab first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::accel) struct Extent {
    len: usize,
    slab: usize,
    offset: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Small,
    Large,
}

struct Slab<S> {
    memory: S,
    len: usize,
    kind: Kind,
    /// The size of the block that it was made for.
    made_for: usize,
    /// Offset to length. No two touch.
    holes: BTreeMap<usize, usize>,
}

impl<S> Slab<S> {
    fn is_idle(&self) -> bool {
        self.holes.get(&0) == Some(&self.len)
    }
}

pub(in crate::accel) struct SlabPool<S> {
    /// By their order of making.
    slabs: BTreeMap<usize, Slab<S>>,
    slabs_made: usize,
    /// The holes of all slabs, by [`Kind`].
    holes: [BTreeSet<Extent>; 2],
    held_bytes: usize,
    stats: MemoryStats,
    /// The most that it may hold.
    pub limit: usize,
    /// Gives each block a new slab of its own size, so that a memory checker sees its bounds.
    pub separates_blocks: bool,
}

impl<S> SlabPool<S> {
    pub fn new(limit: usize) -> Self {
        let (slabs, holes, stats) = Default::default();
        Self { slabs, slabs_made: 0, holes, held_bytes: 0, stats, limit, separates_blocks: false }
    }

    pub fn stats(&self) -> MemoryStats {
        MemoryStats { held_bytes: Some(self.held_bytes), ..self.stats }
    }

    pub fn reset_peak(&mut self) {
        self.stats.peak_bytes = self.stats.current_bytes;
    }

    /// The bytes of all its slabs.
    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// The slab of a block that is in use, and the block's offset in it.
    pub fn locate(&self, block: Extent) -> (&S, usize) {
        (&self.slabs[&block.slab].memory, block.offset)
    }

    /// A block of at least `bytes`, or `None` if there is no room. `create` makes a slab of the size
    /// that it is given, if the device has room.
    pub fn take(
        &mut self,
        bytes: usize,
        mut create: impl FnMut(usize) -> Option<S>,
    ) -> Option<Extent> {
        let len = cuda_block_size(bytes).filter(|&len| len <= self.limit)?;
        let hole = if self.separates_blocks {
            self.drop_idle(|_| true);
            self.add_slab(Kind::Large, len, len, &mut create)?
        } else {
            self.find_room(len, &mut create)?
        };
        self.remove_hole(hole);
        if hole.len > len {
            self.insert_hole(Extent { len: hole.len - len, offset: hole.offset + len, ..hole });
        }
        self.stats.current_bytes += len;
        self.stats.peak_bytes = self.stats.peak_bytes.max(self.stats.current_bytes);
        Some(Extent { len, ..hole })
    }

    pub fn release(&mut self, block: Extent) {
        self.stats.current_bytes -= block.len;
        let holes = &self.slabs[&block.slab].holes;
        let hole_at = |(&offset, &len): (&usize, &usize)| Extent { len, offset, ..block };
        let before = holes.range(..block.offset).next_back().map(hole_at);
        let before = before.filter(|hole| hole.offset + hole.len == block.offset);
        let after = holes.get_key_value(&(block.offset + block.len)).map(hole_at);
        let mut merged = block;
        for neighbour in before.into_iter().chain(after) {
            self.remove_hole(neighbour);
            merged.offset = merged.offset.min(neighbour.offset);
            merged.len += neighbour.len;
        }
        self.insert_hole(merged);
    }

    /// Replaces the idle slabs by one, in which blocks of new sizes leave no ends unused. Each call
    /// that does so leaves fewer slabs, so a pool that has stopped growing soon holds still.
    pub fn merge_idle(&mut self, mut create: impl FnMut(usize) -> Option<S>) {
        let usual = self.usual_slab_size();
        let merges = |slab: &Slab<S>| slab.kind == Kind::Large && slab.made_for <= usual;
        let count = self.slabs.values().filter(|slab| slab.is_idle() && merges(slab)).count();
        if count > 1 && !self.separates_blocks {
            let bytes = self.drop_idle(merges);
            self.add_slab(Kind::Large, bytes, LARGE_BLOCK_BYTES, &mut create);
        }
    }

    /// A hole of at least `len` bytes.
    fn find_room(
        &mut self,
        len: usize,
        create: &mut impl FnMut(usize) -> Option<S>,
    ) -> Option<Extent> {
        let kind = if len < LARGE_BLOCK_BYTES { Kind::Small } else { Kind::Large };
        if let Some(hole) = self.holes_for(kind, len).find(|&hole| !self.is_reserved(hole, len)) {
            return Some(hole);
        }
        let mut wanted = self.slab_size(kind, len);
        if kind == Kind::Large {
            // As one, the idle slabs that are too small serve this block, and all that they did.
            wanted = wanted.max(self.drop_idle(|slab| slab.kind == kind && slab.len < len));
        }
        if let Some(hole) = self.add_slab(kind, wanted, len, create) {
            return Some(hole);
        }
        // The device is full, so any hole will do, and then the room of every idle slab.
        let holes = [Kind::Small, Kind::Large].map(|kind| self.holes_for(kind, len).next());
        holes.into_iter().flatten().min().or_else(|| {
            self.drop_idle(|_| true);
            self.add_slab(kind, wanted, len, create)
        })
    }

    /// The holes that `len` bytes fit, the tightest first.
    fn holes_for(&self, kind: Kind, len: usize) -> impl Iterator<Item = Extent> {
        self.holes[kind as usize].range(Extent { len, slab: 0, offset: 0 }..).copied()
    }

    /// Whether `hole` is kept from a block of `len` bytes. An outsize block, such as the logits,
    /// comes back in every step, and would need a second slab if a little one lay in its first.
    fn is_reserved(&self, hole: Extent, len: usize) -> bool {
        let slab = &self.slabs[&hole.slab];
        let is_outsize = slab.made_for > self.usual_slab_size();
        is_outsize && hole.len == slab.len && len < slab.made_for / OUTSIZE_RATIO
    }

    fn usual_slab_size(&self) -> usize {
        (self.held_bytes / GROWTH_DIVISOR).max(LEAST_LARGE_SLAB_BYTES)
    }

    /// The size of a slab that is made for a block of `len` bytes.
    fn slab_size(&self, kind: Kind, len: usize) -> usize {
        if kind == Kind::Small {
            return SMALL_SLAB_BYTES;
        }
        // Layers repeat their sizes, so a whole number of such blocks leaves the least over.
        let blocks = (self.usual_slab_size() / len).max(1);
        (blocks * len).checked_next_multiple_of(PAGE_BYTES).unwrap_or(len)
    }

    /// Adds a slab of `wanted` bytes, or else of fewer down to `least`, and gives its hole.
    fn add_slab(
        &mut self,
        kind: Kind,
        wanted: usize,
        least: usize,
        create: &mut impl FnMut(usize) -> Option<S>,
    ) -> Option<Extent> {
        let aligned = |bytes: usize| bytes / CUDA_ALIGNMENT * CUDA_ALIGNMENT;
        let room = aligned(self.limit.saturating_sub(self.held_bytes));
        let first = Some(wanted.min(room)).filter(|&len| len >= least);
        let halved = |&len: &usize| (len > least).then(|| aligned(len / 2).max(least));
        let (len, memory) = successors(first, halved).find_map(|len| Some((len, create(len)?)))?;
        let hole = Extent { len, slab: self.slabs_made, offset: 0 };
        let slab = Slab { memory, len, kind, made_for: least, holes: BTreeMap::new() };
        self.slabs.insert(hole.slab, slab);
        self.slabs_made += 1;
        self.held_bytes += len;
        self.insert_hole(hole);
        Some(hole)
    }

    /// Drops the chosen slabs that have no block in use, and gives their bytes.
    fn drop_idle(&mut self, is_chosen: impl Fn(&Slab<S>) -> bool) -> usize {
        let before = self.held_bytes;
        self.slabs.retain(|&number, slab| {
            let drops = slab.is_idle() && is_chosen(slab);
            if drops {
                let hole = Extent { len: slab.len, slab: number, offset: 0 };
                self.holes[slab.kind as usize].remove(&hole);
                self.held_bytes -= slab.len;
            }
            !drops
        });
        before - self.held_bytes
    }

    fn insert_hole(&mut self, hole: Extent) {
        if let Some(slab) = self.slabs.get_mut(&hole.slab) {
            slab.holes.insert(hole.offset, hole.len);
            self.holes[slab.kind as usize].insert(hole);
        }
    }

    fn remove_hole(&mut self, hole: Extent) {
        if let Some(slab) = self.slabs.get_mut(&hole.slab) {
            slab.holes.remove(&hole.offset);
            self.holes[slab.kind as usize].remove(&hole);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::accel::pool::tests::{Card, MIB, Memory, ragged_step};
    use crate::random::Stream;

    type Pool<'a> = SlabPool<Memory<'a>>;

    fn take<'a>(pool: &mut Pool<'a>, card: &'a Card, bytes: usize) -> Option<Extent> {
        pool.take(bytes, |len| card.create(len))
    }

    /// Blocks and holes tile each slab, no two holes touch, and the accounts add up.
    fn assert_sound(pool: &Pool, card: &Card, blocks: &[Extent]) {
        let holes = pool.holes.iter().flatten().map(|&hole| (hole, true));
        let mut all = Vec::from_iter(holes.chain(blocks.iter().map(|&block| (block, false))));
        all.sort_by_key(|(extent, _)| (extent.slab, extent.offset));
        let slabs = Vec::from_iter(all.chunk_by(|a, b| a.0.slab == b.0.slab));
        assert_eq!(slabs.len(), pool.slabs.len());
        for extents in slabs {
            let mut end = 0;
            for (extent, _) in extents {
                assert!(extent.offset == end && end % CUDA_ALIGNMENT == 0, "{extents:?}");
                end += extent.len;
            }
            assert_eq!(end, pool.locate(extents[0].0).0.len);
            assert!(extents.windows(2).all(|pair| !(pair[0].1 && pair[1].1)), "{extents:?}");
        }
        assert_eq!(pool.stats().current_bytes, blocks.iter().map(|block| block.len).sum::<usize>());
        assert_eq!(pool.held_bytes(), card.held.get());
        assert!(pool.held_bytes() <= pool.limit);
    }

    #[test]
    fn blocks_never_overlap_and_are_refused_only_if_no_hole_or_idle_slab_would_do() {
        // The pool's limit binds in one case, and the card's in the other.
        for (seed, (limit, card_bytes)) in
            (0..).zip([(300 * MIB, 900 * MIB), (900 * MIB, 300 * MIB)])
        {
            let (card, dice) = (Card::new(card_bytes), Stream::new(seed, 0));
            let (mut pool, mut blocks, mut refusals) = (Pool::new(limit), Vec::new(), 0);
            for turn in 0..2000 {
                let [action, scale, pick] = [0, 1, 2].map(|i| dice.bits(3 * turn + i) as usize);
                // Phases that mostly take alternate with phases that mostly release.
                let releases = action % 4 < if turn / 200 % 2 == 0 { 1 } else { 3 };
                let bytes = pick % (4 << (scale % 26));
                if releases && !blocks.is_empty() {
                    pool.release(blocks.swap_remove(pick % blocks.len()));
                } else if let Some(block) = take(&mut pool, &card, bytes) {
                    assert!((bytes..=bytes + CUDA_ALIGNMENT).contains(&block.len));
                    blocks.push(block);
                } else {
                    refusals += 1;
                    assert!(pool.holes.iter().flatten().all(|hole| hole.len < bytes.max(1)));
                    assert!(!pool.slabs.values().any(Slab::is_idle));
                    assert!(pool.held_bytes() + bytes.max(1) > 300 * MIB);
                }
                if turn % 50 == 0 {
                    pool.merge_idle(|len| card.create(len));
                }
                assert_sound(&pool, &card, &blocks);
            }
            assert!(refusals > 0);
            blocks.drain(..).for_each(|block| pool.release(block));
            assert!(take(&mut pool, &card, 300 * MIB).is_some());
        }
    }

    #[test]
    fn steps_of_varying_lengths_seldom_make_a_slab_and_hold_little_more_than_their_peak() {
        for seed in 0..4 {
            let card = Card::new(usize::MAX);
            let mut pool = Pool::new(usize::MAX);
            let mut steps = |numbers: std::ops::Range<u64>| {
                for step in numbers {
                    let take = |pool: &mut _, bytes| take(pool, &card, bytes).unwrap();
                    ragged_step(&mut pool, Stream::new(seed, step), take, Pool::release);
                    pool.merge_idle(|len| card.create(len));
                }
                card.made.get()
            };
            let (early, late) = (steps(0..20), steps(20..60));
            assert!(late - early <= 10, "{early} slabs, and then {late}");
            let (held, peak) = (card.most_held.get(), pool.stats().peak_bytes);
            assert!(held <= peak + peak * 15 / 100, "{held} bytes are held for {peak}");
        }
    }

    #[test]
    fn small_blocks_that_stay_keep_no_large_slab() {
        let card = Card::new(1000 * MIB);
        let mut pool = Pool::new(usize::MAX);
        let pairs =
            [[9 * MIB, 1000]; 100].map(|sizes| sizes.map(|len| take(&mut pool, &card, len)));
        pairs.iter().for_each(|[large, _]| pool.release(large.unwrap()));
        assert!(take(&mut pool, &card, 1000 * MIB - SMALL_SLAB_BYTES).is_some());
    }

    #[test]
    fn a_block_that_keeps_growing_leaves_no_slabs_behind() {
        let card = Card::new(usize::MAX);
        let mut pool = Pool::new(usize::MAX);
        for bytes in (100..200).step_by(10).map(|count| count * MIB) {
            let block = take(&mut pool, &card, bytes).unwrap();
            pool.release(block);
            assert_eq!(card.most_held.get(), bytes);
        }
    }

    #[test]
    fn a_block_that_stays_takes_the_slab_of_an_outsize_one_only_if_nothing_else_is_left() {
        for (card_bytes, shares_the_slab) in [(usize::MAX, false), (400 * MIB, true)] {
            let card = Card::new(card_bytes);
            let mut pool = Pool::new(usize::MAX);
            let outsize = take(&mut pool, &card, 400 * MIB).unwrap();
            pool.release(outsize);
            let staying = take(&mut pool, &card, 2 * MIB).unwrap();
            assert_eq!(staying.slab == outsize.slab, shares_the_slab);
        }
    }

    #[test]
    fn idle_slabs_merge_once_and_then_serve_a_block_of_their_sum() {
        let card = Card::new(usize::MAX);
        let mut pool = Pool::new(usize::MAX);
        let [staying, freed @ ..] = [(); 4].map(|()| take(&mut pool, &card, 32 * MIB).unwrap());
        freed.into_iter().for_each(|block| pool.release(block));
        (0..2).for_each(|_| pool.merge_idle(|len| card.create(len)));
        let merged = take(&mut pool, &card, 96 * MIB).unwrap();
        assert_eq!([&card.made, &card.most_held].map(Cell::get), [5, 128 * MIB]);
        assert_sound(&pool, &card, &[staying, merged]);
    }

    #[test]
    fn a_size_past_the_limit_costs_no_idle_slab() {
        let card = Card::new(usize::MAX);
        let mut pool = Pool::new(100 * MIB);
        let block = take(&mut pool, &card, 40 * MIB).unwrap();
        pool.release(block);
        for bytes in [101 * MIB, usize::MAX] {
            assert_eq!(take(&mut pool, &card, bytes), None);
        }
        assert_eq!(card.held.get(), 40 * MIB);
    }

    #[test]
    fn separate_blocks_each_fill_a_new_slab() {
        let card = Card::new(usize::MAX);
        let mut pool = Pool { separates_blocks: true, ..Pool::new(usize::MAX) };
        for _ in 0..2 {
            let blocks = [1, 1000, 3 * MIB].map(|bytes| take(&mut pool, &card, bytes).unwrap());
            assert_eq!(blocks.map(|block| pool.locate(block).0.len), [256, 1024, 3 * MIB]);
            blocks.into_iter().for_each(|block| pool.release(block));
        }
        assert_eq!([&card.made, &card.most_held].map(Cell::get), [6, 1280 + 3 * MIB]);
    }
}
