//! One rank's part in a run, from its inputs to its export.

use super::announcement::{SummaryLine, summary, warnings};
use super::evaluations::evaluation_summary;
use super::export::Exporter;
use super::finished::FinishedRun;
use super::inputs::Inputs;
use super::metrics_log::MetricsLog;
use super::plan::check_memory;
use super::progress::Progress;
use super::rank::Rank;
use super::report::{Report, SampleOutput, sample_outputs};
use super::resume::Resume;
use super::run_folder::RunFolder;
use super::signals::StopSignal;
use crate::cli::console::{note, say, show_text};
use crate::train::{CheckpointSetup, Outcome, RunFingerprint, Trainer};
use crate::{Error, Result};

/// A run that has its folder and its weights.
struct StartedRun<'a> {
    rank: &'a Rank<'a>,
    inputs: &'a Inputs,
    folder: RunFolder,
    fingerprint: RunFingerprint,
    summary: Vec<SummaryLine>,
}

pub(super) fn run(rank: &Rank, inputs: &Inputs) -> Result<()> {
    let Inputs { settings, data, model, .. } = inputs;
    let (consensus, exporter) = (&rank.consensus, Exporter { rank, inputs });
    let fingerprint = inputs.fingerprint();
    let attachments = consensus.agree(exporter.checkpoint_attachments())?;
    let mut trainer = settings.trainer(&rank.mesh, &rank.layout, model);
    trainer.set_consensus(consensus);
    trainer.parallelize()?;
    let Some(mut run) = StartedRun::start(rank, inputs, fingerprint, &mut trainer)? else {
        return Ok(());
    };

    let stop_signal = consensus.agree(StopSignal::listen(rank.is_local_rank_0()))?;
    let reserved_bytes = if rank.is_rank_0() { exporter.total_bytes() } else { 0 };
    consensus.agree(run.folder.prepare(reserved_bytes, rank.options.overwrite))?;
    consensus.agree(run.folder.mark_as_started_by(rank.launch_id()))?;
    consensus.agree(run.folder.store_flags(rank.options))?;
    consensus.agree(run.folder.store_layout(rank.layout_record.as_ref()))?;
    run.announce(trainer.state().step);

    let (folder, fingerprint) = (run.folder.locked(), run.fingerprint.clone());
    trainer.save_to(CheckpointSetup {
        folder,
        fingerprint,
        attachments,
        reserved_bytes,
        is_exported: true,
        loss_settings: settings.objective.loss_settings(),
    });
    let mut metrics_log = MetricsLog::new(&run.folder);
    let mut trainer = trainer.callback(stop_signal).callback(&mut metrics_log);
    if rank.is_rank_0() {
        trainer = trainer.callback(Progress::new(data.training.dataset()));
    }
    if let Some(evaluation) = &data.evaluation {
        trainer = trainer.validation(evaluation);
    }
    let outcome = trainer.fit(&data.training);
    let (step, failed_save) = (trainer.state().step, trainer.failed_save().cloned());
    let is_finished = matches!(outcome, Ok(Outcome::Finished));
    run.sum_up_evaluations(trainer.best_checkpoint_step(), is_finished);
    // The export needs the memory of the optimizer's state.
    drop(trainer);

    run.conclude(outcome, step)?;
    // These were warnings while the model was at stake.
    let failed_save = failed_save.map(|error| Error::Io(format!("the last save failed: {error}")));
    consensus.agree(metrics_log.failure.or(failed_save).map_or(Ok(()), Err))
}

impl<'a> StartedRun<'a> {
    /// Claims the folder, and gives the model its weights. `None` if there is nothing to do.
    fn start(
        rank: &'a Rank,
        inputs: &'a Inputs,
        fingerprint: RunFingerprint,
        trainer: &mut Trainer,
    ) -> Result<Option<Self>> {
        let settings = &inputs.settings;
        let mut forecast = None;
        if !settings.config.resume {
            // A run that cannot start leaves no folder behind.
            forecast = Some(check_memory(rank, inputs)?);
            trainer.materialize_weights()?;
        }
        let folder = RunFolder::claim(rank)?;
        let resume = Resume { rank, folder: &folder, settings, fingerprint: &fingerprint };
        if folder.is_resumed() && resume.is_finished()? {
            return Ok(None);
        }
        let forecast = forecast.map_or_else(|| check_memory(rank, inputs), Ok)?;
        if folder.is_resumed() && !resume.load(trainer)? {
            return Ok(None);
        }
        trainer.materialize_weights()?;
        let summary = summary(rank, inputs, &forecast)?;
        Ok(Some(Self { rank, inputs, folder, fingerprint, summary }))
    }

    fn announce(&self, steps_taken: u64) {
        if !self.rank.is_rank_0() {
            return;
        }
        for (label, text) in &self.summary {
            say(format!("{label:8}{text}"));
        }
        say(format!("out     {}", self.folder.path().display()));
        let flags = &self.rank.options.run_flags;
        if flags.are_restored {
            say(format!("flags   {flags}"));
        }
        if steps_taken > 0 {
            say(format!("resume  from {}", self.folder.checkpoints().path(steps_taken).display()));
        }
        warnings(self.rank, self.inputs, &self.folder, steps_taken).into_iter().for_each(note);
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

    /// Exports the model and writes the report, after the trainer has ended at `step`.
    fn conclude(&self, outcome: Result<Outcome>, step: u64) -> Result<()> {
        let Self { rank, inputs, folder, .. } = self;
        let (exporter, steps) = (Exporter { rank, inputs }, inputs.settings.config.steps);
        match outcome {
            Ok(Outcome::Finished) => {
                exporter
                    .export(folder, Some(&FinishedRun::new(steps, self.fingerprint.clone())))?;
                rank.consensus.agree(folder.remove_replaced_run())?;
                let outputs =
                    self.write_report("finished", step, inputs.settings.report_samples)?;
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
            Ok(Outcome::Stopped) => {
                self.write_report("stopped", step, 0)?;
                rank.say(format!(
                    "stopped after step {step} of {steps}; --resume continues the run in {}",
                    folder.path().display()
                ));
                Ok(())
            }
            // Skipped steps change nothing, so the weights are still worth exporting.
            Err(Error::Diverged { first_step, last_step }) => {
                exporter.export(folder, None)?;
                self.write_report("diverged", step, 0)?;
                rank.consensus.agree(Err(Error::Device(format!(
                    "no gradient was finite in steps {first_step} to {last_step}; lower --lr, or \
                     check the weights"
                ))))
            }
            Err(error) => Err(error),
        }
    }

    /// The model is tried on `tried` samples, so every rank calls it.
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
