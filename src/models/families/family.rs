//! A family as data: the defaults of its config, and a function from that to a decoder.

mod common;
mod model;

use std::fmt;

pub(super) use common::{Common, fraction, optional_size, size, size_up_to, windows};
use serde_json::{Map, Value, json};

use crate::models::built_in::BuiltInConfig;
use crate::models::decoder::{DecoderSpec, MixerSpec};
use crate::models::hf::config_file::{
    KeyCheck, NOT_CARRIED_OVER, check_class, check_parameter_count, refuse_unsupported,
    shortest_decimal, to_json,
};
use crate::models::hf::config_keys::{Checked, ConfigKeys};
use crate::models::{LanguageModel, ModelConfig, Vocabulary};
use crate::nn::Layer;
use crate::{Device, Result};

pub(in crate::models) struct Family {
    /// The start of its class names in transformers.
    pub(super) name: &'static str,
    pub model_type: &'static str,
    /// The values that transformers takes for missing keys, as an object.
    pub(super) defaults: fn() -> Value,
    pub(super) key_checks: &'static [KeyCheck],
    /// Describes the decoder, from the keys that [`Common`] has left.
    pub(super) decoder: fn(Common, &mut ConfigKeys) -> Checked<DecoderSpec>,
}

/// The config of a [`Family`].
#[derive(Clone)]
pub(in crate::models) struct FamilyConfig {
    family: &'static Family,
    spec: DecoderSpec,
    max_positions: usize,
    start_token: Option<u32>,
    end_tokens: Vec<u32>,
    /// The keys that an export keeps, with the defaults filled in.
    keys: Map<String, Value>,
}

impl Family {
    fn causal_lm_class(&self) -> String {
        format!("{}ForCausalLM", self.name)
    }

    /// The class without an output layer.
    fn base_class(&self) -> String {
        let text = if self.model_type.ends_with("_text") { "Text" } else { "" };
        format!("{}{text}Model", self.name)
    }
}

impl FamilyConfig {
    pub fn parse(family: &'static Family, text: &str) -> Checked<Self> {
        let mut keys = ConfigKeys::parse(text)?;
        check_class(&keys, &family.causal_lm_class(), &family.base_class())?;
        for (key, default) in (family.defaults)().as_object().into_iter().flatten() {
            if !keys.contains(key) {
                keys.insert(key, default.clone());
            }
        }
        let end_tokens = keys.token_ids("eos_token_id", &[])?;
        let mut exported = keys.clone();
        exported.discard(NOT_CARRIED_OVER);

        let start_token = keys.token_ids("bos_token_id", &[])?.first().copied();
        let common = Common::take_from(&mut keys, family.name)?;
        let max_positions = common.max_positions;
        let spec = (family.decoder)(common, &mut keys)?;
        refuse_unsupported(&keys, family.key_checks)?;
        check_parameter_count(spec.matrix_parameters())?;
        let keys = exported.into_unread();
        Ok(Self { family, spec, max_positions, start_token, end_tokens, keys })
    }
}

impl fmt::Debug for FamilyConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}Config({})", self.family.name, json!(self.keys))
    }
}

impl ModelConfig for FamilyConfig {
    fn build(&self, device: &Device) -> Result<Layer<dyn LanguageModel>> {
        Ok(model::CausalLm::new(self.spec.clone(), self.to_json(), device)?.into_dyn())
    }

    fn to_json(&self) -> String {
        let family = self.family;
        let identity =
            json!({"architectures": [family.causal_lm_class()], "model_type": family.model_type});
        to_json(identity, &self.end_tokens, &self.keys)
    }

    fn vocabulary(&self) -> Vocabulary {
        Vocabulary::new(self.spec.vocab_size, self.max_positions)
            .with_special_tokens(self.start_token, &self.end_tokens)
    }
}

impl BuiltInConfig for FamilyConfig {
    fn set_dropout(&mut self, probability: f32) {
        let written = json!(shortest_decimal(probability));
        for layer in &mut self.spec.layers {
            if let MixerSpec::Attention(attention) = &mut layer.mixer {
                attention.dropout = probability;
            }
        }
        if let Some(residual) = &mut self.spec.residual_dropout {
            *residual = probability;
            self.keys.insert("resid_pdrop".into(), written.clone());
        }
        self.keys.insert("attention_dropout".into(), written);
    }

    fn key_value_heads(&self) -> usize {
        let heads = self.spec.layers.iter().map(|layer| match &layer.mixer {
            MixerSpec::Attention(attention) => attention.key_value_heads,
            MixerSpec::DeltaNet(delta_net) => delta_net.key_heads,
        });
        heads.min().unwrap_or(1)
    }

    fn end_tokens_mut(&mut self) -> &mut Vec<u32> {
        &mut self.end_tokens
    }
}

#[cfg(test)]
mod tests;
