//! Makes parameters start from a file's tensors, with llama.cpp's changes to them undone.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use super::{GgufModel, no_place_for};
use crate::models::decoder::naming_of;
use crate::models::gguf::conversion::{Conversion, Permutation, ValueMap};
use crate::models::gguf::format::TensorType;
use crate::models::gguf::reader::{FileTensor, bad_gguf, quoted};
use crate::models::hf::untrained_rows::TokenTable;
use crate::nn::{Layer, Recipe, Region, Storage};
use crate::{Result, Tensor};

impl GgufModel {
    /// Makes each parameter and buffer of `model` start from its tensor. Nothing is read in bulk.
    pub fn attach(&self, model: &Layer) -> Result<()> {
        let (locate, mut claimed) = (naming_of(model).locate, HashSet::new());
        for (name, param) in model.named_parameters() {
            // The file holds GPT-2's matrices as our parameters are, and not transposed.
            let (location, mut shape) = (locate(&name), param.shape().to_vec());
            let first_row = shape[0] * location.part;
            shape[0] *= location.parts;
            let tensor = self.tensor(&location.name, &shape)?;
            param.set_recipe(tensor.recipe(first_row, shape.len() == 2)?);
            claimed.insert(location.name);
        }
        for (name, buffer) in model.named_buffers() {
            // llama.cpp too takes a missing `layer_scalar` for 1.
            if self.tensors.contains_key(&name) {
                let initial = buffer.stored();
                let values = self.tensor(&name, initial.shape())?.file.read_whole()?;
                buffer.assign(&Tensor::from_slice(initial.device(), &values, initial.shape())?)?;
                claimed.insert(name);
            }
        }
        match self.tensors.iter().find(|(name, _)| !claimed.contains(*name)) {
            Some((_, tensor)) => Err(bad_gguf(&self.path, no_place_for(&tensor.file.info.name))),
            None => Ok(()),
        }
    }

    /// Whether any of its tensors is quantised.
    pub fn has_blocks(&self) -> bool {
        let mut types = self.tensors.values().map(|tensor| tensor.file.info.tensor_type);
        types.any(|tensor_type| matches!(tensor_type, TensorType::Blocks(_)))
    }

    /// Each tensor under its name in transformers.
    pub fn tables(&self) -> impl Iterator<Item = (&str, &dyn TokenTable)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor as _))
    }

    fn tensor(&self, hf_name: &str, shape: &[usize]) -> Result<&ImportedTensor> {
        let refuse = |problem: String| bad_gguf(&self.path, problem + "; convert the model again");
        let Some(tensor) = self.tensors.get(hf_name) else {
            return Err(refuse(format!(
                "it has no tensor for `{hf_name}`, which its metadata need"
            )));
        };
        let needed = match *shape {
            [channels, 1, taps] => vec![channels, taps],
            _ => shape.to_vec(),
        };
        let (name, found) = (quoted(&tensor.file.info.name), &tensor.file.info.shape);
        if *found != needed {
            return Err(refuse(format!(
                "{name} has shape {found:?}, but its metadata need {needed:?}"
            )));
        }
        Ok(tensor)
    }
}

/// A file's tensor, read by the rows and columns that transformers has.
#[derive(Clone)]
pub(super) struct ImportedTensor {
    file: Arc<FileTensor>,
    conversion: Conversion,
}

impl ImportedTensor {
    pub fn new(file: &FileTensor, conversion: Conversion) -> Self {
        Self { file: Arc::new(file.clone()), conversion }
    }

