//! The steps by which ranks write a checkpoint together.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;

use super::boxes::Area;
use super::division::divide;
use super::elements::stored_type;
use super::manifest::{BoxEntry, FileEntry, MANIFEST_FILE, Manifest, TensorEntry};
use super::outline::{Outline, Parts};
use super::shard::{LocalBox, ShardWriter, Written};
use super::staging::Staging;
use super::{Ranks, State};
use crate::Result;
use crate::accel::available_host_memory;
use crate::parallel::check_same;

/// Enough to keep the disk busy while the next values are copied.
const FOREGROUND_BUDGET_BYTES: usize = 16 << 20;
/// The most ranks that are taken to share a host's memory.
const RANKS_ON_A_HOST: usize = 8;

/// Writes `state`, a map, as the new folder `folder`. All `ranks` call it, with the same plain
/// values. Each writes only boxes that it holds, and they need not share a disk.
///
/// The folder gets its name once all of it is on disk. An error is every rank's.
pub fn save(folder: impl AsRef<Path>, state: &State, ranks: impl Into<Ranks>) -> Result<()> {
    Saving::begin(folder.as_ref(), state, ranks.into(), FOREGROUND_BUDGET_BYTES)?.finish()
}

/// A [`save`] that goes on in the background.
///
/// It is a checkpoint only after [`finish`](Self::finish). Dropping it removes what was written.
#[must_use = "there is no checkpoint until `finish` has returned"]
pub struct Saving {
    /// Dropped before its folder. A rank with nothing to write has none.
    writer: Option<ShardWriter>,
    staging: Staging,
    ranks: Ranks,
    id: String,
    outline: Outline,
    /// Each box has its writer's rank in place of a file.
    tensors: BTreeMap<String, TensorEntry>,
}

impl Saving {
    /// Returns once this rank's values have been copied to the host, so training may go on. If the
    /// host has too little memory for that, it waits for the disk as far as need be.
    pub fn start(folder: impl AsRef<Path>, state: &State, ranks: impl Into<Ranks>) -> Result<Self> {
        let ranks = ranks.into();
        let budget = available_host_memory() / 2 / ranks.size().min(RANKS_ON_A_HOST);
        Self::begin(folder.as_ref(), state, ranks, budget)
    }

    fn begin(folder: &Path, state: &State, ranks: Ranks, budget_bytes: usize) -> Result<Self> {
        let (outline, Parts { mut tensors, lines }) = ranks.agree(Parts::of(state))?;
        if let Some(world) = &ranks.world {
            check_same(world, "state", &lines)?;
        }
        for tensor in tensors.values_mut() {
            *tensor = tensor.summed()?;
        }
        let local_id = format!("{:016x}", RandomState::new().hash_one(std::process::id()));
        let local_areas: Vec<Area> =
            tensors.values().map(|tensor| tensor.region().into()).collect();
        let (mut ids, held): (Vec<_>, Vec<_>) =
            ranks.gather((local_id, local_areas))?.into_iter().unzip();
        let (id, writers) = (ids.swap_remove(0), divide(&tensors, &held)?);

        let (mut local_boxes, mut entries) = (Vec::new(), BTreeMap::new());
        for ((name, tensor), writers) in tensors.into_iter().zip(writers) {
            let values = tensor.to_local().detach();
            let dtype = stored_type(values.dtype());
            if let Some((area, _)) = writers.iter().find(|(_, writer)| *writer == ranks.rank()) {
                local_boxes.push(LocalBox { name: name.clone(), area: area.clone(), values });
            }
            let unwritten = |(area, file)| BoxEntry { area, file, start: 0, crc32: Vec::new() };
            let boxes = writers.into_iter().map(unwritten).collect();
            entries.insert(name, TensorEntry { dtype, shape: tensor.shape().into(), boxes });
        }
        let mut staging = ranks.agree(Staging::beside(folder, &id))?;
        ranks.agree(staging.create())?;
        let path = staging.path.join(format!("shard-{:05}.safetensors", ranks.rank() + 1));
        let writer = (!local_boxes.is_empty())
            .then(|| ShardWriter::start(path, &id, local_boxes, budget_bytes))
            .transpose();
        // On NCCL an aborted collective leaves garbage, and only the next call, this one, says so.
        let writer = ranks.agree(writer)?;
        Ok(Self { writer, staging, ranks, id, outline, tensors: entries })
    }

    /// Whether this rank's writing has ended. Once that is so on every rank,
    /// [`finish`](Self::finish) is quick.
    pub fn is_written(&self) -> bool {
        self.writer.as_ref().is_none_or(ShardWriter::is_done)
    }

    /// Waits for every rank's shard, and gives the folder its name. All ranks call it.
    pub fn finish(self) -> Result<()> {
        self.finish_with(&[])
    }

    /// Also puts small files, the same on every rank, beside the shards.
    pub(crate) fn finish_with(self, attachments: &[(&str, &[u8])]) -> Result<()> {
        let Self { writer, staging, ranks, id, outline, tensors } = self;
        let shards = ranks.gather(ranks.agree(writer.map(ShardWriter::wait).transpose())?)?;
        let mut manifest = Manifest { id, files: Vec::new(), tensors, state: outline };
        let write_the_rest = || {
            add_shards(&mut manifest, shards);
            for &(name, content) in attachments {
                staging.write(name, content)?;
                let (bytes, head_crc32) = (content.len() as u64, crc32fast::hash(content));
                let name = name.into();
                manifest.files.push(FileEntry { name, bytes, head_bytes: bytes, head_crc32 });
            }
            staging.write(MANIFEST_FILE, manifest.encode()?.as_bytes())
        };
        // No disk gets the name until every disk has all that it needs for it.
        ranks.agree(staging.leads.then(write_the_rest).transpose())?;
        ranks.agree(staging.leads.then(|| staging.publish()).transpose()).map(drop)
    }
}

/// `shards` are in rank order.
fn add_shards(manifest: &mut Manifest, shards: Vec<Option<Written>>) {
    let mut places = BTreeMap::new();
    for (rank, shard) in shards.into_iter().enumerate() {
        let Some(Written { file, boxes }) = shard else { continue };
        let index = manifest.files.len();
        places.extend(
            boxes.into_iter().map(|(name, start, crc32)| ((name, rank), (index, start, crc32))),
        );
        manifest.files.push(file);
    }
    for (name, tensor) in &mut manifest.tensors {
        for entry in &mut tensor.boxes {
            (entry.file, entry.start, entry.crc32) =
                places.remove(&(name.clone(), entry.file)).unwrap_or_default();
        }
    }
}
