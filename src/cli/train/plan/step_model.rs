//! Predicts the time and the memory of a step from its workload, quickly enough for a search.

use std::ops::Range;

use super::dry_run::DryRun;
use super::hardware::{Hardware, Link, Speed};
use super::placement::{Placement, Worker};
use super::simulation::{StageSeconds, finish_times};
use super::workload::{StageWork, Workload, Workloads};
use crate::Result;
use crate::cli::train::layout::Layout;
use crate::parallel::micro_batches_in_flight;
use crate::train::{PassCost, Precision};

/// Overlap is never perfect: this share of the shorter of two overlapped times is added.
const EXPOSED_SHARE: f64 = 0.1;
/// DDP's last bucket starts when backward has ended.
const LAST_BUCKET_BYTES: f64 = (8 << 20) as f64;
const F32_BYTES: f64 = 4.0;

/// A step's predicted seconds. The three parts add up to `seconds`.
#[derive(Clone, Debug)]
pub(in crate::cli::train) struct StepTime {
    pub seconds: f64,
    /// The arithmetic of the busiest rank.
    pub compute: f64,
    /// That rank's waiting for other stages, even if links took no time.
    pub idle: f64,
    /// What the links add.
    pub wire: f64,
}

/// For the layout of `dry_run`, which has its stages, on as many ranks of `hardware`.
pub(in crate::cli::train) fn predicted_step(
    dry_run: &DryRun,
    hardware: &Hardware,
) -> Result<StepTime> {
    let layout = &dry_run.layout;
    let workloads = Workloads::trace(dry_run, [layout].into_iter())?;
    let model = StepModel {
        layout,
        workload: workloads.of(layout),
        placement: &Placement::new(layout, &dry_run.shares(), hardware),
        micro_batches: dry_run.micro_batches(),
        extra_in_flight: layout.extra_in_flight,
        unlike_devices: dry_run.unlike_devices,
    };
    Ok(model.step_time(&layout.layers_by_stage(model.workload.layers())))
}

/// A mesh on its hardware, for any cut of the layers into stages.
#[derive(Clone, Copy)]
pub(super) struct StepModel<'a> {
    /// Its stages and its extra micro-batches are not read.
    pub layout: &'a Layout,
    pub workload: &'a Workload,
    pub placement: &'a Placement,
    pub micro_batches: usize,
    pub extra_in_flight: usize,
    pub unlike_devices: bool,
}

/// The seconds of a stage's slowest rank, without its waits for other stages.
#[derive(Clone, Copy, Default)]
struct StageTime {
    /// Forward and backward of one micro-batch, with their collectives.
    passes: [f64; 2],
    /// What DDP adds to the last backward pass.
    reduction: f64,
    /// The optimizer's step.
    update: f64,
    /// The arithmetic of the whole step.
    compute: f64,
}

fn overlapped(first: f64, second: f64) -> f64 {
    first.max(second) + EXPOSED_SHARE * first.min(second)
}

/// An all-gather or a reduce-scatter of so many whole `bytes`. An all-reduce is two of them.
fn ring_seconds(link: Link, ranks: usize, bytes: f64) -> f64 {
    if ranks == 1 || bytes == 0.0 {
        return 0.0;
    }
    let hops = (ranks - 1) as f64;
    // A ring passes each chunk on as it comes, so latency hides behind a long transfer.
    link.seconds_for(bytes * hops / ranks as f64).max(hops * link.latency_seconds)
}

/// The range of layers of each stage of `cut`.
pub(super) fn layer_ranges(cut: &[usize]) -> impl Iterator<Item = Range<usize>> {
    cut.iter().scan(0, |start, count| Some(std::mem::replace(start, *start + count)..*start))
}

