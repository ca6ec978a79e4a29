//! Products with a weight that must be widened first. It is widened a slab at a time, so that its
//! wide form never exists whole.

use std::ops::Range;

use super::operand::{GpuBuffer, Operand};
use crate::Result;
use crate::accel::Accelerator;
pub(crate) use crate::accel::gpu_scratch::SLAB_VALUES;

/// Slabs start at multiples of this, which are whole tiles.
const ALIGNMENT: usize = 128;

/// A part of a weight. Its lines are the rows or the columns that it gives the result.
pub(crate) struct Slab {
    pub depth: Range<usize>,
    pub lines: Range<usize>,
}

/// How a weight is cut.
pub(crate) struct Slabs {
    /// The depth and the lines of the weight, and then of its largest slab.
    whole: [usize; 2],
    largest: [usize; 2],
}

/// The length of the fewest aligned pieces of `len` that are each at most about `most`.
fn piece_len(len: usize, most: usize, alignment: usize) -> usize {
    if len <= most {
        return len;
    }
    let count = len.div_ceil((most - most % alignment).max(alignment));
    len.div_ceil(count).next_multiple_of(alignment).min(len)
}

fn pieces(len: usize, piece: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(piece).map(move |start| start..len.min(start + piece))
}

impl Slabs {
    /// For a weight that is not empty. A slab takes the whole depth, so that each result is written
    /// once, unless that would leave it too few lines for a fast product.
    #[cfg(any(feature = "cuda", test))]
    pub fn new(whole: [usize; 2], most_values: usize) -> Self {
        Self::aligned(whole, most_values, [1, 1])
    }

    /// Like `new`, with the depth and the lines cut only at multiples of `units`, powers of two.
    pub fn aligned(
        whole @ [depth, lines]: [usize; 2],
        most_values: usize,
        units: [usize; 2],
    ) -> Self {
        let [depth_unit, lines_unit] = units.map(|unit| unit.max(ALIGNMENT));
        let fewest_lines = most_values.isqrt() / 4;
        let lines = piece_len(lines, (most_values / depth).max(fewest_lines), lines_unit);
        Self { whole, largest: [piece_len(depth, most_values / lines, depth_unit), lines] }
    }

    /// The values in the largest slab.
    pub fn most_values(&self) -> usize {
        self.largest[0] * self.largest[1]
    }

    /// Calls `multiply` with each slab, its part of `out`, and whether to add to that part. The
    /// lines are dimension `dim` of `out`. A bf16 result is rounded once.
    pub fn multiply<B: GpuBuffer>(
        &self,
        gpu: &impl Accelerator<Buffer = B>,
        out: &Operand<B>,
        dim: usize,
        accumulate: bool,
        multiply: impl Fn(&Slab, &Operand<B>, bool) -> Result<()>,
    ) -> Result<()> {
        let Self { whole, largest } = *self;
        for lines in pieces(whole[1], largest[1]) {
            let sum_slabs = |out: &Operand<B>| {
                pieces(whole[0], largest[0]).try_for_each(|depth| {
                    let adds = accumulate || depth.start > 0;
                    multiply(&Slab { depth, lines: lines.clone() }, out, adds)
                })
            };
            let out = out.narrow(dim, &lines);
            if largest[0] < whole[0] {
                out.update_in_f32(gpu, accumulate, sum_slabs)?;
            } else {
                sum_slabs(&out)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slabs_are_bounded_and_cut_the_depth_only_of_deep_weights() {
        for (whole, largest) in [
            ([576, 1536], [576, 1536]),
            ([4096, 4096], [4096, 4096]),
            ([4096, 128_256], [4096, 4096]),
            ([14_336, 4096], [14_336, 1024]),
            ([128_256, 4096], [16_128, 1024]),
            ([1 << 30, 3], [5_563_520, 3]),
        ] {
            let slabs = Slabs::new(whole, SLAB_VALUES);
            assert!(slabs.most_values() <= SLAB_VALUES, "{whole:?}");
            assert_eq!(slabs.largest, largest, "{whole:?}");
        }
    }
}
