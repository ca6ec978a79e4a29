//! The composed operations, with autograd's gradients, against the kernels.

use super::composed;
use crate::accel::{Cpu, DeltaHeads, SampleBounds};
use crate::nn::Param;
use crate::{Device, Result, Tensor, no_grad};

const HEADS: DeltaHeads =
    DeltaHeads { key_heads: 2, value_heads: 4, key_width: 8, value_width: 12 };

fn cpu() -> Device {
    Device::new(Cpu::with_threads(1).unwrap())
}

/// The packed input, the log decays and beta.
fn rule_inputs(heads: DeltaHeads, [batch, positions]: [usize; 2]) -> Result<[Tensor; 3]> {
    let device = cpu();
    let gate =
        |seed| Tensor::randn(&device, seed, &[batch, positions, heads.value_heads])?.sigmoid();
    let packed = Tensor::randn(&device, 0, &[batch, positions, heads.packed_width()])?;
    Ok([packed, gate(1)?.scale(-0.05)?, gate(2)?])
}

/// The result of `operation`, and then the gradient of each input.
fn results<const N: usize>(
    inputs: &[Tensor; N],
    operation: impl Fn(&[Tensor; N]) -> Result<Tensor>,
) -> Result<Vec<Tensor>> {
    let params = inputs.each_ref().map(|input| Param::from_tensor(input).unwrap());
    let out = operation(&params.each_ref().map(|param| param.value().unwrap()))?;
    out.mul(&Tensor::randn(out.device(), 3, out.shape())?)?.sum()?.backward()?;
    let gradients = params.iter().map(|param| param.full_grad().unwrap().unwrap());
    Ok([out].into_iter().chain(gradients).collect())
}

#[track_caller]
fn assert_close(found: &[Tensor], expected: &[Tensor]) {
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert_eq!(found.shape(), expected.shape());
        for (a, b) in found.to_vec().unwrap().into_iter().zip(expected.to_vec().unwrap()) {
            assert!((a - b).abs() <= 2e-5 * (1.0 + b.abs()), "result {index} has {a}, not {b}");
        }
    }
}

#[test]
fn the_composed_operations_give_the_kernels_results_and_gradients() -> Result<()> {
    let samples = SampleBounds::from_lengths([2, 70, 1, 20])?;
    let no_heads = DeltaHeads { key_heads: 0, value_heads: 0, ..HEADS };
    for (heads, sizes, samples) in [
        (HEADS, [2, 70], None),
        (HEADS, [1, 93], Some(&samples)),
        (HEADS, [2, 0], None),
        (no_heads, [2, 3], None),
    ] {
        let inputs = rule_inputs(heads, sizes)?;
        let (device, state_shape) = (inputs[0].device(), [sizes[0], heads.value_heads, 8, 12]);
        let fused =
            results(&inputs, |[x, g, beta]| x.gated_delta_rule(heads, g, beta, samples, None))?;
        let plain = results(&inputs, |inputs| {
            composed::gated_delta_rule(
                inputs,
                heads,
                samples,
                &mut Tensor::zeros(device, &state_shape)?,
            )
        })?;
        assert_close(&fused, &plain);

        let inputs = [inputs[0].clone(), Tensor::randn(device, 4, &[heads.packed_width(), 1, 4])?];
        let fused = results(&inputs, |[x, weight]| x.causal_conv_silu(weight, samples))?;
        let plain = results(&inputs, |[x, weight]| composed::causal_conv_silu(x, weight, samples))?;
        assert_close(&fused, &plain);
    }
    Ok(())
}

#[test]
fn a_carried_state_goes_on_as_one_call_would_and_leaves_its_clones_alone() -> Result<()> {
    let inputs = rule_inputs(HEADS, [2, 40])?;
    let run = |start, len, state: Option<&mut Option<Tensor>>| {
        let [x, g, beta] = inputs.each_ref().map(|input| input.narrow(1, start, len).unwrap());
        no_grad(|| x.gated_delta_rule(HEADS, &g, &beta, None, state))
    };
    let mut state = None;
    let start = run(0, 37, Some(&mut state))?;
    let mut fork = state.clone();
    let parts = [start.clone(), run(37, 1, Some(&mut state))?, run(38, 2, Some(&mut state))?];
    let forked = [start, run(37, 3, Some(&mut fork))?];
    let whole = run(0, 40, None)?;
    assert_close(&[Tensor::cat(&parts, 1)?, Tensor::cat(&forked, 1)?], &[whole.clone(), whole]);
    Ok(())
}

#[test]
fn shapes_that_do_not_fit_are_refused() -> Result<()> {
    let [x, g, beta] = rule_inputs(HEADS, [2, 3])?;
    let samples = SampleBounds::from_lengths([6])?;
    let ungrouped = DeltaHeads { key_heads: 3, ..HEADS };
    let mut wrong_state = Some(g.clone());
    for (outcome, cause) in [
        (x.gated_delta_rule(ungrouped, &g, &beta, None, None), "cannot share 4 value heads"),
        (x.gated_delta_rule(HEADS, &x, &beta, None, None), "cannot be"),
        (x.gated_delta_rule(HEADS, &g, &beta, Some(&samples), None), "need one row"),
        (x.gated_delta_rule(HEADS, &g, &beta, None, Some(&mut wrong_state)), "[2, 4, 8, 12]"),
        (x.causal_conv_silu(&g, None), "must be [80, 1, taps]"),
    ] {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    Ok(())
}
