//! Writes a model, or its adapters alone, as a GGUF file.

mod adapter;
mod explicit_config;
mod merges;
mod special_tokens;
mod tensors;
mod token_style;
mod vocabulary;

use std::path::Path;

pub(crate) use vocabulary::TokenizerParts;

use super::architectures::{ARCHITECTURES, Architecture, Hyperparameters};
use super::conversion::Conversion;
use super::format::{Metadata, TensorInfo, TensorType, Value};
use super::text_config::TextConfig;
use super::writer::Writer;
use crate::accel::Quantization;
use crate::models::decoder::decoder_of;
use crate::models::hf::config_keys::Checked;
use crate::models::hf::export::{adapters, gather_merged};
use crate::models::lora::token_rows_by_weight;
use crate::models::quoted_names;
use crate::nn::Layer;
use crate::text_file::parse_json;
use crate::{Error, Result};
use explicit_config::explicit_config;
use tensors::{ModelTensor, Source, model_tensors};

/// Matrices that llama.cpp can only use in f32.
const ALWAYS_F32: [&str; 2] = ["position_embd.weight", ".ssm_conv1d.weight"];

/// A model that llama.cpp can run, in one process.
pub(crate) struct Export {
    model: Layer,
    architecture: &'static Architecture,
    config: TextConfig,
    tensors: Vec<ModelTensor>,
    hyperparameters: Hyperparameters,
}

impl Export {
    /// Refuses a model that llama.cpp would compute differently.
    pub fn new(model: &Layer, config_json: &str) -> Result<Self> {
        Self::checked(model, config_json).map_err(refusal)
    }

    fn checked(model: &Layer, config_json: &str) -> Checked<Self> {
        let keys: serde_json::Value = parse_json(config_json).map_err(|why| why.to_string())?;
        let model_type = keys["model_type"].as_str().unwrap_or_default();
        let built_in = Architecture::of_model_type(model_type).zip(decoder_of(model));
        let (architecture, decoder) = built_in.ok_or_else(|| {
            let known = ARCHITECTURES.iter().flat_map(|known| known.model_types.iter().copied());
            let known = Vec::from_iter(known).join(", ");
            format!("its `model_type` is {model_type:?}, and only these export: {known}")
        })?;
        let config = explicit_config(keys, &decoder.spec);
        let tensors = model_tensors(model, architecture, &config)?;
        let shapes = tensors.iter().map(|tensor| (tensor.name.clone(), tensor.shape.clone()));
        let hyperparameters = architecture.hyperparameters(&config, &shapes.collect())?;
        Ok(Self { model: model.clone(), architecture, config, tensors, hyperparameters })
    }

    /// Writes the model, with its adapters merged, under the `name` that llama.cpp shows. Returns
    /// what the user should know about the file.
    pub fn write_model(
        &self,
        tokenizer: &TokenizerParts,
        name: &str,
        tensor_type: TensorType,
        path: &Path,
    ) -> Result<Vec<String>> {
        let Hyperparameters { metadata: settings, vectors, notes } = &self.hyperparameters;
        let mut notes = notes.clone();
        let mut metadata = self.general_metadata("model", tensor_type);
        let prefixed = |(key, value): (&String, &Value)| {
            (format!("{}.{key}", self.architecture.name), value.clone())
        };
        metadata.extend(settings.iter().map(prefixed));
        let vocab_size = self.config.count("vocab_size").map_err(refusal)?;
        let described = tokenizer.metadata(self.architecture, vocab_size, name, &mut notes);
        metadata.extend(described.map_err(refusal)?);

        let weights = self.tensors.iter().map(|tensor| (tensor.name.clone(), tensor.shape.clone()));
        let settings = vectors.iter().map(|(name, values)| ((*name).into(), vec![values.len()]));
        let infos = typed(weights.chain(settings).collect(), tensor_type, &mut notes);
        let mut writer = Writer::create(path, &metadata, infos)?;
        let (adapters, token_rows) = (adapters(&self.model), token_rows_by_weight(&self.model));
        for (index, tensor) in self.tensors.iter().enumerate() {
            writer.write_tensor(index, tensor.conversion, |sink| match &tensor.source {
                Source::Buffer(buffer) => sink(&buffer.stored().to_vec()?),
                Source::Parts(parts) => parts.iter().try_for_each(|part| {
                    let id = part.id();
                    gather_merged(part, adapters.get(&id), token_rows.get(&id), Some(&mut *sink))
                }),
            })?;
        }
        for (index, (_, values)) in (self.tensors.len()..).zip(vectors) {
            writer.write_tensor(index, Conversion::default(), |sink| sink(values))?;
        }
        writer.finish()?;
        Ok(notes)
    }

    fn general_metadata(&self, kind: &str, tensor_type: TensorType) -> Metadata {
        let mut metadata = Metadata::from([
            ("general.architecture".into(), Value::text(self.architecture.name)),
            ("general.type".into(), Value::text(kind)),
            ("general.quantization_version".into(), Value::U32(2)),
        ]);
        // llama.cpp's `llama_ftype`, which only labels the file.
        let file_types = [
            (TensorType::F32, 0),
            (TensorType::Blocks(Quantization::Q4_0), 2),
            (TensorType::Blocks(Quantization::Q8_0), 7),
            (TensorType::BF16, 32),
        ];
        let file_type = file_types.into_iter().find(|(known, _)| *known == tensor_type);
        metadata.extend(file_type.map(|(_, id)| ("general.file_type".into(), Value::U32(id))));
        metadata
    }
}

fn refusal(problem: String) -> Error {
    Error::Input(format!("cannot export the model as GGUF: {problem}"))
}

/// Gives the matrices among `tensors` the `wanted` type where they can have it.
fn typed(
    tensors: Vec<(String, Vec<usize>)>,
    wanted: TensorType,
    notes: &mut Vec<String>,
) -> Vec<TensorInfo> {
    let is_tied = !tensors.iter().any(|(name, _)| name == "output.weight");
    let output_layer = if is_tied { "token_embd.weight" } else { "output.weight" };
    let (mut infos, mut widened) = (Vec::new(), Vec::new());
    for (name, shape) in tensors {
        let is_f32 = shape.len() < 2 || ALWAYS_F32.iter().any(|ending| name.ends_with(ending));
        let tensor_type = match wanted {
            _ if is_f32 => TensorType::F32,
            _ if wanted.row_bytes(shape[1]).is_none() => {
                widened.push(name.clone());
                TensorType::BF16
            }
            // Errors in the output layer go straight into the logits. llama-quantize spares it too.
            TensorType::Blocks(_) if name == output_layer => TensorType::Blocks(Quantization::Q8_0),
            _ => wanted,
        };
        infos.push(TensorInfo { name, shape, tensor_type });
    }
    if !widened.is_empty() {
        notes.push(format!(
            "{wanted} needs rows of a multiple of 32 values, so these are bf16: {}",
            quoted_names(&widened)
        ));
    }
    infos
}
