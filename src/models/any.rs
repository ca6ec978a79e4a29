//! A model of whichever family its config names.

use std::path::Path;

pub(crate) use super::cnn::Cnn;
use super::config_file::read_config;
use super::config_keys::ConfigKeys;
use super::export::{Naming, save_folder};
use super::import::attach_weights;
use super::weights::WeightFiles;
use super::{Gpt2, Gpt2Config, LanguageModel, Llama, LlamaConfig, Lora, gpt2};
use crate::nn::{Layer, Param};
use crate::parallel::Style;
use crate::{Device, Result, Tensor};

pub(crate) type AnyLanguageModel = Layer<dyn LanguageModel>;

#[derive(Clone)]
pub(crate) enum Config {
    Llama(LlamaConfig),
    Gpt2(Gpt2Config),
    Cnn,
}

/// What a language model can read and write.
#[derive(Clone, Debug)]
pub(crate) struct Vocabulary {
    pub size: usize,
    pub start: Option<u32>,
    pub ends: Vec<u32>,
    /// The longest text that it was made for.
    pub positions: usize,
    /// Whether it has no arithmetic at all for a longer one.
    pub positions_are_fixed: bool,
}

impl Config {
    pub fn from_folder(folder: &Path) -> Result<Self> {
        match read_config(folder, |text| ConfigKeys::parse(text)?.text("model_type"))?.as_deref() {
            Some("gpt2") => Gpt2Config::from_folder(folder).map(Self::Gpt2),
            Some(Cnn::MODEL_TYPE) => Ok(Self::Cnn),
            _ => LlamaConfig::from_folder(folder).map(Self::Llama),
        }
    }

    /// For the family of the config in `json`.
    pub fn naming_of(json: &str) -> Naming {
        if Gpt2Config::from_json(json).is_ok() { gpt2::NAMING } else { Naming::PLAIN }
    }

    pub fn to_json(&self) -> String {
        match self {
            Self::Llama(own) => own.to_json(),
            Self::Gpt2(own) => own.to_json(),
            Self::Cnn => format!("{:#}\n", serde_json::json!({"model_type": Cnn::MODEL_TYPE})),
        }
    }

    /// `None` unless it is a language model.
    pub fn vocabulary(&self) -> Option<Vocabulary> {
        let (size, start, ends, positions) = match self {
            Self::Llama(own) => {
                (own.vocab_size, own.bos_token_id, &own.eos_token_ids, own.max_position_embeddings)
            }
            Self::Gpt2(own) => {
                (own.vocab_size, own.bos_token_id, &own.eos_token_ids, own.n_positions)
            }
            Self::Cnn => return None,
        };
        let is_known = |id: &u32| (*id as usize) < size;
        Some(Vocabulary {
            size,
            start: start.filter(is_known),
            ends: ends.iter().copied().filter(is_known).collect(),
            positions,
            positions_are_fixed: matches!(self, Self::Gpt2(_)),
        })
    }

    pub fn set_dropout(&mut self, given: f32) {
        match self {
            Self::Llama(own) => own.attention_dropout = given,
            Self::Gpt2(own) => {
                (own.embd_pdrop, own.attn_pdrop, own.resid_pdrop) = (given, given, given)
            }
            Self::Cnn => {}
        }
    }

    /// Whether padding a sample changes the results for its tokens.
    pub fn notices_padding(&self) -> bool {
        match self {
            Self::Llama(own) => own.attention_dropout > 0.0 || own.rotates_by_length(),
            Self::Gpt2(own) => own.attn_pdrop > 0.0,
            Self::Cnn => false,
        }
    }

    /// The pieces that tensor parallelism cannot cut, if it has attention.
    pub fn key_value_heads(&self) -> Option<usize> {
        match self {
            Self::Llama(own) => Some(own.num_key_value_heads),
            Self::Gpt2(own) => Some(own.n_head),
            Self::Cnn => None,
        }
    }

    pub fn end_tokens_mut(&mut self) -> Option<&mut Vec<u32>> {
        match self {
            Self::Llama(own) => Some(&mut own.eos_token_ids),
            Self::Gpt2(own) => Some(&mut own.eos_token_ids),
            Self::Cnn => None,
        }
    }

    /// The count of its like blocks, if it has any.
    pub fn layers_mut(&mut self) -> Option<&mut usize> {
        match self {
            Self::Llama(own) => Some(&mut own.num_hidden_layers),
            Self::Gpt2(own) => Some(&mut own.n_layer),
            Self::Cnn => None,
        }
    }

    /// With random weights.
    pub fn build(&self, device: &Device) -> Result<Model> {
        let (network, blocks) = match self {
            Self::Llama(own) => {
                (Network::Language(Llama::new(own, device)?.viewed(|own| own as _)), Llama::BLOCKS)
            }
            Self::Gpt2(own) => {
                (Network::Language(Gpt2::new(own, device)?.viewed(|own| own as _)), Gpt2::BLOCKS)
            }
            Self::Cnn => (Network::Images(Cnn::new(device)?), Cnn::BLOCKS),
        };
        let layer = match &network {
            Network::Language(own) => own.erased(),
            Network::Images(own) => own.erased(),
        };
        Ok(Model { layer, blocks, network })
    }
}

pub(crate) struct Model {
    pub layer: Layer,
    /// The pattern that names the units of FSDP and of recomputation.
    pub blocks: &'static str,
    network: Network,
}

enum Network {
    Language(AnyLanguageModel),
    Images(Layer<Cnn>),
}

impl Model {
    pub fn language(&self) -> Option<&AnyLanguageModel> {
        if let Network::Language(own) = &self.network { Some(own) } else { None }
    }

    /// The parameters that are not frozen.
    pub fn trained(&self) -> Vec<(String, Param)> {
        self.layer.named_parameters().into_iter().filter(|(_, own)| own.is_trainable()).collect()
    }

    pub fn attach(&self, folder: &Path, files: &WeightFiles) -> Result<()> {
        let naming = self.language().map_or(Naming::PLAIN, |own| own.naming());
        attach_weights(&self.layer, folder, files, naming)
    }

    pub fn adapt(&self, lora: Option<&Lora>) -> Result<()> {
        lora.zip(self.language()).map_or(Ok(()), |(lora, own)| lora.apply(own))
    }

    pub fn tp_plan(&self, sequence_parallel: bool) -> Vec<(String, Style)> {
        self.language().map_or_else(Cnn::tp_plan, |own| own.plan(sequence_parallel))
    }

    /// The sum of the targets' losses, and a classifier's score for each class.
    pub fn loss_sum(&self, inputs: &Tensor, targets: &Tensor) -> Result<(Tensor, Option<Tensor>)> {
        match &self.network {
            Network::Language(own) => Ok((own.loss_sum(inputs, targets)?, None)),
            Network::Images(own) => {
                let scores = own.forward(inputs)?;
                Ok((scores.cross_entropy_each(targets)?.sum()?, Some(scores.detach())))
            }
        }
    }

    /// Every rank calls it, and one has a `folder`.
    pub fn save(&self, folder: Option<&Path>) -> Result<()> {
        match self.language() {
            Some(own) => own.save(folder),
            None => save_folder(&self.layer, Naming::PLAIN, &Config::Cnn.to_json(), folder),
        }
    }
}
