//! The settings that every built-in family has, whatever its config calls them.

use std::any::Any;

use super::families::FamilyConfig;
use super::multimodal::MultimodalConfig;
use super::{Gpt2Config, LlamaConfig, ModelConfig};

/// What the registry and the command line read and edit in a built-in family's config.
pub(super) trait BuiltInConfig {
    /// Sets every dropout probability.
    fn set_dropout(&mut self, probability: f32);

    /// Tensor parallelism cuts attention only between these heads.
    fn key_value_heads(&self) -> usize;

    /// The tokens that end generation.
    fn end_tokens_mut(&mut self) -> &mut Vec<u32>;
}

impl dyn ModelConfig {
    /// `None` for a family that a program has registered.
    pub(super) fn built_in(&self) -> Option<&dyn BuiltInConfig> {
        let config: &dyn Any = self;
        if config.is::<MultimodalConfig>() {
            config.downcast_ref::<MultimodalConfig>()?.text.built_in()
        } else if config.is::<LlamaConfig>() {
            Some(config.downcast_ref::<LlamaConfig>()?)
        } else if config.is::<FamilyConfig>() {
            Some(config.downcast_ref::<FamilyConfig>()?)
        } else {
            Some(config.downcast_ref::<Gpt2Config>()?)
        }
    }

    pub(super) fn built_in_mut(&mut self) -> Option<&mut dyn BuiltInConfig> {
        let config: &mut dyn Any = self;
        if config.is::<MultimodalConfig>() {
            config.downcast_mut::<MultimodalConfig>()?.text.built_in_mut()
        } else if config.is::<LlamaConfig>() {
            Some(config.downcast_mut::<LlamaConfig>()?)
        } else if config.is::<FamilyConfig>() {
            Some(config.downcast_mut::<FamilyConfig>()?)
        } else {
            Some(config.downcast_mut::<Gpt2Config>()?)
        }
    }
}
