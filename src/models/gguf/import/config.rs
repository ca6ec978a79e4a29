//! Turns a file's metadata into a `config.json`. A key that is not understood is refused.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::models::gguf::architectures::{Architecture, Setting};
use crate::models::gguf::format;
use crate::models::gguf::reader::{FileTensor, GgufFile, Keys};
use crate::models::hf::config_keys::Checked;

pub(super) struct ConfigReader<'a> {
    pub architecture: &'static Architecture,
    /// Those of the architecture.
    pub keys: Keys<'a>,
    /// The file's tensors, but for those that have been read as settings.
    pub tensors: BTreeMap<&'a str, &'a FileTensor>,
    pub config: Value,
    /// It is at most the count of tensors, so a list with an item for each layer is small.
    pub layers: usize,
}

impl<'a> ConfigReader<'a> {
    pub fn new(file: &'a GgufFile, architecture: &'static Architecture) -> Checked<Self> {
        let keys = Keys::new(&file.metadata, architecture.name);
        let tensors = BTreeMap::from_iter(file.tensors.iter().map(|(name, at)| (&**name, at)));
        let Some(embedding) = tensors.get("token_embd.weight") else {
            return Err("it has no `token_embd.weight`; name a file that has the weights".into());
        };
        let layers = keys.required_count("block_count")?;
        if !(1..=tensors.len()).contains(&layers) {
            let (name, count) = (keys.name("block_count"), tensors.len());
            return Err(format!("its {name} is {layers}, with {count} tensors; convert it again"));
        }
        // Most files do not state the size, and llama.cpp goes by the tensor.
        keys.get("vocab_size");
        let mut config = json!({
            "model_type": architecture.model_types[0],
            "vocab_size": embedding.info.shape[0],
            "tie_word_embeddings": !tensors.contains_key("output.weight"),
        });
        for setting in architecture.settings().filter(|known| known.metadata_key == "block_count") {
            config[setting.config_key] = json!(layers);
        }
        Ok(Self { architecture, keys, tensors, config, layers })
    }

    pub fn read(&mut self) -> Checked<()> {
        if self.keys.count("expert_count")?.is_some_and(|experts| experts > 0) {
            let name = self.keys.name("expert_count");
            return Err(format!("its {name} shows a mixture of experts; use a dense model"));
        }
        self.read_family()?;
        let unread = self.keys.unread();
        match unread.iter().find(|(key, value)| !changes_nothing(key, value)) {
            Some((key, _)) if key.starts_with("vision.") || key.starts_with("audio.") => {
                Err(format!(
                    "its {} shows a vision or audio tower; use a GGUF of the text model alone",
                    self.keys.name(key)
                ))
            }
            Some((key, _)) => Err(self.unsupported(key)),
            None => Ok(()),
        }
    }

    /// Copies the architecture's plain settings, except those whose keys the family has read.
    pub fn read_settings(&mut self) -> Checked<()> {
        let settings = self.architecture.settings();
        let due = Vec::from_iter(settings.filter(|known| !self.keys.was_read(known.metadata_key)));
        for &&Setting { config_key, metadata_key, is_float } in &due {
            let value = match is_float {
                true => self.keys.number(metadata_key)?.map(Value::from),
                false => self.keys.count(metadata_key)?.map(Value::from),
            };
            let Some(value) = value else { continue };
            // Keys and values of different widths, for example.
            if self.config.get(config_key).is_some_and(|earlier| *earlier != value) {
                return Err(self.unsupported(metadata_key));
            }
            self.config[config_key] = value;
        }
        for Setting { config_key, metadata_key, .. } in due {
            if self.config.get(config_key).is_none() {
                let default = self.default_of(config_key);
                self.config[config_key] =
                    json!(default.ok_or_else(|| self.keys.missing(metadata_key))?);
            }
        }
        Ok(())
    }

    /// What llama.cpp takes if a file lacks the setting. transformers' defaults are one model's.
    fn default_of(&self, config_key: &str) -> Option<usize> {
        let heads = self.size("num_attention_heads");
        match config_key {
            "num_key_value_heads" => Some(heads),
            "head_dim" => self.size("hidden_size").checked_div(heads),
            "num_kv_shared_layers" => Some(0),
            _ => None,
        }
    }

    /// A count that is in the config already, or else 0.
    pub fn size(&self, config_key: &str) -> usize {
        self.config[config_key].as_u64().unwrap_or(0) as usize
    }

    /// Refuses a `key` that the file has with another value than `expected`.
    pub fn expect(&self, key: &str, expected: usize) -> Checked<()> {
        match self.keys.count(key)? {
            Some(found) if found != expected => Err(self.unsupported(key)),
            _ => Ok(()),
        }
    }

    pub fn unsupported(&self, key: &str) -> String {
        format!(
            "its {} asks for arithmetic that gradmesh does not have in this family; use another \
             model",
            self.keys.name(key)
        )
    }
}

/// Whether a key that no family reads leaves the arithmetic as it is.
fn changes_nothing(key: &str, value: &format::Value) -> bool {
    match key {
        "rope.scaling.finetuned" | "rope.scaling.original_context_length" => true,
        "attention.causal" => value.as_flag() == Some(true),
        "rope.scaling.attn_factor" => value.as_number() == Some(1.0),
        // To llama.cpp, a 0 is the same as no key.
        _ => value.as_number() == Some(0.0),
    }
}
