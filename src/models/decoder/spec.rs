//! The description of a decoder, which a family makes from its config.

use super::Rope;
use crate::accel::{DeltaHeads, Unary};
use crate::models::hf::TensorNaming;
use crate::{Result, Tensor};

pub(in crate::models) type Activation = fn(&Tensor) -> Result<Tensor>;

/// Everything in which one family's decoder differs from another's. The family checks the sizes.
#[derive(Clone)]
pub(in crate::models) struct DecoderSpec {
    /// The model's type, for messages.
    pub model_name: &'static str,
    pub names: &'static LayerNames,
    pub naming: TensorNaming,
    pub vocab_size: usize,
    pub hidden_size: usize,
    /// The embedding's row that gets no gradient.
    pub padding_id: Option<u32>,
    /// Whether the output layer shares the embedding's weight.
    pub tie_embeddings: bool,
    /// The rows of a table of positions, named `wpe`, that is added to the token embeddings.
    pub learned_positions: Option<usize>,
    pub norm: NormKind,
    pub norm_eps: f32,
    pub layers: Vec<LayerSpec>,
    /// The standard deviation of random weights.
    pub init_std: f32,
    /// The same for the projections that add to the residual stream.
    pub residual_init_std: f32,
    /// The probability of dropout on the embeddings. `None` leaves the layer out.
    pub embedding_dropout: Option<f32>,
    /// The same on what attention and the MLP add to the residual stream.
    pub residual_dropout: Option<f32>,
    pub extras: Extras,
}

/// What only some families add around the layers' mixers and MLPs.
#[derive(Clone, Copy, Default)]
pub(in crate::models) struct Extras {
    /// Whether the token embeddings are multiplied by `√hidden_size`.
    pub scales_embeddings: bool,
    /// Whether the results of attention and of the MLP are normalised before they are added.
    pub norms_after_branches: bool,
    pub per_layer_inputs: Option<PerLayerInputSpec>,
    /// Whether each layer's output is multiplied by its buffer `layer_scalar`.
    pub layer_scalars: bool,
    /// Each logit `x` becomes `cap·tanh(x / cap)`.
    pub logit_soft_cap: Option<f32>,
}

/// A second embedding of each token, of which each layer gets a part of its own.
#[derive(Clone, Copy)]
pub(in crate::models) struct PerLayerInputSpec {
    pub vocab_size: usize,
    /// The width of one layer's part.
    pub width: usize,
    pub activation: Unary,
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
    /// A pattern that matches every norm of a block's branches.
    pub block_norms: &'static str,
}

#[derive(Clone, Copy)]
pub(in crate::models) enum NormKind {
    Rms,
    /// An RMS norm that multiplies by `1 + weight`.
    ZeroCenteredRms,
    Layer,
}

#[derive(Clone)]
pub(in crate::models) struct LayerSpec {
    pub mixer: MixerSpec,
    pub mlp: MlpSpec,
}

impl LayerSpec {
    pub fn attention(&self) -> Option<&AttentionSpec> {
        match &self.mixer {
            MixerSpec::Attention(attention) => Some(attention),
            MixerSpec::DeltaNet(_) => None,
        }
    }
}

/// The part of a layer that carries information between positions.
#[derive(Clone, PartialEq)]
pub(in crate::models) enum MixerSpec {
    Attention(AttentionSpec),
    DeltaNet(DeltaNetSpec),
}

#[derive(Clone, Default, PartialEq)]
pub(in crate::models) struct AttentionSpec {
    pub query_heads: usize,
    pub key_value_heads: usize,
    pub head_dim: usize,
    pub projections: Projections,
    /// Whether the query, key and value projections have biases.
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// Whether each head of the queries and keys is normalised.
    pub qk_norm: bool,
    /// Whether each head of the values is normalised, with no weight.
    pub value_norm: bool,
    /// Whether `q_proj` also gives each head a gate, whose sigmoid multiplies its result.
    pub output_gate: bool,
    /// The factor on the scores, in place of `1/√head_dim`.
    pub scale: Option<f32>,
    pub rotation: Option<Rotation>,
    /// The number of keys that a query sees, its own included.
    pub window: Option<usize>,
    /// The probability of dropping an attention weight.
    pub dropout: f32,
}

impl AttentionSpec {
    /// The width of the query heads that share one key-value head.
    pub(super) fn group_width(&self) -> usize {
        self.query_heads / self.key_value_heads * self.head_dim
    }

    /// The outputs of `q_proj` for each value of a query.
    pub(super) fn query_outputs(&self) -> usize {
        if self.output_gate { 2 } else { 1 }
    }
}

/// Where attention's queries, keys and values come from.
#[derive(Clone, Copy, Default, PartialEq)]
pub(in crate::models) enum Projections {
    /// `q_proj`, `k_proj` and `v_proj`.
    #[default]
    Separate,
    /// One `qkv_proj`.
    Fused,
    /// `q_proj`, and a `k_proj` that gives the values too.
    KeysAsValues,
    /// `q_proj`, and the keys and values of this earlier layer.
    SharedFrom(usize),
}

/// How attention rotates its queries and keys.
#[derive(Clone, PartialEq)]
pub(in crate::models) struct Rotation {
    pub rope: Rope,
    pub max_positions: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(in crate::models) struct DeltaNetSpec {
    pub key_heads: usize,
    /// A multiple of the key heads.
    pub value_heads: usize,
    pub key_head_dim: usize,
    pub value_head_dim: usize,
    /// The number of positions that the convolution sees.
    pub convolution_taps: usize,
}

impl DeltaNetSpec {
    /// The number of value heads that share one key head.
    pub(super) fn group_heads(&self) -> usize {
        self.value_heads / self.key_heads
    }

    /// The widths of one key head's query, its key, and its values.
    pub(super) fn group_widths(&self) -> [usize; 3] {
        [self.key_head_dim, self.key_head_dim, self.group_heads() * self.value_head_dim]
    }

    /// The heads of a rank that has `key_heads` of them.
    pub(super) fn heads(&self, key_heads: usize) -> DeltaHeads {
        let value_heads = key_heads * self.group_heads();
        DeltaHeads::new(key_heads, value_heads, self.key_head_dim, self.value_head_dim)
    }
}

#[derive(Clone, Copy)]
pub(in crate::models) struct MlpSpec {
    pub kind: MlpKind,
    pub intermediate_size: usize,
    pub bias: bool,
}

#[derive(Clone, Copy)]
pub(in crate::models) enum MlpKind {
    /// `down(activation(gate(x)) * up(x))`
    Gated(Unary),
    /// The same, with `gate` and `up` in one `gate_up_proj`.
    FusedGated(Unary),
    /// `down(activation(up(x)))`
    Plain(Activation),
}
