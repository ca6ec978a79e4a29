//! The usual layers, initialised as PyTorch's are.

use std::cell::{Cell, OnceCell};

use super::residual::AddNorm;
use super::{Adapter, Context, Init, Layer, Module, Param, Parts, TokenAdapter, TokenRows};
use crate::accel::Norm;
use crate::error::ensure;
use crate::{Device, Result, Tensor, parts};

fn optional_value(param: Option<&Param>) -> Result<Option<Tensor>> {
    param.map(Param::value).transpose()
}

/// `x·weightᵀ + bias` over the last dimension.
pub struct Linear {
    /// `[outputs, inputs]`
    pub weight: Param,
    /// `[outputs]`
    pub bias: Option<Param>,
    adapter: OnceCell<Adapter>,
    pub(crate) token_adapter: TokenAdapter,
    training: Cell<bool>,
}

impl Linear {
    /// With a bias. Both are uniform within `1/√inputs`.
    pub fn new(device: &Device, inputs: usize, outputs: usize) -> Layer<Self> {
        let weight = Param::new(device, &[outputs, inputs], Self::init(inputs));
        Self::from_params(weight, Some(Param::new(device, &[outputs], Self::init(inputs))))
    }

    /// With no bias.
    pub fn without_bias(device: &Device, inputs: usize, outputs: usize) -> Layer<Self> {
        Self::from_params(Param::new(device, &[outputs, inputs], Self::init(inputs)), None)
    }

    /// With the given parameters. Passing a clone of another layer's ties the two.
    pub fn from_params(weight: Param, bias: Option<Param>) -> Layer<Self> {
        let (adapter, token_adapter) = (OnceCell::new(), TokenAdapter::default());
        Layer::new(Self { weight, bias, adapter, token_adapter, training: Cell::new(true) })
    }

    /// Sets the LoRA adapter, unless the layer has one already.
    pub(crate) fn adapt(&self, adapter: Adapter) {
        self.adapter.get_or_init(|| adapter);
    }

    pub(crate) fn adapter(&self) -> Option<&Adapter> {
        self.adapter.get()
    }

    fn init(inputs: usize) -> Init {
        Init::Uniform((inputs.max(1) as f32).sqrt().recip())
    }
}

impl Module for Linear {
    fn parts(&self, parts: &mut Parts) {
        parts.add("weight", &self.weight);
        parts.add("bias", &self.bias);
        if let Some(Adapter { down, up, .. }) = self.adapter() {
            Adapter::NAMES.iter().zip([down, up]).for_each(|(name, param)| parts.add(name, param));
        }
        parts.add(TokenRows::NAME, &self.token_adapter);
    }

    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let adapter = self.adapter().filter(|_| Context::uses_adapters());
        let update = adapter.map(|adapter| adapter.term(input, self.training.get()));
        let update = update.transpose()?;
        let (weight, bias) = (self.weight.weight()?, optional_value(self.bias.as_ref())?);
        let mut output = weight.linear(input, bias.as_ref())?;
        if let Some(rows) = self.token_adapter.read()? {
            output = rows.logit_changes(input, &weight)?.add_to(output)?;
        }
        match update {
            Some(update) => update.add_to(output),
            None => Ok(output),
        }
    }

    fn set_training(&self, training: bool) {
        self.training.set(training);
    }

    fn settings(&self) -> String {
        match self.weight.shape() {
            [outputs, inputs] => {
                format!("in={inputs}, out={outputs}, bias={}", self.bias.is_some())
            }
            shape => format!("weight={shape:?}"),
        }
    }
}

/// A table with one row for each id.
pub struct Embedding {
    /// `[entries, width]`
    pub weight: Param,
    padding_id: Option<u32>,
    pub(crate) token_adapter: TokenAdapter,
}

impl Embedding {
    /// With standard normal rows.
    pub fn new(device: &Device, entries: usize, width: usize) -> Layer<Self> {
        Self::from_param(Param::new(device, &[entries, width], Init::Normal(1.0)), None)
    }

    /// With the given table. Looking up `padding_id` gives its row no gradient.
    pub fn from_param(weight: Param, padding_id: Option<u32>) -> Layer<Self> {
        Layer::new(Self { weight, padding_id, token_adapter: TokenAdapter::default() })
    }
}

