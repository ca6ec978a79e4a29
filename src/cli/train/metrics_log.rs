//! The record of each step, on each of a run's disks: `metrics.jsonl`, and an event file for
//! TensorBoard.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::backlog::Backlog;
use super::files::METRICS_FILE;
use super::run_folder::RunFolder;
use super::tensorboard::EventFile;
use crate::checkpoint::fault::is_read_error;
use crate::cli::console::note;
use crate::train::{Callback, MetricsFile, RunStart, StepReport};
use crate::{Error, Result};

/// Each step's number and line in the metrics of the run in `folder`, or a read error.
pub(super) fn try_read_rows(folder: &Path) -> impl Iterator<Item = Result<(u64, Value)>> + use<> {
    let path = folder.join(METRICS_FILE);
    let (file, unopened) = match File::open(&path) {
        Ok(file) => (Some(file), None),
        Err(cause) => (None, is_read_error(&cause).then_some(Err(cause))),
    };
    let lines = file.into_iter().flat_map(|file| BufReader::new(file).split(b'\n'));
    lines.chain(unopened).filter_map(move |line| match line {
        Ok(line) => {
            let row: Value = serde_json::from_slice(&line).ok()?;
            Some(Ok((row["step"].as_u64()?, row)))
        }
        Err(cause) => Some(Err(Error::io("read", &path, cause))),
    })
}

/// As [`try_read_rows`], for what only shows them: a read error is a warning, and ends the rows.
pub(super) fn read_rows(folder: &Path) -> impl Iterator<Item = (u64, Value)> {
    let warn = |error: &Error| note(format!("warning: {error}; its later steps are not shown"));
    try_read_rows(folder).map_while(move |row| row.inspect_err(warn).ok())
}

/// Every rank has one, and it does nothing but on the rank that keeps its disk's records.
pub(super) struct MetricsLog {
    folder: PathBuf,
    metrics: Option<MetricsFile>,
    /// Absent while the event files lack steps.
    events: Option<EventFile>,
    backlog: Backlog,
    is_rank_0: bool,
    /// Why rank 0's metrics are behind at the end. It is held back, so that the model is still
    /// exported.
    pub failure: Option<Error>,
}

impl MetricsLog {
    pub fn new(folder: &RunFolder) -> Self {
        let (path, history) = (folder.path().join(METRICS_FILE), folder.take_history());
        Self {
            folder: folder.path().into(),
            metrics: folder.keeps_records().then(|| MetricsFile::on_this_rank(path, history)),
            events: None,
            backlog: folder.backlog(),
            is_rank_0: false,
            failure: None,
        }
    }

    fn keep_events(&mut self, events: Result<EventFile>) {
        let warn = |error: &_| {
            note(format!("warning: {error}; TensorBoard gets no more until the disk takes a save"));
        };
        self.events = events.inspect_err(warn).ok();
    }

    /// Makes the events anew from the metrics, if they lack steps and those do not.
    fn catch_up_events(&mut self) {
        if self.events.is_none() && self.metrics.as_ref().is_some_and(|file| !file.is_behind()) {
            let rows = read_rows(&self.folder).map(|(_, row)| row);
            self.events = EventFile::recreate(&self.folder, rows).ok();
        }
    }
}

impl Callback for MetricsLog {
    fn on_start(&mut self, start: &RunStart) -> Result<()> {
        let Some(metrics) = &mut self.metrics else { return Ok(()) };
        metrics.on_start(start)?;
        self.is_rank_0 = start.mesh.rank() == 0;
        if start.steps_taken > 0 && !EventFile::is_any_in(&self.folder) {
            self.catch_up_events();
        } else {
            self.keep_events(EventFile::create(&self.folder, start.steps_taken));
        }
        Ok(())
    }

    fn on_step(&mut self, report: &StepReport) -> Result<()> {
        // The launch's mark goes first, or the lines could pass for another run's.
        self.backlog.catch_up();
        if let Some(mut events) = self.events.take() {
            self.keep_events(events.record(&serde_json::json!(report)).map(|()| events));
        }
        self.metrics.as_mut().map_or(Ok(()), |metrics| metrics.on_step(report))
    }

    fn before_save(&mut self) -> Result<()> {
        self.metrics.as_mut().map_or(Ok(()), MetricsFile::before_save)
    }

    fn on_save(&mut self, _: u64, _: &Path) -> Result<()> {
        self.catch_up_events();
        Ok(())
    }

    fn on_end(&mut self) -> Result<()> {
        self.backlog.catch_up();
        let failure = self.metrics.as_mut().and_then(|metrics| metrics.on_end().err());
        self.failure = failure.filter(|_| self.is_rank_0);
        self.catch_up_events();
        Ok(())
    }
}
