//! Matches a model's parameters and buffers with the tensors of a Hugging Face folder.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use gradmesh_comms::notice;

use super::export::{SLAB_VALUES, Sink, transposed_rows};
use super::weights::{StoredTensor, WeightFiles};
use super::{TensorLocation, TensorNaming};
use crate::models::multimodal::Multimodal;
use crate::models::quoted_names;
use crate::nn::{Buffer, Entry, Layer, Param, Recipe, Region, Storage};
use crate::text_file::bad_file;
use crate::{Result, Tensor};

use crate::workers::in_parallel;

/// Each thread holds two slabs.
const MAX_COMPARING_THREADS: usize = 8;

/// Makes each parameter and buffer of `model` start from its tensor in `files`.
pub(crate) fn attach_weights(
    model: &Layer,
    folder: &Path,
    files: &WeightFiles,
    naming: TensorNaming,
) -> Result<()> {
    let refuse = |problem: String| bad_file("model folder", folder, problem);
    let carried = model.downcast::<Multimodal>().map(|model| model.carry_from(files));
    let naming = carried.as_ref().map_or(naming, |carried| naming.nested(carried.nesting));
    let mut claimed = HashSet::new();
    for TiedParam { param, names } in params_with_all_names(model) {
        let location = naming.location_of(&names[0]);
        let names: Vec<String> = names.iter().map(|name| naming.location_of(name).name).collect();
        let unprefixed = names.iter().filter_map(|name| name.strip_prefix(naming.base_prefix));
        let candidates = names.iter().map(String::as_str).chain(unprefixed);
        let found: Vec<(&str, StoredTensor)> =
            candidates.filter_map(|name| Some((name, files.get(name)?))).collect();
        let Some((name, stored)) = found.first().cloned() else {
            return Err(refuse(missing(&names[0])));
        };
        for (other_name, other) in &found {
            check_shape(other_name, other, &location.shape_in_file(param.shape()))?;
            if *other_name != name && !hold_same_values(&stored, other)? {
                return Err(refuse(format!(
                    "its config ties `{other_name}` to `{name}`, but their weights differ; set \
                     `tie_word_embeddings` to false"
                )));
            }
            claimed.insert(other_name.to_string());
        }
        param.set_recipe(recipe_of(name, stored, location)?);
    }
    let lacking = load_buffers(model, files, naming, &mut claimed)?;
    let is_ignored = |name: &str| {
        naming.ignored_endings.iter().any(|ending| name.ends_with(ending))
            || carried.as_ref().is_some_and(|carried| carried.contains(name))
    };
    if let Some(name) = files.names().find(|&name| !claimed.contains(name) && !is_ignored(name)) {
        return Err(refuse(format!(
            "its weights hold `{}`, for which its config has no place; use the config.json that \
             was saved with them",
            name.escape_debug()
        )));
    }
    if !lacking.is_empty() {
        notice::warning(&format!(
            "the weights in {} lack these buffers, which keep their initial values: {}",
            folder.display(),
            quoted_names(&lacking)
        ));
    }
    Ok(())
}

/// Reads the buffers that `files` hold, and adds their tensors' names to `claimed`. Returns the
/// names of the other buffers.
fn load_buffers(
    model: &Layer,
    files: &WeightFiles,
    naming: TensorNaming,
    claimed: &mut HashSet<String>,
) -> Result<Vec<String>> {
    let mut loaded = HashSet::new();
    for (name, buffer) in model.buffers_under_all_names() {
        let name = naming.nesting.name_of(&name);
        let mut candidates =
            [name.as_str()].into_iter().chain(name.strip_prefix(naming.base_prefix));
        let Some((name, stored)) = candidates.find_map(|name| Some((name, files.get(name)?)))
        else {
            continue;
        };
        if loaded.insert(buffer.id()) {
            load_buffer(&buffer, name, &stored)?;
        }
        claimed.insert(name.to_owned());
    }
    let lacking =
        model.named_buffers().into_iter().filter(|(_, buffer)| !loaded.contains(&buffer.id()));
    Ok(lacking.map(|(name, _)| name).collect())
}

fn load_buffer(buffer: &Buffer, name: &str, stored: &StoredTensor) -> Result<()> {
    let initial = buffer.stored();
    let (device, shape) = (initial.device(), initial.shape());
    check_shape(name, stored, shape)?;
    let values = stored.read_whole()?;
    if initial.dtype().is_float() {
        let floats = Vec::from_iter(values.iter().map(|&value| value as f32));
        return buffer.assign(&Tensor::from_slice(device, &floats, shape)?);
    }
    if let Some(value) = values.iter().find(|&&value| f64::from(value as u32) != value) {
        let problem = format!(
            "`{name}` holds {value}, but the model's buffer is u32; use the model that was saved \
             with these weights"
        );
        return Err(bad_file("weight file", stored.file(), problem));
    }
    let ids = Vec::from_iter(values.iter().map(|&value| value as u32));
    buffer.assign(&Tensor::from_ids(device, &ids, shape)?)
}

