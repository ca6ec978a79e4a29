//! Shows a run as it goes: a bar on a terminal, and plain lines anywhere else.

use std::io::IsTerminal;
use std::path::Path;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;

use super::data::AnyDataset;
use crate::Result;
use crate::cli::console::{progress_bar, say};
use crate::train::{Callback, Evaluation, RunStart, ShareAdvice, StepReport};
use crate::units::{bytes, duration, quantity};

/// The least time between two plain lines.
const LINE_INTERVAL: Duration = Duration::from_secs(1);
/// The weight of the newest step in the running time of a step.
const NEWEST_SHARE: f64 = 0.2;

pub(super) struct Progress {
    bar: Option<ProgressBar>,
    steps: u64,
    /// What the targets are called.
    unit: &'static str,
    started: Instant,
    last_line: Instant,
    step_seconds: Option<f64>,
    first_loss: Option<f32>,
    last: Option<StepReport>,
}

impl Progress {
    pub fn new(dataset: &AnyDataset) -> Self {
        let unit = match dataset.max_len() {
            None => "images",
            Some(_) if dataset.is_uniform() => "tokens",
            Some(_) => "targets",
        };
        Self {
            bar: None,
            steps: 0,
            unit,
            started: Instant::now(),
            last_line: Instant::now(),
            step_seconds: None,
            first_loss: None,
            last: None,
        }
    }

    fn status(&mut self, report: &StepReport) -> String {
        let earlier = self.step_seconds.unwrap_or(report.step_seconds);
        let seconds = earlier + NEWEST_SHARE * (report.step_seconds - earlier);
        self.step_seconds = Some(seconds);
        let left = Duration::try_from_secs_f64(seconds * (self.steps - report.step) as f64);
        format!(
            "loss {:.4}  {} {}/s  {}  {} left",
            report.loss,
            quantity(report.targets as f64 / seconds),
            self.unit,
            bytes(report.peak_bytes),
            duration(left.unwrap_or(Duration::MAX))
        )
    }
}

impl Callback for Progress {
    fn on_start(&mut self, start: &RunStart) -> Result<()> {
        self.steps = start.config.steps;
        let bar = progress_bar(self.steps, "{bar:20} {pos}/{len}  {wide_msg}");
        if std::io::stdout().is_terminal() && !bar.is_hidden() {
            self.bar = Some(bar.with_position(start.steps_taken));
        }
        Ok(())
    }

    fn on_step(&mut self, report: &StepReport) -> Result<()> {
        let (step, status) = (report.step, self.status(report));
        let is_first = self.first_loss.is_none();
        self.first_loss.get_or_insert(report.loss);
        self.last = Some(report.clone());
        if let Some(bar) = &self.bar {
            bar.set_message(status);
            bar.set_position(step);
        } else if is_first || step == self.steps || self.last_line.elapsed() >= LINE_INTERVAL {
            say(format!("step {step}/{}  {status}", self.steps));
            self.last_line = Instant::now();
        }
        if let Some(evaluation) = &report.evaluation {
            say(evaluation_line(step, evaluation));
        }
        if let Some(advice) = &report.share_advice {
            say(hint_line(advice));
        }
        Ok(())
    }

    fn on_save(&mut self, _: u64, checkpoint: &Path) -> Result<()> {
        say(format!("saved {}", checkpoint.display()));
        Ok(())
    }

    fn on_profile(&mut self, file: &Path) -> Result<()> {
        say(format!("saved {}, which ui.perfetto.dev opens", file.display()));
        Ok(())
    }

    fn on_end(&mut self) -> Result<()> {
        self.bar = None;
        let Some(last) = self.last.take() else { return Ok(()) };
        let held = last.held_bytes.map(|held| format!(", whose pool holds {}", bytes(held)));
        say(format!(
            "loss {:.4} -> {:.4} in {}, with at most {} on a rank{}",
            self.first_loss.unwrap_or(last.loss),
            last.loss,
            duration(self.started.elapsed()),
            bytes(last.peak_bytes),
            held.unwrap_or_default()
        ));
        Ok(())
    }
}

fn evaluation_line(step: u64, evaluation: &Evaluation) -> String {
    let accuracy = evaluation.metrics.get("accuracy");
    let accuracy = accuracy.map(|share| format!("  accuracy {:.2}%", 100.0 * share));
    format!("eval after step {step}  loss {:.4}{}", evaluation.loss, accuracy.unwrap_or_default())
}

fn hint_line(advice: &ShareAdvice) -> String {
    format!(
        "hint: data-parallel rank {} keeps the others waiting; `--shares {}` should cut a step's \
         computing from {:.0} ms to about {:.0} ms",
        advice.slowest_rank,
        Vec::from_iter(advice.shares.iter().map(usize::to_string)).join(","),
        1e3 * advice.seconds_now,
        1e3 * advice.seconds_then
    )
}
