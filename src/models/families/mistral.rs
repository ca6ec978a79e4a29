//! Mistral: Llama with a sliding window, and no biases.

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

/// The name that transformers gives a Mistral with `layer_types`.
pub(super) const MINISTRAL: Variant =
    Variant { name: "Ministral", model_type: "ministral", ..MISTRAL };
