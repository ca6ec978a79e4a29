//! Chooses the shares, micro-batches and stages of one mesh, and checks its memory by dry runs.

use super::dry_run::DryRun;
use super::hardware::Hardware;
use super::placement::Placement;
use super::rank_plan::RankPlan;
use super::search::{Candidate, Fixed};
use super::stages::{Cutter, Excess};
use super::step_model::{StepModel, layer_ranges};
use super::workload::Workload;
use crate::Result;
use crate::cli::train::layout::Layout;
use crate::train::{Shares, TrainConfig};

/// More micro-batches, or more of them in flight, must leave at most this share of the time.
const WORTHWHILE: f64 = 0.995;
const EXTRAS_IN_FLIGHT: [usize; 5] = [0, 1, 2, 4, 8];
/// A longer pipeline has dry runs of its first two, its last and its fullest stage alone.
const MOST_TRACED_STAGES: usize = 8;
/// Refining the cut of a longer pipeline takes long, and gains little.
const MOST_REFINED_STAGES: usize = 8;

/// One mesh on some of the job's ranks.
pub(super) struct Tuner<'a> {
    pub given: &'a DryRun,
    pub fixed: &'a Fixed,
    pub layout: &'a Layout,
    /// Their numbers in the job.
    pub ranks: &'a [usize],
    /// Of those ranks.
    pub hardware: &'a Hardware,
    /// [`Hardware::has_like_ranks`], which would take long to ask for each mesh of a large job.
    pub has_like_ranks: bool,
    pub workload: &'a Workload,
    pub excesses: Vec<Excess>,
}

/// What is left to choose once the mesh is known.
#[derive(Clone)]
pub(super) struct Tuning {
    shares: Vec<usize>,
    pub micro_batches: usize,
    extra_in_flight: usize,
    cut: Vec<usize>,
    pub seconds: f64,
}

