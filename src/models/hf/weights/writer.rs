//! Writes safetensors as the values arrive, so that no whole model is ever in memory.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};

use half::bf16;
use half::slice::HalfFloatSliceExt;
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;
use serde_json::{Value, json};

use super::RawTensor;
use super::file_names::{INDEX_FILE, SINGLE_FILE};
use crate::error::ensure;
use crate::safetensors_file::{METADATA_KEY, encode_header};
use crate::{DType, Error, Result};

const SHARD_LIMIT_BYTES: u64 = 5_000_000_000;

/// Writes a model's weights. The files get their names only in [`finish`](Self::finish), and
/// dropping the writer before that removes them.
pub(crate) struct WeightWriter {
    folder: PathBuf,
    /// In the names of its unfinished files, so that ranks that save to one folder do not clash.
    id: u64,
    /// f32 or bf16.
    dtype: DType,
    shards: Vec<Shard>,
    /// An earlier export's entry files, which would hide this one's, or list a mixture of the two.
    stale: &'static [&'static str],
    /// The shard being written.
    current: usize,
    output: Option<BufWriter<File>>,
    /// Bytes of values that the current shard still lacks.
    missing: usize,
    /// The raw tensors that follow the values.
    trailing: Vec<RawTensor>,
}

#[derive(Default)]
struct Shard {
    file: String,
    tensors: Vec<(String, TensorInfo)>,
    bytes: usize,
}

impl WeightWriter {
    /// Starts the files for the names and shapes in `tensors`, creating `folder` if need be. The
    /// writer adds the `raw` tensors itself.
    pub(crate) fn create(
        folder: &Path,
        raw: Vec<RawTensor>,
        tensors: Vec<(String, Vec<usize>)>,
        dtype: DType,
    ) -> Result<Self> {
        Self::with_shard_limit(folder, raw, tensors, dtype, SHARD_LIMIT_BYTES)
    }

    pub(super) fn with_shard_limit(
        folder: &Path,
        mut raw: Vec<RawTensor>,
        tensors: Vec<(String, Vec<usize>)>,
        dtype: DType,
        limit_bytes: u64,
    ) -> Result<Self> {
        // The widest elements come first, so that a reader which maps the file finds all aligned.
        raw.sort_by_key(|tensor| Reverse(tensor.dtype.bitsize()));
        let wide_count = raw.partition_point(|tensor| tensor.dtype.bitsize() >= 8 * dtype.size());
        let trailing = raw.split_off(wide_count);
        let shards = plan_shards([&raw, &trailing], tensors, dtype, limit_bytes)?;
        let mut writer = Self::start(folder, dtype, shards, &[SINGLE_FILE, INDEX_FILE])?;
        writer.append_raw(&raw)?;
        writer.trailing = trailing;
        Ok(writer)
    }

    /// For one f32 `file` of any size, which leaves a model in the same folder alone.
    pub(crate) fn single(
        folder: &Path,
        file: &str,
        tensors: Vec<(String, Vec<usize>)>,
    ) -> Result<Self> {
        let mut shards = plan_shards([&[], &[]], tensors, DType::F32, u64::MAX)?;
        shards[0].file = file.into();
        Self::start(folder, DType::F32, shards, &[])
    }

