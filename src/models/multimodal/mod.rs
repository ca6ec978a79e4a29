//! Folders that hold more than a text model, such as a vision tower.
//!
//! The text model is built by its own family, and its parameters keep their names. The other
//! weights are never loaded: an export copies them from the folder's files.

mod carried;
mod config;
mod releases;
#[cfg(test)]
mod tests;

use std::cell::RefCell;

pub(crate) use carried::CarriedWeights;
pub(super) use carried::is_tower;
pub(super) use config::MultimodalConfig;
pub(super) use releases::{RELEASES, Release};

use super::hf::Nesting;
use super::hf::weights::WeightFiles;
use super::{KvCache, LanguageModel, ModelConfig};
use crate::nn::{Layer, Linear, Module, Parts};
use crate::parallel::Style;
use crate::{Result, Tensor};

/// A text model that knows the rest of its folder. Its parts are those of the text model.
pub(super) struct Multimodal {
    text: Layer<dyn LanguageModel>,
    pub config: MultimodalConfig,
    carried: RefCell<CarriedWeights>,
}

impl Multimodal {
    /// Keeps the tensors of `files` that the text model has no place for, and returns them.
    pub fn carry_from(&self, files: &WeightFiles) -> CarriedWeights {
        self.carried.replace(self.config.carried_weights(Some(files)));
        self.carried.borrow().clone()
    }

    /// Where the folder's class in transformers has the text model's layers, which PEFT goes by.
    pub fn nesting_in_class(&self) -> Nesting {
        if self.config.is_text_only() { Nesting::FLAT } else { Nesting::NESTED }
    }
}

impl Module for Multimodal {
    fn parts(&self, parts: &mut Parts) {
        Module::parts(&*self.text, parts);
    }

    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        Module::forward(&*self.text, ids)
    }

    fn set_training(&self, training: bool) {
        Module::set_training(&*self.text, training);
    }
}

impl LanguageModel for Multimodal {
    fn hidden_states(&self, ids: &Tensor) -> Result<Tensor> {
        self.text.hidden_states(ids)
    }

    fn lm_head(&self) -> &Layer<Linear> {
        self.text.lm_head()
    }

    fn logit_soft_cap(&self) -> Option<f32> {
        self.text.logit_soft_cap()
    }

    fn cached_hidden_states(&self, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        self.text.cached_hidden_states(ids, cache)
    }

    fn blocks(&self) -> Vec<String> {
        self.text.blocks()
    }

    fn tp_plan(&self, sequence_parallel: bool) -> Vec<(String, Style)> {
        self.text.tp_plan(sequence_parallel)
    }

    fn config_json(&self) -> Option<String> {
        Some(self.config.to_json())
    }
}
