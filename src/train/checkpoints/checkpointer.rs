//! Writes each checkpoint while training goes on, and then removes the oldest.

use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::best::BestCheckpoint;
use super::dir::CheckpointDir;
use super::fingerprint::RunFingerprint;
use super::lock::LockedFolder;
use super::notes::{SaveNotes, rolling_steps};
use super::rescue::Rescue;
use super::rolling::{RollingIntervals, RollingTimer};
use super::room::{bytes_on_each_disk, check_room};
use super::rotation::Rotation;
use super::state::{SavedRun, TrainState};
use crate::checkpoint::{Saving, State};
use crate::durable::remove_folder;
use crate::nn::{Module, Param};
use crate::parallel::DeviceMesh;
use crate::train::callback::Callbacks;
use crate::train::consensus::Consensus;
use crate::train::health::{Health, rms_over_ranks};
use crate::train::step::StepRunner;
use crate::{Error, Result};

/// Where a run's checkpoints go, and what they hold besides the trainer's state.
pub(crate) struct CheckpointSetup {
    pub folder: LockedFolder,
    pub fingerprint: RunFingerprint,
    /// Small files by name, such as the model's config.
    pub attachments: Vec<(&'static str, Vec<u8>)>,
    /// The room that the final model will need on this rank's disk.
    pub reserved_bytes: u64,
    /// Whether the caller exports the final model, so that a failed last save must not end the run.
    pub is_exported: bool,
    /// The objective's settings in words, if they decide the evaluation loss.
    pub loss_settings: String,
    /// It tells the loss of an untrained model.
    pub vocabulary_size: Option<usize>,
    /// Present if the run keeps a rolling checkpoint.
    pub rolling: Option<RollingIntervals>,
    /// Whether stops are routine, as when machines join, so that their checkpoints are rolling too.
    pub stops_routinely: bool,
    /// Whether a rank that holds the whole state saves it when another is lost.
    pub rescues: bool,
}

impl CheckpointSetup {
    pub(super) fn attached_files(&self) -> Vec<(&str, &[u8])> {
        self.attachments.iter().map(|(name, content)| (*name, &content[..])).collect()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(in crate::train) enum SaveReason {
    /// The run goes on or finishes, so the final model's room on the disk comes first.
    Scheduled,
    /// Likewise, but nobody has asked for it.
    Rolling,
    Stop,
}

struct SaveUnderWay {
    step: u64,
    saving: Saving,
    reason: SaveReason,
    is_of_last_step: bool,
    /// Present if it will be the best checkpoint.
    new_best: Option<BestCheckpoint>,
}

/// Every rank makes each call. A failed save is a warning, since stopping would lose the steps since
/// the last checkpoint, and the next save may succeed.
pub(in crate::train) struct Checkpointer {
    pub setup: CheckpointSetup,
    dir: CheckpointDir,
    mesh: DeviceMesh,
    consensus: Consensus,
    keep: Option<usize>,
    under_way: Option<SaveUnderWay>,
    /// The best of the checkpoints that are complete.
    pub best: Option<BestCheckpoint>,
    /// The step that the run started from, until its first save. No later checkpoint was usable.
    resumed_at: Option<u64>,
    /// The step of the latest save that was started.
    pub latest_attempt: Option<u64>,
    /// Why the latest save that was asked for failed, unless a later one has succeeded.
    pub failure: Option<Error>,
    pub health: Health,
    /// Kept after the last step, since a rank may yet be lost during the export.
    pub rescue: Option<Rescue>,
    rolling_timer: Option<RollingTimer>,
    removal: Option<JoinHandle<()>>,
}

impl Checkpointer {
    /// For a run that starts after step `steps_taken`.
    pub fn new(
        setup: CheckpointSetup,
        mesh: &DeviceMesh,
        consensus: &Consensus,
        keep: Option<usize>,
        steps_taken: u64,
        best: Option<BestCheckpoint>,
        health: Health,
    ) -> Self {
        Self {
            dir: CheckpointDir::of_run(setup.folder.path()),
            mesh: mesh.clone(),
            consensus: consensus.clone(),
            under_way: None,
            resumed_at: Some(steps_taken),
            latest_attempt: None,
            failure: None,
            rolling_timer: setup.rolling.map(RollingTimer::start),
            removal: None,
            rescue: None,
            health,
            setup,
            keep,
            best,
        }
    }

    pub fn is_under_way(&self) -> bool {
        self.under_way.is_some()
    }

    /// Whether this rank's disk is still at work.
    pub fn is_writing(&self) -> bool {
        self.under_way.as_ref().is_some_and(|save| !save.saving.is_written())
    }

    /// The evaluation loss of the best checkpoint, counting one that is being written.
    pub fn loss_to_beat(&self) -> f32 {
        let newest = self.under_way.as_ref().and_then(|save| save.new_best);
        newest.or(self.best).map_or(f32::INFINITY, |best| best.loss)
    }

    /// By this rank's clock.
    pub fn is_rolling_due(&self) -> bool {
        !self.is_under_way() && self.rolling_timer.as_ref().is_some_and(RollingTimer::is_due)
    }

    /// Whether the last step is saved too, for the machines that go on if the model's is lost.
    pub fn saves_last_step(&self) -> bool {
        self.setup.stops_routinely
    }

    /// Training has stood still so long for the latest save.
    pub fn count_pause(&mut self, pause: Duration) {
        self.rolling_timer.iter_mut().for_each(|timer| timer.count_pause(pause));
    }

    pub fn measure_weights(&mut self, step: u64, trainable: &[Param]) -> Result<()> {
        rms_over_ranks(trainable, &self.consensus).map(|rms| self.health.count_weights(step, rms))
    }

    /// Starts a save, when none is under way.
    pub fn start<M: Module + ?Sized>(
        &mut self,
        state: TrainState,
        new_best: Option<BestCheckpoint>,
        runner: &StepRunner<M>,
        reason: SaveReason,
    ) -> Result<()> {
        self.latest_attempt = Some(state.step);
        self.rolling_timer.iter_mut().for_each(RollingTimer::restart);
        match self.begin(state, new_best, runner, reason) {
            Ok(save) => self.under_way = Some(save),
            Err(error) => self.note_failure(error, reason)?,
        }
        Ok(())
    }

    fn begin<M: Module + ?Sized>(
        &mut self,
        state: TrainState,
        new_best: Option<BestCheckpoint>,
        runner: &StepRunner<M>,
        reason: SaveReason,
    ) -> Result<SaveUnderWay> {
        self.measure_weights(state.step, &runner.trainable)?;
        let is_routine_stop = reason == SaveReason::Stop
            && self.setup.stops_routinely
            && new_best.is_none()
            && !runner.config.saves_after(state.step);
        let is_rolling = reason == SaveReason::Rolling || is_routine_stop;
        let notes = SaveNotes { is_rolling, ..self.notes(runner) };
        let checkpoint = self.content(state, new_best, notes, runner);
        // The room of a checkpoint that is being removed may be needed.
        self.await_removal();
        let passed_over = self.resumed_at.filter(|_| self.setup.folder.holds_lock());
        let freed = passed_over.map_or(Ok(()), |step| self.dir.set_aside_after(step));
        let has_room = if reason != SaveReason::Stop && self.setup.is_exported {
            let expected =
                bytes_on_each_disk(checkpoint.as_ref().ok(), &self.setup, &self.consensus)?;
            check_room(&self.setup, expected.max(self.dir.bytes_of_newest()))
        } else {
            Ok(())
        };
        let checkpoint = self.consensus.agree(freed.and(has_room).and(checkpoint))?;
        self.resumed_at = None;
        let saving = Saving::start_with_copies(self.dir.path(state.step), &checkpoint, &self.mesh);
        Ok(SaveUnderWay {
            step: state.step,
            saving: self.consensus.agree(saving)?,
            reason,
            is_of_last_step: state.step >= runner.config.steps,
            new_best,
        })
    }

    pub(super) fn notes<M: ?Sized>(&self, runner: &StepRunner<M>) -> SaveNotes {
        let learning_rate = runner.optimizer.base_rate();
        SaveNotes { health: self.health, learning_rate, ..SaveNotes::default() }
    }

    /// The tree to save, once the weights have been measured.
    pub(super) fn content<M: Module + ?Sized>(
        &self,
        state: TrainState,
        new_best: Option<BestCheckpoint>,
        notes: SaveNotes,
        runner: &StepRunner<M>,
    ) -> Result<State> {
        if self.health.has_infinite_weights() {
            return Err(Error::Io(format!("the weights are not finite after step {}", state.step)));
        }
        let fingerprint = self.setup.fingerprint.clone();
        let run = SavedRun { state, fingerprint, best: new_best.or(self.best) };
        Ok(notes.add_to(run.to_checkpoint(&runner.model.erased(), &*runner.optimizer)?))
    }

    /// Completes the save that is under way, if any.
    pub fn finish(&mut self, callbacks: &mut Callbacks) -> Result<()> {
        let Some(save) = self.under_way.take() else { return Ok(()) };
        let reason = save.reason;
        self.complete(save, callbacks).or_else(|error| self.note_failure(error, reason))
    }

    fn complete(&mut self, save: SaveUnderWay, callbacks: &mut Callbacks) -> Result<()> {
        let SaveUnderWay { step, saving, new_best, is_of_last_step, .. } = save;
        callbacks.call(|callback| callback.before_save());
        self.consensus.agree(saving.finish_with(&self.setup.attached_files()))?;
        self.failure = None;
        let path = self.dir.path(step);
        tracing::info!("saved {}", path.display());
        callbacks.call(|callback| callback.on_save(step, &path));
        let beaten = new_best.and_then(|best| self.best.replace(best));
        if new_best.is_some() {
            callbacks.call(|callback| callback.on_best_checkpoint(step, &path));
        }
        if let Err(error) = self.remove_old(beaten, is_of_last_step) {
            self.consensus.warn(self.consensus.recover_from(error)?);
        }
        Ok(())
    }

    /// Makes the whole save of a stop, after it has failed.
    pub fn save_again<M: Module + ?Sized>(
        &mut self,
        state: TrainState,
        runner: &StepRunner<M>,
        callbacks: &mut Callbacks,
    ) -> Result<()> {
        // Some disks may have given their parts the name.
        self.remove(&[state.step])?;
        let save = self.begin(state, None, runner, SaveReason::Stop)?;
        self.complete(save, callbacks)
    }

    pub fn save_copy<M: Module + ?Sized>(
        &self,
        state: TrainState,
        runner: &StepRunner<M>,
        path: &Path,
    ) -> Result<()> {
        let checkpoint =
            self.consensus.agree(self.content(state, None, self.notes(runner), runner))?;
        let saving =
            self.consensus.agree(Saving::start_with_copies(path, &checkpoint, &self.mesh))?;
        self.consensus.agree(saving.finish_with(&self.setup.attached_files()))
    }

    /// Removes what this rank has written of a save that the ranks can no longer complete.
    pub(super) fn abandon_save(&mut self) {
        self.under_way = None;
        self.await_removal();
    }

    fn note_failure(&mut self, error: Error, reason: SaveReason) -> Result<()> {
        let error = self.consensus.recover_from(error)?;
        self.consensus
            .warn(format!("a checkpoint was not saved, and the earlier ones are kept: {error}"));
        if reason != SaveReason::Rolling {
            self.failure = Some(error);
        }
        Ok(())
    }

    fn remove_old(&mut self, beaten: Option<BestCheckpoint>, is_finished: bool) -> Result<()> {
        let Self { keep, best, .. } = *self;
        if keep.is_none()
            && self.setup.rolling.is_none()
            && beaten.is_none_or(|best| !best.is_extra)
        {
            return Ok(());
        }
        let holds_lock = self.setup.folder.holds_lock();
        let rolling = if holds_lock { rolling_steps(&self.dir) } else { Ok(Vec::new()) };
        let (rolling, mut sound_steps) =
            (self.consensus.union(rolling)?, self.health.sound_steps());
        // A few high losses may yet turn out to be the start of a rise.
        sound_steps.extend(self.health.trend.step_before_high_losses().filter(|_| !is_finished));
        // All disks keep the same steps, also where one has only a part of the history.
        let steps = self.consensus.union(self.dir.steps())?;
        self.remove(&Rotation { keep, rolling, best, beaten, sound_steps }.outdated(&steps))
    }

    fn remove(&mut self, steps: &[u64]) -> Result<()> {
        let retired =
            if self.setup.folder.holds_lock() { self.dir.retire(steps) } else { Ok(Vec::new()) };
        let retired: Vec<PathBuf> = self.consensus.agree(retired)?;
        // What stays behind is removed when the next run starts.
        let remove = move || retired.iter().for_each(|path| drop(remove_folder(path)));
        self.removal = thread::Builder::new().name("gradmesh-remove".into()).spawn(remove).ok();
        Ok(())
    }

    fn await_removal(&mut self) {
        self.removal.take().map(JoinHandle::join);
    }
}

impl Drop for Checkpointer {
    fn drop(&mut self) {
        self.await_removal();
    }
}
