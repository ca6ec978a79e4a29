//! Chooses DDP for adapters, since FSDP would gather the frozen weights in every step.

use super::admission::rehearsal_of_run;
use super::rehearsal::Rehearsal;
use crate::Result;
use crate::accel::{Footprint, available_host_memory};
use crate::cli::train::Options;
use crate::cli::train::inputs::Inputs;
use crate::cli::train::layout::Layout;
use crate::cli::train::run::Run;

/// The share of a device's own memory that the choice may plan to fill. Sharding is the safer
/// layout, and a plan leaves out the process's own memory.
const USABLE_SHARE: f64 = 0.9;

/// The layout that replicates the model, if the run has adapters, the flags leave the choice open,
/// and a step fits `--memory`, or else a device of `capacity`.
pub(super) fn replicated(
    rehearsal: Rehearsal,
    options: &Options,
    capacity: Option<usize>,
) -> Option<Layout> {
    let layout =
        rehearsal.layout.replicated(options).filter(|_| rehearsal.settings.lora.is_some())?;
    let usable = capacity.map(|bytes| (bytes as f64 * USABLE_SHARE) as u64);
    let Some(room) = options.memory.or(usable) else { return Some(layout) };
    // The plan of the layout that is chosen reports any error.
    let forecast = Rehearsal { layout, ..rehearsal }.forecast().ok()?;
    (forecast.peak_bytes <= room).then_some(layout)
}

/// A CPU rank's share of what is free now. A replica that took other programs' memory would swap
/// in every step, where a sharded model may fit.
pub(super) fn cpu_capacity(local_ranks: usize) -> usize {
    available_host_memory() / local_ranks
}

/// [`replicated`], if that is every rank's answer for its own device. Every rank calls it.
pub(in crate::cli::train) fn replicated_if_it_fits(
    run: &Run,
    inputs: &Inputs,
) -> Result<Option<Layout>> {
    let rehearsal = rehearsal_of_run(run, inputs);
    let capacity = match rehearsal.footprint {
        Footprint::Cpu { .. } => Some(cpu_capacity(run.job.map_or(1, |job| job.local_size))),
        Footprint::Gpu(_) => run.mesh.device().kernels().capacity(),
    };
    let layout = replicated(rehearsal, run.options, capacity);
    let [any_declines] = run.consensus.any([layout.is_none()])?;
    Ok(layout.filter(|_| !any_declines))
}
