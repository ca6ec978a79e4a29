//! The loop over a run's steps.

use std::time::Instant;

use super::batches::{DataLoader, MicroBatches, prefetched};
use super::callback::RunStart;
use super::checkpoints::checkpointer::{Checkpointer, SaveReason};
use super::checkpoints::state::TrainState;
use super::parts::Trainer;
use super::profile::{PROFILE_FILE, Profile};
use super::report::{Evaluation, StepReport};
use super::step::StepRunner;
use super::stragglers::StragglerTimer;
use crate::data::Dataset;
use crate::nn::Module;
use crate::{Error, Result};

/// After this many skipped steps in a row, a run has diverged.
const MOST_SKIPPED_IN_A_ROW: u64 = 50;

/// How [`Trainer::fit`] ended. It is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// All steps have been taken.
    Finished,
    /// A callback or [`stop_after`](super::TrainConfig::stop_after) ended the run early. If it has an `output_dir`, its
    /// last step has been saved.
    Stopped,
}

/// What [`Trainer::fit`] holds while it runs.
struct FitLoop<'d, D> {
    training: &'d DataLoader<'d, D>,
    /// Present if there are several data-parallel ranks to compare.
    straggler_timer: Option<StragglerTimer>,
    profile: Option<Profile>,
    /// Held until step 1 reports it.
    initial_evaluation: Option<Evaluation>,
}

