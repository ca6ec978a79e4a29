//! Reads and checks the header of one safetensors file.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use safetensors::tensor::Metadata;

use super::stored::{OpenFile, StoredTensor};
use crate::Result;
use crate::text_file::{LFS_POINTER_PROBLEM, LFS_POINTER_START, bad_file, open_regular};

const HEADER_LIMIT_BYTES: u64 = 32 << 20;
/// The file starts with the header's length, as a little-endian u64.
const LENGTH_BYTES: u64 = 8;

/// The file's tensors by name, once its length is known to match its header.
pub(super) fn read_header(path: &Path) -> Result<BTreeMap<String, StoredTensor>> {
    let refuse = |problem| bad_file("weight file", path, problem);
    let (file, length) = open_regular(path).map_err(refuse)?;
    let (header, data_start) = parse(&file, length).map_err(refuse)?;
    let file = Arc::new(OpenFile { file, path: path.into(), data_start });
    let stored = |(name, info): (String, _)| (name.clone(), StoredTensor::new(&file, name, info));
    Ok(header.tensors().into_iter().map(stored).collect())
}

fn parse(mut file: &File, length: u64) -> std::result::Result<(Metadata, u64), String> {
    let truncated = |needed: u64| {
        format!("it is truncated, with {length} bytes of at least {needed}; download it again")
    };
    let mut read = |buffer: &mut [u8]| {
        file.read_exact(buffer).map_err(|cause| format!("{cause}; check the disk that holds it"))
    };
    if length < LENGTH_BYTES {
        return Err(truncated(LENGTH_BYTES));
    }
    let mut start = [0; LENGTH_BYTES as usize];
    read(&mut start)?;
    if LFS_POINTER_START.as_bytes().starts_with(&start) {
        return Err(LFS_POINTER_PROBLEM.into());
    }
    let header_length = u64::from_le_bytes(start);
    if header_length > HEADER_LIMIT_BYTES {
        return Err(format!(
            "it is not safetensors, or its header is past the limit of {HEADER_LIMIT_BYTES} \
             bytes; download it again"
        ));
    }
    let data_start = LENGTH_BYTES + header_length;
    if length < data_start {
        return Err(truncated(data_start));
    }
    let mut json = vec![0; header_length as usize];
    read(&mut json)?;
    // Deserialising also checks that the offsets are contiguous and agree with the shapes.
    let header: Metadata = serde_json::from_slice(&json)
        .map_err(|cause| format!("its header is corrupt ({cause}); download it again"))?;
    match data_start.saturating_add(header.data_len() as u64) {
        needed if length < needed => Err(truncated(needed)),
        needed if length > needed => Err(format!(
            "it is corrupt, with {length} bytes where its header says {needed}; download it again"
        )),
        _ => Ok((header, data_start)),
    }
}
