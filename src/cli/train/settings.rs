//! The flags with their defaults filled in, and the trainer that they make.

use std::time::Duration;

use super::data::RunData;
use super::files::RUNS;
use super::layout::Layout;
use super::lora_flags::lora_of;
use super::objective::ObjectiveSettings;
use super::options::Options;
use super::retry::minutes;
use super::source::{ModelSource, Origin};
use crate::data::Dataset;
use crate::models::{AnyModel, Lora};
use crate::parallel::DeviceMesh;
use crate::train::keys::UNSET;
use crate::train::{MAX_STEPS, RollingIntervals, Shares, TrainConfig, Trainer};
use crate::{DType, Error, Result};

/// The most tokens that a rank takes at once. No device has room for more.
pub(super) const MAX_TOKENS: usize = 1 << 26;
/// A shorter run is a trial, and does not wait for the model to write samples.
const LEAST_STEPS_FOR_SAMPLES: u64 = 20;
const ROLLING_INTERVAL: Duration = Duration::from_secs(600);
/// Machines come and go, so the first saves are early: a job that fails often must still advance.
const ELASTIC_ROLLING: RollingIntervals =
    RollingIntervals { first: Duration::from_secs(5), longest: Duration::from_secs(60) };

/// A flag's name and its value in words. Checkpoints store both, so neither may be reworded.
pub(super) type FlagValue = (&'static str, String);

#[derive(Clone, Debug)]
pub(super) struct Settings {
    /// Its precisions and its recomputation come from a [`Layout`].
    pub config: TrainConfig,
    /// Whether `--epochs` gave the count of steps.
    pub counts_epochs: bool,
    /// `None` for the image classifier.
    pub seq_len: Option<usize>,
    pub lora: Option<Lora>,
    pub objective: ObjectiveSettings,
    /// The dtype of the exported model, or `None` if only the adapter is written.
    pub export_dtype: Option<DType>,
    /// Whether a LoRA run also trains the rows of tokens that the model never learnt.
    pub trains_token_rows: bool,
    eval_fraction: Option<f64>,
    min_lr: Option<f64>,
    checkpoint_minutes: Option<f64>,
    /// The count of samples that the trained model is tried on, for the report.
    pub report_samples: usize,
}

impl Settings {
    /// What depends on the data waits for [`fit_to`](Self::fit_to).
    pub fn new(options: &Options, source: &ModelSource) -> Result<Self> {
        let seq_len = seq_len(options, source)?;
        let lora = lora_of(options)?;
        let batch_size = match source.origin {
            _ if seq_len.is_none() => 64,
            Origin::Preset(_) => 16,
            Origin::Folder(_) | Origin::Gguf(_) => 4,
        };
        let learning_rate = match source.origin {
            Origin::Preset(preset) => preset.learning_rate,
            _ if !source.has_weights() => 1e-3,
            _ if lora.is_some() => 3e-4,
            _ => 5e-5,
        };
        let learning_rate = options.lr.unwrap_or(learning_rate);
        let config = TrainConfig {
            steps: options.steps.unwrap_or(300),
            batch_size: options.batch_size.unwrap_or(batch_size),
            micro_batch_size: options.micro_batch_size,
            shares: options.shares.clone(),
            shuffle: !options.no_shuffle,
            seed: options.seed,
            learning_rate,
            weight_decay: options.weight_decay,
            adam_beta1: options.adam_beta1,
            adam_beta2: options.adam_beta2,
            adam_eps: options.adam_eps,
            schedule: options.schedule.into(),
            decay_steps: options.decay_steps,
            min_lr_ratio: min_lr_ratio(options.min_lr, learning_rate)?,
            max_grad_norm: match options.clip {
                0.0 => f32::INFINITY,
                limit => (limit as f32).max(f32::MIN_POSITIVE),
            },
            // With no --out, the run's own folder in this one is chosen when the run starts.
            output_dir: Some(options.out.clone().unwrap_or(RUNS.into())),
            checkpoint_every: options.checkpoint_every,
            // The exported model takes its place.
            checkpoint_at_end: false,
            keep_checkpoints: options.keep,
            stop_after: options.stop_after,
            resume: options.resume,
            profile: options.profile,
            ..TrainConfig::default()
        };
        Ok(Self {
            config,
            counts_epochs: options.epochs.is_some(),
            seq_len,
            lora,
            objective: ObjectiveSettings::new(options, &source.config)?,
            export_dtype: (!options.no_merge)
                .then(|| options.export_dtype.map_or(DType::F32, DType::from)),
            trains_token_rows: !options.no_token_rows,
            eval_fraction: options.eval_fraction,
            min_lr: options.min_lr,
            checkpoint_minutes: options.checkpoint_minutes,
            report_samples: 0,
        })
    }

    pub fn fit_to(&mut self, options: &Options, data: &RunData) -> Result<()> {
        let config = &mut self.config;
        if let Some(epochs) = options.epochs {
            // Rounding must not add a step, as it would for 1.1 epochs of 50 samples.
            let samples = (epochs * data.training.len() as f64).round().max(1.0);
            config.steps = (samples as u64).div_ceil(config.batch_size as u64);
            if config.steps > MAX_STEPS {
                return Err(Error::Input(format!(
                    "--epochs {epochs} is past the limit of {MAX_STEPS} steps"
                )));
            }
        }
        config.warmup_steps = options.warmup.unwrap_or(config.steps / 20);
        if data.evaluation.is_some() {
            config.eval_every = Some(options.eval_every.unwrap_or(config.steps.div_ceil(4)));
            config.eval_at_start = true;
            // A whole model's checkpoint is three times its size, so none is saved unasked.
            let is_default = self.lora.is_some() || options.checkpoint_every.is_some();
            config.keep_best_checkpoint = options.keep_best || is_default && !options.no_keep_best;
            // Else the best could be the newest, and a longer run would go back to it.
            config.checkpoint_at_end = config.keep_best_checkpoint && is_default;
        }
        let writes = config.steps >= LEAST_STEPS_FOR_SAMPLES || options.is_built_in_run();
        self.report_samples = options.samples.map_or(if writes { 2 } else { 0 }, usize::from);
        Ok(())
    }

    /// A trainer of `model` on `mesh`, which has the axes of `layout`.
    pub fn trainer<'a>(&self, mesh: &DeviceMesh, layout: &Layout, model: &AnyModel) -> Trainer<'a> {
        let trainer = Trainer::new(layout.applied_to(&self.config), mesh, model.layer.clone())
            .tp_plan(model.tp_plan(layout.sequence_parallel));
        let trainer = self.objective.set_on(trainer, model);
        model.blocks.iter().fold(trainer, |trainer, pattern| trainer.blocks(pattern))
    }

    /// `None` if the run keeps no rolling checkpoint.
    pub fn rolling_intervals(&self, is_elastic: bool) -> Option<RollingIntervals> {
        let interval = match self.checkpoint_minutes {
            Some(count) => Some(minutes(count)).filter(|_| count > 0.0)?,
            None if self.config.checkpoint_every.is_some() => return None,
            None if is_elastic => return Some(ELASTIC_ROLLING),
            None => ROLLING_INTERVAL,
        };
        Some(RollingIntervals { first: interval, longest: interval })
    }

    pub fn shares(&self, layout: &Layout) -> Shares {
        Shares::of(&self.config, layout.data_parallel_size())
    }

    /// The most samples in a micro-batch, unless that is a rank's whole share.
    pub fn micro_batch_size(&self, layout: &Layout) -> Option<usize> {
        self.config.micro_batch_size_in(layout.pp, self.shares(layout).largest())
    }

    /// The count of micro-batches in a step, which is the same on every rank.
    pub fn micro_batches(&self, layout: &Layout) -> usize {
        self.micro_batch_size(layout).map_or(1, |size| self.shares(layout).largest().div_ceil(size))
    }

    /// The most samples in any rank's micro-batch.
    pub fn largest_micro_batch(&self, layout: &Layout) -> usize {
        self.shares(layout).largest().div_ceil(self.micro_batches(layout))
    }

    /// The most samples in a micro-batch of `rank`.
    pub fn micro_batch_size_on(&self, layout: &Layout, rank: usize) -> usize {
        let share = layout.data_parallel_rank(rank);
        let ranges = self.shares(layout).micro_batches(share, self.micro_batch_size(layout));
        ranges.iter().map(ExactSizeIterator::len).max().unwrap_or(0)
    }

    /// Refuses micro-batches of samples of `max_len` tokens that no device could hold.
    pub fn check_token_limit(&self, layout: &Layout, max_len: Option<usize>) -> Result<()> {
        let held = self.largest_micro_batch(layout);
        match max_len {
            Some(len) if held.saturating_mul(len) > MAX_TOKENS => {
                let flag = if len > MAX_TOKENS { "--seq-len" } else { "--micro-batch-size" };
                Err(Error::Input(format!(
                    "a rank would hold {held} samples of {len} tokens, past the limit of \
                     {MAX_TOKENS} tokens; lower {flag}"
                )))
            }
            _ => Ok(()),
        }
    }

    /// The flags that a resume must keep.
    pub fn fixed_flags(&self) -> [FlagValue; 10] {
        let lora = self.lora.as_ref();
        let adapter =
            lora.and_then(Lora::saved_hash).map(|hash| format!("one with hash {hash:08x}"));
        let dropout = lora.map(Lora::dropout_probability).filter(|&probability| probability > 0.0);
        [
            ("--lora-rank", or_unset(lora)),
            ("--lora-dropout", or_unset(dropout)),
            ("--adapter", or_unset(adapter)),
            ("--quantize", or_unset(lora.and_then(Lora::quantization))),
            ("--no-token-rows", or_unset((!self.trains_token_rows).then_some("on"))),
            ("--eval-fraction", or_unset(self.eval_fraction)),
            ("--seq-len", or_unset(self.seq_len)),
            ("--seed", self.config.seed.to_string()),
            ("--shuffle", on_or_off(self.config.shuffle)),
            self.objective.fixed_flag(),
        ]
    }

    /// The flags that change a run's numbers, and that a resume may change.
    pub fn adjustable_flags(&self) -> [FlagValue; 13] {
        let config = &self.config;
        let clip = if config.max_grad_norm.is_finite() { config.max_grad_norm } else { 0.0 };
        [
            ("--steps", config.steps.to_string()),
            ("--batch-size", config.batch_size.to_string()),
            ("--lr", config.learning_rate.to_string()),
            ("--warmup", config.warmup_steps.to_string()),
            ("--schedule", format!("{:?}", config.schedule).to_lowercase()),
            ("--decay-steps", or_unset(config.decay_steps)),
            ("--min-lr", or_unset(self.min_lr)),
            ("--adam-beta1", config.adam_beta1.to_string()),
            ("--adam-beta2", config.adam_beta2.to_string()),
            ("--adam-eps", format!("{:e}", config.adam_eps)),
            ("--weight-decay", config.weight_decay.to_string()),
            ("--clip", clip.to_string()),
            self.objective.adjustable_flag(),
        ]
    }

    /// The flags that decide which checkpoints and exports there are.
    pub fn saving_flags(&self) -> [FlagValue; 4] {
        let merges = self.lora.as_ref().map(|_| on_or_off(self.export_dtype.is_some()));
        [
            ("--checkpoint-every", or_unset(self.config.checkpoint_every)),
            ("--keep", or_unset(self.config.keep_checkpoints)),
            ("--export-dtype", or_unset(self.export_dtype)),
            ("--merge", or_unset(merges)),
        ]
    }

    /// Every flag that the ranks must share.
    pub fn all_flags(&self) -> Vec<FlagValue> {
        let config = &self.config;
        let others = [
            (
                "--micro-batch-size",
                config.micro_batch_size.unwrap_or(config.batch_size).to_string(),
            ),
            ("--shares", format!("{:?}", config.shares)),
            ("--profile", on_or_off(config.profile)),
            ("--eval-every", or_unset(config.eval_every)),
            ("--checkpoint-minutes", or_unset(self.checkpoint_minutes)),
            ("--keep-best", on_or_off(config.keep_best_checkpoint)),
            ("--samples", self.report_samples.to_string()),
            ("--stop-after", or_unset(config.stop_after)),
            ("--resume", on_or_off(config.resume)),
        ];
        let all = self.adjustable_flags().into_iter().chain(self.fixed_flags()).chain(others);
        all.chain(self.saving_flags()).collect()
    }
}

fn min_lr_ratio(min_lr: Option<f64>, learning_rate: f64) -> Result<Option<f64>> {
    match min_lr {
        Some(min_lr) if min_lr > learning_rate => Err(Error::Input(format!(
            "--min-lr {min_lr} is above the learning rate of {learning_rate}; lower it, or raise --lr"
        ))),
        _ => Ok(min_lr.map(|min_lr| min_lr / learning_rate.max(f64::MIN_POSITIVE))),
    }
}

fn seq_len(options: &Options, source: &ModelSource) -> Result<Option<usize>> {
    let Some(vocabulary) = source.config.vocabulary() else {
        return refuse_flags_for_text(options).map(|()| None);
    };
    let positions = vocabulary.positions;
    let holds_records = || RunData::holds_records(options);
    match (options.seq_len, &source.origin) {
        (Some(given), _) if given > positions && vocabulary.positions_are_fixed => {
            Err(Error::Input(format!(
                "--seq-len {given} is past the {positions} positions that the model has embeddings for; lower it"
            )))
        }
        (Some(given), _) => Ok(Some(given)),
        (None, Origin::Preset(preset)) => Ok(preset.seq_len().max(holds_records().then_some(1024))),
        (None, Origin::Folder(_) | Origin::Gguf(_)) => {
            Ok(Some(positions.min(if holds_records() { 1024 } else { 256 })))
        }
    }
}

fn refuse_flags_for_text(options: &Options) -> Result<()> {
    for (flag, is_given) in [
        ("--seq-len", options.seq_len.is_some()),
        ("--lora-rank", options.lora_rank.is_some()),
        ("--adapter", options.adapter.is_some()),
        ("--chat-template", options.chat_template.is_some()),
        ("--columns", !options.columns.is_empty()),
        ("--dropout", options.dropout > Some(0.0)),
    ] {
        if is_given {
            return Err(Error::Input(format!("{flag} is for language models; drop it")));
        }
    }
    Ok(())
}

fn or_unset(value: Option<impl ToString>) -> String {
    value.map_or(UNSET.into(), |value| value.to_string())
}

fn on_or_off(is_on: bool) -> String {
    if is_on { "on" } else { "off" }.into()
}
