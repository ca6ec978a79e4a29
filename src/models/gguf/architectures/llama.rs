//! Llama, and the architectures that differ little from it.

use super::rope::{USUAL_SCALING, add_rope, rotated_width};
use super::{
    Architecture, Hyperparameters, Setting, Shapes, TensorRule, USE_HF, count, float, rule, same,
};
use crate::models::gguf::conversion::Transform::RotaryPairs;
use crate::models::gguf::format::Value;
use crate::models::gguf::text_config::{FULL_ATTENTION, SLIDING_ATTENTION, TextConfig};
use crate::models::hf::config_keys::Checked;

pub(super) const SIZES: &[Setting] = &[
    count("vocab_size", "vocab_size"),
    count("num_hidden_layers", "block_count"),
    count("max_position_embeddings", "context_length"),
    count("hidden_size", "embedding_length"),
    count("intermediate_size", "feed_forward_length"),
    count("num_attention_heads", "attention.head_count"),
    count("num_key_value_heads", "attention.head_count_kv"),
    count("head_dim", "attention.key_length"),
    count("head_dim", "attention.value_length"),
    float("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
];

pub(super) const TOKEN_TABLES: &[TensorRule] = &[
    same("model.embed_tokens.weight", "token_embd.weight"),
    same("lm_head.weight", "output.weight"),
];
const NORMS: &[TensorRule] = &[
    same("model.norm.weight", "output_norm.weight"),
    same("model.layers.{}.input_layernorm.weight", "blk.{}.attn_norm.weight"),
    same("model.layers.{}.post_attention_layernorm.weight", "blk.{}.ffn_norm.weight"),
];
pub(super) const HEAD_NORMS: &[TensorRule] = &[
    same("model.layers.{}.self_attn.q_norm.weight", "blk.{}.attn_q_norm.weight"),
    same("model.layers.{}.self_attn.k_norm.weight", "blk.{}.attn_k_norm.weight"),
];
pub(super) const ATTENTION: &[TensorRule] = &[
    same("model.layers.{}.self_attn.q_proj.weight", "blk.{}.attn_q.weight"),
    same("model.layers.{}.self_attn.k_proj.weight", "blk.{}.attn_k.weight"),
    same("model.layers.{}.self_attn.v_proj.weight", "blk.{}.attn_v.weight"),
    same("model.layers.{}.self_attn.o_proj.weight", "blk.{}.attn_output.weight"),
];
const PAIRED_ATTENTION: &[TensorRule] = &[
    rule("model.layers.{}.self_attn.q_proj.weight", "blk.{}.attn_q.weight", RotaryPairs),
    rule("model.layers.{}.self_attn.k_proj.weight", "blk.{}.attn_k.weight", RotaryPairs),
    same("model.layers.{}.self_attn.v_proj.weight", "blk.{}.attn_v.weight"),
    same("model.layers.{}.self_attn.o_proj.weight", "blk.{}.attn_output.weight"),
];
pub(super) const MLP: &[TensorRule] = &[
    same("model.layers.{}.mlp.gate_proj.weight", "blk.{}.ffn_gate.weight"),
    same("model.layers.{}.mlp.up_proj.weight", "blk.{}.ffn_up.weight"),
    same("model.layers.{}.mlp.down_proj.weight", "blk.{}.ffn_down.weight"),
];
const LLAMA_BIASES: &[TensorRule] = &[
    rule("model.layers.{}.self_attn.q_proj.bias", "blk.{}.attn_q.bias", RotaryPairs),
    rule("model.layers.{}.self_attn.k_proj.bias", "blk.{}.attn_k.bias", RotaryPairs),
    same("model.layers.{}.self_attn.v_proj.bias", "blk.{}.attn_v.bias"),
    same("model.layers.{}.self_attn.o_proj.bias", "blk.{}.attn_output.bias"),
    same("model.layers.{}.mlp.gate_proj.bias", "blk.{}.ffn_gate.bias"),
    same("model.layers.{}.mlp.up_proj.bias", "blk.{}.ffn_up.bias"),
    same("model.layers.{}.mlp.down_proj.bias", "blk.{}.ffn_down.bias"),
];
const QWEN2_BIASES: &[TensorRule] = &[
    same("model.layers.{}.self_attn.q_proj.bias", "blk.{}.attn_q.bias"),
    same("model.layers.{}.self_attn.k_proj.bias", "blk.{}.attn_k.bias"),
    same("model.layers.{}.self_attn.v_proj.bias", "blk.{}.attn_v.bias"),
];
const PHI3_PROJECTIONS: &[TensorRule] = &[
    same("model.layers.{}.self_attn.qkv_proj.weight", "blk.{}.attn_qkv.weight"),
    same("model.layers.{}.self_attn.o_proj.weight", "blk.{}.attn_output.weight"),
    same("model.layers.{}.mlp.gate_up_proj.weight", "blk.{}.ffn_up.weight"),
    same("model.layers.{}.mlp.down_proj.weight", "blk.{}.ffn_down.weight"),
];

pub(super) const LLAMA: Architecture = Architecture {
    name: "llama",
    model_types: &["llama", "mistral"],
    settings: &[SIZES],
    tensors: &[TOKEN_TABLES, NORMS, PAIRED_ATTENTION, MLP, LLAMA_BIASES],
    derive: |config, _, parameters| {
        add_positions(config, &["dynamic", "linear", "yarn", "llama3", "longrope"], parameters)
    },
};

pub(super) const QWEN2: Architecture = Architecture {
    name: "qwen2",
    model_types: &["qwen2"],
    settings: &[SIZES],
    tensors: &[TOKEN_TABLES, NORMS, ATTENTION, MLP, QWEN2_BIASES],
    derive: |config, _, parameters| {
        check_heads_fill_the_width(config)?;
        add_positions(config, USUAL_SCALING, parameters)
    },
};

pub(super) const QWEN3: Architecture = Architecture {
    name: "qwen3",
    model_types: &["qwen3"],
    settings: &[SIZES],
    tensors: &[TOKEN_TABLES, NORMS, HEAD_NORMS, ATTENTION, MLP],
    derive: |config, _, parameters| add_positions(config, USUAL_SCALING, parameters),
};

pub(super) const SMOLLM3: Architecture = Architecture {
    name: "smollm3",
    model_types: &["smollm3"],
    settings: &[SIZES],
    tensors: &[TOKEN_TABLES, NORMS, PAIRED_ATTENTION, MLP],
    derive: derive_smollm3,
};

pub(super) const PHI3: Architecture = Architecture {
    name: "phi3",
    model_types: &["phi3"],
    settings: &[SIZES],
    tensors: &[TOKEN_TABLES, NORMS, PHI3_PROJECTIONS],
    derive: |config, _, parameters| {
        check_heads_fill_the_width(config)?;
        // llama.cpp's own converter writes 0 for no window.
        parameters.set("attention.sliding_window", Value::U32(0));
        add_positions(config, &["longrope"], parameters)
    },
};

fn derive_smollm3(
    config: &TextConfig,
    _: &Shapes,
    parameters: &mut Hyperparameters,
) -> Checked<()> {
    let mut rotates = config.numbers("no_rope_layers").into_iter().flatten().zip(1usize..);
    if rotates.any(|(rotates, number)| (rotates == 0.0) != number.is_multiple_of(4)) {
        return Err(format!(
            "its `no_rope_layers` are not every fourth layer, which llama.cpp assumes; {USE_HF}"
        ));
    }
    add_positions(config, USUAL_SCALING, parameters)
}

/// Adds the rotary settings and the context's length.
fn add_positions(
    config: &TextConfig,
    supported: &[&str],
    parameters: &mut Hyperparameters,
) -> Checked<()> {
    let rope = config.rope(FULL_ATTENTION);
    add_rope(&rope, rotated_width(config, &rope)?, supported, parameters)?;
    // These architectures have no window in llama.cpp, so they are exact only within it.
    let positions = config.count("max_position_embeddings")?;
    let slides = config.layers_of_type(SLIDING_ATTENTION).contains(&true);
    let window = config.count("sliding_window").ok().filter(|_| slides);
    if let Some(window) = window.filter(|&window| window < positions) {
        parameters.set("context_length", Value::count(window));
        parameters.notes.push(format!(
            "llama.cpp ignores `sliding_window` in this family, so the file gives its context as \
             the window's {window} tokens, and not {positions}; a longer text gets other results"
        ));
    }
    Ok(())
}

fn check_heads_fill_the_width(config: &TextConfig) -> Checked<()> {
    let (heads, head_dim) = (config.count("num_attention_heads")?, config.count("head_dim")?);
    if heads * head_dim != config.count("hidden_size")? {
        return Err(format!(
            "its `head_dim` is {head_dim}, and in this family llama.cpp takes `hidden_size` over \
             `num_attention_heads`; {USE_HF}"
        ));
    }
    Ok(())
}
