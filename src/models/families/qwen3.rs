//! Qwen3: Llama with a norm on each head of the queries and keys.

use super::llama::{Defaults, LLAMA, Variant, WindowKeys};
use super::qwen2::QWEN2;

pub(super) const QWEN3: Variant = Variant {
    name: "Qwen3",
    model_type: "qwen3",
    fixed_mlp_bias: Some(false),
    qk_norm: true,
    window_keys: WindowKeys::ByLayer,
    defaults: Defaults { head_dim: Some(128), ..QWEN2.defaults },
    ..LLAMA
};