    /// For a parameter that starts at `first_row` of this tensor.
    fn recipe(&self, first_row: usize, is_matrix: bool) -> Result<Recipe> {
        let (info, tensor) = (&self.file.info, self.clone());
        // Checkpoints record this text, so it cannot change.
        let digest =
            crc32fast::hash(&self.file.read_bytes(std::iter::once(0..self.file.columns()))?);
        let identity = format!("{} {} {digest:08x}", info.name, info.tensor_type);
        let shifted = move |rows: Range<usize>| rows.start + first_row..rows.end + first_row;
        let recipe = Recipe::new(identity, move |region: &Region, sink| {
            let (rows, last) = (shifted(region.range(0)), region.size.len() - 1);
            match last {
                0 => sink(&tensor.elements(rows)?),
                _ => sink(&tensor.values(rows, region.range(last))?),
            }
        });
        let (tensor, watched) = (self.clone(), Arc::clone(&self.file));
        let recipe = recipe.repeatable_while(move || watched.is_unchanged());
        Ok(match info.tensor_type {
            _ if !is_matrix || self.conversion.values != ValueMap::Same => recipe,
            TensorType::BF16 => recipe.lossless_in(Storage::BF16),
            TensorType::Blocks(format) if self.moves_whole_blocks(format.block_len()) => recipe
                .with_blocks(format, move |rows, columns| {
                    tensor.blocks(shifted(rows), columns, format.block_len())
                }),
            TensorType::F32 | TensorType::F16 | TensorType::Blocks(_) => recipe,
        })
    }

    /// Whether the columns of each block stay together, and in their order.
    fn moves_whole_blocks(&self, block_len: usize) -> bool {
        self.conversion.columns.is_none_or(|order| {
            (0..self.file.columns()).all(|column| {
                let block_start = order.destination(column - column % block_len);
                block_start.is_multiple_of(block_len)
                    && order.destination(column) == block_start + column % block_len
            })
        })
    }

    /// The element of the file at which transformers' `row` starts.
    fn row_start(&self, row: usize) -> usize {
        place(self.conversion.rows, row) * self.file.columns()
    }

    /// Of a matrix. The `columns` are whole blocks, which move as wholes.
    fn blocks(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        block_len: usize,
    ) -> Result<Vec<u8>> {
        let starts = columns.step_by(block_len).map(|first| place(self.conversion.columns, first));
        let (starts, rows) = (&Vec::from_iter(starts), rows.map(|row| self.row_start(row)));
        let runs = rows.flat_map(|row| starts.iter().map(move |at| row + at..row + at + block_len));
        self.file.read_bytes(runs)
    }

    /// Of a matrix.
    fn values(&self, rows: Range<usize>, columns: Range<usize>) -> Result<Vec<f32>> {
        let block_len = match self.file.info.tensor_type {
            TensorType::Blocks(format) => format.block_len(),
            TensorType::F32 | TensorType::F16 | TensorType::BF16 => 1,
        };
        let Conversion { columns: order, values: map, .. } = self.conversion;
        let read = match order {
            Some(_) => 0..self.file.columns(),
            None => columns.start / block_len * block_len..columns.end.next_multiple_of(block_len),
        };
        let runs = rows.map(|row| self.row_start(row)).map(|row| row + read.start..row + read.end);
        let stored = self.file.read_values(runs)?;
        if order.is_none() && read == columns && map == ValueMap::Same {
            return Ok(stored);
        }
        let places = Vec::from_iter(columns.map(|column| place(order, column) - read.start));
        let rows = stored.chunks(read.len().max(1));
        Ok(rows.flat_map(|row| places.iter().map(|&at| map.to_transformers(row[at]))).collect())
    }

    /// Of a vector, whose elements a conversion counts as rows.
    fn elements(&self, indices: Range<usize>) -> Result<Vec<f32>> {
        let (stored, Conversion { rows, values, .. }) = (self.file.read_whole()?, self.conversion);
        Ok(indices.map(|index| values.to_transformers(stored[place(rows, index)])).collect())
    }
}

fn place(order: Option<Permutation>, index: usize) -> usize {
    order.map_or(index, |order| order.destination(index))
}

impl TokenTable for ImportedTensor {
    fn shape(&self) -> &[usize] {
        &self.file.info.shape
    }

    fn read_rows(&self, first: usize, count: usize) -> Result<Vec<f32>> {
        self.values(first..first + count, 0..self.file.columns())
    }
}
