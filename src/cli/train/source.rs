//! Where a model comes from: a preset, a folder or the Hub.

use std::path::{Path, PathBuf};

use indicatif::ProgressBar;

use super::files::adapter_folder;
use super::options::Options;
use super::presets::{PRESETS, Preset};
use crate::cli::console::byte_bar;
use crate::cli::flag_values::FLAG_NAMES;
use crate::data::{ChatTemplate, Tokenizer};
use crate::hub::{download_config, download_model_with_progress};
use crate::models::hf::weights::WeightFiles;
use crate::models::{AnyConfig, AnyModel, Lora, declares_bf16};
use crate::text_file::{bad_file, is_listed};
use crate::{Device, Error, Result};

const TEMPLATE_FILE: &str = "chat_template.jinja";

pub(crate) enum Origin {
    Preset(&'static Preset),
    Folder(PathBuf),
}

impl Origin {
    /// A folder wins over a preset of its name, and a preset over the Hub.
    pub fn find(
        name: Option<&str>,
        folder_of: impl FnOnce(&str) -> Result<PathBuf>,
    ) -> Result<Self> {
        let Some(name) = name else { return Ok(Self::Preset(&PRESETS[0])) };
        match PRESETS.iter().find(|preset| preset.name == name) {
            Some(preset) if !Path::new(name).is_dir() => Ok(Self::Preset(preset)),
            _ => folder_of(name).map(Self::Folder),
        }
    }
}

/// The folder of a local or Hub model, downloaded if need be.
pub(crate) fn find_folder(name: &str, show_downloads: bool) -> Result<PathBuf> {
    let (mut shown_file, mut bar) = (String::new(), ProgressBar::hidden());
    let found = download_model_with_progress(name, |progress| {
        if show_downloads && shown_file != progress.file {
            shown_file = progress.file.to_owned();
            bar =
                byte_bar("downloading", &progress.file.escape_debug().to_string(), progress.total);
        }
        bar.set_position(progress.done);
    });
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
    /// Whether its matrices are bf16 in their files, as far as is known.
    pub is_bf16: bool,
}

impl ModelSource {
    pub fn open(origin: Origin) -> Result<Self> {
        let (config, tokenizer, weights) = match &origin {
            Origin::Preset(preset) => (preset.config()?, Tokenizer::bytes(), None),
            Origin::Folder(folder) => {
                let config = AnyConfig::from_folder(folder)?;
                let weights = WeightFiles::open(folder)?;
                (config, Tokenizer::from_folder_or_bytes(folder)?, weights)
            }
        };
        let is_bf16 = weights.as_ref().is_some_and(are_bf16);
        Ok(Self { origin, config, tokenizer, weights, is_bf16 })
    }

    /// Fetches nothing but the config, and reads only that and the headers of any weights.
    pub fn config_alone(options: &Options) -> Result<Self> {
        let folder_of =
            |name: &str| download_config(name).map_err(|error| with_presets(name, error));
        let origin = Origin::find(options.model.as_deref(), folder_of)?;
        let (config, is_bf16) = match &origin {
            Origin::Preset(preset) => (preset.config()?, false),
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
        Self { origin, config, tokenizer: Tokenizer::bytes(), weights: None, is_bf16 }
            .with_flags(options)
    }

    pub fn with_flags(mut self, options: &Options) -> Result<Self> {
        if let Some(probability) = options.dropout {
            self.config.set_dropout(probability as f32);
        }
        if let Some(path) = &options.chat_template {
            self.tokenizer.set_chat_template(path)?;
            self.end_where_answers_end().map_err(|why| bad_file("--chat-template", path, why))?;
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
            // A template that cannot be used is reported if a conversation needs it.
            self.end_where_answers_end().ok();
        }
        Ok(())
    }

    pub fn chat_template(&self) -> Result<ChatTemplate> {
        ChatTemplate::with_setting_names(&self.tokenizer, FLAG_NAMES)
    }

    /// The export must stop where the template ends an answer, whoever runs it.
    fn end_where_answers_end(&mut self) -> Result<()> {
        if let Some(id) = self.chat_template()?.end_token()
            && let Some(ends) = self.config.end_tokens_mut()
        {
            if !ends.contains(&id) {
                ends.push(id);
            }
            self.tokenizer.files_mut().set_end_tokens(ends);
        }
        Ok(())
    }

    /// The name and content of the chat template's file, if it has one to itself.
    pub fn chat_template_file(&self) -> Option<(&'static str, &[u8])> {
        self.tokenizer.files().iter().find(|(file, _)| *file == TEMPLATE_FILE)
    }

    pub fn has_weights(&self) -> bool {
        self.weights.is_some()
    }

    pub(super) fn folder(&self) -> Option<&Path> {
        match &self.origin {
            Origin::Preset(_) => None,
            Origin::Folder(folder) => Some(folder),
        }
    }

    pub fn build(&self, device: &Device, lora: Option<&Lora>) -> Result<AnyModel> {
        let model = self.config.build(device)?;
        if let Some((folder, files)) = self.folder().zip(self.weights.as_ref()) {
            model.attach(folder, files)?;
        }
        model.adapt(lora)?;
        Ok(model)
    }
}

fn are_bf16(weights: &WeightFiles) -> bool {
    weights.tensors().all(|(_, tensor)| tensor.shape().len() != 2 || tensor.is_bf16())
}
