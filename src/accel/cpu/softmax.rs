//! Softmax and cross-entropy over rows.

use super::math::{self, exp, probability, simd};
use super::rows::Rows;
use super::{Cpu, CpuView, rows_per_task};
use crate::Result;
use crate::accel::shapes::dims;

pub(super) fn softmax(cpu: &Cpu, log: bool, x: CpuView, out: CpuView) -> Result<()> {
    let (arch, [rows, width]) = (cpu.arch, dims(x)?);
    let (x, mut out) = (cpu.floats(x, rows * width)?, cpu.floats_mut(out, rows * width)?);
    Rows::new([x.floats()], out.floats_mut(), width).each(cpu, |_, [x], out| {
        simd!(arch, {
            let largest = math::largest(x);
            for (out, &x) in out.iter_mut().zip(x) {
                *out = exp(x - largest);
            }
            let total = math::sum(out);
            let (log_total, share) = (total.ln(), 1.0 / total);
            for (out, &x) in out.iter_mut().zip(x) {
                *out = if log { x - largest - log_total } else { *out * share };
            }
        });
    })
}

pub(super) fn softmax_backward(cpu: &Cpu, log: bool, [y, dy, dx]: [CpuView; 3]) -> Result<()> {
    let (arch, [rows, width]) = (cpu.arch, dims(y)?);
    let (y, dy) = (cpu.floats(y, rows * width)?, cpu.floats(dy, rows * width)?);
    let mut dx = cpu.floats_mut(dx, rows * width)?;
    Rows::new([y.floats(), dy.floats()], dx.floats_mut(), width).each(cpu, |_, [y, dy], dx| {
        simd!(arch, {
            let total = if log { math::sum(dy) } else { math::dot(y, dy) };
            for ((dx, &y), &dy) in dx.iter_mut().zip(y).zip(dy) {
                *dx = if log { dy - exp(y) * total } else { y * (dy - total) };
            }
        });
    })
}

/// The place of `id` among `count` ids from `first` on, if it is one of them.
pub(super) fn local_index(id: u32, first: u32, count: usize) -> Option<usize> {
    id.checked_sub(first).map(|index| index as usize).filter(|&index| index < count)
}

pub(super) fn cross_entropy_statistics(
    cpu: &Cpu,
    [logits, targets, statistics]: [CpuView; 3],
    first_class: u32,
) -> Result<()> {
    let (arch, [rows, classes]) = (cpu.arch, dims(logits)?);
    let (logits, targets) = (cpu.floats(logits, rows * classes)?, cpu.ids(targets, rows)?);
    let logits = logits.floats();
    let mut statistics = cpu.output(statistics, 3 * rows, false)?;
    let (largests, rest) = statistics.split_at_mut(rows);
    let (totals, target_logits) = rest.split_at_mut(rows);
    for (row, (logit, &target)) in target_logits.iter_mut().zip(targets.iter()).enumerate() {
        let class = local_index(target, first_class, classes);
        *logit = class.map_or(0.0, |class| logits.at(row * classes + class));
    }
    let group = rows_per_task(classes);
    let tasks = largests.chunks_mut(group).zip(totals.chunks_mut(group)).enumerate();
    let room_len = if logits.is_bf16() { classes } else { 0 };
    cpu.each_with_scratch(room_len, tasks, |room, (task, (largests, totals))| {
        for (row, (largest, total)) in (task * group..).zip(largests.iter_mut().zip(totals)) {
            let logits = logits.slice(row * classes..(row + 1) * classes).read(arch, room);
            (*largest, *total) = simd!(arch, {
                let largest = math::largest(logits);
                // One rank's share of a row may be all −∞, and must then add 0 to the others' sums.
                let shift = largest.max(f32::MIN);
                let total = math::sum_of(
                    [logits],
                    #[inline(always)]
                    |[x]| exp(x - shift),
                );
                (largest, total)
            });
        }
    })?;
    statistics.finish()
}

pub(super) fn cross_entropy_gradient(
    cpu: &Cpu,
    [logits, targets, log_sum_exp, weights]: [CpuView; 4],
    first_class: u32,
) -> Result<()> {
    let (arch, [rows, classes]) = (cpu.arch, dims(logits)?);
    let targets = cpu.ids(targets, rows)?;
    let (log_sum_exp, weights) = (cpu.input(log_sum_exp, rows)?, cpu.input(weights, rows)?);
    let mut logits = cpu.floats_mut(logits, rows * classes)?;
    let rows = Rows { inputs: [], out: logits.floats_mut(), width: classes, updates: true };
    rows.each(cpu, |row, [], logits| {
        let (shift, weight) = (log_sum_exp[row], weights[row]);
        simd!(arch, {
            for logit in logits.iter_mut() {
                *logit = probability(*logit - shift) * weight;
            }
        });
        if let Some(class) = local_index(targets[row], first_class, classes) {
            logits[class] -= weight;
        }
    })
}
