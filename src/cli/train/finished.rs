//! `training.json`, which marks an exported model or adapter as that of a finished run.

use std::error::Error as _;
use std::io::{self, ErrorKind};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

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
}

impl FinishedRun {
    pub fn new(steps: u64, fingerprint: RunFingerprint) -> Self {
        Self { version: VERSION, steps, fingerprint }
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        let json = serde_json::json!(self);
        write_file(&folder.join(FINISHED_FILE), format!("{json:#}\n").as_bytes())
    }

    /// From the folder of a model or an adapter.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        const WHAT: &str = "record of a run";
        let path = folder.join(FINISHED_FILE);
        let adapter = folder.join(Lora::WEIGHTS_FILE);
        let has_weights = unless_harmed(WeightFiles::open(folder), folder)?.flatten().is_some()
            || unless_harmed(WeightFiles::open_file(&adapter), &adapter)?.is_some();
        let json = unless_harmed(read_json::<Value>(&path, WHAT, LIMIT_BYTES), &path)?;
        let Some(json) = json.filter(|_| has_weights) else { return Ok(None) };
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

/// A model that is missing or harmed can be made again from a checkpoint. One that the system cannot
/// read at `path` may well be whole.
fn unless_harmed<T>(read: Result<T>, path: &Path) -> Result<Option<T>> {
    let cause = read.as_ref().err().and_then(|error| error.source()?.downcast_ref::<io::Error>());
    let is_absent =
        |cause: &io::Error| matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory);
    match cause.filter(|cause| cause.raw_os_error().is_some() && !is_absent(cause)) {
        Some(cause) => Err(Error::io("read", path, cause)),
        None => Ok(read.ok()),
    }
}
