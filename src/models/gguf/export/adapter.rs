//! Writes a model's adapters alone, as the LoRA file that llama.cpp's `--lora` takes.

use std::path::Path;

use super::tensors::{ModelTensor, Source};
use super::{Export, typed};
use crate::models::gguf::conversion::Conversion;
use crate::models::gguf::format::{TensorType, Value};
use crate::models::gguf::writer::Writer;
use crate::models::hf::export::adapters;
use crate::models::token_rows;
use crate::nn::Adapter;
use crate::{Error, Result};

/// llama.cpp loads an adapter for this weight, and never applies it.
const NEVER_ADAPTED: &str = "per_layer_model_proj.weight";

/// A tensor, with the adapter of each of its parts. Those share their first matrix.
struct AdaptedTensor<'a> {
    tensor: &'a ModelTensor,
    parts: Vec<Adapter>,
}

impl Export {
    /// Returns what the user should know about the file.
    pub fn write_adapter(&self, tensor_type: TensorType, path: &Path) -> Result<Vec<String>> {
        let adapted = self.adapted_tensors()?;
        let rank_of = |adapter: &Adapter| adapter.down.shape()[0];
        let first = adapted.first().map(|adapted| &adapted.parts[0]);
        let alpha = first.map(|adapter| adapter.scale * rank_of(adapter) as f32);
        // llama.cpp reads an alpha of 0 as a scale of 1.
        let alpha = alpha.filter(|alpha| alpha.is_normal()).unwrap_or(1.0);
        let mut metadata = self.general_metadata("adapter", tensor_type);
        metadata.insert("adapter.type".into(), Value::text("lora"));
        metadata.insert("adapter.lora.alpha".into(), Value::F32(alpha));

        let shapes = adapted.iter().flat_map(|AdaptedTensor { tensor, parts }| {
            let rank = rank_of(&parts[0]);
            [
                (format!("{}.lora_a", tensor.name), vec![rank, tensor.shape[1]]),
                (format!("{}.lora_b", tensor.name), vec![tensor.shape[0], rank]),
            ]
        });
        let mut notes = Vec::new();
        let infos = typed(shapes.collect(), tensor_type, &mut notes);
        let mut writer = Writer::create(path, &metadata, infos)?;
        for (index, AdaptedTensor { tensor, parts }) in adapted.iter().enumerate() {
            let Conversion { rows, columns, .. } = tensor.conversion;
            let of_inputs = Conversion { columns, ..Conversion::default() };
            writer.write_tensor(2 * index, of_inputs, |sink| {
                parts[0].down.full_value()?.read_in_pieces(sink)
            })?;
            let of_outputs = Conversion { rows, ..Conversion::default() };
            writer.write_tensor(2 * index + 1, of_outputs, |sink| {
                // The file has one alpha, so a layer with another scale has it in its values.
                parts.iter().try_for_each(|adapter| {
                    let ratio = adapter.scale * rank_of(adapter) as f32 / alpha;
                    adapter.up.full_value()?.scale(ratio)?.read_in_pieces(sink)
                })
            })?;
        }
        writer.finish()?;
        Ok(notes)
    }

    fn adapted_tensors(&self) -> Result<Vec<AdaptedTensor<'_>>> {
        if let Some(rows) = token_rows(&self.model).first() {
            let count = rows.ids.len();
            return Err(cannot_hold(&format!(
                "its trained token rows ({count} in `trainable_token_indices`)"
            )));
        }
        let by_weight = adapters(&self.model);
        let mut adapted = Vec::new();
        for tensor in &self.tensors {
            let Source::Parts(weights) = &tensor.source else { continue };
            let parts = weights.iter().filter_map(|weight| by_weight.get(&weight.id()).cloned());
            let parts = Vec::from_iter(parts);
            if parts.is_empty() {
                continue;
            }
            if tensor.name == NEVER_ADAPTED {
                return Err(cannot_hold(&format!("its change to `{}`", tensor.hf_name)));
            }
            adapted.push(AdaptedTensor { tensor, parts });
        }
        Ok(adapted)
    }
}

fn cannot_hold(what: &str) -> Error {
    Error::Input(format!(
        "cannot export the adapter alone: llama.cpp's LoRA cannot apply {what}; merge it into the \
         model with --format gguf"
    ))
}
