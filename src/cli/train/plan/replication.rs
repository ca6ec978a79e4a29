//! Chooses DDP for adapters, since FSDP would gather the frozen weights in every step.

use super::dry_run::DryRun;
use crate::Result;
use crate::accel::{Footprint, available_host_memory};
use crate::cli::train::inputs::Inputs;
use crate::cli::train::layout::Layout;
use crate::cli::train::options::Options;
use crate::cli::train::rank::Rank;

/// The share of a device's own memory that the choice may plan to fill. Sharding is the safer
/// layout, and a plan leaves out the process's own memory.
const USABLE_SHARE: f64 = 0.9;

/// The layout that replicates the model, if the run has adapters, the flags leave the choice open,
/// and a step fits `--memory`, or else a device of `capacity`.
pub(super) fn replicated(
    dry_run: DryRun,
    options: &Options,
    capacity: Option<usize>,
) -> Option<Layout> {
    let layout = dry_run.layout.replicated(options).filter(|_| dry_run.settings.lora.is_some())?;
    let usable = capacity.map(|bytes| (bytes as f64 * USABLE_SHARE) as u64);
    let Some(limit) = options.memory.or(usable) else { return Some(layout) };
    // The plan of the layout that is chosen reports any error.
    let forecast = DryRun { layout, ..dry_run }.forecast().ok()?;
    (forecast.peak_bytes <= limit).then_some(layout)
}

/// A CPU rank's share of what is free now. A replica that took other programs' memory would swap
/// in every step, where a sharded model may fit.
pub(super) fn cpu_capacity(local_ranks: usize) -> usize {
    available_host_memory() / local_ranks
}

/// [`replicated`], if that is every rank's answer for its own device. Every rank calls it.
pub(in crate::cli::train) fn replicated_if_it_fits(
    rank: &Rank,
    inputs: &Inputs,
) -> Result<Option<Layout>> {
    let dry_run = DryRun::of_rank(rank, inputs);
    let capacity = match dry_run.footprint {
        Footprint::Cpu { .. } => Some(cpu_capacity(rank.job.map_or(1, |job| job.local_size))),
        Footprint::Gpu(_) => rank.mesh.device().kernels().capacity(),
    };
    let layout = replicated(dry_run, rank.options, capacity);
    let [any_declines] = rank.consensus.any([layout.is_none()])?;
    Ok(layout.filter(|_| !any_declines))
}
