//! A checkpoint as a group of ranks finds it, each on a disk that may hold only a part.

use std::path::Path;

use super::Ranks;
use super::boxes::{Area, Run};
use super::elements::width;
use super::folder::{Folder, host_bytes};
use super::manifest::{BoxEntry, Manifest, damaged};
use crate::parallel::Axis;
use crate::{DType, Error, Result, Tensor};

const MOST_FILES_NAMED: usize = 8;

pub(super) struct Source {
    pub folder: Folder,
    pub ranks: Ranks,
    /// For each file, the ranks whose disks have it, in order.
    holders: Vec<Vec<usize>>,
}

/// The checkpoint's files on one rank's disk.
#[derive(serde::Serialize, serde::Deserialize)]
struct Holdings {
    /// A `1` for each file that is there at its full length.
    files: String,
    /// The files that are there with another length, and their flaws.
    flawed: Vec<(usize, String)>,
}

impl Source {
    pub fn open(path: &Path, ranks: Ranks) -> Result<Self> {
        let (folder, is_ours) = find_folder(path, &ranks)?;
        let count = folder.manifest.files.len();
        let mut local_holdings = Holdings { files: String::new(), flawed: Vec::new() };
        for index in (0..count).filter(|_| is_ours) {
            let flaw = folder.flaw_of(index);
            local_holdings.files.push(if flaw.is_none() { '1' } else { '0' });
            let is_there = || path.join(&folder.manifest.files[index].name).exists();
            local_holdings.flawed.extend(flaw.filter(|_| is_there()).map(|flaw| (index, flaw)));
        }
        let all = ranks.gather(local_holdings)?;
        let holders_of = |index: usize| {
            let holds = |rank: &usize| all[*rank].files.as_bytes().get(index) == Some(&b'1');
            (0..all.len()).filter(holds).collect()
        };
        let holders: Vec<Vec<usize>> = (0..count).map(holders_of).collect();

        let lost: Vec<usize> = (0..count).filter(|&index| holders[index].is_empty()).collect();
        let describe = |&index: &usize| {
            let seen =
                all.iter().flat_map(|holdings| &holdings.flawed).find(|(at, _)| *at == index);
            seen.map_or_else(|| folder.missing(index), |(_, flaw)| flaw.clone())
        };
        let mut flaws: Vec<String> = lost.iter().take(MOST_FILES_NAMED).map(describe).collect();
        if lost.len() > flaws.len() {
            flaws.push(format!("{} more files are lost", lost.len() - flaws.len()));
        }
        if !flaws.is_empty() {
            return Err(damaged(path, flaws.join("; ")));
        }
        Ok(Self { folder, ranks, holders })
    }

    /// The stored bytes of `area` of the tensor `name`. Every rank calls it, each with its own area.
    /// An error may be this rank's alone.
    pub fn read(&self, name: &str, area: &Area) -> Result<Vec<u8>> {
        let (tensor, rank) = (&self.folder.manifest.tensors[name], self.ranks.rank());
        let mut out = host_bytes(area.numel() * width(tensor.dtype));
        let (mut unshared, mut failure) = (Vec::new(), None);
        for stored in &tensor.boxes {
            if self.holders[stored.file].len() < self.ranks.size() {
                unshared.push(stored);
            }
            if let Ok(out) = &mut out
                && failure.is_none()
                && self.holds(rank, stored)
            {
                failure = self.folder.copy_box(name, stored, area, out).err();
            }
        }
        let mut out = failure.map_or(out, Err);
        let Some(world) = self.ranks.world.as_ref().filter(|_| !unshared.is_empty()) else {
            return out;
        };
        // All ranks go through all transfers in one order, so none can wait for a later one.
        for (taker, wanted) in self.ranks.gather(area.clone())?.iter().enumerate() {
            for stored in unshared.iter().filter(|stored| !self.holds(taker, stored)) {
                let Some(part) = stored.area.overlap(wanted) else { continue };
                let holders = &self.holders[stored.file];
                let giver = holders[taker % holders.len()];
                if rank == giver {
                    let given = self.give(world, (name, stored), &part, taker)?;
                    out = out.and_then(|out| given.map(|()| out));
                } else if rank == taker {
                    let width = width(tensor.dtype);
                    let bytes = self.take(world, part.numel() * width, giver)?;
                    for Run { from, to, len } in part.runs(&part, area) {
                        let Ok(out) = &mut out else { break };
                        out[to * width..][..len * width]
                            .copy_from_slice(&bytes[from * width..][..len * width]);
                    }
                }
            }
        }
        out
    }

    fn holds(&self, rank: usize, stored: &BoxEntry) -> bool {
        self.holders[stored.file].binary_search(&rank).is_ok()
    }

    /// The inner error is a failed read. The bytes are sent all the same, as the taker waits.
    fn give(
        &self,
        world: &Axis,
        (name, stored): (&str, &BoxEntry),
        part: &Area,
        taker: usize,
    ) -> Result<Result<()>> {
        let len = part.numel() * width(self.folder.manifest.tensors[name].dtype);
        let mut bytes = host_bytes(len.next_multiple_of(4))?;
        let read = self.folder.copy_box(name, stored, part, &mut bytes);
        let words = Tensor::from_bytes(&self.ranks.device, DType::U32, &bytes, &[bytes.len() / 4])?;
        world.send(&words, taker).map(|()| read)
    }

    fn take(&self, world: &Axis, len: usize, giver: usize) -> Result<Vec<u8>> {
        let words = Tensor::uninitialized(&self.ranks.device, DType::U32, &[len.div_ceil(4)])?;
        world.receive(&words, giver)?;
        let mut bytes = host_bytes(len.next_multiple_of(4))?;
        words.read_bytes(0, &mut bytes).map(|()| bytes)
    }
}

/// `path` with the manifest of the first rank that has one, and whether the files here are its.
fn find_folder(path: &Path, ranks: &Ranks) -> Result<(Folder, bool)> {
    let found = Folder::open(path);
    // An absent folder says nothing, but a newer format does.
    let is_refused = matches!(found, Err(Error::Input(_))) && path.is_dir();
    let identity = found.as_ref().ok().map(|folder| {
        let files =
            folder.manifest.files.iter().map(|file| format!("{} {}", file.name, file.bytes));
        (folder.manifest.id.clone(), crc32fast::hash(files.collect::<String>().as_bytes()))
    });
    let all = ranks.gather((identity.clone(), is_refused, path.is_dir()))?;
    let first = all.iter().position(|(identity, ..)| identity.is_some());
    let Some(first) = first.filter(|_| all.iter().all(|(_, is_refused, _)| !is_refused)) else {
        let most_telling = all.iter().map(|&(_, refused, there)| (refused, there)).max();
        let tells = most_telling == Some((is_refused, path.is_dir()));
        let error =
            ranks.agree(found.map(drop).or_else(|error| if tells { Err(error) } else { Ok(()) }));
        return Err(error.err().unwrap_or_else(|| damaged(path, "no rank has its manifest")));
    };
    let chosen = &all[first].0;
    if all.iter().all(|(identity, ..)| identity == chosen) {
        return Ok((found?, true));
    }
    let lent = found.as_ref().ok().filter(|_| ranks.rank() == first);
    let lent = lent.map(|folder| serde_json::to_string(&folder.manifest).unwrap_or_default());
    let json = ranks.gather(lent)?.swap_remove(first).unwrap_or_default();
    let manifest: Manifest = serde_json::from_str(&json).map_err(|cause| damaged(path, cause))?;
    // Files beside another save's manifest are that save's.
    Ok((Folder::new(path, manifest), identity.is_none() || identity == *chosen))
}
