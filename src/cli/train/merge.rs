//! A base model with a saved adapter on it, in one process.

use std::path::{Path, PathBuf};

use clap::Args;
use serde::{Deserialize, Serialize};

use super::inputs::initial_weights;
use super::lora_flags::base_warning;
use super::options::{Options, PrecisionFlag};
use super::source::{ModelSource, Origin, find_folder};
use crate::accel::Quantization;
use crate::cli::console::note;
use crate::cli::flag_values::quantization;
use crate::models::{AnyConfig, AnyModel, Lora};
use crate::text_file::{bad_file, is_listed, read_json};
use crate::train::{RunFingerprint, keys};
use crate::{DType, Device, Error, Result};

/// The flags with which `generate` and `export` name a model.
#[derive(Args)]
pub(crate) struct ModelFlags {
    /// A Hugging Face folder, such as a run's `model`, a GGUF file, or a Hub id
    #[arg(long = "model", value_name = "MODEL")]
    pub name: String,
    /// A PEFT LoRA adapter for the model, such as a run's `adapter`
    #[arg(long, value_name = "DIR")]
    pub adapter: Option<PathBuf>,
    /// Quantise the model's linear layers, as the run that trained --adapter did
    #[arg(long, value_name = "FORMAT", value_parser = quantization(), requires = "adapter")]
    quantize: Option<Quantization>,
}

impl ModelFlags {
    /// The model's own files, without what an adapter changes in them.
    pub fn open_base(&self) -> Result<ModelSource> {
        ModelSource::open(Origin::with_files(&self.name, |name| find_folder(name, true))?)
    }

    /// The model, with the weights and the chat template of the adapter if there is one.
    pub fn open(&self, device: &Device) -> Result<(ModelSource, AnyModel)> {
        let Self { name, adapter, quantize } = self;
        let mut lora = adapter.as_ref().map(Lora::load).transpose()?;
        if let Some(format) = *quantize {
            lora = lora.map(|lora| lora.quantize(format));
        }
        let mut source = self.open_base()?;
        if let Some(folder) = adapter {
            source.use_template_of_adapter(folder)?;
            base_warning(&source, folder, *quantize).into_iter().for_each(note);
        }
        // An export of the first release may have such an end token, and must still open.
        if let Some((folder, problem)) = source.end_token_problem() {
            note(format!("warning: model folder {}: {problem}", folder.display()));
        }
        let model = source.build_for_inference(device, lora.as_ref())?;
        let problem = if !source.has_weights() {
            "it has no weights; download its model.safetensors"
        } else if adapter.is_some() && model.language().is_none() {
            "it classifies images, and takes no adapter; name a language model"
        } else {
            return Ok((source, model));
        };
        Err(Error::Input(format!("cannot use the model {name}: {problem}")))
    }
}

/// How a LoRA run held its frozen weights, where its fingerprint does not say.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct BaseStorage {
    rounded_to_bf16: bool,
}

impl BaseStorage {
    const FILE: &str = "base_storage.json";

    /// Its file for a checkpoint.
    pub fn attachment(options: &Options) -> (&'static str, Vec<u8>) {
        let storage = Self { rounded_to_bf16: options.precision == PrecisionFlag::Bf16 };
        (Self::FILE, serde_json::json!(storage).to_string().into_bytes())
    }

    fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(Self::FILE);
        if is_listed(&path) { read_json(&path, "file", 1 << 20) } else { Ok(Self::default()) }
    }
}

/// A LoRA checkpoint, on its way to the model that its run would export at that step.
pub(crate) struct MergedCheckpoint<'a> {
    /// The checkpoint as an adapter's folder, with all its attachments.
    pub adapter: &'a Path,
    pub fingerprint: &'a RunFingerprint,
    /// The base model, if it is not where the adapter's config says.
    pub base: Option<&'a str>,
}

impl MergedCheckpoint<'_> {
    pub fn open(&self, device: &Device) -> Result<(ModelSource, AnyModel)> {
        let lora = self.lora()?;
        let name = self.base.or(lora.base_model()).unwrap_or_default();
        let origin = Origin::find(Some(name), |name| find_folder(name, true));
        let mut source = ModelSource::open(origin.map_err(|error| self.with_advice(error))?)?;
        source.use_template_of_adapter(self.adapter)?;
        self.take_config_of_run(&mut source)?;
        // A base with no weights was drawn from the run's seed.
        device.set_seed(self.entry("--seed").and_then(|seed| seed.parse().ok()).unwrap_or(0));
        let model = source.build(device, Some(&lora))?;
        if self.entry(keys::INITIAL_WEIGHTS) != Some(&initial_weights(&source, &model, true)) {
            let problem = "its weights are not those that the run started from; name that model \
                           with --model";
            return Err(bad_file("the base model", Path::new(name), problem));
        }
        // Rounding to bf16 changes nothing in a base that is bf16 already.
        if !source.is_bf16 && !is_listed(&self.adapter.join(BaseStorage::FILE)) {
            note(
                "note: an earlier gradmesh wrote this checkpoint, and did not record --precision, so \
                 the base is not rounded; if the run had --precision bf16, its own export differs by \
                 that rounding",
            );
        }
        Ok((source, model))
    }

    fn entry(&self, key: &str) -> Option<&str> {
        self.fingerprint.fixed.get(key).map(String::as_str)
    }

    fn lora(&self) -> Result<Lora> {
        let mut lora = Lora::load(self.adapter)?;
        for format in [Quantization::Q8_0, Quantization::Q4_0] {
            if self.entry("--quantize") == Some(&format.to_string()) {
                lora = lora.quantize(format);
            }
        }
        let is_rounded = BaseStorage::read(self.adapter)?.rounded_to_bf16;
        Ok(if is_rounded { lora.frozen_dtype(DType::BF16) } else { lora })
    }

    /// The run's config has its end tokens, and any `--dropout`.
    fn take_config_of_run(&self, source: &mut ModelSource) -> Result<()> {
        let mut config = AnyConfig::from_folder(self.adapter)?;
        if let Some(ends) = config.end_tokens_mut()
            && source.config.end_tokens_mut().is_some_and(|known| known != ends)
        {
            source.tokenizer.files_mut().set_end_tokens(ends);
        }
        source.config = config;
        Ok(())
    }

    fn with_advice(&self, error: Error) -> Error {
        match error.without_source() {
            Error::Input(problem) if self.base.is_none() => {
                Error::Input(format!("{problem}. If the run's base model has moved, give --model"))
            }
            _ => error,
        }
    }
}