impl<M: Module + ?Sized> Trainer<'_, M> {
    /// Trains up to the config's last step, with its evaluations and checkpoints.
    ///
    /// A step whose gradient is not finite is skipped, and 50 in a row are an [`Error::Diverged`].
    pub fn fit<D: Dataset>(&mut self, training: &D) -> Result<Outcome> {
        self.check_ranks_agree(training)?;
        self.parallelize()?;
        self.open_output_dir(training)?;
        self.materialize_weights()?;
        self.forget_best_on_other_data();

        let StepRunner { config, mesh, axes, .. } = &self.runner;
        let training = &DataLoader::for_training(training, config, axes)?;
        let mut fit_loop = FitLoop {
            training,
            straggler_timer: (axes.data_parallel_size() > 1).then(StragglerTimer::default),
            profile: self.new_profile(),
            initial_evaluation: None,
        };
        let start = RunStart { mesh, config, steps_taken: self.state.step };
        self.callbacks.call(|callback| callback.on_start(&start));
        self.consensus.agree(self.callbacks.take_error())?;
        fit_loop.initial_evaluation = self.evaluate_at_start()?;

        prefetched(training.steps_after(self.state.samples), |micro_batches| {
            while self.state.step < self.runner.config.last_step() {
                if !self.fit_step(&mut fit_loop, micro_batches)? {
                    break;
                }
            }
            Ok(())
        })?;
        self.write_profile(&mut fit_loop.profile)?;
        self.conclude()
    }

    /// Takes the next step on `training`, with no evaluation, save or callback. Like `fit`, it first
    /// resumes if the config says so.
    pub fn train_step<D: Dataset>(&mut self, training: &D) -> Result<StepReport> {
        self.parallelize()?;
        if self.is_resume_pending() {
            self.open_output_dir(training)?;
        }
        self.materialize_weights()?;
        let loader = DataLoader::for_training(training, &self.runner.config, &self.runner.axes)?;
        let micro_batches = &mut loader.steps_after(self.state.samples);
        let report = self.runner.train_step(self.state.step + 1, &loader, micro_batches, None)?;
        self.count_step(&report);
        Ok(report)
    }

    /// A step with all that follows it. Returns whether the run goes on.
    fn fit_step<D: Dataset>(
        &mut self,
        fit_loop: &mut FitLoop<D>,
        micro_batches: &mut MicroBatches<D::Sample>,
    ) -> Result<bool> {
        let FitLoop { training, straggler_timer, profile, initial_evaluation } = fit_loop;
        let step = self.state.step + 1;
        let (mesh, model) = (self.runner.mesh.clone(), self.runner.model.erased());
        let mut train =
            || self.runner.train_step(step, training, micro_batches, straggler_timer.as_mut());
        let mut report = match profile {
            Some(profile) => profile.around(&mesh, &model, step, train)?,
            None => train()?,
        };
        self.count_step(&report);
        if profile.as_ref().is_some_and(|profile| profile.is_complete_after(step)) {
            self.write_profile(profile)?;
        }
        if let Some(straggler_timer) = straggler_timer {
            report.share_advice =
                straggler_timer.advice(&mesh, &self.runner.axes, &training.shares)?;
        }
        report.initial_evaluation = initial_evaluation.take();
        let has_failed = self.evaluate_after(&mut report)?;
        if report.initial_evaluation.is_some() || report.evaluation.is_some() {
            report.validation_hash = self.validation_hash();
        }

        let is_writing = self.checkpointer.as_ref().is_some_and(Checkpointer::is_writing);
        let [is_asked, is_writing] =
            self.consensus.any([self.callbacks.should_stop(), is_writing])?;
        let config = &self.runner.config;
        let stops = (is_asked || config.stop_after == Some(step)) && step < config.steps;
        let reason = if stops || has_failed {
            Some(SaveReason::Stop)
        } else {
            config.saves_after(step).then_some(SaveReason::Scheduled)
        };
        let saved = self.save_if_due(&mut report, reason, is_writing);
        self.callbacks.call(|callback| callback.on_step(&report));
        saved.map(|()| !stops && !self.has_diverged())
    }

    fn count_step(&mut self, report: &StepReport) {
        self.state.step = report.step;
        self.state.samples += self.runner.config.batch_size as u64;
        if report.skipped {
            self.state.skipped_in_a_row += 1;
            self.consensus
                .warn(format!("step {} was skipped: its gradient is not finite", report.step));
        } else {
            self.state.skipped_in_a_row = 0;
        }
    }

    fn has_diverged(&self) -> bool {
        self.state.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW.min(self.runner.config.steps)
    }

    /// Saves for `reason`, or if this step is the best so far. Also completes an earlier save, once
    /// no rank `is_writing` it or if another is due.
    pub(super) fn save_if_due(
        &mut self,
        report: &mut StepReport,
        reason: Option<SaveReason>,
        is_writing: bool,
    ) -> Result<()> {
        let new_best = self.new_best(report, reason.is_none());
        let is_due = (reason.is_some() || new_best.is_some()) && !self.has_diverged();
        let Some(checkpointer) = &mut self.checkpointer else { return Ok(()) };
        let is_due = is_due && checkpointer.latest_attempt != Some(report.step);
        let is_written = checkpointer.is_under_way() && !is_writing;
        if !is_due && !is_written {
            return Ok(());
        }
        let started = Instant::now();
        checkpointer.finish(&mut self.callbacks)?;
        if is_due {
            let StepRunner { model, optimizer, .. } = &self.runner;
            let reason = reason.unwrap_or(SaveReason::Scheduled);
            checkpointer.start(self.state, new_best, &model.erased(), &**optimizer, reason)?;
        }
        report.checkpoint_seconds = Some(started.elapsed().as_secs_f64());
        Ok(())
    }

    pub(super) fn finish_saving(&mut self) -> Result<()> {
        self.checkpointer.as_mut().map_or(Ok(()), |saver| saver.finish(&mut self.callbacks))
    }

    fn conclude(&mut self) -> Result<Outcome> {
        self.finish_saving()?;
        self.callbacks.call(|callback| callback.on_end());
        let TrainState { step, skipped_in_a_row, .. } = self.state;
        let is_finished = step >= self.runner.config.steps;
        let is_exported = self.checkpointer.as_ref().is_some_and(|saver| saver.setup.is_exported);
        if let Some(error) = self.failed_save()
            && (!is_finished || self.runner.config.checkpoint_at_end && !is_exported)
            && !self.has_diverged()
        {
            let ended = if is_finished { "finished" } else { "stopped" };
            let problem =
                format!("the run {ended} after step {step} with no checkpoint of it: {error}");
            return self.consensus.agree(Err(Error::Io(problem)));
        }
        self.consensus.agree(self.callbacks.take_error())?;
        if self.has_diverged() {
            return Err(Error::Diverged {
                first_step: step + 1 - skipped_in_a_row,
                last_step: step,
            });
        }
        Ok(if is_finished { Outcome::Finished } else { Outcome::Stopped })
    }

    /// Why the latest save failed, if it did.
    pub(crate) fn failed_save(&self) -> Option<&Error> {
        self.checkpointer.as_ref()?.failure.as_ref()
    }

    fn new_profile(&self) -> Option<Profile> {
        let config = &self.runner.config;
        let folder = config.output_dir.as_ref().filter(|_| config.profile)?;
        Some(Profile::new(folder.join(PROFILE_FILE), self.state.step, config.last_step()))
    }

    fn write_profile(&mut self, profile: &mut Option<Profile>) -> Result<()> {
        if let Some(profile) = profile.take()
            && let Some(file) = profile.write(&self.runner.mesh)?
        {
            self.callbacks.call(|callback| callback.on_profile(&file));
        }
        Ok(())
    }
}
