//! Shows a run as it goes: a bar on a terminal, and plain lines anywhere else.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::evaluation::Evaluation;
use super::step::StepReport;
use crate::console::{bytes, duration, note, quantity, say};

/// The least time between two plain lines.
const LINE_INTERVAL: Duration = Duration::from_secs(1);
/// The weight of the newest step in the running time of a step.
const NEWEST_SHARE: f64 = 0.2;

pub(super) struct Progress {
    bar: Option<ProgressBar>,
    steps: u64,
    unit: &'static str,
    started: Instant,
    last_line: Instant,
    step_seconds: Option<f64>,
    first_loss: Option<f32>,
    last: Option<StepReport>,
}

impl Progress {
    pub fn new(taken: u64, steps: u64, unit: &'static str) -> Self {
        let style = ProgressStyle::with_template("{bar:20} {pos}/{len}  {wide_msg}");
        let bar =
            ProgressBar::new(steps).with_position(taken).with_finish(ProgressFinish::AndClear);
        let bar = style.ok().map(|style| bar.with_style(style));
        let bar = bar.filter(|bar| std::io::stdout().is_terminal() && !bar.is_hidden());
        let now = Instant::now();
        Self {
            bar,
            steps,
            unit,
            started: now,
            last_line: now,
            step_seconds: None,
            first_loss: None,
            last: None,
        }
    }

    pub fn show(&mut self, report: &StepReport) {
        let StepReport { step, loss, tokens, step_seconds, peak_bytes, .. } = *report;
        let earlier = self.step_seconds.unwrap_or(step_seconds);
        let seconds = *self.step_seconds.insert(earlier + NEWEST_SHARE * (step_seconds - earlier));
        let left = Duration::try_from_secs_f64(seconds * (self.steps - step) as f64);
        let status = format!(
            "loss {loss:.4}  {} {}/s  {}  {} left",
            quantity(tokens as f64 / seconds),
            self.unit,
            bytes(peak_bytes),
            duration(left.unwrap_or(Duration::MAX))
        );
        let is_first = self.first_loss.is_none();
        self.first_loss.get_or_insert(loss);
        self.last = Some(report.clone());
        if let Some(bar) = &self.bar {
            bar.set_message(status);
            bar.set_position(step);
        } else if is_first || step == self.steps || self.last_line.elapsed() >= LINE_INTERVAL {
            say(format!("step {step}/{}  {status}", self.steps));
            self.last_line = Instant::now();
        }
        if let Some(Evaluation { eval_loss, eval_accuracy }) = report.evaluation {
            let accuracy = eval_accuracy.map(|own| format!("  accuracy {:.2}%", 100.0 * own));
            self.say(&format!(
                "eval after step {step}  loss {eval_loss:.4}{}",
                accuracy.unwrap_or_default()
            ));
        }
    }

    pub fn say(&self, line: &str) {
        self.beside_the_bar(|| say(line));
    }

    pub fn warn(&self, warning: &str) {
        self.beside_the_bar(|| note(format!("warning: {warning}")));
    }

    fn beside_the_bar(&self, print: impl Fn()) {
        self.bar.as_ref().map_or_else(&print, |bar| bar.suspend(&print));
    }

    pub fn finish(&mut self) {
        self.bar = None;
        let Some(last) = self.last.take() else { return };
        let held = last.held_bytes.map(|held| format!(", whose pool holds {}", bytes(held)));
        say(format!(
            "loss {:.4} -> {:.4} in {}, with at most {} on a rank{}",
            self.first_loss.unwrap_or(last.loss),
            last.loss,
            duration(self.started.elapsed()),
            bytes(last.peak_bytes),
            held.unwrap_or_default()
        ));
    }
}
