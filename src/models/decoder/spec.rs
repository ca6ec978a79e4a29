//! The description of a decoder, which a family makes from its config.

use super::Rope;
use crate::models::hf::TensorNaming;
use crate::{Result, Tensor};

pub(in crate::models) type Activation = fn(&Tensor) -> Result<Tensor>;

/// Everything in which one family's decoder differs from another's. The family checks the sizes.
pub(in crate::models) struct DecoderSpec {
    /// The model's type, for messages.
    pub model_name: &'static str,
    pub names: &'static LayerNames,
    pub naming: TensorNaming,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub layer_count: usize,
    /// The embedding's row that gets no gradient.
    pub padding_id: Option<u32>,
    /// Whether the output layer shares the embedding's weight.
    pub tie_embeddings: bool,
    pub positions: Positions,
    pub norm: NormKind,
    pub norm_eps: f32,
    pub attention: AttentionSpec,
    pub mlp: MlpSpec,
    /// The standard deviation of random weights.
    pub init_std: f32,
    /// The same for the projections that add to the residual stream.
    pub residual_init_std: f32,
    /// The probability of dropout on the embeddings. `None` leaves the layer out.
    pub embedding_dropout: Option<f32>,
    /// The same on what attention and the MLP add to the residual stream.
    pub residual_dropout: Option<f32>,
}

/// The layer names that differ between families, each within its parent.
pub(in crate::models) struct LayerNames {
    /// The decoder, beside `lm_head`.
    pub decoder: &'static str,
    pub token_embedding: &'static str,
    pub blocks: &'static str,
    pub final_norm: &'static str,
    pub attention_norm: &'static str,
    pub attention: &'static str,
    pub attention_output: &'static str,
    pub mlp_norm: &'static str,
    pub mlp_up: &'static str,
    pub mlp_down: &'static str,
    /// A pattern that matches `attention_norm` and `mlp_norm`.
    pub block_norms: &'static str,
}

/// How a token's position reaches the model.
pub(in crate::models) enum Positions {
    /// Attention rotates the queries and keys.
    Rotary { rope: Rope, max_positions: usize },
    /// A table with one row for each position, named `wpe`, is added to the token embeddings.
    Learned { max_positions: usize },
}

#[derive(Clone, Copy)]
pub(in crate::models) enum NormKind {
    RmsNorm,
    LayerNorm,
}

pub(in crate::models) struct AttentionSpec {
    pub query_heads: usize,
    pub key_value_heads: usize,
    pub head_dim: usize,
    /// Whether the query, key and value projections have biases.
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// Whether each head of the queries and keys is normalised.
    pub qk_norm: bool,
    pub window: Option<SlidingWindow>,
    /// The probability of dropping an attention weight.
    pub dropout: f32,
}

/// Which layers attend only to recent keys.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::models) struct SlidingWindow {
    /// The number of keys that a query sees, its own included.
    pub size: usize,
    /// Layers from this one on have the window, unless `by_layer` covers them.
    pub first_layer: usize,
    /// Whether each layer has the window, if the config lists that.
    pub by_layer: Vec<bool>,
}

impl SlidingWindow {
    pub(super) fn size_in_layer(&self, layer: usize) -> Option<usize> {
        let slides = self.by_layer.get(layer).copied().unwrap_or(layer >= self.first_layer);
        slides.then_some(self.size)
    }
}

pub(in crate::models) struct MlpSpec {
    pub kind: MlpKind,
    pub intermediate_size: usize,
    pub bias: bool,
}

#[derive(Clone, Copy)]
pub(in crate::models) enum MlpKind {
    /// `down(silu(gate(x)) * up(x))`
    SwiGlu,
    /// `down(activation(up(x)))`
    Plain(Activation),
}
