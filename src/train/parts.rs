//! A trainer's parts, and the methods that set them.

use super::batches::DataLoader;
use super::callback::{Callback, Callbacks};
use super::checkpoints::best::BestCheckpoint;
use super::checkpoints::checkpointer::Checkpointer;
use super::checkpoints::notes::SaveNotes;
use super::checkpoints::state::TrainState;
use super::config::TrainConfig;
use super::consensus::Consensus;
use super::layout::ParallelSpec;
use super::objective::Objective;
use super::optimizer::default_optimizer;
use super::report::Evaluation;
use super::step::StepRunner;
use crate::Result;
use crate::data::Dataset;
use crate::models::token_rows;
use crate::nn::{Layer, Module, Param, TokenRows};
use crate::optim::{AdamW, Optimizer, ParamGroup, Rule};
use crate::parallel::{DeviceMesh, Style};

/// Trains a model on a mesh. Every rank makes the same trainer, and calls the same methods.
///
/// The mesh's axes choose the layout: `pp` cuts the model into stages, `dp` replicates it, `fsdp`
/// shards it, and `tp` divides each layer's work. Give it a model that is not wrapped yet; it wraps it at the first step.
pub struct Trainer<'a, M: ?Sized = dyn Module> {
    pub(super) runner: StepRunner<'a, M>,
    pub(super) parallel_spec: ParallelSpec,
    pub(super) startup: StartupProgress,
    pub(super) consensus: Consensus,
    pub(super) checkpointer: Option<Checkpointer>,
    pub(super) state: TrainState,
    pub(super) callbacks: Callbacks<'a>,
    pub(super) validation: Option<&'a dyn ValidationSet<M>>,
}

/// Which of the stages before the first step are done.
#[derive(Default)]
pub(super) struct StartupProgress {
    pub is_parallelized: bool,
    /// Whether the parallel plan was changed after that.
    pub is_plan_stale: bool,
    pub has_weights: bool,
    /// The fingerprint of the training data, if the trainer has opened its `output_dir` for them.
    pub data_fingerprint: Option<String>,
    /// From a resume, until there is a checkpointer to hold it.
    pub resumed_best: Option<BestCheckpoint>,
    pub resumed_notes: SaveNotes,
}

/// A data set to evaluate on, whatever its type.
pub(super) trait ValidationSet<M: ?Sized> {
    fn sample_count(&self) -> usize;
    fn data_fingerprint(&self) -> String;
    fn evaluate_with(&self, runner: &StepRunner<M>, consensus: &Consensus) -> Result<Evaluation>;
}

impl<M: Module + ?Sized, D: Dataset> ValidationSet<M> for D {
    fn sample_count(&self) -> usize {
        self.len()
    }

    fn data_fingerprint(&self) -> String {
        self.fingerprint()
    }

    fn evaluate_with(&self, runner: &StepRunner<M>, consensus: &Consensus) -> Result<Evaluation> {
        runner.evaluate(&DataLoader::for_evaluation(self, &runner.config, &runner.axes)?, consensus)
    }
}

impl<'a, M: Module + ?Sized> Trainer<'a, M> {
    /// A trainer with [`Classification`](super::Classification) as its objective and AdamW (betas
    /// 0.9 and 0.95) as its optimizer. Freeze parameters or apply LoRA before this.
    pub fn new(config: TrainConfig, mesh: &DeviceMesh, model: Layer<M>) -> Self {
        let token_rows = token_rows(&model.erased());
        let mut runner = StepRunner::new(config, mesh, model);
        if !token_rows.is_empty() {
            runner.optimizer =
                Box::new(optimizer_with(&token_rows, &runner.trainable, &runner.config));
        }
        Self {
            runner,
            parallel_spec: ParallelSpec::default(),
            startup: StartupProgress::default(),
            callbacks: Callbacks::default(),
            consensus: Consensus::new(mesh.world()),
            checkpointer: None,
            validation: None,
            state: TrainState::default(),
        }
    }

    /// Sets what is minimised.
    #[must_use]
    pub fn objective(mut self, objective: impl Objective<M> + 'a) -> Self {
        self.parallel_spec.reference = objective.reference_model();
        if let Some(reference) = &self.parallel_spec.reference {
            self.startup.is_plan_stale = self.startup.is_parallelized;
            // A resume must have the same reference, as it must have the same frozen weights.
            self.runner.frozen_hash = self.runner.frozen_hash.with(&reference.parameters());
        }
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

    /// Sets the data that [`fit`](Self::fit) evaluates on.
    #[must_use]
    pub fn validation(mut self, data: &'a impl Dataset) -> Self {
        self.validation = Some(data);
        self
    }

    /// Adds a callback. Callbacks are called in the order of adding.
    #[must_use]
    pub fn callback(mut self, callback: impl Callback + 'a) -> Self {
        self.callbacks.push(callback);
        self
    }

    /// Names layers, as in `layers.*`, that FSDP gathers one at a time, that a pipeline's stages are
    /// made of, and that [`recompute`](TrainConfig::recompute) runs again. With none, FSDP gathers the whole model.
    #[must_use]
    pub fn blocks(mut self, pattern: &str) -> Self {
        self.parallel_spec.blocks.push(pattern.into());
        self.startup.is_plan_stale = self.startup.is_parallelized;
        self
    }

    /// Says how the `tp` axis divides the layers, as for [`parallelize`](crate::parallel::parallelize).
    #[must_use]
    pub fn tp_plan(mut self, plan: impl IntoIterator<Item = (impl Into<String>, Style)>) -> Self {
        let styles = plan.into_iter().map(|(pattern, style)| (pattern.into(), style));
        self.parallel_spec.tp_styles = styles.collect();
        self.startup.is_plan_stale = self.startup.is_parallelized;
        self
    }

    /// The model.
    pub fn model(&self) -> &Layer<M> {
        &self.runner.model
    }

    /// The parameters of the model, and of the objective's reference.
    pub(super) fn held_parameters(&self) -> Vec<Param> {
        let reference = self.parallel_spec.reference.iter().flat_map(Layer::parameters);
        self.runner.model.parameters().into_iter().chain(reference).collect()
    }

    /// How far the run has come.
    pub fn state(&self) -> TrainState {
        self.state
    }
}

/// The default optimizer, with LoRA's `token_rows` at their own rates. They decay no faster for it.
fn optimizer_with(token_rows: &[TokenRows], trainable: &[Param], config: &TrainConfig) -> AdamW {
    let mut others = trainable.to_vec();
    others.retain(|param| token_rows.iter().all(|rows| rows.values != *param));
    let mut optimizer = default_optimizer(&others, config);
    for TokenRows { values, rate_factor, .. } in token_rows {
        let group = ParamGroup::new(values.is_trainable().then(|| values.clone()))
            .learning_rate(config.learning_rate * rate_factor)
            .weight_decay(config.weight_decay / rate_factor);
        optimizer = optimizer.group(group);
    }
    optimizer
}