impl StepModel<'_> {
    pub fn work(&self, stage: usize, layers: Range<usize>) -> StageWork {
        self.workload.stage(stage, self.layout.pp, layers)
    }

    /// The seconds for which `stage` is busy in a step.
    pub fn busy_seconds(&self, stage: usize, work: &StageWork) -> f64 {
        let StageTime { passes: [forward, backward], reduction, update, .. } =
            self.stage_time(stage, work);
        self.micro_batches as f64 * (forward + backward) + reduction + update
    }

    pub fn step_time(&self, cut: &[usize]) -> StepTime {
        let stages = layer_ranges(cut).enumerate();
        let compute = |(stage, layers)| self.stage_time(stage, &self.work(stage, layers)).compute;
        let compute = stages.map(compute).fold(0.0, f64::max);
        let placement = &self.placement.with_instant_links();
        let (seconds, unwired) = (self.seconds(cut), StepModel { placement, ..*self }.seconds(cut));
        let (idle, wire) = ((unwired - compute).max(0.0), (seconds - unwired).max(0.0));
        StepTime { seconds, compute, idle, wire }
    }

    pub fn seconds(&self, cut: &[usize]) -> f64 {
        let (mut times, mut seconds) = (Vec::new(), Vec::new());
        let samples = self.placement.largest_share as f64 / self.micro_batches as f64;
        for (stage, layers) in layer_ranges(cut).enumerate() {
            let time = self.stage_time(stage, &self.work(stage, layers.clone()));
            let placed = &self.placement.stages[stage];
            let sending = [
                placed.to_next.seconds_for(self.workload.boundary(layers.end).forward_bytes),
                placed.to_previous.seconds_for(self.workload.boundary(layers.start).backward_bytes),
            ];
            seconds.push(StageSeconds {
                passes: time.passes,
                sending: sending.map(|seconds| seconds * samples * self.workload.fill),
                latency: [placed.to_next, placed.to_previous].map(|link| link.latency_seconds),
            });
            times.push(time);
        }
        let mut ends = finish_times(&seconds, self.micro_batches, self.extra_in_flight);
        ends.iter_mut().zip(&times).for_each(|(end, time)| *end += time.reduction);
        // The gradient's norm needs every stage's gradients, so all update at once.
        let gradients_are_done = ends.into_iter().fold(0.0, f64::max) + self.tied_seconds();
        let update = times.iter().map(|time| time.update).fold(0.0, f64::max);
        gradients_are_done + self.agreement_seconds() + update
    }

    /// For the first and the last stage to exchange the gradient of a weight that both hold.
    fn tied_seconds(&self) -> f64 {
        let bytes = F32_BYTES * self.workload.tied().trained / self.layout.fsdp as f64;
        if self.layout.pp == 1 {
            0.0
        } else {
            self.placement.stages[0].to_previous.seconds_for(bytes)
        }
    }

    /// The norm and the step's totals each go twice around every ring.
    fn agreement_seconds(&self) -> f64 {
        let first = &self.placement.stages[0];
        let links = [first.to_next, first.dp, first.fsdp, first.tp];
        let rounds = self.layout.axes().into_iter().zip(links);
        rounds.map(|((_, size), link)| 4.0 * (size - 1) as f64 * link.latency_seconds).sum()
    }

    fn stage_time(&self, stage: usize, work: &StageWork) -> StageTime {
        let workers = self.placement.stages[stage].workers.iter();
        let times = workers.map(|worker| self.worker_time(stage, work, worker));
        times.fold(StageTime::default(), |slowest, time| StageTime {
            passes: [0, 1].map(|pass| slowest.passes[pass].max(time.passes[pass])),
            // A rank that ends its passes sooner has longer for its reduction.
            reduction: if time.passes[1] >= slowest.passes[1] {
                time.reduction
            } else {
                slowest.reduction
            },
            update: slowest.update.max(time.update),
            compute: slowest.compute.max(time.compute),
        })
    }

    fn worker_time(&self, stage: usize, work: &StageWork, worker: &Worker) -> StageTime {
        let (placed, &Layout { dp, fsdp, .. }) = (&self.placement.stages[stage], self.layout);
        let samples = worker.samples as f64 / self.micro_batches as f64;
        let arithmetic = self.workload.pass_seconds(work, &worker.hardware.speed, samples);
        let tensor_parallel = |pass: PassCost| {
            placed.tp.seconds_for(pass.tp_bytes * samples * self.workload.fill)
                + pass.tp_hops * placed.tp.latency_seconds
        };
        let forward = arithmetic[0] + tensor_parallel(work.cost.forward);
        let backward = arithmetic[1] + tensor_parallel(work.cost.backward);
        let trained = work.cost.weights.trained / fsdp as f64;
        let optimizer = match worker.hardware.speed {
            Speed::Flops(_) => 0.0,
            Speed::Measured(measured) => measured.optimizer_seconds_per_parameter * trained,
        };
        // Replicas on unlike devices take each updated piece from its owner.
        let syncing = if self.unlike_devices { F32_BYTES * trained } else { 0.0 };
        let (passes, reduction) = match fsdp {
            1 => ([forward, backward], self.ddp_seconds(stage, work, backward)),
            _ => (self.fsdp_passes(stage, work, [forward, backward]), 0.0),
        };
        StageTime {
            passes,
            reduction,
            update: optimizer + ring_seconds(placed.dp, dp, syncing),
            compute: self.micro_batches as f64 * (arithmetic[0] + arithmetic[1]) + optimizer,
        }
    }

    fn gradient_bytes(&self, trained: f64) -> f64 {
        trained * if self.layout.reduce_precision == Precision::Bf16 { 2.0 } else { F32_BYTES }
    }

    /// What the all-reduce adds to a last backward pass of so many seconds.
    fn ddp_seconds(&self, stage: usize, work: &StageWork, backward: f64) -> f64 {
        let link = self.placement.stages[stage].dp;
        let all_reduce = |bytes| 2.0 * ring_seconds(link, self.layout.dp, bytes);
        let bytes = self.gradient_bytes(work.cost.weights.trained);
        // The embedding's gradient is the last one.
        let last = self.gradient_bytes(work.outer.trained).max(LAST_BUCKET_BYTES).min(bytes);
        overlapped(backward, all_reduce(bytes - last)) - backward + all_reduce(last)
    }

    /// `passes` with the gathers and the reductions that FSDP makes in each micro-batch.
    fn fsdp_passes(&self, stage: usize, work: &StageWork, passes: [f64; 2]) -> [f64; 2] {
        let (placed, &Layout { dp, fsdp, .. }) = (&self.placement.stages[stage], self.layout);
        let gather = |bytes| ring_seconds(placed.fsdp, fsdp, bytes);
        let reduce = |trained| {
            let bytes = self.gradient_bytes(trained);
            gather(bytes) + 2.0 * ring_seconds(placed.dp, dp, bytes / fsdp as f64)
        };
        let (all, outer, block) = (work.cost.weights, work.outer, work.largest_block);
        // The blocks are alike, and each has its own collectives.
        let blocks = (all.gathered_bytes - outer.gathered_bytes) / block.gathered_bytes.max(1.0);
        let (gather_block, reduce_block) = (gather(block.gathered_bytes), reduce(block.trained));
        let (first, others) = (blocks.min(1.0), (blocks - 1.0).max(0.0));
        // Nothing hides the first gathers, nor the last reductions. The outer unit stays gathered.
        let start = gather(outer.gathered_bytes) + first * gather_block;
        let end = reduce(outer.trained) + first * reduce_block;
        [
            start + overlapped(passes[0], others * gather_block),
            overlapped(passes[1], blocks * gather_block + others * reduce_block) + end,
        ]
    }

    /// The most samples in a micro-batch of `worker`.
    pub fn samples_at_once(&self, worker: &Worker) -> usize {
        worker.samples.div_ceil(self.micro_batches)
    }

    /// About the peak memory of `worker`, and seldom more. Only a dry run has the true figure.
    pub fn least_bytes(&self, stage: usize, work: &StageWork, worker: &Worker) -> f64 {
        let (weights, shards) = (work.cost.weights, self.layout.fsdp as f64);
        let footprint = worker.hardware.footprint;
        let gradients = F32_BYTES * weights.trained / shards;
        let state = weights.stored_bytes / shards + 2.0 * gradients;
        let copies = if self.layout.fsdp > 1 {
            work.outer.gathered_bytes + work.largest_block.gathered_bytes
        } else {
            0.0
        };
        let in_flight = micro_batches_in_flight(stage, self.layout.pp, self.extra_in_flight)
            .min(self.micro_batches);
        let samples = self.samples_at_once(worker) as f64;
        let activations = |micro_batches: usize| match micro_batches {
            0 => 0.0,
            _ => samples * (micro_batches as f64 * work.cost.kept_bytes + work.recomputing_bytes),
        };
        // The gradients exist from the first backward pass on.
        let with_gradients = in_flight.min(self.micro_batches - 1);
        let passing = activations(in_flight).max(gradients + activations(with_gradients));
        footprint.lasting_bytes() as f64 + state + copies + passing
    }
}
