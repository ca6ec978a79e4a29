//! Everything that decides a run's course, with the defaults filled in.

use super::data::Data;
use super::flag_values::MOST_STEPS;
use super::keys::UNSET;
use super::lora_flags::lora_of;
use super::options::{Options, ScheduleKind};
use super::shares::Shares;
use super::source::{Origin, Source};
use crate::data::{DataFiles, Format};
use crate::models::Lora;
use crate::nn::Param;
use crate::optim::{AdamW, ParamGroup, Schedule};
use crate::{DType, Error, Result};

/// A shorter run is a trial, and does not wait for the model to write samples.
const LEAST_STEPS_FOR_SAMPLES: u64 = 20;

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub steps: u64,
    /// Whether `--epochs` gave that count.
    pub counts_epochs: bool,
    pub batch_size: usize,
    /// 0 for images.
    pub seq_len: usize,
    pub micro_batch_size: Option<usize>,
    /// Empty if they are equal.
    pub shares: Vec<usize>,
    pub lr: f64,
    warmup: u64,
    schedule: ScheduleKind,
    weight_decay: f64,
    /// Infinite if there is no clipping.
    pub clip: f32,
    pub seed: u64,
    pub shuffle: bool,
    pub checkpoint_every: Option<u64>,
    pub keep: Option<usize>,
    pub stop_after: Option<u64>,
    pub resume: bool,
    pub profile: bool,
    pub lora: Option<Lora>,
    /// The dtype of the exported model, or `None` if only the adapter is written.
    pub export_dtype: Option<DType>,
    eval_fraction: Option<f64>,
    /// `None` if there is nothing to evaluate.
    eval_every: Option<u64>,
    pub samples: usize,
}

impl Settings {
    /// What depends on the data waits for [`fit_to`](Self::fit_to).
    pub fn new(options: &Options, source: &Source) -> Result<Self> {
        let seq_len = seq_len(options, source)?;
        let lora = lora_of(options)?;
        let (batch_size, lr) = match source.origin {
            Origin::Preset(preset) => (16, preset.lr),
            Origin::Folder(_) if !source.has_weights() => (4, 1e-3),
            Origin::Folder(_) => (4, if lora.is_some() { 3e-4 } else { 5e-5 }),
        };
        Ok(Self {
            steps: options.steps.unwrap_or(300),
            counts_epochs: options.epochs.is_some(),
            batch_size: options.batch_size.unwrap_or(if seq_len == 0 { 64 } else { batch_size }),
            seq_len,
            micro_batch_size: options.micro_batch_size,
            shares: options.shares.clone(),
            lr: options.lr.unwrap_or(lr),
            warmup: 0,
            schedule: options.schedule,
            weight_decay: options.weight_decay,
            clip: match options.clip {
                0.0 => f32::INFINITY,
                limit => (limit as f32).max(f32::MIN_POSITIVE),
            },
            seed: options.seed,
            shuffle: !options.no_shuffle,
            checkpoint_every: options.checkpoint_every,
            keep: options.keep,
            stop_after: options.stop_after,
            resume: options.resume,
            profile: options.profile,
            lora,
            export_dtype: (!options.no_merge)
                .then(|| options.export_dtype.map_or(DType::F32, DType::from)),
            eval_fraction: options.eval_fraction,
            eval_every: None,
            samples: 0,
        })
    }

    pub fn fit_to(&mut self, options: &Options, data: &Data) -> Result<()> {
        if let Some(epochs) = options.epochs {
            // Rounding must not add a step, as it would for 1.1 epochs of 50 samples.
            let samples = (epochs * data.training.len as f64).round().max(1.0);
            self.steps = (samples as u64).div_ceil(self.batch_size as u64);
            if self.steps > MOST_STEPS {
                return Err(Error::Input(format!(
                    "--epochs {epochs} is past the limit of {MOST_STEPS} steps"
                )));
            }
        }
        self.warmup = options.warmup.unwrap_or(self.steps / 20);
        self.eval_every =
            data.evaluation.as_ref().map(|_| options.eval_every.unwrap_or(self.steps.div_ceil(4)));
        let writes = self.steps >= LEAST_STEPS_FOR_SAMPLES || options.is_built_in_run();
        self.samples = options.samples.map_or(if writes { 2 } else { 0 }, usize::from);
        Ok(())
    }

    pub fn unshuffled(&self) -> Self {
        Self { shuffle: false, ..self.clone() }
    }

    pub fn evaluates_after(&self, step: u64) -> bool {
        self.eval_every.is_some_and(|every| step.is_multiple_of(every) || step == self.steps)
    }

    /// For `count` data-parallel ranks.
    pub fn shares_among(&self, count: usize) -> Shares {
        let weights = if self.shares.is_empty() { &vec![1; count] } else { &self.shares };
        Shares::divide(self.batch_size, weights)
    }

