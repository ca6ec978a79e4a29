//! RMS norm and layer norm.

use super::kernel::Kernel;
use super::operand::{Operand, lanes_for};
use super::reduce::{covered, reduce_operand};
use super::source::{Form, shader};
use super::{Wgpu, WgpuBuffer, WgpuView};
use crate::Result;
use crate::accel::shapes::dims;
use crate::accel::{DType, Norm, Reduction, Target};

/// The rows that one thread sums for the weight's gradient.
const PIECE: usize = 32;

/// A kernel over `vectors`, of which the first is the input.
fn kernel<'a>(gpu: &'a Wgpu, name: &'static str, vectors: &[&Operand]) -> Kernel<'a> {
    let (lanes, shape) = (lanes_for(vectors.iter().copied()), &vectors[0].shape);
    gpu.kernel(shader!("norm"), name, lanes).uint("rows", shape[0]).uint("width", shape[1] / lanes)
}

pub(super) fn norm(
    gpu: &Wgpu,
    norm: Norm,
    [x, weight, out]: [WgpuView; 3],
    bias: Option<WgpuView>,
) -> Result<()> {
    let shape @ [_, width] = dims(x)?;
    let (has_bias, bias) = (bias.is_some(), Operand::dense(bias.unwrap_or(weight), &[width])?);
    let weight = Operand::dense(weight, &[width])?;
    gpu.each_rows(&[Operand::dense(x, &shape)?, Operand::dense(out, &shape)?], |rows, [x, out]| {
        (kernel(gpu, "norm", &[&x, &weight, &bias, &out]).teams(width)?)
            .constant("CENTERED", norm.centered)
            .constant("HAS_BIAS", has_bias)
            .input("x", &x)
            .input("weight", &weight)
            .input("bias", &bias)
            .output("out", &out)
            .float("eps", norm.eps)
            .run_teams(rows.len())
    })
}

pub(super) fn norm_backward(
    gpu: &Wgpu,
    norm: Norm,
    [x, weight, dy, dweight]: [WgpuView; 4],
    Target { view: dx, accumulate }: Target<WgpuBuffer>,
) -> Result<()> {
    let shape @ [rows, width] = dims(x)?;
    let dense = |view| Operand::dense(view, &shape);
    let weight = Operand::dense(weight, &[width])?;
    let operands = [dense(x)?, dense(dy)?, dense(dx)?, gpu.scratch(DType::F32, &[rows, 2])?];
    gpu.each_rows(&operands, |rows, [x, dy, dx, moments]| {
        (kernel(gpu, "norm_backward", &[&x, &weight, &dy, &dx]).teams(width)?)
            .constant("CENTERED", norm.centered)
            .input("x", &x)
            .input("weight", &weight)
            .input("dy", &dy)
            .output("dx", &dx)
            .bind("moments", &moments, Form::Scalars, true)
            .float("eps", norm.eps)
            .uint("accumulate", accumulate.into())
            .run_teams(rows.len())
    })?;
    let [x, dy, _, moments] = operands;
    weight_gradient(gpu, [x, dy, moments], &Operand::dense(dweight, &[width])?)
}

fn weight_gradient(gpu: &Wgpu, by_row: [Operand; 3], dweight: &Operand) -> Result<()> {
    let (rows, width) = (by_row[0].shape[0], dweight.numel());
    if width == 0 {
        return Ok(());
    }
    let piece = (gpu.window_bytes() / (width * size_of::<f32>())).clamp(1, PIECE);
    let pieces = rows.div_ceil(piece);
    let sums = gpu.scratch(DType::F32, &[pieces, width])?;
    gpu.each_window(
        [pieces],
        |[pieces]| {
            let [x, dy, moments] =
                by_row.each_ref().map(|operand| operand.narrow(0, &covered(pieces, piece, rows)));
            [x, dy, moments, sums.narrow(0, pieces)]
        },
        |_, [x, dy, moments, out]| {
            (kernel(gpu, "norm_weight_gradient", &[&x, &dy, &out]).input("x", &x).input("dy", &dy))
                .bind("moments", &moments, Form::Scalars, false)
                .output("out", &out)
                .uint("piece", piece)
                .run_threads(out.numel() / lanes_for([&x, &dy, &out]))
        },
    )?;
    reduce_operand(gpu, Reduction::Sum, &sums.reshaped(&[1, pieces, width]), dweight)
}
