//! One training step, from micro-batches to the update, and one evaluation.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::time::Instant;

use super::batches::{DataLoader, MicroBatch, MicroBatches, prefetched};
use super::checkpoints::fingerprint::FrozenHash;
use super::config::TrainConfig;
use super::consensus::Consensus;
use super::layout::{MeshAxes, ParallelSpec, Wrapping};
use super::objective::{Classification, Loss, Objective};
use super::optimizer::{AnyOptimizer, default_optimizer};
use super::report::{Evaluation, StepReport};
use super::stragglers::StragglerTimer;
use super::totals::RankTotals;
use crate::accel::tap::Event;
use crate::data::Dataset;
use crate::error::ensure;
use crate::nn::{Layer, Module, Param};
use crate::parallel::{
    DataParallel, DeviceMesh, Pass, Pipeline, clip_grad_norm, pipeline_schedule,
};
use crate::{DType, Error, Result, Tensor, no_grad};

/// A model on its mesh, with its objective and optimizer: all that a step needs but the data.
pub(super) struct StepRunner<'a, M: ?Sized> {
    pub config: TrainConfig,
    pub mesh: DeviceMesh,
    pub axes: MeshAxes,
    pub model: Layer<M>,
    pub trainable: Vec<Param>,
    frozen: Vec<Param>,
    pub frozen_hash: FrozenHash,
    pub objective: Box<dyn Objective<M> + 'a>,
    pub optimizer: Box<dyn AnyOptimizer + 'a>,
    /// The wrapping, if its reductions are to wait for the last micro-batch.
    deferred_reduction: Option<DataParallel>,
    pipeline: Option<Pipeline>,
    /// Whether ranks that are all alike exchange a step's totals before its update, and not after.
    /// A rank then updates only with whole gradients, which on NCCL only a later call can tell, and
    /// needs no other rank to complete the step and report it.
    pub agrees_before_update: bool,
    /// Set from the start of an update until its step has been counted.
    pub is_updating: bool,
}

/// This rank's part of a batch's results, still on the device.
struct DeviceSums {
    /// Already divided by the batch's targets.
    loss: Tensor,
    metrics: BTreeMap<String, Tensor>,
    batch_targets: usize,
    input_tokens: u64,
}

impl DeviceSums {
    /// Counts one micro-batch, and returns its term of the batch's loss.
    fn add(&mut self, Forward { loss, input_tokens }: Forward) -> Result<Tensor> {
        let term = loss.sum.scale((self.batch_targets.max(1) as f64).recip() as f32)?;
        self.loss = self.loss.add(&term.detach())?;
        self.input_tokens += input_tokens;
        for (name, mut sum) in loss.metrics {
            if let Some(earlier) = self.metrics.get(&name) {
                sum = sum.add(earlier)?;
            }
            self.metrics.insert(name, sum);
        }
        Ok(term)
    }
}

/// The result of one micro-batch's forward pass.
struct Forward {
    loss: Loss,
    /// 0 unless the inputs are ids.
    input_tokens: u64,
}

