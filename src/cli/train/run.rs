//! One rank's part in a run, from its inputs to its export.

use super::announcement::{SummaryLine, summary, warnings};
use super::ending::{Ending, Training};
use super::export::Exporter;
use super::inputs::Inputs;
use super::metrics_log::MetricsLog;
use super::plan::check_memory;
use super::progress::Progress;
use super::rank::Rank;
use super::resume::Resume;
use super::retry::Retry;
use super::run_folder::RunFolder;
use super::signals::StopSignal;
use crate::cli::console::{note, say};
use crate::train::{Callback, CheckpointSetup, Outcome, RunFingerprint, Trainer};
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
    let Some(run) = StartedRun::start(rank, inputs, fingerprint, &mut trainer)? else {
        return Ok(());
    };

    let is_elastic = rank.is_elastic();
    let stop_signal = consensus.agree(StopSignal::listen(rank.is_local_rank_0(), is_elastic))?;
    let reserved_bytes = if rank.is_rank_0() { exporter.total_bytes() } else { 0 };
    consensus.agree(run.folder.prepare(reserved_bytes, rank.options.overwrite))?;
    consensus.agree(run.folder.mark_as_started_by(rank.launch_id()))?;
    consensus.agree(run.folder.store_flags(rank.options))?;
    consensus.agree(run.folder.store_layout(rank.layout_record.as_ref()))?;
    run.announce(trainer.state().step);

    let (folder, fingerprint) = (run.folder.locked(), run.fingerprint.clone());
    let rolling = settings.rolling_intervals(is_elastic);
    trainer.save_to(CheckpointSetup {
        folder,
        fingerprint,
        attachments,
        reserved_bytes,
        is_exported: true,
        loss_settings: settings.objective.loss_settings(),
        vocabulary_size: inputs.source.config.vocabulary().map(|vocabulary| vocabulary.size),
        rolling,
        stops_routinely: is_elastic && rolling.is_some(),
        rescues: true,
    });
    let mut metrics_log = MetricsLog::new(&run.folder);
    let mut trainer = trainer.callback(stop_signal.clone()).callback(&mut metrics_log);
    if rank.is_rank_0() {
        trainer = trainer.callback(Progress::new(data.training.dataset()));
    }
    if let Some(evaluation) = &data.evaluation {
        trainer = trainer.validation(evaluation);
    }
    let retry = Retry { rank, signal: &stop_signal };
    let outcome =
        trainer.fit(&data.training).or_else(|error| retry_stop(error, &mut trainer, retry));
    let training = Training::of(&trainer);
    // An export that gathers shards needs the memory of the optimizer's state.
    let rescuer = Some(trainer).filter(Trainer::can_rescue_last_step);
    let ending = Ending { rank, inputs, folder: &run.folder, summary: run.summary };
    ending.conclude(outcome, &training, rescuer, run.fingerprint, retry)?;
    // The disk may have room by now for the lines that were held.
    metrics_log.on_end()?;
    // These were warnings while the model was at stake.
    let failed_save =
        training.failed_save.map(|error| Error::Io(format!("the last save failed: {error}")));
    consensus.agree(metrics_log.failure.or(failed_save).map_or(Ok(()), Err))
}

/// Fails with `error`, unless that is the failed save of a stop by signal, and another try succeeds.
fn retry_stop(error: Error, trainer: &mut Trainer, retry: Retry) -> Result<Outcome> {
    let consensus = &retry.rank.consensus;
    let Some(cause) = trainer.unsaved_stop().cloned() else { return Err(error) };
    let error = consensus.recover_from(error)?;
    if consensus.any([retry.signal.has_come()])? == [false] {
        return consensus.agree(Err(error));
    }
    let name = format!("step-{}", trainer.state().step);
    let unsaved = retry.save_spare(&name, cause, |path| trainer.save_copy(path))?;
    retry.until_saved(unsaved, || trainer.save_again()).map(|()| Outcome::Stopped)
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
            if Ending::was_cut_short(rank, &folder)? {
                let summary = summary(rank, inputs, &check_memory(rank, inputs)?)?;
                Ending { rank, inputs, folder: &folder, summary }.complete_after_export()?;
            }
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
}
