//! Optimizers that are written outside the library, as an `UpdateRule`.

use gradmesh::checkpoint::{self, load_optimizer_state, optimizer_state};
use gradmesh::nn::{Activation, Init, Layer, Linear, Param, Sequential};
use gradmesh::optim::{Optimizer, ParamGroup, ParamUpdate, Rule, Sgd, UpdateRule};
use gradmesh::parallel::{DeviceMesh, Fsdp, Style, clip_grad_norm, parallelize};
use gradmesh::{Device, Result, Tensor};

use crate::support::{assert_close, assert_fails, cpu, on_mesh};

/// The arithmetic of [`Sgd`] with a momentum of 0.9, under the same name for its state.
struct Momentum;

impl UpdateRule for Momentum {
    fn state_names(&self, _: &Param) -> Vec<String> {
        vec!["momentum_buffer".into()]
    }

    fn update(&self, update: &mut ParamUpdate) -> Result<Tensor> {
        let gradient = update.gradient.add(&update.value.scale(update.weight_decay)?)?;
        update.state[0] = update.state[0].scale(0.9)?.add(&gradient)?;
        update.value.sub(&update.state[0].scale(update.learning_rate)?)
    }
}

/// Moves a matrix along its momentum, orthogonalised by Newton–Schulz steps. Anything else has no
/// state, and moves along its gradient by less at each step.
struct Orthogonal;

impl UpdateRule for Orthogonal {
    fn state_names(&self, param: &Param) -> Vec<String> {
        if param.shape().len() == 2 { vec!["momentum".into()] } else { Vec::new() }
    }

    fn update(&self, update: &mut ParamUpdate) -> Result<Tensor> {
        if update.param.shape().len() != 2 {
            let rate = update.learning_rate / update.step as f32;
            return update.value.sub(&update.gradient.scale(rate)?);
        }
        update.state[0] = update.state[0].scale(0.9)?.add(&update.gradient)?;
        let whole = update.gather(&update.state[0])?;
        let mut x = whole.div(&whole.square()?.sum()?.sqrt()?)?;
        for _ in 0..3 {
            let cubed = x.matmul(&x.transpose(0, 1)?)?.matmul(&x)?;
            x = x.scale(1.5)?.sub(&cubed.scale(0.5)?)?;
        }
        update.value.sub(&update.shard(&x)?.scale(update.learning_rate)?)
    }
}

/// Its last weight has two rows, so a third rank's shard of it is empty.
fn mlp(device: &Device) -> Layer<Sequential> {
    let (up, down) = (Linear::new(device, 4, 5).erased(), Linear::new(device, 5, 2).erased());
    Sequential::new([up, Activation::new("tanh", Tensor::tanh).erased(), down])
}

/// Takes `steps` with clipping and a falling rate, and gives every parameter's whole value. All
/// ranks have the same batch, so their mean gradient is one rank's.
fn train(
    model: &Layer<Sequential>,
    optimizer: &mut Optimizer<impl Rule>,
    steps: std::ops::Range<u64>,
) -> Result<Vec<f32>> {
    let params = optimizer.parameters();
    for step in steps {
        let x = Tensor::randn(params[0].device(), step, &[6, 4])?;
        model.forward(&x)?.affine(1.0, 2.0)?.square()?.sum()?.backward()?;
        assert!(clip_grad_norm(&params, 0.5)? > 1.0);
        optimizer.set_rate_factor(1.0 - step as f64 / 8.0);
        optimizer.step()?;
        optimizer.zero_grad();
    }
    let values = model.parameters().into_iter().map(|param| param.full_value()?.to_vec());
    Ok(values.collect::<Result<Vec<_>>>()?.concat())
}

/// An optimizer from `make`, with the biases in a second group that has other settings.
fn in_two_groups<R: Rule>(
    model: &Layer<Sequential>,
    make: impl FnOnce(Vec<Param>) -> Optimizer<R>,
) -> Optimizer<R> {
    let (weights, biases) =
        model.parameters().into_iter().partition::<Vec<_>, _>(|param| param.shape().len() == 2);
    let biases = ParamGroup::new(biases).learning_rate(0.3).weight_decay(0.0);
    make(weights).weight_decay(0.2).group(biases)
}

