//! Phi-3 and Phi-4-mini: Llama with fused projections, and a rotation of part of each head.

use serde_json::{Value, json};

use super::family::{Common, Family, fraction, windows};
use super::llama::SILU_ALONE;
use crate::accel::Unary;
use crate::models::decoder::{AttentionSpec, DecoderSpec, MlpKind, Projections, Rope, RopeRules};
use crate::models::hf::config_keys::{Checked, ConfigKeys};

pub(super) const PHI3: Family =
    Family { name: "Phi3", model_type: "phi3", defaults, key_checks: &[SILU_ALONE], decoder };

const ROPE_RULES: RopeRules = RopeRules { default_theta: 1e4, default_share: Some(1.0) };

fn defaults() -> Value {
    json!({
        "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192,
        "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
        "tie_word_embeddings": false, "pad_token_id": 32000, "bos_token_id": 1,
        "eos_token_id": 32000,
    })
}

fn decoder(mut common: Common, keys: &mut ConfigKeys) -> Checked<DecoderSpec> {
    rename_long_rope(keys);
    let rope = Rope::take_from(keys, common.max_positions, ROPE_RULES)?;
    let slides = keys.peek("sliding_window").is_some();
    let attention = AttentionSpec {
        projections: Projections::Fused,
        window: windows(keys, &[slides])?[0],
        ..common.attention.clone()
    };
    common.mlp.kind = MlpKind::FusedGated(Unary::Silu);
    Ok(DecoderSpec {
        layers: vec![common.layer(attention, Some(&rope))?; common.layer_count],
        // transformers reads `embd_pdrop` too, and never applies it.
        residual_dropout: Some(fraction(keys, "resid_pdrop", 0.0)?),
        ..common.decoder
    })
}

/// The first releases call LongRoPE "su" or "yarn".
fn rename_long_rope(keys: &mut ConfigKeys) {
    for key in ["rope_scaling", "rope_parameters"] {
        let Some(mut settings) = keys.peek(key).cloned() else { continue };
        let kind = settings.get("rope_type").or(settings.get("type"));
        if kind.is_some_and(|kind| kind == "su" || kind == "yarn") {
            settings["rope_type"] = json!("longrope");
            keys.insert(key, settings);
        }
    }
}
