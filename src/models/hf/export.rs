//! Writes parameters and buffers as the tensors of a Hugging Face folder.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use gradmesh_comms::notice;
use safetensors::Dtype;

use super::TensorNaming;
use super::config_file::with_dtype;
use super::weights::{RawTensor, WeightWriter};
use crate::durable::write_file;
use crate::error::ensure;
use crate::models::CarriedWeights;
use crate::models::lora::token_rows_by_weight;
use crate::nn::{Adapter, Buffer, Entry, Layer, Linear, Param, TokenRows};
use crate::{DType, Result};

/// The most values that pass through the host at once.
pub(super) const SLAB_VALUES: usize = 1 << 20;

/// Takes a tensor's values, in pieces.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(&[f32]) -> Result<()>;

/// The tensors of a file, each with the parameters that it is made of.
pub(crate) struct ExportLayout(Vec<FileTensor>);

struct FileTensor {
    name: String,
    shape: Vec<usize>,
    transposed: bool,
    /// In the order of their rows.
    parts: Vec<TensorPart>,
}

struct TensorPart {
    /// The part's place among the tensor's parts.
    number: usize,
    /// The index of the parameter that fills the part.
    param: usize,
}

impl ExportLayout {
    /// `params` gives each parameter's name and shape.
    pub fn new<'a>(
        params: impl Iterator<Item = (&'a str, &'a [usize])>,
        naming: TensorNaming,
    ) -> Self {
        let mut tensors = Vec::new();
        let mut index_by_name = HashMap::new();
        for (param, (name, shape)) in params.enumerate() {
            let location = naming.location_of(name);
            let index = *index_by_name.entry(location.name.clone()).or_insert(tensors.len());
            if index == tensors.len() {
                tensors.push(FileTensor {
                    shape: location.shape_in_file(shape),
                    name: location.name,
                    transposed: location.transposed,
                    parts: Vec::new(),
                });
            }
            tensors[index].parts.push(TensorPart { number: location.part, param });
            tensors[index].parts.sort_by_key(|part| part.number);
        }
        Self(tensors)
    }

    /// The tensors' names, each after `prefix`, and their shapes.
    pub fn listed(&self, prefix: &str) -> Vec<(String, Vec<usize>)> {
        let entry =
            |tensor: &FileTensor| (format!("{prefix}{}", tensor.name), tensor.shape.clone());
        self.0.iter().map(entry).collect()
    }

    /// Each tensor's name, with the indices of its parameters in the order of their rows.
    pub fn sources(&self) -> impl Iterator<Item = (&str, impl Iterator<Item = usize>)> {
        self.0.iter().map(|tensor| (&*tensor.name, tensor.parts.iter().map(|part| part.param)))
    }

    /// Gives `out` the values of all tensors in turn. `read` gives a parameter's, by its index.
    pub fn stream(&self, read: &mut dyn FnMut(usize, Sink) -> Result<()>, out: Sink) -> Result<()> {
        for FileTensor { shape, transposed, parts, .. } in &self.0 {
            if !transposed {
                parts.iter().try_for_each(|part| read(part.param, out))?;
                continue;
            }
            let mut whole = Vec::new();
            let mut keep = |values: &[f32]| {
                whole.extend_from_slice(values);
                Ok(())
            };
            parts.iter().try_for_each(|part| read(part.param, &mut keep))?;
            out(&transposed_rows(&whole, shape[0]))?;
        }
        Ok(())
    }

    /// Gathers each parameter in turn, with `gather`, which gets a sink only if there is a `writer`.
    pub fn gather_into(
        &self,
        mut writer: Result<Option<WeightWriter>>,
        gather: impl Fn(usize, Option<Sink>) -> Result<()>,
    ) -> Result<()> {
        let writes = matches!(writer, Ok(Some(_)));
        let mut read = |index: usize, sink: Sink| gather(index, writes.then_some(sink));
        // After a failed write the gathers go on, since the other ranks wait for them.
        self.stream(&mut read, &mut |values| {
            if let Ok(Some(open)) = &mut writer
                && let Err(error) = open.write(values)
            {
                writer = Err(error);
            }
            Ok(())
        })?;
        writer?.map_or(Ok(()), WeightWriter::finish)
    }
}

/// The transpose of a matrix whose rows have `width` values.
pub(super) fn transposed_rows(values: &[f32], width: usize) -> Vec<f32> {
    (0..width).flat_map(|column| values.iter().skip(column).step_by(width).copied()).collect()
}

