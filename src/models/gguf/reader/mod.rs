//! Opens a GGUF file, or the parts of a split one, and reads tensors that stay on disk.

mod header;
mod keys;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use half::{bf16, f16};
pub(super) use header::quoted;
pub(super) use keys::Keys;

use super::format::{MAGIC, Metadata, TensorInfo, TensorType};
use crate::models::has_gguf_extension;
use crate::safetensors_file::{FileStamp, read_exact_at};
use crate::text_file::{bad_file, open_regular};
use crate::{Error, Result};

const WHAT: &str = "GGUF file";

/// Whether `path` is meant as a GGUF file. Ollama stores those under names with no extension.
pub(crate) fn is_gguf(path: &Path) -> bool {
    let starts_with_magic = |(mut file, _): (File, u64)| {
        let mut start = [0; MAGIC.len()];
        file.read_exact(&mut start).is_ok() && start == MAGIC
    };
    has_gguf_extension(path) && !path.is_dir() || open_regular(path).is_ok_and(starts_with_magic)
}

/// `problem` gives the cause, then the fix.
pub(super) fn bad_gguf(path: &Path, problem: impl std::fmt::Display) -> Error {
    bad_file(WHAT, path, problem)
}

/// The checked headers of a file, and of its other parts.
pub(super) struct GgufFile {
    pub metadata: Metadata,
    pub tensors: BTreeMap<String, FileTensor>,
}

impl GgufFile {
    pub fn open(path: &Path) -> Result<Self> {
        let mut whole = Self::open_part(path)?;
        let Split { index, count, tensors } = whole.split(path)?;
        if count <= 1 {
            return Ok(whole);
        }
        let suffix = |index: usize| format!("-{:05}-of-{count:05}.gguf", index.saturating_add(1));
        let name = path.file_name().and_then(|name| name.to_str());
        let stem = name.and_then(|name| name.strip_suffix(&suffix(0))).filter(|_| index == 0);
        let Some(stem) = stem else {
            let problem = format!(
                "it is one of {count} parts; name the first, whose name must end in {}",
                suffix(0)
            );
            return Err(bad_gguf(path, problem));
        };
        let mismatch = |path: &Path| {
            bad_gguf(path, "the parts do not fit together; download all the parts of one file")
        };
        for index in 1..count {
            let path = path.with_file_name(format!("{stem}{}", suffix(index)));
            let part = Self::open_part(&path)?;
            let (split, expected) = (part.split(&path)?, whole.tensors.len() + part.tensors.len());
            whole.tensors.extend(part.tensors);
            if split != (Split { index, count, tensors }) || whole.tensors.len() != expected {
                return Err(mismatch(&path));
            }
        }
        if whole.tensors.len() == tensors { Ok(whole) } else { Err(mismatch(path)) }
    }

    fn open_part(path: &Path) -> Result<Self> {
        let (file, len) = open_regular(path).map_err(|problem| problem.in_file(WHAT, path))?;
        let header =
            header::parse(BufReader::new(&file), len).map_err(|problem| bad_gguf(path, problem))?;
        let source = Arc::new(Source { stamp: FileStamp::of(&file), file, path: path.into() });
        let tensors = header.tensors.into_iter().map(|(name, tensor)| {
            (name, FileTensor { source: source.clone(), info: tensor.info, start: tensor.start })
        });
        Ok(Self { metadata: header.metadata, tensors: tensors.collect() })
    }

    fn split(&self, path: &Path) -> Result<Split> {
        let keys = Keys::new(&self.metadata, "split");
        let read = |key| match keys.count(key) {
            Ok(count) => Ok(count.unwrap_or(0)),
            Err(problem) => Err(bad_gguf(path, problem)),
        };
        Ok(Split { index: read("no")?, count: read("count")?, tensors: read("tensors.count")? })
    }
}

/// A file's place among the parts that `llama-gguf-split` wrote.
#[derive(PartialEq)]
struct Split {
    index: usize,
    count: usize,
    /// In all the parts.
    tensors: usize,
}

struct Source {
    file: File,
    stamp: FileStamp,
    path: PathBuf,
}

/// One tensor of a file. Clones share the open file.
#[derive(Clone)]
pub(super) struct FileTensor {
    source: Arc<Source>,
    pub info: TensorInfo,
    start: u64,
}

impl FileTensor {
    /// The length of its innermost dimension. The others together count its rows.
    pub fn columns(&self) -> usize {
        self.info.shape[self.info.shape.len() - 1]
    }

    /// Whether nothing has written to its file since that was opened.
    pub fn is_unchanged(&self) -> bool {
        self.source.stamp.still_fits(&self.source.file)
    }

    /// The bytes of these runs of elements, one after another. Each run is whole blocks.
    pub fn read_bytes(&self, runs: impl IntoIterator<Item = Range<usize>>) -> Result<Vec<u8>> {
        let mut merged: Vec<Range<usize>> = Vec::new();
        for run in runs {
            match merged.last_mut() {
                Some(last) if last.end == run.start => last.end = run.end,
                _ => merged.push(run),
            }
        }
        let (mut bytes, numel) = (Vec::new(), self.info.shape.iter().product());
        for run in merged {
            let [offset, len] = [run.start, run.len()].map(|n| self.info.tensor_type.row_bytes(n));
            let (Some(offset), Some(len), true) = (offset, len, run.end <= numel) else {
                let problem = format!("{run:?} is not whole blocks of `{}`", self.info.name);
                return Err(Error::invalid("read", problem));
            };
            let filled = bytes.len();
            bytes.resize(filled + len, 0);
            read_exact_at(&self.source.file, &mut bytes[filled..], self.start + offset as u64)
                .map_err(|cause| {
                    let problem = format!(
                        "reading {} failed ({cause}); check that nothing is changing the file",
                        quoted(&self.info.name)
                    );
                    bad_gguf(&self.source.path, problem)
                })?;
        }
        Ok(bytes)
    }

    /// Like [`read_bytes`](Self::read_bytes), but the values, which f32 holds exactly.
    pub fn read_values(&self, runs: impl IntoIterator<Item = Range<usize>>) -> Result<Vec<f32>> {
        fn widened<const N: usize>(bytes: &[u8], widen: impl Fn([u8; N]) -> f32) -> Vec<f32> {
            bytes.as_chunks().0.iter().map(|&value| widen(value)).collect()
        }
        let bytes = self.read_bytes(runs)?;
        Ok(match self.info.tensor_type {
            TensorType::F32 => widened(&bytes, f32::from_le_bytes),
            TensorType::F16 => widened(&bytes, |value| f16::from_le_bytes(value).to_f32_const()),
            TensorType::BF16 => widened(&bytes, |value| bf16::from_le_bytes(value).to_f32()),
            TensorType::Blocks(format) => {
                let mut values = vec![0.0; bytes.len() / format.block_bytes() * format.block_len()];
                format.dequantize(&bytes, &mut values);
                values
            }
        })
    }

    /// All the values of a tensor whose size is known to be small.
    pub fn read_whole(&self) -> Result<Vec<f32>> {
        self.read_values(std::iter::once(0..self.info.shape.iter().product()))
    }
}
