//! Finds the layouts that fit the hardware, fastest first.
//!
//! A quick model tunes and ranks every mesh. It errs low in memory, so dry runs confirm the best
//! ones, and a mesh that they refute is tuned again.

use std::collections::BTreeSet;

use super::dry_run::DryRun;
use super::hardware::Hardware;
use super::rank_plan::{RankPlan, largest};
use super::step_model::StepTime;
use super::tuning::{Tuner, Tuning};
use super::workload::{MOST_THREADS, Workloads};
use crate::Result;
use crate::cli::train::layout::{Layout, comma_separated};
use crate::cli::train::options::Options;
use crate::workers::in_parallel;

/// A `--tp` that does not divide the key-value heads is a last resort, and is tried up to here.
const MOST_UNEVEN_TP: usize = 16;
/// A longer pipeline is tried only if the flags ask for it.
const MOST_SEARCHED_STAGES: usize = 32;
/// Up to so many machines, every subset is tried. Of more, the slowest are left out one by one.
const MOST_COMBINED_MACHINES: usize = 4;
/// A mesh is given up when dry runs have refuted so many of its tunings.
const MOST_REFUTED: usize = 24;

pub(in crate::cli::train) struct Candidate {
    /// Its layout, and in its settings the shares and the size of a micro-batch.
    pub dry_run: DryRun,
    /// Of the fullest rank of each stage, or in a long pipeline of some stages.
    pub plans: Vec<RankPlan>,
    pub time: StepTime,
    /// The job's ranks that it uses, in the order of its mesh.
    pub ranks: Vec<usize>,
}

impl Candidate {
    /// The highest of any rank.
    pub fn peak_bytes(&self) -> u64 {
        largest(&self.plans).forecast.peak_bytes
    }

    /// The flags that choose it, when they follow the flags that chose `given`.
    pub fn flags(&self, given: &DryRun) -> String {
        let DryRun { layout, settings, .. } = &self.dry_run;
        let mut flags = layout.flags(&given.layout);
        let is_limited = self.dry_run.micro_batches() > 1
            || layout.pp > 1
            || given.settings.config.micro_batch_size.is_some();
        if let Some(size) = settings.config.micro_batch_size.filter(|_| is_limited) {
            flags += &format!(" --micro-batch-size {size}");
        }
        let shares = &settings.config.shares;
        if *shares != given.settings.config.shares {
            let equal = vec![1; layout.data_parallel_size()];
            let shares = if shares.is_empty() { &equal } else { shares };
            flags += &format!(" --shares {}", comma_separated(shares));
        }
        flags
    }
}

/// What a search may not choose. By default it chooses all but the ranks, and uses all of those.
#[derive(Clone, Debug, Default)]
pub(in crate::cli::train) struct Fixed {
    pub pp: Option<usize>,
    pub dp: Option<usize>,
    pub fsdp: Option<usize>,
    pub tp: Option<usize>,
    pub stages: Option<Vec<usize>>,
    pub extra_in_flight: Option<usize>,
    /// An empty list stands for equal shares.
    pub shares: Option<Vec<usize>>,
    pub micro_batch_size: Option<usize>,
    pub recompute: Option<bool>,
    pub sequence_parallel: Option<bool>,
    /// If given, any machine but these may be left out.
    pub needed_machines: Option<Vec<usize>>,
}

impl Fixed {
    /// The mesh flags that were given.
    pub fn mesh_of(options: &Options) -> Self {
        let &Options { dp, fsdp, tp, extra_in_flight, .. } = options;
        let if_listed = |list: &Vec<usize>| (!list.is_empty()).then(|| list.clone());
        let (stages, shares) = (if_listed(&options.stages), if_listed(&options.shares));
        let pp = options.stage_count();
        Self { pp, dp, fsdp, tp, stages, extra_in_flight, shares, ..Self::default() }
    }

    /// Every flag of the layout that was given.
    pub fn all_of(options: &Options) -> Self {
        let switch = |is_on: bool, is_off: bool| (is_on || is_off).then_some(is_on);
        Self {
            micro_batch_size: options.micro_batch_size,
            recompute: switch(options.recompute, options.no_recompute),
            sequence_parallel: switch(options.sequence_parallel, options.no_sequence_parallel),
            ..Self::mesh_of(options)
        }
    }

