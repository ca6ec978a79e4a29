//! The Llama family.

mod block;
mod config;
mod files;
mod model;
mod plan;
mod rope;
mod turns;
mod unsupported;

pub use config::LlamaConfig;
pub use model::Llama;
