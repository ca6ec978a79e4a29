//! Softmax and cross-entropy over rows.

use super::kernel::Kernel;
use super::operand::{Operand, lanes_for};
use super::source::{Form, shader};
use super::{Wgpu, WgpuView};
use crate::Result;
use crate::accel::Accelerator;
use crate::accel::shapes::dims;

/// A kernel over `matrices`, which have one shape.
fn kernel<'a>(gpu: &'a Wgpu, name: &'static str, matrices: &[&Operand]) -> Kernel<'a> {
    let (lanes, shape) = (lanes_for(matrices.iter().copied()), &matrices[0].shape);
    gpu.kernel(shader!("softmax"), name, lanes)
        .uint("rows", shape[0])
        .uint("width", shape[1] / lanes)
}

pub(super) fn softmax(gpu: &Wgpu, log: bool, x: WgpuView, out: WgpuView) -> Result<()> {
    let shape @ [_, width] = dims(x)?;
    let operands = [Operand::dense(x, &shape)?, Operand::dense(out, &shape)?];
    gpu.each_rows(&operands, |rows, [x, out]| {
        (kernel(gpu, "softmax", &[&x, &out]).teams(width)?.constant("LOG", log))
            .input("x", &x)
            .output("out", &out)
            .float("zero", 0.0)
            .run_teams(rows.len())
    })
}

pub(super) fn softmax_backward(gpu: &Wgpu, log: bool, [y, dy, dx]: [WgpuView; 3]) -> Result<()> {
    let shape @ [_, width] = dims(y)?;
    let dense = |view| Operand::dense(view, &shape);
    gpu.each_rows(&[dense(y)?, dense(dy)?, dense(dx)?], |rows, [y, dy, dx]| {
        (kernel(gpu, "softmax_backward", &[&y, &dy, &dx]).teams(width)?.constant("LOG", log))
            .input("y", &y)
            .input("dy", &dy)
            .output("dx", &dx)
            .run_teams(rows.len())
    })
}

pub(super) fn cross_entropy_statistics(
    gpu: &Wgpu,
    [logits, targets, statistics]: [WgpuView; 3],
    first_class: u32,
) -> Result<()> {
    let shape @ [rows, classes] = dims(logits)?;
    let statistics = Operand::dense(statistics, &[3 * rows])?;
    let [largest, total, logit] =
        [0, 1, 2].map(|at| statistics.narrow(0, &(at * rows..(at + 1) * rows)));
    if classes == 0 {
        gpu.fill(0.0, statistics.view())?;
        return gpu.fill(f32::NEG_INFINITY, largest.view());
    }
    let operands =
        [Operand::dense(logits, &shape)?, Operand::ids(targets, rows)?, largest, total, logit];
    gpu.each_rows(&operands, |rows, [x, targets, largest, total, logit]| {
        (kernel(gpu, "cross_entropy_statistics", &[&x]).teams(classes)?)
            .input("x", &x)
            .bind("targets", &targets, Form::Ids, false)
            .bind("largest", &largest, Form::Scalars, true)
            .bind("total", &total, Form::Scalars, true)
            .bind("logit", &logit, Form::Scalars, true)
            .uint("first_class", first_class as usize)
            .run_teams(rows.len())
    })
}

pub(super) fn cross_entropy_gradient(
    gpu: &Wgpu,
    [logits, targets, log_sum_exp, weights]: [WgpuView; 4],
    first_class: u32,
) -> Result<()> {
    let shape @ [rows, _] = dims(logits)?;
    let each = |view| Operand::dense(view, &[rows]);
    let (logits, targets) = (Operand::dense(logits, &shape)?, Operand::ids(targets, rows)?);
    let operands = [logits, targets, each(log_sum_exp)?, each(weights)?];
    gpu.each_rows(&operands, |_, [x, targets, log_sum_exp, weights]| {
        (kernel(gpu, "cross_entropy_gradient", &[&x]).output("x", &x))
            .bind("targets", &targets, Form::Ids, false)
            .bind("log_sum_exp", &log_sum_exp, Form::Scalars, false)
            .bind("weights", &weights, Form::Scalars, false)
            .uint("first_class", first_class as usize)
            .run_threads(x.numel() / lanes_for([&x]))
    })
}