    fn start(
        folder: &Path,
        dtype: DType,
        shards: Vec<Shard>,
        stale: &'static [&'static str],
    ) -> Result<Self> {
        fs::create_dir_all(folder).map_err(|cause| Error::io("create", folder, cause))?;
        let mut writer = Self {
            folder: folder.into(),
            id: RandomState::new().hash_one(std::process::id()),
            dtype,
            shards,
            stale,
            current: 0,
            output: None,
            missing: 0,
            trailing: Vec::new(),
        };
        writer.open_shard().map_err(|cause| writer.failure(cause))?;
        Ok(writer)
    }

    /// Takes the next values of the listed tensors, in their order. A piece may span tensors.
    pub(crate) fn write(&mut self, values: &[f32]) -> Result<()> {
        let room = self.values_to_come();
        ensure!(
            values.len() <= room,
            "WeightWriter::write",
            "got {} values where {room} were left",
            values.len()
        );
        let appended = if self.dtype == DType::BF16 {
            let mut rounded = vec![bf16::ZERO; values.len()];
            rounded.convert_from_f32_slice(values);
            self.append(bytemuck::cast_slice(&rounded))
        } else {
            self.append(bytemuck::cast_slice(values))
        };
        appended.map_err(|cause| self.failure(cause))
    }

    /// Checks that every value arrived, syncs the files and gives them their names.
    pub(crate) fn finish(mut self) -> Result<()> {
        let missing = self.values_to_come();
        ensure!(missing == 0, "WeightWriter::finish", "{missing} values never arrived");
        let trailing = std::mem::take(&mut self.trailing);
        self.append_raw(&trailing)?;
        self.close_shard().map_err(|cause| self.failure(cause))?;
        self.publish().map_err(|cause| Error::io("write the weights in", &self.folder, cause))
    }

    fn values_to_come(&self) -> usize {
        let later: usize = self.shards[self.current + 1..].iter().map(|shard| shard.bytes).sum();
        let trailing: usize = self.trailing.iter().map(RawTensor::byte_len).sum();
        (self.missing + later - trailing) / self.dtype.size()
    }

    fn append_raw(&mut self, tensors: &[RawTensor]) -> Result<()> {
        let mut append = |bytes: &[u8]| self.append(bytes).map_err(|cause| self.failure(cause));
        tensors.iter().try_for_each(|tensor| tensor.stream(&mut append))
    }

    fn append(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            if self.missing == 0 {
                self.close_shard()?;
                self.current += 1;
                self.open_shard()?;
            }
            let (now, later) = bytes.split_at(self.missing.min(bytes.len()));
            // Taken out meanwhile, so that a file with a failed write can never be finished.
            let mut output = self.take_output()?;
            output.write_all(now)?;
            self.output = Some(output);
            self.missing -= now.len();
            bytes = later;
        }
        Ok(())
    }

    fn open_shard(&mut self) -> io::Result<()> {
        let shard = &self.shards[self.current];
        self.missing = shard.bytes;
        let mut output = BufWriter::new(File::create(self.partial(&shard.file))?);
        output.write_all(&encode_header(json!({ "format": "pt" }), &shard.tensors))?;
        self.output = Some(output);
        Ok(())
    }

    fn close_shard(&mut self) -> io::Result<()> {
        self.take_output()?.into_inner()?.sync_all()
    }

    fn take_output(&mut self) -> io::Result<BufWriter<File>> {
        self.output.take().ok_or_else(|| io::Error::other("an earlier write failed"))
    }

    fn publish(&self) -> io::Result<()> {
        let rename =
            |file: &str| crate::durable::rename(self.partial(file), self.folder.join(file));
        let is_sharded = self.shards.len() > 1;
        if is_sharded {
            let mut index = File::create(self.partial(INDEX_FILE))?;
            index.write_all(format!("{:#}\n", self.index()).as_bytes())?;
            index.sync_all()?;
        }
        // A file of the same name is replaced by the rename, so the folder is never without it.
        for stale in self.stale.iter().filter(|&&stale| stale != self.shards[0].file) {
            match fs::remove_file(self.folder.join(stale)) {
                Err(cause) if cause.kind() != ErrorKind::NotFound => return Err(cause),
                _ => {}
            }
        }
        self.shards.iter().try_for_each(|shard| rename(&shard.file))?;
        if is_sharded {
            rename(INDEX_FILE)?;
        }
        // Windows, and some network file systems, cannot sync a folder.
        let _ = File::open(&self.folder).and_then(|folder| folder.sync_all());
        Ok(())
    }

    fn index(&self) -> Value {
        let total: usize = self.shards.iter().map(|shard| shard.bytes).sum();
        let mut index = json!({ "metadata": { "total_size": total }, "weight_map": {} });
        for shard in &self.shards {
            for (name, _) in &shard.tensors {
                index["weight_map"][name] = json!(shard.file);
            }
        }
        index
    }

    fn partial(&self, file: &str) -> PathBuf {
        self.folder.join(format!("{file}.{:016x}.partial", self.id))
    }

    fn failure(&self, cause: io::Error) -> Error {
        Error::io("write", &self.folder.join(&self.shards[self.current].file), cause)
    }
}

impl Drop for WeightWriter {
    fn drop(&mut self) {
        self.output = None;
        for file in self.shards.iter().map(|shard| shard.file.as_str()).chain([INDEX_FILE]) {
            let _ = fs::remove_file(self.partial(file));
        }
    }
}

/// Fills shards in order. A tensor is never split, so one above the limit gets a shard to itself.
fn plan_shards(
    [leading, trailing]: [&[RawTensor]; 2],
    tensors: Vec<(String, Vec<usize>)>,
    dtype: DType,
    limit_bytes: u64,
) -> Result<Vec<Shard>> {
    let in_file = match dtype {
        DType::F32 => Dtype::F32,
        DType::BF16 => Dtype::BF16,
        DType::U32 => return Err(Error::invalid("save", "weights must be f32 or bf16")),
    };
    let mut seen = HashSet::from([METADATA_KEY.to_string()]);
    let mut shards = Vec::new();
    let mut shard = Shard::default();
    let listed = |raw: &RawTensor| (raw.name.clone(), raw.shape.clone(), raw.dtype);
    let weights = tensors.into_iter().map(|(name, shape)| (name, shape, in_file));
    for (name, shape, dtype) in
        leading.iter().map(listed).chain(weights).chain(trailing.iter().map(listed))
    {
        ensure!(seen.insert(name.clone()), "WeightWriter::create", "the name `{name}` is taken");
        let bytes = shape.iter().product::<usize>() * dtype.bitsize() / 8;
        if shard.bytes > 0 && bytes > 0 && (shard.bytes + bytes) as u64 > limit_bytes {
            shards.push(std::mem::take(&mut shard));
        }
        let data_offsets = (shard.bytes, shard.bytes + bytes);
        shard.tensors.push((name, TensorInfo { dtype, shape, data_offsets }));
        shard.bytes += bytes;
    }
    shards.push(shard);
    let count = shards.len();
    for (number, shard) in (1..).zip(&mut shards) {
        shard.file = match count {
            1 => SINGLE_FILE.into(),
            _ => format!("model-{number:05}-of-{count:05}.safetensors"),
        };
    }
    Ok(shards)
}
