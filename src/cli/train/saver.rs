//! A run's checkpoints: each is written while training goes on, and then the oldest are removed.

use std::path::PathBuf;
use std::thread::{self, JoinHandle};

use super::consensus::Consensus;
use super::run_folder::RunFolder;
use crate::checkpoint::{Saving, State};
use crate::console::bytes;
use crate::durable::remove_folder;
use crate::parallel::DeviceMesh;
use crate::{Error, Result};

/// Every rank makes each call, and an error is every rank's.
pub(super) struct Saver<'a> {
    mesh: &'a DeviceMesh,
    consensus: &'a Consensus<'a>,
    folder: &'a RunFolder,
    attachments: Vec<(&'static str, Vec<u8>)>,
    keep: Option<usize>,
    /// The room that the final model will need on this disk.
    reserved_bytes: u64,
    under_way: Option<(u64, Saving)>,
    /// The step that the run started from, until its first save. No later checkpoint was usable.
    resumed_at: Option<u64>,
    removal: Option<JoinHandle<()>>,
}

impl<'a> Saver<'a> {
    pub fn new(
        (mesh, consensus): (&'a DeviceMesh, &'a Consensus<'a>),
        (folder, attachments): (&'a RunFolder, Vec<(&'static str, Vec<u8>)>),
        keep: Option<usize>,
        resumed_at: u64,
    ) -> Self {
        let (resumed_at, under_way, removal) = (Some(resumed_at), None, None);
        Self {
            mesh,
            consensus,
            folder,
            attachments,
            keep,
            reserved_bytes: 0,
            under_way,
            resumed_at,
            removal,
        }
    }

    pub fn leaving_room_for(mut self, bytes: u64) -> Self {
        self.reserved_bytes = bytes;
        self
    }

    pub fn is_under_way(&self) -> bool {
        self.under_way.is_some()
    }

    /// Whether this rank's disk is still at work.
    pub fn is_writing(&self) -> bool {
        self.under_way.as_ref().is_some_and(|(_, saving)| !saving.is_written())
    }

    /// None may be under way. Unless the run `stops` here, the final model's room comes first.
    pub fn start(&mut self, step: u64, state: Result<State>, stops: bool) -> Result<()> {
        let series = self.folder.checkpoints();
        // The room of a checkpoint that is being removed may be needed.
        self.await_removal();
        let passed_over = self.resumed_at.filter(|_| self.folder.is_keeper());
        let freed = passed_over.map_or(Ok(()), |step| series.set_aside_after(step));
        let has_room = if stops { Ok(()) } else { self.check_room() };
        let state = self.consensus.agree(freed.and(has_room).and(state))?;
        self.resumed_at = None;
        let saving = self.consensus.agree(Saving::start(series.path(step), &state, self.mesh))?;
        self.under_way = Some((step, saving));
        Ok(())
    }

    /// Completes the one under way, and gives its folder.
    pub fn finish(&mut self) -> Result<Option<PathBuf>> {
        let Some((step, saving)) = self.under_way.take() else { return Ok(None) };
        let attachments =
            Vec::from_iter(self.attachments.iter().map(|(name, own)| (*name, &own[..])));
        self.consensus.agree(saving.finish_with(&attachments))?;
        Ok(Some(self.folder.checkpoints().path(step)))
    }

    /// Only after a [`finish`](Self::finish) that succeeded.
    pub fn remove_old(&mut self) -> Result<()> {
        let (Some(keep), series) = (self.keep, self.folder.checkpoints()) else { return Ok(()) };
        // All disks keep the same steps, also where one has only a part of the history.
        let oldest_kept = self.consensus.union(series.steps())?.into_iter().nth_back(keep - 1);
        let retired =
            oldest_kept.filter(|_| self.folder.is_keeper()).map(|step| series.retire_before(step));
        let retired = self.consensus.agree(retired.transpose())?.unwrap_or_default();
        // What stays behind is removed when the next run starts.
        let remove = move || retired.iter().for_each(|path| drop(remove_folder(path)));
        self.removal = thread::Builder::new().name("gradmesh-remove".into()).spawn(remove).ok();
        Ok(())
    }

    fn check_room(&self) -> Result<()> {
        let needed = self.reserved_bytes + self.folder.checkpoints().bytes_of_newest();
        match self.folder.free_bytes() {
            Some(free) if self.reserved_bytes > 0 && free < needed => Err(Error::Io(format!(
                "the disk of {} has {} free, so it would leave no room for the model",
                self.folder.path().display(),
                bytes(free)
            ))),
            _ => Ok(()),
        }
    }

    fn await_removal(&mut self) {
        self.removal.take().map(JoinHandle::join);
    }
}

impl Drop for Saver<'_> {
    fn drop(&mut self) {
        self.await_removal();
    }
}
