//! Shows a run as it goes: a bar on a terminal, and plain lines anywhere else.

use std::io::IsTerminal;
use std::path::Path;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;

use super::data::AnyDataset;
use super::evaluations::describe_metrics;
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
    /// What the inputs are called.
    unit: &'static str,
    started: Instant,
    last_line: Instant,
    step_seconds: Option<f64>,
    /// The running count of a step's inputs, which differs among batches of records.
    step_inputs: Option<f64>,
    first_loss: Option<f32>,
    last: Option<StepReport>,
}

impl Progress {
    pub fn new(dataset: &AnyDataset) -> Self {
        let unit = if dataset.max_len().is_some() { "tokens" } else { "images" };
        Self {
            bar: None,
            steps: 0,
            unit,
            started: Instant::now(),
            last_line: Instant::now(),
            step_seconds: None,
            step_inputs: None,
            first_loss: None,
            last: None,
        }
    }

    fn status(&mut self, report: &StepReport) -> String {
        let seconds = update_running_mean(&mut self.step_seconds, report.step_seconds);
        let inputs = update_running_mean(&mut self.step_inputs, inputs_read(report));
        let left = Duration::try_from_secs_f64(seconds * (self.steps - report.step) as f64);
        format!(
            "loss {:.4}{}  {} {}/s  {}  {} left",
            report.loss,
            describe_metrics(&report.metrics),
            quantity(inputs / seconds),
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

    fn on_evaluation(&mut self, step: u64, evaluation: &Evaluation) -> Result<()> {
        // The others follow their step's line.
        if step == 0 {
            say(evaluation_line("before step 1", evaluation));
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
            say(evaluation_line(&format!("after step {step}"), evaluation));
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

    fn on_best_checkpoint(&mut self, step: u64, _: &Path) -> Result<()> {
        say(format!("the checkpoint of step {step} is the best so far"));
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

fn update_running_mean(mean: &mut Option<f64>, newest: f64) -> f64 {
    let earlier = mean.unwrap_or(newest);
    *mean.insert(earlier + NEWEST_SHARE * (newest - earlier))
}

/// The tokens that the model read in a step, or else its images.
pub(super) fn inputs_read(report: &StepReport) -> f64 {
    report.input_tokens.unwrap_or(report.targets as u64) as f64
}

fn evaluation_line(when: &str, Evaluation { loss, metrics, .. }: &Evaluation) -> String {
    format!("eval {when}  loss {loss:.4}{}", describe_metrics(metrics))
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