impl Module for Embedding {
    fn parts(&self, parts: &mut Parts) {
        parts.add("weight", &self.weight);
        parts.add(TokenRows::NAME, &self.token_adapter);
    }

    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        if let (Some(id), Some(&entries)) = (self.padding_id, self.weight.shape().first()) {
            let within = (id as usize) < entries;
            ensure!(within, "embed", "the padding id {id} is no row of {:?}", self.weight);
        }
        let dtype = self.weight.precision().read;
        let table = self.weight.table()?;
        match self.token_adapter.read()? {
            Some(rows) => rows.embed(&table, ids, self.padding_id, dtype),
            None => table.embed(ids, self.padding_id, dtype),
        }
    }

    fn settings(&self) -> String {
        format!("{:?}", self.weight.shape())
    }
}

/// [`Tensor::rms_norm`] with a weight that starts at 1.
pub struct RmsNorm {
    /// `[width]`
    pub weight: Param,
    eps: f32,
}

impl RmsNorm {
    /// For inputs whose last dimension is `width`.
    pub fn new(device: &Device, width: usize, eps: f32) -> Layer<Self> {
        Layer::new(Self { weight: Param::new(device, &[width], Init::Constant(1.0)), eps })
    }
}

impl Module for RmsNorm {
    parts!(weight);

    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        input.rms_norm(&self.weight.value()?, self.eps)
    }

    fn settings(&self) -> String {
        format!("{}, eps={:e}", self.weight.numel(), self.eps)
    }
}

impl AddNorm for RmsNorm {
    fn add_norm(&self, x: &Tensor, term: &Tensor) -> Result<[Tensor; 2]> {
        x.add_norm(term, Norm { centered: false, eps: self.eps }, &self.weight.value()?, None)
    }
}

/// [`Tensor::layer_norm`] with a weight that starts at 1 and a bias that starts at 0.
pub struct LayerNorm {
    /// `[width]`
    pub weight: Param,
    /// `[width]`
    pub bias: Param,
    eps: f32,
}

impl LayerNorm {
    /// For inputs whose last dimension is `width`.
    pub fn new(device: &Device, width: usize, eps: f32) -> Layer<Self> {
        let [weight, bias] = [1.0, 0.0].map(|x| Param::new(device, &[width], Init::Constant(x)));
        Layer::new(Self { weight, bias, eps })
    }
}

impl Module for LayerNorm {
    parts!(weight, bias);

    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        input.layer_norm(&self.weight.value()?, Some(&self.bias.value()?), self.eps)
    }

    fn settings(&self) -> String {
        format!("{}, eps={:e}", self.weight.numel(), self.eps)
    }
}

impl AddNorm for LayerNorm {
    fn add_norm(&self, x: &Tensor, term: &Tensor) -> Result<[Tensor; 2]> {
        let (weight, bias) = (self.weight.value()?, self.bias.value()?);
        x.add_norm(term, Norm { centered: true, eps: self.eps }, &weight, Some(&bias))
    }
}

/// [`Tensor::dropout`] in training mode, and nothing in evaluation mode.
pub struct Dropout {
    probability: f32,
    training: Cell<bool>,
}

impl Dropout {
    /// Drops each element with `probability`.
    pub fn new(probability: f32) -> Layer<Self> {
        Layer::new(Self { probability, training: Cell::new(true) })
    }
}

impl Module for Dropout {
    parts!();

    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        input.dropout(if self.training.get() { self.probability } else { 0.0 })
    }

    fn settings(&self) -> String {
        self.probability.to_string()
    }

    fn set_training(&self, training: bool) {
        self.training.set(training);
    }
}

type Function = dyn Fn(&Tensor) -> Result<Tensor>;

/// A function with no parameters, as a layer: `Activation::new("relu", Tensor::relu)`.
pub struct Activation {
    name: String,
    function: Box<Function>,
}

impl Activation {
    /// `name` is what the printed structure shows.
    pub fn new(name: &str, function: impl Fn(&Tensor) -> Result<Tensor> + 'static) -> Layer<Self> {
        Layer::new(Self { name: name.to_owned(), function: Box::new(function) })
    }
}

impl Module for Activation {
    parts!();

    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        (self.function)(input)
    }

    fn settings(&self) -> String {
        self.name.clone()
    }
}

/// Layers applied one after another, and named `0`, `1`, ….
pub struct Sequential {
    layers: Vec<Layer>,
}

impl Sequential {
    /// Layers of different types go in as [`Layer::erased`].
    pub fn new<M: Module + ?Sized>(layers: impl IntoIterator<Item = Layer<M>>) -> Layer<Self> {
        Layer::new(Self { layers: layers.into_iter().map(|layer| layer.erased()).collect() })
    }
}

impl Module for Sequential {
    fn parts(&self, parts: &mut Parts) {
        for (index, layer) in self.layers.iter().enumerate() {
            parts.add(&index.to_string(), layer);
        }
    }

    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        self.layers.iter().try_fold(input.clone(), |x, layer| layer.forward(&x))
    }
}
