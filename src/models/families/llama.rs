//! Llama: RMS norms, rotary positions, grouped key-value heads and a SwiGLU MLP.

mod config;
mod variant;
mod window;

use std::path::Path;

pub use config::LlamaConfig;
pub(super) use config::{
    MAX_POSITIONS, SILU_ALONE, WHOLE_HEADS, check_head_groups, even_split, padding_row,
};
pub(super) use variant::{Defaults, Variant};
pub(super) use window::{WindowKeys, layers_of_type};

use crate::accel::Unary;
use crate::models::built_in::BuiltInConfig;
use crate::models::decoder::{
    AttentionSpec, Decoder, DecoderSpec, Extras, LayerNames, LayerSpec, MixerSpec, MlpKind,
    MlpSpec, NormKind, Rotation,
};
use crate::models::hf::TensorNaming;
use crate::models::{KvCache, LanguageModel, ModelConfig, Vocabulary};
use crate::nn::{Layer, Linear, Module};
use crate::parallel::Style;
use crate::{Device, Result, Tensor, parts};

pub(super) const LLAMA: Variant = Variant {
    name: "Llama",
    model_type: "llama",
    fixed_attention_bias: None,
    fixed_mlp_bias: None,
    allows_output_bias: true,
    qk_norm: false,
    window_keys: WindowKeys::Refused,
    defaults: Defaults {
        vocab_size: 32000,
        intermediate_size: 11008,
        max_position_embeddings: 2048,
        num_key_value_heads: None,
        head_dim: None,
        start_tokens: &[1],
        end_tokens: &[2],
    },
};

pub(super) const LAYER_NAMES: LayerNames = LayerNames {
    decoder: "model",
    token_embedding: "embed_tokens",
    blocks: "layers",
    final_norm: "norm",
    attention_norm: "input_layernorm",
    attention: "self_attn",
    attention_output: "o_proj",
    mlp_norm: "post_attention_layernorm",
    mlp_up: "up_proj",
    mlp_down: "down_proj",
    block_norms: "*_layernorm",
};

pub(super) const NAMING: TensorNaming = TensorNaming {
    base_prefix: "model.",
    ignored_endings: &[".rotary_emb.inv_freq"],
    ..TensorNaming::PLAIN
};

fn decoder_spec(config: &LlamaConfig) -> DecoderSpec {
    let rotation =
        Rotation { rope: config.rope.clone(), max_positions: config.max_position_embeddings };
    let layer = |index| LayerSpec {
        mixer: MixerSpec::Attention(AttentionSpec {
            query_heads: config.num_attention_heads,
            key_value_heads: config.num_key_value_heads,
            head_dim: config.head_dim,
            qkv_bias: config.attention_bias,
            output_bias: config.attention_bias && config.variant.allows_output_bias,
            qk_norm: config.variant.qk_norm,
            rotation: Some(rotation.clone()),
            window: config.window.as_ref().and_then(|window| window.size_in_layer(index)),
            dropout: config.attention_dropout,
            ..AttentionSpec::default()
        }),
        mlp: MlpSpec {
            kind: MlpKind::Gated(Unary::Silu),
            intermediate_size: config.intermediate_size,
            bias: config.mlp_bias,
        },
    };
    DecoderSpec {
        model_name: "Llama",
        names: &LAYER_NAMES,
        naming: NAMING,
        vocab_size: config.vocab_size,
        hidden_size: config.hidden_size,
        padding_id: config.pad_token_id,
        tie_embeddings: config.tie_word_embeddings,
        learned_positions: None,
        norm: NormKind::Rms,
        norm_eps: config.rms_norm_eps,
        layers: (0..config.num_hidden_layers).map(layer).collect(),
        init_std: config.initializer_range,
        residual_init_std: config.initializer_range,
        embedding_dropout: None,
        residual_dropout: None,
        extras: Extras::default(),
    }
}

/// A Llama, Mistral, Qwen2 or Qwen3 [`LanguageModel`], with the parameter names and the arithmetic
/// of transformers.
pub struct Llama {
    model: Layer<Decoder>,
    lm_head: Layer<Linear>,
    config: LlamaConfig,
}

impl Llama {
    /// The pattern that names its decoder layers, which make good FSDP units.
    pub const BLOCKS: &str = "model.layers.*";

    /// A model with random weights. See [`Device::set_seed`].
    pub fn new(config: &LlamaConfig, device: &Device) -> Result<Layer<Self>> {
        config.validate()?;
        let model = Decoder::new(decoder_spec(config), device)?;
        Ok(Layer::new(Self { lm_head: model.new_lm_head(), model, config: config.clone() }))
    }

    /// The model in a folder that transformers saved.
    ///
    /// Names and shapes are checked now. Values are read at their first use, so after a layout has
    /// been applied each rank reads only its own part.
    pub fn load(folder: impl AsRef<Path>, device: &Device) -> Result<Layer<Self>> {
        let folder = folder.as_ref();
        Self::new(&LlamaConfig::from_folder(folder)?, device)?.with_weights_of(folder)
    }

    /// The model's shape and settings.
    pub fn config(&self) -> &LlamaConfig {
        &self.config
    }

    /// The plan for [`parallelize`](crate::parallel::parallelize).
    ///
    /// Attention is cut between whole key-value groups, so ranks past their count get none of it.
    /// The embedding, the output layer and the loss are cut by vocabulary. With
    /// `sequence_parallel`, each rank holds only some positions of the residual stream.
    pub fn tp_plan(&self, sequence_parallel: bool) -> Vec<(String, Style)> {
        self.model.spec.tp_plan(sequence_parallel)
    }
}

impl Module for Llama {
    parts!(model, lm_head);

    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        self.lm_head.forward(&self.model.forward(ids)?)
    }
}

impl LanguageModel for Llama {
    fn hidden_states(&self, ids: &Tensor) -> Result<Tensor> {
        self.model.forward(ids)
    }

    fn lm_head(&self) -> &Layer<Linear> {
        &self.lm_head
    }

    fn cached_hidden_states(&self, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        self.model.call(ids, |decoder, ids| decoder.decode(ids, cache))
    }

    fn blocks(&self) -> Vec<String> {
        vec![Self::BLOCKS.into()]
    }

    fn tp_plan(&self, sequence_parallel: bool) -> Vec<(String, Style)> {
        Llama::tp_plan(self, sequence_parallel)
    }

    fn config_json(&self) -> Option<String> {
        Some(self.config.to_json())
    }
}

impl ModelConfig for LlamaConfig {
    fn build(&self, device: &Device) -> Result<Layer<dyn LanguageModel>> {
        Ok(Llama::new(self, device)?.into_dyn())
    }

    fn to_json(&self) -> String {
        LlamaConfig::to_json(self)
    }

    fn vocabulary(&self) -> Vocabulary {
        Vocabulary::new(self.vocab_size, self.max_position_embeddings)
            .with_special_tokens(self.bos_token_id, &self.eos_token_ids)
    }
}

impl BuiltInConfig for LlamaConfig {
    fn set_dropout(&mut self, probability: f32) {
        self.attention_dropout = probability;
    }

    fn key_value_heads(&self) -> usize {
        self.num_key_value_heads
    }

    fn end_tokens_mut(&mut self) -> &mut Vec<u32> {
        &mut self.eos_token_ids
    }
}
