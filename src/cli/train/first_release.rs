//! Resumes a run that the first release began, whose rules could make other samples of the same data.

use std::path::Path;

use super::data::RunData;
use super::files::{ADAPTER, MODEL};
use super::finished::FinishedRun;
use super::options::Options;
use super::rank::Rank;
use super::run_folder::last_default_path;
use super::source::ModelSource;
use crate::Result;
use crate::data::Dataset;
use crate::train::{CheckpointDir, RunFingerprint, SavedRun, keys};

/// The fingerprint's entry that every later run has.
pub(super) const DATA_RULES: (&str, &str) = ("the rules for data", "2");

pub(super) struct FirstReleaseRun {
    fingerprint: RunFingerprint,
}

impl FirstReleaseRun {
    /// The run to resume, if it is one. Every rank calls it, and gets the same.
    pub fn find(rank: &Rank) -> Result<Option<Self>> {
        let options = rank.options;
        let folder =
            options.resume.then(|| options.out.clone().or_else(|| last_default_path(options)));
        let local = folder.flatten().and_then(|folder| fingerprint_in(&folder));
        // A machine that has joined since has nothing on its disk.
        let all = rank.mesh.world().exchange(serde_json::json!(local).to_string().as_bytes())?;
        let found = all.iter().find_map(|json| serde_json::from_slice::<RunFingerprint>(json).ok());
        let is_first_release = |run: &RunFingerprint| !run.fixed.contains_key(DATA_RULES.0);
        Ok(found.filter(is_first_release).map(|fingerprint| Self { fingerprint }))
    }

    /// Its default followed from the files that it chose.
    pub fn seq_len(&self) -> Option<usize> {
        self.fingerprint.fixed.get("--seq-len")?.parse().ok()
    }

    /// The data by today's rules if those give the run's samples, and else by its own. If neither
    /// does, the data has changed, and the resume says so.
    pub fn open_data(
        &self,
        options: &Options,
        source: &ModelSource,
        seq_len: Option<usize>,
    ) -> Result<RunData> {
        let is_the_runs = |data: &RunData| {
            self.fingerprint.fixed.get(keys::DATA) == Some(&data.training.dataset().fingerprint())
        };
        let today = RunData::open(options, source, seq_len);
        let Some(seq_len) = seq_len.filter(|_| !today.as_ref().is_ok_and(is_the_runs)) else {
            return today;
        };
        RunData::open_as_first_release(options, source, seq_len)
            .ok()
            .filter(is_the_runs)
            .map_or(today, Ok)
    }
}

/// Of the newest checkpoint whose manifest is whole, or else of the finished run.
fn fingerprint_in(run: &Path) -> Option<RunFingerprint> {
    let checkpoints = CheckpointDir::of_run(run);
    let of_step =
        |step: u64| Some(SavedRun::from_manifest(&checkpoints.path(step)).ok()?.fingerprint);
    let of_result = |name: &str| Some(FinishedRun::read(&run.join(name)).ok()??.fingerprint);
    let steps = checkpoints.steps().unwrap_or_default();
    steps
        .into_iter()
        .rev()
        .find_map(of_step)
        .or_else(|| [MODEL, ADAPTER].into_iter().find_map(of_result))
}
