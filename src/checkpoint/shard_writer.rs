//! Writes a shard on a thread of its own, from copies of the values on the host.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::thread::{self, JoinHandle};

use memmap2::MmapMut;
use safetensors::tensor::TensorInfo;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::elements::stored_type;
use super::foreign::{ID_KEY, SHARDING_KEY};
use super::manifest::{BLOCK_BYTES, FileEntry};
use super::shard::{CHUNK_BYTES, Shard, ShardBox};
use crate::safetensors_file::encode_header;
use crate::{Error, Result};

/// A shard that is on disk.
#[derive(PartialEq, Serialize, Deserialize)]
pub(super) struct Written {
    pub file: FileEntry,
    /// Each box's name, first byte and checksums.
    pub boxes: Vec<(String, u64, Vec<u32>)>,
}

/// Memory, and the count of its bytes that are filled.
type Chunk = (MmapMut, usize);

/// The way to a [`ShardWriter`].
pub(super) struct Feed {
    filled: SyncSender<Chunk>,
    to_refill: Receiver<MmapMut>,
}

impl Feed {
    /// Gives the writer the next chunk. False once that has failed, which is then its to report.
    pub fn hand_over(
        &self,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<bool> {
        // Only the last chunk is shorter than those before it.
        let mut chunk = self.to_refill.try_recv().or_else(|_| new_chunk(len))?;
        fill(&mut chunk[..len])?;
        Ok(self.filled.send((chunk, len)).is_ok())
    }
}

/// Dropping it waits for the thread, which ends when its [`Feed`] has been dropped.
pub(super) struct ShardWriter(Option<JoinHandle<Result<Written>>>);

impl ShardWriter {
    /// Its feed waits for the disk only so as to hold no more than about `budget_bytes` of copies.
    pub fn start(
        path: PathBuf,
        id: &str,
        shard: &Shard,
        budget_bytes: usize,
    ) -> Result<(Feed, Self)> {
        let (header, listed) = header(id, shard.boxes());
        let held_chunks = budget_bytes.min(shard.value_bytes()) / CHUNK_BYTES + 1;
        let (filled, to_write) = sync_channel(held_chunks);
        let (emptied, to_refill) = channel();
        let work = move || {
            let written = write(&path, &header, listed, &to_write, &emptied);
            written.map_err(|cause| Error::io("write", &path, cause))
        };
        let thread = thread::Builder::new().name("gradmesh-save".into()).spawn(work);
        let thread =
            thread.map_err(|cause| Error::Io(format!("cannot start a thread: {cause}")))?;
        // In this order, dropping the pair ends the thread's input before it waits for the thread.
        Ok((Feed { filled, to_refill }, Self(Some(thread))))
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

fn header(id: &str, boxes: &[ShardBox]) -> (Vec<u8>, Vec<(String, TensorInfo)>) {
    let (mut listed, mut origins, mut end) = (Vec::new(), Map::new(), 0);
    for stored @ ShardBox { name, area, dtype, .. } in boxes {
        let (dtype, shape) = (stored_type(*dtype), area.size.clone());
        let data_offsets = (end, end + stored.byte_count());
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
