//! Model architectures, and the files that hold them.

mod config_keys;
pub mod llama;
pub(crate) mod weights;
