//! Splits an image by its places modulo the stride.
//!
//! One tap of a strided kernel only ever meets one such phase, and within it moves by 1 from each
//! window to the next. Phases that no tap meets are left out.

use crate::Result;
use crate::accel::Axis;
use crate::accel::cpu::Cpu;
use crate::accel::cpu::math::simd;
use crate::accel::cpu::operands::Output;

pub(super) struct Phases {
    axes: [Axis; 2],
    /// The phases in use on each axis. Taps go through them in turn.
    counts: [usize; 2],
}

/// Where `tap` of the first window is.
fn reach(axis: Axis, tap: usize) -> isize {
    (tap * axis.dilation) as isize - axis.padding as isize
}

impl Phases {
    pub fn new(axes: [Axis; 2]) -> Self {
        let counts = axes.map(|axis| axis.period().min(axis.kernel));
        Self { axes, counts }
    }

    /// Whether an image is its own one phase.
    pub fn is_whole(&self) -> bool {
        self.axes.iter().all(|axis| axis.stride == 1)
    }

    pub fn count(&self) -> usize {
        self.counts[0] * self.counts[1]
    }

    /// The shape of each phase. One that the image does not fill ends in zeros.
    pub fn plane(&self) -> [usize; 2] {
        self.axes.map(|axis| axis.size.div_ceil(axis.stride))
    }

    pub fn area(&self) -> usize {
        self.plane().iter().product()
    }

    /// The phase that `tap` meets, and its place there in the first window.
    pub fn place(&self, tap: usize) -> (usize, [isize; 2]) {
        let taps = [tap / self.axes[1].kernel, tap % self.axes[1].kernel];
        let phase = taps[0] % self.counts[0] * self.counts[1] + taps[1] % self.counts[1];
        let shift =
            |i: usize| reach(self.axes[i], taps[i]).div_euclid(self.axes[i].stride as isize);
        (phase, [shift(0), shift(1)])
    }

    pub fn taps_of(&self, phase: usize) -> Vec<usize> {
        let ([down, across], [rows, columns]) = (self.axes, self.counts);
        let in_row = |row: usize| {
            (phase % columns..across.kernel).step_by(columns).map(move |i| row * across.kernel + i)
        };
        (phase / columns..down.kernel).step_by(rows).flat_map(in_row).collect()
    }

    /// The row and column of each phase's first element.
    fn origins(&self) -> Vec<[usize; 2]> {
        let first = |axis, tap| reach(axis, tap).rem_euclid(axis.stride as isize) as usize;
        let ([down, across], columns) = (self.axes, self.counts[1]);
        (0..self.count()).map(|i| [first(down, i / columns), first(across, i % columns)]).collect()
    }

    /// Room for the phases of images that have `len` elements in all.
    pub fn room<'a>(&self, cpu: &'a Cpu, len: usize) -> Result<Output<'a>> {
        let planes = len / (self.axes[0].size * self.axes[1].size);
        cpu.temporary(planes.saturating_mul(self.count() * self.area()))
    }

    /// `[batch, channels, phases, plane…]`
    pub fn split<'a>(&self, cpu: &'a Cpu, x: &[f32]) -> Result<Output<'a>> {
        let (arch, [down, across], stride) = (cpu.arch, self.axes, self.axes[1].stride);
        let (area, pitch, origins) = (self.area(), self.plane()[1], self.origins());
        let mut split = self.room(cpu, x.len())?;
        cpu.each_row(&mut split, self.count() * area, |plane, phases| {
            let x = &x[plane * down.size * across.size..][..down.size * across.size];
            simd!(arch, {
                for (phase, &[top, left]) in phases.chunks_exact_mut(area).zip(&origins) {
                    for (index, to) in phase.chunks_exact_mut(pitch).enumerate() {
                        let row = (top + index * down.stride) * across.size;
                        match x.get(row + left..row + across.size) {
                            // A stride known to the compiler gives vector moves.
                            Some(from) if stride == 2 => take_every(2, from, to),
                            Some(from) => take_every(stride, from, to),
                            None => to.fill(0.0),
                        }
                    }
                }
            });
        });
        Ok(split)
    }

    /// Undoes [`split`](Self::split), with zeros for the phases that were left out.
    pub fn merge(&self, cpu: &Cpu, split: &[f32], x: &mut [f32], accumulate: bool) {
        let (arch, [down, across], stride) = (cpu.arch, self.axes, self.axes[1].stride);
        let (area, pitch, origins) = (self.area(), self.plane()[1], self.origins());
        cpu.each_row(x, down.size * across.size, |plane, x| {
            if !accumulate {
                x.fill(0.0);
            }
            let phases = split[plane * origins.len() * area..].chunks_exact(area);
            simd!(arch, {
                for (phase, &[top, left]) in phases.zip(&origins) {
                    for (index, from) in phase.chunks_exact(pitch).enumerate() {
                        let row = (top + index * down.stride) * across.size;
                        match x.get_mut(row + left..row + across.size) {
                            Some(to) if stride == 2 => add_to_every_other(from, to),
                            Some(to) => add_to_every(stride, from, to),
                            None => {}
                        }
                    }
                }
            });
        });
    }
}

/// `to` is as long as the elements taken, or one longer.
#[inline(always)]
fn take_every(stride: usize, from: &[f32], to: &mut [f32]) {
    let steps = from.chunks_exact(stride);
    if let Some(last) = to.last_mut() {
        *last = 0.0;
    }
    if let Some(&value) = steps.remainder().first() {
        to[steps.len()] = value;
    }
    for (to, step) in to.iter_mut().zip(steps) {
        *to = step[0];
    }
}

/// Writes whole pairs, which vectorises where a store to every other element would not.
#[inline(always)]
fn add_to_every_other(from: &[f32], to: &mut [f32]) {
    let (pairs, rest) = to.as_chunks_mut::<2>();
    add_to_every(2, &from[pairs.len()..], rest);
    for (pair, from) in pairs.iter_mut().zip(from) {
        *pair = [pair[0] + from, pair[1] + 0.0];
    }
}

#[inline(always)]
fn add_to_every(stride: usize, from: &[f32], to: &mut [f32]) {
    for (step, from) in to.chunks_mut(stride).zip(from) {
        step[0] += from;
    }
}
