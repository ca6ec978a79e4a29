//! Where a model comes from: a preset, a folder, a GGUF file or the Hub.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::data::download_bars;
use super::end_tokens::EndTokens;
use super::files::adapter_folder;
use super::options::Options;
use super::presets::{PRESETS, Preset, preset_named};
use crate::cli::flag_values::FLAG_NAMES;
use crate::data::{ChatTemplate, Tokenizer};
use crate::hub::{download_all_but_weights, download_config, download_model_with_progress};
use crate::models::gguf::{GgufModel, is_gguf};
use crate::models::hf::weights::WeightFiles;
use crate::models::{AnyConfig, AnyModel, Lora, Vocabulary, declares_bf16};
use crate::nn::Param;
use crate::text_file::{bad_file, is_listed};
use crate::{Device, Error, Result};

const TEMPLATE_FILE: &str = "chat_template.jinja";

pub(crate) enum Origin {
    Preset(&'static Preset),
    Folder(PathBuf),
    Gguf(PathBuf),
}

impl Origin {
    /// A folder wins over a preset of its name, and a preset over the Hub.
    pub fn find(
        name: Option<&str>,
        folder_of: impl FnOnce(&str) -> Result<PathBuf>,
    ) -> Result<Self> {
        let Some(name) = name else { return Ok(Self::Preset(&PRESETS[0])) };
        match preset_named(name) {
            Some(preset) => Ok(Self::Preset(preset)),
            None => Self::with_files(name, folder_of),
        }
    }

    /// Like [`find`](Self::find), where a preset would be of no use.
    pub fn with_files(name: &str, folder_of: impl FnOnce(&str) -> Result<PathBuf>) -> Result<Self> {
        if is_gguf(Path::new(name)) {
            Ok(Self::Gguf(name.into()))
        } else {
            folder_of(name).map(Self::Folder)
        }
    }
}

/// The folder of a local or Hub model, downloaded if need be.
pub(crate) fn find_folder(name: &str, show_downloads: bool) -> Result<PathBuf> {
    let found = download_model_with_progress(name, download_bars(show_downloads));
    found.map_err(|error| with_presets(name, error))
}

fn with_presets(name: &str, error: Error) -> Error {
    match error.without_source() {
        Error::Input(problem) if !name.contains('/') && !Path::new(name).exists() => {
            let presets: Vec<&str> = PRESETS.iter().map(|preset| preset.name).collect();
            Error::Input(format!(
                "{problem} (`train`, `plan` and `graph` take the presets {})",
                presets.join(", ")
            ))
        }
        _ => error,
    }
}

/// A model's files, opened and checked.
pub(crate) struct ModelSource {
    pub origin: Origin,
    pub config: AnyConfig,
    pub tokenizer: Tokenizer,
    weights: Option<WeightFiles>,
    /// It holds the weights, in place of `weights`.
    gguf: Option<Arc<GgufModel>>,
    /// Whether its matrices are bf16 in their files, as far as is known.
    pub is_bf16: bool,
    own_ends: EndTokens,
    /// Whether a flag has replaced the chat template.
    has_given_template: bool,
}

impl ModelSource {
    pub fn open(origin: Origin) -> Result<Self> {
        Self::open_with(origin, WeightFiles::open)
    }

    /// Neither fetches nor reads the weights.
    pub fn without_weights(options: &Options) -> Result<Self> {
        let folder_of = |name: &str| {
            download_all_but_weights(name, download_bars(true))
                .map_err(|error| with_presets(name, error))
        };
        Self::open_with(Origin::find(options.model.as_deref(), folder_of)?, |_| Ok(None))?
            .with_flags(options)
    }

