//! A trainer's evaluations: on request, before the first step, and after a step.

use super::checkpoints::best::BestCheckpoint;
use super::checkpoints::checkpointer::SaveReason;
use super::parts::{Trainer, ValidationSet};
use super::report::{Evaluation, StepReport};
use crate::Result;
use crate::data::Dataset;
use crate::error::ensure;
use crate::nn::Module;

impl<M: Module + ?Sized> Trainer<'_, M> {
    /// The objective's means over all of `data`, in evaluation mode and with no gradient.
    pub fn evaluate<D: Dataset>(&mut self, data: &D) -> Result<Evaluation> {
        self.parallelize()?;
        let too_early = "the config says to resume, which only `fit` and `train_step` do";
        ensure!(!self.is_resume_pending(), "evaluate", "{too_early}; call one of them first");
        data.evaluate_with(&self.runner, &self.consensus)
    }

    /// The step of the [best checkpoint](super::TrainConfig::keep_best_checkpoint), if one is saved.
    pub fn best_checkpoint_step(&self) -> Option<u64> {
        Some(self.checkpointer.as_ref()?.best?.step)
    }

    /// `None` if the config does not ask for it, or the run is past its start.
    pub(super) fn evaluate_at_start(&mut self) -> Result<Option<Evaluation>> {
        let is_due = self.runner.config.eval_at_start && self.state.step == 0;
        let Some(data) = self.validation.filter(|_| is_due) else { return Ok(None) };
        let evaluation = data.evaluate_with(&self.runner, &self.consensus)?;
        self.callbacks.call(|callback| callback.on_evaluation(0, &evaluation));
        Ok(Some(evaluation))
    }

    /// Evaluates if that is due after `report`'s step. Returns whether it failed: the run then saves
    /// a checkpoint, and ends with the error.
    pub(super) fn evaluate_after(&mut self, report: &mut StepReport) -> Result<bool> {
        let (step, config) = (report.step, &self.runner.config);
        let Some(data) = self.validation.filter(|_| config.evaluates_after(step)) else {
            return Ok(false);
        };
        // A fault on one rank alone leaves no way to save afterwards. But a checkpoint records
        // whether it is the best, so one that may be must wait for the result.
        if step == config.steps && config.checkpoint_at_end && !config.keep_best_checkpoint {
            self.save_if_due(report, Some(SaveReason::Scheduled), true)?;
            self.finish_saving()?;
        }
        match data.evaluate_with(&self.runner, &self.consensus) {
            Ok(evaluation) => {
                self.callbacks.call(|callback| callback.on_evaluation(step, &evaluation));
                report.evaluation = Some(evaluation);
                Ok(false)
            }
            Err(error) => {
                let is_alone = self.runner.mesh.size() == 1;
                let error = if is_alone { error } else { self.consensus.recover_from(error)? };
                self.callbacks.stop_with(error);
                Ok(true)
            }
        }
    }

    /// The record for the checkpoint of `report`'s step, if that would be the best so far.
    pub(super) fn new_best(&self, report: &StepReport, is_extra: bool) -> Option<BestCheckpoint> {
        let loss = report.evaluation.as_ref()?.loss;
        let loss_to_beat = self.checkpointer.as_ref()?.loss_to_beat();
        let data_hash = self.validation_hash()?;
        let is_best = self.runner.config.keep_best_checkpoint && loss < loss_to_beat;
        is_best.then_some(BestCheckpoint { step: report.step, loss, data_hash, is_extra })
    }

    /// Losses on other data or of another objective cannot be compared, so a resumed run then looks for its best afresh.
    pub(super) fn forget_best_on_other_data(&mut self) {
        let (Some(data_hash), Some(checkpointer)) =
            (self.validation_hash(), &mut self.checkpointer)
        else {
            return;
        };
        if let Some(best) = checkpointer.best.take_if(|best| best.data_hash != data_hash) {
            self.consensus.warn(format!(
                "the evaluation's data or objective has changed, so step {} no longer counts as the best",
                best.step
            ));
        }
    }

    /// Evaluation losses can be compared while this stays the same.
    pub(super) fn validation_hash(&self) -> Option<u32> {
        let mut measured = self.validation?.data_fingerprint();
        if let Some(checkpointer) = &self.checkpointer {
            measured += &checkpointer.setup.loss_settings;
        }
        Some(crc32fast::hash(measured.as_bytes()))
    }
}
