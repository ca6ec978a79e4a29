//! Llama, and its variations Mistral, Qwen2 and Qwen3.

mod block;
mod config;
mod family;
mod model;
mod plan;
mod rope;
mod rotary_embedding;

pub use config::LlamaConfig;
pub use model::Llama;
