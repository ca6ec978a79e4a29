//! `training.json`, which marks an exported model or adapter as that of a finished run.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::checkpoint::fault::read_error_behind;
use crate::durable::write_file;
use crate::models::Lora;
use crate::models::hf::weights::WeightFiles;
use crate::safetensors_file::read_header;
use crate::text_file::{bad_file, open_regular, read_json};
use crate::train::RunFingerprint;
use crate::train::keys::UNSET;
use crate::{Error, Result};

/// In the exported model's folder, or the adapter's if there is none, if the run took all its steps.
pub(super) const FINISHED_FILE: &str = "training.json";
const VERSION: u64 = 1;
const LIMIT_BYTES: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
pub(super) struct FinishedRun {
    version: u64,
    pub steps: u64,
    #[serde(rename = "record")]
    pub fingerprint: RunFingerprint,
    /// Present if the loss rose after this step and stayed up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step_before_rise: Option<u64>,
}

impl FinishedRun {
    pub fn new(steps: u64, fingerprint: RunFingerprint, step_before_rise: Option<u64>) -> Self {
        Self { version: VERSION, steps, fingerprint, step_before_rise }
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        let json = serde_json::json!(self);
        write_file(&folder.join(FINISHED_FILE), format!("{json:#}\n").as_bytes())
    }

    /// From the folder of a model or an adapter.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        const WHAT: &str = "record of a run";
        let path = folder.join(FINISHED_FILE);
        let has_weights = matches!(WeightFiles::open(folder), Ok(Some(_)))
            || WeightFiles::open_file(&folder.join(Lora::WEIGHTS_FILE)).is_ok();
        let Some(json) = unless_harmed(&path, read_json::<Value>(&path, WHAT, LIMIT_BYTES))? else {
            return Ok(None);
        };
        if !has_weights {
            return check_weights_are_readable(folder).map(|()| None);
        }
        if let Some(version) = json["version"].as_u64().filter(|&version| version > VERSION) {
            let problem = format!("it has version {version}; use a newer gradmesh");
            return Err(bad_file(WHAT, &path, problem));
        }
        Ok(serde_json::from_value(json).ok())
    }

    /// The value of a flag that a resume must keep, if it was given.
    pub fn fixed_flag(&self, flag: &str) -> Option<&str> {
        self.fingerprint.fixed.get(flag).map(String::as_str).filter(|&value| value != UNSET)
    }
}

/// `None` if the file at `path` is missing or damaged, since a checkpoint can make it again. One that
/// the system cannot read may well be whole, and is an error.
fn unless_harmed<T>(path: &Path, read: Result<T>) -> Result<Option<T>> {
    match read.as_ref().err().and_then(read_error_behind) {
        Some(cause) => Err(Error::io("read", path, cause)),
        None => Ok(read.ok()),
    }
}

fn check_weights_are_readable(folder: &Path) -> Result<()> {
    let paths = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    for path in paths.filter(|path| path.extension().is_some_and(|end| end == "safetensors")) {
        let header = open_regular(&path)
            .and_then(|(file, length)| read_header(&file, length, "export it again"));
        unless_harmed(&path, header.map_err(|problem| problem.in_file("weight file", &path)))?;
    }
    Ok(())
}
