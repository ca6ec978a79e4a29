//! A run's folder of checkpoints, on one disk.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::checkpoint::fault::is_read_error;
use crate::checkpoint::staging::PARTIAL;
use crate::durable::{remove_folder, rename};
use crate::text_file::is_listed;
use crate::{Error, Result};

pub(crate) const CHECKPOINTS: &str = "checkpoints";

#[derive(Clone)]
pub(crate) struct CheckpointDir(PathBuf);

impl CheckpointDir {
    pub fn of_run(run: &Path) -> Self {
        Self(run.join(CHECKPOINTS))
    }

    pub fn at(folder: &Path) -> Self {
        Self(folder.into())
    }

    pub fn path(&self, step: u64) -> PathBuf {
        self.0.join(format!("step-{step}"))
    }

    fn names(&self) -> Result<Vec<String>> {
        let read = || -> std::io::Result<Vec<String>> {
            self.0
                .read_dir()?
                .map(|entry| Ok(entry?.file_name().to_string_lossy().into()))
                .collect()
        };
        match read() {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            names => names.map_err(|cause| Error::io("list", &self.0, &cause).with_source(cause)),
        }
    }

    /// The steps of the checkpoints that were completed, oldest first.
    pub fn steps(&self) -> Result<Vec<u64>> {
        let step_of = |name: &String| {
            let step: u64 = name.strip_prefix("step-")?.parse().ok()?;
            (*name == format!("step-{step}") && !self.path(step).is_file()).then_some(step)
        };
        let mut steps: Vec<u64> = self.names()?.iter().filter_map(step_of).collect();
        steps.sort_unstable();
        Ok(steps)
    }

    /// As [`steps`](Self::steps), for a path that may be anything.
    pub fn steps_if_a_folder(&self) -> Result<Vec<u64>> {
        match self.0.read_dir() {
            Err(cause) if !is_read_error(&cause) => Ok(Vec::new()),
            _ => self.steps(),
        }
    }

    /// What the newest checkpoint takes of this disk, or 0.
    pub(super) fn bytes_of_newest(&self) -> u64 {
        let newest =
            self.steps().unwrap_or_default().pop().and_then(|step| self.path(step).read_dir().ok());
        newest
            .into_iter()
            .flatten()
            .filter_map(|file| Some(file.ok()?.metadata().ok()?.len()))
            .sum()
    }

    /// Whether it holds something, and nothing that a run wrote.
    pub fn is_foreign(&self) -> Result<bool> {
        if self.0.is_file() {
            return Ok(true);
        }
        let names = self.names()?;
        Ok(!names.is_empty() && !names.iter().any(|name| name.starts_with("step-")))
    }

    /// Removes what saves and removals that were cut short have left.
    pub fn remove_partials(&self) -> Result<()> {
        let is_partial = |name: &&String| name.starts_with("step-") && name.contains(PARTIAL);
        self.names()?
            .iter()
            .filter(is_partial)
            .try_for_each(|name| remove_folder(&self.0.join(name)))
    }

    /// Frees the names of the steps after `step`, whose checkpoints a resume could not use.
    pub(super) fn set_aside_after(&self, step: u64) -> Result<()> {
        let mut later = self.steps()?.into_iter().filter(|&later| later > step);
        later.try_for_each(|later| self.set_aside(later, "damaged"))
    }

    /// Gives the checkpoint of `step`, if it is on this disk, a free name with that `ending`.
    pub(super) fn set_aside(&self, step: u64, ending: &str) -> Result<()> {
        let numbered = (2u64..).map(|number| format!("{ending}-{number}"));
        let endings = std::iter::once(ending.into()).chain(numbered);
        let aside = |ending: String| self.path(step).with_extension(ending);
        let free = endings.map(aside).find(|path| !is_listed(path));
        self.rename(step, &free.unwrap_or_default())
    }

    /// Takes the names from the checkpoints of `steps`, and gives the folders to remove. With its
    /// name gone first, one that is half removed cannot pass for a checkpoint.
    pub(super) fn retire(&self, steps: &[u64]) -> Result<Vec<PathBuf>> {
        let retire = |old: u64| {
            let retired = self.0.join(format!("step-{old}{PARTIAL}old"));
            self.rename(old, &retired).map(|()| retired)
        };
        self.steps()?.into_iter().filter(|step| steps.contains(step)).map(retire).collect()
    }

    fn rename(&self, step: u64, to: &Path) -> Result<()> {
        match rename(self.path(step), to) {
            // On a disk with no locks, several ranks take themselves for the holder of its lock.
            Err(cause) if cause.kind() != ErrorKind::NotFound => {
                Err(Error::io("rename", &self.path(step), &cause).with_source(cause))
            }
            _ => Ok(()),
        }
    }
}

/// The free space on the disk of `path`, or `None` on a file system that reports no size.
pub(crate) fn free_bytes(path: &Path) -> Option<u64> {
    let disk = fs4::statvfs(path).ok().filter(|disk| disk.total_space() > 0);
    disk.map(|disk| disk.available_space())
}
