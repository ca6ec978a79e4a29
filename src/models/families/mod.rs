//! The built-in families. Each is a configuration of the shared decoder.

mod gpt2;
mod llama;
mod mistral;
mod qwen2;
mod qwen3;

pub(super) use gpt2::NAMING as GPT2_NAMING;
pub use gpt2::{Gpt2, Gpt2Config};
use llama::Variant;
pub use llama::{Llama, LlamaConfig};

/// The families that [`Llama`] and [`LlamaConfig`] serve.
pub(super) const LLAMA_VARIANTS: [&Variant; 4] =
    [&llama::LLAMA, &mistral::MISTRAL, &qwen2::QWEN2, &qwen3::QWEN3];
