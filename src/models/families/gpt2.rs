//! GPT-2: layer norms, learned positions, biases everywhere and a plain MLP.

mod config;

use std::path::Path;

pub use config::Gpt2Config;

use crate::models::built_in::BuiltInConfig;
use crate::models::decoder::{
    AttentionSpec, Decoder, DecoderSpec, Extras, LayerNames, LayerSpec, MixerSpec, MlpKind,
    MlpSpec, NormKind,
};
use crate::models::hf::{TensorLocation, TensorNaming};
use crate::models::{KvCache, LanguageModel, ModelConfig, Vocabulary};
use crate::nn::{Layer, Linear, Module};
use crate::parallel::Style;
use crate::{Device, Result, Tensor, parts};

const LAYER_NAMES: LayerNames = LayerNames {
    decoder: "transformer",
    token_embedding: "wte",
    blocks: "h",
    final_norm: "ln_f",
    attention_norm: "ln_1",
    attention: "attn",
    attention_output: "c_proj",
    mlp_norm: "ln_2",
    mlp_up: "c_fc",
    mlp_down: "c_proj",
    block_norms: "ln_*",
};

pub(in crate::models) const NAMING: TensorNaming = TensorNaming {
    base_prefix: "transformer.",
    ignored_endings: &[".attn.bias", ".attn.masked_bias"],
    locate,
    ..TensorNaming::PLAIN
};

/// GPT-2's files fuse the query, key and value projections, and transpose each block's matrices.
fn locate(param_name: &str) -> TensorLocation {
    const FUSED: [&str; 3] = [".q_proj.", ".k_proj.", ".v_proj."];
    const TRANSPOSED: [&str; 3] = [".c_attn.weight", ".c_proj.weight", ".c_fc.weight"];
    let mut location = TensorLocation::whole(param_name);
    if let Some(part) = FUSED.iter().position(|projection| param_name.contains(projection)) {
        location.name = param_name.replace(FUSED[part], ".c_attn.");
        // The three projections share an adapter's first matrix, so that one is not cut.
        if !param_name.contains(".lora_A.") {
            location.part = part;
            location.parts = FUSED.len();
        }
    }
    location.transposed = TRANSPOSED.iter().any(|ending| location.name.ends_with(ending));
    location
}

fn decoder_spec(config: &Gpt2Config) -> DecoderSpec {
    let layer = LayerSpec {
        mixer: MixerSpec::Attention(AttentionSpec {
            query_heads: config.n_head,
            key_value_heads: config.n_head,
            head_dim: config.n_embd / config.n_head,
            qkv_bias: true,
            output_bias: true,
            dropout: config.attn_pdrop,
            ..AttentionSpec::default()
        }),
        mlp: MlpSpec {
            kind: MlpKind::Plain(config.activation()),
            intermediate_size: config.n_inner,
            bias: true,
        },
    };
    DecoderSpec {
        model_name: "Gpt2",
        names: &LAYER_NAMES,
        naming: NAMING,
        vocab_size: config.vocab_size,
        hidden_size: config.n_embd,
        padding_id: None,
        tie_embeddings: config.tie_word_embeddings,
        learned_positions: Some(config.n_positions),
        norm: NormKind::Layer,
        norm_eps: config.layer_norm_epsilon,
        layers: vec![layer; config.n_layer],
        init_std: config.initializer_range,
        // Smaller, so that the residual stream's variance does not grow with the depth.
        residual_init_std: config.initializer_range / (2.0 * config.n_layer as f32).sqrt(),
        embedding_dropout: Some(config.embd_pdrop),
        residual_dropout: Some(config.resid_pdrop),
        extras: Extras::default(),
    }
}

/// A GPT-2 [`LanguageModel`], with the arithmetic of transformers.
///
/// Its parameters have the names of transformers, except that `c_attn` is three layers: `q_proj`,
/// `k_proj` and `v_proj`. Matrices are `[outputs, inputs]`. Loading and saving convert both.
pub struct Gpt2 {
    transformer: Layer<Decoder>,
    lm_head: Layer<Linear>,
    config: Gpt2Config,
}

impl Gpt2 {
    /// The pattern that names its blocks, which make good FSDP units.
    pub const BLOCKS: &str = "transformer.h.*";

    /// A model with random weights. See [`Device::set_seed`].
    pub fn new(config: &Gpt2Config, device: &Device) -> Result<Layer<Self>> {
        config.validate()?;
        let transformer = Decoder::new(decoder_spec(config), device)?;
        let lm_head = transformer.new_lm_head();
        Ok(Layer::new(Self { transformer, lm_head, config: config.clone() }))
    }

    /// As [`Llama::load`](crate::models::Llama::load).
    pub fn load(folder: impl AsRef<Path>, device: &Device) -> Result<Layer<Self>> {
        let folder = folder.as_ref();
        Self::new(&Gpt2Config::from_folder(folder)?, device)?.with_weights_of(folder)
    }

    /// The model's shape and settings.
    pub fn config(&self) -> &Gpt2Config {
        &self.config
    }

    /// As [`Llama::tp_plan`](crate::models::Llama::tp_plan).
    pub fn tp_plan(&self, sequence_parallel: bool) -> Vec<(String, Style)> {
        self.transformer.spec.tp_plan(sequence_parallel)
    }
}

impl Module for Gpt2 {
    parts!(transformer, lm_head);

    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        self.lm_head.forward(&self.transformer.forward(ids)?)
    }
}

impl LanguageModel for Gpt2 {
    fn hidden_states(&self, ids: &Tensor) -> Result<Tensor> {
        self.transformer.forward(ids)
    }

    fn lm_head(&self) -> &Layer<Linear> {
        &self.lm_head
    }

    fn cached_hidden_states(&self, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        self.transformer.call(ids, |decoder, ids| decoder.decode(ids, cache))
    }

    fn blocks(&self) -> Vec<String> {
        vec![Self::BLOCKS.into()]
    }

    fn tp_plan(&self, sequence_parallel: bool) -> Vec<(String, Style)> {
        Gpt2::tp_plan(self, sequence_parallel)
    }

    fn config_json(&self) -> Option<String> {
        Some(self.config.to_json())
    }
}

impl ModelConfig for Gpt2Config {
    fn build(&self, device: &Device) -> Result<Layer<dyn LanguageModel>> {
        Ok(Gpt2::new(self, device)?.into_dyn())
    }

    fn to_json(&self) -> String {
        Gpt2Config::to_json(self)
    }

    fn vocabulary(&self) -> Vocabulary {
        let vocabulary = Vocabulary::new(self.vocab_size, self.n_positions)
            .with_special_tokens(self.bos_token_id, &self.eos_token_ids);
        Vocabulary { positions_are_fixed: true, ..vocabulary }
    }
}

impl BuiltInConfig for Gpt2Config {
    fn set_dropout(&mut self, probability: f32) {
        self.embd_pdrop = probability;
        self.attn_pdrop = probability;
        self.resid_pdrop = probability;
    }

    fn key_value_heads(&self) -> usize {
        self.n_head
    }

    fn end_tokens_mut(&mut self) -> &mut Vec<u32> {
        &mut self.eos_token_ids
    }
}