/// Reads the parameter that is at `location` in `stored`, whose name is `name`.
pub(in crate::models) fn recipe_of(
    name: &str,
    stored: StoredTensor,
    location: TensorLocation,
) -> Result<Recipe> {
    let lossless = if stored.is_bf16() { Storage::BF16 } else { Storage::F32 };
    let (identity, watched) = (identity(name, &stored)?, stored.clone());
    let recipe =
        Recipe::new(identity, move |region, sink| read_part(&stored, &location, region, sink));
    Ok(recipe.lossless_in(lossless).repeatable_while(move || watched.is_unchanged()))
}

/// Gives `sink` a box of the parameter that is at `location` in `stored`.
fn read_part(
    stored: &StoredTensor,
    location: &TensorLocation,
    region: &Region,
    sink: Sink,
) -> Result<()> {
    let (mut offset, size) = (region.offset.clone(), &region.size);
    if location.parts > 1 {
        offset[0] +=
            stored.shape()[usize::from(location.transposed)] / location.parts * location.part;
    }
    if !location.transposed {
        return stored.read_box(&offset, size, sink);
    }
    let slab_rows = (SLAB_VALUES / size[1].max(1)).max(1);
    (0..size[0]).step_by(slab_rows).try_for_each(|first| {
        let (rows, mut slab) = (slab_rows.min(size[0] - first), Vec::new());
        stored.read_box(&[offset[1], offset[0] + first], &[size[1], rows], &mut |values| {
            slab.extend_from_slice(values);
            Ok(())
        })?;
        sink(&transposed_rows(&slab, rows))
    })
}

/// A parameter with all its names. It has several if it is tied.
struct TiedParam {
    param: Param,
    names: Vec<String>,
}

fn params_with_all_names(model: &Layer) -> Vec<TiedParam> {
    let mut params = Vec::new();
    let mut index_by_id = HashMap::new();
    model.walk("", &mut |name, entry| {
        if let Entry::Param(param) = entry {
            let index = *index_by_id.entry(param.id()).or_insert(params.len());
            if index == params.len() {
                params.push(TiedParam { param: param.clone(), names: Vec::new() });
            }
            params[index].names.push(name.to_owned());
        }
    });
    params
}

fn missing(name: &str) -> String {
    let fix = match name.ends_with("lm_head.weight") {
        true => "if it is the embedding's, set `tie_word_embeddings` to true",
        false => "use the config.json that was saved with them",
    };
    format!("its weights lack `{name}`, which its config needs; {fix}")
}

fn check_shape(name: &str, stored: &StoredTensor, needed: &[usize]) -> Result<()> {
    let found = stored.shape();
    if found == needed {
        return Ok(());
    }
    let problem = format!(
        "`{name}` has shape {found:?}, but the config needs {needed:?}; use the config.json that \
         was saved with these weights"
    );
    Err(bad_file("weight file", stored.file(), problem))
}

/// The bits of up to `count` rows from `first` on, as f32.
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

pub(in crate::models) fn first_rows_differ(a: &StoredTensor, b: &StoredTensor) -> Result<bool> {
    Ok(read_rows(a, 0, 1)? != read_rows(b, 0, 1)?)
}

fn hold_same_values(a: &StoredTensor, b: &StoredTensor) -> Result<bool> {
    let (&rows, row) = a.shape().split_first().unwrap_or((&1, &[]));
    let count = (SLAB_VALUES / row.iter().product::<usize>().max(1)).max(1);
    let are_same = |&first: &usize| Ok(read_rows(a, first, count)? == read_rows(b, first, count)?);
    let slab_starts: Vec<usize> = (0..rows).step_by(count).collect();
    let slabs_agree = in_parallel(&slab_starts, MAX_COMPARING_THREADS, are_same)?;
    Ok(!slabs_agree.contains(&false))
}

/// Tells the tensor from another model's by its first row, wherever the file lies on each machine.
/// Checkpoints record this text, so it cannot change. Reading the row also finds a bad dtype early.
fn identity(name: &str, stored: &StoredTensor) -> Result<String> {
    let fold = |digest: u64, &bits: &u32| (digest ^ u64::from(bits)).wrapping_mul(0x100_0000_01b3);
    Ok(format!("{name} {:016x}", read_rows(stored, 0, 1)?.iter().fold(1, fold)))
}
