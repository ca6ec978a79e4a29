//! `exported_step.json`, which gives an exported checkpoint the settings of its run.
//!
//! It is apart from `training.json`, which would tell `--resume` that the run is finished.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::durable::write_file;
use crate::text_file::read_json;
use crate::train::{RunFingerprint, SavedRun};

const FILE: &str = "exported_step.json";
const LIMIT_BYTES: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) struct ExportedStep {
    step: u64,
    #[serde(rename = "record")]
    pub fingerprint: RunFingerprint,
}

impl ExportedStep {
    pub fn of(run: SavedRun) -> Self {
        Self { step: run.state.step, fingerprint: run.fingerprint }
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        let json = serde_json::json!(self);
        write_file(&folder.join(FILE), format!("{json:#}\n").as_bytes())
    }

    /// From the folder of a model or an adapter.
    pub fn read(folder: &Path) -> Option<Self> {
        read_json(&folder.join(FILE), "record of a run", LIMIT_BYTES).ok()
    }
}
