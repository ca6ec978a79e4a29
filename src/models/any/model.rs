//! What a run does with a model, whatever its family.

use std::path::Path;

use super::{Cnn, Config};
use crate::models::export::{Naming, save_folder};
use crate::models::import::attach_weights;
use crate::models::lora::decoder_linears;
use crate::models::weights::WeightFiles;
use crate::models::{Gpt2, LanguageModel, Llama, Lora};
use crate::nn::{Layer, Param, Recipe, Storage};
use crate::parallel::Style;
use crate::{DType, Device, Result, Tensor};

pub(crate) type AnyLanguageModel = Layer<dyn LanguageModel>;

impl Config {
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

    /// For a plan, which reads no values: its weights are as if from a bf16 file.
    pub fn assume_bf16_file(&self) {
        let unread = Recipe::new("a bf16 file".into(), |_, _| Ok(())).lossless_in(Storage::BF16);
        self.layer.parameters().iter().for_each(|param| param.set_recipe(unread.clone()));
    }

    /// The counts of the decoder's linear layers that are quantised, and of all.
    pub fn quantized_layers(&self) -> (usize, usize) {
        let all = self.language().map(decoder_linears).unwrap_or_default();
        let storages = all.iter().map(|(_, layer)| layer.weight.storage());
        (storages.filter(|storage| matches!(storage, Storage::Blocks(_))).count(), all.len())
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
    pub fn save(&self, folder: Option<&Path>, dtype: DType) -> Result<()> {
        match self.language() {
            Some(own) => own.save_as(folder, dtype),
            None => {
                save_folder(&self.layer, Naming::PLAIN, (&Config::Cnn.to_json(), dtype), folder)
            }
        }
    }
}
