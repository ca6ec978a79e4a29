//! `training.json`, which marks an exported model or adapter as that of a finished run.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::checkpoint::fault::is_read_error;
use crate::durable::write_file;
use crate::models::Lora;
use crate::models::hf::weights::WeightFiles;
use crate::text_file::{bad_file, read_json};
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
        // A model that has been harmed can be made again from a checkpoint.
        let json = read_json::<Value>(&path, WHAT, LIMIT_BYTES).ok().filter(|_| has_weights);
        let Some(json) = json else { return check_is_readable(folder).map(|()| None) };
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

/// A finished model that the system cannot read may well be whole, and must not be made again.
fn check_is_readable(folder: &Path) -> Result<()> {
    let paths = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let is_needed = |path: &Path| {
        path.ends_with(FINISHED_FILE)
            || path.extension().is_some_and(|ending| ending == "safetensors")
    };
    for path in paths.filter(|path| is_needed(path) && path.is_file()) {
        let read = File::open(&path).and_then(|mut file| file.read(&mut [0]));
        if let Some(cause) = read.err().filter(is_read_error) {
            return Err(Error::io("read", &path, cause));
        }
    }
    Ok(())
}