    fn allows(&self, layout: &Layout) -> bool {
        let mut axes = [self.pp, self.dp, self.fsdp, self.tp].into_iter().zip(layout.axes());
        let share_count = self.shares.as_ref().map_or(0, Vec::len);
        axes.all(|(fixed, (_, size))| fixed.is_none_or(|fixed| fixed == size))
            && [0, layout.data_parallel_size()].contains(&share_count)
            && self.recompute.is_none_or(|recompute| recompute == layout.recompute)
            && (self.sequence_parallel != Some(true) || layout.tp > 1)
    }
}

/// The `count` fastest layouts of the run `given` that fit `hardware`, or as many as there are.
pub(in crate::cli::train) fn best_layouts(
    given: &DryRun,
    hardware: &Hardware,
    fixed: &Fixed,
    count: usize,
) -> Result<Vec<Candidate>> {
    let most_stages = fixed.pp.unwrap_or(MOST_SEARCHED_STAGES.min(given.layers()? + 1));
    let teams = Vec::from_iter(
        teams(given, hardware, fixed)?.into_iter().map(|ranks| Team::new(ranks, hardware)),
    );
    let mut meshes = Vec::new();
    for team in &teams {
        for mut layout in given.layout.alternatives(team.ranks.len()) {
            layout.sequence_parallel &= fixed.sequence_parallel != Some(false);
            if layout.pp <= most_stages && fixed.allows(&layout) {
                meshes.push((team, layout));
            }
        }
    }
    let (usual, mut others): (Vec<_>, Vec<_>) = meshes
        .into_iter()
        .partition(|(_, layout)| fixed.tp.is_some() || layout.warning_for(&given.model).is_none());
    let found = best_of(given, fixed, &usual, count)?;
    if !found.is_empty() {
        return Ok(found);
    }
    others.retain(|(_, layout)| layout.tp <= MOST_UNEVEN_TP);
    best_of(given, fixed, &others, count)
}

/// [`best_layouts`], which gives up the shares of `given` only if nothing fits with them.
pub(super) fn layouts_that_fit(
    given: &DryRun,
    hardware: &Hardware,
    mut fixed: Fixed,
    count: usize,
) -> Result<Vec<Candidate>> {
    let shares = &given.settings.config.shares;
    if !shares.is_empty() {
        fixed.shares = Some(shares.clone());
        let found = best_layouts(given, hardware, &fixed, count)?;
        if !found.is_empty() {
            return Ok(found);
        }
    }
    best_layouts(given, hardware, &Fixed { shares: None, ..fixed }, count)
}

/// The layout of `given` with the fastest stages that fit, and with as many extra micro-batches in
/// flight as its links call for, unless `fixed` has those. If no cut fits, it has the nearest.
pub(in crate::cli::train) fn balanced_stages(
    given: &DryRun,
    hardware: &Hardware,
    fixed: &Fixed,
) -> Result<Layout> {
    let layout = &given.layout;
    if layout.pp == 1 {
        return Ok(layout.clone());
    }
    let fixed = &Fixed {
        shares: Some(given.settings.config.shares.clone()),
        micro_batch_size: given.settings.micro_batch_size(layout),
        ..fixed.clone()
    };
    let workloads = Workloads::trace(given, [layout].into_iter())?;
    let (workload, ranks) = (workloads.of(layout), &Vec::from_iter(0..layout.ranks()));
    let (has_like_ranks, excesses) = (hardware.has_like_ranks(), Vec::new());
    let mut tuner =
        Tuner { given, fixed, layout, ranks, hardware, has_like_ranks, workload, excesses };
    while let Some(tuning) = tuner.tune().filter(|_| tuner.excesses.len() < MOST_REFUTED) {
        let has_no_limit = hardware.ranks.iter().all(|rank| rank.memory == u64::MAX);
        if has_no_limit || tuner.confirm(&tuning)?.is_some() {
            return Ok(tuner.layout_of(&tuning));
        }
    }
    Ok(tuner.least_full())
}

/// Some of the job's ranks, with their hardware.
struct Team {
    ranks: Vec<usize>,
    hardware: Hardware,
    has_like_ranks: bool,
}

