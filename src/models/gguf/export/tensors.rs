//! Finds the parameters and buffers that make each tensor of a model's file.

use crate::models::decoder::naming_of;
use crate::models::gguf::architectures::{Architecture, USE_HF};
use crate::models::gguf::conversion::Conversion;
use crate::models::gguf::text_config::TextConfig;
use crate::models::hf::Nesting;
use crate::models::hf::config_keys::Checked;
use crate::models::hf::export::ExportLayout;
use crate::models::is_adapter_parameter;
use crate::nn::{Buffer, Layer, Param};

pub(super) struct ModelTensor {
    pub hf_name: String,
    pub name: String,
    pub shape: Vec<usize>,
    pub conversion: Conversion,
    pub source: Source,
}

pub(super) enum Source {
    /// In the order of their rows.
    Parts(Vec<Param>),
    Buffer(Buffer),
}

/// The tensors of `model` without its adapters, in the order of its layers.
pub(super) fn model_tensors(
    model: &Layer,
    architecture: &Architecture,
    config: &TextConfig,
) -> Checked<Vec<ModelTensor>> {
    let describe = |hf_name: &str, shape: &[usize], source: Source| {
        let (name, transform) = architecture.gguf_tensor(hf_name).ok_or_else(|| {
            format!("it has `{hf_name}`, which llama.cpp does not use in this family; {USE_HF}")
        })?;
        let shape = match *shape {
            [] => vec![1],
            [channels, 1, taps] => vec![channels, taps],
            _ => shape.to_vec(),
        };
        let conversion = transform.resolve(config)?;
        Ok(ModelTensor { hf_name: hf_name.into(), name, shape, conversion, source })
    };
    let mut weights = model.named_parameters();
    weights.retain(|(name, _)| !is_adapter_parameter(name));
    let shapes = weights.iter().map(|(name, param)| (name.as_str(), param.shape()));
    let layout = ExportLayout::new(shapes, naming_of(model).nested(Nesting::FLAT));
    let params = layout.sources().map(|(name, parts)| {
        let parts = Vec::from_iter(parts.map(|index| weights[index].1.clone()));
        let mut shape = parts[0].shape().to_vec();
        if let Some(rows) = shape.first_mut() {
            *rows *= parts.len();
        }
        describe(name, &shape, Source::Parts(parts))
    });
    let buffers = model.named_buffers().into_iter().map(|(name, buffer)| {
        describe(&name, buffer.stored().shape(), Source::Buffer(buffer.clone()))
    });
    params.chain(buffers).collect()
}
