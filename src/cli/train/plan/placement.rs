//! Which devices and links each stage of a mesh gets.

use std::ops::Range;

use super::hardware::{Hardware, Link, RankHardware};
use crate::cli::train::layout::Layout;
use crate::train::Shares;

/// A rank, which also stands for the like ranks that follow it in its stage.
#[derive(Clone, Copy)]
pub(super) struct Worker {
    pub rank: usize,
    pub hardware: RankHardware,
    pub samples: usize,
}

#[derive(Clone)]
pub(super) struct StagePlacement {
    pub workers: Vec<Worker>,
    pub dp: Link,
    pub fsdp: Link,
    pub tp: Link,
    pub to_next: Link,
    pub to_previous: Link,
}

#[derive(Clone)]
pub(super) struct Placement {
    pub stages: Vec<StagePlacement>,
    pub largest_share: usize,
}

impl Placement {
    pub fn new(layout: &Layout, shares: &Shares, hardware: &Hardware) -> Self {
        Self::with_workers(layout, shares.largest(), hardware, |ranks| {
            let mut workers = Vec::<Worker>::new();
            for rank in ranks {
                let (hardware, share) = (hardware.ranks[rank], layout.data_parallel_rank(rank));
                let worker = Worker { rank, hardware, samples: shares.samples_of(share) };
                let is_new = |last: &Worker| {
                    last.samples != worker.samples || !last.hardware.is_like(&hardware)
                };
                if workers.last().is_none_or(is_new) {
                    workers.push(worker);
                }
            }
            workers
        })
    }

    /// For like ranks with equal shares of a `batch`, in a time that does not grow with their count.
    pub fn even(layout: &Layout, batch: usize, hardware: &Hardware) -> Self {
        let samples = batch.div_ceil(layout.data_parallel_size());
        Self::with_workers(layout, samples, hardware, |ranks| {
            vec![Worker { rank: ranks.start, hardware: hardware.ranks[ranks.start], samples }]
        })
    }

    /// The stages form a ring here, since the first and the last exchange a tied weight's gradient.
    fn with_workers(
        layout: &Layout,
        largest_share: usize,
        hardware: &Hardware,
        workers_among: impl Fn(Range<usize>) -> Vec<Worker>,
    ) -> Self {
        let stage = |stage: usize| {
            let ranks = layout.ranks_of_stage(stage);
            let workers = workers_among(ranks.clone());
            let link = |axis: &str, steps: usize| {
                let pair = |rank| (rank, layout.rank_along(axis, rank, steps));
                hardware.slowest_link(axis, ranks.clone().map(pair))
            };
            let [dp, fsdp, tp, to_next] = ["dp", "fsdp", "tp", "pp"].map(|axis| link(axis, 1));
            StagePlacement {
                workers,
                dp,
                fsdp,
                tp,
                to_next,
                to_previous: link("pp", layout.pp - 1),
            }
        };
        Self { stages: (0..layout.pp).map(stage).collect(), largest_share }
    }

    pub fn with_instant_links(&self) -> Self {
        let mut free = self.clone();
        for stage in &mut free.stages {
            [stage.dp, stage.fsdp, stage.tp, stage.to_next, stage.to_previous] = [Link::INSTANT; 5];
        }
        free
    }
}
