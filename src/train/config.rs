//! The settings of a training run.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::optim::Schedule;
use crate::{DType, Error, Result};

/// The most samples in a batch, and the largest weight of a share.
pub(crate) const MAX_BATCH_SIZE: usize = 1 << 24;
pub(crate) const MAX_STEPS: u64 = 1 << 32;
/// With so many, the stages of a pipeline wait for less than a ninth of a step.
const MICRO_BATCHES_PER_STAGE: usize = 8;
/// An eps that rounds to 0 in f32 would divide 0 by 0 wherever a gradient is 0.
pub(crate) const ADAM_EPS_RANGE: std::ops::RangeInclusive<f64> = 1e-30..=1.0;

/// How the learning rate changes after the warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum LrSchedule {
    /// It falls along half a cosine, to a tenth at the last step.
    Cosine,
    /// It stays the same.
    Constant,
    /// It falls along a line that reaches 0 just after the last step.
    Linear,
    /// Warmup-stable-decay: it stays the same, and falls as `Linear` does over the last
    /// [`decay_steps`](TrainConfig::decay_steps).
    Wsd,
}

/// A floating-point format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// 32 bits.
    F32,
    /// bfloat16.
    Bf16,
}

impl From<Precision> for DType {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::F32 => Self::F32,
            Precision::Bf16 => Self::BF16,
        }
    }
}

/// The settings of a [`Trainer`](super::Trainer). Start from [`default`](Self::default), or read it
/// with serde, where a missing key takes its default and an unknown key is an error.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct TrainConfig {
    /// The count of optimizer steps. Default: 300.
    pub steps: u64,
    /// The samples in one step, over all ranks. Default: 16.
    pub batch_size: usize,
    /// Gradient accumulation: the most samples that a rank holds at once. Default: its whole share,
    /// or in a pipeline a part that gives each stage eight micro-batches or more.
    pub micro_batch_size: Option<usize>,
    /// The relative size of each data-parallel rank's share of the batch. Default: empty, for equal shares.
    pub shares: Vec<usize>,
    /// Each pipeline stage's count of [blocks](super::Trainer::blocks). Default: empty, for an even cut.
    pub stages: Vec<usize>,
    /// See [`Pipeline::extra_in_flight`](crate::parallel::Pipeline::extra_in_flight). Default: 0.
    pub extra_in_flight: usize,
    /// Whether each epoch takes the samples in a new order. Default: true.
    pub shuffle: bool,
    /// Decides the order of the samples. Weights and dropout follow
    /// [`Device::set_seed`](crate::Device::set_seed). Default: 0.
    pub seed: u64,

    /// The default optimizer's learning rate. Default: 1e-3.
    pub learning_rate: f64,
    /// The default optimizer's weight decay, which spares norms and biases. Default: 0.1.
    pub weight_decay: f64,
    /// The default optimizer's decay of the gradient's moving average. Default: 0.9.
    pub adam_beta1: f64,
    /// The default optimizer's decay of the squared gradient's moving average. Default: 0.95.
    pub adam_beta2: f64,
    /// The term that the default optimizer adds to its denominator. Default: 1e-8.
    pub adam_eps: f64,
    /// The steps over which any optimizer's learning rate rises from 0. Default: 0.
    pub warmup_steps: u64,
    /// Any optimizer's learning rate after the warm-up. Default: cosine.
    pub schedule: LrSchedule,
    /// The length of [`LrSchedule::Wsd`]'s decay. Default: a fifth of the steps.
    pub decay_steps: Option<u64>,
    /// The share of the learning rate that the schedule falls to. Default: 0.1 for cosine, else 0.
    pub min_lr_ratio: Option<f64>,
    /// Gradient clipping: the largest norm of the gradient, or infinity for none. Default: 1.
    #[serde(deserialize_with = "infinite_if_null")]
    pub max_grad_norm: f32,

    /// The format of activations, and of weights as they are gathered and read. Default: f32.
    pub precision: Precision,
    /// The format in which data-parallel ranks sum their gradients. Default: f32.
    pub reduce_precision: Precision,
    /// Gradient checkpointing: each [block](super::Trainer::blocks) keeps only its input, and runs
    /// again in backward. Default: false.
    pub recompute: bool,

    /// Evaluate after every so many steps. The last step is always evaluated. Default: none.
    pub eval_every: Option<u64>,
    /// Whether to evaluate before step 1 too. Default: false.
    pub eval_at_start: bool,
    /// The run's folder, whose `checkpoints` holds the checkpoints. It stays locked until the trainer
    /// is dropped. Default: none, and no checkpoint is saved.
    pub output_dir: Option<PathBuf>,
    /// Save a checkpoint after every so many steps. One is also saved at any stop. Default: none.
    pub checkpoint_every: Option<u64>,
    /// Whether a checkpoint is saved after the last step. Default: true.
    pub checkpoint_at_end: bool,
    /// Keep only so many of the newest checkpoints. Default: all.
    pub keep_checkpoints: Option<usize>,
    /// Save a checkpoint after each evaluation with the lowest loss so far, and keep the best one
    /// besides those that `keep_checkpoints` counts. Default: false.
    pub keep_best_checkpoint: bool,
    /// Stop after this step. The schedule stays that of `steps`. Default: none.
    pub stop_after: Option<u64>,
    /// Continue from the newest undamaged checkpoint, on any layout, or start if there is none. Default: false.
    pub resume: bool,
    /// Write a timeline of three steps to `profile.json` in `output_dir`, for Perfetto. Default: false.
    pub profile: bool,
}

