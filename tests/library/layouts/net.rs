//! Small models for the layouts to wrap.

use std::cell::Cell;

use gradmesh::nn::{Embedding, Init, Layer, Linear, Module, Param, RmsNorm, Sequential};
use gradmesh::{Device, Result, Tensor, parts};

/// A residual block with inner layers, a vector and a scalar of its own, and a switch to skip it.
pub struct Block {
    shift: Param,
    norm: Layer<RmsNorm>,
    up: Layer<Linear>,
    down: Layer<Linear>,
    gain: Param,
    skipped: Cell<bool>,
}

impl Module for Block {
    parts!(shift, norm, up, down, gain);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        if self.skipped.get() {
            return Ok(x.clone());
        }
        let normed = self.norm.forward(&x.mul(&self.shift.value()?.affine(1.0, 1.0)?)?)?;
        let change = self.down.forward(&self.up.forward(&normed)?.tanh()?)?;
        x.add(&change.mul(&self.gain.value()?)?.add(&self.shift.value()?)?)
    }
}

#[derive(Clone, Debug)]
pub struct NetShape {
    pub vocabulary: usize,
    pub width: usize,
    /// Each block's inner width.
    pub hidden: Vec<usize>,
    pub tied: bool,
}

impl Default for NetShape {
    /// It has parameters of shapes `[5, 3]` and `[1]`, and two blocks that are alike.
    fn default() -> Self {
        Self { vocabulary: 5, width: 3, hidden: vec![1, 4, 4], tied: false }
    }
}

/// An embedding named `0`, blocks named from `1` on, and an output layer.
pub struct Net {
    pub model: Layer<Sequential>,
    blocks: Vec<Layer<Block>>,
}

impl Net {
    pub fn new(device: &Device, shape: &NetShape) -> Self {
        let NetShape { vocabulary, width, .. } = *shape;
        let embedding = Embedding::new(device, vocabulary, width);
        let block = |&hidden: &usize| {
            Layer::new(Block {
                shift: Param::new(device, &[width], Init::Uniform(0.2)),
                norm: RmsNorm::new(device, width, 0.1),
                up: Linear::new(device, width, hidden),
                down: Linear::without_bias(device, hidden, width),
                gain: Param::new(device, &[], Init::Constant(0.7)),
                skipped: Cell::new(false),
            })
        };
        let blocks: Vec<_> = shape.hidden.iter().map(block).collect();
        let head = match shape.tied {
            true => Linear::from_params(embedding.weight.clone(), None),
            false => Linear::new(device, width, vocabulary),
        };
        let layers = [embedding.erased()].into_iter().chain(blocks.iter().map(Layer::erased));
        Self { model: Sequential::new(layers.chain([head.erased()])), blocks }
    }

    /// Skips the blocks whose bits are set, the first block's being the lowest.
    pub fn skip(&self, bits: u32) {
        for (index, block) in self.blocks.iter().enumerate() {
            block.skipped.set(bits >> index & 1 == 1);
        }
    }
}

/// A model of one `Linear` with `weight`, deep enough for any choice of units.
pub fn one_linear(weight: &Param) -> Layer<Sequential> {
    Sequential::new([Sequential::new([Linear::from_params(weight.clone(), None)])])
}

/// Calls its layers in any order, whatever the order in which it lists them.
pub struct Routed {
    pub layers: Vec<Layer<Linear>>,
    pub route: Cell<&'static [usize]>,
}

impl Routed {
    /// `count` layers of width 4, used in order.
    pub fn new(device: &Device, count: usize) -> Layer<Self> {
        let layers = (0..count).map(|_| Linear::new(device, 4, 4)).collect();
        Layer::new(Self { layers, route: Cell::new(&[0, 1, 2, 3, 4, 5][..count]) })
    }
}

impl Module for Routed {
    parts!(layers);

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.route.get().iter().try_fold(x.clone(), |x, &next| self.layers[next].forward(&x))
    }
}
