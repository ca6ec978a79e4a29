//! A causal depthwise convolution and its SiLU, on blocks of tokens and channels.

use std::ops::Range;

use pulp::Arch;

use super::floats::{Floats, RUN_LEN, carve};
use super::math::{sigmoid, simd};
use super::matmul::{MatrixMut, Product, pieces};
use super::reduce::sum_rows;
use super::{Cpu, CpuView};
use crate::Result;
use crate::accel::{CausalConv, SampleBounds};

/// The tokens of one task.
pub(in crate::accel) const PIECE: usize = 64;

struct Problem<'a> {
    arch: Arch,
    shape: &'a CausalConv,
    x: Floats<'a>,
    /// `[taps, channels]`. Row `back` multiplies the token that lies so far back.
    weights: Vec<f32>,
}

impl<'a> Problem<'a> {
    fn new(cpu: &Cpu, shape: &'a CausalConv, x: Floats<'a>, weight: CpuView) -> Result<Self> {
        let CausalConv { channels, taps, .. } = *shape;
        let weight = cpu.input(weight, channels * taps)?;
        let by_tap = (0..taps).rev().flat_map(|tap| weight.iter().skip(tap).step_by(taps));
        Ok(Self { arch: cpu.arch, shape, x, weights: by_tap.copied().collect() })
    }

    /// The tokens and the channels of the tasks.
    fn grid(&self) -> [Vec<Range<usize>>; 2] {
        [
            pieces(self.shape.tokens(), PIECE).collect(),
            pieces(self.shape.channels, RUN_LEN).collect(),
        ]
    }

    /// The places of some `channels` in one row of a matrix that has them all.
    fn span(&self, row: usize, channels: &Range<usize>) -> Range<usize> {
        row * self.shape.channels + channels.start..row * self.shape.channels + channels.end
    }

    /// How far back each token lies that `token` sees.
    fn seen_by(&self, token: usize) -> Range<usize> {
        0..self.shape.taps.min(self.shape.places[token] as usize + 1)
    }

    /// Fills `sums` with one token's convolution. `room` is for widening.
    fn convolve(&self, token: usize, channels: &Range<usize>, sums: &mut [f32], room: &mut [f32]) {
        sums.fill(0.0);
        for back in self.seen_by(token) {
            let x = self.x.slice(self.span(token - back, channels)).read(self.arch, room);
            add_products(self.arch, sums, x, &self.weights[self.span(back, channels)]);
        }
    }
}

fn add_products(arch: Arch, sums: &mut [f32], a: &[f32], b: &[f32]) {
    simd!(arch, {
        for ((sum, &a), &b) in sums.iter_mut().zip(a).zip(b) {
            *sum = a.mul_add(b, *sum);
        }
    });
}

pub(super) fn forward(
    cpu: &Cpu,
    samples: Option<&SampleBounds>,
    [x, weight, out]: [CpuView; 3],
) -> Result<()> {
    let (arch, shape, len) = (cpu.arch, CausalConv::new(samples, x, weight)?, x.numel());
    let (x, mut out) = (cpu.floats(x, len)?, cpu.floats_mut(out, len)?);
    let problem = Problem::new(cpu, &shape, x.floats(), weight)?;
    let [rows, columns] = problem.grid();
    let out = Product::new(out.floats_mut(), [shape.tokens(), shape.channels]);
    let tasks = out.into_grid(&rows, &columns).into_iter();
    cpu.each_with_scratch(3 * RUN_LEN, tasks, |scratch, ([first, channel], mut out)| {
        let [tokens, width] = out.shape();
        let [sums, x_room, out_room] = carve(scratch, [RUN_LEN; 3]);
        for row in 0..tokens {
            problem.convolve(first + row, &(channel..channel + width), &mut sums[..width], x_room);
            let out = &mut *out.row(row).open(arch, out_room, false);
            simd!(arch, {
                for (out, &sum) in out.iter_mut().zip(&*sums) {
                    *out = sum * sigmoid(sum);
                }
            });
        }
    })
}

