//! GGUF, the file format of llama.cpp and Ollama.
//!
//! `format` is the container. `architectures`, `conversion` and `pre_tokenizers` describe how a
//! model in transformers' form maps to llama.cpp's, in tables that serve both directions.

// Until both the export and the import use these tables.
#![allow(dead_code)]

mod architectures;
mod conversion;
mod export;
mod format;
mod pre_tokenizers;
mod text_config;
mod writer;

pub(crate) use export::{Export, TokenizerParts};
pub(crate) use format::TensorType;
