//! GPT-2's `config.json`, read and written.

use std::path::Path;

use serde_json::{Map, Value, json};

use crate::models::decoder::Activation;
use crate::models::hf::config_file::{
    BoundedSize, KeyCheck, MAX_LAYERS, MAX_WIDTH, NOT_CARRIED_OVER, add_end_tokens, bad_config,
    check_class, check_fractions, check_parameter_count, check_sizes, is_off, read_config, refusal,
    refuse_unsupported, shortest_decimal, to_json,
};
use crate::models::hf::config_keys::{Checked, ConfigKeys};
use crate::{Result, Tensor};

const USE_PLAIN_SCALE: &str = "use a model that divides scores by the root of a head's width alone";
const KEY_CHECKS: &[KeyCheck] = &[
    KeyCheck::new(
        "model_type",
        |value| value == Gpt2Config::MODEL_TYPE,
        "use a GPT2LMHeadModel model",
    ),
    KeyCheck::new("scale_attn_weights", |value| value == true, USE_PLAIN_SCALE),
    KeyCheck::new("scale_attn_by_inverse_layer_idx", is_off, USE_PLAIN_SCALE),
];

/// The values of `activation_function`.
const ACTIVATIONS: &[(&str, Activation)] = &[
    ("gelu_new", Tensor::gelu_tanh),
    ("gelu_fast", Tensor::gelu_tanh),
    ("gelu_pytorch_tanh", Tensor::gelu_tanh),
    ("gelu", Tensor::gelu),
    ("relu", Tensor::relu),
    ("silu", Tensor::silu),
    ("swish", Tensor::silu),
];

/// The shape and settings of a GPT-2 model, under the names that transformers uses.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Gpt2Config {
    /// The number of token ids.
    pub vocab_size: usize,
    /// The longest sequence that the model can read.
    pub n_positions: usize,
    /// The width of the residual stream.
    pub n_embd: usize,
    /// The width inside each MLP.
    pub n_inner: usize,
    /// The number of blocks.
    pub n_layer: usize,
    /// The number of heads. It divides the width.
    pub n_head: usize,
    /// What layer norms add to the variance.
    pub layer_norm_epsilon: f32,
    /// The standard deviation of random weights.
    pub initializer_range: f32,
    /// The probability of dropout on the embeddings.
    pub embd_pdrop: f32,
    /// The probability of dropout on the attention weights.
    pub attn_pdrop: f32,
    /// The probability of dropout on what is added to the residual stream.
    pub resid_pdrop: f32,
    /// Whether the output layer shares the embedding's weight.
    pub tie_word_embeddings: bool,
    /// The token that starts a text.
    pub bos_token_id: Option<u32>,
    /// The tokens that end generation.
    pub eos_token_ids: Vec<u32>,
    /// An index of `ACTIVATIONS`.
    activation: usize,
    /// Keys with no effect on the arithmetic, kept for export.
    other_keys: Map<String, Value>,
}

impl Gpt2Config {
    pub(in crate::models) const MODEL_TYPE: &str = "gpt2";

    /// As [`LlamaConfig::from_json`](crate::models::LlamaConfig::from_json).
    pub fn from_json(text: &str) -> Result<Self> {
        Self::parse(text).map_err(bad_config)
    }

    /// Reads a folder's `config.json`, and adds the end tokens of its `generation_config.json`.
    pub fn from_folder(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let mut config = read_config(folder, Self::parse)?;
        add_end_tokens(folder, &mut config.eos_token_ids)?;
        Ok(config)
    }

    /// The `config.json` of an f32 export.
    pub fn to_json(&self) -> String {
        let mut keys = json!({
            "architectures": ["GPT2LMHeadModel"],
            "model_type": Self::MODEL_TYPE,
            "activation_function": ACTIVATIONS[self.activation].0,
            "tie_word_embeddings": self.tie_word_embeddings,
            "bos_token_id": self.bos_token_id,
        });
        for size in self.sizes() {
            keys[size.key] = json!(size.value);
        }
        for (key, fraction) in self.fractions() {
            keys[key] = json!(shortest_decimal(fraction));
        }
        to_json(keys, &self.eos_token_ids, &self.other_keys)
    }

