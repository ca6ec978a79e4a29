//! Gemma 4: Gemma 3 with plain norms, wider heads in the full layers, late layers that reuse
//! earlier keys and values, and an embedding for each layer.

use serde_json::{Value, json};

use super::family::{Common, Family, optional_size, size, windows};
use super::gemma3::{ACTIVATION, GELU_ALONE, USE_CAUSAL, add_gemma_traits, ropes};
use super::llama::check_head_groups;
use crate::models::decoder::{AttentionSpec, DecoderSpec, PerLayerInputSpec, Projections};
use crate::models::hf::config_file::{KeyCheck, is_off};
use crate::models::hf::config_keys::{Checked, ConfigKeys};

pub(super) const GEMMA4: Family =
    Family { name: "Gemma4", model_type: "gemma4_text", defaults, key_checks: KEY_CHECKS, decoder };

/// The models with no embeddings for each layer, which transformers has as a class of their own.
pub(super) const GEMMA4_UNIFIED: Family = Family {
    name: "Gemma4Unified",
    model_type: "gemma4_unified_text",
    defaults: unified_defaults,
    decoder: |common, keys| {
        keys.discard(&["hidden_size_per_layer_input"]);
        decoder(common, keys)
    },
    ..GEMMA4
};

const KEY_CHECKS: &[KeyCheck] = &[
    KeyCheck::new("enable_moe_block", is_off, "gradmesh computes no experts, so use a dense model"),
    KeyCheck::new(
        "use_bidirectional_attention",
        |value| value == "vision" || is_off(value),
        USE_CAUSAL,
    ),
    GELU_ALONE,
];
/// By default, the last of every so many layers has full attention.
const LAYER_PERIOD: usize = 6;

fn defaults() -> Value {
    json!({
        "vocab_size": 262_144, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-6,
        "tie_word_embeddings": true, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 1,
        "sliding_window": 512, "vocab_size_per_layer_input": 262_144,
        "hidden_size_per_layer_input": 256, "rope_parameters": default_ropes(),
    })
}

fn unified_defaults() -> Value {
    let mut keys = defaults();
    keys["max_position_embeddings"] = json!(262_144);
    keys["sliding_window"] = json!(1024);
    keys["hidden_size_per_layer_input"] = json!(0);
    keys
}

fn default_ropes() -> Value {
    json!({
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    })
}

fn decoder(mut common: Common, keys: &mut ConfigKeys) -> Checked<DecoderSpec> {
    add_gemma_traits(&mut common, keys)?;
    (common.attention.value_norm, common.attention.scale) = (true, Some(1.0));
    common.decoder.extras.layer_scalars = true;
    common.decoder.extras.per_layer_inputs = per_layer_inputs(keys, &common.decoder)?;

    let mut slides = common.layer_types(keys, "sliding_attention", |index| {
        !(index + 1).is_multiple_of(LAYER_PERIOD)
    })?;
    // transformers overrules the config here.
    slides[common.layer_count - 1] = false;
    let mut attentions = attentions(&common, keys, &slides)?;
    share_keys_and_values(&mut attentions, keys.count("num_kv_shared_layers")?.unwrap_or(0))?;

    if keys.peek("rope_parameters").is_none() {
        keys.insert("rope_parameters", default_ropes());
    }
    let [full_rope, sliding_rope] = ropes(keys, common.max_positions)?;
    let widens_mlp = keys.flag("use_double_wide_mlp")?.unwrap_or(false);
    let mut layers = Vec::new();
    for (attention, slides) in attentions.into_iter().zip(slides) {
        let shares = matches!(attention.projections, Projections::SharedFrom(_));
        let mut layer =
            common.layer(attention, Some(if slides { &sliding_rope } else { &full_rope }))?;
        if shares && widens_mlp {
            layer.mlp.intermediate_size *= 2;
        }
        layers.push(layer);
    }
    Ok(DecoderSpec { layers, ..common.decoder })
}

