//! RMS norm and layer norm.

use super::math::{self, simd};
use super::reduce::sum_rows;
use super::rows::Rows;
use super::{Cpu, CpuBuffer, CpuView, rows_per_task};
use crate::Result;
use crate::accel::shapes::dims;
use crate::accel::{Norm, Target};

/// The value subtracted from a row, and the factor that then normalises it.
#[inline(always)]
fn shift_and_scale(norm: Norm, x: &[f32]) -> (f32, f32) {
    let width = x.len() as f32;
    let mean = if norm.centered { math::sum(x) / width } else { 0.0 };
    let mean_square = math::sum_of([x], |[x]| (x - mean) * (x - mean)) / width;
    (mean, 1.0 / (mean_square + norm.eps).sqrt())
}

pub(super) fn norm(
    cpu: &Cpu,
    norm: Norm,
    [x, weight, out]: [CpuView; 3],
    bias: Option<CpuView>,
) -> Result<()> {
    let (arch, [rows, width]) = (cpu.arch, dims(x)?);
    let (x, weight) = (cpu.floats(x, rows * width)?, cpu.input(weight, width)?);
    let bias = bias.map(|bias| cpu.input(bias, width)).transpose()?;
    let (weight, bias) = (&*weight, bias.as_deref());
    let mut out = cpu.floats_mut(out, rows * width)?;
    Rows::new([x.floats()], out.floats_mut(), width).each(cpu, |_, [x], out| {
        simd!(arch, {
            let (mean, scale) = shift_and_scale(norm, x);
            for ((out, &x), &weight) in out.iter_mut().zip(x).zip(weight) {
                *out = (x - mean) * scale * weight;
            }
            if let Some(bias) = bias {
                math::add_to(out, bias);
            }
        });
    })
}

/// Writes or adds one row's input gradient, and adds its part of the weight's.
#[inline(always)]
fn row_backward(
    norm: Norm,
    [x, weight, dy]: [&[f32]; 3],
    accumulate: bool,
    dx: &mut [f32],
    dweight: &mut [f32],
) {
    let width = x.len() as f32;
    let (mean, scale) = shift_and_scale(norm, x);
    let along_row = math::sum_of([x, weight, dy], |[x, w, dy]| (x - mean) * w * dy) * scale / width;
    let along_ones = if norm.centered { math::dot(weight, dy) / width } else { 0.0 };
    let inputs = x.iter().zip(weight).zip(dy);
    for ((dx, dweight), ((&x, &weight), &dy)) in dx.iter_mut().zip(dweight).zip(inputs) {
        let normalised = (x - mean) * scale;
        let gradient = scale * (weight * dy - along_ones - normalised * along_row);
        *dx = if accumulate { *dx + gradient } else { gradient };
        *dweight = dy.mul_add(normalised, *dweight);
    }
}

pub(super) fn norm_backward(
    cpu: &Cpu,
    norm: Norm,
    [x, weight, dy, dweight]: [CpuView; 4],
    Target { view: dx, accumulate }: Target<CpuBuffer>,
) -> Result<()> {
    let (arch, [rows, width]) = (cpu.arch, dims(x)?);
    if width == 0 {
        return Ok(());
    }
    let (x, dy) = (cpu.floats(x, rows * width)?, cpu.floats(dy, rows * width)?);
    let weight = cpu.input(weight, width)?;
    let mut dx = cpu.floats_mut(dx, rows * width)?;
    let mut dweight = cpu.output(dweight, width, false)?;

    let group = rows_per_task(width).max(16);
    let mut partials = cpu.temporary(rows.div_ceil(group) * width)?;
    partials.fill(0.0);
    let rows = Rows {
        inputs: [x.floats(), dy.floats()],
        out: dx.floats_mut(),
        width,
        updates: accumulate,
    };
    rows.each_in_groups(cpu, (group, partials.chunks_mut(width)), |partial, _, [x, dy], dx| {
        simd!(arch, row_backward(norm, [x, &weight, dy], accumulate, dx, partial));
    })?;
    sum_rows(cpu, &partials, &mut dweight)?;
    dweight.finish()
}
