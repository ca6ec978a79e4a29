//! Where a model comes from: a preset, a folder or the Hub.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;

use super::Options;
use super::run_folder::adapter_folder;
use crate::console::{bytes, note};
use crate::data::{ChatTemplate, Encoder, Tokenizer, TokenizerFiles};
use crate::hub::{Download, resolve_config, resolve_model};
use crate::models::any::{Config, Model};
use crate::models::weights::WeightFiles;
use crate::models::{LlamaConfig, Lora, declares_bf16};
use crate::text_file::{bad_file, is_listed};
use crate::{Device, Error, Result};

const TEMPLATE_FILE: &str = "chat_template.jinja";

/// A built-in shape, which starts from random weights and, if it reads text, reads bytes.
pub(crate) struct Preset {
    name: &'static str,
    /// Width, MLP width, layers, heads and key-value heads of a Llama. `None` is the classifier.
    shape: Option<[usize; 5]>,
    vocabulary: usize,
    pub seq_len: usize,
    pub lr: f64,
}

const PRESETS: &[Preset] = &[
    Preset {
        name: "tiny",
        shape: Some([128, 352, 4, 4, 2]),
        vocabulary: 256,
        seq_len: 64,
        lr: 3e-3,
    },
    Preset {
        name: "small",
        shape: Some([384, 1024, 8, 6, 2]),
        vocabulary: 256,
        seq_len: 256,
        lr: 1e-3,
    },
    Preset { name: "cnn", shape: None, vocabulary: 0, seq_len: 0, lr: 1e-2 },
    Preset::llama3("llama3-8b", [4096, 14336, 32, 32, 8], 3e-4),
    Preset::llama3("llama3-70b", [8192, 28672, 80, 64, 8], 1.5e-4),
    Preset::llama3("llama3-405b", [16384, 53248, 126, 128, 8], 8e-5),
];

impl Preset {
    const fn llama3(name: &'static str, shape: [usize; 5], lr: f64) -> Self {
        Self { name, shape: Some(shape), vocabulary: 128_256, seq_len: 8192, lr }
    }

    fn config(&self) -> Result<Config> {
        let Some([width, mlp_width, layers, heads, key_value_heads]) = self.shape else {
            return Ok(Config::Cnn);
        };
        let keys = json!({
            "model_type": "llama",
            "vocab_size": self.vocabulary,
            "max_position_embeddings": self.seq_len.max(2048),
            "hidden_size": width,
            "intermediate_size": mlp_width,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "num_key_value_heads": key_value_heads,
            "bos_token_id": null,
            "eos_token_id": null,
        });
        LlamaConfig::from_json(&keys.to_string()).map(Config::Llama)
    }
}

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
    let mut shown: Option<(String, ProgressBar)> = None;
    let found = resolve_model(name, &mut |Download { file, done, total }| {
        if show_downloads && shown.as_ref().is_none_or(|(known, _)| known != file) {
            shown = Some((file.to_owned(), download_bar(file, total)));
        }
        shown.iter().for_each(|(_, bar)| bar.set_position(done));
    });
    found.map_err(|error| with_presets(name, error))
}

fn with_presets(name: &str, error: Error) -> Error {
    match error {
        Error::Input(problem) if !name.contains('/') && !Path::new(name).exists() => {
            let presets: Vec<&str> = PRESETS.iter().map(|preset| preset.name).collect();
            Error::Input(format!(
                "{problem} (`train`, `plan` and `graph` take the presets {})",
                presets.join(", ")
            ))
        }
        error => error,
    }
}

fn download_bar(file: &str, total: u64) -> ProgressBar {
    if !std::io::stderr().is_terminal() {
        note(format!("downloading {} ({})", file.escape_debug(), bytes(total)));
    }
    let template = "{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left";
    let style = ProgressStyle::with_template(template).unwrap_or(ProgressStyle::default_bar());
    let bar = ProgressBar::new(total).with_style(style).with_finish(ProgressFinish::AndClear);
    bar.with_message(file.escape_debug().to_string())
}