    /// Checks the fields, which a caller may have changed since they were read.
    pub(super) fn validate(&self) -> Result<()> {
        self.check().map_err(bad_config)
    }

    pub(super) fn activation(&self) -> Activation {
        ACTIVATIONS[self.activation].1
    }

    pub(in crate::models) fn parse(text: &str) -> Checked<Self> {
        let mut keys = ConfigKeys::parse(text)?;
        refuse_unsupported(&keys, KEY_CHECKS)?;
        check_class(&keys, "GPT2LMHeadModel", "GPT2Model")?;
        keys.discard(NOT_CARRIED_OVER);
        // transformers takes the other families' names too, and they win.
        let mut size = |key: &str, alias: &str, default: usize| {
            let value = keys.count(key)?;
            Checked::Ok(keys.count(alias)?.or(value).unwrap_or(default))
        };
        let n_embd = size("n_embd", "hidden_size", 768)?;
        let n_positions = size("n_positions", "max_position_embeddings", 1024)?;
        let n_layer = size("n_layer", "num_hidden_layers", 12)?;
        let n_head = size("n_head", "num_attention_heads", 12)?;
        let name = keys.text("activation_function")?.unwrap_or("gelu_new".into());
        let Some(activation) = ACTIVATIONS.iter().position(|(known, _)| *known == name) else {
            return Err(refusal("activation_function", &json!(name), "use a GELU, ReLU or SiLU"));
        };
        let config = Self {
            vocab_size: keys.count("vocab_size")?.unwrap_or(50257),
            n_positions,
            n_embd,
            n_inner: keys.count("n_inner")?.unwrap_or(n_embd.saturating_mul(4)),
            n_layer,
            n_head,
            layer_norm_epsilon: keys.number("layer_norm_epsilon")?.unwrap_or(1e-5) as f32,
            initializer_range: keys.number("initializer_range")?.unwrap_or(0.02) as f32,
            embd_pdrop: keys.number("embd_pdrop")?.unwrap_or(0.1) as f32,
            attn_pdrop: keys.number("attn_pdrop")?.unwrap_or(0.1) as f32,
            resid_pdrop: keys.number("resid_pdrop")?.unwrap_or(0.1) as f32,
            tie_word_embeddings: keys.flag("tie_word_embeddings")?.unwrap_or(true),
            bos_token_id: keys.token_ids("bos_token_id", &[50256])?.first().copied(),
            eos_token_ids: keys.token_ids("eos_token_id", &[50256])?,
            activation,
            other_keys: keys.into_unread(),
        };
        config.check()?;
        Ok(config)
    }

    fn sizes(&self) -> [BoundedSize; 6] {
        [
            BoundedSize::new("vocab_size", self.vocab_size, MAX_WIDTH),
            BoundedSize::new("n_positions", self.n_positions, MAX_WIDTH),
            BoundedSize::new("n_embd", self.n_embd, MAX_WIDTH),
            BoundedSize::new("n_inner", self.n_inner, MAX_WIDTH),
            BoundedSize::new("n_layer", self.n_layer, MAX_LAYERS),
            BoundedSize::new("n_head", self.n_head, MAX_WIDTH),
        ]
    }

    fn fractions(&self) -> [(&'static str, f32); 5] {
        [
            ("layer_norm_epsilon", self.layer_norm_epsilon),
            ("initializer_range", self.initializer_range),
            ("embd_pdrop", self.embd_pdrop),
            ("attn_pdrop", self.attn_pdrop),
            ("resid_pdrop", self.resid_pdrop),
        ]
    }

    fn check(&self) -> Checked<()> {
        let &Self { vocab_size, n_positions, n_embd, n_inner, n_layer, n_head, .. } = self;
        check_sizes(&self.sizes())?;
        check_fractions(&self.fractions())?;
        if !n_embd.is_multiple_of(n_head) {
            return Err(format!("`n_head` is {n_head}; make it divide `n_embd` ({n_embd})"));
        }
        let rows = (4 * n_embd + 2 * n_inner) as u128 * n_layer as u128;
        check_parameter_count((rows + (vocab_size + n_positions) as u128) * n_embd as u128)
    }
}
