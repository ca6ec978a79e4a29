//! Finds the family that a config's `model_type` names.

use std::any::Any;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::families::{FAMILIES, FamilyConfig, Gpt2Config, LLAMA_VARIANTS, LlamaConfig};
use super::hf::config_file::{add_end_tokens, bad_config, model_type, read_config, refusal};
use super::hf::config_keys::{Checked, ConfigKeys};
use super::multimodal::{MultimodalConfig, RELEASES, Release};
use super::{LanguageModel, ModelConfig};
use crate::nn::Layer;
use crate::{Device, Result};

/// The first Llama configs have `architectures` and no `model_type`.
const DEFAULT_MODEL_TYPE: &str = "llama";

type Parser = dyn Fn(&str) -> Checked<Box<dyn ModelConfig>> + Send + Sync;

#[derive(Clone)]
struct Family {
    model_type: String,
    parse: Arc<Parser>,
}

/// The model families that a program can open, by the `model_type` in a `config.json`.
///
/// ```no_run
/// use gradmesh::models::Registry;
/// use gradmesh::{Device, accel::Cpu};
///
/// let (registry, device) = (Registry::new(), Device::new(Cpu::new()?));
/// let pretrained = registry.load("SmolLM2-135M", &device)?;
/// let from_scratch = registry.open("SmolLM2-135M")?.build(&device)?;
/// # Ok::<(), gradmesh::Error>(())
/// ```
#[derive(Clone)]
pub struct Registry {
    families: Vec<Family>,
}

impl Registry {
    /// A registry of the built-in families: `llama`, `mistral`, `ministral`, `qwen2`, `qwen3`,
    /// `smollm3`, `phi3`, `gemma3_text`, `gemma4_text`, `gemma4_unified_text`,
    /// `qwen3_5_text` and `gpt2`.
    ///
    /// It also opens the text model of a `gemma3`, `gemma4`, `gemma4_unified`, `qwen3_5` or
    /// `mistral3` folder. Saving such a model copies the folder's other weights.
    pub fn new() -> Self {
        let mut registry = Self { families: Vec::new() };
        for variant in LLAMA_VARIANTS {
            registry.insert(variant.model_type, LlamaConfig::parse);
        }
        for family in FAMILIES {
            registry.insert(family.model_type, |text| FamilyConfig::parse(family, text));
        }
        registry.insert(Gpt2Config::MODEL_TYPE, Gpt2Config::parse);
        registry
    }

    /// Adds a family, or replaces the one that has this `model_type`. `parse` gets the text of a
    /// `config.json`, and the registry adds the file's name to any error that it returns.
    pub fn register<C: ModelConfig>(
        &mut self,
        model_type: &str,
        parse: impl Fn(&str) -> Result<C> + Send + Sync + 'static,
    ) -> &mut Self {
        self.insert(model_type, move |text| parse(text).map_err(|error| error.to_string()));
        self
    }

    /// Parses the text of a `config.json`.
    pub fn parse(&self, text: &str) -> Result<Box<dyn ModelConfig>> {
        self.parse_by_model_type(text).map_err(bad_config)
    }

    /// Reads a folder's `config.json`. For a built-in family, it adds the end tokens of the folder's
    /// `generation_config.json`.
    pub fn open(&self, folder: impl AsRef<Path>) -> Result<Box<dyn ModelConfig>> {
        let folder = folder.as_ref();
        let mut config = read_config(folder, |text| self.parse_by_model_type(text))?;
        if let Some(config) = (&mut *config as &mut dyn Any).downcast_mut::<MultimodalConfig>() {
            config.untie_for(folder, |text| self.parse_family(text)).map_err(bad_config)?;
        }
        if let Some(config) = config.built_in_mut() {
            add_end_tokens(folder, config.end_tokens_mut())?;
        }
        Ok(config)
    }

    /// The model in a folder, with its weights. See [`ModelConfig::load`].
    pub fn load(
        &self,
        folder: impl AsRef<Path>,
        device: &Device,
    ) -> Result<Layer<dyn LanguageModel>> {
        let folder = folder.as_ref();
        self.open(folder)?.load(folder, device)
    }

    fn insert<C: ModelConfig>(
        &mut self,
        model_type: &str,
        parse: impl Fn(&str) -> Checked<C> + Send + Sync + 'static,
    ) {
        let parse: Arc<Parser> = Arc::new(move |text| Ok(Box::new(parse(text)?)));
        self.families.retain(|family| family.model_type != model_type);
        self.families.push(Family { model_type: model_type.into(), parse });
    }

    pub(super) fn parse_by_model_type(&self, text: &str) -> Checked<Box<dyn ModelConfig>> {
        let model_type = model_type(text)?.unwrap_or_default();
        let Some(release) = self.releases().find(|release| release.model_type == model_type) else {
            return self.parse_family(text);
        };
        let config = MultimodalConfig::parse(release, text, |text| self.parse_family(text))?;
        // A family that a program has registered gets its own config back.
        let is_as_registered = config.is_text_only() && config.text.built_in().is_none();
        Ok(if is_as_registered { config.text } else { Box::new(config) })
    }

    /// The kinds of multimodal folder that no registered family has taken the place of.
    fn releases(&self) -> impl Iterator<Item = &'static Release> {
        let has = |name: &str| self.families.iter().any(|family| family.model_type == name);
        RELEASES.iter().filter(move |release| {
            has(release.text_type) && (release.wrapper.is_none() || !has(release.model_type))
        })
    }

    fn parse_family(&self, text: &str) -> Checked<Box<dyn ModelConfig>> {
        let model_type = model_type(text)?.unwrap_or_else(|| DEFAULT_MODEL_TYPE.into());
        match self.families.iter().find(|family| family.model_type == model_type) {
            Some(family) => (family.parse)(text.trim_start_matches('\u{feff}')),
            None => {
                let has_code = ConfigKeys::parse(text)?.peek("auto_map").is_some();
                let reason = if has_code { "gradmesh runs no custom code, so " } else { "" };
                let fix = format!("{reason}use one of {}", self.model_types().join(", "));
                Err(refusal("model_type", &model_type.into(), &fix))
            }
        }
    }

    fn model_types(&self) -> Vec<&str> {
        let families = self.families.iter().map(|family| family.model_type.as_str());
        let wrappers = self.releases().filter(|release| release.wrapper.is_some());
        families.chain(wrappers.map(|release| -> &str { release.model_type })).collect()
    }
}

impl Default for Registry {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Registry").field(&self.model_types()).finish()
    }
}
