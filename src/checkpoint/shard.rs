//! Writes one rank's shard on a thread of its own, from copies of the values on the host.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, channel, sync_channel};
use std::thread::{self, JoinHandle};

use memmap2::MmapMut;
use safetensors::tensor::TensorInfo;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::boxes::Area;
use super::elements::stored_type;
use super::foreign::{ID_KEY, SHARDING_KEY};
use super::manifest::{BLOCK_BYTES, FileEntry};
use crate::safetensors_file::encode_header;
use crate::{Error, Result, Tensor};

/// The bytes that are copied from the device and written at once.
const CHUNK_BYTES: usize = 8 << 20;

/// A box that this rank writes.
pub(super) struct LocalBox {
    pub name: String,
    pub area: Area,
    pub values: Tensor,
}

/// A shard that is on disk.
#[derive(Serialize, Deserialize)]
pub(super) struct Written {
    pub file: FileEntry,
    /// Each box's name, first byte and checksums.
    pub boxes: Vec<(String, u64, Vec<u32>)>,
}

/// Dropping it waits for the thread.
pub(super) struct ShardWriter(Option<JoinHandle<Result<Written>>>);

/// Memory, and the count of its bytes that are filled.
type Chunk = (MmapMut, usize);

impl ShardWriter {
    /// Returns once the last value has been copied. It waits for the disk only so as to hold no
    /// more than about `budget_bytes` of copies.
    pub fn start(
        path: PathBuf,
        id: &str,
        mut boxes: Vec<LocalBox>,
        budget_bytes: usize,
    ) -> Result<Self> {
        // Wide types first, so that every box is aligned.
        boxes.sort_by_key(|local_box| std::cmp::Reverse(local_box.values.dtype().size()));
        let (header, listed) = header(id, &boxes);
        let total: usize = boxes.iter().map(|local_box| byte_count(&local_box.values)).sum();
        let (filled, to_write) = sync_channel(budget_bytes.min(total) / CHUNK_BYTES + 1);
        let (emptied, to_refill) = channel();
        let work = move || {
            let written = write(&path, &header, listed, &to_write, &emptied);
            written.map_err(|cause| Error::io("write", &path, cause))
        };
        let thread = thread::Builder::new().name("gradmesh-save".into()).spawn(work);
        let thread =
            thread.map_err(|cause| Error::Io(format!("cannot start a thread: {cause}")))?;
        let writer = Self(Some(thread));
        let fresh = || to_refill.try_recv().or_else(|_| new_chunk(total.clamp(1, CHUNK_BYTES)));
        // Taking `filled` ends the thread's input before an error drops the writer.
        copy_values(&boxes, fresh, move |chunk| filled.send(chunk).is_ok()).map(|()| writer)
    }

    pub fn is_done(&self) -> bool {
        self.0.as_ref().is_none_or(JoinHandle::is_finished)
    }

    pub fn wait(mut self) -> Result<Written> {
        let outcome = self.0.take().and_then(|thread| thread.join().ok());
        outcome.unwrap_or_else(|| Err(Error::Io("the thread that writes a shard failed".into())))
    }
}

impl Drop for ShardWriter {
    fn drop(&mut self) {
        self.0.take().map(JoinHandle::join);
    }
}

fn byte_count(values: &Tensor) -> usize {
    values.numel() * values.dtype().size()
}

fn header(id: &str, boxes: &[LocalBox]) -> (Vec<u8>, Vec<(String, TensorInfo)>) {
    let (mut listed, mut origins, mut end) = (Vec::new(), Map::new(), 0);
    for LocalBox { name, area, values } in boxes {
        let (dtype, shape) = (stored_type(values.dtype()), area.size.clone());
        let data_offsets = (end, end + byte_count(values));
        end = data_offsets.1;
        listed.push((name.clone(), TensorInfo { dtype, shape, data_offsets }));
        origins.insert(name.clone(), json!({ "saved_offsets": area.offset }));
    }
    let origins = Value::Object(origins).to_string();
    let metadata =
        json!({ "format": "pt", "DCP_VERSION": "1.0", SHARDING_KEY: origins, ID_KEY: id });
    (encode_header(metadata, &listed), listed)
}

