//! Which ranks share a disk.

use std::fs;

use super::Ranks;
use super::manifest::MANIFEST_FILE;
use super::staging::Staging;
use crate::{Error, Result};

/// The ranks of each disk. The first of each list leads that disk.
pub(super) struct Disks(Vec<Vec<usize>>);

impl Disks {
    /// Ranks share a disk if they see the same `staging` folder. All of them have created it.
    pub fn find(staging: &Staging, ranks: &Ranks) -> Result<Self> {
        let leads = ranks.gather(staging.leads)?;
        let mut disks = Vec::from_iter((0..leads.len()).filter(|&at| leads[at]).map(|at| vec![at]));
        let leaders = match disks.len() {
            1 => vec![disks[0][0]; leads.len()],
            _ if disks.len() == leads.len() => Vec::new(),
            _ => leader_of_each(staging, ranks)?,
        };
        for (rank, &leader) in leaders.iter().enumerate().filter(|&(rank, _)| !leads[rank]) {
            let disk = disks.iter_mut().find(|disk| disk[0] == leader);
            let problem = || format!("rank {rank} sees other files in it than its disk's others");
            disk.ok_or_else(|| Error::io("use", &staging.path, problem()))?.push(rank);
        }
        Ok(Self(disks))
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn all(&self) -> impl Iterator<Item = &[usize]> {
        self.0.iter().map(Vec::as_slice)
    }

    /// The number of the disk of `rank`, and the rank's place among that disk's.
    pub fn place_of(&self, rank: usize) -> (usize, usize) {
        let place = |(disk, ranks): (usize, &Vec<usize>)| {
            Some((disk, ranks.iter().position(|&member| member == rank)?))
        };
        self.0.iter().enumerate().find_map(place).unwrap_or_default()
    }

    /// The ranks of each other disk than that of `rank`, from the next one on.
    pub fn after(&self, rank: usize) -> impl Iterator<Item = &[usize]> {
        let (own, _) = self.place_of(rank);
        (1..self.count()).map(move |distance| &self.0[(own + distance) % self.count()][..])
    }
}

/// Each leader signs the file by which it claimed its folder, and the others read that.
fn leader_of_each(staging: &Staging, ranks: &Ranks) -> Result<Vec<usize>> {
    let (claim, rank) = (staging.path.join(MANIFEST_FILE), ranks.rank());
    let signed = if staging.leads { fs::write(&claim, rank.to_string()) } else { Ok(()) };
    ranks.agree(signed.map_err(|cause| Error::io("write", &claim, cause)))?;
    let signature = fs::read_to_string(&claim).map_err(|cause| Error::io("read", &claim, cause));
    ranks.gather(ranks.agree(signature)?.parse().unwrap_or(rank))
}
