//! Language models, the Hugging Face folders that hold them, and LoRA.
//!
//! [`Llama`] and [`Gpt2`] are built in, and any other model can implement [`LanguageModel`].
//! A [`Registry`] opens a folder of whichever family its `config.json` names.

mod any_config;
mod any_model;
mod built_in;
mod cnn;
mod decoder;
mod families;
#[cfg(feature = "trainer")]
pub(crate) mod gguf;
pub(crate) mod hf;
mod language;
mod lora;
mod model_config;
mod multimodal;
mod registry;

pub(crate) use any_config::AnyConfig;
pub(crate) use any_model::AnyModel;
pub(crate) use cnn::Cnn;
pub use decoder::KvCache;
pub(crate) use decoder::Miniature;
pub use families::{Gpt2, Gpt2Config, Llama, LlamaConfig};
pub(crate) use hf::declares_bf16;
pub use language::LanguageModel;
pub use lora::Lora;
pub(crate) use lora::{is_adapter_parameter, token_rows};
pub use model_config::{ModelConfig, Vocabulary};
pub(crate) use multimodal::CarriedWeights;
pub use registry::Registry;

pub(crate) fn has_gguf_extension(path: &std::path::Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
}

/// Lists the first few `names` for a message, and counts the rest.
fn quoted_names(names: &[String]) -> String {
    const MAX_NAMED: usize = 8;
    let named = Vec::from_iter(names.iter().take(MAX_NAMED).map(|name| format!("`{name}`")));
    match names.len() - named.len() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}
