//! A trainer's saves: those that follow a step, and further tries after one has failed.

use std::path::Path;
use std::time::Instant;

use super::checkpoints::checkpointer::SaveReason;
use super::parts::Trainer;
use super::report::StepReport;
use crate::nn::Module;
use crate::{Error, Result};

impl<M: Module + ?Sized> Trainer<'_, M> {
    /// Saves for `reason`, or if this step is the best so far. Also completes an earlier save, once
    /// no rank `is_writing` it or if another is due.
    pub(super) fn save_if_due(
        &mut self,
        report: &mut StepReport,
        reason: Option<SaveReason>,
        is_writing: bool,
    ) -> Result<()> {
        let is_asked_for = reason.is_some_and(|reason| reason != SaveReason::Rolling);
        let new_best = self.new_best(report, !is_asked_for);
        let reason =
            reason.filter(|_| is_asked_for).or(new_best.map(|_| SaveReason::Scheduled)).or(reason);
        let reason = reason.filter(|_| !self.has_diverged());
        let Some(checkpointer) = &mut self.checkpointer else { return Ok(()) };
        let reason = reason.filter(|_| checkpointer.latest_attempt != Some(report.step));
        let is_written = checkpointer.is_under_way() && !is_writing;
        if reason.is_none() && !is_written {
            return Ok(());
        }
        let started = Instant::now();
        checkpointer.finish(&mut self.callbacks)?;
        if let Some(reason) = reason {
            checkpointer.start(self.state, new_best, &self.runner, reason)?;
        }
        checkpointer.count_pause(started.elapsed());
        report.checkpoint_seconds = Some(started.elapsed().as_secs_f64());
        Ok(())
    }

    pub(super) fn finish_saving(&mut self) -> Result<()> {
        self.checkpointer.as_mut().map_or(Ok(()), |saver| saver.finish(&mut self.callbacks))
    }

    /// Why the latest save that was asked for failed, if it did.
    pub(crate) fn failed_save(&self) -> Option<&Error> {
        self.checkpointer.as_ref()?.failure.as_ref()
    }

    /// Why the disk did not take the present step, if the run has stopped early with finite weights.
    pub(crate) fn unsaved_stop(&self) -> Option<&Error> {
        let is_stop = self.state.step < self.runner.config.steps
            && self.checkpointer.as_ref()?.latest_attempt == Some(self.state.step);
        self.failed_save()
            .filter(|_| is_stop && !self.has_diverged() && !self.has_infinite_weights())
    }

    /// Tries the save of the present step again. Every rank calls it, and gets the same.
    pub(crate) fn save_again(&mut self) -> Result<()> {
        let Some(checkpointer) = &mut self.checkpointer else { return Ok(()) };
        checkpointer.save_again(self.state, &self.runner, &mut self.callbacks)
    }

    /// Saves the present step at `path`, outside the run's folder. Every rank calls it.
    pub(crate) fn save_copy(&self, path: &Path) -> Result<()> {
        let Some(checkpointer) = &self.checkpointer else { return Ok(()) };
        checkpointer.save_copy(self.state, &self.runner, path)
    }

    /// The sign, in words, that the run has diverged.
    pub(crate) fn divergence(&self) -> Option<String> {
        self.checkpointer.as_ref()?.health.divergence(self.state.step)
    }

    pub(crate) fn has_infinite_weights(&self) -> bool {
        self.checkpointer.as_ref().is_some_and(|saver| saver.health.has_infinite_weights())
    }

    /// A rise of the loss that lasts, in words, and the latest step from before it.
    pub(crate) fn doubt(&self) -> Option<(String, u64)> {
        let trend = &self.checkpointer.as_ref()?.health.trend;
        trend.rise().zip(trend.step_before_rise())
    }

    /// The latest step whose weights are known to be sound, if later ones show signs of divergence.
    pub(crate) fn last_sound_step(&self) -> Option<u64> {
        self.checkpointer.as_ref()?.health.last_sound_step()
    }
}
