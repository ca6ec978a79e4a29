//! Reads and checks the header of one safetensors file.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::stored::{OpenFile, StoredTensor};
use crate::text_file::{bad_file, open_regular};
use crate::{Result, safetensors_file};

/// The file's tensors by name, once its length is known to match its header.
pub(super) fn read_header(path: &Path) -> Result<BTreeMap<String, StoredTensor>> {
    let refuse = |problem| bad_file("weight file", path, problem);
    let (file, length) = open_regular(path).map_err(refuse)?;
    let (header, data_start) =
        safetensors_file::read_header(&file, length, "download it again").map_err(refuse)?;
    let file = Arc::new(OpenFile {
        stamp: safetensors_file::FileStamp::of(&file),
        file,
        path: path.into(),
        data_start,
    });
    let stored = |(name, info): (String, _)| (name.clone(), StoredTensor::new(&file, name, info));
    Ok(header.tensors().into_iter().map(stored).collect())
}
