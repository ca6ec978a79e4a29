//! Cuts attention's scores into blocks of bounded size. A block has whole rows, so each softmax
//! takes one kernel, and no result is rescaled.

use std::ops::Range;

use crate::accel::cuda::matmul::Operand;
use crate::accel::gpu::convolution::even_pieces;

/// The most scores in a block, unless one query of one unit has more.
const MOST_SCORES: usize = 1 << 24;
/// The most queries in a causal block. Fewer skip more hidden scores, but take more launches.
pub(super) const CAUSAL_QUERIES: usize = 256;
/// Blocks start at a multiple of this many queries if they can, to fill cuBLAS's tiles.
const TILE: usize = 64;
/// Rows of scores start at a multiple of 16 bytes, as tensor cores and the kernels load them.
const ALIGNMENT: usize = 8;

pub(super) struct Plan {
    /// The batch, the key heads, the query heads for each of them, the queries and the keys.
    pub sizes: [usize; 5],
    causal: bool,
    /// The most keys that a query sees.
    pub window: usize,
    /// If the batch is padded, the length of each sample, longest first.
    lengths: Option<Vec<usize>>,
    /// The most of each in a block.
    units: usize,
    queries: usize,
    pitch: usize,
}

/// Some queries of some units, against the keys that any of them sees.
pub(super) struct Block {
    pub units: Range<usize>,
    pub queries: Range<usize>,
    /// Within each unit.
    pub rows: Range<usize>,
    pub keys: Range<usize>,
}

impl Plan {
    pub fn new(
        sizes: [usize; 5],
        causal: bool,
        window: Option<usize>,
        lengths: Option<Vec<usize>>,
    ) -> Self {
        let [batch, kv_heads, group, queries, keys] = sizes;
        let window = window.map_or(keys, |window| window.min(keys));
        // A block's keys are the windows of its queries, from an aligned start.
        let most_keys = keys.min(window + queries.min(CAUSAL_QUERIES) + ALIGNMENT);
        let pitch = most_keys.next_multiple_of(ALIGNMENT);
        let room = (MOST_SCORES / group / pitch).max(1);
        let most = if causal { room.min(CAUSAL_QUERIES) } else { room };
        let queries = queries.min(if most > TILE { most - most % TILE } else { most });
        let units = (room / queries).min(batch * kv_heads);
        Self { sizes, causal, window, lengths, units, queries, pitch }
    }

    /// The scratch that any block's scores fit in.
    pub fn most_scores(&self) -> usize {
        self.units * self.queries * self.sizes[2] * self.pitch
    }

    /// Whether a unit has several blocks.
    pub fn splits_queries(&self) -> bool {
        self.queries < self.sizes[3]
    }

    /// Whether the first block of each unit has all its keys.
    pub fn starts_with_every_key(&self) -> bool {
        self.window == self.sizes[4] && self.lengths.is_none()
    }

    /// A unit's last queries come first, as they see the most keys.
    pub fn blocks(&self) -> impl Iterator<Item = Block> {
        let [batch, kv_heads, _, queries, keys] = self.sizes;
        even_pieces(batch * kv_heads, self.units).flat_map(move |units| {
            let longest = self.lengths.as_ref().map(|lengths| lengths[units.start / kv_heads]);
            let [queries, keys] = longest.map_or([queries, keys], |longest| [longest; 2]);
            (0..queries).step_by(self.queries).rev().map(move |start| {
                let end = queries.min(start + self.queries);
                self.block(units.clone(), start..end, [queries, keys])
            })
        })
    }

    /// The longest of `units` has `all_queries` and `all_keys`.
    fn block(
        &self,
        mut units: Range<usize>,
        queries: Range<usize>,
        [all_queries, all_keys]: [usize; 2],
    ) -> Block {
        let [_, kv_heads, group, ..] = self.sizes;
        if let Some(lengths) = &self.lengths {
            let long_enough = lengths.partition_point(|&len| len > queries.start);
            units.end = units.end.min(long_enough * kv_heads);
        }
        let mut keys = 0..all_keys;
        if self.causal {
            let lead = all_keys - all_queries;
            let first = (lead + queries.start + 1).saturating_sub(self.window);
            keys = first - first % ALIGNMENT..lead + queries.end;
        }
        Block { units, rows: queries.start * group..queries.end * group, queries, keys }
    }
}

impl Block {
    pub fn pitch(&self) -> usize {
        self.keys.len().next_multiple_of(ALIGNMENT)
    }

    /// Its part of matrices with a row for each query.
    pub fn of_queries(&self, all: &Operand) -> Operand {
        all.part(&[self.units.clone(), self.rows.clone()])
    }

    /// Its part of matrices with a row for each key.
    pub fn of_keys(&self, all: &Operand) -> Operand {
        all.part(&[self.units.clone(), self.keys.clone()])
    }

    /// The start of flat `scratch`, as `[units, rows, keys]`.
    pub fn within(&self, scratch: &Operand) -> Operand {
        let shape = [self.units.len(), self.rows.len(), self.pitch()];
        let padded = scratch.narrow(0, &(0..shape.iter().product())).reshaped(&shape);
        padded.narrow(2, &(0..self.keys.len()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_take_each_query_once_in_bounded_scratch() {
        for sizes in [[8, 3, 3, 1024, 1024], [2, 8, 4, 5001, 131_072], [3, 2, 40, 5, 1 << 20]] {
            let [batch, kv_heads, group, queries, keys] = sizes;
            for (causal, window) in
                [(false, None), (true, None), (true, Some(1)), (true, Some(515))]
            {
                let plan = Plan::new(sizes, causal, window, None);
                assert!(plan.most_scores() <= MOST_SCORES.max(group * keys), "{sizes:?}");
                let mut left = vec![queries; batch * kv_heads];
                for block in plan.blocks() {
                    let scores = block.units.len() * block.rows.len() * block.pitch();
                    assert!(scores <= plan.most_scores(), "{sizes:?}");
                    for left in &mut left[block.units] {
                        assert_eq!(std::mem::replace(left, block.queries.start), block.queries.end);
                    }
                }
                assert!(left.iter().all(|&left| left == 0), "{sizes:?}");
            }
        }
    }

    fn scores(plan: &Plan) -> usize {
        plan.blocks().map(|block| block.units.len() * block.rows.len() * block.keys.len()).sum()
    }

    #[test]
    fn causal_blocks_skip_most_hidden_scores() {
        let plan = Plan::new([1, 1, 1, 4096, 4096], true, None, None);
        assert_eq!(scores(&plan), 4096 * (4096 + CAUSAL_QUERIES) / 2);
    }

    #[test]
    fn blocks_skip_the_keys_before_a_window() {
        let plan = Plan::new([1, 1, 1, 65_536, 65_536], true, Some(512), None);
        assert!(scores(&plan) <= 65_536 * (512 + CAUSAL_QUERIES));
        let generating = Plan::new([1, 1, 1, 1, 65_536], true, Some(512), None);
        assert_eq!(scores(&generating), 512);
    }

    #[test]
    fn causal_blocks_skip_the_padding_of_short_samples() {
        let lengths = [4096, 1024, 256];
        let alone = lengths.map(|len| scores(&Plan::new([1, 2, 1, len, len], true, None, None)));
        let together = Plan::new([3, 2, 1, 4096, 4096], true, None, Some(lengths.into()));
        assert_eq!(scores(&together), alone.iter().sum::<usize>());
    }
}
