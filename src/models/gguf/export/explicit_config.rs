//! A model's config with its layers' settings spelt out.
//!
//! A `config.json` can give these in several forms, or leave them to its family's defaults. The
//! decoder that was built from it has them in one form.

use serde_json::{Value, json};

use crate::models::decoder::{AttentionSpec, DecoderSpec, LayerSpec, Projections};
use crate::models::gguf::text_config::{FULL_ATTENTION, SLIDING_ATTENTION, TextConfig};

/// `keys` are those of a text model, which has the decoder `spec`.
pub(super) fn explicit_config(mut keys: Value, spec: &DecoderSpec) -> TextConfig {
    let attentions = Vec::from_iter(spec.layers.iter().filter_map(LayerSpec::attention));
    let layer_type = |layer: &LayerSpec| match layer.attention() {
        Some(AttentionSpec { window: Some(_), .. }) => SLIDING_ATTENTION,
        Some(_) => FULL_ATTENTION,
        None => "linear_attention",
    };
    keys["layer_types"] = spec.layers.iter().map(layer_type).collect();
    if let Some(window) = attentions.iter().find_map(|attention| attention.window) {
        keys["sliding_window"] = json!(window);
    }

    let rope = |slides: bool| {
        let of_type = attentions.iter().filter(|attention| attention.window.is_some() == slides);
        of_type.flat_map(|attention| &attention.rotation).next().map(|by| by.rope.settings())
    };
    keys["rope_parameters"] =
        json!({FULL_ATTENTION: rope(false).or(rope(true)), SLIDING_ATTENTION: rope(true)});
    let rotates = |attention: &&AttentionSpec| u8::from(attention.rotation.is_some());
    keys["no_rope_layers"] = attentions.iter().map(rotates).collect();

    if let Some(first) = attentions.first() {
        keys["num_key_value_heads"] = json!(first.key_value_heads);
    }
    let shares =
        |attention: &&&AttentionSpec| matches!(attention.projections, Projections::SharedFrom(_));
    keys["num_kv_shared_layers"] = json!(attentions.iter().filter(shares).count());
    keys["hidden_size_per_layer_input"] =
        json!(spec.extras.per_layer_inputs.map_or(0, |inputs| inputs.width));
    TextConfig::new(keys)
}
