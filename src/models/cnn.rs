//! A small classifier of grey images.

use crate::nn::{Conv2d, Convolution, Layer, Linear, Module};
use crate::parallel::{Layout, Style};
use crate::{Device, Result, Tensor, parts};

/// Takes images, `[batch, 1, SIDE, SIDE]`, and gives the logarithm of each class's probability.
pub(crate) struct Cnn {
    conv1: Layer<Conv2d>,
    conv2: Layer<Conv2d>,
    fc: Layer<Linear>,
}

impl Cnn {
    pub const SIDE: usize = 28;
    pub const CLASSES: usize = 10;
    pub const MODEL_TYPE: &str = "gradmesh-cnn";
    pub const BLOCKS: &str = "conv*";

    pub fn new(device: &Device) -> Result<Layer<Self>> {
        let halving = |from, to| Conv2d::new(device, from, to, 2, Convolution::new().stride(2));
        let (conv1, conv2) = (halving(1, 16)?, halving(16, 32)?);
        conv1.assume_pure();
        conv2.assume_pure();
        let fc = Linear::new(device, 32 * (Self::SIDE / 4).pow(2), Self::CLASSES);
        Ok(Layer::new(Self { conv1, conv2, fc }))
    }

    pub fn config_json() -> String {
        format!("{:#}\n", serde_json::json!({"model_type": Self::MODEL_TYPE}))
    }

    /// The last layer has nearly all the parameters.
    pub fn tp_plan() -> Vec<(String, Style)> {
        vec![("fc".into(), Style::row_wise().input(Layout::Replicate))]
    }
}

impl Module for Cnn {
    parts!(conv1, conv2, fc);

    fn forward(&self, images: &Tensor) -> Result<Tensor> {
        let features = self.conv2.forward(&self.conv1.forward(images)?.relu()?)?.relu()?;
        self.fc.forward(&features.flatten(1)?)?.log_softmax(-1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::accel::Cpu;
    use crate::graph::Graph;
    use crate::parallel::Recompute;

    #[test]
    fn recomputing_the_convolutions_takes_no_checksums() -> Result<()> {
        let operation_count = |recompute: Recompute| -> Result<usize> {
            let device = Device::new(Cpu::with_threads(1)?);
            let model = Cnn::new(&device)?;
            recompute.layer(Cnn::BLOCKS).apply(&model)?;
            let images = Tensor::randn(&device, 0, &[2, 1, Cnn::SIDE, Cnn::SIDE])?;
            let graph = Graph::of_step(&model, || model.forward(&images)?.sum()?.backward())?;
            Ok(graph.operations().len())
        };
        let pure = Recompute::new().assume_pure();
        assert_eq!(operation_count(Recompute::new())?, operation_count(pure)?);
        Ok(())
    }
}
