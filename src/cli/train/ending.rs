//! The end of a run: its export, its report, and its verdict.

use std::fs;

use super::announcement::SummaryLine;
use super::evaluations::evaluation_summary;
use super::export::Exporter;
use super::files::{REPLACED, REPORT_FILE};
use super::finished::FinishedRun;
use super::inputs::Inputs;
use super::rank::Rank;
use super::report::{Report, SampleOutput, sample_outputs};
use super::retry::Retry;
use super::run_folder::RunFolder;
use crate::cli::console::{note, say, show_text};
use crate::text_file::is_listed;
use crate::train::{Outcome, RunFingerprint, Trainer, remove_rolling_checkpoints};
use crate::{Error, Result};

/// What is still needed of a trainer that has ended.
pub(super) struct Training {
    step: u64,
    /// The sign of it, in words.
    divergence: Option<String>,
    has_infinite_weights: bool,
    last_sound_step: Option<u64>,
    best_step: Option<u64>,
    pub failed_save: Option<Error>,
}

impl Training {
    /// Drops the trainer, since the export needs the memory of the optimizer's state.
    pub fn of(trainer: Trainer) -> Self {
        Self {
            step: trainer.state().step,
            divergence: trainer.divergence(),
            has_infinite_weights: trainer.has_infinite_weights(),
            last_sound_step: trainer.last_sound_step(),
            best_step: trainer.best_checkpoint_step(),
            failed_save: trainer.failed_save().cloned(),
        }
    }
}

/// Every rank makes each call.
pub(super) struct Ending<'a> {
    pub rank: &'a Rank<'a>,
    pub inputs: &'a Inputs,
    pub folder: &'a RunFolder,
    pub summary: Vec<SummaryLine>,
}

impl Ending<'_> {
    pub fn conclude(
        mut self,
        outcome: Result<Outcome>,
        training: &Training,
        fingerprint: RunFingerprint,
        retry: Retry,
    ) -> Result<()> {
        let (step, steps) = (training.step, self.inputs.settings.config.steps);
        self.sum_up_evaluations(training.best_step, matches!(outcome, Ok(Outcome::Finished)));
        match (outcome, &training.divergence) {
            (Ok(Outcome::Finished), None) => {
                self.finish(&FinishedRun::new(steps, fingerprint), retry)
            }
            (Ok(Outcome::Finished), Some(sign)) => self.fail_as_diverged(sign, training, retry),
            (Err(Error::Diverged { first_step, last_step }), _) => {
                let sign = format!("no gradient was finite in steps {first_step} to {last_step}");
                self.fail_as_diverged(&sign, training, retry)
            }
            (Ok(Outcome::Stopped), sign) => {
                sign.iter().for_each(|sign| self.rank.note(format!("warning: {sign}")));
                self.write_report("stopped", step, 0)?;
                self.rank.say(format!(
                    "stopped after step {step} of {steps}; --resume continues the run in {}",
                    self.folder.path().display()
                ));
                Ok(())
            }
            (Err(error), _) => Err(error),
        }
    }

    /// Whether the run was killed after its export. The report is the last thing that it writes.
    pub fn was_cut_short(rank: &Rank, folder: &RunFolder) -> Result<bool> {
        let has = |name| is_listed(&folder.path().join(name));
        let lacks_report = rank.is_rank_0() && has(folder.result_name()) && !has(REPORT_FILE);
        Ok(rank.consensus.any([lacks_report])? == [true])
    }

    /// Does what follows the export. The trained weights are not loaded, so no sample is tried.
    pub fn complete_after_export(mut self) -> Result<()> {
        let result = FinishedRun::read(&self.folder.path().join(self.folder.result_name()));
        let steps =
            result.ok().flatten().map_or(self.inputs.settings.config.steps, |run| run.steps);
        self.sum_up_evaluations(None, true);
        self.remove_superseded()?;
        self.write_report("finished", steps, 0).map(drop)
    }

    fn finish(&self, finished: &FinishedRun, retry: Retry) -> Result<()> {
        let Self { rank, inputs, folder, .. } = *self;
        if folder.locked().holds_lock() {
            // That of an earlier stop would pass for this run's last.
            fs::remove_file(folder.path().join(REPORT_FILE)).ok();
        }
        Exporter { rank, inputs }.export(folder, Some(finished), retry)?;
        self.remove_superseded()?;
        let outputs =
            self.write_report("finished", finished.steps, inputs.settings.report_samples)?;
        if let Some(SampleOutput::Text { generated: Some(text), .. }) = outputs.first()
            && rank.is_rank_0()
            && rank.options.is_built_in_run()
        {
            show_text(&format!("\nA sample:\n{}{}\n", text.prompt, text.continuation)).ok();
            if let Some(limit) = &text.cut_by {
                say(format!("(cut short by {limit})"));
            }
        }
        Ok(())
    }

    /// Removes what the exported model takes the place of.
    fn remove_superseded(&self) -> Result<()> {
        let folder = self.folder;
        let removed =
            folder.locked().holds_lock().then(|| remove_rolling_checkpoints(folder.path()));
        self.rank.consensus.agree(removed.unwrap_or(Ok(())).and(folder.remove_replaced_run()))
    }

    fn fail_as_diverged(&self, sign: &str, training: &Training, retry: Retry) -> Result<()> {
        let Self { rank, inputs, folder, .. } = *self;
        // Skipped steps change nothing, so finite weights may still be worth having.
        if !training.has_infinite_weights {
            Exporter { rank, inputs }.export(folder, None, retry)?;
        }
        self.write_report("diverged", training.step, 0)?;
        let mut problem = format!("{sign}; lower --lr, or check the weights");
        let saved = rank.consensus.union(folder.checkpoints().steps())?;
        if let Some(step) = saved.iter().rfind(|&&step| Some(step) <= training.last_sound_step) {
            problem += &format!("; the checkpoint of step {step} is from before that");
        }
        let replaced = folder.path().join(REPLACED);
        if is_listed(&replaced) {
            problem += &format!("; the earlier run is kept in {}", replaced.display());
        }
        rank.consensus.agree(Err(Error::Device(problem)))
    }

    /// Prints the first, last and best evaluation, and adds them to the report's summary.
    fn sum_up_evaluations(&mut self, best_saved: Option<u64>, is_finished: bool) {
        if self.rank.is_rank_0() {
            for (label, text) in evaluation_summary(self.folder.path(), best_saved, is_finished) {
                say(format!("{label:8}{text}"));
                self.summary.push((label, text));
            }
        }
    }

    /// The model is tried on `tried` samples.
    fn write_report(&self, ending: &str, step: u64, tried: usize) -> Result<Vec<SampleOutput>> {
        let Self { rank, inputs, summary, .. } = self;
        let outputs = sample_outputs(inputs, &rank.mesh, tried)?;
        if rank.is_rank_0() {
            let report = Report { inputs, summary, outputs: &outputs, ending, step };
            match report.write(self.folder.path()) {
                Ok(path) => say(format!("saved a report in {}", path.display())),
                Err(error) => note(format!("warning: {error}")),
            }
        }
        Ok(outputs)
    }
}
