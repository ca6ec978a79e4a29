//! The binary and the examples, run as a user runs them.

#![cfg(feature = "cli")]

mod adapters;
mod auto;
mod checkpoints;
#[path = "../common/child.rs"]
mod child;
mod clusters;
mod conversations;
#[cfg(all(feature = "cuda", unix))]
mod cuda;
mod data_files;
#[cfg(target_os = "linux")]
mod deadlines;
mod evaluation;
mod examples;
mod finetunes;
mod generate;
mod hub;
mod logging;
#[cfg(target_os = "linux")]
mod memory_limits;
mod parity;
mod pipeline_plans;
mod plans;
mod reductions;
mod refusals;
mod runs;
mod support;
#[cfg(target_os = "linux")]
mod survival;
mod token_cache;
#[cfg(feature = "wgpu")]
mod wgpu;
