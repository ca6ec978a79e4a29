//! What a folder holds before a run takes it.

use std::path::Path;

use super::files::{ADAPTER, METRICS_FILE, MODEL, REPLACED};
use crate::checkpoint::manifest::MANIFEST_FILE;
use crate::text_file::is_listed;
use crate::train::{CHECKPOINTS, CheckpointDir, LOCK_FILE};
use crate::{Error, Result};

pub(super) fn has_metrics(folder: &Path) -> bool {
    folder.join(METRICS_FILE).metadata().is_ok_and(|file| file.len() > 0)
}

pub(super) fn holds_a_run(folder: &Path) -> bool {
    has_metrics(folder)
        || [MODEL, ADAPTER].iter().any(|name| is_listed(&folder.join(name)))
        || CheckpointDir::of_run(folder).steps().is_ok_and(|steps| !steps.is_empty())
}

pub(super) fn check_holds_no_foreign_files(path: &Path) -> Result<()> {
    let has = |name| is_listed(&path.join(name));
    let holds_checkpoints = CheckpointDir::at(path).steps().is_ok_and(|steps| !steps.is_empty());
    if has(MANIFEST_FILE) && has("shard-00001.safetensors") || holds_checkpoints {
        return Err(Error::Input(format!(
            "{} is within a run; give --out the run's own folder, which holds `checkpoints`",
            path.display()
        )));
    }
    let is_a_run = has(METRICS_FILE) || has(LOCK_FILE);
    let has_foreign = || -> Result<bool> {
        Ok([MODEL, ADAPTER, REPLACED].into_iter().any(has)
            || has(CHECKPOINTS) && CheckpointDir::of_run(path).is_foreign()?)
    };
    if !is_a_run && has_foreign()? {
        return Err(Error::Input(format!(
            "{} has a `model`, `adapter`, `checkpoints` or `replaced` that no run wrote; choose another --out",
            path.display()
        )));
    }
    Ok(())
}
