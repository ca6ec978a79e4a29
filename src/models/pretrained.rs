//! Matches a model's parameters with the tensors of a Hugging Face folder, in both directions.

use std::collections::HashSet;
use std::path::Path;

use super::weights::{StoredTensor, WeightFiles, WeightWriter};
use crate::durable::write_file;
use crate::nn::{Entry, Layer, Param, Recipe};
use crate::text_file::bad_file;
use crate::{Result, Tensor};

/// The values that pass through the host at once.
const PIECE: usize = 1 << 20;

/// How a family's files may differ from its parameters' names.
#[derive(Clone, Copy)]
pub(super) struct FileNames {
    /// Absent from a file that was saved from the model without its output layer.
    pub base_prefix: &'static str,
    /// The endings of tensors that old files hold and that are not weights.
    pub buffers: &'static [&'static str],
}

/// Makes each parameter of `model` start from its tensor in `files`.
pub(super) fn attach_weights(
    model: &Layer,
    folder: &Path,
    files: &WeightFiles,
    naming: FileNames,
) -> Result<()> {
    let refuse = |problem: String| bad_file("model folder", folder, problem);
    let mut claimed = HashSet::new();
    for (param, names) in all_names(model) {
        let bare = names.iter().filter_map(|name| name.strip_prefix(naming.base_prefix));
        let found: Vec<(&str, StoredTensor)> = (names.iter().map(String::as_str).chain(bare))
            .filter_map(|name| Some((name, files.get(name)?)))
            .collect();
        let Some((name, stored)) = found.first().cloned() else {
            return Err(refuse(missing(&names[0])));
        };
        for (other_name, other) in &found {
            check_shape(other_name, other, &param)?;
            if *other_name != name && !hold_same_values(&stored, other)? {
                return Err(refuse(format!(
                    "its config ties `{other_name}` to `{name}`, but their weights differ; set \
                     `tie_word_embeddings` to false"
                )));
            }
            claimed.insert(other_name.to_string());
        }
        param.set_recipe(Recipe::new(identity(name, &stored)?, move |region, sink| {
            stored.read_box(&region.offset, &region.size, sink)
        }));
    }
    let is_buffer = |name: &str| naming.buffers.iter().any(|ending| name.ends_with(ending));
    match files.names().find(|&name| !claimed.contains(name) && !is_buffer(name)) {
        Some(name) => Err(refuse(format!(
            "its weights hold `{}`, for which its config has no place; use the config.json that \
             was saved with them",
            name.escape_debug()
        ))),
        None => Ok(()),
    }
}

/// Each parameter, with every name that it has.
fn all_names(model: &Layer) -> Vec<(Param, Vec<String>)> {
    let mut params: Vec<(Param, Vec<String>)> = Vec::new();
    let mut places = std::collections::HashMap::new();
    model.walk("", &mut |name, entry| {
        if let Entry::Param(param) = entry {
            let place = *places.entry(param.id()).or_insert(params.len());
            if place == params.len() {
                params.push((param.clone(), Vec::new()));
            }
            params[place].1.push(name.to_owned());
        }
    });
    params
}

fn missing(name: &str) -> String {
    let mend = match name {
        "lm_head.weight" => "if it is the embedding's, set `tie_word_embeddings` to true",
        _ => "use the config.json that was saved with them",
    };
    format!("its weights lack `{name}`, which its config needs; {mend}")
}

fn check_shape(name: &str, stored: &StoredTensor, param: &Param) -> Result<()> {
    let (found, needed) = (stored.shape(), param.shape());
    if found == needed {
        return Ok(());
    }
    let problem = format!(
        "`{name}` has shape {found:?}, but the config needs {needed:?}; use the config.json that \
         was saved with these weights"
    );
    Err(bad_file("weight file", stored.file(), problem))
}

fn read_rows(stored: &StoredTensor, first: usize, count: usize) -> Result<Vec<u32>> {
    let (mut offset, mut size) = (vec![0; stored.shape().len()], stored.shape().to_vec());
    if let (Some(start), Some(rows)) = (offset.first_mut(), size.first_mut()) {
        (*start, *rows) = (first, count.min(*rows - first));
    }
    let mut bits = Vec::new();
    stored.read_box(&offset, &size, &mut |values| {
        bits.extend_from_slice(bytemuck::cast_slice(values));
        Ok(())
    })?;
    Ok(bits)
}

fn hold_same_values(a: &StoredTensor, b: &StoredTensor) -> Result<bool> {
    let (&rows, row) = a.shape().split_first().unwrap_or((&1, &[]));
    let count = (PIECE / row.iter().product::<usize>().max(1)).max(1);
    for first in (0..rows).step_by(count) {
        if read_rows(a, first, count)? != read_rows(b, first, count)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Tells the tensor from another model's by its first row, wherever the file lies on each machine.
/// Checkpoints record it, so it cannot change. Reading that also finds an unusable type before training starts.
fn identity(name: &str, stored: &StoredTensor) -> Result<String> {
    let fold = |digest: u64, &bits: &u32| (digest ^ u64::from(bits)).wrapping_mul(0x100_0000_01b3);
    Ok(format!("{name} {:016x}", read_rows(stored, 0, 1)?.iter().fold(1, fold)))
}

/// Gathers each parameter in turn, and writes it if there is a `folder`.
pub(super) fn save_folder(model: &Layer, config: &str, folder: Option<&Path>) -> Result<()> {
    let params = model.named_parameters();
    let listed = || params.iter().map(|(name, own)| (name.clone(), own.shape().to_vec())).collect();
    let mut writer = folder.map(|folder| WeightWriter::create(folder, listed())).transpose();
    for (_, param) in &params {
        // After a failed write the gathers go on, since the other ranks wait for them.
        let whole = param.full_value()?;
        if let Ok(Some(open)) = &mut writer
            && let Err(error) = write_tensor(open, &whole)
        {
            writer = Err(error);
        }
    }
    let Some((writer, folder)) = writer?.zip(folder) else { return Ok(()) };
    writer.finish()?;
    write_file(&folder.join("config.json"), config.as_bytes())
}

fn write_tensor(writer: &mut WeightWriter, whole: &Tensor) -> Result<()> {
    let (whole, len) = (whole.contiguous()?, whole.numel());
    let mut values = vec![0.0; len.min(PIECE)];
    for first in (0..len).step_by(PIECE) {
        let values = &mut values[..PIECE.min(len - first)];
        whole.read_values(first, values)?;
        writer.write(values)?;
    }
    Ok(())
}
