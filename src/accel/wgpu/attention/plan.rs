//! Shares attention out among dispatches and workgroups.

use std::ops::Range;

/// The threads that share 4 rows, and the vectors in a chunk, as in the shader.
const BAND: usize = 8;
/// The columns of a tile, as in the shader.
pub(super) const COLUMNS: usize = 4 * BAND;
const FEW_THREADS: usize = 32;
/// Their tiles take 14.75 KiB of the 16 that every adapter has.
const MANY_THREADS: usize = 128;
/// A software driver ends a thread's loops after 65,535 iterations in all. These are for its tiles.
const MOST_ITERATIONS: usize = 60_000;
/// One tile of heads this wide is within those iterations.
pub(super) const WIDEST_HEAD: usize = 1 << 15;
/// Scores times width in one dispatch. At 8 operations each, that is under a second on a GPU that
/// does 100 billion a second, and watchdogs allow two or more.
const MOST_WORK: usize = 1 << 33;
/// The workgroups that keep a large GPU busy.
const ENOUGH_GROUPS: usize = 512;
/// Fewer keys than this are not worth a part of their own.
const FEWEST_PART_KEYS: usize = 128;
const MOST_PARTS: usize = 32;

const SAMPLES: usize = 0;
const KV_HEADS: usize = 1;
const GROUP: usize = 2;
const QUERIES: usize = 3;
const KEYS: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pass {
    Forward,
    /// The gradient of the queries.
    Queries,
    /// The gradients of the keys and the values.
    Keys,
}

impl Pass {
    /// Its results then fill 128 registers of a thread.
    fn most_chunks(self) -> usize {
        if self == Self::Keys { 4 } else { 8 }
    }

    /// The dimensions of the rows that workgroups own, and of the columns that they walk.
    fn rows_and_columns(self) -> [&'static [usize]; 2] {
        match self {
            Self::Keys => [&[KEYS], &[QUERIES, GROUP]],
            _ => [&[QUERIES, GROUP], &[KEYS]],
        }
    }
}

/// A range of each of samples, key heads, the query heads of a group, queries and keys.
#[derive(Clone)]
pub(super) struct Window(pub [Range<usize>; 5]);

impl Window {
    pub fn queries(&self) -> &Range<usize> {
        &self.0[QUERIES]
    }

    pub fn keys(&self) -> &Range<usize> {
        &self.0[KEYS]
    }

    pub fn sizes(&self) -> [usize; 5] {
        self.0.each_ref().map(Range::len)
    }

    /// `ranges` count from this window's start.
    pub fn part(&self, ranges: &[Range<usize>; 5]) -> Self {
        Self(std::array::from_fn(|dim| {
            self.0[dim].start + ranges[dim].start..self.0[dim].start + ranges[dim].end
        }))
    }

    /// Whether an earlier window has begun its results.
    pub fn continues(&self, pass: Pass) -> bool {
        pass.rows_and_columns()[1].iter().any(|&dim| self.0[dim].start > 0)
    }

    /// A workgroup has a row for every two threads. Generation has few rows.
    pub fn threads(&self, pass: Pass) -> usize {
        let rows = self.count(pass.rows_and_columns()[0]);
        if rows <= FEW_THREADS / 2 { FEW_THREADS } else { MANY_THREADS }
    }

    fn count(&self, dims: &[usize]) -> usize {
        dims.iter().fold(1, |count, &dim| count.saturating_mul(self.0[dim].len()))
    }

    /// Halves the first of `dims` that is long enough.
    fn halves(&self, dims: &[usize]) -> Option<[Self; 2]> {
        let &dim = dims.iter().find(|&&dim| self.0[dim].len() > 1)?;
        let middle = self.0[dim].start + self.0[dim].len().next_power_of_two() / 2;
        let (mut first, mut second) = (self.clone(), self.clone());
        (first.0[dim].end, second.0[dim].start) = (middle, middle);
        Some([first, second])
    }
}

pub(super) struct Plan {
    /// Of the dimensions of a [`Window`].
    pub sizes: [usize; 5],
    /// The width of a head, in vectors.
    pub vectors: usize,
    pub causal: bool,
}

impl Plan {
    /// The chunks of each result that a thread keeps in registers. Small workgroups have registers
    /// to spare, so one pipeline serves them at every width.
    pub fn chunks(&self, pass: Pass, window: &Window) -> usize {
        let needed = self.vectors.div_ceil(BAND).next_power_of_two();
        let most = pass.most_chunks();
        if window.threads(pass) == FEW_THREADS { most } else { needed.clamp(2, most) }
    }

