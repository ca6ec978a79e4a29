//! The config of a language model or of the image classifier.

use std::any::Any;
use std::path::Path;

use super::built_in::BuiltInConfig;
use super::families::GPT2_NAMING;
use super::hf::TensorNaming;
use super::hf::config_file::{model_type, read_config};
use super::multimodal::MultimodalConfig;
use super::{AnyModel, Cnn, Gpt2Config, ModelConfig, Registry, Vocabulary};
use crate::{Device, Result};

/// The config of any model that the command line trains.
#[derive(Clone, Debug)]
pub(crate) enum AnyConfig {
    Language(Box<dyn ModelConfig>),
    Cnn,
}

impl<C: ModelConfig> From<C> for AnyConfig {
    fn from(config: C) -> Self {
        Self::Language(Box::new(config))
    }
}

impl AnyConfig {
    pub fn from_folder(folder: &Path) -> Result<Self> {
        match read_config(folder, model_type)?.as_deref() {
            Some(Cnn::MODEL_TYPE) => Ok(Self::Cnn),
            _ => Registry::new().open(folder).map(Self::Language),
        }
    }

    /// How the weight files of the config in `json` name their tensors.
    pub fn naming_of(json: &str) -> TensorNaming {
        if Gpt2Config::from_json(json).is_ok() { GPT2_NAMING } else { TensorNaming::PLAIN }
    }

    /// A model with random weights.
    pub fn build(&self, device: &Device) -> Result<AnyModel> {
        match self {
            Self::Language(config) => config.build(device).map(AnyModel::from),
            Self::Cnn => Cnn::new(device).map(AnyModel::from),
        }
    }

    pub fn to_json(&self) -> String {
        match self {
            Self::Language(config) => config.to_json(),
            Self::Cnn => Cnn::config_json(),
        }
    }

    /// [`to_json`](Self::to_json) of the text model alone, if the config is a multimodal folder's.
    pub fn text_json(&self) -> String {
        let multimodal = self.language().and_then(|config| (config as &dyn Any).downcast_ref());
        multimodal.map_or_else(|| self.to_json(), |config: &MultimodalConfig| config.text.to_json())
    }

    /// `None` for the classifier.
    pub fn vocabulary(&self) -> Option<Vocabulary> {
        Some(self.language()?.vocabulary())
    }

    pub fn set_dropout(&mut self, probability: f32) {
        if let Some(config) = self.built_in_mut() {
            config.set_dropout(probability);
        }
    }

    pub fn key_value_heads(&self) -> Option<usize> {
        Some(self.language()?.built_in()?.key_value_heads())
    }

    pub fn end_tokens_mut(&mut self) -> Option<&mut Vec<u32>> {
        Some(self.built_in_mut()?.end_tokens_mut())
    }

    fn built_in_mut(&mut self) -> Option<&mut dyn BuiltInConfig> {
        match self {
            Self::Language(config) => config.built_in_mut(),
            Self::Cnn => None,
        }
    }

    fn language(&self) -> Option<&dyn ModelConfig> {
        match self {
            Self::Language(config) => Some(&**config),
            Self::Cnn => None,
        }
    }
}
