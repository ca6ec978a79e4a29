//! Softmax and cross-entropy over rows.

use super::math::{self, exp, probability, simd};
use super::{Cpu, CpuView, rows_per_task};
use crate::Result;
use crate::accel::shapes::dims;

pub(super) fn softmax(cpu: &Cpu, log: bool, x: CpuView, out: CpuView) -> Result<()> {
    let (arch, [rows, width]) = (cpu.arch, dims(x)?);
    let x = cpu.input(x, rows * width)?;
    let mut out = cpu.output(out, rows * width, false)?;
    cpu.each_row(&mut out, width, |row, out| {
        let x = &x[row * width..][..width];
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
    });
    out.finish()
}

pub(super) fn softmax_backward(cpu: &Cpu, log: bool, [y, dy, dx]: [CpuView; 3]) -> Result<()> {
    let (arch, [rows, width]) = (cpu.arch, dims(y)?);
    let (y, dy) = (cpu.input(y, rows * width)?, cpu.input(dy, rows * width)?);
    let mut dx = cpu.output(dx, rows * width, false)?;
    cpu.each_row(&mut dx, width, |row, dx| {
        let (y, dy) = (&y[row * width..][..width], &dy[row * width..][..width]);
        simd!(arch, {
            let total = if log { math::sum(dy) } else { math::dot(y, dy) };
            for ((dx, &y), &dy) in dx.iter_mut().zip(y).zip(dy) {
                *dx = if log { dy - exp(y) * total } else { y * (dy - total) };
            }
        });
    });
    dx.finish()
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
    let (logits, targets) = (cpu.input(logits, rows * classes)?, cpu.ids(targets, rows)?);
    let mut statistics = cpu.output(statistics, 3 * rows, false)?;
    let (largests, rest) = statistics.split_at_mut(rows);
    let (totals, target_logits) = rest.split_at_mut(rows);
    for (row, (logit, &target)) in target_logits.iter_mut().zip(targets.iter()).enumerate() {
        let class = local_index(target, first_class, classes);
        *logit = class.map_or(0.0, |class| logits[row * classes + class]);
    }
    let group = rows_per_task(classes);
    let tasks = largests.chunks_mut(group).zip(totals.chunks_mut(group)).enumerate();
    cpu.threads.each(tasks, |(task, (largests, totals))| {
        for (row, (largest, total)) in (task * group..).zip(largests.iter_mut().zip(totals)) {
            let logits = &logits[row * classes..][..classes];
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
    });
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
    let mut logits = cpu.output(logits, rows * classes, true)?;
    cpu.each_row(&mut logits, classes, |row, logits| {
        let (shift, weight) = (log_sum_exp[row], weights[row]);
        simd!(arch, {
            for logit in logits.iter_mut() {
                *logit = probability(*logit - shift) * weight;
            }
        });
        if let Some(class) = local_index(targets[row], first_class, classes) {
            logits[class] -= weight;
        }
    });
    logits.finish()
}
