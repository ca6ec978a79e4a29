//! Cuts attention's scores into blocks of bounded size. A block has whole rows, so each softmax
//! takes one kernel, and no result is rescaled.

use std::ops::Range;

use crate::accel::cuda::matmul::Operand;
use crate::accel::gpu::convolution::even_pieces;

/// The most scores in a block, unless one query of one unit has more.
const MOST_SCORES: usize = 1 << 24;
/// The most queries in a causal block. Fewer skip more hidden scores, but take more launches.
const CAUSAL_QUERIES: usize = 256;
/// Blocks start at a multiple of this many queries if they can, to fill cuBLAS's tiles.
const TILE: usize = 64;
/// Rows of scores start at a multiple of 16 bytes, as tensor cores and the kernels load them.
const ALIGNMENT: usize = 8;

#[derive(Clone, Copy)]
pub(super) struct Plan {
    /// The batch, the key heads, the query heads for each of them, the queries and the keys.
    pub sizes: [usize; 5],
    causal: bool,
    /// The most of each in a block.
    units: usize,
    queries: usize,
}

/// Some queries of some units, against the keys that the last of them sees.
pub(super) struct Block {
    pub units: Range<usize>,
    pub queries: Range<usize>,
    /// Within each unit.
    pub rows: Range<usize>,
    pub columns: usize,
}

impl Plan {
    pub fn new(sizes: [usize; 5], causal: bool) -> Self {
        let [batch, kv_heads, group, queries, keys] = sizes;
        let room = (MOST_SCORES / group / keys.next_multiple_of(ALIGNMENT)).max(1);
        let most = if causal { room.min(CAUSAL_QUERIES) } else { room };
        let queries = queries.min(if most > TILE { most - most % TILE } else { most });
        Self { sizes, causal, units: (room / queries).min(batch * kv_heads), queries }
    }

    /// The scratch that any block's scores fit in.
    pub fn most_scores(self) -> usize {
        let [_, _, group, _, keys] = self.sizes;
        self.units * self.queries * group * keys.next_multiple_of(ALIGNMENT)
    }

    /// Whether a unit has several blocks.
    pub fn splits_queries(self) -> bool {
        self.queries < self.sizes[3]
    }

    /// A unit's last queries come first, as they see every key.
    pub fn blocks(self) -> impl Iterator<Item = Block> {
        let [batch, kv_heads, group, queries, keys] = self.sizes;
        even_pieces(batch * kv_heads, self.units).flat_map(move |units| {
            (0..queries).step_by(self.queries).rev().map(move |start| {
                let end = queries.min(start + self.queries);
                let columns = if self.causal { end + keys - queries } else { keys };
                let rows = start * group..end * group;
                Block { units: units.clone(), queries: start..end, rows, columns }
            })
        })
    }
}

impl Block {
    pub fn pitch(&self) -> usize {
        self.columns.next_multiple_of(ALIGNMENT)
    }

    /// Its part of matrices with a row for each query.
    pub fn of_queries(&self, all: &Operand) -> Operand {
        all.part(&[self.units.clone(), self.rows.clone()])
    }

    /// Its part of matrices with a row for each key.
    pub fn of_keys(&self, all: &Operand) -> Operand {
        all.part(&[self.units.clone(), 0..self.columns])
    }

    /// The start of flat `scratch`, as `[units, rows, columns]`.
    pub fn within(&self, scratch: &Operand) -> Operand {
        let shape = [self.units.len(), self.rows.len(), self.pitch()];
        let padded = scratch.narrow(0, &(0..shape.iter().product())).reshaped(&shape);
        padded.narrow(2, &(0..self.columns))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_take_each_query_once_in_bounded_scratch() {
        for sizes in [[8, 3, 3, 1024, 1024], [2, 8, 4, 5001, 131_072], [3, 2, 40, 5, 1 << 20]] {
            let [batch, kv_heads, group, queries, keys] = sizes;
            for causal in [false, true] {
                let plan = Plan::new(sizes, causal);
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

    #[test]
    fn causal_blocks_skip_most_hidden_scores() {
        let blocks = Plan::new([1, 1, 1, 4096, 4096], true).blocks();
        let scores: usize = blocks.map(|block| block.rows.len() * block.columns).sum();
        assert_eq!(scores, 4096 * (4096 + CAUSAL_QUERIES) / 2);
    }
}
