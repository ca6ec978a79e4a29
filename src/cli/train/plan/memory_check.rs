//! Refuses a run that will not fit, before it takes any memory.

use super::dry_run::DryRun;
use super::hardware::Hardware;
use super::hardware_flags::JobSize;
use super::search::{Candidate, Fixed, balanced_stages, layouts_that_fit};
use crate::cli::train::advice::more_memory;
use crate::cli::train::inputs::Inputs;
use crate::cli::train::layout::Layout;
use crate::cli::train::rank::Rank;
use crate::train::Forecast;
use crate::units::bytes;
use crate::{Error, Result};

/// If samples of so few tokens do not fit, shorter ones are no fix.
const SHORTEST_USEFUL_SAMPLE: usize = 16;

/// What `--memory` says of this rank.
pub(super) fn stated_memory(Rank { options, job, .. }: &Rank) -> Result<Option<u64>> {
    let (ranks, local_ranks, rank) =
        job.map_or((1, 1, 0), |job| (job.size, job.local_size, job.rank));
    JobSize { ranks, local_ranks }.pick("--memory", &options.memory, rank)
}

/// This rank's `--memory`, or else its device's usable bytes. Every rank calls it.
pub(in crate::cli::train) fn memory_limit(rank: &Rank) -> Result<u64> {
    let stated = rank.consensus.agree(stated_memory(rank))?;
    Ok(stated.or(rank.mesh.device().usable_bytes()).unwrap_or(u64::MAX))
}

/// Every rank's `number`.
fn of_every_rank(rank: &Rank, number: u64) -> Result<Vec<u64>> {
    let messages = rank.mesh.world().exchange(&number.to_le_bytes())?;
    Ok(messages.iter().map(|message| bytemuck::pod_read_unaligned(message)).collect())
}

/// The rank's layout, with any pipeline cut for equal speeds and each rank's memory. Every rank
/// calls it, and gets the same.
pub(in crate::cli::train) fn stages_by_flops(rank: &Rank, inputs: &Inputs) -> Result<Layout> {
    if rank.layout.pp == 1 || !rank.layout.stages.is_empty() {
        return Ok(rank.layout.clone());
    }
    let (dry_run, limits) =
        (DryRun::of_rank(rank, inputs), of_every_rank(rank, memory_limit(rank)?)?);
    let hardware = Hardware::assumed(dry_run.footprint, limits.into_iter());
    let cut = || balanced_stages(&dry_run, &hardware, &Fixed::mesh_of(rank.options));
    let layout = rank.consensus.agree(rank.is_rank_0().then(cut).transpose())?;
    let stages = layout.into_iter().flat_map(|layout| layout.stages);
    let message = Vec::from_iter(stages.flat_map(|layers| (layers as u64).to_le_bytes()));
    let of_rank_0 = rank.mesh.world().exchange(&message)?.swap_remove(0);
    let stages =
        of_rank_0.chunks(8).map(|bytes| bytemuck::pod_read_unaligned::<u64>(bytes) as usize);
    Ok(rank.layout.with_stages(stages.collect(), rank.layout.extra_in_flight))
}

/// Fails on every rank if some rank has no room for a step. Returns this rank's forecast.
pub(in crate::cli::train) fn check_memory(rank: &Rank, inputs: &Inputs) -> Result<Forecast> {
    let Rank { options, mesh, consensus, .. } = rank;
    let dry_run = DryRun::of_rank(rank, inputs);
    let (forecast, limit) = (consensus.agree(dry_run.forecast())?, memory_limit(rank)?);
    let is_short = forecast.peak_bytes > limit && !options.ignore_plan;
    // Only one rank searches, for the smallest device that is short.
    let short_limits = of_every_rank(rank, if is_short { limit } else { u64::MAX })?;
    let smallest = (0..short_limits.len()).min_by_key(|&rank| short_limits[rank]);
    let hardware = Hardware::assumed(dry_run.footprint, of_every_rank(rank, limit)?.into_iter());
    let refuses = is_short && smallest == Some(mesh.rank());
    consensus.agree(if refuses {
        refuse(rank, &dry_run, &forecast, &hardware)
    } else {
        Ok(forecast)
    })
}

fn best_layout(dry_run: &DryRun, hardware: &Hardware) -> Result<Option<Candidate>> {
    Ok(layouts_that_fit(dry_run, hardware, Fixed::default(), 1)?.pop())
}

fn refuse<T>(rank: &Rank, dry_run: &DryRun, forecast: &Forecast, hardware: &Hardware) -> Result<T> {
    // Only stages that the user gave must be overridden.
    let mut given = dry_run.clone();
    given.layout.stages.clone_from(&rank.options.stages);
    let fix = match best_layout(dry_run, hardware)? {
        Some(best) => format!("`{}` would need {}", best.flags(&given), bytes(best.peak_bytes())),
        None => fix_beyond_layouts(rank, dry_run, hardware),
    };
    let place = match dry_run.layout.pp {
        1 => "a rank".into(),
        _ => format!("a rank of stage {}", dry_run.layout.stage_of(rank.mesh.rank())),
    };
    let limit = bytes(hardware.ranks[rank.mesh.rank()].memory);
    let device_has = match &rank.card {
        _ if !rank.options.memory.is_empty() => format!("a device of this --memory has {limit}"),
        Some(card) => format!("{} has {limit} for it", card.name_with_other_users),
        None => format!("{} has {limit}", rank.mesh.device().name()),
    };
    Err(Error::Input(format!(
        "a step needs {} on {place}, and {device_has}; {fix}. --ignore-plan starts the run anyway",
        bytes(forecast.peak_bytes)
    )))
}

/// For a run that no layout of its ranks fits into `hardware`.
fn fix_beyond_layouts(rank: &Rank, dry_run: &DryRun, hardware: &Hardware) -> String {
    let mut shortest = dry_run.clone();
    shortest.settings.seq_len = Some(SHORTEST_USEFUL_SAMPLE);
    let shorter_fits = dry_run.settings.seq_len > shortest.settings.seq_len
        && best_layout(&shortest, hardware).is_ok_and(|best| best.is_some());
    let or_shorter = if shorter_fits { ", or lower --seq-len" } else { "" };
    match rank.options.memory.first() {
        // Each added rank would have as much again.
        Some(_) => format!("no layout on so few ranks fits, so add ranks{or_shorter}"),
        None => format!("no layout fits, so {}{or_shorter}", more_memory(rank.host_use)),
    }
}
