//! The folder that a run writes: its metrics, and its model.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::step::StepReport;
use crate::text_file::is_listed;
use crate::{Error, Result, console};

const METRICS: &str = "metrics.jsonl";
const MODEL: &str = "model";
const UNFINISHED_MODEL: &str = "model.partial";
/// Holds the run that `--overwrite` replaces, until the new one has succeeded.
const REPLACED: &str = "replaced";

/// A folder that this process alone writes, for as long as it lives.
pub(super) struct RunFolder {
    path: PathBuf,
    metrics: File,
}

fn unusable(path: &Path, cause: io::Error) -> Error {
    Error::Input(format!("cannot write a run to {}: {cause}; choose another --out", path.display()))
}

impl RunFolder {
    /// A new folder under `runs`, named after the model.
    pub fn create(model: &str) -> Result<Self> {
        let runs = Path::new("runs");
        fs::create_dir_all(runs).map_err(|cause| unusable(runs, cause))?;
        // A run's own model is in a folder whose name says nothing.
        let named =
            Path::new(model).ancestors().filter_map(Path::file_name).find(|name| *name != MODEL);
        let name = named.map_or("run".into(), |name| name.to_string_lossy());
        let mut path = runs.join(&*name);
        for number in 2u64.. {
            match fs::create_dir(&path) {
                Ok(()) => break,
                Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {
                    path = runs.join(format!("{name}-{number}"));
                }
                Err(cause) => return Err(unusable(&path, cause)),
            }
        }
        Self::claim(&path, false)
    }

    pub fn claim(path: &Path, overwrite: bool) -> Result<Self> {
        let refuse = |problem: &str| Err(Error::Input(format!("{} {problem}", path.display())));
        let (failed, has_model) = (|cause| unusable(path, cause), is_listed(&path.join(MODEL)));
        if !is_listed(&path.join(METRICS)) && (has_model || is_listed(&path.join(REPLACED))) {
            return refuse("has a `model` or `replaced` that no run wrote; choose another --out");
        }
        fs::create_dir_all(path).map_err(failed)?;
        let mut options = File::options();
        let metrics = options.create(true).append(true).open(path.join(METRICS)).map_err(failed)?;
        // Some network file systems have no locks, which is no reason to refuse a run.
        if let Err(TryLockError::WouldBlock) = metrics.try_lock() {
            return refuse("is being written by another run; wait for it, or choose another --out");
        }
        let has_steps = metrics.metadata().map_err(failed)?.len() > 0;
        if !overwrite && (has_steps || has_model) {
            let held = if has_model { "a run" } else { "an unfinished run" };
            return refuse(&format!(
                "already holds {held}; choose another --out, or pass --overwrite"
            ));
        }
        Ok(Self { path: path.into(), metrics })
    }

    /// Refuses a disk that has no room for `bytes` more, and sets an earlier run aside.
    pub fn prepare(&self, bytes: u64) -> Result<()> {
        if let Some(free) = free_bytes(&self.path).filter(|&free| free < bytes) {
            let [needed, free] = [bytes, free].map(console::bytes);
            let problem = format!("the run needs {needed}, and its disk has {free} free");
            return Err(unusable(&self.path, io::Error::other(problem)));
        }
        let [metrics, model, aside] = [METRICS, MODEL, REPLACED].map(|name| self.path.join(name));
        let set_aside = || {
            fs::create_dir_all(&aside)?;
            fs::write(aside.join(METRICS), fs::read(&metrics)?)?;
            fs::rename(&model, aside.join(MODEL))
        };
        // If one is aside already, the model here is that of a run that failed to replace it.
        if is_listed(&aside.join(MODEL)) {
            remove_folder(&model)?;
        } else if is_listed(&model) {
            set_aside().map_err(|cause| unusable(&self.path, cause))?;
        }
        let options = File::options().write(true).truncate(true).open(&metrics);
        options.map(drop).map_err(|cause| unusable(&self.path, cause))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn model(&self) -> PathBuf {
        self.path.join(MODEL)
    }

    pub fn record(&mut self, report: &StepReport) -> Result<()> {
        let line = serde_json::to_string(report).map_err(io::Error::from);
        let written = line.and_then(|line| self.metrics.write_all((line + "\n").as_bytes()));
        written.map_err(|cause| Error::io("write", &self.path.join(METRICS), cause))
    }

    /// An empty folder for the model, which [`publish_model`](Self::publish_model) then renames.
    pub fn stage_model(&self) -> Result<PathBuf> {
        let staged = self.path.join(UNFINISHED_MODEL);
        remove_folder(&staged)?;
        fs::create_dir(&staged).map_err(|cause| Error::io("create", &staged, cause))?;
        Ok(staged)
    }

    pub fn publish_model(&self) -> Result<()> {
        let staged = self.path.join(UNFINISHED_MODEL);
        fs::rename(&staged, self.model()).map_err(|cause| Error::io("rename", &staged, cause))
    }

    pub fn remove_replaced_run(&self) -> Result<()> {
        remove_folder(&self.path.join(REPLACED))
    }
}

fn free_bytes(path: &Path) -> Option<u64> {
    // Some file systems report no size at all.
    fs4::statvfs(path).ok().filter(|disk| disk.total_space() > 0).map(|disk| disk.available_space())
}

fn remove_folder(path: &Path) -> Result<()> {
    match fs::remove_dir_all(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
            Err(Error::io("remove", path, cause))
        }
        _ => Ok(()),
    }
}
