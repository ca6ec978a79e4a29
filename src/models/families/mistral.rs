//! Mistral: Llama with a sliding window in every layer, and no biases.

use super::llama::{Defaults, LLAMA, Variant, WindowKeys};

pub(super) const MISTRAL: Variant = Variant {
    name: "Mistral",
    model_type: "mistral",
    fixed_attention_bias: Some(false),
    fixed_mlp_bias: Some(false),
    window_keys: WindowKeys::EveryLayer,
    defaults: Defaults {
        intermediate_size: 14336,
        max_position_embeddings: 131_072,
        num_key_value_heads: Some(8),
        ..LLAMA.defaults
    },
    ..LLAMA
};
