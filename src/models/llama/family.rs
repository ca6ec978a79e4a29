//! How Mistral, Qwen2 and Qwen3 differ from Llama, and what none of them may ask for.

use serde_json::Value;

use crate::models::config_file::{Rule, all_are, check_class, is_off, refusal, refuse_unsupported};
use crate::models::config_keys::{Checked, ConfigKeys};

const USE_PLAIN_ROPE: &str = "use a model that rotates the two halves of each whole head";
const USE_FULL_ATTENTION: &str = "use a model with full causal attention in every layer";

const RULES: &[Rule] = &[
    ("hidden_act", |value| value == "silu" || value == "swish", "use a model with \"silu\""),
    ("partial_rotary_factor", |value| value == 1.0, USE_PLAIN_ROPE),
    ("rope_interleaved", is_off, USE_PLAIN_ROPE),
    ("rope_traditional", is_off, USE_PLAIN_ROPE),
    ("attention_chunk_size", is_off, USE_FULL_ATTENTION),
];
const LLAMA_RULES: &[Rule] = &[
    ("layer_types", |value| all_are(value, "full_attention"), USE_FULL_ATTENTION),
    ("use_sliding_window", is_off, USE_FULL_ATTENTION),
];
/// With this key, transformers takes the model for another family.
const MISTRAL_RULES: &[Rule] = &[("layer_types", |_| false, "use a MistralForCausalLM model")];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    Llama,
    /// Every layer has the sliding window.
    Mistral,
    /// Queries, keys and values have biases.
    Qwen2,
    /// Each head of the queries and keys is normalised.
    Qwen3,
}

/// The keys that a query sees, its own included, in the layers that do not see all.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Window {
    size: usize,
    first_layer: usize,
    /// By layer, if the config lists which have it.
    listed: Vec<bool>,
}

impl Window {
    pub fn of_layer(&self, layer: usize) -> Option<usize> {
        self.listed.get(layer).copied().unwrap_or(layer >= self.first_layer).then_some(self.size)
    }
}

impl Family {
    /// The config's, unless it asks for arithmetic that this code does not do.
    pub fn of(keys: &ConfigKeys) -> Checked<Self> {
        let all = [Self::Llama, Self::Mistral, Self::Qwen2, Self::Qwen3];
        let family = match keys.peek("model_type") {
            Some(given) => {
                all.into_iter().find(|own| *given == own.model_type()).ok_or_else(|| {
                    refusal(
                        "model_type",
                        given,
                        "gradmesh has llama, mistral, qwen2, qwen3 and gpt2",
                    )
                })?
            }
            None if keys.peek("architectures").is_some() => Self::Llama,
            None => return Err("it has no `model_type`; add one, such as \"llama\"".into()),
        };
        check_class(keys, [&family.class(), &format!("{family:?}Model")])?;
        refuse_unsupported(keys, RULES).map(|()| family)
    }

    pub fn model_type(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn class(self) -> String {
        format!("{self:?}ForCausalLM")
    }

    /// What transformers takes for the vocabulary, the MLP's width and the positions.
    pub fn default_sizes(self) -> [usize; 3] {
        match self {
            Self::Llama => [32000, 11008, 2048],
            Self::Mistral => [32000, 14336, 131_072],
            Self::Qwen2 | Self::Qwen3 => [151_936, 22016, 32768],
        }
    }

    pub fn default_key_value_heads(self) -> Option<usize> {
        match self {
            Self::Llama => None,
            Self::Mistral => Some(8),
            Self::Qwen2 | Self::Qwen3 => Some(32),
        }
    }

    /// The start and the end tokens.
    pub fn default_tokens(self) -> [&'static [u32]; 2] {
        if matches!(self, Self::Llama | Self::Mistral) { [&[1], &[2]] } else { [&[], &[]] }
    }

    /// The values of `attention_bias` and `mlp_bias`, where the family has no such key.
    pub fn fixed_biases(self) -> [Option<bool>; 2] {
        match self {
            Self::Llama => [None, None],
            Self::Mistral => [Some(false), Some(false)],
            Self::Qwen2 => [Some(true), Some(false)],
            Self::Qwen3 => [None, Some(false)],
        }
    }

    /// It reads a copy of the keys, so that they stay for the export.
    pub fn window(self, mut keys: ConfigKeys, layers: usize) -> Checked<Option<Window>> {
        if self == Self::Llama {
            return refuse_any_window(&keys).map(|()| None);
        }
        let default = (!keys.contains("sliding_window")).then_some(4096);
        let size = keys.count("sliding_window")?.or(default);
        let (size, first_layer, listed) = if self == Self::Mistral {
            refuse_unsupported(&keys, MISTRAL_RULES)?;
            (size, 0, Vec::new())
        } else {
            let is_used = keys.flag("use_sliding_window")? == Some(true);
            let listed = keys.peek("layer_types").map(|own| sliding_layers(own, layers));
            let first_layer = keys.count("max_window_layers")?.unwrap_or(28);
            (size.filter(|_| is_used), first_layer, listed.transpose()?.unwrap_or_default())
        };
        match size {
            Some(0) => Err("`sliding_window` is 0; make it null, or 1 or more".into()),
            None if listed.contains(&true) => {
                Err("`layer_types` has a sliding layer, and there is no `sliding_window` in use"
                    .into())
            }
            size => Ok(size.map(|size| Window { size, first_layer, listed })),
        }
    }
}

fn sliding_layers(types: &Value, layers: usize) -> Checked<Vec<bool>> {
    let slides = |own: &Value| match own.as_str()? {
        "full_attention" => Some(false),
        "sliding_attention" => Some(true),
        _ => None,
    };
    let listed = types.as_array().filter(|own| own.len() == layers);
    let mend = "list \"full_attention\" or \"sliding_attention\" for each layer";
    listed.and_then(|own| own.iter().map(slides).collect()).ok_or(refusal(
        "layer_types",
        types,
        mend,
    ))
}

/// Models converted from Mistral or Qwen keep a window that is off, or that spans everything.
fn refuse_any_window(keys: &ConfigKeys) -> Checked<()> {
    refuse_unsupported(keys, LLAMA_RULES)?;
    let Some(window) = keys.peek("sliding_window") else { return Ok(()) };
    let longest = keys.peek("max_position_embeddings").and_then(Value::as_f64);
    let spans_all = longest.is_some() && window.as_f64() >= longest;
    match spans_all || keys.peek("use_sliding_window").is_some() {
        true => Ok(()),
        false => Err(refusal("sliding_window", window, USE_FULL_ATTENTION)),
    }
}