#[test]
fn a_users_momentum_follows_sgd_and_goes_on_from_its_state() -> Result<()> {
    let (model, twin) = (mlp(&cpu()), mlp(&cpu()));
    let mut sgd = in_two_groups(&model, |params| Sgd::new(params, 0.1).momentum(0.9));
    let mut custom = in_two_groups(&twin, |params| Optimizer::with_rule(Momentum, params, 0.1));
    let expected = train(&model, &mut sgd, 0..3)?;
    assert_close("after 3 steps", &train(&twin, &mut custom, 0..3)?, &expected, 1e-5);

    let mut resumed = in_two_groups(&model, |params| Optimizer::with_rule(Momentum, params, 7.0));
    assert_eq!((custom.learning_rate(), resumed.learning_rate()), (0.1, 7.0));
    load_optimizer_state(&model, &mut resumed, &optimizer_state(&model, &sgd)?)?;
    assert_eq!(resumed.learning_rate(), 0.1);
    let expected = train(&twin, &mut custom, 3..5)?;
    assert_close("after 5 steps", &train(&model, &mut resumed, 3..5)?, &expected, 1e-5);
    Ok(())
}

fn sharded_mlp(mesh: &DeviceMesh) -> Result<Layer<Sequential>> {
    let model = mlp(mesh.device());
    parallelize(&model, mesh.axis("tp")?, [("0", Style::column_wise()), ("2", Style::row_wise())])?;
    Fsdp::new(mesh.axis("dp")?).apply(&model)?;
    Ok(model)
}

#[test]
fn a_rule_on_whole_matrices_gives_one_ranks_numbers_under_fsdp_and_tp() -> Result<()> {
    let model = mlp(&cpu());
    let expected =
        train(&model, &mut Optimizer::with_rule(Orthogonal, model.parameters(), 0.1), 0..4)?;
    for [dp, tp] in [[3, 1], [1, 2], [3, 2]] {
        let folder = tempfile::tempdir().unwrap();
        on_mesh(&[("dp", dp), ("tp", tp)], |mesh| {
            let model = sharded_mlp(mesh)?;
            let mut optimizer = Optimizer::with_rule(Orthogonal, model.parameters(), 0.1);
            train(&model, &mut optimizer, 0..2)?;
            checkpoint::save(folder.path(), &optimizer_state(&model, &optimizer)?, mesh)?;

            let mut resumed = Optimizer::with_rule(Orthogonal, model.parameters(), 0.1);
            load_optimizer_state(&model, &mut resumed, &checkpoint::open(folder.path(), mesh)?)?;
            let found = train(&model, &mut resumed, 2..4)?;
            assert_close(&format!("dp {dp}, tp {tp}"), &found, &expected, 1e-5);
            Ok(())
        });
    }
    Ok(())
}

type Update = fn(&mut ParamUpdate) -> Result<Tensor>;

struct Faulty {
    names: &'static [&'static str],
    update: Update,
}

impl UpdateRule for Faulty {
    fn state_names(&self, _: &Param) -> Vec<String> {
        self.names.iter().map(|name| name.to_string()).collect()
    }

    fn update(&self, update: &mut ParamUpdate) -> Result<Tensor> {
        (self.update)(update)
    }
}

#[test]
fn a_rules_mistakes_are_errors_that_move_nothing() -> Result<()> {
    let x = Param::new(&cpu(), &[2], Init::Constant(1.0));
    x.value()?.sum()?.backward()?;
    let step = |names: &'static [&'static str], update: Update| {
        Optimizer::with_rule(Faulty { names, update }, [x.clone()], 0.1).step()
    };
    let shrink_state: Update = |update| {
        update.state[0] = update.gradient.sum()?;
        update.value.neg()
    };
    assert_fails(step(&["a"], shrink_state), &["new state", "[]", "[2]"]);
    assert_fails(step(&[], |update| update.value.sum()), &["new value", "[]", "[2]"]);
    assert_fails(step(&[], |_| Tensor::zeros(&cpu(), &[2])), &["new value", "device"]);
    assert_fails(step(&[], |update| update.gather(&update.value.sum()?)), &["`gather`", "[2]"]);
    assert_fails(step(&[], |update| update.shard(&update.value.sum()?)), &["`shard`", "[2]"]);
    assert_fails(step(&["step"], |update| update.value.neg()), &["state names"]);
    assert_fails(step(&["a", "a"], |update| update.value.neg()), &["state names"]);
    assert_eq!(x.full_value()?.to_vec()?, [1.0, 1.0]);
    Ok(())
}