/// A mapping, so that its memory goes back to the system as soon as it has been written.
fn new_chunk(bytes: usize) -> Result<MmapMut> {
    let chunk = MmapMut::map_anon(bytes).map_err(|_| Error::OutOfMemory {
        device: "the host".into(),
        requested: bytes,
        in_use: 0,
    })?;
    // Page faults would be most of the copy's time.
    #[cfg(target_os = "linux")]
    chunk.advise(memmap2::Advice::HugePage).ok();
    Ok(chunk)
}

/// `hand_over` is false once the writer has failed, which is then the writer's to report.
fn copy_values(
    boxes: &[LocalBox],
    fresh: impl Fn() -> Result<MmapMut>,
    hand_over: impl Fn(Chunk) -> bool,
) -> Result<()> {
    let (mut chunk, mut used) = (fresh()?, 0);
    for local_box in boxes {
        let (values, mut copied) = (local_box.values.contiguous()?, 0);
        while copied < byte_count(&values) {
            if used == chunk.len() {
                if !hand_over((chunk, used)) {
                    return Ok(());
                }
                (chunk, used) = (fresh()?, 0);
            }
            let count = (byte_count(&values) - copied).min(chunk.len() - used);
            values.read_bytes(copied, &mut chunk[used..used + count])?;
            (copied, used) = (copied + count, used + count);
        }
    }
    hand_over((chunk, used));
    Ok(())
}

fn write(
    path: &Path,
    header: &[u8],
    listed: Vec<(String, TensorInfo)>,
    chunks: &Receiver<Chunk>,
    emptied: &Sender<MmapMut>,
) -> io::Result<Written> {
    let mut file = File::create_new(path)?;
    file.write_all(header)?;
    let mut checksums =
        Checksums::new(listed.iter().map(|(_, info)| info.data_offsets.1).collect());
    for (chunk, used) in chunks {
        checksums.add(&chunk[..used]);
        file.write_all(&chunk[..used])?;
        emptied.send(chunk).ok();
    }
    if checksums.boxes.len() < listed.len() {
        return Err(io::Error::other("its values did not all arrive"));
    }
    file.sync_all()?;
    let (name, head_bytes) = (path.file_name().unwrap_or_default(), header.len() as u64);
    let file = FileEntry {
        name: name.to_string_lossy().into_owned(),
        bytes: head_bytes + checksums.position as u64,
        head_bytes,
        head_crc32: crc32fast::hash(header),
    };
    let boxes = listed.into_iter().zip(checksums.boxes);
    let boxes =
        boxes.map(|((name, info), crc32)| (name, head_bytes + info.data_offsets.0 as u64, crc32));
    Ok(Written { file, boxes: boxes.collect() })
}

/// The checksums of the blocks of consecutive boxes, from their bytes in any pieces.
#[derive(Default)]
struct Checksums {
    ends: Vec<usize>,
    position: usize,
    block_start: usize,
    block: crc32fast::Hasher,
    current: Vec<u32>,
    boxes: Vec<Vec<u32>>,
}

impl Checksums {
    fn new(ends: Vec<usize>) -> Self {
        Self { ends, ..Self::default() }
    }

    fn add(&mut self, mut bytes: &[u8]) {
        while let Some(&box_end) = self.ends.get(self.boxes.len()).filter(|_| !bytes.is_empty()) {
            let block_end = box_end.min(self.block_start + BLOCK_BYTES);
            let (now, later) = bytes.split_at(bytes.len().min(block_end - self.position));
            self.block.update(now);
            (self.position, bytes) = (self.position + now.len(), later);
            if self.position == block_end {
                self.current.push(std::mem::take(&mut self.block).finalize());
                self.block_start = block_end;
            }
            if self.position == box_end {
                self.boxes.push(std::mem::take(&mut self.current));
            }
        }
    }
}
