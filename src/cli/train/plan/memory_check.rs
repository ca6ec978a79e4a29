//! Refuses a run that will not fit, before it takes any memory.

use super::dry_run::DryRun;
use super::search::best_layout;
use crate::cli::train::advice::more_memory;
use crate::cli::train::inputs::Inputs;
use crate::cli::train::rank::Rank;
use crate::train::Forecast;
use crate::units::bytes;
use crate::{Error, Result};

/// If samples of so few tokens do not fit, shorter ones are no fix.
const SHORTEST_USEFUL_SAMPLE: usize = 16;

/// Fails on every rank if some rank has no room for a step. Returns this rank's forecast.
pub(in crate::cli::train) fn check_memory(rank: &Rank, inputs: &Inputs) -> Result<Forecast> {
    let Rank { options, mesh, consensus, .. } = rank;
    let mut dry_run = DryRun::of_rank(rank, inputs);
    dry_run.settings.seq_len = inputs.data.training.dataset().max_len();
    let forecast = consensus.agree(dry_run.forecast())?;
    let limit = options.memory.or(mesh.device().usable_bytes()).unwrap_or(u64::MAX);
    let is_short = forecast.peak_bytes > limit && !options.ignore_plan;
    // Only one rank searches, for the smallest device that is short.
    let local = if is_short { limit } else { u64::MAX };
    let limits = mesh.world().exchange(&local.to_le_bytes())?;
    let smallest =
        (0..limits.len()).min_by_key(|&rank| bytemuck::pod_read_unaligned::<u64>(&limits[rank]));
    let refuses = is_short && smallest == Some(mesh.rank());
    consensus.agree(if refuses { refuse(rank, &dry_run, &forecast, limit) } else { Ok(forecast) })
}

fn refuse<T>(rank: &Rank, dry_run: &DryRun, forecast: &Forecast, limit: u64) -> Result<T> {
    let fix = match best_layout(dry_run, limit)? {
        Some(best) => {
            format!("`{}` would need {}", best.flags(dry_run), bytes(best.forecast.peak_bytes))
        }
        None => fix_beyond_layouts(rank, dry_run, limit),
    };
    let limit = bytes(limit);
    let device_has = match &rank.card {
        _ if rank.options.memory.is_some() => format!("a device of this --memory has {limit}"),
        Some(card) => format!("{} has {limit} for it", card.name_with_other_users),
        None => format!("{} has {limit}", rank.mesh.device().name()),
    };
    Err(Error::Input(format!(
        "a step needs {} on a rank, and {device_has}; {fix}. --ignore-plan starts the run anyway",
        bytes(forecast.peak_bytes)
    )))
}

/// For a run that no layout of its ranks fits into `limit`.
fn fix_beyond_layouts(rank: &Rank, dry_run: &DryRun, limit: u64) -> String {
    let mut shortest = dry_run.clone();
    shortest.settings.seq_len = Some(SHORTEST_USEFUL_SAMPLE);
    let shorter_fits = dry_run.settings.seq_len > shortest.settings.seq_len
        && best_layout(&shortest, limit).is_ok_and(|best| best.is_some());
    let or_shorter = if shorter_fits { ", or lower --seq-len" } else { "" };
    match rank.options.memory {
        // Each added rank would have as much again.
        Some(_) => format!("no layout on so few ranks fits, so add ranks{or_shorter}"),
        None => format!("no layout fits, so {}{or_shorter}", more_memory(rank.host_use)),
    }
}
