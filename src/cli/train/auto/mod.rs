//! The parts of a layout that follow from timing the job's devices and links: all of it with
//! `--layout auto`, and otherwise a pipeline's stages and a warning about slow links.

mod device_probe;
mod explanation;
mod link_probe;
mod record;
mod sample_sizes;
mod selection;
mod survey;
mod wire_warning;

use serde::{Deserialize, Serialize};

use self::explanation::{Explanation, left_out_message};
use self::record::{Choice, Earlier, machines_with_own_files};
pub(super) use self::record::{LayoutRecord, deciding_flags};
use self::sample_sizes::SampleSizes;
use self::selection::{select, stages_for, why_nothing_fits};
use self::survey::{Effort, Survey, Timings, from_each_rank};
use self::wire_warning::warn_if_wire_bound;
use super::inputs::Inputs;
use super::plan::{DryRun, Fixed, replicated_if_it_fits, stages_by_flops};
use super::rank::Rank;
use super::run_folder::{RunFolder, resumed_path, store_flags_for_absent_run};
use crate::cli::console::say;
use crate::parallel::Axis;
use crate::{Error, Result};

/// A step of fewer FLOPs is over too soon for uneven stages to matter.
const LEAST_FLOPS_TO_TIME: f64 = 2e9;

/// What is left for a rank to do once the layout is settled.
pub(super) enum Role {
    /// It trains. Once it has succeeded, it meets the left-out ranks that wait in this group.
    Works {
        idle_ranks_wait_in: Option<Axis>,
    },
    LeftOut,
}

/// A choice, with the lines that explain it.
#[derive(Serialize, Deserialize)]
struct Decision {
    choice: Choice,
    lines: Vec<String>,
}

/// Gives `rank` its final layout and mesh, and `inputs` their shares and micro-batches. Every rank
/// calls it.
pub(super) fn settle_layout(rank: &mut Rank, inputs: &mut Inputs) -> Result<Role> {
    let (options, survey) = (rank.options, Survey::take(rank)?);
    let is_auto = options.layout.is_some();
    let has_open_stages =
        rank.layout.pp > 1 && (options.stages.is_empty() || options.extra_in_flight.is_none());
    if options.only_evaluates || !is_auto && !has_open_stages {
        apply_defaults(rank, inputs)?;
        if !options.only_evaluates {
            warn_if_wire_bound(rank, inputs, &survey, None)?;
        }
        return Ok(Role::Works { idle_ranks_wait_in: None });
    }

    let flags = deciding_flags(options, &inputs.settings);
    let (record, lines) =
        match LayoutRecord::find(rank, &survey, &flags, inputs.model.block_names().len())? {
            Earlier::Holds(record) => {
                let line =
                    "auto    the machines and flags are as before, so the run keeps its layout";
                (record, Vec::from_iter(is_auto.then(|| line.into())))
            }
            earlier => {
                if let Earlier::Void(reason) = earlier {
                    rank.note(format!("note: {reason}, so it is chosen afresh"));
                }
                let Decision { choice, lines } = match is_auto {
                    true => choose_layout(rank, inputs, &survey)?,
                    false => choose_stages(rank, inputs, &survey)?,
                };
                (LayoutRecord::new(choice, &survey, flags), lines)
            }
        };
    adopt(rank, inputs, &survey, record, &lines)
}

/// Cuts any pipeline for equal speeds, and replicates a model with adapters if it fits.
fn apply_defaults(rank: &mut Rank, inputs: &Inputs) -> Result<()> {
    rank.layout = stages_by_flops(rank, inputs)?;
    if let Some(layout) = replicated_if_it_fits(rank, inputs)? {
        rank.mesh = rank.mesh.rearranged(&layout.axes())?;
        rank.layout = layout;
    }
    Ok(())
}

/// The run as the time model sees it.
fn planned_run(rank: &Rank, inputs: &Inputs) -> Result<DryRun> {
    let sizes = rank.consensus.agree(SampleSizes::of(&inputs.data.training))?;
    Ok(DryRun { mean_tokens: sizes.mean_tokens, rank: None, ..DryRun::of_rank(rank, inputs) })
}

/// What `decide` gives on the rank `decider`. Every rank calls it.
fn decided_by(
    rank: &Rank,
    decider: usize,
    decide: impl FnOnce() -> Result<Decision>,
) -> Result<Decision> {
    let local = rank.consensus.agree((rank.mesh.rank() == decider).then(decide).transpose())?;
    let decision = from_each_rank(rank, &local)?.swap_remove(decider);
    decision.ok_or_else(|| Error::invalid("layout", "the deciding rank sent no decision"))
}