/// JSON has no infinity, and serde_json writes it as null.
fn infinite_if_null<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> std::result::Result<f32, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or(f32::INFINITY))
}

impl Default for TrainConfig {
    fn default() -> Self {
        Self {
            steps: 300,
            batch_size: 16,
            micro_batch_size: None,
            shares: Vec::new(),
            stages: Vec::new(),
            extra_in_flight: 0,
            shuffle: true,
            seed: 0,
            learning_rate: 1e-3,
            weight_decay: 0.1,
            adam_beta1: 0.9,
            adam_beta2: 0.95,
            adam_eps: 1e-8,
            warmup_steps: 0,
            schedule: LrSchedule::Cosine,
            decay_steps: None,
            min_lr_ratio: None,
            max_grad_norm: 1.0,
            precision: Precision::F32,
            reduce_precision: Precision::F32,
            recompute: false,
            eval_every: None,
            eval_at_start: false,
            output_dir: None,
            checkpoint_every: None,
            checkpoint_at_end: true,
            keep_checkpoints: None,
            keep_best_checkpoint: false,
            stop_after: None,
            resume: false,
            profile: false,
        }
    }
}

impl TrainConfig {
    pub(super) fn lr_schedule(&self) -> Schedule {
        let (warmup, steps) = (self.warmup_steps, self.steps);
        let schedule = match self.schedule {
            LrSchedule::Cosine => Schedule::cosine(warmup, steps),
            LrSchedule::Constant => Schedule::constant(warmup),
            LrSchedule::Linear => Schedule::linear(warmup, steps),
            LrSchedule::Wsd => {
                let decay_steps = self.decay_steps.unwrap_or(steps.div_ceil(5));
                Schedule::warmup_stable_decay(warmup, decay_steps, steps)
            }
        };
        self.min_lr_ratio.map_or(schedule, |ratio| schedule.min_factor(ratio))
    }

    /// The most samples that a rank holds at once in a pipeline of so many `stages`, unless that is
    /// its whole share.
    pub(crate) fn micro_batch_size_in(&self, stages: usize, largest_share: usize) -> Option<usize> {
        let default = (largest_share / MICRO_BATCHES_PER_STAGE / stages).max(1);
        self.micro_batch_size.or((stages > 1).then_some(default))
    }

    /// The last step of a run that nothing interrupts.
    pub(super) fn last_step(&self) -> u64 {
        self.stop_after.map_or(self.steps, |stop| stop.min(self.steps))
    }

    pub(super) fn evaluates_after(&self, step: u64) -> bool {
        step == self.steps || self.eval_every.is_some_and(|every| step.is_multiple_of(every))
    }

    /// Whether a checkpoint is due after `step`, in a run that is not asked to stop.
    pub(super) fn saves_after(&self, step: u64) -> bool {
        self.checkpoint_every.is_some_and(|every| step.is_multiple_of(every))
            || self.stop_after == Some(step)
            || self.checkpoint_at_end && step == self.steps
    }

