//! Max and average pooling.

use std::ops::Range;

use super::math::{self, simd};
use super::operands::claim;
use super::{Cpu, CpuBuffer, CpuView, rows_per_task};
use crate::Result;
use crate::accel::{Axis, DType, Geometry, Pooler, Pooling, Target};
use crate::error::ensure;

/// With fewer windows in a row, taking them side by side costs more than it saves.
const FEWEST_SIDE_BY_SIDE: usize = 8;

pub(super) fn pool(
    cpu: &Cpu,
    op: Pooler<CpuBuffer>,
    options: Pooling,
    [x, out]: [CpuView; 2],
) -> Result<()> {
    let geometry = options.geometry("pool", x.shape)?.giving(out.shape)?;
    let (x, mut out) = (cpu.input(x, x.numel())?, cpu.output(out, out.numel(), false)?);
    let (arch, [down, across]) = (cpu.arch, geometry.axes);
    let (area, windows) = (geometry.input_area(), geometry.output_area());
    let planes = rows_per_task(area);
    let tasks = x.chunks(planes * area).zip(out.chunks_mut(planes * windows));
    match op {
        Pooler::Max { winners } => {
            let fits = winners.dtype == DType::U32 && winners.is_contiguous();
            ensure!(fits, "pool", "the winners are contiguous u32");
            geometry.giving(winners.shape)?;
            let mut winners = claim(winners, true)?;
            let tasks = tasks.zip(winners.elements_mut::<u32>().chunks_mut(planes * windows));
            cpu.threads.each(tasks, |((x, out), winners)| {
                let columns = Columns::new(across);
                let results = out.chunks_exact_mut(windows).zip(winners.chunks_exact_mut(windows));
                for (x, (out, winners)) in x.chunks_exact(area).zip(results) {
                    simd!(arch, largest(down, &columns, x, out, winners));
                }
            });
        }
        Pooler::Average => cpu.each_with_scratch(across.size, tasks, |sums, (x, out)| {
            for (x, out) in x.chunks_exact(area).zip(out.chunks_exact_mut(windows)) {
                simd!(arch, average(geometry, x, out, sums));
            }
        })?,
    }
    out.finish()
}

pub(super) fn pool_backward(
    cpu: &Cpu,
    op: Pooler<CpuBuffer>,
    options: Pooling,
    dy: CpuView,
    Target { view: dx, accumulate }: Target<CpuBuffer>,
) -> Result<()> {
    let geometry = options.geometry("pool", dx.shape)?.giving(dy.shape)?;
    let (dy, mut dx) = (cpu.input(dy, dy.numel())?, cpu.output(dx, dx.numel(), accumulate)?);
    let (arch, area, windows) = (cpu.arch, geometry.input_area(), geometry.output_area());
    match op {
        Pooler::Max { winners } => {
            let winners = cpu.ids(winners, dy.len())?;
            let (dy, winners) = (&*dy, &*winners);
            cpu.each_row(&mut dx, area, |plane, dx| {
                if !accumulate {
                    dx.fill(0.0);
                }
                let of_plane = plane * windows..(plane + 1) * windows;
                for (&winner, dy) in winners[of_plane.clone()].iter().zip(&dy[of_plane]) {
                    if let Some(dx) = dx.get_mut(winner as usize) {
                        *dx += dy;
                    }
                }
            });
        }
        Pooler::Average => {
            let (planes, across) = (rows_per_task(area), geometry.axes[1]);
            let tasks = dy.chunks(planes * windows).zip(dx.chunks_mut(planes * area));
            cpu.each_with_scratch(across.size, tasks, |shares, (dy, dx)| {
                if !accumulate {
                    dx.fill(0.0);
                }
                for (dy, dx) in dy.chunks_exact(windows).zip(dx.chunks_exact_mut(area)) {
                    simd!(arch, spread(geometry, dy, dx, shares));
                }
            })?;
        }
    }
    dx.finish()
}

/// The horizontal axis, as runs of windows that a loop takes side by side.
struct Columns {
    axis: Axis,
    /// For each tap in order, the windows in which it is not padding, and its place in the first.
    /// It is empty if windows are better taken one by one.
    taps: Vec<(Range<usize>, usize)>,
}

