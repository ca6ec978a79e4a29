//! Every operation's results, against finite differences and against PyTorch.

use gradmesh::nn::{Embedding, Param};
use gradmesh::{DType, Device, Result, Tensor};

use super::cases::{Case, cases, values};
use super::{device, from_pytorch, gradient};
use crate::support::assert_close;

const STEP: f32 = 1.0 / 256.0;

/// A way to feed an operation from parameters. All give the same result and gradients.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Feed {
    Contiguous,
    /// The inputs and the result's gradient have an offset, gaps, and their dimensions reversed.
    Strided,
    /// The mean of two calls, so that the second gradient is added to the first.
    Twice,
    /// Likewise, with inputs that are results of another operation.
    TwiceComputed,
    /// The other inputs are frozen.
    Only(usize),
    Bf16,
}

impl Feed {
    fn all(case: &Case) -> impl Iterator<Item = Self> {
        [Self::Contiguous, Self::Strided, Self::Twice, Self::TwiceComputed, Self::Bf16]
            .into_iter()
            .chain((0..case.shapes.len()).map(Self::Only))
    }

    fn stored(self, x: &Tensor) -> Result<Tensor> {
        if self != Self::Strided {
            return Ok(x.clone());
        }
        let (x, gap) = (reversed(x)?, reversed(&x.scale(f32::NAN)?)?);
        Tensor::stack(&[gap, x], -1)
    }

    /// Undoes [`stored`](Self::stored), with no copy.
    fn viewed(self, x: Tensor) -> Result<Tensor> {
        if self == Self::Strided { reversed(&x.narrow(-1, 1, 1)?.squeeze(-1)?) } else { Ok(x) }
    }

    fn input(self, param: &Param) -> Result<Tensor> {
        match self {
            Self::TwiceComputed => param.value()?.scale(1.0),
            Self::Bf16 => param.value()?.to_dtype(DType::BF16),
            _ => self.viewed(param.value()?),
        }
    }

    /// The result, and the gradient of each input that is not frozen.
    fn run(self, device: &Device, case: &Case) -> Result<(Tensor, Vec<Option<Vec<f32>>>)> {
        let mut params = Vec::new();
        for (index, x) in case.inputs(device)?.iter().enumerate() {
            params.push(Param::from_tensor(&self.stored(x)?)?);
            params[index].set_trainable(!matches!(self, Self::Only(only) if only != index));
        }
        let inputs = params.iter().map(|param| self.input(param)).collect::<Result<Vec<_>>>()?;
        let mut output = (case.run)(&inputs)?;
        if matches!(self, Self::Twice | Self::TwiceComputed) {
            output = output.add(&(case.run)(&inputs)?)?.scale(0.5)?;
        }
        output.backward_with(&self.viewed(self.stored(&weights(&output)?)?)?)?;
        let mut gradients = Vec::new();
        for param in &params {
            let gradient = param.full_grad()?;
            assert_eq!(gradient.is_some(), param.is_trainable(), "{} {self:?}", case.name);
            gradients.push(gradient.map(|stored| self.viewed(stored)?.to_vec()).transpose()?);
        }
        Ok((output, gradients))
    }
}

fn reversed(x: &Tensor) -> Result<Tensor> {
    x.permute(&(0..x.ndim()).rev().collect::<Vec<_>>())
}

/// The gradient that each result is given.
fn weights(output: &Tensor) -> Result<Tensor> {
    values(output.device(), output.shape(), 3)
}

fn central_differences(
    x: &Tensor,
    function: impl Fn(Tensor) -> Result<Tensor>,
) -> Result<Vec<f32>> {
    let moved = |element: usize, step: f32| -> Result<f64> {
        let mut values = x.to_vec()?;
        values[element] += step;
        let output = function(Tensor::from_slice(x.device(), &values, x.shape())?)?;
        let terms = output.to_vec()?.into_iter().zip(weights(&output)?.to_vec()?);
        Ok(terms.map(|(y, weight)| f64::from(y) * f64::from(weight)).sum())
    };
    (0..x.numel()).map(|i| Ok((moved(i, STEP)? - moved(i, -STEP)?) as f32 / (2.0 * STEP))).collect()
}

