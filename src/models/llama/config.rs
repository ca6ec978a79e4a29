//! A Llama's `config.json`, read and written.

use std::path::Path;

use serde_json::{Map, Value, json};

use super::family::{Family, Window};
use super::rope::{Rope, RopeFrequencies};
use crate::Result;
use crate::models::config_file::{
    MAX_LAYERS, MAX_WIDTH, NOT_CARRIED_OVER, add_end_tokens, bad_config, check_fractions,
    check_parameter_count, check_sizes, read_config, shortest_decimal, to_json,
};
use crate::models::config_keys::{Checked, ConfigKeys};

const MAX_POSITIONS: usize = 1 << 31;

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
    pub(super) family: Family,
    pub(super) window: Option<Window>,
    rope: Rope,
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
        add_end_tokens(folder, &mut config.eos_token_ids).map(|()| config)
    }

    /// The `config.json` of an f32 export, in a form that transformers 4 and 5 both read.
    pub fn to_json(&self) -> String {
        let mut keys = json!({
            "architectures": [self.family.class()],
            "model_type": self.family.model_type(),
            "hidden_act": "silu",
            "tie_word_embeddings": self.tie_word_embeddings,
            "pad_token_id": self.pad_token_id,
            "bos_token_id": self.bos_token_id,
        });
        self.sizes().iter().for_each(|&(key, size, _)| keys[key] = json!(size));
        self.fractions().iter().for_each(|&(key, own)| keys[key] = json!(shortest_decimal(own)));
        let free_biases = self.biases().into_iter().filter(|(_, _, fixed)| fixed.is_none());
        free_biases.for_each(|(key, own, _)| keys[key] = json!(own));
        self.rope.write_keys(&mut keys);
        to_json(keys, &self.eos_token_ids, &self.other_keys)
    }

    /// Checks the fields, which a caller may have changed since they were read.
    pub(crate) fn validate(&self) -> Result<()> {
        self.check().map_err(bad_config)
    }

    /// The rotary frequencies for a sequence of `positions` tokens.
    pub(crate) fn rope(&self, positions: usize) -> Result<RopeFrequencies> {
        self.validate()?;
        Ok(self.rope.frequencies(self.head_dim, self.max_position_embeddings, positions))
    }

    /// Whether a position's angles depend on the length of the whole text.
    pub(crate) fn rotates_by_length(&self) -> bool {
        self.rope.depends_on_length()
    }

    fn parse(text: &str) -> Checked<Self> {
        let mut keys = ConfigKeys::parse(text)?;
        let family = Family::of(&keys)?;
        let num_hidden_layers = keys.count("num_hidden_layers")?.unwrap_or(32);
        let window = family.window(keys.clone(), num_hidden_layers)?;
        keys.discard(&[NOT_CARRIED_OVER, &["hidden_act"]].concat());
        let ([vocabulary, mlp_width, positions], [starts, ends]) =
            (family.default_sizes(), family.default_tokens());
        let vocab_size = keys.count("vocab_size")?.unwrap_or(vocabulary);
        let hidden_size = keys.count("hidden_size")?.unwrap_or(4096);
        let heads = keys.count("num_attention_heads")?.unwrap_or(32);
        let key_heads =
            family.default_key_value_heads().filter(|_| !keys.contains("num_key_value_heads"));
        let head_dim = keys.count("head_dim")?.or((family == Family::Qwen3).then_some(128));
        let max_position_embeddings = keys.count("max_position_embeddings")?.unwrap_or(positions);
        let [attention_bias, mlp_bias] = family.fixed_biases();
        let config = Self {
            vocab_size,
            hidden_size,
            intermediate_size: keys.count("intermediate_size")?.unwrap_or(mlp_width),
            num_hidden_layers,
            num_attention_heads: heads,
            num_key_value_heads: keys.count("num_key_value_heads")?.or(key_heads).unwrap_or(heads),
            head_dim: head_dim.map_or_else(|| even_split(hidden_size, heads), Ok)?,
            max_position_embeddings,
            rms_norm_eps: keys.number("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            initializer_range: keys.number("initializer_range")?.unwrap_or(0.02) as f32,
            attention_dropout: keys.number("attention_dropout")?.unwrap_or(0.0) as f32,
            tie_word_embeddings: keys.flag("tie_word_embeddings")?.unwrap_or(false),
            attention_bias: attention_bias.or(keys.flag("attention_bias")?).unwrap_or(false),
            mlp_bias: mlp_bias.or(keys.flag("mlp_bias")?).unwrap_or(false),
            pad_token_id: keys
                .integer("pad_token_id")?
                .map(|id| padding_row(id, vocab_size))
                .transpose()?,
            bos_token_id: keys.token_ids("bos_token_id", starts)?.first().copied(),
            eos_token_ids: keys.token_ids("eos_token_id", ends)?,
            family,
            window,
            rope: Rope::take_from(&mut keys, max_position_embeddings)?,
            other_keys: keys.into_unread(),
        };
        config.check()?;
        Ok(config)
    }

    fn sizes(&self) -> [(&'static str, usize, usize); 8] {
        [
            ("vocab_size", self.vocab_size, MAX_WIDTH),
            ("hidden_size", self.hidden_size, MAX_WIDTH),
            ("intermediate_size", self.intermediate_size, MAX_WIDTH),
            ("num_hidden_layers", self.num_hidden_layers, MAX_LAYERS),
            ("num_attention_heads", self.num_attention_heads, MAX_WIDTH),
            ("num_key_value_heads", self.num_key_value_heads, MAX_WIDTH),
            ("head_dim", self.head_dim, MAX_WIDTH),
            ("max_position_embeddings", self.max_position_embeddings, MAX_POSITIONS),
        ]
    }

    fn fractions(&self) -> [(&'static str, f32); 3] {
        [
            ("rms_norm_eps", self.rms_norm_eps),
            ("initializer_range", self.initializer_range),
            ("attention_dropout", self.attention_dropout),
        ]
    }

    /// Each with the value that the family fixes, if any.
    fn biases(&self) -> [(&'static str, bool, Option<bool>); 2] {
        let [attention, mlp] = self.family.fixed_biases();
        [("attention_bias", self.attention_bias, attention), ("mlp_bias", self.mlp_bias, mlp)]
    }

    fn check(&self) -> Checked<()> {
        let (heads, key_heads) = (self.num_attention_heads, self.num_key_value_heads);
        check_sizes(&self.sizes())?;
        check_fractions(&self.fractions())?;
        if let Some((key, own, _)) = self.biases().into_iter().find(|own| own.2 == Some(!own.1)) {
            return Err(format!("`{key}` is {own}, which no {:?} model has", self.family));
        }
        if let Some(id) = self.pad_token_id {
            padding_row(id.into(), self.vocab_size)?;
        }
        if !heads.is_multiple_of(key_heads) {
            return Err(format!(
                "`num_key_value_heads` is {key_heads}; make it divide `num_attention_heads` ({heads})"
            ));
        }
        let attention = 2 * (heads + key_heads) as u128 * self.head_dim as u128;
        let layer = attention + 3 * self.intermediate_size as u128;
        let rows = layer * self.num_hidden_layers as u128 + self.vocab_size as u128;
        check_parameter_count(rows * self.hidden_size as u128)?;
        self.rope.check(self.head_dim)
    }
}

fn even_split(hidden_size: usize, heads: usize) -> Checked<usize> {
    if heads == 0 || !hidden_size.is_multiple_of(heads) {
        return Err(format!(
            "`num_attention_heads` is {heads}; make it divide `hidden_size` ({hidden_size})"
        ));
    }
    Ok(hidden_size / heads)
}

fn padding_row(id: i64, vocab_size: usize) -> Checked<u32> {
    let row = if id < 0 { id.saturating_add_unsigned(vocab_size as u64) } else { id };
    u32::try_from(row).ok().filter(|&row| (row as usize) < vocab_size).ok_or_else(|| {
        format!("`pad_token_id` is {id}; make it null, or less than `vocab_size` ({vocab_size})")
    })
}

#[cfg(test)]
mod tests;
