//! The decoder's private operations, against compositions of public ones.

use crate::accel::{Cpu, Unary};
use crate::nn::{Init, Param};
use crate::{Device, Result, Tensor};

type Function<'a> = &'a dyn Fn(&Tensor) -> Result<Tensor>;

/// Checks that both functions have the same value and gradient on a random input of `shape`.
fn assert_same(shape: &[usize], found: Function, expected: Function) -> Result<()> {
    let device = Device::new(Cpu::with_threads(1)?);
    let x = Param::new(&device, shape, Init::Normal(1.0));
    let results = |function: Function| -> Result<Vec<f32>> {
        x.zero_grad();
        let y = function(&x.value()?)?;
        y.backward_with(&Tensor::randn(&device, 1, y.shape())?)?;
        Ok([y.to_vec()?, x.local_grad()?.unwrap().to_vec()?].concat())
    };
    let (found, expected) = (results(found)?, results(expected)?);
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().zip(&expected) {
        assert!((found - expected).abs() < 1e-5, "{shape:?}: {found}, not {expected}");
    }
    Ok(())
}

#[test]
fn gated_activations_are_a_function_of_the_gate_times_the_rest() -> Result<()> {
    let activations: [(Unary, Function); 2] =
        [(Unary::GeluTanh, &Tensor::gelu_tanh), (Unary::Sigmoid, &Tensor::sigmoid)];
    for (activation, function) in activations {
        for half in [0, 1, 5] {
            let (gate, up) =
                (|x: &Tensor| x.narrow(2, 0, half), |x: &Tensor| x.narrow(2, half, half));
            let (shape, expected) = ([2, 3, 2 * half], |x: &_| function(&gate(x)?)?.mul(&up(x)?));
            assert_same(&shape, &|x| gate(x)?.gated(activation, &up(x)?), &expected)?;
            assert_same(&shape, &|x| x.gated_halves(activation), &expected)?;
        }
    }
    Ok(())
}

#[test]
fn split_parts_may_be_empty_unused_or_used_twice() -> Result<()> {
    let joined = |parts: Vec<Tensor>| Tensor::cat(&[3, 0, 1, 3].map(|at| parts[at].clone()), -1);
    for widths in [[2, 0, 3, 1], [0; 4]] {
        let shape = [2, 3, widths.iter().sum()];
        let expected = |x: &Tensor| joined(x.split(&widths, -1)?);
        assert_same(&shape, &|x| joined(x.split_last(&widths)?), &expected)?;
    }
    Ok(())
}

#[test]
fn partial_rotation_passes_the_rest_of_each_head_through() -> Result<()> {
    for (heads, half, rest) in [(2, 2, 3), (2, 0, 4), (0, 1, 2)] {
        let cos_sin = |x: &Tensor| Tensor::randn(x.device(), 2, &[3, 2, half]);
        let expected = |x: &Tensor| {
            let parts = x.split(&[2 * half, rest], 3)?;
            Tensor::cat(&[parts[0].rotary(&cos_sin(x)?)?, parts[1].clone()], 3)
        };
        assert_same(
            &[2, 3, heads, 2 * half + rest],
            &|x| x.partial_rotary(&cos_sin(x)?),
            &expected,
        )?;
    }
    Ok(())
}

#[test]
fn a_soft_cap_is_a_scaled_tanh() -> Result<()> {
    let x = Tensor::from_slice(&Device::new(Cpu::with_threads(1)?), &[-1e4, 0.0, 30.0], &[3])?;
    let capped = x.soft_cap(30.0)?.to_vec()?;
    for (found, expected) in capped.iter().zip([-30.0, 0.0, 30.0 * 1f32.tanh()]) {
        assert!((found - expected).abs() < 1e-5, "{found}, not {expected}");
    }
    assert!(x.soft_cap(0.0).is_err());
    Ok(())
}
