//! The files of a Hugging Face model folder: `config.json` and the safetensors weights.

pub(super) mod config_file;
pub(super) mod config_keys;
pub(crate) mod export;
pub(super) mod import;
mod tensor_names;
pub(crate) mod untrained_rows;
pub(crate) mod weights;

pub(crate) use config_file::{TEXT_CONFIG, declares_bf16, is_multimodal, with_dtype};
pub(super) use tensor_names::TensorLocation;
pub(crate) use tensor_names::{Nesting, TensorNaming};