fn per_layer_inputs(
    keys: &mut ConfigKeys,
    decoder: &DecoderSpec,
) -> Checked<Option<PerLayerInputSpec>> {
    if keys.peek("hidden_size_per_layer_input").is_none_or(|width| width == 0) {
        return Ok(None);
    }
    let width = size(keys, "hidden_size_per_layer_input")?;
    let vocab_size = size(keys, "vocab_size_per_layer_input")?;
    if vocab_size < decoder.vocab_size {
        return Err(format!(
            "`vocab_size_per_layer_input` is {vocab_size}, so some tokens have no row; make it \
             `vocab_size` ({})",
            decoder.vocab_size
        ));
    }
    Ok(Some(PerLayerInputSpec { vocab_size, width, activation: ACTIVATION }))
}

/// Each layer's attention, as if it had keys and values of its own.
fn attentions(
    common: &Common,
    keys: &mut ConfigKeys,
    slides: &[bool],
) -> Checked<Vec<AttentionSpec>> {
    let mut full = common.attention.clone();
    if keys.flag("attention_k_eq_v")? == Some(true) {
        full.projections = Projections::KeysAsValues;
    }
    // The releases have these keys, and transformers saves `per_layer_config` in their place.
    if !keys.contains("per_layer_config") {
        full.head_dim = optional_size(keys, "global_head_dim")?.unwrap_or(512);
        let heads = optional_size(keys, "num_global_key_value_heads")?;
        if let (Some(heads), Projections::KeysAsValues) = (heads, full.projections) {
            full.key_value_heads = heads;
        }
    }
    let by_window = |window: Option<usize>| match window {
        Some(_) => AttentionSpec { window, ..common.attention.clone() },
        None => full.clone(),
    };
    let mut attentions = Vec::from_iter(windows(keys, slides)?.into_iter().map(by_window));
    if let Some(overrides) = keys.object("per_layer_config")? {
        apply_overrides(&mut attentions, overrides)?;
    }
    for attention in &attentions {
        check_head_groups(attention.query_heads, attention.key_value_heads)?;
    }
    Ok(attentions)
}

/// `overrides` has an object for some layers, by their indices.
fn apply_overrides(attentions: &mut [AttentionSpec], mut overrides: ConfigKeys) -> Checked<()> {
    for index in overrides.clone().into_unread().keys() {
        let Some(attention) = index.parse().ok().and_then(|index: usize| attentions.get_mut(index))
        else {
            return Err(format!("{} names no layer; remove it", overrides.name(index)));
        };
        let mut layer = overrides.object(index)?.unwrap_or_default();
        attention.head_dim = optional_size(&mut layer, "head_dim")?.unwrap_or(attention.head_dim);
        attention.key_value_heads =
            optional_size(&mut layer, "num_key_value_heads")?.unwrap_or(attention.key_value_heads);
        if let Some(key) = layer.clone().into_unread().keys().next() {
            let key = layer.name(key);
            return Err(format!(
                "{key} is not supported; use a model whose layers differ only in their heads"
            ));
        }
    }
    Ok(())
}

/// Each of the last `count` layers reuses the last earlier layer of its type.
fn share_keys_and_values(attentions: &mut [AttentionSpec], count: usize) -> Checked<()> {
    let (owners, sharers) = attentions.split_at_mut(attentions.len().saturating_sub(count));
    for sharer in sharers {
        let source = owners.iter().rposition(|owner| owner.window == sharer.window);
        let heads = |attention: &AttentionSpec| (attention.key_value_heads, attention.head_dim);
        let Some(source) = source.filter(|&source| heads(&owners[source]) == heads(sharer)) else {
            return Err(format!(
                "`num_kv_shared_layers` is {count}, which leaves a layer with no earlier one of \
                 its type and heads to share with; make it smaller"
            ));
        };
        sharer.projections = Projections::SharedFrom(source);
    }
    Ok(())
}
