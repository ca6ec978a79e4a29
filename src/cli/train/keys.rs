//! The keys and values that checkpoints and `training.json` store. Runs that were saved earlier
//! resume only while these stay as they are, so none may be reworded.

pub(super) const MODEL: &str = "model";
pub(super) const OPTIMIZER: &str = "optimizer";
pub(super) const POSITION: &str = "position";
pub(super) const RUN: &str = "run";

// Under `POSITION`.
pub(super) const STEP: &str = "step";
pub(super) const SAMPLES: &str = "samples";
pub(super) const SKIPPED_IN_A_ROW: &str = "skipped_in_a_row";

// Under `RUN`. Besides the keys below, both hold flags by their names.
pub(super) const FIXED: &str = "fixed";
pub(super) const ADJUSTABLE: &str = "adjustable";

// Under `FIXED`.
pub(super) const DATA: &str = "the data";
pub(super) const INITIAL_WEIGHTS: &str = "the model's start";
/// Followed by a key of `config.json`.
pub(super) const CONFIG_PREFIX: &str = "the model's ";

// The values of `INITIAL_WEIGHTS`.
pub(super) const RANDOM_WEIGHTS: &str = "random weights";
/// Followed by the hash.
pub(super) const PRETRAINED_PREFIX: &str = "weights with hash ";

/// The value of a flag that was not given.
pub(super) const UNSET: &str = "unset";