impl Tuner<'_> {
    /// The fastest choice that may fit.
    pub fn tune(&self) -> Option<Tuning> {
        let each = self.share_choices().into_iter().filter_map(|shares| self.tune_with(shares));
        each.reduce(
            |best, other| if other.seconds < best.seconds * WORTHWHILE { other } else { best },
        )
    }

    fn tune_with(&self, shares: Vec<usize>) -> Option<Tuning> {
        let placement = self.placement(&shares);
        let mut best: Option<Tuning> = None;
        for micro_batches in self.micro_batch_counts(placement.largest_share) {
            let mut seconds_before = f64::INFINITY;
            for extra_in_flight in self.extra_choices() {
                let cutter = self.cutter(&placement, micro_batches, extra_in_flight);
                let cut = match &self.fixed.stages {
                    Some(cut) => cutter.fits(cut).then(|| cut.clone()),
                    None => cutter.balanced(),
                };
                let Some(cut) = cut else { break };
                let seconds = cutter.model.seconds(&cut);
                if seconds >= std::mem::replace(&mut seconds_before, seconds) * WORTHWHILE {
                    break;
                }
                if best.as_ref().is_none_or(|best| seconds < best.seconds * WORTHWHILE) {
                    let shares = shares.clone();
                    best = Some(Tuning { shares, micro_batches, extra_in_flight, cut, seconds });
                }
            }
            // Without a pipeline, more micro-batches save no time.
            if self.layout.pp == 1 && best.is_some() {
                break;
            }
        }
        let best = best?;
        if self.fixed.stages.is_some() || self.layout.pp > MOST_REFINED_STAGES {
            return Some(best);
        }
        let cutter = self.cutter(&placement, best.micro_batches, best.extra_in_flight);
        let cut = cutter.refined(best.cut);
        Some(Tuning { seconds: cutter.model.seconds(&cut), cut, ..best })
    }

    /// The given run's layout, with the cut that comes nearest to fitting.
    pub fn least_full(&self) -> Layout {
        let placement = self.placement(&self.given.settings.config.shares);
        let cutter =
            self.cutter(&placement, self.given.micro_batches(), self.layout.extra_in_flight);
        let cut = self.fixed.stages.clone().or_else(|| cutter.least_full());
        self.layout.with_stages(cut.unwrap_or_default(), self.layout.extra_in_flight)
    }

    /// `None` if a dry run shows that `tuning` does not fit. It is then never chosen again.
    pub fn confirm(&mut self, tuning: &Tuning) -> Result<Option<Candidate>> {
        let placement = self.placement(&tuning.shares);
        let dry_run = self.dry_run(tuning, placement.largest_share);
        let cutter = self.cutter(&placement, tuning.micro_batches, tuning.extra_in_flight);
        let mut stages =
            Vec::from_iter(layer_ranges(&tuning.cut).enumerate().map(|(stage, layers)| {
                let work = cutter.model.work(stage, layers);
                (stage, cutter.fullest(stage, &work), work)
            }));
        stages.sort_by(|(_, (a, _), _), (_, (b, _), _)| b.total_cmp(a));
        if stages.len() > MOST_TRACED_STAGES {
            let kept = [0, 1, stages[0].0, stages.len() - 1];
            stages.retain(|(stage, ..)| kept.contains(stage));
        }
        let mut plans = Vec::new();
        for (stage, (_, fullest), work) in stages {
            let worker = &placement.stages[stage].workers[fullest];
            let plan = RankPlan::new(&dry_run, worker.rank, self.hardware, &placement)?;
            if !plan.fits() {
                let estimate = cutter.model.least_bytes(stage, &work, worker);
                let samples = cutter.model.samples_at_once(worker);
                let bytes = plan.forecast.peak_bytes as f64 - estimate;
                self.excesses.push(Excess { stage, samples, bytes });
                return Ok(None);
            }
            plans.push(plan);
        }
        plans.sort_by_key(|plan| plan.rank);
        let (time, ranks) = (cutter.model.step_time(&tuning.cut), self.ranks.to_vec());
        Ok(Some(Candidate { dry_run, plans, time, ranks }))
    }

    pub fn layout_of(&self, tuning: &Tuning) -> Layout {
        self.layout.with_stages(tuning.cut.clone(), tuning.extra_in_flight)
    }

    fn dry_run(&self, tuning: &Tuning, largest_share: usize) -> DryRun {
        let (layout, unlike_devices) = (self.layout_of(tuning), self.has_unlike_devices());
        let mut dry_run = DryRun { layout, rank: None, unlike_devices, ..self.given.clone() };
        let size = largest_share.div_ceil(tuning.micro_batches);
        dry_run.settings.config.micro_batch_size = self.fixed.micro_batch_size.or(Some(size));
        dry_run.settings.config.shares.clone_from(&tuning.shares);
        dry_run
    }

    fn has_unlike_devices(&self) -> bool {
        self.given.unlike_devices && self.ranks.len() > 1
    }

    fn placement(&self, shares: &[usize]) -> Placement {
        if self.has_like_ranks && shares.is_empty() {
            return Placement::even(
                self.layout,
                self.given.settings.config.batch_size,
                self.hardware,
            );
        }
        let config = TrainConfig { shares: shares.into(), ..self.given.settings.config.clone() };
        let shares = Shares::of(&config, self.layout.data_parallel_size());
        Placement::new(self.layout, &shares, self.hardware)
    }

    fn cutter<'b>(
        &'b self,
        placement: &'b Placement,
        micro_batches: usize,
        extra_in_flight: usize,
    ) -> Cutter<'b> {
        let Self { layout, workload, excesses, .. } = self;
        let unlike_devices = self.has_unlike_devices();
        let model = StepModel {
            layout,
            workload,
            placement,
            micro_batches,
            extra_in_flight,
            unlike_devices,
        };
        Cutter { model, excesses }
    }

    /// Rising, and about a quarter apart.
    fn micro_batch_counts(&self, share: usize) -> Vec<usize> {
        if let Some(size) = self.fixed.micro_batch_size {
            return vec![share.div_ceil(size)];
        }
        let largest = share.min(self.given.most_samples_at_once());
        let smaller = |&size: &usize| (size > 1).then(|| size - size.div_ceil(5));
        let sizes = std::iter::successors(Some(largest), smaller);
        let mut counts = Vec::from_iter(sizes.map(|size| share.div_ceil(size)));
        counts.dedup();
        counts
    }

    fn extra_choices(&self) -> Vec<usize> {
        match self.fixed.extra_in_flight {
            _ if self.layout.pp == 1 => vec![0],
            Some(extra) => vec![extra],
            None if self.hardware.allows_extra_in_flight => EXTRAS_IN_FLIGHT.into(),
            None => vec![0],
        }
    }

    /// Equal shares, and shares by speed if the ranks' speeds differ.
    fn share_choices(&self) -> Vec<Vec<usize>> {
        if let Some(shares) = &self.fixed.shares {
            return vec![shares.clone()];
        }
        let ranks = &self.hardware.ranks;
        let is_even = self.has_like_ranks || ranks.iter().all(|rank| rank.speed == ranks[0].speed);
        let by_speed = (!is_even && self.layout.data_parallel_size() > 1).then(|| self.by_speed());
        [Vec::new()].into_iter().chain(by_speed).collect()
    }

    fn by_speed(&self) -> Vec<usize> {
        let (layout, batch) = (self.layout, self.given.settings.config.batch_size);
        let count = layout.data_parallel_size();
        let work = self.workload.stage(0, 1, 0..self.workload.layers());
        let samples = (batch as f64 / count as f64).max(1.0);
        // A stage's cut will follow its slowest rank, so each rank is compared with that one.
        let mut costs = vec![0.0f64; count];
        for stage in 0..layout.pp {
            let seconds = |rank: usize| {
                let speed = &self.hardware.ranks[rank].speed;
                self.workload.pass_seconds(&work, speed, samples).iter().sum::<f64>()
            };
            let slowest = layout.ranks_of_stage(stage).map(seconds).fold(0.0, f64::max);
            for rank in layout.ranks_of_stage(stage) {
                let cost = &mut costs[layout.data_parallel_rank(rank)];
                *cost = cost.max(seconds(rank) / slowest).max(f64::EPSILON);
            }
        }
        Shares::by_costs(batch, &costs)
    }
}
