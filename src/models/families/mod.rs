//! The built-in families. Each is a configuration of the shared decoder.

mod family;
mod gemma3;
mod gemma4;
mod gpt2;
mod llama;
mod mistral;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod smollm3;

use family::Family;
pub(super) use family::FamilyConfig;
pub(super) use gpt2::NAMING as GPT2_NAMING;
pub use gpt2::{Gpt2, Gpt2Config};
use llama::Variant;
pub use llama::{Llama, LlamaConfig};

/// The families that [`Llama`] and [`LlamaConfig`] serve.
pub(super) const LLAMA_VARIANTS: [&Variant; 5] =
    [&llama::LLAMA, &mistral::MISTRAL, &mistral::MINISTRAL, &qwen2::QWEN2, &qwen3::QWEN3];

/// The families that have no public types, and that a registry opens.
pub(super) const FAMILIES: [&Family; 6] = [
    &smollm3::SMOLLM3,
    &phi3::PHI3,
    &gemma3::GEMMA3,
    &gemma4::GEMMA4,
    &gemma4::GEMMA4_UNIFIED,
    &qwen3_5::QWEN3_5,
];