/// Gathers `param` in slabs of rows, so that it is never whole in f32, and gives them to `sink`
/// with the product of its `adapter` added, or with its `token_rows` in place.
pub(in crate::models) fn gather_merged(
    param: &Param,
    adapter: Option<&Adapter>,
    token_rows: Option<&TokenRows>,
    mut sink: Option<Sink>,
) -> Result<()> {
    let &[rows, columns] = param.shape() else {
        let whole = param.full_value()?;
        return sink.map_or(Ok(()), |sink| whole.read_in_pieces(sink));
    };
    let factors = match adapter {
        Some(Adapter { up, down, scale, .. }) => {
            Some((up.full_value()?.scale(*scale)?, down.full_value()?))
        }
        None => None,
    };
    let trained_rows = match token_rows {
        Some(TokenRows { ids, values, .. }) => Some((ids, values.full_value()?.to_vec()?)),
        None => None,
    };
    let slab_rows = (SLAB_VALUES / columns.max(1)).max(1);
    for first in (0..rows).step_by(slab_rows) {
        let len = slab_rows.min(rows - first);
        let slab = param.full_rows(first..first + len, sink.is_some())?;
        let Some((mut slab, sink)) = slab.zip(sink.as_mut()) else { continue };
        if let Some((up, down)) = &factors {
            slab = slab.add(&up.narrow(0, first, len)?.matmul(down)?)?;
        }
        let Some((ids, trained)) = &trained_rows else {
            slab.read_in_pieces(sink)?;
            continue;
        };
        let mut values = slab.to_vec()?;
        for (&id, row) in ids.iter().zip(trained.chunks(columns.max(1))) {
            if let Some(place) = (id as usize).checked_sub(first).filter(|&place| place < len) {
                values[place * columns..][..columns].copy_from_slice(row);
            }
        }
        sink(&values)?;
    }
    Ok(())
}

/// The adapters in `model`, by the id of the weight that each adds to.
pub(crate) fn adapters(model: &Layer) -> HashMap<*const (), Adapter> {
    let mut adapters = HashMap::new();
    model.walk("", &mut |_, entry| {
        if let Entry::Layer(layer) = entry
            && let Some(linear) = layer.downcast::<Linear>()
            && let Some(adapter) = linear.adapter()
        {
            adapters.insert(linear.weight.id(), adapter.clone());
        }
    });
    adapters
}

/// A buffer with no rounding: floats as f32, and integers as i64, which is what PyTorch has.
fn buffer_tensor(name: String, buffer: &Buffer) -> Result<RawTensor> {
    let value = buffer.stored();
    let shape = value.shape().to_vec();
    if !value.dtype().is_float() {
        return Ok(RawTensor::of_integers(name, shape, &value.to_ids()?));
    }
    let bytes = value.to_vec()?.into_iter().flat_map(f32::to_le_bytes).collect();
    Ok(RawTensor::of_bytes(name, shape, Dtype::F32, bytes))
}

/// Writes the buffers of `model`, its weights with the adapters merged, those that it carries, and
/// `config` as its `config.json`. Every rank calls this, and one has a `folder`.
pub(crate) fn save_folder(
    model: &Layer,
    naming: TensorNaming,
    config: Option<&str>,
    dtype: DType,
    folder: Option<&Path>,
) -> Result<()> {
    ensure!(dtype.is_float(), "save", "weights must be f32 or bf16");
    let (adapters, token_rows) = (adapters(model), token_rows_by_weight(model));
    let mut adapter_params: HashSet<_> =
        adapters.values().flat_map(|adapter| [adapter.down.id(), adapter.up.id()]).collect();
    adapter_params.extend(token_rows.values().map(|rows| rows.values.id()));
    let mut params = model.named_parameters();
    params.retain(|(_, param)| !adapter_params.contains(&param.id()));

    let shapes = params.iter().map(|(name, param)| (name.as_str(), param.shape()));
    let carried = CarriedWeights::of_model(model);
    let export = ExportLayout::new(shapes, naming.nested(carried.nesting));
    let create = |folder| {
        let mut raw = carried.for_export();
        for (name, buffer) in model.named_buffers() {
            raw.push(buffer_tensor(carried.nesting.name_of(&name), &buffer)?);
        }
        WeightWriter::create(folder, raw, export.listed(""), dtype)
    };
    export.gather_into(folder.map(create).transpose(), |index, sink| {
        let (_, param) = &params[index];
        gather_merged(param, adapters.get(&param.id()), token_rows.get(&param.id()), sink)
    })?;
    let Some(folder) = folder else { return Ok(()) };
    let Some(config) = config else {
        notice::warning(&format!(
            "the model was saved in {} with no config.json, which a registry needs to open it; \
             implement `LanguageModel::config_json`",
            folder.display()
        ));
        return Ok(());
    };
    write_file(&folder.join("config.json"), with_dtype(config, dtype).as_bytes())
}
