//! SmolLM3: Llama with no rotation in some layers.

use serde_json::{Value, json};

use super::family::{Common, Family, size, windows};
use super::llama::{SILU_ALONE, WHOLE_HEADS};
use crate::models::decoder::{AttentionSpec, DecoderSpec, Rope, RopeRules};
use crate::models::hf::config_file::refusal;
use crate::models::hf::config_keys::{Checked, ConfigKeys};

pub(super) const SMOLLM3: Family = Family {
    name: "SmolLM3",
    model_type: "smollm3",
    defaults,
    key_checks: &[SILU_ALONE, WHOLE_HEADS],
    decoder,
};

const ROPE_RULES: RopeRules = RopeRules { default_theta: 2e6, default_share: None };

fn defaults() -> Value {
    json!({
        "vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 11008,
        "num_hidden_layers": 36, "num_attention_heads": 16, "num_key_value_heads": 4,
        "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "tie_word_embeddings": true,
        "pad_token_id": 128_004, "bos_token_id": 128_000, "eos_token_id": 128_001,
        "no_rope_layer_interval": 4,
    })
}

fn decoder(mut common: Common, keys: &mut ConfigKeys) -> Checked<DecoderSpec> {
    common.take_attention_bias(keys)?;
    common.mlp.bias = keys.flag("mlp_bias")?.unwrap_or(false);
    let rope = Rope::take_from(keys, common.max_positions, ROPE_RULES)?;
    let rotates = rotating_layers(keys, common.layer_count)?;
    let has_window =
        keys.flag("use_sliding_window")? == Some(true) && keys.peek("sliding_window").is_some();
    let slides =
        common.layer_types(keys, "sliding_attention", |index| has_window && !rotates[index])?;
    let layer = |(window, rotates): (Option<usize>, bool)| {
        common.layer(AttentionSpec { window, ..common.attention.clone() }, rotates.then_some(&rope))
    };
    let layers =
        windows(keys, &slides)?.into_iter().zip(rotates).map(layer).collect::<Checked<_>>()?;
    Ok(DecoderSpec { layers, ..common.decoder })
}

/// Despite its name, `no_rope_layers` has a 1 for each layer that does rotate.
fn rotating_layers(keys: &mut ConfigKeys, layer_count: usize) -> Checked<Vec<bool>> {
    let Some(listed) = keys.peek("no_rope_layers") else {
        let interval = size(keys, "no_rope_layer_interval")?;
        return Ok((1..=layer_count).map(|number| !number.is_multiple_of(interval)).collect());
    };
    let as_flag = |item: &Value| item.as_bool().or(item.as_u64().map(|number| number != 0));
    let first_items = listed.as_array().and_then(|items| items.get(..layer_count));
    first_items
        .and_then(|items| items.iter().map(as_flag).collect())
        .ok_or_else(|| refusal("no_rope_layers", listed, "list a 0 or a 1 for each layer"))
}
