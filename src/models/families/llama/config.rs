//! A Llama's `config.json`, read and written.

use std::path::Path;

use serde_json::{Map, Value, json};

use super::window::{SlidingWindow, USE_FULL_ATTENTION};
use super::{LLAMA, Variant};
use crate::Result;
use crate::models::decoder::{Rope, RopeRules};
use crate::models::families::LLAMA_VARIANTS;
use crate::models::hf::config_file::{
    BoundedSize, KeyCheck, MAX_LAYERS, MAX_WIDTH, NOT_CARRIED_OVER, add_end_tokens, bad_config,
    check_class, check_fractions, check_parameter_count, check_sizes, is_off, read_config, refusal,
    refuse_unsupported, shortest_decimal, to_json,
};
use crate::models::hf::config_keys::{Checked, ConfigKeys};

pub(in crate::models::families) const MAX_POSITIONS: usize = 1 << 31;

const USE_PLAIN_ROPE: &str = "use a model that rotates the two halves of each whole head";
pub(in crate::models::families) const SILU_ALONE: KeyCheck = KeyCheck::new(
    "hidden_act",
    |value| value == "silu" || value == "swish",
    "use a model with \"silu\"",
);
pub(in crate::models::families) const WHOLE_HEADS: KeyCheck =
    KeyCheck::new("partial_rotary_factor", |value| value == 1.0, USE_PLAIN_ROPE);
const KEY_CHECKS: &[KeyCheck] = &[
    SILU_ALONE,
    WHOLE_HEADS,
    KeyCheck::new("rope_interleaved", is_off, USE_PLAIN_ROPE),
    KeyCheck::new("rope_traditional", is_off, USE_PLAIN_ROPE),
    KeyCheck::new("attention_chunk_size", is_off, USE_FULL_ATTENTION),
];

/// The shape and settings of a Llama, Mistral, Qwen2 or Qwen3 model, under the names that
/// transformers uses.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LlamaConfig {
    /// The number of token ids.
    pub vocab_size: usize,
    /// The width of the residual stream.
    pub hidden_size: usize,
    /// The width inside each MLP.
    pub intermediate_size: usize,
    /// The number of decoder layers.
    pub num_hidden_layers: usize,
    /// The number of query heads.
    pub num_attention_heads: usize,
    /// The number of key and value heads. It divides the number of query heads.
    pub num_key_value_heads: usize,
    /// The width of one head. It is even.
    pub head_dim: usize,
    /// The longest sequence that the model was made for.
    pub max_position_embeddings: usize,
    /// What RMS norms add to the mean square.
    pub rms_norm_eps: f32,
    /// The standard deviation of random weights.
    pub initializer_range: f32,
    /// The probability of dropping an attention weight in training.
    pub attention_dropout: f32,
    /// Whether the output layer shares the embedding's weight.
    pub tie_word_embeddings: bool,
    /// Whether the attention projections have biases. Qwen2's last never has one.
    pub attention_bias: bool,
    /// Whether the three MLP projections have biases.
    pub mlp_bias: bool,
    /// The embedding's padding row, to which lookups send no gradient.
    /// A negative id in the file counts from the end, as in PyTorch.
    pub pad_token_id: Option<u32>,
    /// The token that starts a text.
    pub bos_token_id: Option<u32>,
    /// The tokens that end generation.
    pub eos_token_ids: Vec<u32>,
    pub(super) variant: &'static Variant,
    pub(super) window: Option<SlidingWindow>,
    pub(in crate::models) rope: Rope,
    /// Keys with no effect on the arithmetic, kept for export.
    other_keys: Map<String, Value>,
}

impl LlamaConfig {
    /// Parses the text of a `config.json`. Missing keys take transformers' defaults, and a key
    /// that asks for unsupported arithmetic is refused by name.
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

