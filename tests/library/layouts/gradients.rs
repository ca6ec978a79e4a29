//! Every layout gives the gradients of one rank, however the batch and the parameters divide.

use gradmesh::nn::{Init, Param};
use gradmesh::optim::AdamW;
use gradmesh::parallel::clip_grad_norm;
use gradmesh::{Result, Tensor};

use super::layout::{Rank, everywhere};
use super::net::{NetShape, one_linear};
use super::training::{MicroBatch, Training};
use crate::support::assert_close;

fn ones(rank: &Rank, shape: &[usize]) -> Param {
    Param::new(rank.device(), shape, Init::Constant(1.0))
}

fn column(rank: &Rank, values: &[f32]) -> Result<Tensor> {
    Tensor::from_slice(rank.device(), values, &[values.len(), 1])
}

#[test]
fn one_token_at_4_and_three_at_2_give_2_5() {
    let (one, three) = (&[4.0][..], &[2.0; 3][..]);
    // On up to 4 ranks, the first batch spreads over ranks and the second over one rank's turns.
    let mut far_apart = [&[][..]; 13];
    (far_apart[0], far_apart[12]) = (one, three);
    for batch in [&[one, three][..], &far_apart] {
        everywhere(|rank| {
            let weight = ones(rank, &[1, 1]);
            let model = one_linear(&weight);
            rank.wrap(&model)?;
            let mut total = 0.0;
            for tokens in rank.dealt(batch) {
                let tokens = column(rank, tokens.copied().unwrap_or_default())?;
                let loss = model.forward(&tokens)?.sum()?.scale(0.25)?;
                total += loss.item()?;
                rank.backward(&loss)?;
            }
            assert_eq!(rank.sum_over_shares(total)?, 2.5);
            assert_eq!(weight.full_grad()?.unwrap().item()?, 2.5);
            Ok(())
        });
    }
}

#[test]
fn uneven_and_empty_shards_train_as_one_rank() {
    for adam in [false, true] {
        let outcome =
            Training { adam, ..Training::on([3, 1, 4, 2].map(MicroBatch::of)) }.check_all();
        for (name, elements) in [("0.weight", 15), ("1.up.bias", 1), ("1.gain", 1)] {
            let [first, last] =
                ["first", "last"].map(|when| outcome.get(&format!("{when} {name}")).unwrap());
            assert_eq!(last.len(), elements);
            assert_ne!(first, last);
        }
    }
}

#[test]
fn a_share_may_be_empty_or_all_masked() {
    let masked = MicroBatch { masked: true, ..MicroBatch::of(3) };
    Training::on([MicroBatch::of(0), MicroBatch::of(5), masked]).check_all();
    let outcome = Training::on([masked, MicroBatch::of(0)]).check_all();
    assert_eq!(outcome.get("norm 0").unwrap(), [0.0]);
}

#[test]
fn a_tied_embedding_is_one_parameter_with_both_gradients() {
    let net = NetShape { tied: true, ..NetShape::default() };
    let outcome = Training { net, ..Training::on([2, 1].map(MicroBatch::of)) }.check_all();
    assert_eq!(outcome.get("last 4.weight"), None);
    // Three tokens look up at most three rows, so the others' gradients are the output layer's.
    assert!(outcome.get("gradient 0 0.weight").unwrap().iter().all(|&value| value != 0.0));
}

#[test]
fn a_sharded_3_0_and_a_replicated_4_have_norm_5() {
    everywhere(|rank| {
        let (sharded, replicated) = (ones(rank, &[2, 1]), ones(rank, &[1]));
        let model = one_linear(&sharded);
        rank.wrap(&model)?;
        let output = model.forward(&column(rank, if rank.share() == 0 { &[1.0] } else { &[] })?)?;
        rank.backward(&output.narrow(1, 0, 1)?.scale(3.0)?.sum()?)?;
        replicated.value()?.scale(4.0)?.backward()?;

        let params = [sharded.clone(), replicated.clone(), sharded.clone()];
        assert_eq!(clip_grad_norm(&params, f32::INFINITY)?, 5.0);
        assert_eq!(clip_grad_norm(&params, 1.0)?, 5.0);
        assert_close("sharded", &sharded.full_grad()?.unwrap().to_vec()?, &[0.6, 0.0], 1e-6);
        assert_close("replicated", &replicated.full_grad()?.unwrap().to_vec()?, &[0.8], 1e-6);
        Ok(())
    });
}

#[test]
fn clipped_training_equals_one_rank() {
    let outcome = Training { clip: 0.1, ..Training::on([3, 2].map(MicroBatch::of)) }.check_all();
    assert!(outcome.get("norm 2").unwrap()[0] > 0.1);
}

#[test]
fn parameters_that_one_rank_uses_move_and_unused_or_frozen_ones_do_not() {
    let batch = [0b110, 0b010, 0b110, 0b110].map(|bits| MicroBatch::of(2).skipping(bits));
    let outcome = Training { frozen: vec!["0.", "1.up.weight"], ..Training::on(batch) }.check_all();
    let moved =
        |name| outcome.get(&format!("first {name}")) != outcome.get(&format!("last {name}"));
    assert!(["3.up.weight", "3.gain", "1.up.bias"].into_iter().all(moved));
    assert!(!["2.up.weight", "2.gain", "0.weight", "1.up.weight"].into_iter().any(moved));
}

#[test]
fn a_gradient_that_is_not_finite_on_one_rank_makes_all_skip_the_step() {
    for poison in [f32::NAN, f32::INFINITY] {
        everywhere(|rank| {
            let weight = ones(rank, &[5, 1]);
            let model = one_linear(&weight);
            rank.wrap(&model)?;
            let mut optimizer = AdamW::new(model.parameters(), 0.5).weight_decay(0.0);
            let mut step = |factor: f32| {
                // Only the first row's gradient is touched, and one shard holds that.
                let output = model.forward(&column(rank, &[1.0])?)?;
                let factors = [factor, 1.0, 1.0, 1.0, 1.0];
                let factors = Tensor::from_slice(rank.device(), &factors, &[5])?;
                rank.backward(&output.mul(&factors)?.sum()?)?;
                let norm = clip_grad_norm(&model.parameters(), f32::INFINITY)?;
                optimizer.step()?;
                optimizer.zero_grad();
                Result::Ok((norm.is_finite(), weight.full_value()?.to_vec()?))
            };
            let last = rank.share() + 1 == rank.shares();
            assert_eq!(step(if last { poison } else { 1.0 })?, (false, vec![1.0; 5]));
            let (finite, values) = step(1.0)?;
            assert!(finite);
            assert_close("Adam's first step", &values, &[0.5; 5], 1e-6);
            Ok(())
        });
    }
}
