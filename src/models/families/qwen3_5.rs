//! Qwen3.5: Gated DeltaNet in most layers, and gated attention with a partial rotation in the rest.

use serde_json::{Value, json};

use super::family::{Common, Family, optional_size, size, size_up_to};
use super::llama::SILU_ALONE;
use crate::models::decoder::{
    AttentionSpec, DecoderSpec, DeltaNetSpec, LayerSpec, MixerSpec, NormKind, Rope, RopeRules,
};
use crate::models::hf::config_keys::{Checked, ConfigKeys};

pub(super) const QWEN3_5: Family = Family {
    name: "Qwen3_5",
    model_type: "qwen3_5_text",
    defaults,
    key_checks: &[SILU_ALONE],
    decoder,
};

const ROPE_RULES: RopeRules = RopeRules { default_theta: 1e4, default_share: Some(0.25) };
const MAX_CONVOLUTION_TAPS: usize = 64;

fn defaults() -> Value {
    json!({
        "vocab_size": 248_320, "hidden_size": 4096, "intermediate_size": 12288,
        "num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
        "tie_word_embeddings": false, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
    })
}

fn decoder(mut common: Common, keys: &mut ConfigKeys) -> Checked<DecoderSpec> {
    common.take_attention_bias(keys)?;
    let rope = Rope::take_from(keys, common.max_positions, ROPE_RULES)?;
    let attention = AttentionSpec { qk_norm: true, output_gate: true, ..common.attention.clone() };
    let full = common.layer(attention, Some(&rope))?;
    let linear = LayerSpec { mixer: MixerSpec::DeltaNet(delta_net(keys)?), mlp: common.mlp };

    let period = optional_size(keys, "full_attention_interval")?.unwrap_or(4);
    let are_linear = common
        .layer_types(keys, "linear_attention", |index| !(index + 1).is_multiple_of(period))?;
    let layer = |is_linear| if is_linear { linear.clone() } else { full.clone() };
    let layers = are_linear.into_iter().map(layer).collect();
    Ok(DecoderSpec { layers, norm: NormKind::ZeroCenteredRms, ..common.decoder })
}

fn delta_net(keys: &mut ConfigKeys) -> Checked<DeltaNetSpec> {
    let key_heads = size(keys, "linear_num_key_heads")?;
    let value_heads = size(keys, "linear_num_value_heads")?;
    if !value_heads.is_multiple_of(key_heads) {
        return Err(format!(
            "`linear_num_key_heads` is {key_heads}; make it divide `linear_num_value_heads` \
             ({value_heads})"
        ));
    }
    Ok(DeltaNetSpec {
        key_heads,
        value_heads,
        key_head_dim: size(keys, "linear_key_head_dim")?,
        value_head_dim: size(keys, "linear_value_head_dim")?,
        convolution_taps: size_up_to(keys, "linear_conv_kernel_dim", MAX_CONVOLUTION_TAPS)?,
    })
}