    fn open_with(
        origin: Origin,
        open_weights: fn(&Path) -> Result<Option<WeightFiles>>,
    ) -> Result<Self> {
        let mut gguf = None;
        let (mut config, tokenizer, weights) = match &origin {
            Origin::Preset(preset) => (preset.config()?, Tokenizer::bytes(), None),
            Origin::Folder(folder) => {
                let config = AnyConfig::from_folder(folder)?;
                let weights = open_weights(folder)?;
                (config, Tokenizer::from_folder_or_bytes(folder)?, weights)
            }
            Origin::Gguf(path) => {
                let model = gguf.insert(Arc::new(GgufModel::open(path)?));
                let tokenizer = Tokenizer::from_contents(&model.tokenizer_files, path)?;
                (AnyConfig::Language(model.config.clone()), tokenizer, None)
            }
        };
        let is_bf16 = weights.as_ref().is_some_and(are_bf16);
        let configured = config.end_tokens_mut().cloned().unwrap_or_default();
        let own_ends = match &origin {
            Origin::Preset(_) => EndTokens::as_configured(configured),
            Origin::Folder(folder) => EndTokens::new(configured, &tokenizer, folder),
            Origin::Gguf(_) => EndTokens::of_gguf(configured, &tokenizer),
        };
        let mut source = Self {
            origin,
            config,
            tokenizer,
            weights,
            gguf,
            is_bf16,
            own_ends,
            has_given_template: false,
        };
        source.settle_end_tokens();
        Ok(source)
    }

    /// Fetches nothing but the config, and reads only that and the headers of any weights.
    pub fn config_alone(options: &Options) -> Result<Self> {
        let folder_of =
            |name: &str| download_config(name).map_err(|error| with_presets(name, error));
        let origin = Origin::find(options.model.as_deref(), folder_of)?;
        let (config, is_bf16) = match &origin {
            Origin::Preset(preset) => (preset.config()?, false),
            Origin::Gguf(_) => return Self::open(origin)?.with_flags(options),
            Origin::Folder(folder) => {
                let config = AnyConfig::from_folder(folder)?;
                let is_local = folder == Path::new(options.model_name());
                match WeightFiles::open(folder) {
                    Ok(Some(weights)) => (config, are_bf16(&weights)),
                    // A run would start from random weights.
                    Ok(None) if is_local => (config, false),
                    _ => (config, declares_bf16(folder)?),
                }
            }
        };
        let own_ends = EndTokens::as_configured(
            config.vocabulary().map(|vocabulary| vocabulary.ends).unwrap_or_default(),
        );
        Self {
            origin,
            config,
            tokenizer: Tokenizer::bytes(),
            weights: None,
            gguf: None,
            is_bf16,
            own_ends,
            has_given_template: false,
        }
        .with_flags(options)
    }

    pub fn with_flags(mut self, options: &Options) -> Result<Self> {
        if let Some(probability) = options.dropout {
            self.config.set_dropout(probability as f32);
        }
        if let Some(path) = &options.chat_template {
            self.tokenizer.set_chat_template(path)?;
            self.chat_template().map_err(|why| bad_file("--chat-template", path, why))?;
            self.has_given_template = true;
            self.settle_end_tokens();
        } else if let Some(folder) = adapter_folder(options) {
            self.use_template_of_adapter(&folder)?;
        }
        Ok(self)
    }

    /// An adapter that has a chat template was trained with it.
    pub fn use_template_of_adapter(&mut self, folder: &Path) -> Result<()> {
        let path = folder.join(TEMPLATE_FILE);
        if is_listed(&path) {
            self.tokenizer.set_chat_template(&path)?;
            self.has_given_template = true;
            self.settle_end_tokens();
        }
        Ok(())
    }

    pub fn chat_template(&self) -> Result<ChatTemplate> {
        ChatTemplate::with_setting_names(&self.tokenizer, FLAG_NAMES)
    }

