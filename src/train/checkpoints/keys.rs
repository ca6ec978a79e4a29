//! The keys and values that checkpoints and `training.json` store. Runs that were saved earlier
//! resume only while these stay as they are, so none may be reworded.

pub(crate) const MODEL: &str = "model";
pub(crate) const OPTIMIZER: &str = "optimizer";
pub(crate) const POSITION: &str = "position";
pub(crate) const RUN: &str = "run";
pub(crate) const BEST: &str = "best";
pub(crate) const NOTES: &str = "notes";

// Under `POSITION`.
pub(crate) const STEP: &str = "step";
pub(crate) const SAMPLES: &str = "samples";
pub(crate) const SKIPPED_IN_A_ROW: &str = "skipped_in_a_row";

// Under `BEST`, with `STEP`.
pub(crate) const EVAL_LOSS: &str = "eval_loss";
pub(crate) const EVAL_DATA_HASH: &str = "eval_data_hash";
pub(crate) const IS_EXTRA: &str = "is_extra";

// Under `NOTES`.
pub(crate) const HEALTH: &str = "health";
pub(crate) const LEARNING_RATE: &str = "learning_rate";
pub(crate) const IS_ROLLING: &str = "is_rolling";
pub(crate) const METRICS_LINE: &str = "metrics_line";

// Under `HEALTH`.
pub(crate) const BASELINE_LOSS: &str = "baseline_loss";
pub(crate) const BASELINE_STEPS: &str = "baseline_steps";
pub(crate) const FIRST_BAD_STEP: &str = "first_bad_step";
pub(crate) const SKIPPED_STEPS: &str = "skipped_steps";
pub(crate) const WEIGHTS_STEP: &str = "weights_step";
pub(crate) const WEIGHTS_RMS: &str = "weights_rms";
pub(crate) const EXPLODED_RMS: &str = "exploded_rms";
pub(crate) const TREND: &str = "trend";

// Under `TREND`.
pub(crate) const LATEST_LOSS: &str = "latest_loss";
pub(crate) const SMOOTHED_LOSS: &str = "smoothed_loss";
pub(crate) const LOWEST_LOSS: &str = "lowest_loss";
pub(crate) const JITTER: &str = "jitter";
pub(crate) const CALM_JITTER: &str = "calm_jitter";
pub(crate) const COUNTED: &str = "counted";
pub(crate) const COUNTED_WHEN_CALM: &str = "counted_when_calm";
pub(crate) const CALM_STEP: &str = "calm_step";
pub(crate) const HAS_RISEN: &str = "has_risen";

// Under `RUN`. Besides the keys below, the command line stores its flags in both, by their names.
pub(crate) const FIXED: &str = "fixed";
pub(crate) const ADJUSTABLE: &str = "adjustable";

// Under `FIXED`.
pub(crate) const DATA: &str = "the data";
pub(crate) const SAMPLE_COUNT: &str = "the count of samples";
pub(crate) const FROZEN_WEIGHTS: &str = "the frozen weights' source hash";
/// It stands in for `FROZEN_WEIGHTS` in the runs of earlier releases, and leaves out used weights.
pub(crate) const UNUSED_FROZEN_WEIGHTS: &str = "the frozen weights' hash";
pub(crate) const LORA_SCALE: &str = "LoRA's scale";
pub(crate) const DEVICE_SEED: &str = "the device's seed";
pub(crate) const SEED: &str = "seed";
pub(crate) const SHUFFLE: &str = "shuffle";
pub(crate) const INITIAL_WEIGHTS: &str = "the model's start";
/// Followed by a key of `config.json`.
pub(crate) const CONFIG_PREFIX: &str = "the model's ";

// Under `ADJUSTABLE`.
pub(crate) const STEPS: &str = "steps";
pub(crate) const BATCH_SIZE: &str = "batch_size";

// The values of `INITIAL_WEIGHTS`.
pub(crate) const RANDOM_WEIGHTS: &str = "random weights";
/// Followed by the hash.
pub(crate) const PRETRAINED_PREFIX: &str = "weights with hash ";

/// The value of a flag that was not given.
pub(crate) const UNSET: &str = "unset";
