//! Copies blocks of the matrix of patches, which never exists as a whole.
//!
//! Its rows are a group's channels times its taps, and its columns are the positions of all images.
//! Where each vector of a row comes from is the same for every channel, so it is planned once.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use crate::accel::cpu::matmul::{Tiles, prefetch};

/// Beyond this many positions, a block gains nothing and leaves the first-level cache.
const MOST_POSITIONS: usize = 512;
/// Bounds the plan of a very large kernel.
const MOST_PLANNED: usize = 1 << 18;
/// Lane `i` holds bit `i`.
const LANE_BITS: [u32; 16] =
    [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768];

pub(super) struct Tap {
    /// Where its plane starts in a channel.
    pub start: usize,
    /// From a position to the place that it reads in that plane.
    pub shift: [isize; 2],
}

pub(super) struct Patches<'a> {
    /// `[batch, groups, channels, channel_len]`
    pub source: &'a [f32],
    pub batch: usize,
    pub groups: usize,
    pub channels: usize,
    pub channel_len: usize,
    /// The shape of what one tap reads. Places outside it are zeros.
    pub plane: [usize; 2],
    /// The shape of one image's positions.
    pub grid: [usize; 2],
    pub taps: Vec<Tap>,
}

/// Consecutive positions of one image.
pub(super) struct Run {
    pub image: usize,
    /// The first one's place in the image.
    pub place: usize,
    /// Their columns in the block.
    pub columns: Range<usize>,
}

/// How a block is stored: in panels of `width` columns, each with its rows one after another.
#[derive(Clone, Copy)]
pub(super) struct Panels {
    pub width: usize,
    pub step: usize,
}

/// Some lanes of one vector, which one load gives.
#[derive(Clone, Copy)]
struct Piece {
    /// The place of lane 0 from the channel's start. It wraps around if it is before it.
    from: usize,
    to: u32,
    lanes: u32,
}

/// The pieces of each tap.
#[derive(Default)]
struct Pieces {
    all: Vec<Piece>,
    starts: Vec<usize>,
}

impl Pieces {
    #[inline(always)]
    fn of(&self, taps: &Range<usize>) -> &[Piece] {
        &self.all[self.starts[taps.start]..self.starts[taps.end]]
    }
}

/// How to copy some columns of any rows.
pub(super) struct Plan<'a> {
    patches: &'a Patches<'a>,
    tiles: Tiles,
    panels: Panels,
    /// The furthest place of a vector from the start of its row.
    last_vector: usize,
    /// One for each vector. Its other lanes become zeros.
    first: Pieces,
    /// For vectors that span rows or images.
    further: Pieces,
}

impl Patches<'_> {
    pub fn depth(&self) -> usize {
        self.channels * self.taps.len()
    }

    pub fn area(&self) -> usize {
        self.grid[0] * self.grid[1]
    }

    pub fn positions(&self) -> usize {
        self.batch * self.area()
    }

    /// The most positions in a block, if each needs `values` of a cache that holds `room`.
    pub fn most_positions(&self, values: usize, room: usize) -> usize {
        (room / values).min(MOST_PLANNED / self.taps.len()).clamp(64, MOST_POSITIONS)
    }

    pub fn runs(&self, positions: &Range<usize>) -> Vec<Run> {
        let (area, first) = (self.area(), positions.start);
        let run = |image: usize| {
            let (start, end) = (first.max(image * area), positions.end.min((image + 1) * area));
            Run { image, place: start - image * area, columns: start - first..end - first }
        };
        (first / area..positions.end.div_ceil(area)).map(run).collect()
    }

    pub fn plan(&self, tiles: Tiles, runs: &[Run], panels: Panels) -> Plan<'_> {
        let strips = self.strips(runs, tiles.lanes, panels);
        let [height, width] = self.plane.map(|size| size as isize);
        let (mut first, mut further) = (Pieces::default(), Pieces::default());
        first.all.reserve(self.taps.len() * strips.len());
        for (index, &Tap { start, shift: [down, across] }) in self.taps.iter().enumerate() {
            first.starts.push(first.all.len());
            further.starts.push(further.all.len());
            let offset = start.wrapping_add_signed(down * width + across);
            for strip in &strips {
                let (row, column) = (strip.row + down, strip.column + across);
                let inside = [-column, width - column].map(|edge| edge.clamp(0, strip.len));
                let lanes = ((1 << inside[1]) - (1 << inside[0])) << strip.lane;
                let lanes = if (0..height).contains(&row) { lanes } else { 0 };
                let to = (index * panels.width + strip.to) as u32;
                let piece = Piece { from: strip.from.wrapping_add(offset), to, lanes };
                let same_load = |other: &&mut Piece| (other.from, other.to) == (piece.from, to);
                match first.all.last_mut().filter(|_| strip.lane > 0) {
                    None => first.all.push(piece),
                    Some(_) if lanes == 0 => {}
                    Some(last) if last.lanes == 0 => *last = piece,
                    Some(last) if last.from == piece.from => last.lanes |= lanes,
                    Some(_) => match further.all.last_mut().filter(same_load) {
                        Some(last) => last.lanes |= lanes,
                        None => further.all.push(piece),
                    },
                }
            }
        }
        first.starts.push(first.all.len());
        further.starts.push(further.all.len());
        let last_vector = strips.iter().map(|strip| strip.to).max().unwrap_or(0);
        Plan { patches: self, tiles, panels, last_vector, first, further }
    }

    fn strips(&self, runs: &[Run], lanes: usize, panels: Panels) -> Vec<Strip> {
        let image_len = self.groups * self.channels * self.channel_len;
        let (mut strips, mut lane, mut panel, mut vector) = (Vec::with_capacity(64), 0, 0, 0);
        for run in runs {
            let (mut row, mut column) = (run.place / self.grid[1], run.place % self.grid[1]);
            let mut left = run.columns.len();
            while left > 0 {
                let len = left.min(lanes - lane).min(self.grid[1] - column);
                let from = run.image * image_len + row * self.plane[1] + column;
                strips.push(Strip {
                    from: from.wrapping_sub(lane),
                    to: panel + vector,
                    lane,
                    row: row as isize,
                    column: column as isize,
                    len: len as isize,
                });
                (left, lane, column) = (left - len, lane + len, column + len);
                if column == self.grid[1] {
                    (row, column) = (row + 1, 0);
                }
                if lane == lanes {
                    (lane, vector) = (0, vector + lanes);
                }
                if vector == panels.width {
                    (panel, vector) = (panel + panels.step, 0);
                }
            }
        }
        strips
    }
}

