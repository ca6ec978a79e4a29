//! The arithmetic of reductions, on bytes of any alignment.

use crate::{ElementType, ReduceOp};

/// Where one hop of a reduction reads this rank's values and leaves its results.
pub(super) enum Operands<'a> {
    InPlace(&'a mut [u8]),
    Apart { local: &'a [u8], results: &'a mut [u8] },
}

/// Combines `received` with this rank's values. A mean is divided by `ranks`, which is 1 on every
/// hop but the last.
pub(super) fn reduce(
    element: ElementType,
    op: ReduceOp,
    ranks: usize,
    received: &[u8],
    operands: Operands,
) {
    let divisor = if op == ReduceOp::Mean { ranks } else { 1 };
    match element {
        ElementType::F32 => floats::<4, f32>(op, divisor, received, operands),
        ElementType::BF16 => floats::<2, Bf16>(op, divisor, received, operands),
        ElementType::U32 => integers(op, divisor as u32, received, operands),
    }
}

fn floats<const N: usize, E: Element<N, Value = f32>>(
    op: ReduceOp,
    divisor: usize,
    received: &[u8],
    operands: Operands,
) {
    let (ranks, reciprocal) = (divisor as f32, 1.0 / divisor as f32);
    match op {
        ReduceOp::Max => zip::<N, E>(received, operands, |a, b| pick(a > b, a, b)),
        ReduceOp::Min => zip::<N, E>(received, operands, |a, b| pick(a < b, a, b)),
        _ if divisor == 1 => zip::<N, E>(received, operands, |a, b| a + b),
        // The same bits as a division, for less.
        _ if divisor.is_power_of_two() => {
            zip::<N, E>(received, operands, |a, b| (a + b) * reciprocal)
        }
        _ => zip::<N, E>(received, operands, |a, b| (a + b) / ranks),
    }
}

/// Unlike `f32::max` and `f32::min`, this keeps a NaN on either side.
fn pick(a_wins: bool, a: f32, b: f32) -> f32 {
    if a_wins | a.is_nan() { a } else { b }
}

fn integers(op: ReduceOp, divisor: u32, received: &[u8], operands: Operands) {
    match op {
        ReduceOp::Max => zip::<4, u32>(received, operands, u32::max),
        ReduceOp::Min => zip::<4, u32>(received, operands, u32::min),
        _ if divisor == 1 => zip::<4, u32>(received, operands, u32::wrapping_add),
        _ => zip::<4, u32>(received, operands, |a, b| a.wrapping_add(b) / divisor),
    }
}

/// Each use compiles to a loop of its own, with no branch left to keep it from being vectorised.
fn zip<const N: usize, E: Element<N>>(
    received: &[u8],
    operands: Operands,
    combine: impl Fn(E::Value, E::Value) -> E::Value,
) {
    let received = received.as_chunks::<N>().0;
    let combine = |a: [u8; N], b: [u8; N]| E::store(combine(E::load(a), E::load(b)));
    match operands {
        Operands::InPlace(local) => {
            for (local, received) in local.as_chunks_mut().0.iter_mut().zip(received) {
                *local = combine(*received, *local);
            }
        }
        Operands::Apart { local, results } => {
            let pairs = received.iter().zip(local.as_chunks().0);
            for (result, (received, local)) in results.as_chunks_mut().0.iter_mut().zip(pairs) {
                *result = combine(*received, *local);
            }
        }
    }
}

/// A type stored in `N` bytes, and computed on as `Value`.
trait Element<const N: usize> {
    type Value;
    fn load(bytes: [u8; N]) -> Self::Value;
    fn store(value: Self::Value) -> [u8; N];
}

impl Element<4> for f32 {
    type Value = f32;

    fn load(bytes: [u8; 4]) -> f32 {
        f32::from_ne_bytes(bytes)
    }

    fn store(value: f32) -> [u8; 4] {
        value.to_ne_bytes()
    }
}

/// The upper half of an f32. The `half` crate's conversions branch, and so are not vectorised.
struct Bf16;

impl Element<2> for Bf16 {
    type Value = f32;

    fn load(bytes: [u8; 2]) -> f32 {
        f32::from_bits(u32::from(u16::from_ne_bytes(bytes)) << 16)
    }

    fn store(value: f32) -> [u8; 2] {
        // To nearest, ties to even. A NaN is replaced, since rounding could make it a number.
        let bits = if value.is_nan() { f32::NAN } else { value }.to_bits();
        let rounded = bits.wrapping_add(0x7FFF + ((bits >> 16) & 1));
        (((rounded as i32) >> 16) as i16).to_ne_bytes()
    }
}

impl Element<4> for u32 {
    type Value = u32;

    fn load(bytes: [u8; 4]) -> u32 {
        u32::from_ne_bytes(bytes)
    }

    fn store(value: u32) -> [u8; 4] {
        value.to_ne_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bf16_rounds_as_the_half_crate_does() {
        for upper in 0..=u32::from(u16::MAX) {
            for lower in [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF] {
                let value = f32::from_bits(upper << 16 | lower);
                let ours = half::bf16::from_ne_bytes(Bf16::store(value));
                let theirs = half::bf16::from_f32(value);
                assert!(ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan());
            }
        }
    }
}
