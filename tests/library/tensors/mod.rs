//! Operations, autograd, modules and optimizers on one rank.

mod autograd;
mod batch_norm;
mod cases;
mod gradients;
mod images;
mod indexing;
mod layers;
mod misuse;
mod modules;
mod optimizers;
mod values;

use gradmesh::nn::Param;
use gradmesh::{Device, Tensor};
use safetensors::SafeTensors;

/// The device of every test here. Its free memory holds NaN, which shows any unwritten element.
fn device() -> Device {
    let device = crate::support::cpu();
    Tensor::full(&device, f32::NAN, &[1 << 16]).unwrap();
    device
}

fn vector(device: &Device, values: &[f32]) -> Tensor {
    Tensor::from_slice(device, values, &[values.len()]).unwrap()
}

fn param(device: &Device, values: &[f32]) -> Param {
    Param::from_tensor(&vector(device, values)).unwrap()
}

fn value(param: &Param) -> Vec<f32> {
    param.full_value().unwrap().to_vec().unwrap()
}

#[track_caller]
fn gradient(param: &Param) -> Vec<f32> {
    param.full_grad().unwrap().expect("it should have a gradient").to_vec().unwrap()
}

/// The shape and values of a result from `tests/reference/operations.py`.
fn from_pytorch(name: &str) -> (Vec<usize>, Vec<f32>) {
    let file = SafeTensors::deserialize(include_bytes!("../../reference/operations.safetensors"));
    let tensor = file.unwrap().tensor(name).unwrap();
    let values = tensor.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
    (tensor.shape().to_vec(), values.collect())
}
