//! `causal_conv_silu` and its gradients.

use crate::accel::SampleBounds;
use crate::conformance::harness::{Case, LONG, Outcome, Real, Suite, sum};

/// A batch of rows, or one row of samples that lie end to end.
pub(super) struct Batch {
    pub sizes: [usize; 2],
    pub samples: Option<SampleBounds>,
    /// Each token's place in its row or its sample.
    pub places: Vec<usize>,
}

impl Batch {
    pub fn rows(batch: usize, positions: usize) -> Self {
        let places = (0..batch).flat_map(|_| 0..positions).collect();
        Self { sizes: [batch, positions], samples: None, places }
    }

    pub fn packed(lengths: &[usize]) -> Self {
        let samples = SampleBounds::from_lengths(lengths.iter().copied()).expect("none is empty");
        let places = lengths.iter().flat_map(|&len| 0..len).collect();
        Self { sizes: [1, samples.tokens()], samples: Some(samples), places }
    }

    /// `[batch, positions, channels]`
    pub fn shape(&self, channels: usize) -> [usize; 3] {
        [self.sizes[0], self.sizes[1], channels]
    }
}

pub(super) fn check(suite: &Suite) -> Outcome {
    suite.shapes(6, [3, 70, 20], &|case, [batch, positions, channels]| {
        both(case, &Batch::rows(batch, positions), [channels, case.size(5)], 2.0)
    })?;
    // Samples that are shorter than the filter, and that start on both sides of a multiple of 64.
    let packed = Batch::packed(&[1, 2, 60, 2, 63, 3, 1]);
    suite.fixed(&|case| both(case, &packed, [24, 4], 2.0))?;
    suite.plain_bf16(&|case| both(case, &packed, [24, 4], 2.0))?;
    // Sums whose exponentials overflow, wide rows, and many rows.
    suite.plain(&|case| both(case, &packed, [3, 2], 200.0))?;
    suite.plain(&|case| both(case, &Batch::rows(1, 3), [1031, 4], 2.0))?;
    suite.plain(&|case| both(case, &Batch::rows(1, LONG), [2, 2], 2.0))?;
    suite.skips.both_or_neither(["causal_conv_silu", "causal_conv_silu_backward"])
}

fn sigmoid(x: Real) -> Real {
    let small = (if x.value < 0.0 { x } else { -x }).exp();
    (if x.value < 0.0 { small } else { Real::ONE }) / (small + 1.0)
}

/// Checks forward and backward, on inputs of magnitudes up to `most`.
fn both(case: &Case, batch: &Batch, [channels, taps]: [usize; 2], most: f64) -> Outcome {
    let (shape, samples, places) = (batch.shape(channels), &batch.samples, &batch.places);
    let x = case.dense(&shape).holding("x", case.uniform(-most, most));
    let weight = case.dense(&[channels, 1, taps]).holding("weight", case.uniform(-1.0, 1.0));
    let dy = case.dense(&shape).holding("dy", case.uniform(-2.0, 2.0));

    // The elements of `x` and of the weight that are multiplied for one element of the result.
    let terms = |index: usize| {
        let seen = 0..taps.min(places[index / channels] + 1);
        seen.map(move |back| (index - back * channels, index % channels * taps + taps - 1 - back))
    };
    let (mut dx, mut dweight) =
        (vec![Vec::new(); x.values.len()], vec![Vec::new(); channels * taps]);
    let mut expected = Vec::new();
    for (index, &dy) in dy.values.iter().enumerate() {
        let total = sum(terms(index).map(|(input, tap)| x.values[input] * weight.values[tap]));
        let gate = sigmoid(total);
        expected.push(total * gate);
        let dtotal = dy * gate * (total * (Real::ONE - gate) + 1.0);
        for (input, tap) in terms(index) {
            dx[input].push(dtotal * weight.values[tap]);
            dweight[tap].push(dtotal * x.values[input]);
        }
    }
    let out = case.dense(&shape).output("out", expected);
    let dx = case.dense(&shape).output("dx", dx.into_iter().map(sum));
    let dweight = case.dense(&[channels, 1, taps]).output("dweight", dweight.into_iter().map(sum));

    let operands = [x, weight, out];
    case.verify_list(&format!("causal_conv_silu({samples:?})"), &operands, &|kernels, views| {
        kernels.causal_conv_silu(samples.clone(), views[0], views[1], views[2])
    })?;
    let ([x, weight, _], method) = (operands, format!("causal_conv_silu_backward({samples:?})"));
    case.verify(method, [x, weight, dy, dx, dweight], |kernels, [x, weight, dy, dx, dweight]| {
        kernels.causal_conv_silu_backward(samples.clone(), x, weight, dy, dx, dweight)
    })
}
