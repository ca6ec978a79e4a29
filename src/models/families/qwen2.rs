//! Qwen2: Llama with biases on the queries, keys and values.

use super::llama::{Defaults, LLAMA, Variant, WindowKeys};

pub(super) const QWEN2: Variant = Variant {
    name: "Qwen2",
    model_type: "qwen2",
    fixed_attention_bias: Some(true),
    fixed_mlp_bias: Some(false),
    allows_output_bias: false,
    window_keys: WindowKeys::ByLayer,
    defaults: Defaults {
        vocab_size: 151_936,
        intermediate_size: 22016,
        max_position_embeddings: 32768,
        num_key_value_heads: Some(32),
        head_dim: None,
        start_tokens: &[],
        end_tokens: &[],
    },
    ..LLAMA
};