impl Team {
    fn new(ranks: Vec<usize>, job: &Hardware) -> Self {
        let hardware = job.of_ranks(&ranks);
        Self { ranks, has_like_ranks: hardware.has_like_ranks(), hardware }
    }
}

/// The sets of ranks to try, the smallest first, so that of two as fast it wins.
fn teams(given: &DryRun, hardware: &Hardware, fixed: &Fixed) -> Result<Vec<Vec<usize>>> {
    let all_ranks = 0..hardware.ranks.len();
    let Some(needed) = &fixed.needed_machines else { return Ok(vec![all_ranks.collect()]) };
    let machines = BTreeSet::from_iter(hardware.ranks.iter().map(|rank| rank.machine));
    let mut optional = Vec::from_iter(machines.into_iter().filter(|at| !needed.contains(at)));
    let left_out: Vec<Vec<usize>> = if optional.len() <= MOST_COMBINED_MACHINES {
        let subset = |bits: usize| {
            let chosen = (0..optional.len()).filter(|place| bits >> place & 1 == 1);
            chosen.map(|place| optional[place]).collect()
        };
        (0..1 << optional.len()).map(subset).collect()
    } else {
        let alone = given.layout.alone();
        let workloads = Workloads::trace(given, [&alone].into_iter())?;
        let workload = workloads.of(&alone);
        let work = workload.stage(0, 1, 0..workload.layers());
        let seconds = |machine: usize| {
            let ranks = hardware.ranks.iter().filter(|rank| rank.machine == machine);
            let passes = ranks.map(|rank| workload.pass_seconds(&work, &rank.speed, 1.0));
            passes.map(|[forward, backward]| forward + backward).fold(0.0, f64::max)
        };
        optional.sort_by(|&a, &b| seconds(b).total_cmp(&seconds(a)));
        let slowest = (0..=optional.len()).map(|count| optional[..count].to_vec());
        // A machine may also be bad for its link.
        slowest.chain(optional[1..].iter().map(|&machine| vec![machine])).collect()
    };
    let without = |left_out: Vec<usize>| {
        let kept = |&rank: &usize| !left_out.contains(&hardware.ranks[rank].machine);
        Vec::from_iter(all_ranks.clone().filter(kept))
    };
    let mut teams = Vec::from_iter(left_out.into_iter().map(without));
    teams.retain(|ranks| !ranks.is_empty());
    teams.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
    Ok(teams)
}

fn best_of(
    given: &DryRun,
    fixed: &Fixed,
    meshes: &[(&Team, Layout)],
    count: usize,
) -> Result<Vec<Candidate>> {
    let workloads = Workloads::trace(given, meshes.iter().map(|(_, layout)| layout))?;
    let tuned = in_parallel(&Vec::from_iter(meshes), MOST_THREADS, |&(team, layout)| {
        let (ranks, hardware, has_like_ranks) = (&team.ranks, &team.hardware, team.has_like_ranks);
        let (workload, excesses) = (workloads.of(layout), Vec::new());
        let tuner =
            Tuner { given, fixed, layout, ranks, hardware, has_like_ranks, workload, excesses };
        Ok(tuner.tune().map(|tuning| (tuner, tuning)))
    })?;
    let mut open: Vec<(Tuner, Tuning)> = tuned.into_iter().flatten().collect();
    let mut listed: Vec<Candidate> = Vec::new();
    while listed.len() < count {
        let order = |&a: &usize, &b: &usize| {
            let ((_, a), (_, b)) = (&open[a], &open[b]);
            a.seconds.total_cmp(&b.seconds).then(a.micro_batches.cmp(&b.micro_batches))
        };
        let Some(fastest) = (0..open.len()).min_by(order) else { break };
        let (mut tuner, tuning) = open.remove(fastest);
        match tuner.confirm(&tuning)? {
            Some(candidate) => {
                listed.push(candidate);
                // The same mesh with recomputation, or without, is slower.
                open.retain(|(other, _)| {
                    other.layout.axes() != tuner.layout.axes() || other.ranks != tuner.ranks
                });
            }
            None if tuner.excesses.len() < MOST_REFUTED => {
                open.extend(tuner.tune().map(|tuning| (tuner, tuning)));
            }
            None => {}
        }
    }
    Ok(listed)
}
