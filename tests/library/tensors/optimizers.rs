//! Optimizers.

use gradmesh::nn::Param;
use gradmesh::optim::{Adam, AdamW, ParamGroup, Sgd};
use gradmesh::{Result, Tensor};

use super::cases::values;
use super::{device, from_pytorch, param, value};
use crate::support::{assert_close, assert_fails};

/// Trains three parameters, in three groups, and compares each step with PyTorch's.
macro_rules! follows_pytorch {
    ($($name:ident: $kind:ident $(.$setting:ident($($value:expr),*))*;)+) => {$(
        #[test]
        fn $name() -> Result<()> {
            let params = three_params()?;
            let mut optimizer = $kind::new([params[0].clone()], 0.1)$(.$setting($($value),*))*
                .group(ParamGroup::new([params[1].clone()]).learning_rate(0.02))
                .group(ParamGroup::new([params[2].clone()]).weight_decay(0.3));
            compare_steps(stringify!($name), &params, |factor| {
                optimizer.set_rate_factor(factor);
                optimizer.step().map(|()| optimizer.zero_grad())
            })
        }
    )+};
}

follows_pytorch! {
    sgd: Sgd;
    sgd_momentum: Sgd.momentum(0.9);
    sgd_nesterov: Sgd.momentum(0.9).nesterov().weight_decay(0.1);
    sgd_decay: Sgd.weight_decay(0.1);
    adam: Adam;
    adam_tuned: Adam.betas(0.8, 0.9).eps(0.01).weight_decay(0.1);
    adamw: AdamW;
    adamw_tuned: AdamW.betas(0.8, 0.9).eps(0.01).weight_decay(0.1);
}

fn three_params() -> Result<Vec<Param>> {
    let device = device();
    (0..3).map(|salt| Param::from_tensor(&values(&device, &[3], salt)?)).collect()
}

/// The last parameter has no gradient in the second step, so its count of steps falls behind.
fn compare_steps(
    name: &str,
    params: &[Param],
    mut update: impl FnMut(f64) -> Result<()>,
) -> Result<()> {
    let (shape, history) = from_pytorch(name);
    assert_eq!(shape, [5, 9]);
    for (step, expected) in history.chunks(9).enumerate() {
        let used = params.iter().take(if step == 1 { 2 } else { 3 }).map(Param::value);
        let waves = Tensor::stack(&used.collect::<Result<Vec<_>>>()?, 0)?.sin()?;
        waves.mul(&values(waves.device(), &[3], step)?)?.sum()?.backward()?;
        update(1.0 - step as f64 / 8.0)?;
        let found: Vec<f32> = params.iter().flat_map(value).collect();
        assert_close(&format!("step {step}"), &found, expected, 1e-6);
    }
    Ok(())
}

#[test]
fn frozen_and_unused_parameters_neither_move_nor_decay() -> Result<()> {
    let device = device();
    let params = [(); 5].map(|()| param(&device, &[1.0]));
    let [used, _unused, frozen, frozen_after_forward, frozen_after_backward] = &params;
    let mut optimizer = AdamW::new(params.clone(), 0.1).weight_decay(0.5);
    frozen.set_trainable(false);
    let factors = [frozen, frozen_after_forward, frozen_after_backward];
    let loss = factors.iter().try_fold(used.value()?, |x, factor| x.mul(&factor.value()?))?;
    frozen_after_forward.set_trainable(false);
    loss.backward()?;
    frozen_after_backward.set_trainable(false);
    optimizer.step()?;
    assert_close("the used one", &value(used), &[0.85], 1e-6);
    assert_eq!(params[1..].iter().flat_map(value).collect::<Vec<_>>(), [1.0; 4]);
    Ok(())
}

#[test]
fn a_step_changes_no_tensor_that_was_read_before_it() -> Result<()> {
    let x = param(&device(), &[1.0, 2.0]);
    let read = x.value()?;
    // The gradient is then the value's own memory.
    read.backward_with(&read)?;
    Sgd::new([x.clone()], 0.5).step()?;
    assert_eq!([read.to_vec()?, value(&x)], [[1.0, 2.0], [0.5, 1.0]]);
    Ok(())
}

#[test]
fn one_optimizer_updates_empty_parameters_and_those_of_several_devices() -> Result<()> {
    let params = [param(&device(), &[1.0]), param(&device(), &[]), param(&device(), &[2.0])];
    params.iter().try_for_each(|x| x.value()?.sum()?.backward())?;
    Adam::new(params.clone(), 0.5).step()?;
    assert_close(
        "the values",
        &params.iter().flat_map(value).collect::<Vec<_>>(),
        &[0.5, 1.5],
        1e-6,
    );
    Ok(())
}

#[test]
fn wrong_settings_are_errors_and_move_nothing() -> Result<()> {
    let x = param(&device(), &[1.0]);
    x.value()?.backward()?;
    let (sgd, adam) = (|rate| Sgd::new([x.clone()], rate), || Adam::new([x.clone()], 0.1));
    assert_fails(sgd(-0.1).step(), &["learning rate", "-0.1"]);
    assert_fails(sgd(f64::NAN).step(), &["learning rate", "NaN"]);
    assert_fails(sgd(0.1).momentum(-1.0).step(), &["momentum", "-1"]);
    assert_fails(sgd(0.1).nesterov().step(), &["Nesterov", "momentum"]);
    assert_fails(sgd(0.1).group(ParamGroup::new([x.clone()])).step(), &["two groups"]);
    assert_fails(adam().weight_decay(-1.0).step(), &["weight decay"]);
    assert_fails(adam().betas(0.9, 1.0).step(), &["beta2"]);
    assert_fails(adam().eps(-1.0).step(), &["eps"]);
    assert_fails(Sgd::new([], 0.1).step(), &["no parameters"]);
    assert_eq!(value(&x), [1.0]);
    Ok(())
}
