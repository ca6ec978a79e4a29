//! The commands that take the flags of a run: `train`, `plan`, `graph` and `data preview`.

mod advice;
mod announcement;
mod data;
mod export;
mod files;
mod finished;
mod inputs;
mod launch;
mod layout;
mod lora_flags;
mod metrics_log;
mod objective;
mod options;
pub(super) mod plan;
mod presets;
pub(super) mod preview;
mod progress;
mod rank;
mod report;
mod resume;
mod run;
mod run_folder;
mod settings;
mod signals;
mod source;
mod tensorboard;

pub(super) use files::METRICS_FILE;
pub(super) use launch::train;
pub(super) use lora_flags::base_warning;
pub(super) use options::Options;
pub(super) use source::{ModelSource, Origin, find_folder};
