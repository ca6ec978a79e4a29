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
    /// A rise of the loss that has lasted, in words, and the latest step from before it.
    doubt: Option<(String, u64)>,
    has_infinite_weights: bool,
    last_sound_step: Option<u64>,
    best_step: Option<u64>,
    pub failed_save: Option<Error>,
}

impl Training {
    pub fn of(trainer: &Trainer) -> Self {
        Self {
            step: trainer.state().step,
            divergence: trainer.divergence(),
            doubt: trainer.doubt(),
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
    /// The `rescuer` saves the last step if a rank is lost during the export.
    pub fn conclude(
        mut self,
        outcome: Result<Outcome>,
        training: &Training,
        rescuer: Option<Trainer>,
        fingerprint: RunFingerprint,
        retry: Retry,
    ) -> Result<()> {
        let (step, steps) = (training.step, self.inputs.settings.config.steps);
        self.sum_up_evaluations(training.best_step, matches!(outcome, Ok(Outcome::Finished)));
        match (outcome, &training.divergence) {
            (Ok(Outcome::Finished), None) => {
                let (rise, step_before_rise) = training.doubt.clone().unzip();
                let finished = FinishedRun::new(steps, fingerprint, step_before_rise);
                self.finish(&finished, rescuer, retry)?;
                rise.map_or(Ok(()), |rise| self.warn_of_rise(&rise, step_before_rise))
            }
            (Ok(Outcome::Finished), Some(sign)) => self.fail_as_diverged(sign, training, retry),
            (Err(Error::Diverged { first_step, last_step }), _) => {
                let sign = format!("no gradient was finite in steps {first_step} to {last_step}");
                self.fail_as_diverged(&sign, training, retry)
            }
            (Ok(Outcome::Stopped), sign) => {
                if let Some(sign) = sign.as_ref().or(training.doubt.as_ref().map(|(rise, _)| rise))
                {
                    self.rank.note(format!("warning: {sign}"));
                }
                self.write_report("stopped", step, 0)?;
                let is_planned = self.inputs.settings.config.stop_after == Some(step);
                let state = if self.rank.is_elastic() && !is_planned {
                    format!("saved step {step} of {steps}; if the job does not go on by itself,")
                } else {
                    format!("stopped after step {step} of {steps};")
                };
                let path = self.folder.path().display();
                self.rank.say(format!("{state} --resume continues the run in {path}"));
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
        let result = result.ok().flatten();
        let steps = result.as_ref().map_or(self.inputs.settings.config.steps, |run| run.steps);
        self.sum_up_evaluations(None, true);
        // Only one disk may have the result.
        let known = Vec::from_iter(result.and_then(|run| run.step_before_rise));
        self.remove_superseded(self.rank.consensus.union(Ok(known))?.pop())?;
        self.write_report("finished", steps, 0).map(drop)
    }

    fn finish(&self, finished: &FinishedRun, rescuer: Option<Trainer>, retry: Retry) -> Result<()> {
        let Self { rank, inputs, folder, .. } = *self;
        if folder.locked().holds_lock() {
            // That of an earlier stop would pass for this run's last.
            fs::remove_file(folder.path().join(REPORT_FILE)).ok();
        }
        let exported = Exporter { rank, inputs }.export(folder, Some(finished), retry);
        if let (Err(error), Some(mut rescuer)) = (&exported, rescuer) {
            rescuer.rescue_last_step(error);
        }
        exported?;
        self.remove_superseded(finished.step_before_rise)?;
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

    /// Removes what the exported model takes the place of. After a rise of the loss, the earlier run
    /// and the last good checkpoint may be the better ones.
    fn remove_superseded(&self, step_before_rise: Option<u64>) -> Result<()> {
        let Self { rank, folder, .. } = *self;
        let last_good = self.newest_checkpoint_up_to(step_before_rise)?;
        // An elastic job goes on without the model, if the machine that has it is lost now.
        let is_needed = rank.is_elastic() && !is_listed(&folder.path().join(folder.result_name()));
        let removes = folder.locked().holds_lock() && !is_needed;
        let rolling = removes.then(|| remove_rolling_checkpoints(folder.path(), last_good));
        let replaced = step_before_rise.is_none().then(|| folder.remove_replaced_run());
        rank.consensus.agree([rolling, replaced].into_iter().flatten().collect())
    }

    /// On any disk.
    fn newest_checkpoint_up_to(&self, step: Option<u64>) -> Result<Option<u64>> {
        let Some(step) = step else { return Ok(None) };
        let saved = self.rank.consensus.union(self.folder.checkpoints().steps())?;
        Ok(saved.into_iter().rfind(|&saved| saved <= step))
    }

    fn warn_of_rise(&self, rise: &str, step_before_rise: Option<u64>) -> Result<()> {
        let way_back = self.newest_checkpoint_up_to(step_before_rise)?.map(|step| {
            format!(
                "; to go back to step {step}, move `{}` and the later checkpoints out of {}, and \
                 --resume",
                self.folder.result_name(),
                self.folder.path().display()
            )
        });
        self.rank.note(format!(
            "warning: {rise}; unless the data explains that, --lr was too high{}{}",
            way_back.unwrap_or_default(),
            self.earlier_run_words()
        ));
        Ok(())
    }

    fn earlier_run_words(&self) -> String {
        let replaced = self.folder.path().join(REPLACED);
        let words = format!("; the earlier run is kept in {}", replaced.display());
        if is_listed(&replaced) { words } else { String::new() }
    }

    fn fail_as_diverged(&self, sign: &str, training: &Training, retry: Retry) -> Result<()> {
        let Self { rank, inputs, folder, .. } = *self;
        // Skipped steps change nothing, so finite weights may still be worth having.
        if !training.has_infinite_weights {
            Exporter { rank, inputs }.export(folder, None, retry)?;
        }
        self.write_report("diverged", training.step, 0)?;
        let advice = match self.newest_checkpoint_up_to(training.last_sound_step)? {
            Some(step) => format!(
                "the checkpoint of step {step} is from before that, so --resume with a lower --lr"
            ),
            None => "start again with --overwrite and a lower --lr".into(),
        };
        let problem = format!("{sign}; {advice}, or check the weights{}", self.earlier_run_words());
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