#[test]
fn gradients_match_finite_differences() -> Result<()> {
    for case in cases(2) {
        let device = device();
        let inputs = case.inputs(&device)?;
        let mut expected = Vec::new();
        for index in 0..inputs.len() {
            expected.push(central_differences(&inputs[index], |moved| {
                let mut inputs = inputs.clone();
                inputs[index] = moved;
                (case.run)(&inputs)
            })?);
        }
        for feed in Feed::all(&case) {
            let what = format!("{} {feed:?}", case.name);
            let tolerance = if feed == Feed::Bf16 { 2e-2 } else { 1e-3 };
            for (found, expected) in feed.run(&device, &case).expect(&what).1.iter().zip(&expected)
            {
                found.iter().for_each(|found| assert_close(&what, found, expected, tolerance));
            }
        }
    }
    Ok(())
}

#[test]
fn results_and_gradients_match_pytorch() -> Result<()> {
    compare_with_pytorch(
        &device(),
        &[(Feed::Contiguous, 2e-6), (Feed::Strided, 2e-6), (Feed::Bf16, 2e-2)],
    )
}

#[cfg(feature = "wgpu")]
#[test]
fn results_and_gradients_match_pytorch_on_wgpu() -> Result<()> {
    let Some(wgpu) = crate::wgpu::open(Default::default()) else { return Ok(()) };
    compare_with_pytorch(&Device::new(wgpu), &[(Feed::Contiguous, 1e-5)])
}

fn compare_with_pytorch(device: &Device, feeds: &[(Feed, f32)]) -> Result<()> {
    for case in cases(2) {
        let (shape, expected) = from_pytorch(case.name);
        let (_, expected_gradients) = from_pytorch(&format!("{}.grad", case.name));
        for &(feed, tolerance) in feeds {
            let what = format!("{} {feed:?}", case.name);
            let (output, gradients) = feed.run(device, &case).expect(&what);
            assert_eq!(output.shape(), shape, "{what}");
            assert_close(&what, &output.to_vec()?, &expected, tolerance);
            let gradients: Vec<f32> = gradients.into_iter().flatten().flatten().collect();
            assert_close(&format!("{what} gradients"), &gradients, &expected_gradients, tolerance);
        }
    }
    Ok(())
}

#[test]
fn inputs_with_no_rows_give_zero_gradients() -> Result<()> {
    for case in cases(0) {
        for feed in Feed::all(&case) {
            let what = format!("{} {feed:?}", case.name);
            let (output, gradients) = feed.run(&device(), &case).expect(&what);
            // As in PyTorch, the mean of nothing is NaN.
            let is_mean = matches!(case.name, "mean" | "mean_squared_error");
            let right = |&y: &f32| if is_mean { y.is_nan() } else { y == 0.0 };
            assert!(output.to_vec()?.iter().all(right), "{what}");
            assert!(
                gradients.iter().flatten().flatten().all(|&x| x == 0.0),
                "{what}: {gradients:?}"
            );
        }
    }
    Ok(())
}

#[test]
fn the_padding_row_alone_gets_no_gradient_from_a_lookup() -> Result<()> {
    let device = device();
    let table = values(&device, &[3, 2], 0)?;
    let ids = Tensor::from_ids(&device, &[0, 1, 2, 1, 0, 0], &[2, 3])?.transpose(0, 1)?;
    let unpadded = central_differences(&table, |table| table.embed(&ids))?;
    for padding in 0..3 {
        let layer = Embedding::from_param(Param::from_tensor(&table)?, Some(padding as u32));
        for passes in [1.0, 2.0] {
            let rows = layer.forward(&ids)?;
            assert_eq!(rows.to_vec()?, table.embed(&ids)?.to_vec()?);
            rows.backward_with(&weights(&rows)?)?;
            let mut expected: Vec<f32> = unpadded.iter().map(|slope| slope * passes).collect();
            expected[2 * padding..][..2].fill(0.0);
            assert_close("the table", &gradient(&layer.weight), &expected, 1e-5);
        }
    }
    Ok(())
}
