//! A language model or the image classifier, behind one set of methods.

use std::cmp::Reverse;
use std::path::Path;

use super::decoder::naming_of;
use super::hf::TensorNaming;
use super::hf::export::{adapters, save_folder};
use super::hf::import::attach_weights;
use super::hf::weights::WeightFiles;
use super::lora::adaptable_linears;
use super::{AnyConfig, Cnn, LanguageModel, Lora};
use crate::accel::Quantization;
use crate::nn::{Layer, Param, Recipe, Storage};
use crate::parallel::{Style, pipeline_blocks};
use crate::{DType, Error, Result};

/// Any model that the command line trains.
#[derive(Clone)]
pub(crate) struct AnyModel {
    pub layer: Layer,
    /// The patterns that name the units of FSDP and of gradient checkpointing.
    pub blocks: Vec<String>,
    /// The same layer, unless it is the classifier.
    language: Option<Layer<dyn LanguageModel>>,
    /// A copy of the initial model, for an objective that compares with one.
    reference: Option<Layer<dyn LanguageModel>>,
}

/// How many of the linear layers that LoRA can adapt are quantised.
pub(crate) struct QuantizedLayers {
    pub quantized: usize,
    pub total: usize,
    /// The formats in use, the commonest first.
    pub formats: Vec<Quantization>,
}

impl From<Layer<dyn LanguageModel>> for AnyModel {
    fn from(model: Layer<dyn LanguageModel>) -> Self {
        Self {
            layer: model.erased(),
            blocks: model.blocks(),
            language: Some(model),
            reference: None,
        }
    }
}

impl From<Layer<Cnn>> for AnyModel {
    fn from(model: Layer<Cnn>) -> Self {
        Self {
            layer: model.erased(),
            blocks: vec![Cnn::BLOCKS.into()],
            language: None,
            reference: None,
        }
    }
}

impl AnyModel {
    /// `None` for the classifier.
    pub fn language(&self) -> Option<&Layer<dyn LanguageModel>> {
        self.language.as_ref()
    }

    pub fn reference(&self) -> Option<&Layer<dyn LanguageModel>> {
        self.reference.as_ref()
    }

    /// Adds a copy of this model, which `config` built, and which has no adapters or layout yet.
    /// The copy reads or draws its own weights, so a resume does not change it.
    pub fn with_reference(self, config: &AnyConfig) -> Result<Self> {
        let params = self.layer.parameters();
        let Some(device) = params.first().map(Param::device) else { return Ok(self) };
        let copy = config.build(device)?;
        for (copied, param) in copy.layer.parameters().iter().zip(&params) {
            copied.start_as(param);
        }
        for ((_, copied), (_, buffer)) in
            copy.layer.named_buffers().iter().zip(self.layer.named_buffers())
        {
            copied.replace(buffer.stored());
        }
        Ok(Self { reference: copy.language, ..self })
    }

    /// Makes `other`, which has no adapters or layout yet, the reference.
    pub fn with_reference_model(self, other: &Self) -> Self {
        Self { reference: other.language.clone(), ..self }
    }

    /// The names of the blocks that a pipeline is cut between.
    pub fn block_names(&self) -> Vec<String> {
        pipeline_blocks(&self.layer, &self.blocks)
    }

    pub fn has_adapters(&self) -> bool {
        !adapters(&self.layer).is_empty()
    }

    pub fn trainable_parameters(&self) -> Vec<(String, Param)> {
        let mut params = self.layer.named_parameters();
        params.retain(|(_, param)| param.is_trainable());
        params
    }

    /// Makes the parameters start from `files`, which are in `folder`.
    pub fn attach(&self, folder: &Path, files: &WeightFiles) -> Result<()> {
        attach_weights(&self.layer, folder, files, naming_of(&self.layer))
    }

    /// Stores the weights as if they came from a bf16 file, for a plan, which reads no values.
    pub fn assume_bf16_file(&self) {
        let unread = Recipe::new("a bf16 file".into(), |_, _| Ok(())).lossless_in(Storage::BF16);
        for param in self.layer.parameters() {
            param.set_recipe(unread.clone());
        }
    }

    pub fn quantized_layers(&self) -> QuantizedLayers {
        let linears = adaptable_linears(&self.layer);
        let storages = linears.iter().map(|target| target.layer.weight.storage());
        let storages = Vec::from_iter(storages);
        let count = |format: &Quantization| {
            storages.iter().filter(|&&storage| storage == Storage::Blocks(*format)).count()
        };
        let mut formats =
            Vec::from_iter(Quantization::ALL.into_iter().filter(|format| count(format) > 0));
        formats.sort_by_key(|format| Reverse(count(format)));
        QuantizedLayers {
            quantized: formats.iter().map(count).sum(),
            total: linears.len(),
            formats,
        }
    }

    /// Applies `lora` to a language model. The classifier stays as it is.
    pub fn adapt(&self, lora: Option<&Lora>) -> Result<()> {
        let in_file = || self.layer.parameters().iter().find_map(Param::format_in_file);
        if let Some(format) = lora.and_then(Lora::quantization).and_then(|_| in_file()) {
            return Err(Error::Input(format!(
                "--quantize would round weights that the model's file has in {format} already; drop \
                 the flag, since the file's blocks are used as they are"
            )));
        }
        match lora {
            Some(lora) if self.language.is_some() => lora.apply(&self.layer),
            _ => Ok(()),
        }
    }

    pub fn tp_plan(&self, sequence_parallel: bool) -> Vec<(String, Style)> {
        match &self.language {
            Some(model) => model.tp_plan(sequence_parallel),
            None => Cnn::tp_plan(),
        }
    }

    /// Every rank calls this, and one has a `folder`.
    pub fn save(&self, folder: Option<&Path>, dtype: DType) -> Result<()> {
        match &self.language {
            Some(model) => model.save_as(folder, dtype),
            None => save_folder(
                &self.layer,
                TensorNaming::PLAIN,
                Some(&Cnn::config_json()),
                dtype,
                folder,
            ),
        }
    }
}
