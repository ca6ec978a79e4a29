//! What rank 0 shows and records of each step. On the other ranks it does nothing.

use super::events::Events;
use super::metrics::{METRICS_FILE, Metrics};
use super::progress::Progress;
use super::run_folder::RunFolder;
use super::step::StepReport;
use crate::Result;

pub(super) struct Journal {
    kept: Option<(Metrics, Progress)>,
    /// Until a write fails.
    events: Option<Events>,
    /// Why the metrics are behind, if they are.
    pub outcome: Result<()>,
}

impl Journal {
    /// For a run of `steps`, of which `taken` were taken before. Its targets are `unit`.
    pub fn open(
        folder: Option<&RunFolder>,
        taken: u64,
        steps: u64,
        unit: &'static str,
    ) -> Result<Self> {
        let Some(folder) = folder else {
            return Ok(Self { kept: None, events: None, outcome: Ok(()) });
        };
        let (metrics, lines) = Metrics::continue_after(folder.path(), taken)?;
        let kept = Some((metrics, Progress::new(taken, steps, unit)));
        let mut journal = Self { kept, events: None, outcome: Ok(()) };
        journal.keep_events(Events::create(folder.path(), taken));
        if lines < taken {
            journal.warn(&format!("{METRICS_FILE} has only {lines} of the {taken} steps so far"));
        }
        Ok(journal)
    }

    fn keep_events(&mut self, events: Result<Events>) {
        let warn = |error: &_| self.warn(&format!("{error}; TensorBoard gets no more of this run"));
        self.events = events.inspect_err(warn).ok();
    }

    pub fn record(&mut self, report: &StepReport) {
        if let Some(mut events) = self.events.take() {
            self.keep_events(events.record(report).map(|()| events));
        }
        let Some((metrics, progress)) = &mut self.kept else { return };
        progress.show(report);
        if report.skipped {
            progress.warn(&format!("step {} was skipped: its gradient is not finite", report.step));
        }
        let was_up_to_date = std::mem::replace(&mut self.outcome, metrics.record(report)).is_ok();
        if let (true, Err(error)) = (was_up_to_date, &self.outcome) {
            progress
                .warn(&format!("{error}; training goes on, and the lines are held until it can"));
        }
    }

    pub fn sync(&self) {
        self.kept.iter().for_each(|(metrics, _)| metrics.sync());
    }

    pub fn say(&self, line: &str) {
        self.kept.iter().for_each(|(_, progress)| progress.say(line));
    }

    pub fn warn(&self, warning: &str) {
        self.kept.iter().for_each(|(_, progress)| progress.warn(warning));
    }

    pub fn sum_up(&mut self) {
        self.kept.iter_mut().for_each(|(_, progress)| progress.finish());
    }
}