impl Columns {
    fn new(axis: Axis) -> Self {
        let Axis { size, kernel, stride, padding, windows, .. } = axis;
        let side_by_side = windows >= FEWEST_SIDE_BY_SIDE && kernel <= size;
        let taps = (0..if side_by_side { kernel } else { 0 }).map(|tap| {
            let first = padding.saturating_sub(tap).div_ceil(stride);
            let end = (size + padding - tap).div_ceil(stride).min(windows);
            (first..end, first * stride + tap - padding)
        });
        Self { axis, taps: taps.filter(|(windows, _)| !windows.is_empty()).collect() }
    }

    /// Calls `visit` with some windows, a place in the first, and the step to the same tap of the
    /// next. Each window gets all its places, in order.
    #[inline(always)]
    fn each(&self, mut visit: impl FnMut(Range<usize>, usize, usize)) {
        if self.taps.is_empty() {
            for window in 0..self.axis.windows {
                for place in self.axis.span(window) {
                    visit(window..window + 1, place, 1);
                }
            }
        }
        for (windows, place) in &self.taps {
            // A stride known to the compiler gives vector loads.
            match self.axis.stride {
                1 => visit(windows.clone(), *place, 1),
                2 => visit(windows.clone(), *place, 2),
                stride => visit(windows.clone(), *place, stride),
            }
        }
    }
}

#[inline(always)]
fn largest(down: Axis, columns: &Columns, x: &[f32], out: &mut [f32], winners: &mut [u32]) {
    let across = columns.axis;
    let rows = out.chunks_exact_mut(across.windows).zip(winners.chunks_exact_mut(across.windows));
    for (index, (out, winners)) in rows.enumerate() {
        let rows = down.span(index);
        out.fill(f32::NEG_INFINITY);
        for (window, winner) in winners.iter_mut().enumerate() {
            let first = (window * across.stride).saturating_sub(across.padding);
            *winner = (rows.start * across.size + first) as u32;
        }
        for row in rows {
            columns.each(
                #[inline(always)]
                |span, column, stride| {
                    let first = row * across.size + column;
                    let (out, winners) = (&mut out[span.clone()], &mut winners[span]);
                    let x = &x[first..][..(out.len() - 1) * stride + 1];
                    for (i, (best, winner)) in out.iter_mut().zip(winners).enumerate() {
                        // SAFETY: `i` is below `out.len()`, from which `x` has its length.
                        let value = unsafe { *x.get_unchecked(i.wrapping_mul(stride)) };
                        let place = first.wrapping_add(i.wrapping_mul(stride)) as u32;
                        let wins = (value > *best) | value.is_nan();
                        *best = std::hint::select_unpredictable(wins, value, *best);
                        *winner = std::hint::select_unpredictable(wins, place, *winner);
                    }
                },
            );
        }
    }
}

/// Whether there is one window, which holds the whole image.
fn is_global(geometry: Geometry) -> bool {
    geometry.axes.iter().all(|axis| axis.windows == 1 && axis.span(0).len() == axis.size)
}

#[inline(always)]
fn average(geometry: Geometry, x: &[f32], out: &mut [f32], sums: &mut [f32]) {
    let ([down, across], taps) = (geometry.axes, geometry.taps() as f32);
    if is_global(geometry) {
        out[0] = math::sum(x) / taps;
        return;
    }
    for (index, out) in out.chunks_exact_mut(across.windows).enumerate() {
        sums.fill(0.0);
        for row in down.span(index) {
            math::add_to(sums, &x[row * across.size..]);
        }
        for (window, out) in out.iter_mut().enumerate() {
            *out = sums[across.span(window)].iter().sum::<f32>() / taps;
        }
    }
}

/// Adds the gradient of [`average`].
#[inline(always)]
fn spread(geometry: Geometry, dy: &[f32], dx: &mut [f32], shares: &mut [f32]) {
    let ([down, across], taps) = (geometry.axes, geometry.taps() as f32);
    if is_global(geometry) {
        return dx.iter_mut().for_each(|dx| *dx += dy[0] / taps);
    }
    for (index, dy) in dy.chunks_exact(across.windows).enumerate() {
        shares.fill(0.0);
        for (window, dy) in dy.iter().enumerate() {
            shares[across.span(window)].iter_mut().for_each(|share| *share += dy / taps);
        }
        for row in down.span(index) {
            math::add_to(&mut dx[row * across.size..], shares);
        }
    }
}