    /// One line for each setting that all ranks must share. Hosts may name their folders differently.
    pub(super) fn shared_settings(&self, stages: usize) -> Vec<String> {
        let output_dir = self.output_dir.as_ref().map(|_| PathBuf::from("a folder"));
        let micro_batch_size = self.micro_batch_size.or((stages == 1).then_some(self.batch_size));
        let settings = serde_json::json!(Self { output_dir, micro_batch_size, ..self.clone() });
        let entries = settings.as_object().into_iter().flatten();
        entries.map(|(key, value)| format!("{key} {value}")).collect()
    }

    pub(super) fn check(&self, data_parallel_ranks: usize) -> Result<()> {
        self.check_counts()?;
        self.check_shares(data_parallel_ranks)?;
        let rates = [("learning_rate", self.learning_rate), ("weight_decay", self.weight_decay)];
        for (key, rate) in rates {
            if !(0.0..f64::INFINITY).contains(&rate) {
                return Err(bad_setting(
                    key,
                    format!("is {rate}; give a finite number, 0 or more"),
                ));
            }
        }
        self.check_optimizer_settings()?;
        if self.max_grad_norm.is_nan() || self.max_grad_norm <= 0.0 {
            let problem = "must be above 0; infinity turns clipping off";
            return Err(bad_setting("max_grad_norm", problem));
        }
        for (key, is_set) in [
            ("checkpoint_every", self.checkpoint_every.is_some()),
            ("keep_checkpoints", self.keep_checkpoints.is_some()),
            ("keep_best_checkpoint", self.keep_best_checkpoint),
            ("resume", self.resume),
            ("profile", self.profile),
        ] {
            if is_set && self.output_dir.is_none() {
                return Err(bad_setting(key, "needs a folder; set `output_dir`"));
            }
        }
        Ok(())
    }

    fn check_optimizer_settings(&self) -> Result<()> {
        for (key, beta) in [("adam_beta1", self.adam_beta1), ("adam_beta2", self.adam_beta2)] {
            if !(0.0..1.0).contains(&beta) {
                return Err(bad_setting(key, format!("is {beta}; give 0 to less than 1")));
            }
        }
        if !ADAM_EPS_RANGE.contains(&self.adam_eps) {
            let problem = format!("is {}; give 1e-30 to 1", self.adam_eps);
            return Err(bad_setting("adam_eps", problem));
        }
        match self.min_lr_ratio {
            Some(ratio) if !(0.0..=1.0).contains(&ratio) => {
                Err(bad_setting("min_lr_ratio", format!("is {ratio}; give 0 to 1")))
            }
            _ => Ok(()),
        }
    }

    fn check_counts(&self) -> Result<()> {
        let max_size = MAX_BATCH_SIZE as u64;
        for (key, count, range) in [
            ("steps", Some(self.steps), 1..=MAX_STEPS),
            ("warmup_steps", Some(self.warmup_steps), 0..=MAX_STEPS),
            ("decay_steps", self.decay_steps, 1..=MAX_STEPS),
            ("batch_size", Some(self.batch_size as u64), 1..=max_size),
            ("micro_batch_size", self.micro_batch_size.map(|size| size as u64), 1..=max_size),
            ("eval_every", self.eval_every, 1..=MAX_STEPS),
            ("checkpoint_every", self.checkpoint_every, 1..=MAX_STEPS),
            ("keep_checkpoints", self.keep_checkpoints.map(|count| count as u64), 1..=MAX_STEPS),
            ("stop_after", self.stop_after, 1..=MAX_STEPS),
        ] {
            if let Some(count) = count.filter(|count| !range.contains(count)) {
                let (least, most) = range.into_inner();
                return Err(bad_setting(key, format!("is {count}; give {least} to {most}")));
            }
        }
        Ok(())
    }

    fn check_shares(&self, ranks: usize) -> Result<()> {
        let largest = self.shares.iter().max();
        match largest {
            None => Ok(()),
            Some(1..=MAX_BATCH_SIZE) if self.shares.len() == ranks => Ok(()),
            Some(_) => Err(bad_setting(
                "shares",
                format!(
                    "is {:?}; give a number up to {MAX_BATCH_SIZE} for each of the {ranks} \
                     data-parallel ranks, not all 0",
                    self.shares
                ),
            )),
        }
    }
}

pub(super) fn bad_setting(key: &str, problem: impl std::fmt::Display) -> Error {
    Error::Input(format!("the training config's `{key}` {problem}"))
}
