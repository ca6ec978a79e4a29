//! Norms of bf16 rows that a team of threads holds in its registers.

use super::Cuda;
use super::norm::Rows;
use super::operand::{Array, WIDE, lanes};
use super::runtime::{Grid, WARP, launch};
use crate::Result;
use crate::accel::DType;

/// As in `norm_bf16.cu`.
const HELD: usize = 2;
const LARGEST_TEAM: usize = 512;
/// Forward's threads: many times what fills a card. Beyond it, a team takes several rows.
const MOST_THREADS: usize = 1 << 22;
/// Backward's threads: about what a large card runs at once. Each team more is a row more to sum.
/// The count does not depend on the card, so neither do the results.
const MOST_BACKWARD_THREADS: usize = 1 << 16;

/// Whether these kernels take rows of `width` elements in those `arrays` that are present.
pub(super) fn takes(width: usize, arrays: &[Array]) -> bool {
    let are_bf16 = arrays.iter().all(|&array| array == Array::NONE || array.dtype() == DType::BF16);
    are_bf16 && lanes(width, arrays) == WIDE && (1..=LARGEST_TEAM * HELD * WIDE).contains(&width)
}

/// For `EACH_ROW`: a team is a warp, or else a whole block.
fn grid(norm: &Rows, most_threads: usize) -> Grid {
    let team = norm.width.div_ceil(HELD * WIDE).next_multiple_of(WARP);
    let teams = if team == WARP { norm.rows.clamp(1, 4) } else { 1 };
    let blocks = norm.rows.div_ceil(teams).min(most_threads / (team * teams));
    Grid { blocks: [blocks, 1, 1], threads: [team, teams, 1] }
}

/// The term and the sum may be absent together, and so may the bias.
pub(super) fn forward(gpu: &Cuda, norm: Rows, arrays: [Array; 6]) -> Result<()> {
    let [x, term, sum, weight, bias, out] = arrays.map(|array| array.address);
    let grid = grid(&norm, MOST_THREADS);
    launch!(gpu, "norm_bf16", "norm_bf16", grid, norm, x, term, sum, weight, bias, out)
}

pub(super) fn backward(
    gpu: &Cuda,
    norm: Rows,
    [x, weight, dy, dx, dweight]: [Array; 5],
    accumulate: bool,
) -> Result<()> {
    let [x, weight, dy, dx] = [x, weight, dy, dx].map(|array| array.address);
    let (grid, width) = (grid(&norm, MOST_BACKWARD_THREADS), norm.width);
    let teams = grid.blocks[0] * grid.threads[1];
    let scratch = gpu.scratch(DType::F32, teams * width)?;
    let (name, partials) = ("norm_backward_bf16", scratch.array.address);
    launch!(gpu, "norm_bf16", name, grid, norm, x, weight, dy, dx, partials, accumulate)?;

    let warps = teams.div_ceil(WIDE).clamp(1, WARP);
    let grid = Grid { blocks: [width.div_ceil(WARP), 1, 1], threads: [WARP, warps, 1] };
    launch!(gpu, "norm_bf16", "sum_partials", grid, partials, teams, width, dweight)
}