pub(super) fn backward(
    cpu: &Cpu,
    samples: Option<&SampleBounds>,
    [x, weight, dy]: [CpuView; 3],
    [dx, dweight]: [CpuView; 2],
) -> Result<()> {
    let (shape, len) = (CausalConv::new(samples, x, weight)?, x.numel());
    let CausalConv { channels, taps, .. } = shape;
    let (x, dy, mut dx) = (cpu.floats(x, len)?, cpu.floats(dy, len)?, cpu.floats_mut(dx, len)?);
    let problem = Problem::new(cpu, &shape, x.floats(), weight)?;
    let [rows, columns] = problem.grid();
    let dx = Product::new(dx.floats_mut(), [shape.tokens(), channels]).into_grid(&rows, &columns);

    let mut partials = cpu.temporary(rows.len() * taps * channels)?;
    let partial_rows = Vec::from_iter(pieces(rows.len() * taps, taps));
    let blocks = MatrixMut::new(&mut partials, [rows.len() * taps, channels], channels);
    let tasks = Vec::from_iter(dx.into_iter().zip(blocks.into_grid(&partial_rows, &columns)));
    let (scratch_len, dy) = ((taps + 2) * RUN_LEN, dy.floats());
    cpu.each_with_scratch(scratch_len, tasks.into_iter(), |scratch, ((first, dx), (_, sums))| {
        block_gradients(&problem, dy, first, (dx, sums), scratch);
    })?;

    let mut by_tap = cpu.temporary(taps * channels)?;
    sum_rows(cpu, &partials, &mut by_tap)?;
    let mut dweight = cpu.output(dweight, channels * taps, false)?;
    for (index, dweight) in dweight.iter_mut().enumerate() {
        *dweight = by_tap[(taps - 1 - index % taps) * channels + index / taps];
    }
    dweight.finish()
}

/// Writes one block of the input's gradient, and the block's sums for the weight's.
fn block_gradients(
    problem: &Problem,
    dy: Floats,
    [first, channel]: [usize; 2],
    (mut dx, mut dweights): (Product, MatrixMut),
    scratch: &mut [f32],
) {
    let (arch, taps, [len, width]) = (problem.arch, problem.shape.taps, dx.shape());
    let (tokens, channels) = (first..first + len, channel..channel + width);
    // The gradients of the convolution's results, for the last `taps` tokens, going backward.
    let [ring, room, out_room] = carve(scratch, [taps * RUN_LEN, RUN_LEN, RUN_LEN]);
    let slot = |token: usize| token % taps * RUN_LEN..token % taps * RUN_LEN + width;
    (0..taps).for_each(|back| dweights.row(back).fill(0.0));

    let end = problem.shape.tokens().min(tokens.end + taps - 1);
    for token in (first..end).rev() {
        let dsums = &mut ring[slot(token)];
        problem.convolve(token, &channels, dsums, room);
        let dy = dy.slice(problem.span(token, &channels)).read(arch, room);
        simd!(arch, {
            for (sum, &dy) in dsums.iter_mut().zip(dy) {
                let gate = sigmoid(*sum);
                *sum = dy * gate * sum.mul_add(1.0 - gate, 1.0);
            }
        });
        if !tokens.contains(&token) {
            continue;
        }
        let x = problem.x.slice(problem.span(token, &channels)).read(arch, room);
        let dx = &mut *dx.row(token - first).open(arch, out_room, false);
        dx.fill(0.0);
        for reader in
            (token..end).take_while(|&later| problem.seen_by(later).contains(&(later - token)))
        {
            let (back, dsums) = (reader - token, &ring[slot(reader)]);
            add_products(arch, dx, dsums, &problem.weights[problem.span(back, &channels)]);
            add_products(arch, dweights.row(back), dsums, x);
        }
    }
}
