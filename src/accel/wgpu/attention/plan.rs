//! Shares attention out among dispatches and workgroups.

use std::ops::Range;

use super::visibility::Visibility;

/// The threads that share 4 rows, and the vectors in a chunk, as in the shader.
const BAND: usize = 8;
/// The columns of a tile, as in the shader.
pub(super) const COLUMNS: usize = 4 * BAND;
const FEW_THREADS: usize = 32;
/// Their tiles take the 16 KiB that every adapter has.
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
    pub visibility: Visibility,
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

    /// All the work of `pass`. Only the keys' gradients need the keys that no query sees.
    fn whole(&self, pass: Pass) -> Window {
        let mut whole = Window(self.sizes.map(|size| 0..size));
        if pass != Pass::Keys {
            whole.0[KEYS] = self.visibility.keys_seen_by(whole.queries());
        }
        whole
    }

    /// Whether an earlier window has begun the results of `window`.
    pub fn continues(&self, pass: Pass, window: &Window) -> bool {
        let whole = self.whole(pass);
        pass.rows_and_columns()[1].iter().any(|&dim| window.0[dim].start > whole.0[dim].start)
    }

    /// `window` without the rows that it adds nothing to, or `None` if that is all of them. A window
    /// that begins its results keeps every row.
    pub fn trimmed(&self, pass: Pass, mut window: Window) -> Option<Window> {
        if !self.continues(pass, &window) {
            return Some(window);
        }
        let (dim, met) = match pass {
            Pass::Keys => (KEYS, self.visibility.keys_seen_by(window.queries())),
            _ => (QUERIES, self.visibility.queries_that_see(window.keys())),
        };
        window.0[dim] = window.0[dim].start.max(met.start)..window.0[dim].end.min(met.end);
        (!window.0[dim].is_empty()).then_some(window)
    }

    /// The most columns that one workgroup walks.
    fn longest_walk(&self, pass: Pass, window: &Window) -> usize {
        let positions = self.visibility.band + MANY_THREADS / 2;
        match pass {
            Pass::Keys => window.queries().len().min(positions) * window.0[GROUP].len(),
            _ => window.keys().len().min(positions),
        }
    }

    /// Rows and columns that only fill up a tile take time too.
    pub fn work(&self, pass: Pass, window: &Window) -> usize {
        let columns = self.longest_walk(pass, window).next_multiple_of(COLUMNS);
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
        let (mut left, mut pieces) = (vec![self.whole(pass)], Vec::new());
        while let Some(window) = left.pop() {
            let Some(window) = self.trimmed(pass, window) else { continue };
            let walk = self.longest_walk(pass, &window);
            // Fewer positions do not shorten a walk that a window or a sample already bounds.
            let walks_all = walk == window.count(columns);
            let halves = if walk > self.most_columns(pass) {
                let by_heads = pass == Pass::Keys && !walks_all;
                window.halves(if by_heads { &[GROUP, QUERIES] } else { columns })
            } else if self.work(pass, &window) <= MOST_WORK {
                None
            } else if self.groups(pass, &window) < 2 * ENOUGH_GROUPS && walks_all && walk > COLUMNS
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
    use crate::accel::{AttentionOptions, SampleBounds};

    const PASSES: [Pass; 3] = [Pass::Forward, Pass::Queries, Pass::Keys];

    fn plan(sizes: [usize; 5], width: usize, causal: bool, options: &AttentionOptions) -> Plan {
        let visibility = Visibility::new([sizes[QUERIES], sizes[KEYS]], causal, options);
        Plan { sizes, vectors: width / 4, visibility }
    }

    fn windowed(window: usize) -> AttentionOptions {
        AttentionOptions { window: Some(window), ..Default::default() }
    }

    fn packed(lengths: &[usize]) -> AttentionOptions {
        let samples = SampleBounds::from_lengths(lengths.iter().copied()).unwrap();
        AttentionOptions { samples: Some(samples), ..Default::default() }
    }

    fn visible_scores(plan: &Plan, window: &Window) -> usize {
        let of_query = |query| {
            let (seen, keys) = (plan.visibility.keys_seen_by(&(query..query + 1)), window.keys());
            seen.end.min(keys.end).saturating_sub(seen.start.max(keys.start))
        };
        window.count(&[SAMPLES, KV_HEADS, GROUP])
            * window.queries().clone().map(of_query).sum::<usize>()
    }

    /// These take a software driver too long to run.
    #[test]
    fn large_problems_are_covered_by_pieces_that_are_each_short() {
        let plain = AttentionOptions::default;
        for (sizes, width, causal, options) in [
            ([8, 8, 4, 8192, 8192], 128, true, plain()),
            ([1, 1, 1, 131_072, 131_072], 64, true, plain()),
            ([4096, 12, 1, 512, 512], 64, true, plain()),
            ([1, 8, 8, 1, 1 << 20], 256, true, plain()),
            ([1, 1, 3, 1001, 1003], WIDEST_HEAD, true, plain()),
            ([1, 8, 4, 131_072, 131_072], 128, true, windowed(4096)),
            ([2, 1, 4, 9000, 70_000], 512, true, windowed(1000)),
            ([1, 2, 4, 30_004, 30_004], 128, true, packed(&[3, 20_000, 1, 10_000])),
            ([1, 2, 4, 30_004, 30_004], 128, false, packed(&[3, 20_000, 1, 10_000])),
        ] {
            let plan = plan(sizes, width, causal, &options);
            let all_scores = visible_scores(&plan, &Window(sizes.map(|size| 0..size)));
            for pass in PASSES {
                let pieces = plan.pieces(pass);
                for piece in &pieces {
                    assert!(plan.work(pass, piece) <= MOST_WORK, "{sizes:?}");
                    assert!(plan.longest_walk(pass, piece) <= plan.most_columns(pass), "{sizes:?}");
                }
                let scores = pieces.iter().map(|piece| visible_scores(&plan, piece));
                assert_eq!(scores.sum::<usize>(), all_scores, "{sizes:?}");
            }
        }
    }

    #[test]
    fn packed_samples_take_at_most_twice_the_dispatches_of_their_padded_batch() {
        for (count, len) in [(2048, 16), (128, 128), (32, 512), (8, 2048), (4, 8192)] {
            let padded = plan([count, 8, 4, len, len], 64, true, &AttentionOptions::default());
            let tokens = count * len;
            let packed = plan([1, 8, 4, tokens, tokens], 64, true, &packed(&vec![len; count]));
            for pass in PASSES {
                let [padded, packed] = [&padded, &packed].map(|plan| plan.pieces(pass).len());
                assert!(packed <= 2 * padded, "{count} of {len}: {packed} against {padded}");
            }
        }
    }

    #[test]
    fn the_work_under_a_window_grows_linearly() {
        for (window, pass) in
            [128, 8192].into_iter().flat_map(|size| PASSES.map(|pass| (size, pass)))
        {
            let [short, long] = [1 << 16, 1 << 18].map(|len| {
                let plan = plan([1, 8, 4, len, len], 128, true, &windowed(window));
                plan.pieces(pass).iter().map(|piece| plan.work(pass, piece)).sum::<usize>()
            });
            assert!(long <= 5 * short, "a window of {window}: {short}, then {long}");
        }
    }
}
