//! The trainer: its parts, and the loop over a run's steps.

use std::time::Instant;

use super::batches::{DataLoader, MicroBatches, prefetched};
use super::callback::{Callback, Callbacks, RunStart};
use super::checkpoints::checkpointer::Checkpointer;
use super::checkpoints::state::TrainState;
use super::config::TrainConfig;
use super::consensus::Consensus;
use super::layout::ParallelPlan;
use super::objective::Objective;
use super::profile::{PROFILE_FILE, Profile};
use super::report::{Evaluation, StepReport};
use super::speeds::RankSpeeds;
use super::step::StepRunner;
use crate::data::Dataset;
use crate::nn::{Layer, Module, Param};
use crate::optim::{Optimizer, Rule};
use crate::parallel::{DeviceMesh, Style};
use crate::{Error, Result};

/// After this many skipped steps in a row, a run has diverged.
const MOST_SKIPPED_IN_A_ROW: u64 = 50;

/// How [`Trainer::fit`] ended. It is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// All steps have been taken.
    Finished,
    /// A callback or [`TrainConfig::stop_after`] ended the run early. If it has an `output_dir`, its
    /// last step has been saved.
    Stopped,
}

/// Trains a model on a mesh. Every rank makes the same trainer, and calls the same methods.
///
/// The mesh's axes choose the layout: `dp` replicates the model, `fsdp` shards it, and `tp` divides
/// each layer's work. Give it a model that is not wrapped yet; it wraps it at the first step.
pub struct Trainer<'a, M: ?Sized = dyn Module> {
    pub(super) runner: StepRunner<'a, M>,
    pub(super) parallel_plan: ParallelPlan,
    pub(super) startup: Startup,
    pub(super) consensus: Consensus,
    pub(super) checkpointer: Option<Checkpointer>,
    pub(super) state: TrainState,
    callbacks: Callbacks<'a>,
}

/// Which of the stages before the first step are done.
#[derive(Default)]
pub(super) struct Startup {
    pub is_parallelized: bool,
    /// Whether the parallel plan was changed after that.
    pub is_plan_stale: bool,
    pub has_weights: bool,
}

/// What [`Trainer::fit`] holds while it runs.
struct FitLoop<'d, D> {
    training: &'d DataLoader<'d, D>,
    validation: Option<DataLoader<'d, D>>,
    /// Present if there are several data-parallel ranks to compare.
    speeds: Option<RankSpeeds>,
    profile: Option<Profile>,
}

impl<'a, M: Module + ?Sized> Trainer<'a, M> {
    /// A trainer of the model's trainable parameters, with [`Classification`](super::Classification)
    /// as its objective and AdamW (betas 0.9 and 0.95) as its optimizer.
    pub fn new(config: TrainConfig, mesh: &DeviceMesh, model: Layer<M>) -> Self {
        Self {
            runner: StepRunner::new(config, mesh, model),
            parallel_plan: ParallelPlan::default(),
            startup: Startup::default(),
            callbacks: Callbacks::default(),
            consensus: Consensus::new(mesh.world()),
            checkpointer: None,
            state: TrainState::default(),
        }
    }

    /// Sets what is minimised.
    #[must_use]
    pub fn objective(mut self, objective: impl Objective<M> + 'a) -> Self {
        self.runner.objective = Box::new(objective);
        self
    }

