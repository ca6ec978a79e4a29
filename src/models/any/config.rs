//! The config of whichever family a folder names.

use std::path::Path;

use super::Cnn;
use crate::Result;
use crate::models::config_file::read_config;
use crate::models::config_keys::ConfigKeys;
use crate::models::export::Naming;
use crate::models::{Gpt2Config, LlamaConfig, gpt2};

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
}
