//! The Llama family.

mod config;
mod rope;
mod unsupported;

pub use config::LlamaConfig;