/// A model's files, opened and checked.
pub(crate) struct Source {
    pub origin: Origin,
    pub config: Config,
    pub tokenizer: Tokenizer,
    pub tokenizer_files: TokenizerFiles,
    weights: Option<WeightFiles>,
    /// Whether its matrices are bf16 in their files, as far as is known.
    pub is_bf16: bool,
}

impl Source {
    pub fn open(origin: Origin) -> Result<Self> {
        let (config, tokenizer, weights) = match &origin {
            Origin::Preset(preset) => (preset.config()?, Tokenizer::bytes(), None),
            Origin::Folder(folder) => {
                let config = Config::from_folder(folder)?;
                let weights = WeightFiles::open(folder)?;
                (config, Tokenizer::for_model(folder)?, weights)
            }
        };
        let (tokenizer_files, is_bf16) =
            (TokenizerFiles::default(), weights.as_ref().is_some_and(are_bf16));
        let mut source = Self { origin, config, tokenizer, tokenizer_files, weights, is_bf16 };
        source.tokenizer_files =
            source.folder().map(TokenizerFiles::read).transpose()?.unwrap_or_default();
        Ok(source)
    }

    /// Fetches nothing but the config, and reads only that and the headers of any weights.
    pub fn config_alone(options: &Options) -> Result<Self> {
        let folder_of =
            |name: &str| resolve_config(name).map_err(|error| with_presets(name, error));
        let origin = Origin::find(options.model.as_deref(), folder_of)?;
        let (config, is_bf16) = match &origin {
            Origin::Preset(preset) => (preset.config()?, false),
            Origin::Folder(folder) => {
                let config = Config::from_folder(folder)?;
                let is_local = folder == Path::new(model_name(options.model.as_deref()));
                match WeightFiles::open(folder) {
                    Ok(Some(weights)) => (config, are_bf16(&weights)),
                    // A run would start from random weights.
                    Ok(None) if is_local => (config, false),
                    _ => (config, declares_bf16(folder)?),
                }
            }
        };
        let (tokenizer, tokenizer_files) = (Tokenizer::bytes(), TokenizerFiles::default());
        Self { origin, config, tokenizer, tokenizer_files, weights: None, is_bf16 }
            .with_flags(options)
    }

    pub fn with_flags(mut self, options: &Options) -> Result<Self> {
        options.dropout.into_iter().for_each(|given| self.config.set_dropout(given as f32));
        if let Some(path) = &options.chat_template {
            self.tokenizer_files.set_chat_template(path)?;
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
            self.tokenizer_files.set_chat_template(&path)?;
            // A template that cannot be used is reported if a conversation needs it.
            self.end_where_answers_end().ok();
        }
        Ok(())
    }

    /// The export must stop where the template ends an answer, whoever runs it.
    fn end_where_answers_end(&mut self) -> std::result::Result<(), String> {
        let template = ChatTemplate::of(&self.tokenizer_files, &self.tokenizer)?;
        if let Some((id, ends)) = template.end_token.zip(self.config.end_tokens_mut()) {
            ends.extend(Some(id).filter(|id| !ends.contains(id)));
            self.tokenizer_files.set_end_tokens(ends);
        }
        Ok(())
    }

    /// Its name and content, if the chat template is in a file of its own.
    pub fn chat_template_file(&self) -> Option<(&'static str, &[u8])> {
        self.tokenizer_files.files().find(|(file, _)| *file == TEMPLATE_FILE)
    }

    /// `None` unless it is a language model.
    pub fn encoder(&self) -> Result<Option<Encoder<'_>>> {
        let encoder =
            |vocabulary| Encoder::new(&self.tokenizer, &self.tokenizer_files, &vocabulary);
        self.config.vocabulary().map(encoder).transpose()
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

    pub fn build(&self, device: &Device, lora: Option<&Lora>) -> Result<Model> {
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

/// What `--model` says, or the default preset's name.
pub(super) fn model_name(flag: Option<&str>) -> &str {
    flag.unwrap_or(PRESETS[0].name)
}
