//! Everything that decides a run's course, with the defaults filled in.

use super::options::{Options, ScheduleKind};
use super::shares::Shares;
use super::source::{Origin, Source};
use crate::nn::Param;
use crate::optim::{AdamW, ParamGroup, Schedule};

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub steps: u64,
    pub batch_size: usize,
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
}

impl Settings {
    pub fn new(options: &Options, source: &Source) -> Self {
        let (batch_size, seq_len, lr) = match source.origin {
            Origin::Preset(preset) => (16, preset.seq_len, preset.lr),
            Origin::Folder(_) => {
                let lr = if source.has_weights() { 5e-5 } else { 1e-3 };
                (4, source.config.max_position_embeddings.min(256), lr)
            }
        };
        Self {
            steps: options.steps,
            batch_size: options.batch_size.unwrap_or(batch_size),
            seq_len: options.seq_len.unwrap_or(seq_len),
            micro_batch_size: options.micro_batch_size,
            shares: options.shares.clone(),
            lr: options.lr.unwrap_or(lr),
            warmup: options.warmup.unwrap_or(options.steps / 20),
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
        }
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
    pub fn fixed_flags(&self) -> [(&'static str, String); 3] {
        [
            ("--seq-len", self.seq_len.to_string()),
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

    /// Those that decide which checkpoints there are.
    pub fn saving_flags(&self) -> [(&'static str, String); 2] {
        [("--checkpoint-every", given(self.checkpoint_every)), ("--keep", given(self.keep))]
    }

    /// One line for each, by which ranks compare them.
    pub fn lines(&self) -> Vec<String> {
        let others = [
            ("--micro-batch-size", self.micro_batch_size.unwrap_or(self.batch_size).to_string()),
            ("--shares", format!("{:?}", self.shares)),
            ("--profile", if self.profile { "on" } else { "off" }.into()),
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

fn given(value: Option<impl ToString>) -> String {
    value.map_or("unset".into(), |own| own.to_string())
}
