//! Finds the tensors of a model folder.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

use super::StoredTensor;
use super::file_names::{INDEX_FILE, SINGLE_FILE, read_index, unusable_weights};
use super::header::read_header;
use crate::Result;
use crate::text_file::{bad_file, is_listed};

/// The tensors that a folder's safetensors files hold.
#[derive(Debug)]
pub(crate) struct WeightFiles {
    tensors: BTreeMap<String, StoredTensor>,
}

impl WeightFiles {
    /// Reads and checks the headers. `None` means that the folder has no weights in any form.
    pub(crate) fn open(folder: &Path) -> Result<Option<Self>> {
        // The single file wins over an index, as in transformers.
        let single = folder.join(SINGLE_FILE);
        if is_listed(&single) {
            return Self::open_file(&single).map(Some);
        }
        if is_listed(&folder.join(INDEX_FILE)) {
            return Self::open_shards(folder).map(Some);
        }
        let problem = match file_names(folder) {
            Ok(files) => unusable_weights(&files),
            Err(cause) => Some(format!("{cause}; check the path and its permissions")),
        };
        problem.map_or(Ok(None), |problem| Err(bad_file("model folder", folder, problem)))
    }

    /// Reads and checks the header of one file.
    pub(crate) fn open_file(path: &Path) -> Result<Self> {
        Ok(Self { tensors: read_header(path)? })
    }

    /// Sorted by name.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = (&str, &StoredTensor)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// The tensors' names, sorted.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub(crate) fn get(&self, name: &str) -> Option<StoredTensor> {
        self.tensors.get(name).cloned()
    }

    fn open_shards(folder: &Path) -> Result<Self> {
        // Programs that load a model match on the bare variant.
        let index =
            read_index(&folder.join(INDEX_FILE)).map_err(|error| error.without_source().clone())?;
        let mut tensors = BTreeMap::new();
        for shard in index.values().collect::<BTreeSet<_>>() {
            let path = folder.join(shard);
            if !is_listed(&path) {
                let problem = format!("it is missing, though {INDEX_FILE} lists it; download it");
                return Err(bad_file("weight file", &path, problem));
            }
            // Tensors that the index leaves out stay visible, as they do in transformers.
            let held = read_header(&path)?.into_iter();
            tensors.extend(held.filter(|(name, _)| index.get(name).is_none_or(|at| at == shard)));
        }
        if let Some((name, shard)) = index.iter().find(|(name, _)| !tensors.contains_key(*name)) {
            let problem = format!(
                "it lacks `{name}`, which {INDEX_FILE} places there; download the index and the \
                 shards of one revision"
            );
            return Err(bad_file("weight file", &folder.join(shard), problem));
        }
        Ok(Self { tensors })
    }
}

fn file_names(folder: &Path) -> io::Result<Vec<String>> {
    folder.read_dir()?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}
