//! One save of a checkpoint as a group of ranks finds it, each on a disk that may hold only a part.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::BTreeSet;

use gradmesh_comms::notice;

use super::Ranks;
use super::boxes::{Area, Run};
use super::elements::width;
use super::fault::Fault;
use super::folder::{Folder, host_bytes};
use super::manifest::BoxEntry;
use crate::Result;

/// What a rank's disk has under a checkpoint's name, next to the save that is being read.
#[derive(Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub(super) enum Presence {
    /// No manifest that can be read.
    Unknown,
    Same,
    Other {
        has_every_file: bool,
    },
}

/// A copy of a file that cannot be used.
#[derive(Clone)]
pub(super) struct BadCopy {
    pub file: usize,
    pub rank: usize,
    pub fault: Fault,
}

pub(crate) struct Source {
    pub(super) folder: Folder,
    pub(super) ranks: Ranks,
    /// For each rank.
    pub(super) presence: Vec<Presence>,
    /// For each file, the ranks whose disks have it at its full length, in order.
    pub(super) holders: Vec<Vec<usize>>,
    pub(super) bad_copies: RefCell<Vec<BadCopy>>,
    /// The files of which a bad copy has been reported.
    pub(super) reported: RefCell<BTreeSet<usize>>,
}

/// The files in which this rank's reads have failed.
type Faults = Vec<(usize, Fault)>;

impl Source {
    /// The stored bytes of `area` of the tensor `name`. Every rank calls it, each with its own area.
    /// An error may be this rank's alone.
    pub(super) fn read(&self, name: &str, area: &Area) -> Result<Vec<u8>> {
        // A copy that fails here may still be the only one that is whole in another tensor.
        let mut holders = Cow::from(&self.holders);
        loop {
            let mut faults = Faults::new();
            let out = self.read_from(&holders, name, area, &mut faults)?;
            let all = self.ranks.gather(faults)?;
            if all.iter().all(Vec::is_empty) {
                self.report_bad_copies();
                return out;
            }
            for (rank, faults) in all.into_iter().enumerate() {
                for (file, fault) in faults {
                    holders.to_mut()[file].retain(|&holder| holder != rank);
                    self.bad_copies.borrow_mut().push(BadCopy { file, rank, fault });
                }
            }
            if let Some(file) = holders.iter().position(Vec::is_empty) {
                self.reported.borrow_mut().insert(file);
                return Err(self.fault_of(file).into_error(&self.folder.path));
            }
        }
    }

    pub(super) fn lost_files(&self) -> impl Iterator<Item = usize> {
        (0..self.holders.len()).filter(|&file| self.holders[file].is_empty())
    }

    /// Why no rank has `file`. A read error comes first, since that copy may be whole.
    pub(super) fn fault_of(&self, file: usize) -> Fault {
        let bad_copies = self.bad_copies.borrow();
        let of_file = bad_copies.iter().filter(|bad| bad.file == file);
        let told = of_file.min_by_key(|bad| !matches!(bad.fault, Fault::Unreadable(_)));
        told.map_or_else(|| self.folder.missing(file), |bad| self.located(bad))
    }

    fn located(&self, BadCopy { rank, fault, .. }: &BadCopy) -> Fault {
        if self.ranks.size() > 1 { fault.on_rank(*rank) } else { fault.clone() }
    }

    fn report_bad_copies(&self) {
        let (bad_copies, mut reported) = (self.bad_copies.borrow(), self.reported.borrow_mut());
        for bad in
            bad_copies.iter().filter(|bad| self.ranks.rank() == 0 && reported.insert(bad.file))
        {
            let (path, fault) = (self.folder.path.display(), self.located(bad));
            notice::warning(&format!("in the checkpoint {path}, {fault}; another copy is read"));
        }
    }

    /// The inner error is this rank's alone. With any rank's `faults`, the bytes are not all right.
    fn read_from(
        &self,
        holders: &[Vec<usize>],
        name: &str,
        area: &Area,
        faults: &mut Faults,
    ) -> Result<Result<Vec<u8>>> {
        let (tensor, rank) = (&self.folder.manifest.tensors[name], self.ranks.rank());
        let width = width(tensor.dtype);
        let holds = |rank, stored: &BoxEntry| holders[stored.file].binary_search(&rank).is_ok();
        let mut copy = |stored: &BoxEntry, area: &Area, out: &mut [u8]| {
            let fault = self.folder.copy_box(name, stored, area, out).err();
            faults.extend(fault.map(|fault| (stored.file, fault)));
        };
        let mut out = host_bytes(area.numel() * width);
        for stored in tensor.boxes.iter().filter(|stored| holds(rank, stored)) {
            out.iter_mut().for_each(|out| copy(stored, area, out));
        }
        let is_unshared = |stored: &&BoxEntry| holders[stored.file].len() < self.ranks.size();
        let unshared = Vec::from_iter(tensor.boxes.iter().filter(is_unshared));
        if unshared.is_empty() {
            return Ok(out);
        }
        // All ranks go through all transfers in one order, so none can wait for a later one.
        for (taker, wanted) in self.ranks.gather(area.clone())?.iter().enumerate() {
            for stored in unshared.iter().filter(|stored| !holds(taker, stored)) {
                let Some(part) = stored.area.overlap(wanted) else { continue };
                let (givers, len) = (&holders[stored.file], part.numel() * width);
                let giver = givers[taker % givers.len()];
                if rank == giver {
                    let mut bytes = host_bytes(len)?;
                    // After a fault they are sent all the same, as the taker waits.
                    copy(stored, &part, &mut bytes);
                    self.ranks.send_bytes(&bytes, taker)?;
                } else if rank == taker {
                    let bytes = self.ranks.receive_bytes(len, giver)?;
                    for Run { from, to, len } in part.runs(&part, area) {
                        let Ok(out) = &mut out else { break };
                        out[to * width..][..len * width]
                            .copy_from_slice(&bytes[from * width..][..len * width]);
                    }
                }
            }
        }
        Ok(out)
    }
}
