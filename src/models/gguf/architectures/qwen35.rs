//! Qwen3.5.

use super::llama::{ATTENTION, MLP, SIZES, TOKEN_TABLES};
use super::rope::{USUAL_SCALING, add_rope, rotated_width};
use super::{
    Architecture, Hyperparameters, Shapes, TensorRule, USE_HF, count, period_of, rule, same,
};
use crate::models::gguf::conversion::Transform::{
    LogDecay, PlusOne, QueryKeyValueRows, ValueColumns, ValueHeads, ValueRows,
};
use crate::models::gguf::format::Value;
use crate::models::gguf::text_config::{FULL_ATTENTION, TextConfig};
use crate::models::hf::config_keys::Checked;

#[rustfmt::skip]
const NORMS: &[TensorRule] = &[
    rule("model.norm.weight", "output_norm.weight", PlusOne),
    rule("model.layers.{}.input_layernorm.weight", "blk.{}.attn_norm.weight", PlusOne),
    rule("model.layers.{}.post_attention_layernorm.weight", "blk.{}.post_attention_norm.weight", PlusOne),
    rule("model.layers.{}.self_attn.q_norm.weight", "blk.{}.attn_q_norm.weight", PlusOne),
    rule("model.layers.{}.self_attn.k_norm.weight", "blk.{}.attn_k_norm.weight", PlusOne),
];
#[rustfmt::skip]
const GATED_DELTA_NET: &[TensorRule] = &[
    rule("model.layers.{}.linear_attn.in_proj_qkv.weight", "blk.{}.attn_qkv.weight", QueryKeyValueRows),
    rule("model.layers.{}.linear_attn.conv1d.weight", "blk.{}.ssm_conv1d.weight", QueryKeyValueRows),
    rule("model.layers.{}.linear_attn.in_proj_z.weight", "blk.{}.attn_gate.weight", ValueRows),
    rule("model.layers.{}.linear_attn.in_proj_a.weight", "blk.{}.ssm_alpha.weight", ValueHeads),
    rule("model.layers.{}.linear_attn.in_proj_b.weight", "blk.{}.ssm_beta.weight", ValueHeads),
    rule("model.layers.{}.linear_attn.dt_bias", "blk.{}.ssm_dt.bias", ValueHeads),
    rule("model.layers.{}.linear_attn.A_log", "blk.{}.ssm_a", LogDecay),
    same("model.layers.{}.linear_attn.norm.weight", "blk.{}.ssm_norm.weight"),
    rule("model.layers.{}.linear_attn.out_proj.weight", "blk.{}.ssm_out.weight", ValueColumns),
];

pub(super) const QWEN35: Architecture = Architecture {
    name: "qwen35",
    model_types: &["qwen3_5_text"],
    settings: &[
        SIZES,
        &[
            count("linear_conv_kernel_dim", "ssm.conv_kernel"),
            count("linear_key_head_dim", "ssm.state_size"),
            count("linear_value_head_dim", "ssm.state_size"),
            count("linear_num_key_heads", "ssm.group_count"),
            count("linear_num_value_heads", "ssm.time_step_rank"),
        ],
    ],
    tensors: &[TOKEN_TABLES, NORMS, ATTENTION, GATED_DELTA_NET, MLP],
    derive,
};

fn derive(config: &TextConfig, _: &Shapes, parameters: &mut Hyperparameters) -> Checked<()> {
    let value_width = config.count("linear_value_head_dim")?;
    if value_width != config.count("linear_key_head_dim")? {
        return Err(format!(
            "its `linear_value_head_dim` is not its `linear_key_head_dim`, which llama.cpp \
             assumes; {USE_HF}"
        ));
    }
    let inner_size = value_width * config.count("linear_num_value_heads")?;
    parameters.set("ssm.inner_size", Value::count(inner_size));

    let is_full = config.layers_of_type(FULL_ATTENTION);
    let is_hybrid = is_full.contains(&true) && is_full.contains(&false);
    let interval = period_of(&is_full).filter(|_| is_hybrid).ok_or_else(|| {
        format!(
            "its `layer_types` are not linear attention with full attention at a fixed interval, \
             which llama.cpp needs; {USE_HF}"
        )
    })?;
    parameters.set("full_attention_interval", Value::count(interval));

    let rope = config.rope(FULL_ATTENTION);
    let width = rotated_width(config, &rope)?;
    // The pairs take the three axes of an image's positions in turn, and text has the same position
    // on all three. llama.cpp does not rotate a pair that is outside these sections.
    let pairs = (width / 2) as i32;
    let sections = [(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0];
    parameters.set("rope.dimension_sections", Value::integers(sections));
    add_rope(&rope, width, USUAL_SCALING, parameters)
}
