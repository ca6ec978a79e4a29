//! Code that a trainer calls as a run goes on.

use std::path::Path;

use super::config::TrainConfig;
use super::report::{Evaluation, StepReport};
use crate::parallel::DeviceMesh;
use crate::{Error, Result};

/// What a callback is told before the first step.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RunStart<'a> {
    /// The trainer's mesh. Most callbacks act only if its rank is 0.
    pub mesh: &'a DeviceMesh,
    /// The trainer's settings.
    pub config: &'a TrainConfig,
    /// The steps that were taken before, which is 0 unless the run was resumed.
    pub steps_taken: u64,
    /// The metrics of the last of those, if their writer may have been lost before it wrote them.
    pub(super) last_line: Option<&'a str>,
}

/// Follows [`Trainer::fit`](super::Trainer::fit), on every rank. Each method does nothing by default.
///
/// After an error on any rank, all ranks stop within a step, and `fit` returns the error. At any
/// stop, a run with an [`output_dir`](TrainConfig::output_dir) saves a checkpoint.
#[expect(unused_variables, reason = "the names document the methods")]
pub trait Callback {
    /// Before the first step.
    fn on_start(&mut self, start: &RunStart) -> Result<()> {
        Ok(())
    }

    /// After an evaluation, and before that step's `should_stop` and `on_step`. The evaluation
    /// [before step 1](TrainConfig::eval_at_start) has `step` 0.
    fn on_evaluation(&mut self, step: u64, evaluation: &Evaluation) -> Result<()> {
        Ok(())
    }

    /// Asked after each step. If it is true on any rank, all ranks stop.
    fn should_stop(&mut self) -> bool {
        false
    }

    /// After each step.
    fn on_step(&mut self, report: &StepReport) -> Result<()> {
        Ok(())
    }

    /// Before a checkpoint is committed, so that logs can reach the disk first.
    fn before_save(&mut self) -> Result<()> {
        Ok(())
    }

    /// Once the checkpoint of `step` is complete. It is written in the background, so this may be
    /// some steps later.
    fn on_save(&mut self, step: u64, checkpoint: &Path) -> Result<()> {
        Ok(())
    }

    /// After `on_save`, if that checkpoint is the new [best](TrainConfig::keep_best_checkpoint).
    fn on_best_checkpoint(&mut self, step: u64, checkpoint: &Path) -> Result<()> {
        Ok(())
    }

    /// On rank 0, once the [profile](TrainConfig::profile) is written.
    fn on_profile(&mut self, file: &Path) -> Result<()> {
        Ok(())
    }

    /// After the last step and the last checkpoint, also of a run that has stopped or diverged.
    fn on_end(&mut self) -> Result<()> {
        Ok(())
    }
}

/// Lets the caller look at a callback after the run.
impl<C: Callback + ?Sized> Callback for &mut C {
    fn on_start(&mut self, start: &RunStart) -> Result<()> {
        C::on_start(self, start)
    }

    fn on_evaluation(&mut self, step: u64, evaluation: &Evaluation) -> Result<()> {
        C::on_evaluation(self, step, evaluation)
    }

    fn should_stop(&mut self) -> bool {
        C::should_stop(self)
    }

    fn on_step(&mut self, report: &StepReport) -> Result<()> {
        C::on_step(self, report)
    }

    fn before_save(&mut self) -> Result<()> {
        C::before_save(self)
    }

    fn on_save(&mut self, step: u64, checkpoint: &Path) -> Result<()> {
        C::on_save(self, step, checkpoint)
    }

    fn on_best_checkpoint(&mut self, step: u64, checkpoint: &Path) -> Result<()> {
        C::on_best_checkpoint(self, step, checkpoint)
    }

    fn on_profile(&mut self, file: &Path) -> Result<()> {
        C::on_profile(self, file)
    }

    fn on_end(&mut self) -> Result<()> {
        C::on_end(self)
    }
}

/// A trainer's callbacks. An error is held until all ranks can stop together.
#[derive(Default)]
pub(super) struct Callbacks<'a> {
    list: Vec<Box<dyn Callback + 'a>>,
    first_error: Option<Error>,
}

impl<'a> Callbacks<'a> {
    pub fn push(&mut self, callback: impl Callback + 'a) {
        self.list.push(Box::new(callback));
    }

    pub fn call(&mut self, method: impl Fn(&mut dyn Callback) -> Result<()>) {
        for callback in &mut self.list {
            if let Err(error) = method(&mut **callback) {
                self.first_error.get_or_insert(error);
            }
        }
    }

    /// Stops the run as a callback's `error` would.
    pub fn stop_with(&mut self, error: Error) {
        self.first_error.get_or_insert(error);
    }

    pub fn should_stop(&mut self) -> bool {
        self.first_error.is_some() || self.list.iter_mut().any(|callback| callback.should_stop())
    }

    pub fn take_error(&mut self) -> Result<()> {
        self.first_error.take().map_or(Ok(()), Err)
    }
}
