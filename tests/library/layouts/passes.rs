//! The ways to arrange forward and backward passes within a step.

use gradmesh::nn::{Init, Layer, Param};
use gradmesh::parallel::{Ddp, Fsdp};
use gradmesh::{Device, Result, Tensor, no_grad};

use super::layout::{Layout, Units, everywhere};
use super::net::{NetShape, Routed, one_linear};
use super::training::{Accumulation, MicroBatch, Training};
use crate::support::{assert_close, cpu, on_mesh};

/// Nine micro-batches, of which some skip blocks, so that even four ranks have three turns.
fn accumulating(accumulation: Accumulation) -> Training {
    let batch = (0..9).map(|index| MicroBatch::of(1 + index % 3).skipping(index as u32 * 3 % 8));
    let net = NetShape { tied: true, ..NetShape::default() };
    Training { net, accumulation, ..Training::on(batch) }
}

#[test]
fn gradients_accumulate_without_being_reduced_twice() {
    accumulating(Accumulation::EachInTurn).check_all();
}

#[test]
fn deferred_gradients_are_reduced_by_the_next_backward() {
    accumulating(Accumulation::Deferred).check_all();
}

#[test]
fn a_model_may_be_called_several_times_before_one_backward() {
    accumulating(Accumulation::OneBackward).check_all();
}

#[test]
fn several_calls_may_each_have_a_backward_later() {
    accumulating(Accumulation::ForwardsFirst).check_all();
}

#[test]
fn ranks_may_skip_different_layers() {
    let batch = [0b001, 0b010, 0b100, 0b111].map(|bits| MicroBatch::of(2).skipping(bits));
    Training::on(batch).check_all();
}

#[test]
fn zero_grad_clears_deferred_gradients() {
    everywhere(|rank| {
        let weight = Param::new(rank.device(), &[2, 1], Init::Constant(1.0));
        let model = one_linear(&weight);
        let wrapping = rank.wrap(&model)?;
        for (input, defer) in [(100.0, true), (1.0, false)] {
            weight.zero_grad();
            wrapping.iter().for_each(|wrapping| wrapping.defer_reduction(defer));
            rank.backward(&model.forward(&Tensor::full(rank.device(), input, &[1, 1])?)?.sum()?)?;
        }
        assert_eq!(weight.full_grad()?.unwrap().to_vec()?, [rank.shares() as f32; 2]);
        Ok(())
    });
}

fn sample(device: &Device, share: usize) -> Result<Tensor> {
    Tensor::randn(device, share as u64, &[2, 4])
}

fn gradients(models: &[&Layer<Routed>]) -> Result<Vec<f32>> {
    let params = models.iter().flat_map(|model| model.parameters());
    let each = params.map(|param| param.full_grad()?.map_or(Ok(Vec::new()), |grad| grad.to_vec()));
    Ok(each.collect::<Result<Vec<_>>>()?.concat())
}

/// Checks the gradients of two models, where `loss` gives that of one of two shares.
fn check_two_shares(
    layouts: &[Layout],
    loss: impl Fn(&Layer<Routed>, &Layer<Routed>, &Tensor, usize) -> Result<Tensor> + Sync,
) {
    let shares = [0, 1];
    let run = |layout: Layout| {
        layout.run(|rank| {
            let (a, b) = (Routed::new(rank.device(), 4), Routed::new(rank.device(), 4));
            rank.wrap(&a)?;
            rank.wrap(&b)?;
            for &share in rank.dealt(&shares).into_iter().flatten() {
                rank.backward(&loss(&a, &b, &sample(rank.device(), share)?, share)?)?;
            }
            gradients(&[&a, &b])
        })
    };
    let expected = run(Layout::REFERENCE).remove(0);
    for found in layouts.iter().flat_map(|&layout| run(layout)) {
        assert_close("gradients", &found, &expected, 1e-5);
    }
}

fn two_ranks() -> [Layout; 3] {
    let fsdp = |reshard| Layout::fsdp(2, Units::Linears, reshard);
    [Layout::ddp(2, 1), fsdp(true), fsdp(false)]
}

#[test]
fn two_wrapped_models_share_an_axis_while_ranks_skip_layers() {
    for route in [&[][..], &[3], &[0]] {
        check_two_shares(&two_ranks(), |a, b, x, share| {
            b.route.set(if share == 1 { route } else { &[0, 1, 2, 3] });
            b.forward(&a.forward(x)?)?.square()?.sum()
        });
        check_two_shares(&two_ranks(), |a, b, x, share| {
            b.route.set(if share == 1 { route } else { &[0, 1, 2, 3] });
            a.forward(x)?.mul(&b.forward(x)?)?.sum()
        });
    }
}

#[test]
fn a_model_may_take_its_own_output() {
    check_two_shares(&two_ranks(), |a, b, x, _| a.forward(&b.forward(&a.forward(x)?)?)?.sum());
}

#[test]
fn gradients_flow_through_a_frozen_model() {
    check_two_shares(&two_ranks(), |a, b, x, _| {
        b.set_trainable(false);
        b.forward(&a.forward(x)?)?.square()?.sum()
    });
}

#[test]
fn a_call_without_gradients_may_come_between_forward_and_backward() {
    check_two_shares(&two_ranks(), |a, _, x, _| {
        let output = a.forward(x)?;
        output.mul(&no_grad(|| a.forward(&output))?)?.sum()
    });
}

#[test]
fn without_resharding_units_may_be_used_in_any_order() {
    let layouts = [Layout::ddp(2, 1), Layout::fsdp(2, Units::Linears, false)];
    check_two_shares(&layouts, |a, _, x, share| {
        a.route.set(if share == 0 { &[3, 0, 3, 1] } else { &[2, 1, 0] });
        a.forward(x)?.square()?.sum()
    });
}

#[test]
fn ddp_parameters_may_be_used_outside_the_call() {
    check_two_shares(&[Layout::ddp(2, 1)], |a, _, x, _| {
        let before = a.layers[3].forward(x)?;
        a.layers[0].forward(&a.forward(&before)?)?.square()?.sum()
    });
}

#[test]
fn averaging_equal_shares_gives_the_gradient_of_the_mean() {
    let device = cpu();
    let model = Routed::new(&device, 2);
    let batch = Tensor::cat(&[0, 1, 2].map(|share| sample(&device, share).unwrap()), 0).unwrap();
    let step = |model: &Layer<Routed>, x: &Tensor| {
        model.forward(x)?.square()?.mean()?.backward()?;
        gradients(&[model])
    };
    let expected = step(&model, &batch).unwrap();
    on_mesh(&[("dp", 3)], |mesh| {
        for sharded in [false, true] {
            mesh.device().set_seed(0);
            let (model, axis) = (Routed::new(mesh.device(), 2), mesh.axis("dp")?);
            if sharded { Fsdp::new(axis).apply(&model) } else { Ddp::new(axis).apply(&model) }?;
            let found = step(&model, &sample(mesh.device(), mesh.rank())?)?;
            assert_close("gradients", &found, &expected, 1e-6);
        }
        Ok(())
    });
}
