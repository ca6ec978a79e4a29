//! A Llama's `config.json`, read and written.

use std::path::Path;

use serde_json::{Map, Value, json};

use super::rope::{Rope, RopeFrequencies};
use super::unsupported::refuse_unsupported;
use crate::models::config_keys::{Checked, ConfigKeys};
use crate::text_file::{bad_file, is_listed, read_text};
use crate::{Error, Result};

const CONFIG_LIMIT_BYTES: u64 = 1 << 20;
const MAX_WIDTH: usize = 1 << 24;
const MAX_LAYERS: usize = 1 << 12;
const MAX_POSITIONS: usize = 1 << 31;
const MAX_PARAMETERS: u128 = 1 << 41;

/// Keys that an export sets itself, or that would be untrue of it.
const NOT_CARRIED_OVER: &[&str] = &[
    "_name_or_path",
    "architectures",
    "dtype",
    "hidden_act",
    "model_type",
    "pretraining_tp",
    "torch_dtype",
    "transformers_version",
    "transformers_weights",
];

/// The shape and settings of a Llama model, under the names that transformers uses.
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
    /// Whether the four attention projections have biases.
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
    pub fn from_folder(folder: &Path) -> Result<Self> {
        const WHAT: &str = "model config";
        let path = folder.join("config.json");
        if folder.is_dir() && !is_listed(&path) {
            return Err(bad_file("model folder", folder, missing_config_problem(folder)));
        }
        let mut config = Self::parse(&read_text(&path, WHAT, CONFIG_LIMIT_BYTES)?)
            .map_err(|problem| bad_file(WHAT, &path, problem))?;

        let path = folder.join("generation_config.json");
        if is_listed(&path) {
            let mut end_tokens = ConfigKeys::parse(&read_text(&path, WHAT, CONFIG_LIMIT_BYTES)?)
                .and_then(|mut keys| keys.token_ids("eos_token_id", &[]))
                .map_err(|problem| bad_file(WHAT, &path, problem))?;
            end_tokens.retain(|id| !config.eos_token_ids.contains(id));
            config.eos_token_ids.extend(end_tokens);
        }
        Ok(config)
    }

    /// The `config.json` of an f32 export, in a form that transformers 4 and 5 both read.
    pub fn to_json(&self) -> String {
        let mut keys = json!({
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "dtype": "float32",
            "torch_dtype": "float32",
            "hidden_act": "silu",
            "vocab_size": self.vocab_size,
            "hidden_size": self.hidden_size,
            "intermediate_size": self.intermediate_size,
            "num_hidden_layers": self.num_hidden_layers,
            "num_attention_heads": self.num_attention_heads,
            "num_key_value_heads": self.num_key_value_heads,
            "head_dim": self.head_dim,
            "max_position_embeddings": self.max_position_embeddings,
            "rms_norm_eps": shortest_decimal(self.rms_norm_eps),
            "initializer_range": shortest_decimal(self.initializer_range),
            "attention_dropout": shortest_decimal(self.attention_dropout),
            "tie_word_embeddings": self.tie_word_embeddings,
            "attention_bias": self.attention_bias,
            "mlp_bias": self.mlp_bias,
            "pad_token_id": self.pad_token_id,
            "bos_token_id": self.bos_token_id,
            "eos_token_id": match self.eos_token_ids.as_slice() {
                [] => Value::Null,
                [id] => json!(id),
                ids => json!(ids),
            },
        });
        self.rope.write_keys(&mut keys);
        for (key, value) in &self.other_keys {
            keys[key] = value.clone();
        }
        keys.sort_all_objects();
        format!("{keys:#}\n")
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

    fn parse(text: &str) -> Checked<Self> {
        let mut keys = ConfigKeys::parse(text)?;
        refuse_unsupported(&keys)?;
        keys.discard(NOT_CARRIED_OVER);
        let vocab_size = keys.count("vocab_size")?.unwrap_or(32000);
        let hidden_size = keys.count("hidden_size")?.unwrap_or(4096);
        let heads = keys.count("num_attention_heads")?.unwrap_or(32);
        let max_position_embeddings = keys.count("max_position_embeddings")?.unwrap_or(2048);
        let config = Self {
            vocab_size,
            hidden_size,
            intermediate_size: keys.count("intermediate_size")?.unwrap_or(11008),
            num_hidden_layers: keys.count("num_hidden_layers")?.unwrap_or(32),
            num_attention_heads: heads,
            num_key_value_heads: keys.count("num_key_value_heads")?.unwrap_or(heads),
            head_dim: keys.count("head_dim")?.map_or_else(|| even_split(hidden_size, heads), Ok)?,
            max_position_embeddings,
            rms_norm_eps: keys.number("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            initializer_range: keys.number("initializer_range")?.unwrap_or(0.02) as f32,
            attention_dropout: keys.number("attention_dropout")?.unwrap_or(0.0) as f32,
            tie_word_embeddings: keys.flag("tie_word_embeddings")?.unwrap_or(false),
            attention_bias: keys.flag("attention_bias")?.unwrap_or(false),
            mlp_bias: keys.flag("mlp_bias")?.unwrap_or(false),
            pad_token_id: keys
                .integer("pad_token_id")?
                .map(|id| padding_row(id, vocab_size))
                .transpose()?,
            bos_token_id: keys.token_ids("bos_token_id", &[1])?.first().copied(),
            eos_token_ids: keys.token_ids("eos_token_id", &[2])?,
            rope: Rope::take_from(&mut keys, max_position_embeddings)?,
            other_keys: keys.into_unread(),
        };
        config.check()?;
        Ok(config)
    }

    fn check(&self) -> Checked<()> {
        self.check_sizes()?;
        for (key, value) in [
            ("rms_norm_eps", self.rms_norm_eps),
            ("initializer_range", self.initializer_range),
            ("attention_dropout", self.attention_dropout),
        ] {
            if !(0.0..=1.0).contains(&value) {
                return Err(format!("`{key}` is {value}; make it a number from 0 to 1"));
            }
        }
        if self.attention_dropout == 1.0 {
            return Err("`attention_dropout` is 1, which drops everything; make it smaller".into());
        }
        if let Some(id) = self.pad_token_id {
            padding_row(id.into(), self.vocab_size)?;
        }
        self.rope.check(self.head_dim)
    }

    fn check_sizes(&self) -> Checked<()> {
        let (heads, key_heads) = (self.num_attention_heads, self.num_key_value_heads);
        for (key, value, limit) in [
            ("vocab_size", self.vocab_size, MAX_WIDTH),
            ("hidden_size", self.hidden_size, MAX_WIDTH),
            ("intermediate_size", self.intermediate_size, MAX_WIDTH),
            ("num_hidden_layers", self.num_hidden_layers, MAX_LAYERS),
            ("num_attention_heads", heads, MAX_WIDTH),
            ("num_key_value_heads", key_heads, MAX_WIDTH),
            ("head_dim", self.head_dim, MAX_WIDTH),
            ("max_position_embeddings", self.max_position_embeddings, MAX_POSITIONS),
        ] {
            if !(1..=limit).contains(&value) {
                return Err(format!("`{key}` is {value}; make it a number from 1 to {limit}"));
            }
        }
        if !heads.is_multiple_of(key_heads) {
            return Err(format!(
                "`num_key_value_heads` is {key_heads}; make it divide `num_attention_heads` ({heads})"
            ));
        }
        let attention = 2 * (heads + key_heads) as u128 * self.head_dim as u128;
        let layer = attention + 3 * self.intermediate_size as u128;
        let rows = layer * self.num_hidden_layers as u128 + self.vocab_size as u128;
        let parameters = rows * self.hidden_size as u128;
        if parameters > MAX_PARAMETERS {
            return Err(format!(
                "its sizes make {parameters} parameters, past the limit of {MAX_PARAMETERS}; \
                 check them for a typing mistake"
            ));
        }
        Ok(())
    }
}

fn bad_config(problem: String) -> Error {
    Error::Input(format!("cannot use the model config: {problem}"))
}

fn missing_config_problem(folder: &Path) -> String {
    let exported = folder.join("model");
    if exported.join("config.json").is_file() {
        format!("it has no config.json; did you mean {}?", exported.display())
    } else if folder.join("adapter_config.json").is_file() {
        "it holds an adapter and no config.json; merge the adapter into its base model".into()
    } else {
        "it has no config.json; name a folder in the form that transformers saves".into()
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

/// Writes `1e-5` where a plain cast would write `9.999999747378752e-6`.
fn shortest_decimal(value: f32) -> f64 {
    value.to_string().parse().unwrap_or(value.into())
}

#[cfg(test)]
mod tests;
