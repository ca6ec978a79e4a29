//! Writes parameters as the tensors of a Hugging Face folder.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::config_file::with_dtype;
use super::lora::adapters;
use super::weights::WeightWriter;
use crate::durable::write_file;
use crate::error::ensure;
use crate::nn::{Adapter, Layer, Param};
use crate::{DType, Result};

/// The values that pass through the host at once.
pub(super) const PIECE: usize = 1 << 20;

/// How a family's files differ from its parameters.
#[derive(Clone, Copy)]
pub struct Naming {
    /// Absent from a file that was saved from the model without its output layer.
    pub(super) base_prefix: &'static str,
    /// The endings of tensors that old files hold and that are not weights.
    pub(super) buffers: &'static [&'static str],
    pub(super) place: fn(&str) -> Place,
}

impl Naming {
    /// Each parameter is the tensor of its name.
    pub(crate) const PLAIN: Self = Self { base_prefix: "", buffers: &[], place: Place::whole };
}

/// Where a parameter is in a file: one of the equal `parts` of a tensor's rows, before any transposing.
pub(super) struct Place {
    pub name: String,
    pub part: usize,
    pub parts: usize,
    pub transposed: bool,
}

impl Place {
    pub fn whole(name: &str) -> Self {
        Self { name: name.into(), part: 0, parts: 1, transposed: false }
    }

    /// The shape in the file, for a parameter of `shape`.
    pub fn shape(&self, shape: &[usize]) -> Vec<usize> {
        let mut shape = shape.to_vec();
        shape.iter_mut().take(1).for_each(|rows| *rows *= self.parts);
        if self.transposed {
            shape.reverse();
        }
        shape
    }
}

pub(crate) type Sink<'a> = &'a mut dyn FnMut(&[f32]) -> Result<()>;

/// The tensors of a file, each with the parameters that it is made of.
pub(crate) struct Export(Vec<FileTensor>);

struct FileTensor {
    name: String,
    shape: Vec<usize>,
    transposed: bool,
    /// Each part's number, and its parameter's index.
    parts: Vec<(usize, usize)>,
}

impl Export {
    pub fn new<'a>(params: impl Iterator<Item = (&'a str, &'a [usize])>, naming: Naming) -> Self {
        let (mut tensors, mut known) = (Vec::new(), HashMap::new());
        for (index, (name, shape)) in params.enumerate() {
            let place = (naming.place)(name);
            let at = *known.entry(place.name.clone()).or_insert(tensors.len());
            if at == tensors.len() {
                let (shape, transposed) = (place.shape(shape), place.transposed);
                tensors.push(FileTensor { name: place.name, shape, transposed, parts: Vec::new() });
            }
            tensors[at].parts.push((place.part, index));
            tensors[at].parts.sort_unstable();
        }
        Self(tensors)
    }

    /// Their names, after `prefix`, and their shapes.
    pub fn listed(&self, prefix: &str) -> Vec<(String, Vec<usize>)> {
        self.0.iter().map(|own| (format!("{prefix}{}", own.name), own.shape.clone())).collect()
    }

    /// Gives `out` the values of all tensors in turn. `read` gives those of a parameter, by its index.
    pub fn stream(&self, read: &mut dyn FnMut(usize, Sink) -> Result<()>, out: Sink) -> Result<()> {
        for FileTensor { shape, transposed, parts, .. } in &self.0 {
            if !transposed {
                parts.iter().try_for_each(|&(_, index)| read(index, out))?;
                continue;
            }
            let mut whole = Vec::new();
            let mut keep = |values: &[f32]| {
                whole.extend_from_slice(values);
                Ok(())
            };
            parts.iter().try_for_each(|&(_, index)| read(index, &mut keep))?;
            out(&transposed_rows(&whole, shape[0]))?;
        }
        Ok(())
    }

    /// Gathers each parameter in turn, with `gather`. That gets a sink only if there is a `writer`.
    pub(super) fn gather_into(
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
/// with the product of its `adapter` added.
fn gather_merged(param: &Param, adapter: Option<&Adapter>, mut sink: Option<Sink>) -> Result<()> {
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
    let most_rows = (PIECE / columns.max(1)).max(1);
    for first in (0..rows).step_by(most_rows) {
        let len = most_rows.min(rows - first);
        let mut slab = param.full_rows(first..first + len)?;
        let Some(sink) = &mut sink else { continue };
        if let Some((up, down)) = &factors {
            slab = slab.add(&up.narrow(0, first, len)?.matmul(down)?)?;
        }
        slab.read_in_pieces(sink)?;
    }
    Ok(())
}

/// Every rank calls it, and one has a `folder`.
pub(super) fn save_folder(
    model: &Layer,
    naming: Naming,
    (config, dtype): (&str, DType),
    folder: Option<&Path>,
) -> Result<()> {
    ensure!(dtype.is_float(), "save", "weights must be f32 or bf16");
    let (adapters, mut params) = (adapters(model), model.named_parameters());
    let added: HashSet<_> =
        adapters.values().flat_map(|own| [own.down.id(), own.up.id()]).collect();
    params.retain(|(_, param)| !added.contains(&param.id()));
    let export = Export::new(params.iter().map(|(name, own)| (&name[..], own.shape())), naming);
    let create = |folder| WeightWriter::create(folder, export.listed(""), dtype);
    export.gather_into(folder.map(create).transpose(), |index, sink| {
        let param = &params[index].1;
        gather_merged(param, adapters.get(&param.id()), sink)
    })?;
    let config = with_dtype(config, dtype);
    folder.map_or(Ok(()), |folder| write_file(&folder.join("config.json"), config.as_bytes()))
}
