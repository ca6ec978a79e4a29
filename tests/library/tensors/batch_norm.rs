//! Batch norm on one rank. `tests/reference/layers.py` has the cases that are compared with PyTorch.

use gradmesh::graph::Graph;
use gradmesh::nn::{BatchNorm, Param};
use gradmesh::parallel::MixedPrecision;
use gradmesh::{Result, Tensor};

use super::cases::values;
use super::layers::{TOLERANCES, compare, reference, strided};
use super::{device, gradient};
use crate::support::{assert_close, assert_fails, buffer_values};

#[test]
fn training_and_evaluation_match_pytorch() -> Result<()> {
    let device = device();
    let cases =
        [("vectors", vec![5, 3]), ("sequences", vec![1, 3, 6]), ("images", vec![2, 3, 2, 3])];
    for (case, shape) in cases {
        for (dtype, tolerance) in TOLERANCES {
            let norm = match case {
                "sequences" => BatchNorm::with_options(&device, 3, 0.25, 0.5)?,
                _ => BatchNorm::new(&device, 3)?,
            };
            MixedPrecision::new(dtype).apply(&norm)?;
            norm.weight.assign(&values(&device, &[3], 1)?)?;
            norm.bias.assign(&values(&device, &[3], 2)?)?;
            for call in 0..3 {
                if call == 2 {
                    norm.eval();
                }
                let name = format!("batch_norm_{case}.{call}");
                let x = Param::from_tensor(&values(&device, &shape, call)?)?;
                let output = norm.forward(&strided(&x.value()?)?)?;
                assert_eq!(output.dtype(), dtype);
                let params = [x, norm.weight.clone(), norm.bias.clone()];
                compare(&name, &output, &params, tolerance)?;
                params.iter().for_each(Param::zero_grad);

                assert_eq!(norm.named_buffers().len(), 3);
                for (key, buffer) in norm.named_buffers() {
                    let name = format!("{name}.{key}");
                    let (found, (shape, expected)) = (buffer.value()?, reference(&name));
                    assert_eq!(found.shape(), shape, "{name}");
                    // bf16 holds these inputs exactly, so statistics in f32 lose nothing.
                    assert_close(&name, &found.to_vec()?, &expected, 1e-5);
                }
            }
        }
    }
    Ok(())
}

#[test]
fn a_large_mean_does_not_cancel_the_variance() -> Result<()> {
    let device = device();
    let norm = BatchNorm::with_options(&device, 1, 0.0, 1.0)?;
    let x = Tensor::from_slice(&device, &[99_999.0, 100_001.0], &[2, 1])?;
    assert_close("the output", &norm.forward(&x)?.to_vec()?, &[-1.0, 1.0], 1e-6);
    assert_close("the variance", &norm.running_var.value()?.to_vec()?, &[2.0], 1e-6);
    Ok(())
}

#[test]
fn fewer_than_two_values_leave_the_running_statistics_alone() -> Result<()> {
    let device = device();
    for samples in [0, 1] {
        let norm = BatchNorm::new(&device, 2)?;
        let output = norm.forward(&Tensor::full(&device, 3.0, &[samples, 2])?)?;
        assert_eq!(output.to_vec()?, vec![0.0; 2 * samples]);
        output.sum()?.backward()?;
        assert_eq!(gradient(&norm.weight), [0.0; 2]);
        assert_eq!(gradient(&norm.bias), [samples as f32; 2]);
        assert_eq!(buffer_values(&norm)?, [0.0, 0.0, 1.0, 1.0, 1.0]);
    }
    Ok(())
}

#[test]
fn a_channel_that_is_not_finite_keeps_its_running_statistics() -> Result<()> {
    let device = device();
    // The last has a finite mean, and a variance that overflows.
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1e30] {
        let norm = BatchNorm::with_options(&device, 2, 1e-5, 0.5)?;
        norm.forward(&Tensor::from_slice(&device, &[bad, 1.0, 0.0, 3.0], &[2, 2])?)?;
        assert_close("the buffers", &buffer_values(&norm)?, &[0.0, 1.0, 1.0, 1.5, 1.0], 1e-6);
    }
    Ok(())
}

#[test]
fn a_captured_graph_replays_in_evaluation_mode_only() -> Result<()> {
    let device = device();
    let norm = BatchNorm::new(&device, 3)?;
    let (x, other) = (values(&device, &[4, 3], 0)?, values(&device, &[4, 3], 1)?);
    let capture = || Graph::of_forward(&norm, &[&x], |inputs| norm.forward(&inputs[0]));
    assert_fails(capture()?.run(&[&other]), &["buffer"]);
    norm.eval();
    assert_eq!(capture()?.run(&[&other])?.to_vec()?, norm.forward(&other)?.to_vec()?);
    Ok(())
}

#[test]
fn wrong_options_and_inputs_are_errors_that_change_nothing() -> Result<()> {
    let (device, other) = (device(), device());
    assert_fails(BatchNorm::with_options(&device, 2, -1.0, 0.1), &["BatchNorm", "eps"]);
    assert_fails(BatchNorm::with_options(&device, 2, 1e-5, f32::NAN), &["BatchNorm", "momentum"]);
    let norm = BatchNorm::new(&device, 2)?;
    assert_eq!(norm.to_string(), "BatchNorm(channels=2, eps=1e-5, momentum=0.1)");
    for shape in [&[][..], &[2], &[2, 3]] {
        assert_fails(norm.forward(&Tensor::zeros(&device, shape)?), &["BatchNorm", "[batch, 2"]);
    }
    assert_fails(norm.forward(&Tensor::from_ids(&device, &[0; 4], &[2, 2])?), &["ids"]);
    assert_fails(norm.forward(&Tensor::zeros(&other, &[2, 2])?), &["another device"]);
    assert_eq!(buffer_values(&norm)?, [0.0, 0.0, 1.0, 1.0, 0.0]);
    Ok(())
}
