//! Rotary position embedding.

use super::math::{LANES, simd};
use super::rows::Rows;
use super::{Cpu, CpuView};
use crate::Result;
use crate::accel::shapes::rotary_sizes;

/// Rotates each pair `(x[0][i], x[1][i])` by the angle whose cosine and sine are in `cos_sin`.
#[inline(always)]
fn rotate(sign: f32, x: [&[f32]; 2], cos_sin: [&[f32]; 2], [out_low, out_high]: [&mut [f32]; 2]) {
    let inputs = x[0].iter().zip(x[1]).zip(cos_sin[0].iter().zip(cos_sin[1]));
    for ((low, high), ((&a, &b), (&cos, &sin))) in out_low.iter_mut().zip(out_high).zip(inputs) {
        *low = a * cos - b * (sign * sin);
        *high = b * cos + a * (sign * sin);
    }
}

#[inline(always)]
fn rotate_head(sign: f32, x: &[f32], cos_sin: &[f32], out: &mut [f32]) {
    let half = x.len() / 2;
    let (out_low, out_high) = out.split_at_mut(half);
    // Heads are short, and a loop of unknown length would spend them in its scalar remainder.
    let whole = half / LANES * LANES;
    for first in (0..whole).step_by(LANES) {
        let halves = |from: &[f32]| -> [[f32; LANES]; 2] {
            [first, half + first].map(|at| std::array::from_fn(|lane| from[at..at + LANES][lane]))
        };
        let ([a, b], [cos, sin]) = (halves(x), halves(cos_sin));
        let (mut low, mut high) = ([0.0; LANES], [0.0; LANES]);
        rotate(sign, [&a, &b], [&cos, &sin], [&mut low, &mut high]);
        out_low[first..first + LANES].copy_from_slice(&low);
        out_high[first..first + LANES].copy_from_slice(&high);
    }
    let (x, cos_sin) =
        ([&x[whole..half], &x[half + whole..]], [&cos_sin[whole..], &cos_sin[half + whole..]]);
    rotate(sign, x, cos_sin, [&mut out_low[whole..], &mut out_high[whole..]]);
}

pub(super) fn rotary(cpu: &Cpu, inverse: bool, [x, cos_sin, out]: [CpuView; 3]) -> Result<()> {
    let (arch, len, [_, positions, heads, width]) = (cpu.arch, x.numel(), rotary_sizes(x)?);
    let (x, cos_sin) = (cpu.floats(x, len)?, cpu.input(cos_sin, positions * width)?);
    let mut out = cpu.floats_mut(out, len)?;
    let sign = if inverse { -1.0 } else { 1.0 };
    Rows::new([x.floats()], out.floats_mut(), heads * width).each(cpu, |token, [x], out| {
        let cos_sin = &cos_sin[token % positions * width..][..width];
        simd!(arch, {
            for (x, out) in x.chunks_exact(width).zip(out.chunks_exact_mut(width)) {
                rotate_head(sign, x, cos_sin, out);
            }
        });
    })
}
