//! Matches a model's parameters with the tensors of a Hugging Face folder.

use std::collections::HashSet;
use std::path::Path;

use super::export::{Naming, PIECE, Place, Sink, transposed_rows};
use super::weights::{StoredTensor, WeightFiles};
use crate::Result;
use crate::nn::{Entry, Layer, Param, Recipe, Region, Storage};
use crate::text_file::bad_file;
use crate::workers::in_parallel;

/// Each holds two pieces.
const MOST_COMPARING_THREADS: usize = 8;

/// Makes each parameter of `model` start from its tensor in `files`.
pub(super) fn attach_weights(
    model: &Layer,
    folder: &Path,
    files: &WeightFiles,
    naming: Naming,
) -> Result<()> {
    let refuse = |problem: String| bad_file("model folder", folder, problem);
    let mut claimed = HashSet::new();
    for (param, names) in all_names(model) {
        let place = (naming.place)(&names[0]);
        let names = Vec::from_iter(names.iter().map(|name| (naming.place)(name).name));
        let bare = names.iter().filter_map(|name| name.strip_prefix(naming.base_prefix));
        let found: Vec<(&str, StoredTensor)> = (names.iter().map(String::as_str).chain(bare))
            .filter_map(|name| Some((name, files.get(name)?)))
            .collect();
        let Some((name, stored)) = found.first().cloned() else {
            return Err(refuse(missing(&names[0])));
        };
        for (other_name, other) in &found {
            check_shape(other_name, other, &place.shape(param.shape()))?;
            if *other_name != name && !hold_same_values(&stored, other)? {
                return Err(refuse(format!(
                    "its config ties `{other_name}` to `{name}`, but their weights differ; set \
                     `tie_word_embeddings` to false"
                )));
            }
            claimed.insert(other_name.to_string());
        }
        param.set_recipe(recipe_of(name, stored, place)?);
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

/// Reads the parameter that is at `place` in `stored`, whose name is `name`.
pub(super) fn recipe_of(name: &str, stored: StoredTensor, place: Place) -> Result<Recipe> {
    let lossless = if stored.is_bf16() { Storage::BF16 } else { Storage::F32 };
    let identity = identity(name, &stored)?;
    let recipe =
        Recipe::new(identity, move |region, sink| read_part(&stored, &place, region, sink));
    Ok(recipe.lossless_in(lossless))
}

/// Gives `sink` a box of the parameter that is at `place` in `stored`.
fn read_part(stored: &StoredTensor, place: &Place, region: &Region, sink: Sink) -> Result<()> {
    let (mut offset, size) = (region.offset.clone(), &region.size);
    if place.parts > 1 {
        offset[0] += stored.shape()[usize::from(place.transposed)] / place.parts * place.part;
    }
    if !place.transposed {
        return stored.read_box(&offset, size, sink);
    }
    let most_rows = (PIECE / size[1].max(1)).max(1);
    (0..size[0]).step_by(most_rows).try_for_each(|first| {
        let (rows, mut slab) = (most_rows.min(size[0] - first), Vec::new());
        stored.read_box(&[offset[1], offset[0] + first], &[size[1], rows], &mut |values| {
            slab.extend_from_slice(values);
            Ok(())
        })?;
        sink(&transposed_rows(&slab, rows))
    })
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
    let are_same = |&first: &usize| Ok(read_rows(a, first, count)? == read_rows(b, first, count)?);
    let firsts = Vec::from_iter((0..rows).step_by(count));
    Ok(!in_parallel(&firsts, MOST_COMPARING_THREADS, are_same)?.contains(&false))
}

/// Tells the tensor from another model's by its first row, wherever the file lies on each machine.
/// Checkpoints record it, so it cannot change. Reading it also finds an unusable type early.
fn identity(name: &str, stored: &StoredTensor) -> Result<String> {
    let fold = |digest: u64, &bits: &u32| (digest ^ u64::from(bits)).wrapping_mul(0x100_0000_01b3);
    Ok(format!("{name} {:016x}", read_rows(stored, 0, 1)?.iter().fold(1, fold)))
}
