//! The loop over a run's steps.

use super::batches::{DataLoader, MicroBatches, prefetched};
use super::callback::RunStart;
use super::checkpoints::checkpointer::{Checkpointer, SaveReason};
use super::checkpoints::rescue::Rescue;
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
    /// Present if this rank can save alone, should another be lost.
    rescue: Option<Rescue>,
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
        if self.checkpointer.as_ref().is_some_and(|saver| !saver.health.has_measured_weights()) {
            self.measure_weights()?;
        }

        let StepRunner { config, mesh, axes, .. } = &self.runner;
        let training = &DataLoader::for_training(training, config, axes)?;
        let mut fit_loop = FitLoop {
            training,
            straggler_timer: (axes.data_parallel_size() > 1).then(StragglerTimer::default),
            profile: self.new_profile(),
            initial_evaluation: None,
            rescue: self.prepare_rescue(),
        };
        let last_line = self.startup.resumed_notes.metrics_line.take();
        let (steps_taken, last_line) = (self.state.step, last_line.as_deref());
        let start = RunStart { mesh, config, steps_taken, last_line };
        self.callbacks.call(|callback| callback.on_start(&start));
        self.consensus.agree(self.callbacks.take_error())?;
        fit_loop.initial_evaluation = self.evaluate_at_start()?;

        self.runner.agrees_before_update = fit_loop.rescue.is_some();
        let outcome = self.take_steps(&mut fit_loop);
        match (&outcome, fit_loop.rescue, &mut self.checkpointer) {
            (Err(error), Some(rescue), _) => self.rescue(rescue, error),
            (Ok(Outcome::Finished), rescue, Some(saver)) if saver.setup.is_exported => {
                saver.rescue = rescue;
            }
            _ => {}
        }
        outcome
    }

    fn take_steps<D: Dataset>(&mut self, fit_loop: &mut FitLoop<D>) -> Result<Outcome> {
        prefetched(fit_loop.training.steps_after(self.state.samples), |micro_batches| {
            while self.state.step < self.runner.config.last_step() {
                if !self.fit_step(fit_loop, micro_batches)? {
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
        let FitLoop { training, straggler_timer, profile, rescue, .. } = fit_loop;
        let step = self.state.step + 1;
        let (mesh, model) = (self.runner.mesh.clone(), self.runner.model.erased());
        let buffers = rescue.as_ref().map(|rescue| (rescue, rescue.buffer_values()));
        let mut train =
            || self.runner.train_step(step, training, micro_batches, straggler_timer.as_mut());
        let trained = match profile {
            Some(profile) => profile.around(&mesh, &model, step, train),
            None => train(),
        };
        if let Some((rescue, values)) = buffers.filter(|_| trained.is_err()) {
            rescue.restore_buffers(values);
        }
        let mut report = trained?;
        self.count_step(&report);
        report.initial_evaluation = fit_loop.initial_evaluation.take();
        let goes_on = self.follow_step(fit_loop, &mut report);
        self.callbacks.call(|callback| callback.on_step(&report));
        if let Some(rescue) = &mut fit_loop.rescue {
            rescue.latest = Some(report);
        }
        goes_on
    }

    /// Evaluates and saves, as far as these are due. Returns whether the run goes on.
    fn follow_step<D: Dataset>(
        &mut self,
        fit_loop: &mut FitLoop<D>,
        report: &mut StepReport,
    ) -> Result<bool> {
        let (FitLoop { training, straggler_timer, profile, .. }, step) = (fit_loop, report.step);
        if profile.as_ref().is_some_and(|profile| profile.is_complete_after(step)) {
            self.write_profile(profile)?;
        }
        if let Some(straggler_timer) = straggler_timer {
            report.share_advice =
                straggler_timer.advice(&self.runner.mesh, &self.runner.axes, &training.shares)?;
        }
        let has_failed = self.evaluate_after(report)?;
        if report.initial_evaluation.is_some() || report.evaluation.is_some() {
            report.validation_hash = self.validation_hash();
        }

        let is_writing = self.checkpointer.as_ref().is_some_and(Checkpointer::is_writing);
        let is_rolling_due = self.checkpointer.as_ref().is_some_and(Checkpointer::is_rolling_due);
        let [is_asked, is_writing, is_rolling_due] =
            self.consensus.any([self.callbacks.should_stop(), is_writing, is_rolling_due])?;
        let config = &self.runner.config;
        let stops = (is_asked || config.stop_after == Some(step)) && step < config.steps;
        let reason = if stops || has_failed {
            Some(SaveReason::Stop)
        } else if config.saves_after(step) {
            Some(SaveReason::Scheduled)
        } else if step < config.steps {
            is_rolling_due.then_some(SaveReason::Rolling)
        } else {
            let saves = self.checkpointer.as_ref().is_some_and(Checkpointer::saves_last_step);
            saves.then_some(SaveReason::Rolling)
        };
        self.save_if_due(report, reason, is_writing)?;
        Ok(!stops && !self.has_diverged())
    }

    fn count_step(&mut self, report: &StepReport) {
        self.runner.is_updating = false;
        self.state.step = report.step;
        self.state.samples += self.runner.config.batch_size as u64;
        if let Some(saver) = &mut self.checkpointer {
            saver.health.count_step(report, saver.setup.vocabulary_size);
        }
        if report.skipped {
            self.state.skipped_in_a_row += 1;
            self.consensus
                .warn(format!("step {} was skipped: its gradient is not finite", report.step));
        } else {
            self.state.skipped_in_a_row = 0;
        }
    }

    pub(super) fn has_diverged(&self) -> bool {
        self.state.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW.min(self.runner.config.steps)
    }

    fn measure_weights(&mut self) -> Result<()> {
        let Some(checkpointer) = &mut self.checkpointer else { return Ok(()) };
        checkpointer.measure_weights(self.state.step, &self.runner.trainable)
    }

    fn prepare_rescue(&self) -> Option<Rescue> {
        let setup = &self.checkpointer.as_ref().filter(|saver| saver.setup.rescues)?.setup;
        Rescue::prepare(&self.runner, setup.folder.path())
    }

    fn conclude(&mut self) -> Result<Outcome> {
        self.finish_saving()?;
        self.measure_weights()?;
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
