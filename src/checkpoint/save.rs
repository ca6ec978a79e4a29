//! The steps by which ranks write a checkpoint together.

use std::collections::BTreeMap;
use std::path::Path;

use super::boxes::Area;
use super::copies::{Delivery, deliver};
use super::disks::Disks;
use super::division::divide;
use super::elements::stored_type;
use super::manifest::{BoxEntry, FileEntry, MANIFEST_FILE, Manifest, TensorEntry};
use super::outline::{Outline, Parts};
use super::shard::{Shard, ShardBox};
use super::shard_writer::{ShardWriter, Written};
use super::staging::{Staging, UNCONFIRMED_FILE, confirm, fresh_id};
use super::twins::{Writing, choose_twins};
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
    let ranks = ranks.into();
    Saving::begin(folder.as_ref(), state, ranks, FOREGROUND_BUDGET_BYTES, Copies::One)?.finish()
}

/// On how many disks each shard is written, if the ranks have several.
#[derive(Clone, Copy, PartialEq)]
enum Copies {
    One,
    Two,
}

fn background_budget_bytes(ranks: &Ranks) -> usize {
    available_host_memory() / 2 / ranks.size().min(RANKS_ON_A_HOST)
}

/// A [`save`] that goes on in the background.
///
/// It is a checkpoint only after [`finish`](Self::finish). Dropping it removes what was written.
#[must_use = "there is no checkpoint until `finish` has returned"]
pub struct Saving {
    /// By the rank whose shard each writes. They are dropped before their folder.
    writers: BTreeMap<usize, ShardWriter>,
    staging: Staging,
    disks: usize,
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
        let budget = background_budget_bytes(&ranks);
        Self::begin(folder.as_ref(), state, ranks, budget, Copies::One)
    }

    /// As [`start`](Self::start), but if the ranks have several disks, each shard is written on two.
    /// It returns once the values that the second disk's ranks lack have been sent to them.
    pub(crate) fn start_with_copies(
        folder: impl AsRef<Path>,
        state: &State,
        ranks: impl Into<Ranks>,
    ) -> Result<Self> {
        let ranks = ranks.into();
        let budget = background_budget_bytes(&ranks);
        Self::begin(folder.as_ref(), state, ranks, budget, Copies::Two)
    }

    fn begin(
        folder: &Path,
        state: &State,
        ranks: Ranks,
        budget_bytes: usize,
        copies: Copies,
    ) -> Result<Self> {
        let (outline, Parts { mut tensors, lines }) = ranks.agree(Parts::of(state))?;
        if let Some(world) = &ranks.world {
            check_same(world, "state", &lines)?;
        }
        for tensor in tensors.values_mut() {
            *tensor = tensor.summed()?;
        }
        let local_areas: Vec<Area> =
            tensors.values().map(|tensor| tensor.region().into()).collect();
        let (mut ids, held): (Vec<_>, Vec<_>) =
            ranks.gather((fresh_id(), local_areas))?.into_iter().unzip();
        let (id, writers) = (ids.swap_remove(0), divide(&tensors, &held)?);

        let (mut values, mut entries) = (Vec::new(), BTreeMap::new());
        let mut boxes_by_rank: BTreeMap<usize, Vec<ShardBox>> = BTreeMap::new();
        for (index, ((name, tensor), writers)) in tensors.into_iter().zip(writers).enumerate() {
            let dtype = tensor.to_local().dtype();
            values.push(tensor.to_local().detach());
            for (area, writer) in writers.iter().cloned() {
                let stored = ShardBox { tensor: index, name: name.clone(), area, dtype };
                boxes_by_rank.entry(writer).or_default().push(stored);
            }
            let dtype = stored_type(dtype);
            let unwritten = |(area, file)| BoxEntry { area, file, start: 0, crc32: Vec::new() };
            let boxes = writers.into_iter().map(unwritten).collect();
            entries.insert(name, TensorEntry { dtype, shape: tensor.shape().into(), boxes });
        }
        let mut staging = ranks.agree(Staging::beside(folder, &id))?;
        ranks.agree(staging.create())?;
        let disks = Disks::find(&staging, &ranks)?;
        let shards = boxes_by_rank.into_iter().map(|(rank, boxes)| (rank, Shard::new(boxes)));
        let shards = &shards.collect();
        let twins = match copies {
            Copies::One => &Vec::new(),
            Copies::Two => &choose_twins(shards, &held, &disks),
        };
        let (folder, values) = (&staging.path, &values);
        let writing =
            Writing { ranks: &ranks, folder, id: &id, shards, twins, values, budget_bytes };
        let writers = writing.start()?;
        Ok(Self { writers, staging, disks: disks.count(), ranks, id, outline, tensors: entries })
    }

    /// Whether this rank's writing has ended. Once that is so on every rank,
    /// [`finish`](Self::finish) is quick.
    pub fn is_written(&self) -> bool {
        self.writers.values().all(ShardWriter::is_done)
    }

    /// Waits for every rank's shard, and gives the folder its name. All ranks call it.
    pub fn finish(self) -> Result<()> {
        self.finish_with(&[])
    }

    /// Also puts small files, the same on every rank, beside the shards.
    pub(crate) fn finish_with(self, attachments: &[(&str, &[u8])]) -> Result<()> {
        let Self { writers, staging, disks, ranks, id, outline, tensors } = self;
        let written = writers.into_iter().map(|(owner, writer)| Ok((owner, writer.wait()?)));
        let mut written: BTreeMap<usize, Written> = ranks.agree(written.collect())?;
        let shards = ranks.gather(written.remove(&ranks.rank()))?;
        let unlike = if disks > 1 { unlike_copies(&written, &shards, &ranks)? } else { Vec::new() };
        let mut manifest = Manifest { id, files: Vec::new(), tensors, state: outline, disks };
        add_shards(&mut manifest, shards);
        if !unlike.is_empty() {
            deliver(&unlike, &manifest, [&staging.path; 2], &ranks)?;
        }
        let write_the_rest = || {
            if disks > 1 {
                staging.write(UNCONFIRMED_FILE, &[])?;
            }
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
        ranks.agree(staging.leads.then(|| staging.publish()).transpose())?;
        if staging.leads && disks > 1 {
            confirm(&staging.target);
        }
        Ok(())
    }
}