    pub fn schedule(&self) -> Schedule {
        match self.schedule {
            ScheduleKind::Cosine => Schedule::cosine(self.warmup, self.steps),
            ScheduleKind::Constant => Schedule::constant(self.warmup),
        }
    }

    /// Those that a resume must keep, with their values.
    pub fn fixed_flags(&self) -> [(&'static str, String); 8] {
        let lora = self.lora.as_ref();
        let adapter =
            lora.and_then(Lora::saved_hash).map(|hash| format!("one with hash {hash:08x}"));
        let dropout = lora.map(Lora::dropout_probability).filter(|&probability| probability > 0.0);
        [
            ("--lora-rank", given(lora)),
            ("--lora-dropout", given(dropout)),
            ("--adapter", given(adapter)),
            ("--quantize", given(lora.and_then(Lora::quantization))),
            ("--eval-fraction", given(self.eval_fraction)),
            ("--seq-len", given(Some(self.seq_len).filter(|&own| own > 0))),
            ("--seed", self.seed.to_string()),
            ("--shuffle", if self.shuffle { "on" } else { "off" }.into()),
        ]
    }

    /// Those that change a run's numbers, and that a resume may change.
    pub fn adjustable_flags(&self) -> [(&'static str, String); 7] {
        [
            ("--steps", self.steps.to_string()),
            ("--batch-size", self.batch_size.to_string()),
            ("--lr", self.lr.to_string()),
            ("--warmup", self.warmup.to_string()),
            ("--schedule", format!("{:?}", self.schedule).to_lowercase()),
            ("--weight-decay", self.weight_decay.to_string()),
            ("--clip", if self.clip.is_finite() { self.clip } else { 0.0 }.to_string()),
        ]
    }

    /// Those that decide which checkpoints and exports there are.
    pub fn saving_flags(&self) -> [(&'static str, String); 4] {
        [
            ("--checkpoint-every", given(self.checkpoint_every)),
            ("--keep", given(self.keep)),
            ("--export-dtype", given(self.export_dtype)),
            (
                "--merge",
                given(
                    self.lora
                        .as_ref()
                        .map(|_| if self.export_dtype.is_some() { "on" } else { "off" }),
                ),
            ),
        ]
    }

    /// One line for each, by which ranks compare them.
    pub fn lines(&self) -> Vec<String> {
        let others = [
            ("--micro-batch-size", self.micro_batch_size.unwrap_or(self.batch_size).to_string()),
            ("--shares", format!("{:?}", self.shares)),
            ("--profile", if self.profile { "on" } else { "off" }.into()),
            ("--eval-every", given(self.eval_every)),
            ("--samples", self.samples.to_string()),
            ("--stop-after", given(self.stop_after)),
            ("--resume", if self.resume { "on" } else { "off" }.into()),
        ];
        let all = self.adjustable_flags().into_iter().chain(self.fixed_flags()).chain(others);
        all.chain(self.saving_flags()).map(|(flag, value)| format!("{flag} {value}")).collect()
    }

    /// Norms and biases do not decay.
    pub fn optimizer(&self, params: &[Param]) -> AdamW {
        let (matrices, vectors): (Vec<_>, Vec<_>) =
            params.iter().cloned().partition(|param| param.shape().len() >= 2);
        (AdamW::new(matrices, self.lr).betas(0.9, 0.95).weight_decay(self.weight_decay))
            .group(ParamGroup::new(vectors).weight_decay(0.0))
    }
}

fn seq_len(options: &Options, source: &Source) -> Result<usize> {
    let Some(vocabulary) = source.config.vocabulary() else {
        let for_text = [
            ("--seq-len", options.seq_len.is_some()),
            ("--lora-rank", options.lora_rank.is_some()),
            ("--adapter", options.adapter.is_some()),
            ("--chat-template", options.chat_template.is_some()),
            ("--dropout", options.dropout > Some(0.0)),
        ];
        let given = for_text.iter().find(|own| own.1);
        return given.map_or(Ok(0), |(flag, _)| {
            Err(Error::Input(format!("{flag} is for language models; drop it")))
        });
    };
    let most = vocabulary.positions;
    let holds_records = || {
        DataFiles::find(&options.data, &options.eval_data)
            .is_ok_and(|own| own.format == Format::Records)
    };
    match (options.seq_len, &source.origin) {
        (Some(given), _) if given > most && vocabulary.positions_are_fixed => {
            Err(Error::Input(format!(
                "--seq-len {given} is past the {most} positions that the model has embeddings for; lower it"
            )))
        }
        (Some(given), _) => Ok(given),
        (None, Origin::Preset(preset)) => {
            Ok(preset.seq_len.max(if holds_records() { 1024 } else { 0 }))
        }
        (None, Origin::Folder(_)) => Ok(most.min(if holds_records() { 1024 } else { 256 })),
    }
}

fn given(value: Option<impl ToString>) -> String {
    value.map_or(UNSET.into(), |own| own.to_string())
}
