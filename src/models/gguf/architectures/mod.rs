//! llama.cpp's architectures, each with the config keys and tensor names of its families.

mod gemma;
mod gpt2;
mod llama;
mod qwen35;
pub(super) mod rope;

use std::collections::HashMap;

use super::conversion::Transform;
use super::format::{Metadata, Value};
use super::text_config::TextConfig;
use crate::models::hf::config_keys::Checked;

pub(super) const ARCHITECTURES: &[&Architecture] = &[
    &llama::LLAMA,
    &llama::QWEN2,
    &llama::QWEN3,
    &llama::SMOLLM3,
    &llama::PHI3,
    &gemma::GEMMA3,
    &gemma::GEMMA4,
    &qwen35::QWEN35,
    &gpt2::GPT2,
];

/// The fix for a setting that llama.cpp cannot follow.
pub(super) const USE_HF: &str = "export this model with --format hf";

pub(super) struct Architecture {
    /// `general.architecture`, which also starts the keys of its settings.
    pub name: &'static str,
    /// The families that export as it. A file reads back as the first.
    pub model_types: &'static [&'static str],
    pub settings: &'static [&'static [Setting]],
    /// Every tensor that llama.cpp uses. It would fail on, or ignore, any other.
    pub tensors: &'static [&'static [TensorRule]],
    /// Adds what is no plain copy of a config key, and refuses what llama.cpp cannot follow.
    derive: fn(&TextConfig, &Shapes, &mut Hyperparameters) -> Checked<()>,
}

/// The shapes of a model's tensors, by their GGUF names.
pub(super) type Shapes = HashMap<String, Vec<usize>>;

/// A config key whose value is that of a metadata key.
pub(super) struct Setting {
    pub config_key: &'static str,
    /// Without the architecture's name.
    pub metadata_key: &'static str,
    /// Whether it is an f32, and not a u32.
    pub is_float: bool,
}

/// A tensor's name in transformers and in GGUF, with `{}` for the number of its layer.
pub(super) struct TensorRule {
    pub hf_name: &'static str,
    pub gguf_name: &'static str,
    pub transform: Transform,
}

/// All that llama.cpp needs to know of a model, besides its weights and its tokenizer.
#[derive(Default)]
pub(super) struct Hyperparameters {
    /// Without the architecture's name before each key.
    pub metadata: Metadata,
    /// Settings that GGUF holds as tensors.
    pub vectors: Vec<(&'static str, Vec<f32>)>,
    /// What the user should know about running the model in llama.cpp.
    pub notes: Vec<String>,
}

impl Architecture {
    pub fn named(name: &str) -> Option<&'static Self> {
        ARCHITECTURES.iter().copied().find(|known| known.name == name)
    }

    pub fn of_model_type(model_type: &str) -> Option<&'static Self> {
        ARCHITECTURES.iter().copied().find(|known| known.model_types.contains(&model_type))
    }

    pub fn settings(&self) -> impl Iterator<Item = &'static Setting> {
        self.settings.iter().copied().flatten()
    }

    /// The GGUF name of transformers' tensor `hf_name`, and its transform.
    pub fn gguf_tensor(&self, hf_name: &str) -> Option<(String, Transform)> {
        self.tensors.iter().copied().flatten().find_map(|rule| {
            Some((renamed(hf_name, rule.hf_name, rule.gguf_name)?, rule.transform))
        })
    }

    /// The inverse of [`gguf_tensor`](Self::gguf_tensor).
    pub fn hf_tensor(&self, gguf_name: &str) -> Option<(String, Transform)> {
        self.tensors.iter().copied().flatten().find_map(|rule| {
            Some((renamed(gguf_name, rule.gguf_name, rule.hf_name)?, rule.transform))
        })
    }

    pub fn hyperparameters(
        &self,
        config: &TextConfig,
        shapes: &Shapes,
    ) -> Checked<Hyperparameters> {
        let mut parameters = Hyperparameters::default();
        for Setting { config_key, metadata_key, is_float } in self.settings() {
            let number = config.number(config_key)?;
            let value =
                if *is_float { Value::F32(number as f32) } else { Value::U32(number as u32) };
            parameters.set(metadata_key, value);
        }
        (self.derive)(config, shapes, &mut parameters)?;
        Ok(parameters)
    }
}

impl Hyperparameters {
    fn set(&mut self, key: &str, value: Value) {
        self.metadata.insert(key.into(), value);
    }
}

/// `name` in the form `to`, if it has the form `from`.
fn renamed(name: &str, from: &str, to: &str) -> Option<String> {
    let Some((before, after)) = from.split_once("{}") else {
        return (name == from).then(|| to.into());
    };
    let layer = name.strip_prefix(before)?.strip_suffix(after)?;
    let is_plain_number = layer.parse::<u32>().is_ok_and(|number| number.to_string() == layer);
    is_plain_number.then(|| to.replace("{}", layer))
}

/// The `n` for which every `n`th of the `layers` is marked, and no other.
fn period_of(layers: &[bool]) -> Option<usize> {
    let period = layers.iter().position(|&marked| marked).unwrap_or(layers.len()) + 1;
    let fits = |(index, &marked): (usize, &bool)| marked == (index + 1).is_multiple_of(period);
    layers.iter().enumerate().all(fits).then_some(period)
}

const fn count(config_key: &'static str, metadata_key: &'static str) -> Setting {
    Setting { config_key, metadata_key, is_float: false }
}

const fn float(config_key: &'static str, metadata_key: &'static str) -> Setting {
    Setting { config_key, metadata_key, is_float: true }
}

const fn rule(hf_name: &'static str, gguf_name: &'static str, transform: Transform) -> TensorRule {
    TensorRule { hf_name, gguf_name, transform }
}

const fn same(hf_name: &'static str, gguf_name: &'static str) -> TensorRule {
    rule(hf_name, gguf_name, Transform::Same)
}
