//! GPT-2.

use super::{Architecture, USE_HF, count, float, rule, same};
use crate::models::gguf::conversion::Transform::Transposed;
use crate::models::gguf::text_config::TextConfig;
use crate::models::hf::config_keys::Checked;

pub(super) const GPT2: Architecture = Architecture {
    name: "gpt2",
    model_types: &["gpt2"],
    settings: &[&[
        count("vocab_size", "vocab_size"),
        count("n_layer", "block_count"),
        count("n_positions", "context_length"),
        count("n_embd", "embedding_length"),
        count("n_inner", "feed_forward_length"),
        count("n_head", "attention.head_count"),
        float("layer_norm_epsilon", "attention.layer_norm_epsilon"),
    ]],
    tensors: &[&[
        same("transformer.wte.weight", "token_embd.weight"),
        same("transformer.wpe.weight", "position_embd.weight"),
        same("transformer.ln_f.weight", "output_norm.weight"),
        same("transformer.ln_f.bias", "output_norm.bias"),
        same("lm_head.weight", "output.weight"),
        same("transformer.h.{}.ln_1.weight", "blk.{}.attn_norm.weight"),
        same("transformer.h.{}.ln_1.bias", "blk.{}.attn_norm.bias"),
        rule("transformer.h.{}.attn.c_attn.weight", "blk.{}.attn_qkv.weight", Transposed),
        same("transformer.h.{}.attn.c_attn.bias", "blk.{}.attn_qkv.bias"),
        rule("transformer.h.{}.attn.c_proj.weight", "blk.{}.attn_output.weight", Transposed),
        same("transformer.h.{}.attn.c_proj.bias", "blk.{}.attn_output.bias"),
        same("transformer.h.{}.ln_2.weight", "blk.{}.ffn_norm.weight"),
        same("transformer.h.{}.ln_2.bias", "blk.{}.ffn_norm.bias"),
        rule("transformer.h.{}.mlp.c_fc.weight", "blk.{}.ffn_up.weight", Transposed),
        same("transformer.h.{}.mlp.c_fc.bias", "blk.{}.ffn_up.bias"),
        rule("transformer.h.{}.mlp.c_proj.weight", "blk.{}.ffn_down.weight", Transposed),
        same("transformer.h.{}.mlp.c_proj.bias", "blk.{}.ffn_down.bias"),
    ]],
    derive: |config, _, _| check_tanh_gelu(config, "activation_function"),
};

/// Refuses an activation at `key` that is not one of the names of GELU's tanh form.
pub(super) fn check_tanh_gelu(config: &TextConfig, key: &str) -> Checked<()> {
    match config.text(key) {
        None | Some("gelu_new" | "gelu_fast" | "gelu_pytorch_tanh") => Ok(()),
        Some(other) => Err(format!(
            "its `{key}` is {other:?}, and in this family llama.cpp always takes GELU's tanh \
             form; {USE_HF}"
        )),
    }
}
