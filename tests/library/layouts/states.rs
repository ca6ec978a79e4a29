//! State dicts, and the scope of full parameters.

use gradmesh::checkpoint::{
    State, load_model_state, load_optimizer_state, model_state, optimizer_state,
};
use gradmesh::nn::{Layer, Linear, Sequential};
use gradmesh::optim::{AdamW, ParamGroup, Sgd};
use gradmesh::parallel::{DeviceMesh, Fsdp, Style, parallelize, with_full_parameters};
use gradmesh::{Result, Tensor};

use crate::support::{assert_close, assert_fails, on_mesh};

struct Training {
    model: Layer<Sequential>,
    optimizer: AdamW,
    input: Tensor,
}

impl Training {
    /// Each has other weights. All ranks have the same input, so any layout takes the same steps.
    fn new(mesh: &DeviceMesh, spread: bool, rate: f64) -> Result<Self> {
        let (first, second) = (Linear::new(mesh.device(), 3, 5), Linear::new(mesh.device(), 5, 2));
        let model = Sequential::new([first.clone(), second.clone()]);
        if spread {
            parallelize(&model, mesh.axis("tp")?, [("", Style::pairwise())])?;
            Fsdp::new(mesh.axis("dp")?).apply(&model)?;
        }
        let optimizer = AdamW::new([], rate).group(ParamGroup::new(first.parameters()));
        let optimizer =
            optimizer.group(ParamGroup::new([second.weight.clone()]).learning_rate(2.0 * rate));
        Ok(Self { model, optimizer, input: Tensor::randn(mesh.device(), 0, &[4, 3])? })
    }

    fn step(&mut self) -> Result<Vec<f32>> {
        self.model.forward(&self.input)?.square()?.sum()?.backward()?;
        self.optimizer.step()?;
        self.optimizer.zero_grad();
        self.model.forward(&self.input)?.to_vec()
    }

    fn states(&self) -> Result<[State; 2]> {
        Ok([model_state(&self.model)?, optimizer_state(&self.model, &self.optimizer)?])
    }
}

fn on_a_grid(body: impl Fn(&DeviceMesh) -> Result<()> + Sync) {
    on_mesh(&[("dp", 2), ("tp", 2)], body);
}

#[test]
fn a_full_or_sharded_state_goes_on_alike_under_any_layout() {
    on_a_grid(|mesh| {
        let mut original = Training::new(mesh, true, 0.05)?;
        original.step()?;
        let sharded = original.states()?;
        // The states are taken before this step, which must not change them.
        let expected = original.step()?;
        let full = [sharded[0].full()?, sharded[1].full()?];
        for (states, spread) in
            [(&sharded, true), (&sharded, false), (&full, true), (&full, false), (&sharded, true)]
        {
            let mut copy = Training::new(mesh, spread, 1.0)?;
            load_model_state(&copy.model, &states[0])?;
            load_optimizer_state(&copy.model, &mut copy.optimizer, &states[1])?;
            assert_close("outputs", &copy.step()?, &expected, if spread { 0.0 } else { 1e-6 });
        }
        let printed = sharded[1].to_string();
        assert!(
            printed.contains(
                "state:\n  0.bias:\n    exp_avg: DTensor(f32, [5], tp: Shard(0), dp: Shard(0))"
            ),
            "{printed}"
        );
        Ok(())
    });
}

#[test]
fn a_state_that_does_not_fit_is_named_and_changes_nothing() {
    on_a_grid(|mesh| {
        let mut training = Training::new(mesh, true, 0.05)?;
        let (expected, [weights, history]) = (training.step()?, training.states()?);
        let other = model_state(&Training::new(mesh, false, 0.0)?.model)?.as_map()?.clone();
        let wrong = Tensor::zeros(mesh.device(), &[7])?;
        for (name, words) in
            [("1.bias", "has shape [7], not [2]"), ("2.bias", "model has no `2.bias`")]
        {
            let entries =
                other.clone().into_iter().chain([(name.to_owned(), wrong.clone().into())]);
            assert_fails(load_model_state(&training.model, &State::map(entries)), &[words]);
        }
        assert_fails(load_model_state(&training.model, &history), &["lacks `0.weight`"]);
        assert_eq!(training.model.forward(&training.input)?.to_vec()?, expected);

        let params = training.model.parameters();
        let mut sgd = Sgd::new([], 0.1).group(ParamGroup::new(params[..2].to_vec()));
        assert_fails(
            load_optimizer_state(&training.model, &mut sgd, &history),
            &["3 parameter groups, not 2"],
        );
        let mut sgd = sgd.group(ParamGroup::new([params[2].clone()]));
        assert_fails(load_optimizer_state(&training.model, &mut sgd, &history), &["exp_avg"]);
        assert_fails(load_optimizer_state(&training.model, &mut sgd, &weights), &["param_groups"]);
        Ok(())
    });
}

#[test]
fn what_a_scope_replaces_is_sharded_again() {
    on_a_grid(|mesh| {
        let model = Training::new(mesh, true, 0.0)?.model;
        let (weight, before) = (model.parameters().remove(0), model.parameters()[0].full_value()?);
        let shape = weight.local_value()?.shape().to_vec();
        with_full_parameters(&model, |all| {
            Ok(all.insert("0.weight".into(), all["0.weight"].neg()?))
        })?;
        assert_eq!(weight.local_value()?.shape(), shape);
        assert_eq!(weight.full_value()?.to_vec()?, before.neg()?.to_vec()?);
        assert_fails(
            with_full_parameters(&model, |all| Ok(all.insert("0.bias".into(), before))),
            &["`0.bias`"],
        );
        Ok(())
    });
}
