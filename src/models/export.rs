//! Writes parameters as the tensors of a Hugging Face folder.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::lora::adapters;
use super::weights::WeightWriter;
use crate::durable::write_file;
use crate::nn::Layer;
use crate::{Result, Tensor};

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

    /// Gathers each parameter in turn, with `whole`, and writes it if there is a `writer`.
    pub(super) fn gather_into(
        &self,
        mut writer: Result<Option<WeightWriter>>,
        whole: impl Fn(usize) -> Result<Tensor>,
    ) -> Result<()> {
        let writes = matches!(writer, Ok(Some(_)));
        let mut read = |index: usize, sink: Sink| {
            whole(index).and_then(|own| if writes { read_tensor(&own, sink) } else { Ok(()) })
        };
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

fn read_tensor(whole: &Tensor, sink: Sink) -> Result<()> {
    let (whole, len) = (whole.contiguous()?, whole.numel());
    let mut values = vec![0.0; len.min(PIECE)];
    for first in (0..len).step_by(PIECE) {
        let values = &mut values[..PIECE.min(len - first)];
        whole.read_values(first, values)?;
        sink(values)?;
    }
    Ok(())
}

/// Every rank calls it, and one has a `folder`.
pub(super) fn save_folder(
    model: &Layer,
    naming: Naming,
    config: &str,
    folder: Option<&Path>,
) -> Result<()> {
    let (adapters, mut params) = (adapters(model), model.named_parameters());
    let added: HashSet<_> =
        adapters.values().flat_map(|own| [own.down.id(), own.up.id()]).collect();
    params.retain(|(_, param)| !added.contains(&param.id()));
    let export = Export::new(params.iter().map(|(name, own)| (&name[..], own.shape())), naming);
    let writer = folder.map(|folder| WeightWriter::create(folder, export.listed(""))).transpose();
    export.gather_into(writer, |index| {
        let (param, whole) = (&params[index].1, params[index].1.full_value()?);
        let Some(adapter) = adapters.get(&param.id()) else { return Ok(whole) };
        let up = adapter.up.full_value()?.scale(adapter.scale)?;
        whole.add(&up.matmul(&adapter.down.full_value()?)?)
    })?;
    folder.map_or(Ok(()), |folder| write_file(&folder.join("config.json"), config.as_bytes()))
}
