//! Chooses DDP for adapters, since FSDP would gather the frozen weights in every step.

use super::dry_run::DryRun;
use super::hardware::Hardware;
use super::hardware_flags::JobSize;
use super::memory_check::stated_memory;
use super::rank_plan::RankPlan;
use super::search::{Fixed, balanced_stages};
use crate::Result;
use crate::accel::{Footprint, available_host_memory};
use crate::cli::train::inputs::Inputs;
use crate::cli::train::layout::Layout;
use crate::cli::train::options::Options;
use crate::cli::train::rank::Rank;

/// The share of a device's own memory that the choice may plan to fill. Sharding is the safer
/// layout, and a plan leaves out the process's own memory.
const USABLE_SHARE: f64 = 0.9;

/// The run with the model replicated, if it has adapters and the flags leave the choice open.
fn replica(dry_run: &DryRun, options: &Options) -> Option<DryRun> {
    let layout = dry_run.layout.replicated(options).filter(|_| dry_run.settings.lora.is_some())?;
    Some(DryRun { layout, ..dry_run.clone() })
}

fn usable(capacity: usize) -> u64 {
    (capacity as f64 * USABLE_SHARE) as u64
}

/// A CPU rank's share of what is free now. A replica that took other programs' memory would swap
/// in every step, where a sharded model may fit.
fn cpu_capacity(local_ranks: usize) -> usize {
    available_host_memory() / local_ranks
}

/// What one of a host's `local_ranks` may plan to fill of its memory.
pub(in crate::cli::train) fn free_host_bytes(local_ranks: usize) -> u64 {
    usable(cpu_capacity(local_ranks))
}

/// The replicated layout with its stages, if that fits a plan's `hardware`. A GPU's memory is known
/// only from `--memory`.
pub(super) fn replicated_on(
    dry_run: &DryRun,
    options: &Options,
    hardware: &Hardware,
    job: JobSize,
) -> Option<Layout> {
    let (mut replica, mut hardware) = (replica(dry_run, options)?, hardware.clone());
    let on_cpu = free_host_bytes(job.local_ranks);
    for rank in hardware.ranks.iter_mut().filter(|_| options.memory.is_empty()) {
        if let Footprint::Cpu { .. } = rank.footprint {
            rank.memory = on_cpu;
        }
    }
    // The plan of the layout that is chosen reports any error.
    replica.layout = balanced_stages(&replica, &hardware, &Fixed::mesh_of(options)).ok()?;
    let plans = RankPlan::of_each_kind(&replica, &hardware).ok()?;
    plans.iter().all(RankPlan::fits).then_some(replica.layout)
}

/// The replicated layout, if it fits `--memory` or the device on every rank. Every rank calls it,
/// once any pipeline has its stages.
pub(in crate::cli::train) fn replicated_if_it_fits(
    rank: &Rank,
    inputs: &Inputs,
) -> Result<Option<Layout>> {
    let dry_run = DryRun::of_rank(rank, inputs);
    let capacity = match dry_run.footprint {
        Footprint::Cpu { .. } => Some(cpu_capacity(rank.job.map_or(1, |job| job.local_size))),
        Footprint::Gpu(_) => rank.mesh.device().kernels().capacity(),
    };
    let limit = rank.consensus.agree(stated_memory(rank))?.or(capacity.map(usable));
    let fits = |replica: &DryRun| {
        limit.is_none_or(|limit| replica.forecast().is_ok_and(|step| step.peak_bytes <= limit))
    };
    let layout = replica(&dry_run, rank.options).filter(fits).map(|replica| replica.layout);
    let [any_declines] = rank.consensus.any([layout.is_none()])?;
    Ok(layout.filter(|_| !any_declines))
}
