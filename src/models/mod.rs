//! Model architectures, and the files that hold them.

pub(crate) mod any;
mod cache;
mod cnn;
mod config_file;
mod config_keys;
pub(crate) mod export;
mod gpt2;
mod heads;
mod import;
mod language;
mod llama;
mod lora;
pub(crate) mod weights;

pub(crate) use any::Vocabulary;
pub use cache::KvCache;
pub(crate) use cnn::Cnn;
pub(crate) use config_file::declares_bf16;
pub use gpt2::{Gpt2, Gpt2Config};
pub use language::LanguageModel;
pub use llama::{Llama, LlamaConfig};
pub use lora::Lora;
