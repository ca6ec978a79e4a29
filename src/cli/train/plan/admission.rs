//! A run's plan, made before it takes any memory.

use super::rehearsal::Rehearsal;
use super::search::best_layout;
use crate::accel::{Footprint, GpuKind, HostUse};
use crate::cli::train::advice::more_memory;
use crate::cli::train::inputs::Inputs;
use crate::cli::train::run::Run;
use crate::console::bytes;
use crate::{Error, Result};

/// If samples of so few tokens do not fit, shorter ones are no mend.
const SHORTEST_USEFUL_SAMPLE: usize = 16;

/// This rank's part in `run`.
pub(super) fn rehearsal_of_run(run: &Run, inputs: &Inputs) -> Rehearsal {
    let Run { options, layout, mesh, card, host_use, .. } = run;
    Rehearsal {
        config: inputs.source.config.clone(),
        is_bf16: inputs.source.is_bf16,
        settings: inputs.settings.clone(),
        layout: *layout,
        rank: Some(mesh.rank()),
        footprint: if let &HostUse::CoresAndMemory { threads } = host_use {
            Footprint::Cpu { threads }
        } else {
            Footprint::Gpu(match card {
                Some(card) if !card.has_bf16_tensor_cores() => GpuKind::CudaWithoutBf16,
                Some(_) => super::cuda_kind(options),
                None => GpuKind::Wgpu,
            })
        },
        unlike_devices: mesh.world().has_unlike_devices(),
    }
}

/// For a run that no layout of its ranks fits into `room`.
fn mend_beyond_layouts(run: &Run, rehearsal: &Rehearsal, room: u64) -> String {
    let mut shortest = rehearsal.clone();
    shortest.settings.seq_len = SHORTEST_USEFUL_SAMPLE;
    let shorter_fits = rehearsal.settings.seq_len > SHORTEST_USEFUL_SAMPLE
        && best_layout(&shortest, room).is_ok_and(|best| best.is_some());
    let or_shorter = if shorter_fits { ", or lower --seq-len" } else { "" };
    match run.options.memory {
        // Each added rank would have as much again.
        Some(_) => format!("no layout on so few ranks fits, so add ranks{or_shorter}"),
        None => format!("no layout fits, so {}{or_shorter}", more_memory(run.host_use)),
    }
}

/// Refuses a run that some rank has no room for. Gives this rank's plan in words.
pub(in crate::cli::train) fn admit(run: &Run, inputs: &Inputs) -> Result<String> {
    let Run { options, mesh, consensus, card, .. } = run;
    let (kernels, mut rehearsal) = (mesh.device().kernels(), rehearsal_of_run(run, inputs));
    rehearsal.settings.seq_len = inputs.batches.samples.dataset.longest();
    let forecast = consensus.agree(rehearsal.forecast())?;
    let usable = kernels.capacity().map(|capacity| rehearsal.footprint.usable_bytes(capacity));
    let room = options.memory.or(usable.map(|bytes| bytes as u64)).unwrap_or(u64::MAX);
    let is_short = forecast.peak_bytes > room && !options.ignore_plan;
    // Only one rank searches, for the smallest device that is short.
    let own = if is_short { room } else { u64::MAX }.to_le_bytes();
    let rooms = mesh.world().exchange(&own)?;
    let smallest =
        (0..rooms.len()).min_by_key(|&rank| bytemuck::pod_read_unaligned::<u64>(&rooms[rank]));
    let refuse = || {
        let mend = match best_layout(&rehearsal, room)? {
            Some(best) => {
                format!(
                    "`{}` would need {}",
                    best.flags(&rehearsal),
                    bytes(best.forecast.peak_bytes)
                )
            }
            None => mend_beyond_layouts(run, &rehearsal, room),
        };
        let device = match card {
            _ if options.memory.is_some() => "a device of this --memory".into(),
            Some(card) => card.name_with_other_users.clone(),
            None => kernels.name(),
        };
        let for_tensors = if card.is_some() && options.memory.is_none() { " for it" } else { "" };
        Err(Error::Input(format!(
            "a step needs {} on a rank, and {device} has {}{for_tensors}; {mend}. --ignore-plan \
             starts the run anyway",
            bytes(forecast.peak_bytes),
            bytes(room)
        )))
    };
    consensus.agree(if is_short && smallest == Some(mesh.rank()) { refuse() } else { Ok(()) })?;
    Ok(format!(
        "this rank holds up to {}, and in a step sends {} and does {:.1e} FLOPs",
        bytes(forecast.peak_bytes),
        bytes(forecast.sent_bytes()),
        forecast.flops
    ))
}
