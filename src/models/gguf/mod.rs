//! GGUF, the file format of llama.cpp and Ollama.
//!
//! `format` is the container. `architectures`, `conversion` and `pre_tokenizers` describe how a
//! model in transformers' form maps to llama.cpp's, in tables that serve both directions.

mod architectures;
mod conversion;
mod export;
mod format;
mod import;
mod pre_tokenizers;
mod reader;
mod text_config;
mod token_names;
mod writer;

pub(crate) use export::{Export, TokenizerParts};
pub(crate) use format::TensorType;
pub(crate) use import::GgufModel;
pub(crate) use reader::is_gguf;
