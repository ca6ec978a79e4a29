//! The config keys that ask for arithmetic that the Llama code does not do.

use serde_json::Value;

use crate::models::config_keys::{Checked, ConfigKeys, excerpt};

/// A key, a test for its harmless values, and what to do about the others.
type Rule = (&'static str, fn(&Value) -> bool, &'static str);

const USE_LLAMA: &str = "use a LlamaForCausalLM model";
const USE_UNQUANTIZED: &str = "use the model's unquantized weights";
const USE_PLAIN_ROPE: &str = "use a model that rotates the two halves of each whole head";
const USE_FULL_ATTENTION: &str = "use a model with full causal attention in every layer";

const RULES: &[Rule] = &[
    ("model_type", |value| value == "llama", USE_LLAMA),
    (
        "architectures",
        |value| all_are(value, "LlamaForCausalLM") || all_are(value, "LlamaModel"),
        USE_LLAMA,
    ),
    (
        "auto_map",
        is_off,
        "gradmesh runs no custom code, so remove the key if this is a plain Llama",
    ),
    ("hidden_act", |value| value == "silu" || value == "swish", "use a model with \"silu\""),
    ("quantization_config", is_off, USE_UNQUANTIZED),
    ("quantization", is_off, USE_UNQUANTIZED),
    ("compression_config", is_off, USE_UNQUANTIZED),
    ("partial_rotary_factor", |value| value == 1.0, USE_PLAIN_ROPE),
    ("rope_interleaved", is_off, USE_PLAIN_ROPE),
    ("rope_traditional", is_off, USE_PLAIN_ROPE),
    ("is_causal", |value| value == true, USE_FULL_ATTENTION),
    ("layer_types", |value| all_are(value, "full_attention"), USE_FULL_ATTENTION),
    ("attention_chunk_size", is_off, USE_FULL_ATTENTION),
    ("use_sliding_window", is_off, USE_FULL_ATTENTION),
    ("is_encoder_decoder", is_off, USE_LLAMA),
    ("add_cross_attention", is_off, USE_LLAMA),
    ("pruned_heads", is_off, "use a model whose layers all have one shape"),
    ("per_layer_config", is_off, "use a model whose layers all have one shape"),
    (
        "transformers_weights",
        |value| value == "model.safetensors" || value == "model.safetensors.index.json",
        "rename the weights to model.safetensors and remove the key",
    ),
];

/// Names the first key that is set to something unsupported.
pub(super) fn refuse_unsupported(keys: &ConfigKeys) -> Checked<()> {
    let refusal = |key: &str, value: &Value, mend: &str| {
        Err(format!("`{key}` is {}, which is not supported; {mend}", excerpt(value)))
    };
    if keys.peek("model_type").is_none() && keys.peek("architectures").is_none() {
        return Err("it has no `model_type`; add \"model_type\": \"llama\" if it is a Llama".into());
    }
    for (key, is_harmless, mend) in RULES {
        if let Some(value) = keys.peek(key).filter(|value| !is_harmless(value)) {
            return refusal(key, value, mend);
        }
    }
    // Models converted from Mistral or Qwen keep a window that is off, or that spans everything.
    if let Some(window) = keys.peek("sliding_window") {
        let longest = keys.peek("max_position_embeddings").and_then(Value::as_f64);
        let spans_all = longest.is_some() && window.as_f64() >= longest;
        if !spans_all && keys.peek("use_sliding_window").is_none() {
            return refusal("sliding_window", window, USE_FULL_ATTENTION);
        }
    }
    Ok(())
}

fn is_off(value: &Value) -> bool {
    value == false || value.as_object().is_some_and(|entries| entries.is_empty())
}

/// Ignores case, since the first conversions wrote `LLaMAForCausalLM`.
fn all_are(list: &Value, name: &str) -> bool {
    let matches = |item: &Value| item.as_str().is_some_and(|text| text.eq_ignore_ascii_case(name));
    list.as_array().is_some_and(|items| items.iter().all(matches))
}
