//! What weight files and checkpoints share: a safetensors header, and reads at a position.

use std::fs::File;
use std::io::{self, Read};
use std::time::SystemTime;

use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::{Value, json};

use crate::text_file::{LFS_POINTER_PROBLEM, LFS_POINTER_START, Problem};

const _: () = assert!(cfg!(target_endian = "little"), "safetensors files are little-endian");

/// The one name that no tensor can have.
pub(crate) const METADATA_KEY: &str = "__metadata__";
const HEADER_LIMIT_BYTES: u64 = 32 << 20;
/// The file starts with the header's length, as a little-endian u64.
const LENGTH_BYTES: u64 = 8;

/// An open file's length and time of modification, which a write changes.
#[derive(Debug, PartialEq)]
pub(crate) struct FileStamp(Option<(u64, SystemTime)>);

impl FileStamp {
    pub fn of(file: &File) -> Self {
        Self(file.metadata().and_then(|known| Ok((known.len(), known.modified()?))).ok())
    }

    pub fn still_fits(&self, file: &File) -> bool {
        self.0.is_some() && *self == Self::of(file)
    }
}

/// All that comes before the values.
pub(crate) fn encode_header(metadata: Value, tensors: &[(String, TensorInfo)]) -> Vec<u8> {
    let mut entries = json!({ METADATA_KEY: metadata });
    for (name, info) in tensors {
        entries[name] = json!(info);
    }
    let mut text = entries.to_string().into_bytes();
    // Padded so that readers which map the file find the values aligned.
    text.resize(text.len().next_multiple_of(8), b' ');
    [&(text.len() as u64).to_le_bytes(), text.as_slice()].concat()
}

/// The header of a file of `length` bytes, and where its values start. The problem ends with `mend`
/// if the file is damaged.
pub(crate) fn read_header(
    mut file: &File,
    length: u64,
    mend: &str,
) -> Result<(Metadata, u64), Problem> {
    let damaged = |how: String| Problem::from(format!("{how}; {mend}"));
    let truncated =
        |needed: u64| damaged(format!("it is truncated, with {length} bytes of at least {needed}"));
    let mut read = |buffer: &mut [u8]| file.read_exact(buffer).map_err(Problem::of_failed_read);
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
        return Err(damaged(format!(
            "it is not safetensors, or its header is past the limit of {HEADER_LIMIT_BYTES} bytes"
        )));
    }
    let data_start = LENGTH_BYTES + header_length;
    if length < data_start {
        return Err(truncated(data_start));
    }
    let mut json = vec![0; header_length as usize];
    read(&mut json)?;
    // Deserialising also checks that the offsets are contiguous and agree with the shapes.
    let header: Metadata = serde_json::from_slice(&json)
        .map_err(|cause| damaged(format!("its header is corrupt ({cause})")))?;
    match data_start.saturating_add(header.data_len() as u64) {
        needed if length < needed => Err(truncated(needed)),
        needed if length > needed => Err(damaged(format!(
            "it is corrupt, with {length} bytes where its header says {needed}"
        ))),
        _ => Ok((header, data_start)),
    }
}

#[cfg(unix)]
pub(crate) fn read_exact_at(file: &File, bytes: &mut [u8], position: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, position)
}

#[cfg(windows)]
pub(crate) fn read_exact_at(file: &File, bytes: &mut [u8], position: u64) -> io::Result<()> {
    use std::os::windows::fs::FileExt;
    let mut filled = 0;
    while filled < bytes.len() {
        match file.seek_read(&mut bytes[filled..], position + filled as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => filled += count,
        }
    }
    Ok(())
}