    /// The workgroups that share the width of the same rows. Each works out their scores.
    pub fn slices(&self, pass: Pass) -> usize {
        self.vectors.div_ceil(pass.most_chunks() * BAND)
    }

    pub fn groups(&self, pass: Pass, window: &Window) -> usize {
        let tiles = window.count(pass.rows_and_columns()[0]).div_ceil(window.threads(pass) / 2);
        window.count(&[SAMPLES, KV_HEADS]) * tiles * self.slices(pass)
    }

    /// The parts of the keys that the forward pass takes side by side, so that a few queries still
    /// fill the GPU. Their results are no larger than the keys, and fit in `most_bytes`.
    pub fn parts(&self, window: &Window, most_bytes: usize) -> usize {
        let rows = window.count(&[SAMPLES, KV_HEADS, GROUP, QUERIES]);
        (ENOUGH_GROUPS / self.groups(Pass::Forward, window))
            .min(window.keys().len() / window.count(&[GROUP, QUERIES]).max(FEWEST_PART_KEYS))
            .min(most_bytes / (rows * self.vectors * size_of::<[f32; 4]>()))
            .clamp(1, MOST_PARTS)
    }

    /// The count of keys that a query sees, or more if that is all of them.
    pub fn reach(&self, query: usize) -> usize {
        let keys = self.sizes[KEYS];
        if self.causal { query + 1 + keys - self.sizes[QUERIES] } else { keys }
    }

    /// Whether none of its queries sees any of its keys.
    pub fn is_hidden(&self, window: &Window) -> bool {
        self.reach(window.queries().end - 1) <= window.keys().start
    }

    /// Rows and columns that only fill up a tile take time too.
    pub fn work(&self, pass: Pass, window: &Window) -> usize {
        let columns = window.count(pass.rows_and_columns()[1]).next_multiple_of(COLUMNS);
        let factors = [window.threads(pass) / 2, columns, 4 * self.vectors];
        factors.into_iter().fold(self.groups(pass, window), usize::saturating_mul)
    }

    fn most_columns(&self, pass: Pass) -> usize {
        // For each tile, up to two rounds of `dot_products` and of `add_columns`.
        let chunks = self.vectors.div_ceil(BAND);
        let round = 20 * chunks + (COLUMNS + 12) * chunks.min(pass.most_chunks()) + 20;
        MOST_ITERATIONS / (2 * round) * COLUMNS
    }

    /// Windows that are each short enough for one dispatch. Along each dimension they are in order.
    pub fn pieces(&self, pass: Pass) -> Vec<Window> {
        let [rows, columns] = pass.rows_and_columns();
        let (mut left, mut pieces) = (vec![Window(self.sizes.map(|size| 0..size))], Vec::new());
        while let Some(window) = left.pop() {
            let halves = if window.count(columns) > self.most_columns(pass) {
                window.halves(columns)
            } else if self.work(pass, &window) <= MOST_WORK {
                None
            } else if self.groups(pass, &window) < 2 * ENOUGH_GROUPS
                && window.count(columns) > COLUMNS
            {
                window.halves(columns)
            } else {
                window.halves(&[SAMPLES, KV_HEADS]).or_else(|| window.halves(rows))
            };
            match halves {
                Some([first, second]) => left.extend([second, first]),
                None => pieces.push(window),
            }
        }
        pieces
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// These take a software driver too long to run.
    #[test]
    fn large_problems_are_covered_by_pieces_that_are_each_short() {
        for (sizes, width) in [
            ([8, 8, 4, 8192, 8192], 128),
            ([1, 1, 1, 131_072, 131_072], 64),
            ([4096, 12, 1, 512, 512], 64),
            ([1, 8, 8, 1, 1 << 20], 256),
            ([1, 1, 3, 1001, 1003], WIDEST_HEAD),
        ] {
            let plan = Plan { sizes, vectors: width / 4, causal: true };
            for pass in [Pass::Forward, Pass::Queries, Pass::Keys] {
                let (pieces, [_, columns]) = (plan.pieces(pass), pass.rows_and_columns());
                for piece in &pieces {
                    assert!(plan.work(pass, piece) <= MOST_WORK, "{sizes:?}");
                    assert!(piece.count(columns) <= plan.most_columns(pass), "{sizes:?}");
                }
                let scores = pieces.iter().map(|piece| piece.sizes().iter().product::<usize>());
                assert_eq!(scores.sum::<usize>(), sizes.iter().product::<usize>());
            }
        }
    }
}
