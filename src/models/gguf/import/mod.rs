//! A GGUF file as a model: its config, its tokenizer's files and its weights, in transformers' terms.

mod config;
mod families;
mod rope;
#[cfg(test)]
mod tests;
mod token_style;
mod tokenizer;
mod weights;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use config::ConfigReader;
use tokenizer::FileTokenizer;
use weights::ImportedTensor;

use super::architectures::{ARCHITECTURES, Architecture};
use super::reader::{GgufFile, Keys, bad_gguf, quoted};
use super::text_config::TextConfig;
use crate::Result;
use crate::models::hf::config_keys::Checked;
use crate::models::{ModelConfig, Registry};

/// A model whose weights stay in their file until a parameter is used.
pub(crate) struct GgufModel {
    path: PathBuf,
    pub config: Box<dyn ModelConfig>,
    /// The name and content of each, as a folder would hold it. There are none for bytes.
    pub tokenizer_files: Vec<(String, Vec<u8>)>,
    /// By their names in transformers.
    tensors: BTreeMap<String, ImportedTensor>,
}

impl GgufModel {
    /// Reads and checks all but the weights.
    pub fn open(path: &Path) -> Result<Self> {
        Self::new(path, &GgufFile::open(path)?).map_err(|problem| bad_gguf(path, problem))
    }

    fn new(path: &Path, file: &GgufFile) -> Checked<Self> {
        let architecture = architecture_of(file)?;
        let mut reader = ConfigReader::new(file, architecture)?;
        reader.read()?;
        let tokenizer = FileTokenizer::read(&file.metadata, reader.size("vocab_size"))?;
        let ConfigReader { mut config, tensors, .. } = reader;
        tokenizer.write_ids(&mut config)?;
        let parsed = Registry::new().parse_by_model_type(&config.to_string());
        let parsed = parsed.map_err(|problem| format!("in the config that it gives, {problem}"))?;

        let (config, mut imported) = (TextConfig::new(config), BTreeMap::new());
        for (name, tensor) in tensors {
            let Some((hf_name, transform)) = architecture.hf_tensor(name) else {
                return Err(no_place_for(name));
            };
            imported.insert(hf_name, ImportedTensor::new(tensor, transform.resolve(&config)?));
        }
        let tokenizer_files = tokenizer.files()?;
        Ok(Self { path: path.into(), config: parsed, tokenizer_files, tensors: imported })
    }
}

fn no_place_for(tensor: &str) -> String {
    format!(
        "it holds the tensor {}, for which gradmesh's model has no place; use the model's \
         safetensors, or convert it again",
        quoted(tensor)
    )
}

fn architecture_of(file: &GgufFile) -> Checked<&'static Architecture> {
    let general = Keys::new(&file.metadata, "general");
    let name = general.text("architecture")?;
    match (general.text("type")?, name) {
        (Some("adapter"), _) => {
            return Err(
                "it is a LoRA adapter; name its base model, with the adapter's PEFT folder \
                        as --adapter"
                    .into(),
            );
        }
        (Some("mmproj"), _) | (_, Some("clip")) => {
            return Err("it is an mmproj, the part of a model that reads images or sound; name \
                        the language model's file"
                .into());
        }
        (None | Some("model"), _) => {}
        (Some(other), _) => {
            return Err(format!("its `general.type` is {}; name a model's file", quoted(other)));
        }
    }
    let name = name.ok_or_else(|| general.missing("architecture"))?;
    Architecture::named(name).ok_or_else(|| {
        let known = Vec::from_iter(ARCHITECTURES.iter().map(|known| known.name)).join(", ");
        format!("its architecture is {}, which is not supported; use one of {known}", quoted(name))
    })
}