impl<M: Module + ?Sized> StepRunner<'_, M> {
    pub fn new(config: TrainConfig, mesh: &DeviceMesh, model: Layer<M>) -> Self {
        let (trainable, frozen): (Vec<_>, Vec<_>) =
            model.parameters().into_iter().partition(Param::is_trainable);
        Self {
            frozen_hash: FrozenHash::default().with(&frozen),
            optimizer: Box::new(default_optimizer(&trainable, &config)),
            objective: Box::new(Classification),
            axes: MeshAxes::of(mesh),
            mesh: mesh.clone(),
            deferred_reduction: None,
            pipeline: None,
            agrees_before_update: false,
            is_updating: false,
            config,
            model,
            trainable,
            frozen,
        }
    }

    pub fn parallelize(&mut self, plan: &ParallelSpec) -> Result<()> {
        let Wrapping { pipeline, data_parallel } =
            plan.apply(&self.model.erased(), &self.mesh, &self.config)?;
        self.deferred_reduction = data_parallel.filter(|_| self.axes.holds_whole_gradients());
        self.pipeline = pipeline;
        Ok(())
    }

    /// A parameter outside the model would be neither reduced over the ranks nor saved.
    pub fn check_optimizer(&self) -> Result<()> {
        let in_model: HashSet<_> =
            self.trainable.iter().chain(&self.frozen).map(Param::id).collect();
        for param in self.optimizer.params() {
            let problem = "is not in the model; make it one of the model's parts";
            ensure!(
                in_model.contains(&param.id()),
                "Trainer",
                "the optimizer's {param:?} {problem}"
            );
        }
        Ok(())
    }

    /// The optimizer and the checkpoints hold the parameters that were trainable at the start.
    fn check_same_params_train(&self) -> Result<()> {
        ensure!(
            self.trainable.iter().all(Param::is_trainable)
                && !self.frozen.iter().any(Param::is_trainable),
            "Trainer",
            "a parameter was frozen or thawed after `Trainer::new`; freeze layers and apply LoRA \
             before that"
        );
        Ok(())
    }

    /// Takes step number `step` on the next of `micro_batches`, which `loader` has read.
    pub fn train_step<D: Dataset>(
        &mut self,
        step: u64,
        loader: &DataLoader<D>,
        micro_batches: &mut MicroBatches<D::Sample>,
        straggler_timer: Option<&mut StragglerTimer>,
    ) -> Result<StepReport> {
        self.check_same_params_train()?;
        // Inner layers that the user has put in evaluation mode stay so, unless the whole model is.
        if !self.model.is_training() {
            self.model.train();
        }
        let started = Instant::now();
        let sent_before = self.mesh.world().bytes_sent();
        let mut forward_backward = || self.accumulate_gradients(step, loader, micro_batches);
        let sums = match straggler_timer {
            Some(straggler_timer) => straggler_timer.measure(&self.mesh, forward_backward),
            None => forward_backward(),
        };
        // A step that is tried again must not count its first micro-batches twice.
        let sums = sums.inspect_err(|_| self.trainable.iter().for_each(Param::zero_grad))?;
        let grad_norm = clip_grad_norm(&self.trainable, self.config.max_grad_norm)?;
        let agreed = self.agrees_before_update.then(|| self.totals(&sums, loader, sent_before));
        let agreed = agreed.transpose()?;
        self.is_updating = true;
        let learning_rate = self.optimizer.step_at(self.config.lr_schedule().factor(step))?;
        self.trainable.iter().for_each(Param::zero_grad);

        let all = match agreed {
            Some(all) => self.with_memory_of_update(all)?,
            // Reading the loss waits for the device, and so for the whole step.
            None => self.totals(&sums, loader, sent_before)?,
        };
        Ok(StepReport {
            step,
            loss: all.scalars.loss as f32,
            grad_norm,
            learning_rate,
            targets: sums.batch_targets,
            input_tokens: all.input_tokens(),
            step_seconds: started.elapsed().as_secs_f64(),
            peak_bytes: all.scalars.peak_bytes,
            held_bytes: Some(all.scalars.held_bytes).filter(|&bytes| bytes > 0),
            comm_bytes: sent_before.map(|_| all.scalars.sent_bytes),
            skipped: !grad_norm.is_finite(),
            metrics: all.mean_metrics(sums.batch_targets),
            checkpoint_seconds: None,
            evaluation: None,
            initial_evaluation: None,
            validation_hash: None,
            share_advice: None,
        })
    }

    /// Every rank calls it, and gets the same.
    fn totals<D: Dataset>(
        &self,
        sums: &DeviceSums,
        loader: &DataLoader<D>,
        sent_before: Option<u64>,
    ) -> Result<RankTotals> {
        let mut local = RankTotals::default();
        self.add_to(&mut local, &sums.loss, &sums.metrics, sums.input_tokens)?;
        local.count_memory_of(self.mesh.device());
        let has_largest_share = self.axes.data_parallel_rank() == loader.shares.index_of_largest();
        if let Some((now, before)) = self.mesh.world().bytes_sent().zip(sent_before)
            && has_largest_share
            && self.axes.is_tp_rank_0()
        {
            local.scalars.sent_bytes = now - before;
        }
        local.over_ranks(self.mesh.world())
    }

    /// Waits for the update, which takes the same memory on every replica.
    fn with_memory_of_update(&self, mut totals: RankTotals) -> Result<RankTotals> {
        self.mesh.device().synchronize()?;
        totals.count_memory_of(self.mesh.device());
        Ok(totals)
    }

    fn accumulate_gradients<D: Dataset>(
        &self,
        step: u64,
        loader: &DataLoader<D>,
        micro_batches: &mut MicroBatches<D::Sample>,
    ) -> Result<DeviceSums> {
        let (device, count) = (self.mesh.device(), loader.micro_batch_count());
        let loss = Tensor::zeros(device, &[])?;
        let mut sums =
            DeviceSums { loss, metrics: BTreeMap::new(), batch_targets: 0, input_tokens: 0 };
        let mut awaiting_backward = VecDeque::new();
        let run = |pass: Pass| match pass {
            Pass::Forward(_) => {
                let micro_batch = micro_batches.next().ok_or_else(reader_ended)??;
                sums.batch_targets = micro_batch.batch_info.targets;
                device.start_batch(step, micro_batch.first_sample);
                awaiting_backward.push_back(sums.add(self.forward(loader.dataset, micro_batch)?)?);
                Ok(())
            }
            Pass::Backward(index) => {
                if let Some(wrapping) = &self.deferred_reduction {
                    wrapping.defer_reduction(index + 1 < count);
                }
                device.note(Event::BackwardStarted);
                awaiting_backward.pop_front().map_or(Ok(()), |loss| loss.backward())
            }
        };
        match &self.pipeline {
            Some(pipeline) => pipeline.train(count, run)?,
            None => pipeline_schedule(0, 1, count, 0).into_iter().try_for_each(run)?,
        }
        Ok(sums)
    }

    fn forward_each<D: Dataset>(
        &self,
        dataset: &D,
        micro_batches: Vec<MicroBatch<D::Sample>>,
    ) -> Result<Vec<Forward>> {
        let forward = |micro_batch| self.forward(dataset, micro_batch);
        match &self.pipeline {
            Some(pipeline) => pipeline.infer(micro_batches, forward),
            None => micro_batches.into_iter().map(forward).collect(),
        }
    }

    /// Moves a micro-batch to the device, and gives its loss and metrics as f32 scalars.
    fn forward<D: Dataset>(
        &self,
        dataset: &D,
        micro_batch: MicroBatch<D::Sample>,
    ) -> Result<Forward> {
        let MicroBatch { samples, batch_info, .. } = micro_batch;
        let sample_count = samples.len();
        let batch = dataset.collate(self.mesh.device(), samples, &batch_info)?;
        let has_many_labels =
            batch.targets.dtype() == DType::U32 && batch.targets.numel() > sample_count;
        ensure!(
            !(batch_info.is_assumed && has_many_labels),
            "Dataset",
            "a sample has several targets, and the loss is divided by their count; implement \
             `batch_info` to count them"
        );
        let loss = batch.context.scope(|| self.objective.loss(&self.model, &batch))?.checked()?;
        let input_tokens =
            if batch.inputs.dtype() == DType::U32 { batch.inputs.numel() } else { 0 };
        Ok(Forward { loss, input_tokens: input_tokens as u64 })
    }

    fn add_to(
        &self,
        totals: &mut RankTotals,
        loss: &Tensor,
        metrics: &BTreeMap<String, Tensor>,
        input_tokens: u64,
    ) -> Result<()> {
        let loss = loss.item()?;
        if self.axes.reports_loss() {
            totals.scalars.loss += f64::from(loss);
            totals.scalars.input_tokens += input_tokens;
            for (name, sum) in metrics {
                *totals.metrics.entry(name.clone()).or_default() += f64::from(sum.item()?);
            }
        }
        Ok(())
    }

    /// Every rank calls it, and gets the same. A sample that one rank cannot read is an error on all.
    pub fn evaluate<D: Dataset>(
        &self,
        loader: &DataLoader<D>,
        consensus: &Consensus,
    ) -> Result<Evaluation> {
        self.model.in_eval_mode(|| no_grad(|| self.mean_over_epoch(loader, consensus)))
    }

    fn mean_over_epoch<D: Dataset>(
        &self,
        loader: &DataLoader<D>,
        consensus: &Consensus,
    ) -> Result<Evaluation> {
        let (mut local, mut targets) = (RankTotals::default(), 0);
        // The ranks meet before each group, which would stall a pipeline inside a batch.
        let count = loader.micro_batch_count();
        let group_size = if self.pipeline.is_some() { count } else { 1 };
        prefetched(loader.one_epoch(), |micro_batches| {
            for first in (0..loader.batches_in_epoch() * count).step_by(group_size) {
                let read =
                    (0..group_size).map(|_| micro_batches.next().ok_or_else(reader_ended)?);
                let group: Vec<_> = consensus.agree(read.collect())?;
                if first.is_multiple_of(count) {
                    targets += group[0].batch_info.targets;
                }
                for Forward { loss, input_tokens } in self.forward_each(loader.dataset, group)? {
                    self.add_to(&mut local, &loss.sum, &loss.metrics, input_tokens)?;
                }
            }
            Ok(())
        })?;
        let all = local.over_ranks(self.mesh.world())?;
        let loss = (all.scalars.loss / targets.max(1) as f64) as f32;
        Ok(Evaluation {
            loss,
            metrics: all.mean_metrics(targets),
            targets,
            input_tokens: all.input_tokens(),
        })
    }
}

fn reader_ended() -> Error {
    Error::Io("the data set panicked while it was read".into())
}