fn choose_layout(rank: &Rank, inputs: &Inputs, survey: &Survey) -> Result<Decision> {
    rank.say("auto    timing the devices and links");
    let run = planned_run(rank, inputs)?;
    let links = survey.time_links(rank, inputs, Effort::FULL)?;
    let timings = Timings::take(rank, inputs, survey, links, Effort::FULL)?;
    let needed_machines = Some(machines_with_own_files(rank, survey)?);
    let fixed = Fixed { needed_machines, ..Fixed::all_of(rank.options) };
    decided_by(rank, timings.fastest_rank(), || {
        let (nominal, mut hardware) = (survey.nominal_hardware(), timings.hardware(survey));
        let mut selection = select(&run, &nominal, &hardware, &fixed)?;
        if selection.is_none() && rank.options.ignore_plan {
            hardware.ranks.iter_mut().for_each(|rank| rank.memory = u64::MAX);
            selection = select(&run, &nominal, &hardware, &fixed)?;
        }
        let Some(selection) = selection else {
            return Err(Error::Input(why_nothing_fits(&run, &hardware, &fixed)?));
        };
        let choice = Choice::new(&selection.chosen.dry_run, selection.chosen.ranks.clone());
        let lines = Explanation { run: &run, survey, timings: &timings }.of_selection(&selection);
        Ok(Decision { choice, lines })
    })
}

/// For a pipeline whose flags leave its stages or its extra micro-batches open.
fn choose_stages(rank: &mut Rank, inputs: &Inputs, survey: &Survey) -> Result<Decision> {
    apply_defaults(rank, inputs)?;
    let (rank, mut run) = (&*rank, planned_run(rank, inputs)?);
    let all_ranks = Vec::from_iter(0..rank.mesh.size());
    let tokens = run.settings.config.batch_size as f64 * run.settings.seq_len.unwrap_or(1) as f64;
    let flops = 6.0 * tokens * inputs.model.layer.parameter_count() as f64;
    if survey.is_one_uniform_machine() || flops < LEAST_FLOPS_TO_TIME {
        warn_if_wire_bound(rank, inputs, survey, None)?;
        return Ok(Decision { choice: Choice::new(&run, all_ranks), lines: Vec::new() });
    }
    let links = survey.time_links(rank, inputs, Effort::QUICK)?;
    let timings = Timings::take(rank, inputs, survey, links, Effort::QUICK)?;
    let decision = decided_by(rank, timings.fastest_rank(), || {
        run.layout = stages_for(&run, &timings.hardware(survey), Fixed::mesh_of(rank.options))?;
        let lines = Explanation { run: &run, survey, timings: &timings }.of_hardware();
        Ok(Decision { choice: Choice::new(&run, all_ranks), lines })
    })?;
    run.layout = decision.choice.layout(&run.layout);
    warn_if_wire_bound(rank, inputs, survey, Some((&run, &timings)))?;
    Ok(decision)
}

/// Moves `rank` to the layout of `record`, and prints the `lines` that explain it.
fn adopt(
    rank: &mut Rank,
    inputs: &mut Inputs,
    survey: &Survey,
    record: LayoutRecord,
    lines: &[String],
) -> Result<Role> {
    let (choice, everyone) = (&record.choice, rank.mesh.world().clone());
    let layout = choice.layout(&rank.layout);
    let is_left_out = !choice.ranks.contains(&everyone.rank());
    if everyone.rank() == choice.ranks[0] || is_left_out && rank.is_local_rank_0() {
        lines.iter().for_each(say);
    }
    // Another launcher may end the job with its first machine, and NCCL's peers must outlive it.
    let must_idle = survey.is_on_nccl || rank.job.is_some_and(|job| job.launch_id.is_none());
    let must_idle = from_each_rank(rank, &must_idle)?.contains(&true);
    if choice.ranks.len() < everyone.size() {
        claim_every_disk(rank, is_left_out)?;
    }
    if rank.options.layout.is_some() || layout.axes() != rank.layout.axes() {
        let Some(mesh) = rank.mesh.among(&choice.ranks, &layout.axes())? else {
            return stand_aside(rank, &left_out_message(survey, choice, must_idle), must_idle);
        };
        rank.consensus.world = mesh.world().clone();
        rank.mesh = mesh;
    }
    let config = &mut inputs.settings.config;
    (config.shares, config.micro_batch_size) = (choice.shares.clone(), choice.micro_batch_size);
    let idle_ranks_wait_in = (must_idle && layout.ranks() < everyone.size()).then_some(everyone);
    (rank.layout, rank.layout_record) = (layout, Some(record));
    Ok(Role::Works { idle_ranks_wait_in })
}

/// A new run refuses or replaces an older one on the disks of left-out machines too, before those
/// leave. Every rank calls it.
fn claim_every_disk(rank: &mut Rank, is_left_out: bool) -> Result<()> {
    if rank.consensus.any([resumed_path(rank).is_some()])? == [true] {
        if is_left_out && rank.is_local_rank_0() {
            store_flags_for_absent_run(rank.options);
        }
        return Ok(());
    }
    let folder = RunFolder::claim(rank)?;
    rank.out = Some(folder.path().into());
    rank.consensus.agree(if is_left_out { folder.keep_only_flags(rank.options) } else { Ok(()) })
}

/// Ends the part of a rank whose machine is left out.
fn stand_aside(rank: &Rank, message: &str, must_idle: bool) -> Result<Role> {
    if rank.is_local_rank_0() {
        say(message);
    }
    if must_idle {
        rank.mesh.world().barrier()?;
    } else if let Some(job) = rank.job {
        job.leave_machine_out();
    }
    Ok(Role::LeftOut)
}
