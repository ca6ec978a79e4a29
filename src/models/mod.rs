//! Model architectures, and the files that hold them.

mod cache;
mod config_keys;
mod llama;
mod pretrained;
pub(crate) mod weights;

pub use cache::KvCache;
pub use llama::{Llama, LlamaConfig};
