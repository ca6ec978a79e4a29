//! The dry run of one rank on its hardware, and the least time that its work can take.

use std::cmp::Reverse;

use super::dry_run::DryRun;
use super::hardware::{Hardware, Link, RankHardware};
use super::placement::Placement;
use super::workload::MOST_THREADS;
use crate::Result;
use crate::train::Forecast;
use crate::workers::in_parallel;

/// In a longer pipeline, a middle stage stands for the later ones with as many layers, which hold
/// fewer micro-batches.
const MOST_LISTED_STAGES: usize = 32;

/// One rank's step.
#[derive(Clone)]
pub(in crate::cli::train) struct RankPlan {
    pub rank: usize,
    pub forecast: Forecast,
    /// The rank's usable bytes.
    pub memory: u64,
    pub(super) least: LeastSeconds,
}

/// For a rank's arithmetic and traffic, each by itself.
#[derive(Clone, Copy)]
pub(super) struct LeastSeconds {
    pub compute: f64,
    /// Its collectives are waited for at once.
    pub tensor_parallel: f64,
    /// Its collectives overlap the rest.
    pub data_parallel: f64,
    /// So do its sends.
    pub pipeline: f64,
}

impl LeastSeconds {
    pub fn of_step(self) -> f64 {
        (self.compute + self.tensor_parallel).max(self.data_parallel).max(self.pipeline)
    }

    pub fn sending(self) -> f64 {
        self.tensor_parallel + self.data_parallel + self.pipeline
    }
}

impl RankPlan {
    pub(super) fn new(
        dry_run: &DryRun,
        rank: usize,
        hardware: &Hardware,
        placement: &Placement,
    ) -> Result<Self> {
        let forecast = dry_run.on_rank(rank, hardware).forecast()?;
        let placed = &placement.stages[dry_run.layout.stage_of(rank)];
        let traffic = |axis: &str| forecast.traffic.get(axis).copied().unwrap_or_default();
        let sending = |axis: &str, link: Link| link.seconds_for(traffic(axis).sent_bytes as f64);
        // A ring passes each chunk on as it comes, so latency hides behind a long transfer.
        let along = |axis: &str, link: Link| {
            sending(axis, link).max(traffic(axis).hops as f64 * link.latency_seconds)
        };
        // The two share the rank's link.
        let shared = sending("dp", placed.dp) + sending("fsdp", placed.fsdp);
        let is_last = dry_run.layout.stage_of(rank) + 1 == dry_run.layout.pp;
        let least = LeastSeconds {
            compute: forecast.flops / hardware.ranks[rank].speed.stated_flops(),
            tensor_parallel: along("tp", placed.tp),
            data_parallel: shared.max(along("dp", placed.dp)).max(along("fsdp", placed.fsdp)),
            pipeline: sending("pp", if is_last { placed.to_previous } else { placed.to_next }),
        };
        Ok(Self { rank, memory: hardware.ranks[rank].memory, least, forecast })
    }

    pub fn fits(&self) -> bool {
        self.forecast.peak_bytes <= self.memory
    }

    /// One for each stage, and within a stage for each kind of device and amount of memory: the
    /// first such rank with the most samples.
    pub(super) fn of_each_kind(dry_run: &DryRun, hardware: &Hardware) -> Result<Vec<Self>> {
        let placement = Placement::new(&dry_run.layout, &dry_run.shares(), hardware);
        let (layout, mut ranks, mut kinds) = (&dry_run.layout, Vec::new(), Vec::new());
        for (stage, placed) in placement.stages.iter().enumerate() {
            if layout.pp <= MOST_LISTED_STAGES || stage == 1 || stage + 1 == layout.pp {
                kinds.clear();
            }
            let mut workers = placed.workers.clone();
            workers.sort_by_key(|worker| Reverse(worker.samples));
            for worker in workers {
                let kind =
                    (RankHardware { machine: 0, ..worker.hardware }, layout.stages.get(stage));
                if !kinds.contains(&kind) {
                    kinds.push(kind);
                    ranks.push(worker.rank);
                }
            }
        }
        in_parallel(&ranks, MOST_THREADS, |&rank| Self::new(dry_run, rank, hardware, &placement))
    }
}

/// The first of `plans` with the highest peak.
pub(super) fn largest(plans: &[RankPlan]) -> &RankPlan {
    first_with_most(plans, |forecast| forecast.peak_bytes)
}

pub(super) fn largest_sender(plans: &[RankPlan]) -> &RankPlan {
    first_with_most(plans, Forecast::sent_bytes)
}

fn first_with_most(plans: &[RankPlan], figure: fn(&Forecast) -> u64) -> &RankPlan {
    plans.iter().min_by_key(|plan| Reverse(figure(&plan.forecast))).unwrap_or(&plans[0])
}
