//! Branch-free arithmetic that the compiler turns into vector instructions.
//!
//! Everything here is inlined into a [`simd!`] block, which is compiled once for each instruction
//! set. Sums keep the same [`LANES`] partial results on all of them, and so the same bits.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

/// Runs a block with the processor's vector instructions enabled.
macro_rules! simd {
    ($arch:expr, $body:expr) => {
        $arch.dispatch($crate::accel::cpu::math::once(
            #[inline(always)]
            || $body,
        ))
    };
}
pub(super) use simd;

/// Makes a closure `FnOnce` alone. Any other kind is called through a shim that the compiler may
/// leave out of line, and so compile without the vector instructions.
#[inline(always)]
pub(super) fn once<R, F: FnOnce() -> R>(closure: F) -> F {
    closure
}

pub(super) const LANES: usize = 16;

/// `eˣ` within 2 units in the last place. Results below the normal range are 0.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    const LN_2_HIGH: f32 = 0.693_359_4;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    // Adding this leaves the nearest integer in the low bits of the sum.
    const ROUNDER: f32 = (3 << 22) as f32;

    let limited = x.clamp(-86.5, 89.0);
    let rounded = limited.mul_add(LOG2_E, ROUNDER);
    let power = rounded - ROUNDER;
    let r = power.mul_add(-LN_2_LOW, power.mul_add(-LN_2_HIGH, limited));
    // Twice the Taylor series, against half the scale: 2¹²⁸ itself has no f32.
    let mut series = 2.0f32 / 5040.0;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series.mul_add(r, 2.0 / factorial);
    }
    let half_scale = f32::from_bits(rounded.to_bits().wrapping_add(126) << 23);
    if x < -86.5 { 0.0 } else { series * half_scale }
}

/// `eˣ` for a probability that goes on into matrix products.
///
/// Below 10⁻²⁶ it cannot change a sum, but its products would be subnormal, which many processors
/// handle a hundred times more slowly. So it is 0.
#[inline(always)]
pub(super) fn probability(x: f32) -> f32 {
    if x < -60.0 { 0.0 } else { exp(x) }
}

#[inline(always)]
pub(super) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub(super) fn tanh(x: f32) -> f32 {
    // Near 0 the exponential form cancels, and the series does not.
    let square = x * x;
    let mut series = 62.0f32 / 2835.0;
    for coefficient in [-17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0] {
        series = series.mul_add(square, coefficient);
    }
    let far = (1.0 - 2.0 / (exp(2.0 * x.abs()) + 1.0)).copysign(x);
    if square < 0.09 { x * series } else { far }
}

/// The standard normal distribution function, by formula 7.1.26 of Abramowitz and Stegun.
#[inline(always)]
pub(super) fn normal_cdf(x: f32) -> f32 {
    let t = 1.0 / x.abs().mul_add(0.327_591_1 * FRAC_1_SQRT_2, 1.0);
    let mut series = 1.061_405_4f32;
    for coefficient in [-1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
        series = series.mul_add(t, coefficient);
    }
    let tail = 0.5 * t * series * exp(-0.5 * x * x);
    if x < 0.0 { tail } else { 1.0 - tail }
}

/// The larger of two values, or NaN if either is.
#[inline(always)]
pub(super) fn max(a: f32, b: f32) -> f32 {
    if (a > b) | a.is_nan() { a } else { b }
}

/// The smaller of two values, or NaN if either is.
#[inline(always)]
pub(super) fn min(a: f32, b: f32) -> f32 {
    if (a < b) | a.is_nan() { a } else { b }
}

/// Combines `term(i)` for every `i` of the equally long `inputs`, in [`LANES`] interleaved runs.
#[inline(always)]
pub(super) fn fold<const N: usize>(
    inputs: [&[f32]; N],
    identity: f32,
    term: impl Fn([f32; N]) -> f32,
    combine: impl Fn(f32, f32) -> f32,
) -> f32 {
    let len = inputs[0].len();
    let mut lanes = [identity; LANES];
    let mut start = 0;
    while start + LANES <= len {
        let mut chunks = [[0.0; LANES]; N];
        for (chunk, input) in chunks.iter_mut().zip(inputs) {
            chunk.copy_from_slice(&input[start..start + LANES]);
        }
        for (lane, total) in lanes.iter_mut().enumerate() {
            *total = combine(*total, term(element(&chunks, lane)));
        }
        start += LANES;
    }
    let mut total = horizontal(lanes, &combine);
    for index in start..len {
        total = combine(total, term(element(&inputs, index)));
    }
    total
}

#[inline(always)]
fn element<const N: usize>(inputs: &[impl AsRef<[f32]>; N], index: usize) -> [f32; N] {
    let mut values = [0.0; N];
    for (value, input) in values.iter_mut().zip(inputs) {
        *value = input.as_ref()[index];
    }
    values
}

#[inline(always)]
fn horizontal(lanes: [f32; LANES], combine: &impl Fn(f32, f32) -> f32) -> f32 {
    // Seen from here, the loop that filled `lanes` would be vectorised in pairs to suit this tree.
    let mut lanes = std::hint::black_box(lanes);
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = combine(lanes[lane], lanes[lane + half]);
        }
    }
    lanes[0]
}

#[inline(always)]
pub(super) fn sum_of<const N: usize>(inputs: [&[f32]; N], term: impl Fn([f32; N]) -> f32) -> f32 {
    fold(inputs, 0.0, term, |a, b| a + b)
}

#[inline(always)]
pub(super) fn sum(values: &[f32]) -> f32 {
    sum_of([values], |[x]| x)
}

#[inline(always)]
pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    sum_of([a, b], |[a, b]| a * b)
}

/// The largest value that is not NaN, for shifting a softmax. A NaN still reaches its sum.
#[inline(always)]
pub(super) fn largest(values: &[f32]) -> f32 {
    fold([values], f32::NEG_INFINITY, |[x]| x, |a, b| if b > a { b } else { a })
}

#[inline(always)]
pub(super) fn add_to(totals: &mut [f32], terms: &[f32]) {
    for (total, term) in totals.iter_mut().zip(terms) {
        *total += term;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grid(low: f32, high: f32) -> impl Iterator<Item = f32> {
        (0..=20_000).map(move |i| low + (high - low) * i as f32 / 20_000.0)
    }

    #[test]
    fn exp_is_accurate_over_its_whole_range() {
        for x in grid(-86.0, 88.7) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 2.4e-7, "exp({x})");
        }
        assert_eq!([exp(0.0), exp(-100.0), exp(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
        assert_eq!([exp(88.8), exp(f32::INFINITY)], [f32::INFINITY; 2]);
        assert!(exp(f32::NAN).is_nan());
    }

    #[test]
    fn tanh_keeps_its_relative_accuracy_near_zero() {
        for x in grid(-12.0, 12.0).chain(grid(1e-6, 1e-2)).filter(|&x| x != 0.0) {
            assert!((f64::from(tanh(x)) / f64::from(x).tanh() - 1.0).abs() < 6e-7, "tanh({x})");
        }
    }

    #[test]
    fn normal_cdf_matches_tabulated_values() {
        for (x, cdf) in [(0.0, 0.5), (1.0, 0.841_344_7), (-2.0, 0.022_750_13), (100.0, 1.0)] {
            assert!((normal_cdf(x) - cdf).abs() < 2e-7, "cdf({x})");
        }
    }
}
