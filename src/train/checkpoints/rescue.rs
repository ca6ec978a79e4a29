//! The checkpoint that a rank writes alone when its job has failed, if it holds the whole state.
//!
//! The state is that of a whole step whenever no update is under way, since such ranks
//! [agree before each update](StepRunner::agrees_before_update), and buffers are put back after a
//! step that fails.

use std::fs::{self, File, TryLockError};
use std::path::Path;
use std::time::{Duration, Instant};

use gradmesh_comms::notice;

use super::dir::CheckpointDir;
use super::lock::LOCK_FILE;
use crate::checkpoint::Saving;
use crate::launch::last_save::LastSaveClaim;
use crate::nn::{Buffer, Module};
use crate::text_file::is_listed;
use crate::train::health::local_rms;
use crate::train::parts::Trainer;
use crate::train::report::StepReport;
use crate::train::step::StepRunner;
use crate::{Error, Result, Tensor};

/// Locked by the survivors on a disk in turn, so that the first saves and the others need not.
const TURN_FILE: &str = ".rescue";
const LONGEST_WAIT_FOR_TURN: Duration = Duration::from_secs(600);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub(in crate::train) struct Rescue {
    buffers: Vec<Buffer>,
    /// The content of the folder's lock, which names the job that may write there.
    owner: Option<Vec<u8>>,
    /// The latest step that this process has completed.
    pub latest: Option<StepReport>,
    _claim: LastSaveClaim,
}

impl Rescue {
    /// `None` unless this rank holds all that training changes. Among unlike devices it does not:
    /// each rank's moments are exact only for its own piece.
    pub fn prepare<M: Module + ?Sized>(runner: &StepRunner<M>, folder: &Path) -> Option<Self> {
        let StepRunner { mesh, axes, model, .. } = runner;
        if mesh.size() == 1 || axes.replicas() < mesh.size() || mesh.world().has_unlike_devices() {
            return None;
        }
        let buffers = model.named_buffers().into_iter().map(|(_, buffer)| buffer).collect();
        Some(Self { buffers, owner: owner_of(folder), latest: None, _claim: LastSaveClaim::new() })
    }

    /// Copies nothing, since an assignment replaces a buffer's tensor.
    pub fn buffer_values(&self) -> Vec<Tensor> {
        self.buffers.iter().map(Buffer::stored).collect()
    }

    pub fn restore_buffers(&self, values: Vec<Tensor>) {
        self.buffers.iter().zip(values).for_each(|(buffer, value)| buffer.replace(value));
    }
}

impl<M: Module + ?Sized> Trainer<'_, M> {
    /// Saves the latest step with no collective, if `error` is the loss of a rank or of a link.
    pub(in crate::train) fn rescue(&mut self, mut rescue: Rescue, error: &Error) {
        let is_sound =
            is_loss_of_contact(error) && !self.runner.is_updating && !self.has_diverged();
        let Some(report) = rescue.latest.take().filter(|_| is_sound) else { return };
        if let Err(error) = self.save_alone(&report, rescue.owner.as_deref()) {
            notice::warning(&format!("step {} was not saved: {error}", report.step));
        }
    }

    /// Whether this rank could still [save the last step](Self::rescue_last_step) alone.
    pub(crate) fn can_rescue_last_step(&self) -> bool {
        self.checkpointer.as_ref().is_some_and(|saver| saver.rescue.is_some())
    }

    /// For an `error` that comes after `fit` has finished.
    pub(crate) fn rescue_last_step(&mut self, error: &Error) {
        if let Some(rescue) = self.checkpointer.as_mut().and_then(|saver| saver.rescue.take()) {
            self.rescue(rescue, error);
        }
    }

    fn save_alone(&mut self, report: &StepReport, owner: Option<&[u8]>) -> Result<()> {
        let Some(checkpointer) = &mut self.checkpointer else { return Ok(()) };
        checkpointer.abandon_save();
        let (folder, step) = (checkpointer.setup.folder.path().to_owned(), report.step);
        // A rank that was frozen may wake up long after its job has been started again.
        let check_owner = || match owner_of(&folder) {
            now if now.as_deref() == owner => Ok(()),
            _ => Err(Error::Io(format!("another job now writes {}", folder.display()))),
        };
        let _turn = await_turn(&folder)?;
        let dir = CheckpointDir::of_run(&folder);
        // No survivor is more than one step ahead of another.
        if [step, step + 1].into_iter().any(|saved| is_listed(&dir.path(saved))) {
            return Ok(());
        }
        check_owner()?;

        let new_best = self.new_best(report, false);
        let Some(checkpointer) = &mut self.checkpointer else { return Ok(()) };
        checkpointer.health.count_weights(step, local_rms(&self.runner.trainable)?);
        let mut notes = checkpointer.notes(&self.runner);
        notes.is_rolling = checkpointer.setup.rolling.is_some() && new_best.is_none();
        notes.metrics_line = serde_json::to_string(report).ok();
        let checkpoint = checkpointer.content(self.state, new_best, notes, &self.runner)?;
        let saving = Saving::start(dir.path(step), &checkpoint, self.runner.mesh.device())?;
        self.callbacks.call(|callback| callback.before_save());
        while !saving.is_written() {
            std::thread::sleep(POLL_INTERVAL);
        }
        check_owner()?;
        saving.finish_with(&checkpointer.setup.attached_files())?;
        let (rank, path) = (self.runner.mesh.rank(), dir.path(step));
        notice::note(&format!(
            "note: rank {rank} has saved the last whole step in {}",
            path.display()
        ));
        Ok(())
    }
}

/// The other failures of a collective put this rank's own device or program in doubt.
fn is_loss_of_contact(error: &Error) -> bool {
    use gradmesh_comms::Error::{Config, InvalidCall, Mismatch, Staging};
    matches!(
        error.without_source(),
        Error::Comms(cause) if !matches!(cause, Config(_) | InvalidCall(_) | Mismatch(_) | Staging(_))
    )
}

fn owner_of(folder: &Path) -> Option<Vec<u8>> {
    fs::read(folder.join(LOCK_FILE)).ok()
}

/// Ranks that need not save wait too, so that no machine restarts the job before the checkpoint is
/// there. With no lock to be had, each saves, and the first to finish wins.
fn await_turn(folder: &Path) -> Result<Option<File>> {
    let opened = File::options().create(true).append(true).open(folder.join(TURN_FILE));
    let (Ok(file), started) = (opened, Instant::now()) else { return Ok(None) };
    while let Err(TryLockError::WouldBlock) = file.try_lock() {
        if started.elapsed() > LONGEST_WAIT_FOR_TURN {
            let minutes = LONGEST_WAIT_FOR_TURN.as_secs() / 60;
            return Err(Error::Io(format!("another rank has been saving for {minutes} minutes")));
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(Some(file))
}
