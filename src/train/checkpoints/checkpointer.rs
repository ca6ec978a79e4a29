//! Writes each checkpoint while training goes on, and then removes the oldest.

use std::path::PathBuf;
use std::thread::{self, JoinHandle};

use super::best::BestCheckpoint;
use super::dir::{CheckpointDir, free_bytes};
use super::fingerprint::RunFingerprint;
use super::lock::LockedFolder;
use super::state::{SavedRun, TrainState};
use crate::checkpoint::Saving;
use crate::durable::remove_folder;
use crate::nn::Layer;
use crate::parallel::DeviceMesh;
use crate::train::callback::Callbacks;
use crate::train::consensus::Consensus;
use crate::train::optimizer::AnyOptimizer;
use crate::units::bytes;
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
}

#[derive(Clone, Copy, PartialEq)]
pub(in crate::train) enum SaveReason {
    /// The run goes on or finishes, so the final model's room on the disk comes first.
    Scheduled,
    Stop,
}

struct SaveUnderWay {
    step: u64,
    saving: Saving,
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
    /// Why the latest save failed, if it did.
    pub failure: Option<Error>,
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
    ) -> Self {
        Self {
            dir: CheckpointDir::of_run(setup.folder.path()),
            mesh: mesh.clone(),
            consensus: consensus.clone(),
            under_way: None,
            resumed_at: Some(steps_taken),
            latest_attempt: None,
            failure: None,
            removal: None,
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

    /// Starts a save, when none is under way.
    pub fn start(
        &mut self,
        state: TrainState,
        new_best: Option<BestCheckpoint>,
        model: &Layer,
        optimizer: &dyn AnyOptimizer,
        reason: SaveReason,
    ) -> Result<()> {
        self.latest_attempt = Some(state.step);
        let run = SavedRun {
            state,
            fingerprint: self.setup.fingerprint.clone(),
            best: new_best.or(self.best),
        };
        let checkpoint = run.to_checkpoint(model, optimizer);
        // The room of a checkpoint that is being removed may be needed.
        self.await_removal();
        let passed_over = self.resumed_at.filter(|_| self.setup.folder.holds_lock());
        let freed = passed_over.map_or(Ok(()), |step| self.dir.set_aside_after(step));
        let has_room = if reason == SaveReason::Stop { Ok(()) } else { self.check_room() };
        let saving = self.consensus.agree(freed.and(has_room).and(checkpoint)).and_then(|saved| {
            self.resumed_at = None;
            self.consensus.agree(Saving::start(self.dir.path(state.step), &saved, &self.mesh))
        });
        match saving {
            Ok(saving) => {
                self.under_way = Some(SaveUnderWay { step: state.step, saving, new_best })
            }
            Err(error) => self.note_failure(error)?,
        }
        Ok(())
    }

    /// Completes the save that is under way, if any.
    pub fn finish(&mut self, callbacks: &mut Callbacks) -> Result<()> {
        let Some(SaveUnderWay { step, saving, new_best }) = self.under_way.take() else {
            return Ok(());
        };
        callbacks.call(|callback| callback.before_save());
        let attachments = self.setup.attachments.iter();
        let attachments = Vec::from_iter(attachments.map(|(name, content)| (*name, &content[..])));
        if let Err(error) = self.consensus.agree(saving.finish_with(&attachments)) {
            return self.note_failure(error);
        }
        self.failure = None;
        let path = self.dir.path(step);
        tracing::info!("saved {}", path.display());
        callbacks.call(|callback| callback.on_save(step, &path));
        let beaten = new_best.and_then(|best| self.best.replace(best));
        if new_best.is_some() {
            callbacks.call(|callback| callback.on_best_checkpoint(step, &path));
        }
        if let Err(error) = self.remove_old(beaten) {
            self.consensus.warn(self.consensus.recover_from(error)?);
        }
        Ok(())
    }

    fn note_failure(&mut self, error: Error) -> Result<()> {
        let error = self.consensus.recover_from(error)?;
        self.consensus
            .warn(format!("a checkpoint was not saved, and the earlier ones are kept: {error}"));
        self.failure = Some(error);
        Ok(())
    }

    /// Removes the checkpoints that are neither the best nor among the newest, and a `beaten` best
    /// that was saved for nothing else.
    fn remove_old(&mut self, beaten: Option<BestCheckpoint>) -> Result<()> {
        let needless = beaten.filter(|beaten| beaten.is_extra).map(|beaten| beaten.step);
        if self.keep.is_none() && needless.is_none() {
            return Ok(());
        }
        // All disks keep the same steps, also where one has only a part of the history.
        let mut old = self.consensus.union(self.dir.steps())?;
        let extra = self.best.filter(|best| best.is_extra).map(|best| best.step);
        // Neither takes the place of a checkpoint that was asked for.
        old.retain(|&step| ![needless, extra].contains(&Some(step)));
        old.truncate(self.keep.map_or(0, |keep| old.len().saturating_sub(keep)));
        old.retain(|&step| self.best.is_none_or(|best| best.step != step));
        old.extend(needless);
        let retired =
            if self.setup.folder.holds_lock() { self.dir.retire(&old) } else { Ok(Vec::new()) };
        let retired: Vec<PathBuf> = self.consensus.agree(retired)?;
        // What stays behind is removed when the next run starts.
        let remove = move || retired.iter().for_each(|path| drop(remove_folder(path)));
        self.removal = thread::Builder::new().name("gradmesh-remove".into()).spawn(remove).ok();
        Ok(())
    }

    fn check_room(&self) -> Result<()> {
        let CheckpointSetup { folder, reserved_bytes, .. } = &self.setup;
        let needed = reserved_bytes + self.dir.bytes_of_newest();
        match free_bytes(folder.path()) {
            Some(free) if *reserved_bytes > 0 && free < needed => Err(Error::Io(format!(
                "the disk of {} has {} free, so it would leave no room for the model",
                folder.path().display(),
                bytes(free)
            ))),
            _ => Ok(()),
        }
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
