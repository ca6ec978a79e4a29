//! What one rank of `gradmesh train` knows before it reads anything.

use std::path::PathBuf;

use gradmesh_comms::Job;

use super::auto::LayoutRecord;
use super::layout::Layout;
use super::options::Options;
use crate::accel::{CardSummary, HostUse};
use crate::cli::console::{note, say};
use crate::parallel::DeviceMesh;
use crate::train::Consensus;

pub(super) struct Rank<'a> {
    pub options: &'a Options,
    pub job: Option<&'a Job>,
    pub layout: Layout,
    /// Present if timing could have chosen another layout.
    pub layout_record: Option<LayoutRecord>,
    /// `--out`, or the default folder if that has been chosen already.
    pub out: Option<PathBuf>,
    pub mesh: DeviceMesh,
    pub consensus: Consensus,
    /// This rank's card, if it is on CUDA.
    pub card: Option<CardSummary>,
    pub host_use: HostUse,
}

impl Rank<'_> {
    pub fn is_rank_0(&self) -> bool {
        self.mesh.rank() == 0
    }

    /// Whether it is the first rank of its machine.
    pub fn is_local_rank_0(&self) -> bool {
        self.job.is_none_or(|job| job.local_rank == 0)
    }

    /// Whether machines may join and leave the job.
    pub fn is_elastic(&self) -> bool {
        self.job.is_some_and(|job| job.is_elastic)
    }

    /// It stays the same when our launcher restarts the job.
    pub fn launch_id(&self) -> Option<&str> {
        self.job?.launch_id.as_deref()
    }

    /// Rank 0 prints `line` on standard output.
    pub fn say(&self, line: impl AsRef<str>) {
        if self.is_rank_0() {
            say(line);
        }
    }

    /// Rank 0 prints `line` on standard error.
    pub fn note(&self, line: impl AsRef<str>) {
        if self.is_rank_0() {
            note(line);
        }
    }
}
