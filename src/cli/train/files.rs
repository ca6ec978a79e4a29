//! The names in a run's folder, and where `--overwrite` moves a model that the flags name.

use std::path::{Path, PathBuf};

use super::options::Options;
use crate::durable::parent_of;
use crate::text_file::is_listed;

pub(super) const MODEL: &str = "model";
pub(super) const ADAPTER: &str = "adapter";
/// Holds the run that `--overwrite` or a longer run replaces, until the new one has succeeded.
pub(super) const REPLACED: &str = "replaced";
pub(crate) const METRICS_FILE: &str = "metrics.jsonl";
pub(super) const REPORT_FILE: &str = "report.html";
/// The flags with which `--resume` continues the run.
pub(super) const FLAGS_FILE: &str = "flags.json";
/// The layout that timing chose, which `--resume` takes again.
pub(super) const LAYOUT_FILE: &str = "layout.json";
/// The folder of the runs that have no `--out`.
pub(super) const RUNS: &str = "runs";

/// Where `--model` is now, if it was the model of the run that `--overwrite` has set aside.
pub(super) fn moved_model(options: &Options) -> Option<String> {
    let aside = moved(options, Path::new(options.model.as_ref()?), MODEL)?;
    Some(aside.to_string_lossy().into_owned())
}

/// `--adapter`, or where it is now if `--overwrite` has set it aside.
pub(super) fn adapter_folder(options: &Options) -> Option<PathBuf> {
    let given = options.adapter.as_ref()?;
    moved(options, given, ADAPTER).or_else(|| Some(given.clone()))
}

fn moved(options: &Options, given: &Path, name: &str) -> Option<PathBuf> {
    let out = options.out.as_ref()?;
    let aside = out.join(REPLACED).join(name);
    // Stored flags name the folder by another path than `--out` may.
    let is_in_out = parent_of(given).canonicalize().ok()? == out.canonicalize().ok()?;
    (is_in_out && given.ends_with(name) && !is_listed(given) && aside.is_dir()).then_some(aside)
}
