//! Gemma 4's second embedding of each token, of which each layer mixes in a part of its own.

use std::f32::consts::FRAC_1_SQRT_2;

use super::PerLayerInputSpec;
use super::builder::Builder;
use super::norm::Norm;
use crate::accel::Unary;
use crate::nn::{Context, Embedding, Layer, Linear, Parts};
use crate::{Result, Tensor};

pub(super) const EMBEDDING: &str = "embed_tokens_per_layer";
/// The decoder's other layers, and each block's, which all treat each position alone.
pub(super) const DECODER_LAYERS: [&str; 2] =
    ["per_layer_model_projection", "per_layer_projection_norm"];
pub(super) const BLOCK_LAYERS: [&str; 3] =
    ["per_layer_input_gate", "per_layer_projection", "post_per_layer_input_norm"];

/// The context's name for the input of the block that is so many blocks `ahead`.
fn input_name(ahead: usize) -> String {
    format!("decoder.per_layer_input.{ahead}")
}

/// Makes the inputs of all layers.
pub(super) struct PerLayerEmbedding {
    embedding: Layer<Embedding>,
    projection: Layer<Linear>,
    norm: Norm,
    /// The number of layers, and the width of each one's input.
    shape: [usize; 2],
}

impl PerLayerEmbedding {
    pub fn new(builder: Builder, spec: PerLayerInputSpec) -> Self {
        let layers = builder.spec.layers.len();
        let table = builder.random(&[spec.vocab_size, layers * spec.width]);
        Self {
            embedding: Embedding::from_param(table, builder.spec.padding_id),
            projection: builder.input_projection(layers * spec.width, false),
            norm: builder.norm(spec.width),
            shape: [layers, spec.width],
        }
    }

    /// Each layer's input, `[batch, positions, width]`, from the `ids` and their `embeddings`.
    pub fn inputs(&self, ids: &Tensor, embeddings: &Tensor) -> Result<Vec<Tensor>> {
        let [layers, width] = self.shape;
        let own = self.embedding.forward(ids)?.scale((width as f32).sqrt())?;
        let (leading, hidden_size) = (&embeddings.shape()[..2], embeddings.shape()[2]);
        let projected = self.projection.forward(embeddings)?;
        let projected = projected.scale((hidden_size as f32).sqrt().recip())?;
        let projected = self.norm.forward(&projected.reshape(&[leading, &self.shape].concat())?)?;
        let mixed = own.add(&projected.flatten(2)?)?.scale(FRAC_1_SQRT_2)?;
        mixed.split_last(&vec![width; layers])
    }

    pub fn add_to(&self, parts: &mut Parts) {
        parts.add(EMBEDDING, &self.embedding);
        parts.add(DECODER_LAYERS[0], &self.projection);
        parts.add(DECODER_LAYERS[1], &self.norm);
    }
}

/// The `context` of the block whose input is the first of `inputs`. It has the later blocks' too,
/// since a pipeline passes on only what is in the context.
pub(super) fn with_per_layer_inputs(mut context: Context, inputs: &[Tensor]) -> Context {
    for (ahead, input) in inputs.iter().enumerate() {
        context = context.with_input(&input_name(ahead), input.clone());
    }
    context
}

/// A block's third branch: its input from the context, gated by the residual stream.
pub(super) struct PerLayerBranch {
    gate: Layer<Linear>,
    projection: Layer<Linear>,
    norm: Norm,
    activation: Unary,
}

impl PerLayerBranch {
    pub fn new(builder: Builder, spec: PerLayerInputSpec) -> Self {
        Self {
            gate: builder.input_projection(spec.width, false),
            projection: builder.output_projection(spec.width, false),
            norm: builder.norm(builder.spec.hidden_size),
            activation: spec.activation,
        }
    }

    /// The term that the branch adds to `x`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let context = Context::current();
        let gated = self.gate.forward(x)?.gated(self.activation, context.input(&input_name(0))?)?;
        self.norm.forward(&self.projection.forward(&gated)?)
    }

    pub fn add_to(&self, parts: &mut Parts) {
        parts.add(BLOCK_LAYERS[0], &self.gate);
        parts.add(BLOCK_LAYERS[1], &self.projection);
        parts.add(BLOCK_LAYERS[2], &self.norm);
    }
}