    /// The model must stop at its tokenizer's end token and where its template ends an answer,
    /// whoever runs it. A template that cannot be used is reported if a conversation needs it.
    fn settle_end_tokens(&mut self) {
        let mut all = self.own_ends.usable.clone();
        if let Ok(template) = self.chat_template() {
            all.extend(
                template.end_tokens().iter().filter(|id| !self.own_ends.usable.contains(id)),
            );
        }
        if let Some(ends) = self.config.end_tokens_mut().filter(|ends| **ends != all) {
            self.tokenizer.files_mut().set_end_tokens(&all);
            *ends = all;
        }
    }

    /// Refuses a model whose end token is ordinary text.
    pub fn check_end_tokens(&self) -> Result<()> {
        match self.end_token_problem() {
            Some((folder, problem)) => Err(bad_file("model folder", folder, problem)),
            None => Ok(()),
        }
    }

    /// The model's folder, and what is wrong with its end token.
    pub(super) fn end_token_problem(&self) -> Option<(&Path, String)> {
        Some((self.folder()?, self.own_ends.problem(&self.config.vocabulary()?.ends)?))
    }

    /// The files that go beside an adapter, since its base model lacks what they say.
    pub fn adapter_files(&self) -> Vec<(&'static str, Vec<u8>)> {
        let files = self.tokenizer.files();
        let template = files.iter().find(|(file, _)| *file == TEMPLATE_FILE);
        let ends = self.config.vocabulary().map(|known| known.ends).filter(|ends| !ends.is_empty());
        let template = template.map(|(name, source)| (name, source.to_vec()));
        template.into_iter().chain(ends.map(|ends| files.generation_config(&ends))).collect()
    }

    /// The vocabulary with the end tokens of the config alone, as the first release had it.
    pub(super) fn first_release_vocabulary(&self) -> Option<Vocabulary> {
        let mut vocabulary = self.config.vocabulary()?;
        let is_known = |id: &u32| (*id as usize) < vocabulary.size;
        vocabulary.ends = self.own_ends.configured.iter().copied().filter(is_known).collect();
        if vocabulary.ends.is_empty() && self.has_given_template {
            vocabulary
                .ends
                .extend(self.chat_template().ok().and_then(|template| template.end_token()));
        }
        Some(vocabulary)
    }

    pub(super) fn weights(&self) -> Option<&WeightFiles> {
        self.weights.as_ref()
    }

    pub fn has_weights(&self) -> bool {
        self.weights.is_some() || self.gguf.is_some()
    }

    pub(super) fn gguf(&self) -> Option<&Arc<GgufModel>> {
        self.gguf.as_ref()
    }

    pub(super) fn folder(&self) -> Option<&Path> {
        match &self.origin {
            Origin::Preset(_) | Origin::Gguf(_) => None,
            Origin::Folder(folder) => Some(folder),
        }
    }

    /// Its folder, or its GGUF file.
    pub(super) fn path(&self) -> Option<&Path> {
        match &self.origin {
            Origin::Preset(_) => None,
            Origin::Folder(path) | Origin::Gguf(path) => Some(path),
        }
    }

    pub fn build(&self, device: &Device, lora: Option<&Lora>) -> Result<AnyModel> {
        let model = self.config.build(device)?;
        if let Some((folder, files)) = self.folder().zip(self.weights.as_ref()) {
            model.attach(folder, files)?;
        }
        if let Some(gguf) = &self.gguf {
            gguf.attach(&model.layer)?;
        }
        model.adapt(lora)?;
        Ok(model)
    }

    /// Like [`build`](Self::build), for a model that will not train. A GGUF file then keeps its
    /// blocks even with no adapter.
    pub fn build_for_inference(&self, device: &Device, lora: Option<&Lora>) -> Result<AnyModel> {
        let model = self.build(device, lora)?;
        if self.gguf.is_some() && lora.is_none() {
            model.layer.parameters().iter().for_each(Param::freeze_losslessly);
        }
        Ok(model)
    }
}

fn are_bf16(weights: &WeightFiles) -> bool {
    weights.tensors().all(|(_, tensor)| tensor.shape().len() != 2 || tensor.is_bf16())
}
