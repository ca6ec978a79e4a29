//! Rank 0's record of each step: `metrics.jsonl`, and an event file for TensorBoard.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::files::METRICS_FILE;
use super::tensorboard::EventFile;
use crate::cli::console::note;
use crate::train::{Callback, MetricsFile, RunStart, StepReport};
use crate::{Error, Result};

/// Each step's number and line in the metrics of the run in `folder`.
pub(super) fn read_rows(folder: &Path) -> impl Iterator<Item = (u64, Value)> {
    let file = File::open(folder.join(METRICS_FILE)).into_iter();
    let lines = file.flat_map(|file| BufReader::new(file).split(b'\n').map_while(|line| line.ok()));
    let rows = lines.filter_map(|line| serde_json::from_slice::<Value>(&line).ok());
    rows.filter_map(|row| Some((row["step"].as_u64()?, row)))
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
    pub fn new(folder: &Path) -> Self {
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
        self.keep_events(EventFile::create(&self.folder, start.steps_taken));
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
