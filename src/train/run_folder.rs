//! The folder that a run writes: its metrics, and its model.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::step::StepReport;
use crate::text_file::is_listed;
use crate::{Error, Result};

const METRICS: &str = "metrics.jsonl";
const MODEL: &str = "model";
const UNFINISHED_MODEL: &str = "model.partial";
const REPLACED_MODEL: &str = "model.replaced";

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
        let name = Path::new(model).file_name().map_or("run".into(), |name| name.to_string_lossy());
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

    /// With `overwrite`, an earlier model stays until the new one is complete.
    pub fn claim(path: &Path, overwrite: bool) -> Result<Self> {
        let refuse = |problem: &str| Err(Error::Input(format!("{} {problem}", path.display())));
        let failed = |cause| unusable(path, cause);
        const TAKEN: &str = "already holds a run; choose another --out, or pass --overwrite";
        if is_listed(&path.join(MODEL)) && !is_listed(&path.join(METRICS)) {
            return refuse("has a `model` that no run wrote; choose another --out");
        }
        fs::create_dir_all(path).map_err(failed)?;
        let mut options = File::options();
        let metrics = options.create(true).append(true).open(path.join(METRICS)).map_err(failed)?;
        // Some network file systems have no locks, which is no reason to refuse a run.
        if let Err(TryLockError::WouldBlock) = metrics.try_lock() {
            return refuse("is being written by another run; wait for it, or choose another --out");
        }
        let has_steps = metrics.metadata().map_err(failed)?.len() > 0;
        if !overwrite && (has_steps || is_listed(&path.join(MODEL))) {
            return refuse(TAKEN);
        }
        if has_steps {
            metrics.set_len(0).map_err(failed)?;
        }
        Ok(Self { path: path.into(), metrics })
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
        let [staged, model, replaced] =
            [UNFINISHED_MODEL, MODEL, REPLACED_MODEL].map(|name| self.path.join(name));
        let rename = |from: &Path, to: &Path| {
            fs::rename(from, to).map_err(|cause| Error::io("rename", from, cause))
        };
        if is_listed(&model) {
            remove_folder(&replaced)?;
            rename(&model, &replaced)?;
        }
        rename(&staged, &model)?;
        remove_folder(&replaced)
    }
}

fn remove_folder(path: &Path) -> Result<()> {
    match fs::remove_dir_all(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
            Err(Error::io("remove", path, cause))
        }
        _ => Ok(()),
    }
}
