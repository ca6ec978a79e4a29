//! Finds the parameters and buffers that make each tensor of a model's file.

use std::collections::BTreeMap;

use crate::models::decoder::naming_of;
use crate::models::gguf::architectures::{Architecture, USE_HF};
use crate::models::gguf::conversion::Conversion;
use crate::models::gguf::text_config::TextConfig;
use crate::models::hf::config_keys::Checked;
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
    let locate = naming_of(model).locate;
    let (mut order, mut parts_by_name) = (Vec::new(), BTreeMap::<_, BTreeMap<_, _>>::new());
    for (name, param) in model.named_parameters() {
        if !is_adapter_parameter(&name) {
            let location = locate(&name);
            if !parts_by_name.contains_key(&location.name) {
                order.push(location.name.clone());
            }
            parts_by_name.entry(location.name).or_default().insert(location.part, param);
        }
    }
    let params = order.iter().map(|name| {
        let parts = Vec::from_iter(parts_by_name[name].values().cloned());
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
