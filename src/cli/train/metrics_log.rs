//! Rank 0's record of each step: `metrics.jsonl`, and an event file for TensorBoard.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::files::METRICS_FILE;
use super::rank::Rank;
use super::run_folder::RunFolder;
use super::tensorboard::EventFile;
use crate::cli::console::note;
use crate::durable::replace_file;
use crate::train::{Callback, MetricsFile, RunStart, StepReport};
use crate::{Error, Result};

/// Each step's number and line in the metrics of the run in `folder`.
pub(super) fn read_rows(folder: &Path) -> impl Iterator<Item = (u64, Value)> {
    let file = File::open(folder.join(METRICS_FILE)).into_iter();
    let lines = file.flat_map(|file| BufReader::new(file).split(b'\n').map_while(|line| line.ok()));
    let rows = lines.filter_map(|line| serde_json::from_slice::<Value>(&line).ok());
    rows.filter_map(|row| Some((row["step"].as_u64()?, row)))
}

/// If rank 0's metrics in `folder` end before `step`, takes them from the disk that has the most,
/// since another machine may have written the run so far. Every rank calls it.
pub(super) fn bring_metrics_to_rank_0(rank: &Rank, folder: &Path, step: u64) -> Result<()> {
    let (world, path) = (rank.mesh.world(), folder.join(METRICS_FILE));
    let rows = rank.is_local_rank_0().then(|| read_rows(folder)).into_iter().flatten();
    let count = rows.filter(|(number, _)| *number <= step).count() as u64;
    // Big-endian counts compare as their bytes do.
    let counts = world.exchange(&count.to_be_bytes())?;
    let Some(holder) = (0..counts.len()).rev().max_by_key(|&at| &counts[at]).filter(|&at| at > 0)
    else {
        return Ok(());
    };
    let read = || std::fs::read(&path).map_err(|cause| Error::io("read", &path, cause));
    let local = rank.consensus.agree((world.rank() == holder).then(read).transpose())?;
    let content = world.exchange(&local.unwrap_or_default())?.swap_remove(holder);
    rank.consensus.agree(if rank.is_rank_0() { replace_file(&path, &content) } else { Ok(()) })
}

pub(super) struct MetricsLog {
    folder: PathBuf,
    metrics: MetricsFile,
    /// Present until a write fails.
    events: Option<EventFile>,
    /// Why the metrics are behind at the end. It is held back, so that the model is still exported.
    pub failure: Option<Error>,
}

impl MetricsLog {
    pub fn new(folder: &RunFolder) -> Self {
        let folder = folder.path();
        let metrics = MetricsFile::new(folder.join(METRICS_FILE));
        Self { folder: folder.into(), metrics, events: None, failure: None }
    }

    fn keep_events(&mut self, events: Result<EventFile>) {
        let warn =
            |error: &_| note(format!("warning: {error}; TensorBoard gets no more of this run"));
        self.events = events.inspect_err(warn).ok();
    }
}

impl Callback for MetricsLog {
    fn on_start(&mut self, start: &RunStart) -> Result<()> {
        self.metrics.on_start(start)?;
        if start.mesh.rank() == 0 {
            self.keep_events(EventFile::create(&self.folder, start.steps_taken));
        }
        Ok(())
    }

    fn on_step(&mut self, report: &StepReport) -> Result<()> {
        if let Some(mut events) = self.events.take() {
            self.keep_events(events.record(report).map(|()| events));
        }
        self.metrics.on_step(report)
    }

    fn before_save(&mut self) -> Result<()> {
        self.metrics.before_save()
    }

    fn on_end(&mut self) -> Result<()> {
        self.failure = self.metrics.on_end().err();
        Ok(())
    }
}
