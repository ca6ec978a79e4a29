//! Saving and loading.

mod foreign;
mod resharding;
mod training;
mod trees;

use gradmesh::{Device, Result, Tensor};

/// 0, 1, 2, … from `first` on.
fn counting(device: &Device, shape: &[usize], first: usize) -> Result<Tensor> {
    let values: Vec<f32> =
        (first..).take(shape.iter().product()).map(|value| value as f32).collect();
    Tensor::from_slice(device, &values, shape)
}