    /// The `config.json` of an f32 export, in a form that transformers 4 and 5 both read.
    pub fn to_json(&self) -> String {
        let mut keys = json!({
            "architectures": [self.variant.causal_lm_class()],
            "model_type": self.variant.model_type,
            "hidden_act": "silu",
            "tie_word_embeddings": self.tie_word_embeddings,
            "pad_token_id": self.pad_token_id,
            "bos_token_id": self.bos_token_id,
        });
        for size in self.sizes() {
            keys[size.key] = json!(size.value);
        }
        for (key, fraction) in self.fractions() {
            keys[key] = json!(shortest_decimal(fraction));
        }
        for bias in self.biases() {
            if bias.fixed.is_none() {
                keys[bias.key] = json!(bias.value);
            }
        }
        self.rope.write_keys(&mut keys);
        to_json(keys, &self.eos_token_ids, &self.other_keys)
    }

    /// Checks the fields, which a caller may have changed since they were read.
    pub(super) fn validate(&self) -> Result<()> {
        self.check().map_err(bad_config)
    }

    pub(in crate::models) fn parse(text: &str) -> Checked<Self> {
        let mut keys = ConfigKeys::parse(text)?;
        let variant = variant_of(&keys)?;
        check_class(&keys, &variant.causal_lm_class(), &variant.base_class())?;
        refuse_unsupported(&keys, KEY_CHECKS)?;
        let num_hidden_layers = keys.count("num_hidden_layers")?.unwrap_or(32);
        let window = variant.window_keys.read(&keys, num_hidden_layers)?;
        keys.discard(NOT_CARRIED_OVER);
        keys.discard(&["hidden_act"]);

        let defaults = &variant.defaults;
        let vocab_size = keys.count("vocab_size")?.unwrap_or(defaults.vocab_size);
        let hidden_size = keys.count("hidden_size")?.unwrap_or(4096);
        let heads = keys.count("num_attention_heads")?.unwrap_or(32);
        // A null is one for each query head, whatever the family's default.
        let key_value_heads = if keys.contains("num_key_value_heads") {
            keys.count("num_key_value_heads")?
        } else {
            defaults.num_key_value_heads
        };
        let head_dim = match keys.count("head_dim")?.or(defaults.head_dim) {
            Some(head_dim) => head_dim,
            None => even_split(hidden_size, heads)?,
        };
        let max_position_embeddings =
            keys.count("max_position_embeddings")?.unwrap_or(defaults.max_position_embeddings);
        let attention_bias = variant.fixed_attention_bias.or(keys.flag("attention_bias")?);
        let mlp_bias = variant.fixed_mlp_bias.or(keys.flag("mlp_bias")?);
        let intermediate_size = keys.count("intermediate_size")?;
        let pad_token_id = keys.integer("pad_token_id")?;
        let config = Self {
            vocab_size,
            hidden_size,
            intermediate_size: intermediate_size.unwrap_or(defaults.intermediate_size),
            num_hidden_layers,
            num_attention_heads: heads,
            num_key_value_heads: key_value_heads.unwrap_or(heads),
            head_dim,
            max_position_embeddings,
            rms_norm_eps: keys.number("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            initializer_range: keys.number("initializer_range")?.unwrap_or(0.02) as f32,
            attention_dropout: keys.number("attention_dropout")?.unwrap_or(0.0) as f32,
            tie_word_embeddings: keys.flag("tie_word_embeddings")?.unwrap_or(false),
            attention_bias: attention_bias.unwrap_or(false),
            mlp_bias: mlp_bias.unwrap_or(false),
            pad_token_id: pad_token_id.map(|id| padding_row(id, vocab_size)).transpose()?,
            bos_token_id: keys.token_ids("bos_token_id", defaults.start_tokens)?.first().copied(),
            eos_token_ids: keys.token_ids("eos_token_id", defaults.end_tokens)?,
            variant,
            window,
            rope: Rope::take_from(&mut keys, max_position_embeddings, RopeRules::LLAMA)?,
            other_keys: keys.into_unread(),
        };
        config.check()?;
        Ok(config)
    }

    fn sizes(&self) -> [BoundedSize; 8] {
        [
            BoundedSize::new("vocab_size", self.vocab_size, MAX_WIDTH),
            BoundedSize::new("hidden_size", self.hidden_size, MAX_WIDTH),
            BoundedSize::new("intermediate_size", self.intermediate_size, MAX_WIDTH),
            BoundedSize::new("num_hidden_layers", self.num_hidden_layers, MAX_LAYERS),
            BoundedSize::new("num_attention_heads", self.num_attention_heads, MAX_WIDTH),
            BoundedSize::new("num_key_value_heads", self.num_key_value_heads, MAX_WIDTH),
            BoundedSize::new("head_dim", self.head_dim, MAX_WIDTH),
            BoundedSize::new(
                "max_position_embeddings",
                self.max_position_embeddings,
                MAX_POSITIONS,
            ),
        ]
    }

    fn fractions(&self) -> [(&'static str, f32); 3] {
        [
            ("rms_norm_eps", self.rms_norm_eps),
            ("initializer_range", self.initializer_range),
            ("attention_dropout", self.attention_dropout),
        ]
    }

    fn biases(&self) -> [BiasKey; 2] {
        let Variant { fixed_attention_bias, fixed_mlp_bias, .. } = *self.variant;
        [
            BiasKey {
                key: "attention_bias",
                value: self.attention_bias,
                fixed: fixed_attention_bias,
            },
            BiasKey { key: "mlp_bias", value: self.mlp_bias, fixed: fixed_mlp_bias },
        ]
    }

    fn check(&self) -> Checked<()> {
        let (heads, key_heads) = (self.num_attention_heads, self.num_key_value_heads);
        check_sizes(&self.sizes())?;
        check_fractions(&self.fractions())?;
        for BiasKey { key, value, fixed } in self.biases() {
            if fixed.is_some_and(|fixed| fixed != value) {
                return Err(format!(
                    "`{key}` is {value}, which no {} model has",
                    self.variant.name
                ));
            }
        }
        if let Some(id) = self.pad_token_id {
            padding_row(id.into(), self.vocab_size)?;
        }
        check_head_groups(heads, key_heads)?;
        let attention = 2 * (heads + key_heads) as u128 * self.head_dim as u128;
        let layer = attention + 3 * self.intermediate_size as u128;
        let rows = layer * self.num_hidden_layers as u128 + self.vocab_size as u128;
        check_parameter_count(rows * self.hidden_size as u128)?;
        self.rope.check(self.head_dim)
    }
}

struct BiasKey {
    key: &'static str,
    value: bool,
    /// The only value that the family allows, if its config has no such key.
    fixed: Option<bool>,
}

fn variant_of(keys: &ConfigKeys) -> Checked<&'static Variant> {
    let Some(model_type) = keys.peek("model_type") else {
        return match keys.peek("architectures") {
            Some(_) => Ok(&LLAMA),
            None => Err("it has no `model_type`; add one, such as \"llama\"".into()),
        };
    };
    let variant = LLAMA_VARIANTS.into_iter().find(|variant| model_type == variant.model_type);
    variant.ok_or_else(|| {
        let known = LLAMA_VARIANTS.map(|variant| variant.model_type).join(", ");
        refusal("model_type", model_type, &format!("a `LlamaConfig` is one of {known}"))
    })
}

pub(in crate::models::families) fn check_head_groups(
    heads: usize,
    key_heads: usize,
) -> Checked<()> {
    if !heads.is_multiple_of(key_heads) {
        return Err(format!(
            "`num_key_value_heads` is {key_heads}; make it divide `num_attention_heads` ({heads})"
        ));
    }
    Ok(())
}

pub(in crate::models::families) fn even_split(hidden_size: usize, heads: usize) -> Checked<usize> {
    if heads == 0 || !hidden_size.is_multiple_of(heads) {
        return Err(format!(
            "`num_attention_heads` is {heads}; make it divide `hidden_size` ({hidden_size})"
        ));
    }
    Ok(hidden_size / heads)
}

pub(in crate::models::families) fn padding_row(id: i64, vocab_size: usize) -> Checked<u32> {
    let row = if id < 0 { id.saturating_add_unsigned(vocab_size as u64) } else { id };
    u32::try_from(row).ok().filter(|&row| (row as usize) < vocab_size).ok_or_else(|| {
        format!("`pad_token_id` is {id}; make it null, or less than `vocab_size` ({vocab_size})")
    })
}

#[cfg(test)]
mod tests;
