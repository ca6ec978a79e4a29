//! Reductions. Their order depends on the operands alone, and not on the card.

use super::list::List;
use super::operand::{Array, WIDE, lanes};
use super::runtime::{Grid, WARP, launch};
use super::{Cuda, CudaView};
use crate::Result;
use crate::accel::shapes::dims;
use crate::accel::{DType, Reduction};

/// About what keeps a large card busy.
const ENOUGH_THREADS: usize = 1 << 16;
const ENOUGH_TEAMS: usize = 1 << 10;

/// Cuts `length` steps into about `wanted` pieces of at least `least`: their count and their length.
fn cut(length: usize, wanted: usize, least: usize) -> [usize; 2] {
    let piece = length.div_ceil(wanted.max(1)).max(least).next_multiple_of(WIDE);
    [length.div_ceil(piece).max(1), piece]
}

/// The pieces in which `threads` threads walk down `length` rows: their count and their length.
pub(super) fn cut_columns(length: usize, threads: usize) -> [usize; 2] {
    cut(length, ENOUGH_THREADS / threads.max(1), 32)
}

/// Reduces `[outer, length, inner]` to `[outer, inner]`.
pub(super) fn reduce_array(
    gpu: &Cuda,
    op: Reduction,
    x: Array,
    [outer, length, inner]: [usize; 3],
    out: Array,
) -> Result<()> {
    let by_teams = inner == 1 && length > WARP;
    let [pieces, piece] = if by_teams {
        cut(length, ENOUGH_TEAMS / outer.max(1), 1 << 13)
    } else {
        cut_columns(length, outer * inner / lanes(inner, &[x]))
    };
    let partial =
        (pieces > 1).then(|| gpu.scratch(DType::F32, outer * pieces * inner)).transpose()?;
    let (to, code) = (partial.as_ref().map_or(out, |scratch| scratch.array), op as u32);
    if by_teams {
        let lanes = lanes(length, &[x]);
        let (grid, lanes) = (Grid::rows(outer * pieces, piece.min(length) / lanes), lanes as u32);
        launch!(
            gpu,
            "reduce",
            "reduce_rows",
            grid,
            x,
            to,
            outer,
            length,
            pieces,
            piece,
            code,
            lanes
        )?;
    } else {
        let lanes = lanes(inner, &[x, to]);
        let (grid, lanes) = (Grid::items(outer * pieces * inner / lanes), lanes as u32);
        launch!(
            gpu,
            "reduce",
            "reduce_columns",
            grid,
            x,
            to,
            outer,
            length,
            inner,
            pieces,
            piece,
            code,
            lanes
        )?;
    }
    if pieces > 1 { reduce_array(gpu, op, to, [outer, pieces, inner], out) } else { Ok(()) }
}

pub(super) fn reduce(gpu: &Cuda, op: Reduction, x: CudaView, out: CudaView) -> Result<()> {
    let shape @ [outer, _, inner] = dims(x)?;
    reduce_array(gpu, op, gpu.dense(x, x.numel())?, shape, gpu.dense(out, outer * inner)?)
}

pub(super) fn sum_squares(gpu: &Cuda, views: &[CudaView], out: CudaView) -> Result<()> {
    let out = gpu.dense(out, 1)?;
    let list = List::new(gpu, views.iter().map(|&view| (view, [None; 3])))?;
    let chunks = list.grid.blocks[0];
    let sums = gpu.scratch(DType::F32, chunks)?;
    launch!(gpu, "reduce", "sum_squares", list.grid, list.entries, sums.array.address)?;
    reduce_array(gpu, Reduction::Sum, sums.array, [1, chunks, 1], out)
}
