//! Gemma 3: four norms in each layer, a GELU gate, and sliding and full layers that rotate
//! differently.

use serde_json::{Value, json};

use super::family::{Common, Family, optional_size, windows};
use super::llama::LAYER_NAMES;
use crate::accel::Unary;
use crate::models::decoder::{
    AttentionSpec, DecoderSpec, LayerNames, MlpKind, NormKind, Rope, RopeRules,
};
use crate::models::hf::config_file::{KeyCheck, is_off};
use crate::models::hf::config_keys::{Checked, ConfigKeys};

pub(super) const GEMMA3: Family = Family {
    name: "Gemma3",
    model_type: "gemma3_text",
    defaults,
    key_checks: &[GELU_ALONE, KeyCheck::new("use_bidirectional_attention", is_off, USE_CAUSAL)],
    decoder,
};

pub(super) const ACTIVATION: Unary = Unary::GeluTanh;
pub(super) const GELU_ALONE: KeyCheck = KeyCheck::new(
    "hidden_activation",
    |value| value == "gelu_pytorch_tanh" || value == "gelu_new",
    "use a model with \"gelu_pytorch_tanh\"",
);
pub(super) const USE_CAUSAL: &str = "use a model whose text attention is causal";

const GEMMA_NAMES: LayerNames = LayerNames { mlp_norm: "pre_feedforward_layernorm", ..LAYER_NAMES };

fn defaults() -> Value {
    json!({
        "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-6,
        "tie_word_embeddings": true, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 1,
        "query_pre_attn_scalar": 256, "sliding_window": 4096,
    })
}

/// transformers reads `attn_logit_softcapping` too, and never applies it.
fn decoder(mut common: Common, keys: &mut ConfigKeys) -> Checked<DecoderSpec> {
    add_gemma_traits(&mut common, keys)?;
    let scalar = keys.positive("query_pre_attn_scalar")?;
    let scalar = scalar.ok_or("`query_pre_attn_scalar` is null; make it a number above 0")?;
    common.attention.scale = Some(scalar.powf(-0.5) as f32);
    let period = optional_size(keys, "sliding_window_pattern")?.unwrap_or(6);
    let slides = common
        .layer_types(keys, "sliding_attention", |index| !(index + 1).is_multiple_of(period))?;
    let [full_rope, sliding_rope] = ropes(keys, common.max_positions)?;
    let layer = |window: Option<usize>| {
        let rope = if window.is_some() { &sliding_rope } else { &full_rope };
        common.layer(AttentionSpec { window, ..common.attention.clone() }, Some(rope))
    };
    let layers = windows(keys, &slides)?.into_iter().map(layer).collect::<Checked<_>>()?;
    Ok(DecoderSpec { layers, norm: NormKind::ZeroCenteredRms, ..common.decoder })
}

/// What Gemma 3 and Gemma 4 have in common.
pub(super) fn add_gemma_traits(common: &mut Common, keys: &mut ConfigKeys) -> Checked<()> {
    common.take_attention_bias(keys)?;
    common.attention.qk_norm = true;
    common.mlp.kind = MlpKind::Gated(ACTIVATION);
    common.decoder.names = &GEMMA_NAMES;
    let extras = &mut common.decoder.extras;
    extras.scales_embeddings = true;
    extras.norms_after_branches = true;
    extras.logit_soft_cap = keys.positive("final_logit_softcapping")?.map(|cap| cap as f32);
    Ok(())
}

/// The rotations of the full and of the sliding layers. transformers 5 nests their settings by
/// layer type, and 4 has outer keys, of which `rope_scaling` is for the full layers.
pub(super) fn ropes(keys: &mut ConfigKeys, max_positions: usize) -> Checked<[Rope; 2]> {
    let mut nested = keys.object("rope_parameters")?.unwrap_or_default();
    let mut full = nested.object("full_attention")?.unwrap_or_default();
    let sliding = nested.object("sliding_attention")?.unwrap_or_default();
    let is_scaled = |key| nested.peek(key).is_some_and(|kind| kind != "default");
    if is_scaled("rope_type") || is_scaled("type") {
        return Err("`rope_parameters` has a scaling for no type of layer; nest it in \
                    \"full_attention\" or \"sliding_attention\""
            .into());
    }
    let scaling = keys.object("rope_scaling")?.unwrap_or_default();
    if scaling.peek("type").is_some() && scaling.peek("rope_type").is_none() {
        return Err(
            "transformers ignores a Gemma's `rope_scaling.type`; rename it `rope_type`, or remove \
                    the scaling"
                .into(),
        );
    }
    for (key, value) in scaling.into_unread() {
        full.insert(&key, value);
    }
    let mut rope = |settings: ConfigKeys, theta_key: &str, default_theta: f64| {
        let default_theta = keys.positive(theta_key)?.unwrap_or(default_theta);
        Rope::from_object(settings, max_positions, RopeRules { default_theta, default_share: None })
    };
    Ok([rope(full, "rope_theta", 1e6)?, rope(sliding, "rope_local_base_freq", 1e4)?])
}
