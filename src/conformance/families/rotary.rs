//! `rotary`.

use crate::DType;
use crate::conformance::harness::{Case, LONG, Outcome, Real, Suite};

/// Rotates one head, given its position's cosines and sines.
fn reference(inverse: bool, head: &[Real], cos: &[Real], sin: &[Real]) -> Vec<Real> {
    let (low, high) = head.split_at(cos.len());
    let sin = |pair: usize| if inverse { -sin[pair] } else { sin[pair] };
    let new_low = (0..cos.len()).map(|pair| low[pair] * cos[pair] - high[pair] * sin(pair));
    let new_high = (0..cos.len()).map(|pair| high[pair] * cos[pair] + low[pair] * sin(pair));
    new_low.chain(new_high).collect()
}

pub(super) fn check(suite: &Suite) -> Outcome {
    suite.shapes(60, [3, 7, 4, 40], &|case, shape| rotary(case, case.one_in(2), shape))?;
    let heads = [1, 3, 32, 40, 64].map(|half| [2, 50, 3, half]);
    let long = [[1, LONG, 1, 1], [LONG, 1, 1, 1], [1, 1, LONG, 1], [1, 1, 1, LONG]];
    for (index, shape) in heads.into_iter().chain(long).enumerate() {
        suite.fixed(&|case| rotary(case, index % 2 == 1, shape))?;
    }
    for (inverse, half) in [(false, 32), (true, 40), (false, 4)] {
        suite
            .plain_bf16(&|case| with_turns_in(Some(DType::F32), case, inverse, [2, 9, 3, half]))?;
    }
    Ok(())
}

fn rotary(case: &Case, inverse: bool, sizes: [usize; 4]) -> Outcome {
    with_turns_in(None, case, inverse, sizes)
}

fn with_turns_in(dtype: Option<DType>, case: &Case, inverse: bool, sizes: [usize; 4]) -> Outcome {
    let [batch, positions, heads, half] = sizes;
    let shape = [batch, positions, heads, 2 * half];
    let x = case.dense(&shape).holding("x", case.uniform(-2.0, 2.0));
    let mut cos_sin = case.dense(&[positions, 2, half]);
    cos_sin.dtype = dtype.unwrap_or(cos_sin.dtype);
    let cos_sin = cos_sin.holding("cos_sin", case.uniform(-1.0, 1.0));
    let expected = (0..batch * positions * heads).flat_map(|head| {
        let position = head / heads % positions;
        reference(inverse, x.row(head), cos_sin.row(2 * position), cos_sin.row(2 * position + 1))
    });
    let out = case.dense(&shape).output("out", expected);
    case.verify(
        format!("rotary(inverse: {inverse})"),
        [x, cos_sin, out],
        |kernels, [x, cos_sin, out]| kernels.rotary(inverse, x, cos_sin, out),
    )
}
