//! Mixed precision.

use std::cell::Cell;
use std::rc::Rc;

use gradmesh::DType::{BF16, F32, U32};
use gradmesh::accel::Cpu;
use gradmesh::comms::run_local;
use gradmesh::nn::{Activation, Linear, Param, Sequential};
use gradmesh::optim::Adam;
use gradmesh::parallel::{DeviceMesh, Fsdp, MixedPrecision};
use gradmesh::{Result, Tensor};

use super::metered::{Metered, Traffic};
use crate::support::{assert_close, assert_fails, cpu, gradients, on_mesh};

#[test]
fn small_updates_add_up_in_the_f32_weight() {
    for ranks in [1, 2] {
        for weights in on_mesh(&[("dp", ranks)], |mesh| {
            let ones = Tensor::full(mesh.device(), 1.0, &[2, 1])?;
            let layer = Linear::from_params(Param::from_tensor(&ones)?, None);
            MixedPrecision::new(BF16).apply(&layer)?;
            Fsdp::new(mesh.axis("dp")?).apply(&layer)?;
            let mut optimizer = Adam::new(layer.parameters(), 1e-5);
            for _ in 0..100 {
                layer.forward(&ones)?.sum()?.backward()?;
                optimizer.step()?;
                optimizer.zero_grad();
            }
            layer.weight.full_value()?.to_vec()
        }) {
            assert_close("weights", &weights, &[0.999; 2], 1e-5);
        }
    }
}

#[test]
fn activations_are_bf16_and_gradients_f32() -> Result<()> {
    let (device, seen) = (cpu(), Rc::new(Cell::new(F32)));
    let noted = Rc::clone(&seen);
    let note = Activation::new("note", move |x| x.relu().inspect(|y| noted.set(y.dtype())));
    let model = Sequential::new([Linear::new(&device, 4, 4).erased(), note.erased()]);
    assert_fails(MixedPrecision::new(U32).apply(&model), &["f32 or bf16"]);
    MixedPrecision::new(BF16).output(F32).apply(&model)?;
    let output = model.forward(&Tensor::randn(&device, 0, &[3, 4])?)?;
    output.sum()?.backward()?;
    let weight = &model.parameters()[0];
    let stored = [weight.local_value()?.dtype(), weight.local_grad()?.unwrap().dtype()];
    assert_eq!((seen.get(), output.dtype(), stored), (BF16, F32, [F32; 2]));
    Ok(())
}

#[test]
fn bf16_halves_the_bytes_gathered_and_on_request_those_reduced() {
    let step = |policy: MixedPrecision| {
        let ranks = run_local(2, |world| -> Result<(Traffic, Vec<f32>)> {
            let (world, traffic) = Metered::new(world);
            let mesh = DeviceMesh::new(Cpu::with_threads(1)?, world, [("dp", 2)])?;
            let model = Sequential::new((0..3).map(|_| Linear::new(mesh.device(), 6, 6)));
            Fsdp::new(mesh.axis("dp")?).unit("*").apply(&model)?;
            policy.apply(&model)?;
            model.forward(&Tensor::randn(mesh.device(), 0, &[3, 6])?)?.sum()?.backward()?;
            Ok((traffic.get(), gradients(&model)?))
        });
        ranks.unwrap().remove(0).unwrap()
    };
    let (full, expected) = step(MixedPrecision::new(F32));
    assert!(full.gathered > 0 && full.scattered > 0);
    for (reduced, share) in [(F32, 1), (BF16, 2)] {
        let (half, found) = step(MixedPrecision::new(BF16).reduce(reduced));
        assert_eq!([half.gathered * 2, half.scattered * share], [full.gathered, full.scattered]);
        assert_close("gradients", &found, &expected, 2e-2);
    }
}
