//! Picks a layout for timed hardware, in a way that the noise of timing seldom changes.

use crate::Result;
use crate::cli::train::layout::Layout;
use crate::cli::train::plan::hardware::Hardware;
use crate::cli::train::plan::{
    Candidate, DryRun, Fixed, balanced_stages, best_layouts, predicted_step,
};
use crate::units::{bytes, counted};

/// Timing overrules the layout that no timing affects only for a gain of this share of a step, and
/// of so many seconds.
const LEAST_GAIN: f64 = 0.05;
const LEAST_SECONDS_GAINED: f64 = 0.05;
/// Enough to have a few kinds of layout among them.
const CANDIDATES: usize = 8;
/// The search for the memory that is missing adds this factor at a time, up to about a million in all.
const MEMORY_STEP: f64 = 1.25;
const MOST_MEMORY_STEPS: i32 = 64;

pub(super) struct Selection {
    pub chosen: Candidate,
    /// The fastest of each other kind, the fastest first.
    pub runners_up: Vec<Candidate>,
}

/// `None` if nothing fits. `nominal` is `hardware` with equal speeds and fast links.
pub(super) fn select(
    run: &DryRun,
    nominal: &Hardware,
    hardware: &Hardware,
    fixed: &Fixed,
) -> Result<Option<Selection>> {
    let mut timed = best_layouts(run, hardware, fixed, CANDIDATES)?;
    let Some(fastest) = timed.first().map(|first| first.time.seconds) else { return Ok(None) };
    // Tensor parallelism depends on the links too much to be taken without a timed gain.
    let unsplit = Fixed { tp: fixed.tp.or(Some(1)), ..fixed.clone() };
    if let Some(mut plain) = best_layouts(run, nominal, &unsplit, 1)?.pop() {
        let hardware = &hardware.of_ranks(&plain.ranks);
        let stages = Some(plain.dry_run.layout.stages.clone());
        let with_its_stages = Fixed { stages, ..fixed.clone() };
        plain.dry_run.layout = balanced_stages(&plain.dry_run, hardware, &with_its_stages)?;
        plain.time = predicted_step(&plain.dry_run, hardware)?;
        if !is_clear_gain(plain.time.seconds, fastest) {
            timed.insert(0, plain);
        }
    }
    let mut kinds = std::collections::HashSet::new();
    timed.retain(|candidate| {
        let axes_in_use = candidate.dry_run.layout.axes().map(|(_, size)| size > 1);
        kinds.insert((axes_in_use, candidate.ranks.len()))
    });
    Ok(Some(Selection { chosen: timed.remove(0), runners_up: timed }))
}

fn is_clear_gain(seconds_before: f64, seconds_after: f64) -> bool {
    seconds_before - seconds_after > LEAST_SECONDS_GAINED.max(LEAST_GAIN * seconds_before)
}

/// The layout of `run`, which is cut for equal speeds, with the stages and the extra micro-batches
/// for `hardware`. On equally fast ranks the cut stays, since another would round the norm differently.
pub(super) fn stages_for(run: &DryRun, hardware: &Hardware, mut fixed: Fixed) -> Result<Layout> {
    if hardware.ranks.iter().all(|rank| rank.speed == hardware.ranks[0].speed) {
        fixed.stages = Some(run.layout.stages.clone());
    }
    balanced_stages(run, hardware, &fixed)
}

/// For a run of which no layout fits `hardware`: what is missing, and the fix.
pub(super) fn why_nothing_fits(run: &DryRun, hardware: &Hardware, fixed: &Fixed) -> Result<String> {
    let fit_with = |steps: i32| {
        let mut larger = hardware.clone();
        for rank in &mut larger.ranks {
            rank.memory = (rank.memory.max(1) as f64 * MEMORY_STEP.powi(steps)) as u64;
        }
        best_layouts(run, &larger, fixed, 1).map(|mut found| found.pop())
    };
    let total = hardware.ranks.iter().fold(0u64, |total, rank| total.saturating_add(rank.memory));
    let has = format!("{} free on {}", bytes(total), counted(hardware.ranks.len(), "rank"));
    let (mut too_few, mut enough, mut nearest) = (0, MOST_MEMORY_STEPS + 1, None);
    while enough - too_few > 1 {
        let steps = (too_few + enough) / 2;
        match fit_with(steps)? {
            Some(candidate) => (enough, nearest) = (steps, Some(candidate)),
            None => too_few = steps,
        }
    }
    let Some(nearest) = nearest else {
        return Ok(format!(
            "--layout auto finds no layout for the {has} with these flags; drop some flags of the \
             layout, or train a smaller model"
        ));
    };
    let needed = (total as f64 * MEMORY_STEP.powi(enough)) as u64;
    let smaller = match run.settings.lora.as_ref().map(|lora| lora.quantization()) {
        _ if run.settings.seq_len.is_none() => "",
        None => ", or train adapters with --lora-rank, or lower --seq-len",
        Some(None) => ", or hold the frozen weights in less with --quantize, or lower --seq-len",
        Some(Some(_)) => ", or lower --seq-len",
    };
    Ok(format!(
        "no layout fits the {has}: about {} more is missing, since the nearest, `{}`, needs up to {} \
         on a rank; add machines or GPUs with that much{smaller}. --ignore-plan starts the run anyway",
        bytes(needed - total),
        nearest.flags(run),
        bytes(nearest.peak_bytes())
    ))
}

#[cfg(test)]
mod tests;
