//! Reductions, in passes that each shorten the run to be reduced.

use std::ops::Range;

use super::kernel::Kernel;
use super::operand::{Operand, lanes_for};
use super::source::{Form, shader};
use super::{Wgpu, WgpuView};
use crate::Result;
use crate::accel::shapes::dims;
use crate::accel::{Accelerator, Binary, DType, Reduction};

/// The elements that one team reduces, and that one thread does.
const ROW_PIECE: usize = 8192;
const COLUMN_PIECE: usize = 32;
/// Follows the numbers of [`Reduction`] in the shader.
const SUM_OF_SQUARES: usize = 3;

/// The part of `0..len` that `pieces` of `size` cover.
pub(super) fn covered(pieces: &Range<usize>, size: usize, len: usize) -> Range<usize> {
    pieces.start * size..len.min(pieces.end * size)
}

fn kernel<'a>(gpu: &'a Wgpu, name: &'static str, op: usize, lanes: usize) -> Kernel<'a> {
    gpu.kernel(shader!("reduce"), name, lanes).constant("OP", op)
}

/// Reduces each [`ROW_PIECE`] of the rows of `x` to an element of `out`.
fn row_pass(gpu: &Wgpu, op: usize, x: &Operand, out: &Operand) -> Result<()> {
    let width = x.shape[1];
    gpu.each_window(
        [out.shape[0], out.shape[1]],
        |window @ [rows, pieces]| {
            [x.part(&[rows.clone(), covered(pieces, ROW_PIECE, width)]), out.part(window)]
        },
        |[rows, pieces], [x, out]| {
            let lanes = lanes_for([&x]);
            (kernel(gpu, "reduce_rows", op, lanes).teams(width.min(ROW_PIECE))?)
                .input("x", &x)
                .bind("out", &out, Form::Scalars, true)
                .uint("rows", rows.len())
                .uint("pieces", pieces.len())
                .uint("piece", ROW_PIECE / lanes)
                .uint("width", x.shape[1] / lanes)
                .uint("x_pitch", x.strides[0] / lanes)
                .uint("out_pitch", out.strides[0])
                .run_teams(rows.len() * pieces.len())
        },
    )
}

/// Reduces each `piece` of the middle dimension of `x` to an index of that of `out`.
fn column_pass(gpu: &Wgpu, op: Reduction, piece: usize, x: &Operand, out: &Operand) -> Result<()> {
    gpu.each_window(
        [out.shape[0], out.shape[1], out.shape[2]],
        |window @ [outer, pieces, inner]| {
            let x_window = [outer.clone(), covered(pieces, piece, x.shape[1]), inner.clone()];
            [x.part(&x_window), out.part(window)]
        },
        |[_, pieces, inner], [x, out]| {
            let lanes = lanes_for([&x, &out]);
            (kernel(gpu, "reduce_columns", op as usize, lanes).input("x", &x).with_strides())
                .output("out", &out)
                .with_strides()
                .uint("count", out.numel() / lanes)
                .uint("inner", inner.len() / lanes)
                .uint("pieces", pieces.len())
                .uint("piece", piece)
                .uint("length", x.shape[1])
                .run_threads(out.numel() / lanes)
        },
    )
}

/// For slices so far apart that no window holds two.
fn slice_by_slice(gpu: &Wgpu, op: Reduction, x: &Operand, out: &Operand) -> Result<()> {
    let combine = match op {
        Reduction::Sum => Binary::Add,
        Reduction::Max => Binary::Max,
        Reduction::Min => Binary::Min,
    };
    let slice = |index: usize| x.narrow(1, &(index..index + 1));
    gpu.update_in_f32(out, false, |out| {
        gpu.copy(slice(0).view(), out.view())?;
        (1..x.shape[1])
            .try_for_each(|at| gpu.binary(combine, out.view(), slice(at).view(), out.view()))
    })
}

/// Reduces the contiguous `x`, `[outer, length, inner]`, into the contiguous `out`.
pub(super) fn reduce_operand(gpu: &Wgpu, op: Reduction, x: &Operand, out: &Operand) -> Result<()> {
    let (outer, length, inner) = (x.shape[0], x.shape[1], x.shape[2]);
    let out = out.reshaped(&[outer, 1, inner]);
    if x.numel() == 0 {
        return gpu.fill(op.identity(), out.view());
    }
    let slices_in_a_window = gpu.window_bytes() / 2 / (inner * x.dtype.size());
    let piece = if inner == 1 { ROW_PIECE } else { COLUMN_PIECE.min(slices_in_a_window) };
    if piece < 2 {
        return slice_by_slice(gpu, op, x, &out);
    }
    let pieces = length.div_ceil(piece);
    let results =
        if pieces == 1 { out.clone() } else { gpu.scratch(DType::F32, &[outer, pieces, inner])? };
    if inner == 1 {
        row_pass(
            gpu,
            op as usize,
            &x.reshaped(&[outer, length]),
            &results.reshaped(&[outer, pieces]),
        )?;
    } else {
        column_pass(gpu, op, piece, x, &results)?;
    }
    if pieces == 1 { Ok(()) } else { reduce_operand(gpu, op, &results, &out) }
}

pub(super) fn reduce(gpu: &Wgpu, op: Reduction, x: WgpuView, out: WgpuView) -> Result<()> {
    let shape @ [outer, _, inner] = dims(x)?;
    reduce_operand(gpu, op, &Operand::dense(x, &shape)?, &Operand::dense(out, &[outer, inner])?)
}

pub(super) fn sum_squares(gpu: &Wgpu, views: &[WgpuView], out: WgpuView) -> Result<()> {
    let pieces = |view: &WgpuView| view.numel().div_ceil(ROW_PIECE);
    let total = views.iter().map(pieces).sum();
    let (sums, mut done) = (gpu.scratch(DType::F32, &[1, total])?, 0);
    for view in views {
        let view_sums = sums.narrow(1, &(done..done + pieces(view)));
        row_pass(gpu, SUM_OF_SQUARES, &Operand::dense(*view, &[1, view.numel()])?, &view_sums)?;
        done += pieces(view);
    }
    reduce_operand(gpu, Reduction::Sum, &sums.reshaped(&[1, total, 1]), &Operand::dense(out, &[1])?)
}
