//! The one set of tokens that ends a text in the data, in `generate` and in every export.

use std::path::Path;

use serde_json::Value;

use super::finished::FINISHED_FILE;
use crate::data::Tokenizer;
use crate::models::hf::TEXT_CONFIG;
use crate::text_file::{is_listed, read_json};

const CONFIG_FILES: [&str; 2] = ["config.json", "generation_config.json"];
const END_KEY: &str = "eos_token_id";
const LIMIT_BYTES: u64 = 16 << 20;

/// The end tokens of a model's own files, before any chat template adds its markers.
pub(super) struct EndTokens {
    /// As the model's family reads them from its config, with the family's default.
    pub configured: Vec<u32>,
    /// Those that the config or the tokenizer names, and at which a model can stop.
    pub usable: Vec<u32>,
    /// One that was left out because it is ordinary text.
    ordinary: Option<OrdinaryEnd>,
}

struct OrdinaryEnd {
    id: u32,
    text: String,
    /// Whether the model's maker named it, and not a default or an export that copied one.
    is_deliberate: bool,
}

impl EndTokens {
    /// For a model with no tokenizer to ask.
    pub fn as_configured(configured: Vec<u32>) -> Self {
        Self { usable: configured.clone(), configured, ordinary: None }
    }

    /// A GGUF file must name one, so a model that never stops has ordinary text there.
    pub fn of_gguf(configured: Vec<u32>, tokenizer: &Tokenizer) -> Self {
        let mut usable = configured.clone();
        usable.retain(|&id| tokenizer.ordinary_text(id).is_none());
        Self { configured, usable, ordinary: None }
    }

    pub fn new(configured: Vec<u32>, tokenizer: &Tokenizer, folder: &Path) -> Self {
        let named = named_in_configs(folder);
        let eos_token = tokenizer.eos_token();
        let mut usable = configured.clone();
        // A family's default id means nothing to another tokenizer.
        usable.retain(|id| named.contains(id) || eos_token.is_none_or(|eos| eos == *id));
        usable.extend(eos_token.filter(|id| !usable.contains(id)));
        let is_export = is_listed(&folder.join(FINISHED_FILE));
        let ordinary = usable.iter().find_map(|&id| {
            let is_deliberate = eos_token == Some(id) || named.contains(&id) && !is_export;
            Some(OrdinaryEnd { id, text: tokenizer.ordinary_text(id)?, is_deliberate })
        });
        usable.retain(|&id| tokenizer.ordinary_text(id).is_none());
        Self { configured, usable, ordinary }
    }

    /// Why a model that ends at `ends` would not stop where its files say, and what to do.
    pub fn problem(&self, ends: &[u32]) -> Option<String> {
        let OrdinaryEnd { id, text, is_deliberate } = self.ordinary.as_ref()?;
        (*is_deliberate || ends.is_empty()).then(|| {
            format!(
                "its end token, id {id}, is the ordinary text {text:?}; name a special \
                 token as `eos_token` in tokenizer_config.json and as `eos_token_id` in \
                 config.json, or make those null for a model that never stops"
            )
        })
    }
}

fn named_in_configs(folder: &Path) -> Vec<u32> {
    let configs =
        CONFIG_FILES.map(|name| read_json::<Value>(&folder.join(name), name, LIMIT_BYTES));
    let named = configs.into_iter().flatten().flat_map(|keys| {
        let own = Some(&keys[END_KEY]).filter(|ids| !ids.is_null());
        match own.unwrap_or(&keys[TEXT_CONFIG][END_KEY]).clone() {
            Value::Array(ids) => ids,
            id => vec![id],
        }
    });
    named.filter_map(|id| id.as_f64()).map(|id| id as u32).collect()
}