    /// Sets the optimizer, which `make` builds from the trainable parameters. It has its own
    /// learning rate and weight decay; the config's warm-up and schedule scale that rate.
    #[must_use]
    pub fn optimizer<R: Rule + 'a>(
        mut self,
        make: impl FnOnce(Vec<Param>) -> Optimizer<R>,
    ) -> Self {
        self.runner.optimizer = Box::new(make(self.runner.trainable.clone()));
        self
    }

    /// Adds a callback. Callbacks are called in the order of adding.
    #[must_use]
    pub fn callback(mut self, callback: impl Callback + 'a) -> Self {
        self.callbacks.push(callback);
        self
    }

    /// Names layers, as in `layers.*`, that FSDP gathers one at a time and that
    /// [`recompute`](TrainConfig::recompute) runs again. With none, FSDP gathers the whole model.
    #[must_use]
    pub fn blocks(mut self, pattern: &str) -> Self {
        self.parallel_plan.blocks.push(pattern.into());
        self.startup.is_plan_stale = self.startup.is_parallelized;
        self
    }

    /// Says how the `tp` axis divides the layers, as for [`parallelize`](crate::parallel::parallelize).
    #[must_use]
    pub fn tp_plan(mut self, plan: impl IntoIterator<Item = (impl Into<String>, Style)>) -> Self {
        let styles = plan.into_iter().map(|(pattern, style)| (pattern.into(), style));
        self.parallel_plan.tp_styles = styles.collect();
        self.startup.is_plan_stale = self.startup.is_parallelized;
        self
    }

    /// The model.
    pub fn model(&self) -> &Layer<M> {
        &self.runner.model
    }

    /// How far the run has come.
    pub fn state(&self) -> TrainState {
        self.state
    }

    /// Trains up to the config's last step, with its evaluations and checkpoints.
    ///
    /// A step whose gradient is not finite is skipped, and 50 in a row are an [`Error::Diverged`].
    pub fn fit<D: Dataset>(&mut self, training: &D, validation: Option<&D>) -> Result<Outcome> {
        self.check_ranks_agree(training, validation)?;
        self.parallelize()?;
        self.open_output_dir(training)?;
        self.materialize_weights()?;

        let StepRunner { config, mesh, axes, .. } = &self.runner;
        let training = &DataLoader::for_training(training, config, axes)?;
        let validation = validation.map(|data| DataLoader::for_evaluation(data, config, axes));
        let mut fit_loop = FitLoop {
            training,
            validation: validation.transpose()?,
            speeds: (axes.data_parallel_size() > 1).then(RankSpeeds::default),
            profile: self.new_profile(),
        };
        let start = RunStart { mesh, config, steps_taken: self.state.step };
        self.callbacks.call(|callback| callback.on_start(&start));
        self.consensus.agree(self.callbacks.take_error())?;

        prefetched(training.steps_after(self.state.samples), |micro_batches| {
            while self.state.step < self.runner.config.steps {
                if !self.fit_step(&mut fit_loop, micro_batches)? {
                    break;
                }
            }
            Ok(())
        })?;
        self.write_profile(&mut fit_loop.profile)?;
        self.conclude()
    }

    /// Takes the next step on `training`, with no evaluation, checkpoint or callback.
    pub fn train_step<D: Dataset>(&mut self, training: &D) -> Result<StepReport> {
        self.parallelize()?;
        self.materialize_weights()?;
        let loader = DataLoader::for_training(training, &self.runner.config, &self.runner.axes)?;
        let micro_batches = &mut loader.steps_after(self.state.samples);
        let report = self.runner.train_step(self.state.step + 1, &loader, micro_batches, None)?;
        self.count_step(&report);
        Ok(report)
    }

    /// The objective's means over all of `data`, in evaluation mode and with no gradient.
    pub fn evaluate<D: Dataset>(&mut self, data: &D) -> Result<Evaluation> {
        self.parallelize()?;
        let runner = &self.runner;
        runner.evaluate(&DataLoader::for_evaluation(data, &runner.config, &runner.axes)?)
    }

    /// A step with all that follows it. Returns whether the run goes on.
    fn fit_step<D: Dataset>(
        &mut self,
        fit_loop: &mut FitLoop<D>,
        micro_batches: &mut MicroBatches<D::Sample>,
    ) -> Result<bool> {
        let FitLoop { training, validation, speeds, profile } = fit_loop;
        let step = self.state.step + 1;
        let (mesh, model) = (self.runner.mesh.clone(), self.runner.model.erased());
        let mut train = || self.runner.train_step(step, training, micro_batches, speeds.as_mut());
        let mut report = match profile {
            Some(profile) => profile.around(&mesh, &model, step, train)?,
            None => train()?,
        };
        self.count_step(&report);
        if profile.as_ref().is_some_and(|profile| profile.is_complete_after(step)) {
            self.write_profile(profile)?;
        }
        if let Some(speeds) = speeds {
            report.share_advice = speeds.advice(&mesh, &self.runner.axes, &training.shares)?;
        }
        if let Some(loader) =
            validation.as_ref().filter(|_| self.runner.config.evaluates_after(step))
        {
            let evaluation = report.evaluation.insert(self.runner.evaluate(loader)?);
            self.callbacks.call(|callback| callback.on_evaluation(step, evaluation));
        }

        let is_writing = self.checkpointer.as_ref().is_some_and(Checkpointer::is_writing);
        let [is_asked, is_writing] =
            self.consensus.any([self.callbacks.should_stop(), is_writing])?;
        let config = &self.runner.config;
        let stops = (is_asked || config.stop_after == Some(step)) && step < config.steps;
        let saved = self.save_if_due(&mut report, stops, is_writing);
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

    /// Also completes an earlier save, once no rank `is_writing` it or if another is due.
    fn save_if_due(
        &mut self,
        report: &mut StepReport,
        stops: bool,
        is_writing: bool,
    ) -> Result<()> {
        let is_due = (stops || self.runner.config.saves_after(report.step)) && !self.has_diverged();
        let Some(checkpointer) = &mut self.checkpointer else { return Ok(()) };
        let is_written = checkpointer.is_under_way() && !is_writing;
        if !is_due && !is_written {
            return Ok(());
        }
        let started = Instant::now();
        checkpointer.finish(&mut self.callbacks)?;
        if is_due {
            let StepRunner { model, optimizer, .. } = &self.runner;
            checkpointer.start(self.state, &model.erased(), &**optimizer, stops)?;
        }
        report.checkpoint_seconds = Some(started.elapsed().as_secs_f64());
        Ok(())
    }

    fn conclude(&mut self) -> Result<Outcome> {
        if let Some(checkpointer) = &mut self.checkpointer {
            checkpointer.finish(&mut self.callbacks)?;
        }
        self.callbacks.call(|callback| callback.on_end());
        let TrainState { step, skipped_in_a_row, .. } = self.state;
        let is_finished = step >= self.runner.config.steps;
        if let Some(error) = self.failed_save()
            && (!is_finished || self.runner.config.checkpoint_at_end)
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
        let stop = config.stop_after.filter(|&stop| stop > self.state.step);
        let last_step = stop.unwrap_or(u64::MAX).min(config.steps);
        Some(Profile::new(folder.join(PROFILE_FILE), self.state.step, last_step))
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