/// What replaces the `copies` on any rank whose checksums are not those of their `shards`. Replicas
/// may differ, as a buffer does that each rank updates for itself.
fn unlike_copies(
    copies: &BTreeMap<usize, Written>,
    shards: &[Option<Written>],
    ranks: &Ranks,
) -> Result<Vec<Delivery>> {
    let unlike = copies.iter().filter(|&(&owner, copy)| shards[owner].as_ref() != Some(copy));
    let all = ranks.gather(Vec::from_iter(unlike.map(|(&owner, _)| owner)))?;
    let of_rank = |(taker, owners): (usize, Vec<usize>)| {
        owners.into_iter().map(move |giver| Delivery {
            file: shards[..giver].iter().flatten().count(),
            giver,
            taker,
        })
    };
    Ok(all.into_iter().enumerate().flat_map(of_rank).collect())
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Tensor;
    use crate::accel::Cpu;
    use crate::checkpoint::open;
    use crate::checkpoint::shard::CHUNK_BYTES;
    use crate::comms::run_local;
    use crate::parallel::{DTensor, DeviceMesh, Placement};

    #[test]
    fn replicas_that_differ_give_the_same_file_on_both_disks() {
        let root = crate::test_files::folder();
        let path = |rank: usize| root.path().join(format!("disk{rank}/saved"));
        let read_back = run_local(2, |world| -> Result<Vec<f32>> {
            let mesh = DeviceMesh::new(Cpu::shared_by(2)?, world, [("dp", 2)])?;
            let (rank, device) = (mesh.rank(), mesh.device());
            // More than one chunk.
            let buffer = Tensor::full(device, rank as f32 + 1.0, &[(2 << 20) + 3])?;
            let state = State::map([("buffer", State::from(buffer))]);
            Saving::start_with_copies(path(rank), &state, &mesh)?.finish()?;
            let saved = open(path(rank), device)?;
            saved.get("buffer")?.as_stored()?.read()?.to_vec()
        });
        for values in read_back.unwrap() {
            assert!(values.unwrap() == vec![1.0; (2 << 20) + 3]);
        }
    }

    #[test]
    fn shards_of_unlike_counts_of_chunks_reach_the_next_disk() {
        let root = crate::test_files::folder();
        let path = |rank: usize| root.path().join(format!("disk{rank}/saved"));
        let saved = run_local(3, |world| -> Result<()> {
            let mesh = DeviceMesh::new(Cpu::shared_by(3)?, world, [("fsdp", 3)])?;
            // Two ranks get a row, which is more than a link holds, and the last gets none.
            let rows = Tensor::full(mesh.device(), 7.0, &[2, (2 << 20) + 1])?;
            let column = Tensor::full(mesh.device(), 5.0, &[3])?;
            let shard = |whole| DTensor::distribute(whole, &[(mesh.world(), Placement::Shard(0))]);
            let state =
                State::map([("rows", shard(&rows)?.into()), ("column", shard(&column)?.into())]);
            Saving::start_with_copies(path(mesh.rank()), &state, &mesh)?.finish()
        });
        saved.unwrap().into_iter().for_each(Result::unwrap);
        for owner in 0..3 {
            let name = format!("shard-{:05}.safetensors", owner + 1);
            let [own, copy] =
                [owner, (owner + 1) % 3].map(|disk| std::fs::read(path(disk).join(&name)).unwrap());
            assert!(own == copy && (own.len() > CHUNK_BYTES) == (owner < 2));
        }
    }
}
