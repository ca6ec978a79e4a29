//! Makes a manifest from the headers of sharded safetensors that PyTorch wrote.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;

use super::boxes::Area;
use super::fault::Fault;
use super::folder::open_file;
use super::manifest::{BoxEntry, FileEntry, MANIFEST_FILE, Manifest, TensorEntry, damaged};
use super::outline::Outline;
use crate::Result;
use crate::safetensors_file::read_header;

/// In a shard's metadata, the JSON that gives each tensor's [`Origin`].
pub(super) const SHARDING_KEY: &str = "DCP_SHARDING_INFO";
/// In the metadata of our own shards, the id of their manifest.
pub(super) const ID_KEY: &str = "gradmesh_checkpoint";

#[derive(Deserialize)]
struct Origin {
    saved_offsets: Vec<usize>,
}

type Checked<T> = std::result::Result<T, String>;

/// `names` are the shards in `folder`.
pub(super) fn manifest_of(folder: &Path, names: Vec<String>) -> Result<Manifest> {
    let (mut files, mut tensors) = (Vec::new(), BTreeMap::new());
    for name in names {
        let refuse = |problem| damaged(folder, format!("for {name}, {problem}"));
        let (file, bytes) = open_file(folder, &name).map_err(|fault| fault.into_error(folder))?;
        let (header, start) = read_header(&file, bytes, "copy it again").map_err(|problem| {
            let error = problem.into_error(refuse);
            Fault::behind(&name, &error).map_or(error, |fault| fault.into_error(folder))
        })?;
        if header.metadata().as_ref().is_some_and(|keys| keys.contains_key(ID_KEY)) {
            return Err(damaged(folder, format!("{MANIFEST_FILE} is missing")));
        }
        add_boxes(&mut tensors, &header, files.len(), start).map_err(refuse)?;
        files.push(FileEntry { name, bytes, head_bytes: 0, head_crc32: 0 });
    }
    let manifest =
        Manifest { id: String::new(), files, state: outline(&tensors), tensors, disks: 1 };
    manifest
        .check(false)
        .map_err(|problem| damaged(folder, format!("{problem}; is a shard missing?")))?;
    Ok(manifest)
}

fn add_boxes(
    tensors: &mut BTreeMap<String, TensorEntry>,
    header: &Metadata,
    file: usize,
    data_start: u64,
) -> Checked<()> {
    let listed = header.metadata().as_ref().and_then(|keys| keys.get(SHARDING_KEY));
    let origins: Option<HashMap<String, Origin>> = listed
        .map(|json| serde_json::from_str(json))
        .transpose()
        .map_err(|cause| format!("its {SHARDING_KEY} cannot be read: {cause}"))?;
    for (name, TensorInfo { dtype, shape, data_offsets }) in header.tensors() {
        let unfit = || format!("`{}` does not fit its other boxes", name.escape_debug());
        let offset = match &origins {
            Some(origins) => origins.get(&name).ok_or_else(unfit)?.saved_offsets.clone(),
            None => vec![0; shape.len()],
        };
        let new = || TensorEntry { dtype: *dtype, shape: vec![0; shape.len()], boxes: Vec::new() };
        let tensor = tensors.entry(name.clone()).or_insert_with(new);
        if (tensor.dtype, tensor.shape.len(), offset.len()) != (*dtype, shape.len(), shape.len()) {
            return Err(unfit());
        }
        // The files do not give the global shape, so it is where the farthest boxes end.
        for ((whole, start), size) in tensor.shape.iter_mut().zip(&offset).zip(shape) {
            *whole = start.saturating_add(*size).max(*whole);
        }
        let area = Area { offset, size: shape.clone() };
        if !shape.contains(&0) && tensor.boxes.iter().all(|known| known.area != area) {
            let start = data_start + data_offsets.0 as u64;
            tensor.boxes.push(BoxEntry { area, file, start, crc32: Vec::new() });
        }
    }
    Ok(())
}

/// A dot may have joined two keys or be part of one. Only the first is taken to have joined.
fn outline(tensors: &BTreeMap<String, TensorEntry>) -> Outline {
    let mut top = BTreeMap::new();
    for name in tensors.keys() {
        let leaf = Outline::Tensor(name.clone());
        let split = name.split_once('.').filter(|(first, _)| !tensors.contains_key(*first));
        let Some((first, rest)) = split else {
            top.insert(name.clone(), leaf);
            continue;
        };
        match top.entry(first.to_owned()) {
            Entry::Vacant(place) => drop(place.insert(Outline::Map([(rest.into(), leaf)].into()))),
            Entry::Occupied(mut place) => {
                if let Outline::Map(entries) = place.get_mut() {
                    entries.insert(rest.into(), leaf);
                }
            }
        }
    }
    Outline::Map(top)
}
