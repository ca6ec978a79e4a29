//! Reductions. Work is cut by size alone, so the result does not depend on the count of threads.

use pulp::Arch;

use super::floats::Floats;
use super::math::{self, simd};
use super::{Cpu, CpuView, TASK_ELEMENTS, rows_per_task};
use crate::Result;
use crate::accel::Reduction;
use crate::accel::shapes::dims;

/// Longer runs are reduced in pieces and then again, which keeps a sum's rounding error small.
const LONGEST_ROW: usize = 4096;
const LONGEST_COLUMN: usize = 128;

/// Reduces `x`, `[length, out.len()]`, over its first dimension.
fn reduce_piece(arch: Arch, op: Reduction, x: Floats, out: &mut [f32], room: &mut [f32]) {
    #[inline(always)]
    fn with(x: &[f32], out: &mut [f32], combine: impl Fn(f32, f32) -> f32) {
        if let [total] = out {
            *total = math::fold([x], *total, |[x]| x, combine);
            return;
        }
        for row in x.chunks_exact(out.len()) {
            for (total, &x) in out.iter_mut().zip(row) {
                *total = combine(*total, x);
            }
        }
    }
    out.fill(op.identity());
    // A piece with one result is one run, so `fold` starts from the identity.
    let run_len = (LONGEST_ROW / out.len()).max(1) * out.len();
    for run in x.chunks(run_len) {
        let x = run.read(arch, room);
        simd!(
            arch,
            match op {
                Reduction::Sum => with(x, out, |a, b| a + b),
                Reduction::Max => with(x, out, math::max),
                Reduction::Min => with(x, out, math::min),
            }
        );
    }
}

fn reduce_dense(
    cpu: &Cpu,
    op: Reduction,
    x: Floats,
    [outer, length, inner]: [usize; 3],
    out: &mut [f32],
) -> Result<()> {
    let arch = cpu.arch;
    let longest = if inner == 1 { LONGEST_ROW } else { LONGEST_COLUMN };
    let pieces = length.div_ceil(longest);
    let reduce_pieces = |results: &mut [f32]| {
        let group = rows_per_task(length.min(longest) * inner);
        let tasks = results.chunks_mut(group * inner).enumerate();
        let room_len = if x.is_bf16() { inner.max(LONGEST_ROW) } else { 0 };
        cpu.each_with_scratch(room_len, tasks, |room, (task, results)| {
            for (index, result) in (task * group..).zip(results.chunks_exact_mut(inner)) {
                let (block, first) = (index / pieces * length, index % pieces * longest);
                let end = length.min(first + longest);
                let piece = x.slice((block + first) * inner..(block + end) * inner);
                reduce_piece(arch, op, piece, result, room);
            }
        })
    };
    if pieces == 1 {
        return reduce_pieces(out);
    }
    let mut partial = cpu.temporary(outer * pieces * inner)?;
    reduce_pieces(&mut partial)?;
    reduce_dense(cpu, op, Floats::F32(&partial), [outer, pieces, inner], out)
}

/// Sums `x`, `[rows, out.len()]`, over its rows.
pub(super) fn sum_rows(cpu: &Cpu, x: &[f32], out: &mut [f32]) -> Result<()> {
    if x.is_empty() {
        out.fill(0.0);
        return Ok(());
    }
    reduce_dense(cpu, Reduction::Sum, Floats::F32(x), [1, x.len() / out.len(), out.len()], out)
}

pub(super) fn reduce(cpu: &Cpu, op: Reduction, x: CpuView, out: CpuView) -> Result<()> {
    let [outer, length, inner] = dims(x)?;
    let x = cpu.floats(x, outer * length * inner)?;
    let mut out = cpu.output(out, outer * inner, false)?;
    if x.floats().len() == 0 {
        out.fill(op.identity());
    } else {
        reduce_dense(cpu, op, x.floats(), [outer, length, inner], &mut out)?;
    }
    out.finish()
}

pub(super) fn sum_squares(cpu: &Cpu, views: &[CpuView], out: CpuView) -> Result<()> {
    let arch = cpu.arch;
    let inputs = views.iter().map(|&view| cpu.floats(view, view.numel()));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let pieces = inputs.iter().flat_map(|input| input.floats().chunks(TASK_ELEMENTS));
    let mut sums: Vec<(Floats, f32)> = pieces.map(|piece| (piece, 0.0)).collect();
    let is_widened = sums.iter().any(|(piece, _)| matches!(piece, Floats::Bf16(_)));
    let room_len = if is_widened { TASK_ELEMENTS } else { 0 };
    cpu.each_with_scratch(room_len, sums.iter_mut(), |room, (piece, sum)| {
        let piece = piece.read(arch, room);
        *sum = simd!(arch, math::sum_of([piece], |[x]| x * x));
    })?;
    let mut out = cpu.output(out, 1, false)?;
    out[0] = sums.iter().map(|&(_, sum)| f64::from(sum)).sum::<f64>() as f32;
    out.finish()
}