/// Consecutive positions that share a row of the grid and a vector.
struct Strip {
    from: usize,
    to: usize,
    lane: usize,
    row: isize,
    column: isize,
    len: isize,
}

impl Plan<'_> {
    /// Copies `rows` of a group's patches to `block`, in whole vectors.
    pub fn gather(&self, group: usize, rows: Range<usize>, block: &mut [f32]) {
        self.tiles.arch.dispatch(Gather { plan: self, group, rows, block });
    }
}

struct Gather<'a> {
    plan: &'a Plan<'a>,
    group: usize,
    rows: Range<usize>,
    block: &'a mut [f32],
}

impl WithSimd for Gather<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { plan, group, rows, block } = self;
        let Patches { source, channels, channel_len, ref taps, .. } = *plan.patches;
        let (taps, width) = (taps.len(), plan.panels.width);
        assert!((rows.len() - 1) * width + plan.last_vector + S::F32_LANES <= block.len());
        let (zeros, block) = (simd.splat_f32s(0.0), block.as_mut_ptr());
        let bits = S::as_simd_u32s(&LANE_BITS).0[0];
        let source = Source { values: source, ends: source.len().saturating_sub(S::F32_LANES - 1) };
        for channel in rows.start / taps..rows.end.div_ceil(taps) {
            let first_row = channel * taps;
            let channel_taps = rows.start.saturating_sub(first_row)..taps.min(rows.end - first_row);
            let from = (group * channels + channel) * channel_len;
            let to = block.wrapping_add(first_row * width).wrapping_sub(rows.start * width);
            let copy = inlined(
                #[inline(always)]
                |pieces: &[Piece], blends: bool| {
                    for piece in pieces {
                        let from = from.wrapping_add(piece.from);
                        // The next channel is too far away for the processor to foresee.
                        prefetch(
                            source.values.as_ptr().wrapping_add(from.wrapping_add(channel_len)),
                        );
                        let loaded = source.vector::<S>(from);
                        let lanes = simd.and_u32s(simd.splat_u32s(piece.lanes), bits);
                        let to = to.wrapping_add(piece.to as usize).cast::<S::f32s>();
                        // SAFETY: the piece is of one of `rows`, whose vectors are within the block.
                        unsafe {
                            let others = if blends { to.read_unaligned() } else { zeros };
                            let chosen = simd.equal_u32s(lanes, bits);
                            to.write_unaligned(simd.select_f32s(chosen, loaded, others));
                        }
                    }
                },
            );
            copy(plan.first.of(&channel_taps), false);
            copy(plan.further.of(&channel_taps), true);
        }
    }
}

/// A closure can carry an attribute only as an argument.
#[inline(always)]
fn inlined<F: Fn(&[Piece], bool)>(closure: F) -> F {
    closure
}

#[derive(Clone, Copy)]
struct Source<'a> {
    values: &'a [f32],
    /// The first place from which a vector passes the end.
    ends: usize,
}

impl Source<'_> {
    /// The values from `from` on, with zeros for those outside.
    #[inline(always)]
    fn vector<S: Simd>(self, from: usize) -> S::f32s {
        if from < self.ends {
            // SAFETY: a whole vector is left.
            return unsafe { self.values.as_ptr().add(from).cast::<S::f32s>().read_unaligned() };
        }
        std::hint::cold_path();
        let mut lanes = [0.0; LANE_BITS.len()];
        for (lane, value) in lanes.iter_mut().enumerate().take(S::F32_LANES) {
            *value = self.values.get(from.wrapping_add(lane)).copied().unwrap_or(0.0);
        }
        S::as_simd_f32s(&lanes).0[0]
    }
}
