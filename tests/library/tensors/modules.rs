//! Parameters and layers.

use std::cell::Cell;

use gradmesh::nn::{
    Activation, Embedding, Init, Layer, LayerNorm, Linear, Module, Param, RmsNorm, Sequential,
};
use gradmesh::optim::Sgd;
use gradmesh::{Device, Result, Tensor, parts};

use super::{device, gradient, value};
use crate::support::assert_close;

struct Model {
    embed: Layer<Embedding>,
    first: Vec<Layer<RmsNorm>>,
    second: Vec<Layer<RmsNorm>>,
    body: Layer<Sequential>,
    head: Layer<Linear>,
    absent: Option<Param>,
    told_training: Cell<bool>,
}

impl Module for Model {
    parts!(embed, first, second, body, head, absent);

    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let mut norms = self.first.iter().chain(&self.second);
        let x = norms.try_fold(self.embed.forward(ids)?, |x, norm| norm.forward(&x))?;
        self.head.forward(&self.body.forward(&x)?)
    }

    fn set_training(&self, training: bool) {
        self.told_training.set(training);
    }
}

fn model(device: &Device, tied: bool) -> Result<Layer<Model>> {
    device.set_seed(1);
    let embed = Embedding::new(device, 5, 4);
    let norms = |count| (0..count).map(|_| RmsNorm::new(device, 4, 1e-6)).collect();
    let body = Sequential::new([
        Linear::new(device, 4, 4).erased(),
        Activation::new("gelu", Tensor::gelu).erased(),
        LayerNorm::new(device, 4, 1e-5).erased(),
    ]);
    let table = embed.weight.clone();
    let table = if tied { table } else { Param::from_tensor(&table.full_value()?)? };
    let (first, second, head) = (norms(2), norms(1), Linear::from_params(table, None));
    Ok(Layer::new(Model {
        embed,
        first,
        second,
        body,
        head,
        absent: None,
        told_training: true.into(),
    }))
}

fn loss(model: &Layer<Model>) -> Result<Tensor> {
    let ids = Tensor::from_ids(model.embed.weight.device(), &[0, 3, 1, 4], &[4])?;
    model.forward(&ids.narrow(0, 0, 3)?)?.cross_entropy(&ids.narrow(0, 1, 3)?)
}

#[test]
fn parameters_have_dotted_names_and_a_tied_one_comes_once() -> Result<()> {
    let model = model(&device(), true)?;
    let names: Vec<String> = model.named_parameters().into_iter().map(|(name, _)| name).collect();
    let expected = "embed.weight first.0.weight first.1.weight second.0.weight body.0.weight \
                    body.0.bias body.2.weight body.2.bias";
    assert_eq!(names.join(" "), expected);
    assert_eq!(model.parameter_count(), 20 + 3 * 4 + 20 + 8);
    Ok(())
}

#[test]
fn a_tied_parameter_gets_the_sum_of_its_gradients_and_one_update() -> Result<()> {
    let device = device();
    let (tied, untied) = (model(&device, true)?, model(&device, false)?);
    loss(&tied)?.backward()?;
    loss(&untied)?.backward()?;
    let terms = gradient(&untied.embed.weight).into_iter().zip(gradient(&untied.head.weight));
    let sum: Vec<f32> = terms.map(|(a, b)| a + b).collect();
    assert_close("the gradient", &gradient(&tied.embed.weight), &sum, 1e-6);

    Sgd::new([tied.embed.weight.clone(), tied.head.weight.clone()], 1.0).step()?;
    let moved: Vec<f32> = value(&untied.head.weight).iter().zip(sum).map(|(x, g)| x - g).collect();
    assert_close("the value", &value(&tied.head.weight), &moved, 1e-6);
    Ok(())
}

#[test]
fn a_model_learns_through_a_frozen_layer() -> Result<()> {
    let model = model(&device(), false)?;
    model.body.set_trainable(false);
    let body = || model.body.parameters().iter().map(value).collect::<Vec<_>>();
    let (before, table) = (body(), value(&model.embed.weight));
    let mut optimizer = Sgd::new(model.parameters(), 0.1).momentum(0.5);
    for _ in 0..300 {
        optimizer.zero_grad();
        loss(&model)?.backward()?;
        optimizer.step()?;
    }
    assert!(loss(&model)?.item()? < 0.05);
    assert_eq!(body(), before);
    assert_ne!(value(&model.embed.weight), table);
    Ok(())
}

#[test]
fn train_and_eval_reach_every_inner_layer() -> Result<()> {
    let model = model(&device(), true)?;
    let outer = Sequential::new([model.clone()]);
    let modes = || [outer.is_training(), model.first[1].is_training(), model.told_training.get()];
    assert_eq!(modes(), [true; 3]);
    outer.eval();
    assert_eq!(modes(), [false; 3]);
    model.train();
    assert_eq!(modes(), [false, true, true]);
    Ok(())
}

#[test]
fn a_model_prints_its_structure_with_repeats_folded() -> Result<()> {
    let expected = "\
Model(
  embed: Embedding([5, 4])
  first.0 to first.1: 2 x RmsNorm(4, eps=1e-6)
  second.0: RmsNorm(4, eps=1e-6)
  body: Sequential(
    0: Linear(in=4, out=4, bias=true)
    1: Activation(gelu)
    2: LayerNorm(4, eps=1e-5)
  )
  head: Linear(in=4, out=5, bias=false)
)";
    assert_eq!(model(&device(), true)?.to_string(), expected);
    Ok(())
}

#[test]
fn first_values_depend_on_the_seed_and_the_order_of_creation_alone() -> Result<()> {
    let (device, other) = (device(), device());
    let pair = |device: &Device, seed| {
        device.set_seed(seed);
        [(); 2].map(|()| Param::new(device, &[3, 5], Init::Normal(1.0)))
    };
    let ([a, b], [c, d], [e, _]) = (pair(&device, 7), pair(&other, 7), pair(&device, 8));
    assert_eq!([value(&b), value(&a)], [value(&d), value(&c)]);
    assert_ne!(value(&a), value(&b));
    assert_ne!(value(&a), value(&e));

    let drawn = |device, seed| Tensor::randn(device, seed, &[4])?.to_vec();
    assert_eq!(drawn(&device, 1)?, drawn(&other, 1)?);
    assert_ne!(drawn(&device, 1)?, drawn(&device, 2)?);
    Ok(())
}

#[test]
fn layers_start_with_pytorchs_distributions() {
    let device = device();
    let deviation = |x: &[f32]| (x.iter().map(|x| x * x).sum::<f32>() / x.len() as f32).sqrt();
    let weight = value(&Linear::new(&device, 400, 200).weight);
    assert!(weight.iter().all(|x| x.abs() <= 0.05));
    assert!((deviation(&weight) * 3f32.sqrt() / 0.05 - 1.0).abs() < 0.01);
    assert!((deviation(&value(&Embedding::new(&device, 2, 70_000).weight)) - 1.0).abs() < 0.01);
    let norm = LayerNorm::new(&device, 2, 1e-5);
    assert_eq!([value(&norm.weight), value(&norm.bias)], [[1.0; 2], [0.0; 2]]);
}
