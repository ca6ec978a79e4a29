//! Everything that decides a run's numbers, with the defaults filled in.

use super::options::{Options, ScheduleKind};
use super::source::{Origin, Source};
use crate::nn::Param;
use crate::optim::{AdamW, ParamGroup, Schedule};

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub steps: u64,
    pub batch_size: usize,
    pub seq_len: usize,
    pub micro_batch_size: Option<usize>,
    pub lr: f64,
    pub schedule: Schedule,
    weight_decay: f64,
    /// Infinite if there is no clipping.
    pub clip: f32,
    pub seed: u64,
    pub shuffle: bool,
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
        let warmup = options.warmup.unwrap_or(options.steps / 20);
        Self {
            steps: options.steps,
            batch_size: options.batch_size.unwrap_or(batch_size),
            seq_len: options.seq_len.unwrap_or(seq_len),
            micro_batch_size: options.micro_batch_size,
            lr: options.lr.unwrap_or(lr),
            schedule: match options.schedule {
                ScheduleKind::Cosine => Schedule::cosine(warmup, options.steps),
                ScheduleKind::Constant => Schedule::constant(warmup),
            },
            weight_decay: options.weight_decay,
            clip: match options.clip {
                0.0 => f32::INFINITY,
                limit => (limit as f32).max(f32::MIN_POSITIVE),
            },
            seed: options.seed,
            shuffle: !options.no_shuffle,
        }
    }

    /// One line for each, by which ranks compare them.
    pub fn lines(&self) -> Vec<String> {
        let Self { steps, batch_size, seq_len, lr, schedule, weight_decay, clip, seed, .. } = self;
        vec![
            format!("--steps {steps}"),
            format!("--batch-size {batch_size}"),
            format!("--seq-len {seq_len}"),
            format!("--micro-batch-size {}", self.micro_batch_size.unwrap_or(*batch_size)),
            format!("--lr {lr}"),
            format!("{schedule:?}"),
            format!("--weight-decay {weight_decay}"),
            format!("--clip {clip}"),
            format!("--seed {seed}"),
            if self.shuffle { "--shuffle" } else { "--no-shuffle" }.into(),
        ]
    }

    /// Norms and biases do not decay.
    pub fn optimizer(&self, params: &[Param]) -> AdamW {
        let (matrices, vectors): (Vec<_>, Vec<_>) =
            params.iter().cloned().partition(|param| param.shape().len() >= 2);
        (AdamW::new(matrices, self.lr).betas(0.9, 0.95).weight_decay(self.weight_decay))
            .group(ParamGroup::new(vectors).weight_decay(0.0))
    }
}
